"""Every constant of the `auto` schedule, with its reason.

Lengths are in search widths (the range of a bounded parameter), and variances are whitened, so
that the stated or estimated variance of one output is 1. N is the number of parameters.
"""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False, repr=False)
class AutoOptions:
    """The constants of `auto`. One set of values serves all problems."""

    # Search coordinates

    log_scale_ratio: float = 30
    """A positive range wider than this factor is searched in its logarithm."""
    width_in_sd: float = 4
    """A stated `sd` is a quarter of the search width, as a range is about +- 2 sd."""
    default_log_width: float = 3
    """The width of an unbounded logarithm: a factor of 20, a usual tuning range."""
    max_range_ratio: float = 1000
    """Bounds that are wider than this many starts only guard the model, and are no width."""
    max_extrapolation: float = 1
    """How far the search may go beyond the runs, so that their extent can double each round."""
    min_extrapolated_expansion: float = 2
    """Runs that span this many initial widths show that the start gave the wrong scale."""
    max_log_reach: float = 3
    """The same for an unbounded logarithm, as a factor of 20 whatever its width has become."""

    # Kernel. Each prior is the mean and the scale of a logarithm.

    harmonic_count: int = 8
    """Fourier terms in a main effect. The last resolves a tenth of the width."""
    rough_harmonic_count: int = 32
    """The terms that resolve a kink. They slow every round, so they serve only where needed."""
    max_smooth_noise_ratio: float = 2
    """A search does not stop without them if it has fitted this many times the stated noise."""
    main_effect_period: float = 3
    """The period of the first harmonic, which exceeds the runs' extent plus any extrapolation."""
    relevance_prior: tuple[float, float] = (0, 2.5)
    """Of a squared sensitivity relative to the others: they commonly differ tenfold."""
    main_effect_prior: tuple[float, float] = (-2.5, 1.5)
    """Of a main effect's variance relative to the linear one: responses are mostly linear."""
    quadratic_prior: tuple[float, float] = (1, 1.5)
    """Of a squared term's variance relative to the main effect's: equal at half a width."""
    precision_prior: tuple[float, float] = (0.7, 1.2)
    """Of N over a squared length scale: interactions decorrelate across the search box."""
    interaction_prior: tuple[float, float] = (-1.5, 2)
    """Of the interaction's variance relative to the whole linear part's."""
    roughness_prior: tuple[float, float] = (-5, 1.5)
    """Of the exponent of a main effect's spectrum: twice differentiable."""
    noise_prior: tuple[float, float] = (0, 0.5)
    """Of a run's variance relative to its expected value."""
    distance_noise_prior: tuple[float, float] = (-8, 2)
    """Of the fraction of a run's squared distance from the best run that counts as noise."""
    transient_prior: tuple[float, float] = (-4, 1.5)
    """Of the fraction of the squared distance from a warm start that remains as a bias."""
    hyperprior_tail: float = 1.5
    """The score beyond which those priors have exponential tails."""
    log_variance_bounds: tuple[float, float] = (-16, 45)
    """Variances from negligible to the limit of double precision."""
    log_precision_bounds: tuple[float, float] = (-12, 5)
    """Length scales from irrelevant down to a twelfth of the width."""
    log_fraction_bounds: tuple[float, float] = (-25, 0)
    """Fractions from negligible to 1."""
    roughness_bounds: tuple[float, float] = (-14, -2)
    """Spectra from a single harmonic to that of a random walk."""
    max_log_noise: float = 2
    """Bounds the noise relative to the stated variance, so that it cannot absorb the signal."""
    max_log_distance_noise: float = -4
    """Bounds the noise of distant runs, for the same reason."""
    distant_run_discount: float = 0.8
    """The part of the distant runs' own likelihood that is removed, to favour the near runs."""
    near_fraction: float = 0.4
    """The fraction of the runs, nearest to the best in their outputs, that are not distant."""
    min_near_runs: int = 2
    """Their least number, in units of N + 1."""
    log_amplitude_grid: tuple[float, float, float] = (-20, 12, 1)
    """The range and step of the log amplitude of a principal component relative to the kernel."""
    log_amplitude_penalty: float = 1
    """The cost of each unit of it, times N + 1. The first N + 1 runs cannot then make a weak
    component count as noise, which only further runs can show."""
    log_component_noise_grid: tuple[float, float, float] = (0, 8, 1)
    """The same for its noise, which correlated outputs concentrate in a few components."""
    log_component_noise_penalty: float = 1
    """The cost of each unit of that."""
    max_kernel_evaluations: int = 30
    """Likelihood evaluations in a round. Each round continues from the last one's result."""
    kernel_tolerance: float = 1e-5
    """The relative change of the likelihood at which its maximisation ends."""
    outlier_distance_ratio: float = 400
    """A run 20 times as far from the best run as the median run and the target becomes noise."""

    # Failed runs

    fill_value_ratio: float = 1e5
    """An output this many times farther from the target than any other is not physical."""
    max_whitened_residual: float = 1e14
    """Beyond this, round-off in a residual exceeds 1% of the noise."""
    failure_iterations: int = 50
    """Newton steps of the logistic regression, which converges in about 20."""
    min_failure_precision: float = 0.04
    """Keeps the coefficients finite when a plane separates failures from successes."""
    failure_aversion: float = 2
    """The power of the probability of success in a candidate's utility."""
    retreat_factor: float = 0.5
    """Shortens a step whose end is nearer to a failed estimate than to any successful run."""
    min_excluded_gain: float = 1
    """Failures limit the fit if they exclude more gain than this, which is a step of one sd."""
    max_failed_rounds: int = 4
    """Consecutive rounds without any result, after which the model counts as broken."""

    # Minimisation

    jitter: float = 1e-12
    """A relative diagonal term that keeps factorisations above round-off."""
    constraint_weight: float = 1e4
    """Makes a linearised order between two parameters an equality."""
    min_damping: float = 0.01
    """The least Levenberg-Marquardt damping, a prior sd of ten widths on a step."""
    damping_factor: float = 6
    """By how much a rejected step raises the damping, and an accepted one lowers it."""
    max_descent_steps: int = 40
    """Gauss-Newton steps on the emulator from one start."""
    descent_tolerance: float = 1e-3
    """The predicted reduction, relative to 1 + the residual's norm, at which they end."""
    variance_weights: tuple[float, float] = (1, 4)
    """The multiple of the emulator's variance in the cost, near the noise level and far above it.
    An error in the gradient misleads a step in proportion to the residual."""
    optimistic_variance_weight: float = 0.1
    """That multiple when looking for what could still be gained."""
    min_optimistic_distance: float = 0.05
    """The result is run only if it is this far from the estimate, or it would repeat that run."""
    restart_count: int = 2
    """Distant points of low predicted cost from which that search also starts."""

    # Design

    initial_offset: float = 0.25
    """The first round's offset from the start in each parameter: it spans half a width."""
    initial_hypercube_factor: float = 2
    """Members beyond the first N + 2 are spread this many times as far."""
    sign_pool_factor: int = 30
    """Random two-level runs for each parameter, of which the most orthogonal are taken."""
    batch_fraction: float = 0.5
    """The default size of a round relative to N + 1. Smaller rounds save few runs."""
    min_batch_size: int = 3
    """The estimate, and two runs that improve the emulator."""
    candidate_count: int = 100
    """Candidates of each kind, from which a batch is selected."""
    candidates_per_member: int = 5
    """Further candidates for each parameter, or for each member of a larger batch."""
    contour_scales: tuple[float, float] = (0.3, 10)
    """Distances of candidates along the objective's contours, relative to the step's error."""
    candidate_offsets: tuple[float, float] = (0.02, 0.35)
    """Offsets of two-level candidates, from the nearly local to most of the half range."""
    exploration_sd: float = 2
    """A distant point is promising if its cost could be this many sd below its mean."""
    exploration_fraction: float = 0.1
    """The least fraction of those points, the most promising, among which runs are dispersed."""
    max_overconfidence: float = 2
    """A left-out run's squared error over its variance, which nearly linear models stay below.
    Above it a poor fit may be a local minimum, and `exploration_sd` is raised in proportion."""
    min_dominant_share: float = 0.5
    """Of the squared residual: the part whose pattern decides between model and search."""
    max_explored_cost_ratio: float = 10
    """Runs that fit this much worse than the best do not extend the box in which those points are
    drawn. Otherwise each round of exploration would double the range of an unbounded parameter."""
    min_exploration_run_count: int = 12
    """Runs that must have looked for another minimum before a poor fit is put down to the model."""
    max_exploration_runs: float = 6
    """Runs, in units of N + 1, that may look for a better minimum than one that fits badly."""

    # Other minima

    profile_size: int = 13
    """Grid values across each parameter's range, which resolve minima a sixth of it apart.
    The rough kernel refines this grid and `min_rival_distance` in proportion to its terms."""
    profile_damping: float = 48
    """The other parameters may compensate by about a seventh of a width, where they are linear."""
    min_rival_distance: float = 0.2
    """A minimum that is nearer than this belongs to the estimate's own valley."""
    rival_variance_weight: float = 0.25
    """The share of the emulator's variance by which it may have overestimated a minimum's cost."""
    min_barrier: float = 4
    """The rise of the cost between two minima, without which they are one flat valley."""
    max_rival_count: int = 6
    """Minima of the profiles from which a descent starts, which bounds a round's computation."""
    max_rival_runs: float = 2
    """Runs, in units of N + 1, that may test other minima."""
    max_rival_excess: float = 6
    """Another minimum is reported if its cost is this close: 5% of the posterior density."""
    poor_misfit: float = 10
    """A fit this far above the noise is more often a local minimum than an imperfect model."""
    max_stuck_gain: float = 0.3
    """Such a fit is stuck if a round gains less than this fraction of its cost."""
    probe_fraction: float = 0.4
    """The part of a round that may test other minima, or probe the valley of a stuck fit."""

    # Convergence

    resolution_probability: float = 0.05
    """A change of cost is resolved if noise exceeds it with this probability."""
    resolution_sd: float = 2
    """It must also exceed this many sd of the cost of one run."""
    convergence_fraction: float = 0.5
    """The search has settled when gain and regret are below this fraction of the resolution."""
    max_regret_fraction: float = 0.1
    """Of the cost: the most regret that error bars which are widened for a misfit may excuse."""
    settled_round_count: int = 2
    """Consecutive settled rounds. The second tests the first one's prediction."""
    min_tested_runs: float = 4
    """Runs, in units of N + 1, that have tested the kernel so that one run can be that round."""
    max_emulator_share: float = 0.2
    """The emulator's share of the error variance, at which it widens intervals by 12%."""
    max_refined_share: float = 0.03
    """Above that share, a converged search continues while it has runs to spare."""
    spare_run_count: int = 16
    """Those runs, beyond the first N + 1. They measure a run's noise, and cut its sd fourfold."""
    max_refined_runs: float = 5
    """Their limit in units of N + 1, so that one or two parameters do not cost more."""
    max_posterior_variance: float = 1
    """The emulator's mean variance over the posterior, relative to the error variance. Above it
    the error bars are those of the emulator, not of the data."""
    max_tail_widening: float = 1.25
    """The factor by which draws at which it is above that may raise an sd."""
    max_gradient_share: float = 0.25
    """The variance that the emulator's gradient adds in any direction, on the same scale."""
    max_settled_round_count: int = 3
    """Settled rounds after which that is accepted, as it must be for an unbounded posterior.
    Further rounds hardly change the error bars."""
    negligible_gain: float = 2
    """A last step is not taken if it gains less than this multiple of the emulator's error."""
    contradiction_sd: float = 4
    """A run contradicts the emulator if its misfit is this many sd above the prediction."""
    max_unimproved_runs: float = 4
    """Runs since the best one, in units of N + 1, after which a search may have diverged."""
    diverged_misfit_ratio: float = 4
    """It has if the run nearest to its estimate fits this much worse, which no noise explains."""
    stall_runs: float = 8
    """Runs without a resolved gain, in units of N + 1, after which the search has stalled."""
    stall_rounds: int = 4
    """The fewest rounds that this takes, however large they are."""

    # Run lengths and time windows

    length_fractions: tuple[float, ...] = (0.25, 0.5)
    """The shortened averaging periods. A shorter one would save little beside its spin-up."""
    warm_length_fraction: float = 0.5
    """The period and spin-up of a warm-started run. Its start state would bias a shorter one."""
    near_gain: float = 3
    """A fit within noise ends the shortening of runs if it gains fewer resolutions than this."""
    min_transient: float = 40
    """Added to the squared distance from a warm start, which a slow model's persistence hides."""
    min_shortening_bias_sd: float = 3
    """In standard errors: the bias for which shortened runs are dropped, which costs new runs."""
    min_window_count: int = 8
    """Fewer windows say nothing about their autocorrelation, and serve only to show a drift."""
    max_window_count: int = 20
    """Time windows of a member, where no truth run sets their length."""
    max_window_values: float = 1e6
    """Values in the windows of one member, above which it returns its mean alone."""
    min_gain_per_noise: float = 40
    """A shortened run is used while the last step gained this many times its noise would cost."""
    max_stationary_autocorrelation: float = 0.4
    """Windows that are more autocorrelated show a trend or a cycle, so runs are not shortened."""
    min_window_noise_share: float = 1e-3
    """Windows that show less of the expected noise than this are not a time series."""
    max_pooled_variance_ratio: float = 2
    """A member's windows are pooled with the target's if their variance is within this factor."""
    max_pooled_misfit_ratio: float = 1.5
    """Pooling may raise the best member's misfit by this factor. With like weather it lowers it."""
    max_pooled_windows: int = 300
    """Those of the best runs that are kept, which determine the leading covariances."""
    max_pooled_values: float = 1e7
    """Values in all of those windows, which bounds the checkpoint to 80 MB."""
    min_drift_runs: int = 4
    """Runs whose trends are compared. Fewer leave under two degrees of freedom for the scatter."""
    max_drift_runs: int = 8
    """Only the best runs are near enough to the estimate to have its trend."""
    min_reported_drift: float = 2
    """In sd of the fit over one period. The bias is about as large if the relaxation takes one
    period, and smaller if it is faster."""

    # Short runs

    short_search_sd: float = 8
    """The first prior sd of an update, in radii. It is halved until the step is within one."""
    max_short_halvings: int = 60
    """Enough to bring any step above round-off within the radius."""
    radius_growth: float = 2
    """An accepted step allows the next to be this many times as long."""
    min_unexplained_variance: float = 1e-4
    """The least noise, relative to the residual, which regularises a fit with few outputs."""
    short_cost_allowance: float = 4
    """A step fits worse if it raises -2 log likelihood by more than this."""
    undamped_radius: float = 10
    """A radius that restricts no plausible step."""
    short_round_off: float = 1e-14
    """The least noise relative to the target, at the limit of double precision."""
    min_short_noise: float = 1e-100
    """The least noise of a target that is zero."""
    short_linearization_error: float = 0.1
    """The error of the last, untested step, relative to its length."""
    max_short_rounds: int = 40
    """Ends a fit of short runs that does not converge."""
    initial_short_radius: float = 1
    """The longest first step."""
    short_spread: tuple[float, float] = (0.001, 0.06)
    """The least and greatest sd of the sigma points. Short runs have no noise to average out."""
    short_spread_ratio: float = 50
    """The last step's length over that sd, which keeps curvature out of the Jacobian."""
    short_prior_sd: float = 0.75
    """Keeps a parameter near its start if short runs do not depend on it."""
    short_tolerance: float = 2.5e-4
    """A step that counts as none, and the precision at which a fit counts as exact."""
    short_step_cost: float = 0.3
    """A step that gains less than this, in units of the residual variance, is not significant."""
    max_bias_correlation: float = 0.9
    """Between neighbouring outputs. It makes 19 of them count as one."""
    radius_reduction: float = 3
    """By how much a rejected step shortens the next one."""
    short_coverage: int = 3
    """How often each direction is differenced before a fit in random subspaces may end."""
    agreement_probability: float = 0.01
    """Long runs overrule short runs if noise would explain their difference less often."""
    min_overruling_runs: float = 2
    """Long runs, in units of N + 1, after which a poor fit is no longer put down to the start."""
    min_initial_offset: float = 0.1
    """The narrowest first long round after short runs, which can still measure their bias."""

    # Error bars and verdict

    max_stated_run_share: float = 0.5
    """A run's largest share of a stated variance: the target is as uncertain as a run."""
    min_noise_share: float = 0.2
    """A combination of runs is a sample of their noise if at least this much of it is noise."""
    min_noise_samples: int = 3
    """Such samples that it takes to measure a correlation between outputs."""
    min_pure_share: float = 0.9
    """With less, lack of fit along the Jacobian would pass for a correlation between outputs."""
    min_pure_samples: int = 6
    """So many of the purest samples are used even so, as no correlation is worse to assume."""
    max_noise_samples: int = 32
    """Such samples that are expanded to all outputs, which bounds the memory."""
    noise_prior_count: float = 2
    """The weight, in samples, of the prior on each observation's run variance."""
    min_noise_correlation: float = 1.4
    """Outputs for each independent one, above which the runs' noise counts as correlated."""
    gradient_error_weight: float = 0.5
    """The part of the gradient's error that the posterior's own allowance for it does not cover."""
    uniform_precision: float = 12
    """The inverse variance of a uniform distribution over one width."""
    min_sensitivity: float = 0.1
    """A direction that moves the whitened outputs less than this over a width is not fitted."""
    rank_tolerance: float = 1e-7
    """Relative singular values below this are round-off, as inner products square it."""
    min_spectrum_size: int = 12
    """Values that an observation needs before its autocorrelation is estimated."""
    autocorrelation_score: float = 2.6
    """The score of the lag-1 autocorrelation that white noise exceeds once in 200 times."""
    spectrum_bandwidth: float = 3
    """The half width, in wavenumbers, of the window that smooths a spectrum."""
    spectrum_reach: int = 30
    """Where that window is truncated, at 1e-4 of its peak."""
    significance_level: float = 0.005
    """Of the test of all observations, and of the tests of single observations together."""
    min_reported_misfit: float = 1.25
    """A smaller excess is within the precision to which anyone states a noise."""
    min_free_fraction: float = 0.1
    """Of an observation's variance remains expected even if the parameters can fit it exactly."""
    min_degrees_of_freedom: float = 5
    """Correlation reduces the degrees of freedom to no fewer than a smoothed spectrum resolves."""
    stated_degrees_of_freedom: float = 1e6
    """A stated noise is taken as exact."""
    max_estimated_degrees_of_freedom: float = 20
    """Windows cannot show slow modes, so an estimated noise is never known better than this."""
    unmeasured_degrees_of_freedom: tuple[float, float] = (5, 7)
    """Those of the misfit and of the noise before the runs' scatter confirms an estimated noise.
    Between Held-Suarez runs with equal parameters, one misfit in twenty is above 4."""
    inconclusive_misfit: float = 3
    """An accepted misfit above this is not described as being at the noise level."""
    inconclusive_stated_misfit: float = 1.5
    """The same under a stated noise, if only correlation or the runs' scatter excuses it."""
    windows_per_degree_of_freedom: float = 2
    """Consecutive windows are correlated, so two of them count as one."""
    identifiable_sd: float = 0.25
    """A direction is identifiable if the data alone determine it to this fraction of a width."""

    # Posterior

    walker_count: int = 512
    """Walkers. Their number alone determines an sd to 3%, and the snapshots improve on that."""
    gibbs_sweeps: int = 6
    """Sweeps that draw the walkers from the truncated Gaussian approximation."""
    max_gaussian_error: float = 0.2
    """The range of its error in the cost, below which it is the posterior to 1% in each sd."""
    projection_steps: int = 8
    """Newton steps that bend those draws along a valley. A parabola needs one."""
    sampling_operations: float = 1e9
    """Multiplications that the Metropolis steps may take, about a second."""
    operations_per_parameter: int = 10
    """The cost of the kernel for one parameter and one run, in multiplications."""
    min_sampling_steps: int = 12
    """The fewest Metropolis steps, half of which are warm-up."""
    max_sampling_steps: int = 160
    """The most, which let the walkers follow a curved valley to its ends."""
    planning_steps: int = 30
    """The most in the first settled round, whose draws only guide runs to the tails."""
    planning_draw_count: int = 256
    """The draws that then are candidates."""
    tail_draw_count: int = 4
    """Further ones of highest variance, which a sample of that size may miss."""
    snapshot_interval: int = 5
    """Steps between the states that are kept."""
    move_sizes: tuple[float, float] = (0.02, 1.6)
    """Of proposals relative to the walkers' spread. The smallest suit narrow curved valleys.
    Those above 1 are cut to 1, the size at which a walker jumps between minima."""
    valley_degrees: tuple[int, ...] = (7, 4)
    """Of the polynomials that follow a valley along its widest axis, and along the widest two.
    A hyperbola, where only a product is determined, needs the first. More terms would overfit."""
    max_valley_score: float = 3
    """Beyond this many sd they are constant. Few walkers fix them there, so they would diverge."""
    chain_count: int = 4
    """The chains into which the stored draws are divided, each of different walkers."""
    stray_quantile: float = 0.1
    """The quantile of the walkers' costs against which a stray walker is judged."""
    stray_probability: float = 1e-4
    """A walker is stray if a Gaussian would exceed its cost with this probability."""
    max_posterior_reach: float = 4
    """Where the posterior of a parameter with an unbounded flat prior is truncated."""


OPTIONS = AutoOptions()
