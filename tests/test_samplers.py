"""The samplers and likelihoods on plain functions."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_normal

import sigmatune
from sigmatune import CampaignError, CorrelationIntegral, InputError, KalmanFilter
from sigmatune.inference.likelihoods.distances import PointCloud
from sigmatune.inference.mcmc.convergence import ChainConvergence
from sigmatune.model import Run, load_model
from sigmatune.observations.specs import ObservationSpec
from support import core
from support.densities import count_adaptation_steps, whiten_banana, whiten_gaussian

PARAMETERS = {"a": 3, "b": 2}


def pool_draws(chains):
    """Return the draws of the dataset `chains` as (draw, parameter)."""
    return chains.to_dataarray().values.reshape(len(chains), -1).T


@pytest.mark.parametrize(("whiten", "noise"), [(whiten_gaussian, 0), (whiten_banana, 0.7)])
@pytest.mark.parametrize("method", ["am", "dram", "la-mcmc"])
def test_sample_recovers_the_target_moments(method, whiten, noise):
    random = np.random.default_rng(0)

    def log_likelihood(x):
        """Return a noisy value at `x` whose exponential is unbiased. The noise depends on x[0]."""
        sd = noise * (1 if method == "la-mcmc" else 1 + 0.5 * np.tanh(x[0]))
        return -0.5 * np.sum(whiten(x) ** 2) + random.normal(-(sd**2) / 2, sd)

    settings = {"method": method, "steps": 4000, "chains": 8, "batch": 100}
    z = whiten(pool_draws(sigmatune.sample(log_likelihood, PARAMETERS, **settings)))
    assert z.mean(0) == pytest.approx([0, 0], abs=0.12)
    assert np.cov(z.T) == pytest.approx(np.eye(2), abs=0.17)


@pytest.mark.parametrize("method", ["dram", "la-mcmc"])
def test_sample_averages_the_likelihood_over_noisy_residuals(method):
    """Unit noise on a unit Gaussian leaves a variance of 2."""
    random = np.random.default_rng(0)
    chains = sigmatune.sample(
        lambda x: random.normal(whiten_gaussian(x)), PARAMETERS, method=method, steps=8000
    )
    assert whiten_gaussian(pool_draws(chains)).var(0) == pytest.approx([2, 2], rel=0.25)
    assert (chains.calls < 250) == (method == "la-mcmc")


def test_sample_applies_priors_and_bounds_in_physical_units():
    parameters = {
        "flat": {"start": 0, "lower": 0, "upper": "top"},
        "top": {"start": 1, "upper": 3},
        "normal": {"start": 5, "sd": 2, "prior": "normal"},
        "log": {"start": 2, "sd": 1, "prior": "lognormal"},
    }
    x = pool_draws(sigmatune.sample(lambda _: 0.0, parameters, steps=6000, chains=8))
    assert (x[:, 0] <= x[:, 1]).all()
    assert x[:, :3].mean(0) == pytest.approx([1, 2, 5], abs=0.15)
    assert (np.median(x[:, 3]), x[:, 2].std()) == pytest.approx((2, 2), rel=0.06)


def test_eppes_recovers_the_mean_of_varying_optima():
    optima = np.random.default_rng(0).normal([1, -2], [0.3, 0.1], (400, 2))
    parameters = {name: {"start": 0, "sd": 2} for name in "ab"}
    path = sigmatune.sample(
        lambda x, window: 20 * (x - optima[window]),
        parameters,
        method="eppes",
        steps=400,
        members=100,
    )
    assert pool_draws(path)[-1] == pytest.approx([1, -2], abs=0.05)


def test_shared_adaptation_needs_fewer_steps_than_one_chain():
    shared_steps, independent_steps = (
        np.median([count_adaptation_steps(n, seed, 4) for seed in range(5)]) for n in (4, 1)
    )
    assert shared_steps < independent_steps / 1.5


def test_sample_reports_unknown_setting_and_non_finite_function():
    with pytest.raises(InputError, match="Did you mean 'chains'"):
        sigmatune.sample(lambda x: 0.0, PARAMETERS, chain=2)
    with pytest.raises(CampaignError, match="not finite"):
        sigmatune.sample(lambda x: np.nan, PARAMETERS)


def test_convergence_fails_for_short_constant_or_separated_chains():
    draws = np.random.default_rng(0).standard_normal((500, 4, 2))
    assert ChainConvergence.from_draws(draws).is_converged
    assert ChainConvergence.from_draws(draws[:, :1]).is_converged
    assert not ChainConvergence.from_draws(draws[:15]).is_converged
    assert "hardly moved" in ChainConvergence.from_draws(0 * draws).diagnose("ab").message
    draws[:, 0, 1] += 2
    assert (
        "have not converged: R-hat is up to 1.3"
        in ChainConvergence.from_draws(draws).diagnose("ab").message
    )


def test_kalman_filter_cost_is_exact_for_a_linear_system():
    transition, count = np.array([[0.9, 0.3], [-0.2, 0.8]]), 12
    initial_mean, initial_sd, error = (
        np.array([1.0, -1]),
        np.array([2.0, 0.5]),
        np.array([0.3, 0.1]),
    )
    series = np.random.default_rng(0).standard_normal((count, 1))
    # Each observation is a linear combination of the initial state and the process noise.
    powers = [np.linalg.matrix_power(transition, n)[1] for n in range(count + 1)]
    weights = np.array(
        [
            [powers[t - s] if s <= t else [0, 0] for s in range(count + 1)]
            for t in range(1, count + 1)
        ]
    )
    factors = (weights * [initial_sd, *[error] * count]).reshape(count, -1)
    exact = multivariate_normal(
        weights[:, 0] @ initial_mean, factors @ factors.T + 0.16 * np.eye(count)
    )
    kalman = KalmanFilter(series, np.array([1]), np.array([0.4]), error, initial_mean, initial_sd)
    growth_factors = np.array([1, 1e20])[:, None, None]
    costs = kalman.costs(lambda states: states @ transition.T * growth_factors, cases=2)
    assert costs[0] == pytest.approx(-2 * exact.logpdf(series[:, 0]), rel=1e-8)
    assert np.isnan(costs[1])


@given(
    st.integers(1, 700), st.integers(1, 90), st.sampled_from([1, 3, 4, 9, 10, 40]), st.booleans()
)
def test_count_pairs_matches_brute_force(first_count, second_count, dimension_count, has_ties):
    random = np.random.default_rng(first_count)
    a, b = (
        random.normal(100, 1, (count, dimension_count)) for count in (first_count, second_count)
    )
    a, b = (a.round(), b.round()) if has_ties else (a, b)
    radii = np.geomspace(0.3, 2.1, 5) * dimension_count**0.5
    expected = (cdist(a, b)[..., None] <= radii).sum((0, 1))
    assert (PointCloud(a).count_pairs(PointCloud(b), radii) == expected).all()


MPI_PROGRAM = """
import numpy as np
from mpi4py import MPI
from sigmatune.inference.likelihoods.distances import PointCloud
for dimension_count in (3, 20):
    a, b = map(PointCloud, np.random.default_rng(0).random((2, 3000, dimension_count)))
    shared = a.count_pairs(b, [0.2, 1.5], max_threads=2, comm=MPI.COMM_WORLD)
    assert MPI.COMM_WORLD.size == 3 and (shared == a.count_pairs(b, [0.2, 1.5])).all()
"""


def test_count_pairs_gives_the_same_total_across_ranks_and_threads():
    argv = ["mpiexec", "-n", "3", sys.executable, "-c", MPI_PROGRAM]
    assert subprocess.run(argv, env=core.ENVIRONMENT, timeout=120).returncode == 0


def simulate_lorenz_epochs(count, **parameters):
    """Return `count` epochs of Lorenz '63 with `parameters`, as (epoch, point, dimension)."""
    observe = [ObservationSpec(variable="state")]
    run = Run(parameters, 20 + 500 * count, 20, observe, count, windows=500 * count, sampled=True)
    (result,) = load_model({"adapter": "lorenz63", "step": 0.02}).simulate([run])
    return result.observed["state"].values.reshape(count, 500, 3)


@pytest.mark.parametrize("radii", [10, 92])
def test_correlation_features_are_gaussian_and_distinguish_attractors(radii):
    likelihood, random = (
        CorrelationIntegral([simulate_lorenz_epochs(48)], radii),
        np.random.default_rng(0),
    )
    distance, max_distance = likelihood.normality
    assert distance < max_distance
    true_cost, perturbed_cost = (
        np.median(
            [
                -2 * likelihood.log_likelihood([epoch], random)
                for epoch in simulate_lorenz_epochs(9, rho=rho)
            ]
        )
        for rho in (28, 32)
    )
    assert 0.5 * radii < true_cost < 2 * radii < perturbed_cost


def test_normality_check_fails_for_inhomogeneous_epochs():
    epochs = simulate_lorenz_epochs(48)
    epochs[:4] /= 2
    distance, max_distance = CorrelationIntegral([epochs]).normality
    assert distance > max_distance
