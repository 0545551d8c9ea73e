"""The error bars and verdicts of `auto`, against closed forms, full MCMC and planted errors.

python benchmarks/error_bars.py [linear] [shares] [grids] [mcmc] [structural] [folds] [twins]
"""

import sys
from collections import Counter
from dataclasses import replace

import numpy as np
from compare_methods import build_problem
from scipy.ndimage import gaussian_filter
from suite.auto import run_auto
from suite.peers import Trial

from support.calibrations import calibrate_folded_model, calibrate_linear_model
from support.trials import TWINS, TwinTrial, get_codes, get_sd

FIRST_SEED = 7400
INTERVAL_SCORE = 1.645
"""The half width of a 90% interval, in standard deviations."""
NONLINEAR_PROBLEMS = [
    "mgh/rosenbrock",
    "nist/Misra1a",
    "nist/Chwirut2",
    "nist/Gauss3",
    "extra/oscillator",
]
PLANTED_ERROR_PROBLEMS = [*NONLINEAR_PROBLEMS[1:], "nist/Rat43", "extra/energy-balance"]


def measure_linear_trials(output_count, run_share, seed_count):
    """Print the coverage, and the widths over the closed form for infinitely many runs."""
    ratios, finite_ratios, scores, blamed = [], [], [], []
    for seed in range(FIRST_SEED, FIRST_SEED + seed_count):
        random = np.random.default_rng([seed, output_count])
        jacobian = np.linalg.qr(random.normal(size=(output_count, 3)))[0].T
        jacobian = (
            (np.eye(3) + random.normal(0, 0.3, (3, 3))) @ jacobian * max(5, output_count**0.5 / 2)
        )
        error = random.normal(0, np.sqrt(1 - run_share), output_count)
        result, errors, run_count = calibrate_linear_model(jacobian, error, run_share**0.5, random)
        ratio = get_sd(result) / np.sqrt(np.diag(np.linalg.inv(jacobian @ jacobian.T)))
        ratios.append(ratio / np.sqrt(1 - run_share))
        finite_ratios.append(ratio / np.sqrt(1 - run_share + run_share / run_count))
        scores.append(errors / get_sd(result))
        blamed.append("structural_error" in get_codes(result))
    low, median, high = np.quantile(ratios, [0.1, 0.5, 0.9])
    print(
        f"{output_count:7} outputs, run's share {run_share:.0%}, {seed_count} seeds: "
        f"width {median:.2f} ({low:.2f} to {high:.2f}), "
        f"or {np.median(finite_ratios):.2f} for the runs that were made, "
        f"coverage {np.mean(np.abs(scores) < INTERVAL_SCORE):.0%}, "
        f"model blamed {np.mean(blamed):.0%}",
        flush=True,
    )


def measure_linear():
    for output_count in (4, 100, 10_000, 100_000):
        for run_share in (0, 0.5):
            measure_linear_trials(output_count, run_share, 20 if output_count <= 100 else 5)


def measure_shares():
    for run_share in (0, 0.1, 0.5):
        measure_linear_trials(36, run_share, 30)


def measure_grids():
    """Print the widths for one smooth target error that is sampled on ever finer grids."""
    for stride in (8, 4, 2):
        widths, scores = [], []
        for seed in range(FIRST_SEED, FIRST_SEED + 20):
            random = np.random.default_rng(seed)
            fields = gaussian_filter(random.normal(size=(4, 128, 256)), (0, 8, 8), mode="wrap")
            fields = (fields / fields.std())[:, ::stride, ::stride].reshape(4, -1)
            result, errors, _ = calibrate_linear_model(fields[:3], fields[3], 0, random)
            widths.append(get_sd(result))
            scores.append(errors / widths[-1])
        coverage = np.mean(np.abs(scores) < INTERVAL_SCORE)
        print(
            f"{fields.shape[1]:6} cells: sd {np.median(widths):.3f}, coverage {coverage:.0%}",
            flush=True,
        )


def sample_exact_posterior(problem, random, step_count=30_000):
    """Return the sd from adaptive Metropolis on the true function, with the target's own noise."""
    point, chain = problem.best_values, []
    cost, factor = 2 * problem.compute_misfit(point), 1e-4 * np.diag(problem.upper - problem.lower)
    for step in range(1, step_count):
        proposed = point + factor @ random.normal(size=len(point))
        if ((proposed >= problem.lower) & (proposed <= problem.upper)).all():
            proposed_cost = 2 * problem.compute_misfit(proposed)
            if proposed_cost < cost + 2 * random.exponential():
                point, cost = proposed, proposed_cost
        chain.append(point)
        if step % 500 == 0 and step <= step_count // 3:
            factor = 2 / np.sqrt(len(point)) * np.linalg.cholesky(np.cov(np.transpose(chain)))
    return np.std(chain[step_count // 3 :], axis=0)


def measure_mcmc():
    for name in NONLINEAR_PROBLEMS:
        ratios = []
        for seed in range(FIRST_SEED, FIRST_SEED + 3):
            trial = Trial(build_problem(name, seed), np.random.default_rng(seed))
            run_auto(trial)
            ratios.append(trial.sd / sample_exact_posterior(trial.problem, trial.generator))
        print(f"{name}: width over MCMC's {np.min(ratios):.2f} to {np.max(ratios):.2f}", flush=True)


def draw_orthogonal_bias(jacobian, smoothing, random):
    """Return an error of rms 2, smoothed over `smoothing` outputs and orthogonal to `jacobian`."""
    bias = gaussian_filter(random.normal(size=jacobian.shape[1]), smoothing)
    bias -= np.linalg.lstsq(jacobian.T, bias)[0] @ jacobian
    return 2 * bias / np.sqrt(np.mean(bias**2))


def measure_structural():
    """Print how often an error of twice the noise, which no parameter removes, is reported."""
    for output_count, smoothing in ((12, 0), (36, 0), (400, 10)):
        is_reported = []
        for seed in range(FIRST_SEED, FIRST_SEED + 20):
            random = np.random.default_rng(seed)
            jacobian = random.normal(size=(3, output_count))
            bias = draw_orthogonal_bias(jacobian, smoothing, random)
            error = bias + random.normal(0, 0.5**0.5, output_count)
            result, *_ = calibrate_linear_model(jacobian, error, 0.5**0.5, random)
            is_reported.append("structural_error" in get_codes(result))
        print(
            f"{output_count} outputs: reported in {np.mean(is_reported):.0%}",
            flush=True,
        )
    for name in PLANTED_ERROR_PROBLEMS:
        codes = Counter()
        for seed in range(FIRST_SEED, FIRST_SEED + 8):
            random = np.random.default_rng(seed)
            trial = Trial(plant_error(build_problem(name, seed), random), random)
            run_auto(trial)
            codes[trial.codes[0]] += 1
        print(f"{name}: {dict(codes)}", flush=True)


def plant_error(problem, random):
    """Return `problem` with an error of twice the noise, orthogonal to the truth's Jacobian."""
    truth, function = problem.reference, problem.function
    jacobian = np.array(
        [function(truth + step) - function(truth - step) for step in np.diag(1e-6 * truth)]
    )
    bias = draw_orthogonal_bias(jacobian, 0, random)
    return replace(problem, target=problem.target + bias)


def measure_folds(seed_count=20):
    """Print the verdicts on perfect twins with up to 2^N minima, and how many are solved."""
    for parameter_count, output_count in ((2, 30), (3, 30), (6, 30), (3, 6)):
        results, errors = zip(
            *(
                calibrate_folded_model(parameter_count, np.random.default_rng(seed), output_count)
                for seed in range(FIRST_SEED, FIRST_SEED + seed_count)
            ),
            strict=True,
        )
        codes = Counter(get_codes(result)[0] for result in results)
        solved_count = np.sum(np.abs(errors).max(1) < 0.02)
        print(
            f"{parameter_count} parameters, {output_count} outputs: {solved_count} solved,",
            dict(codes),
            flush=True,
        )


def measure_twins(seed_count=30):
    """Print the coverage on twins of the Lorenz systems, whose noise is estimated from windows."""
    for name, table in TWINS.items():
        scores, run_counts, blamed = [], [], []
        for seed in range(FIRST_SEED, FIRST_SEED + seed_count):
            with TwinTrial(table, seed) as trial:
                run_count, result = trial.calibrate()
            truth = [trial.experiment.truth.parameters[key] for key in trial.experiment.parameters]
            scores.append((result.estimate - truth) / get_sd(result))
            run_counts.append(run_count)
            blamed.append("structural_error" in get_codes(result))
        print(
            f"{name}: coverage {np.mean(np.abs(scores) < INTERVAL_SCORE):.0%}, "
            f"{np.median(run_counts):g} long runs, model blamed {np.mean(blamed):.0%}",
            flush=True,
        )


MEASUREMENTS = {
    "linear": measure_linear,
    "shares": measure_shares,
    "grids": measure_grids,
    "mcmc": measure_mcmc,
    "structural": measure_structural,
    "folds": measure_folds,
    "twins": measure_twins,
}

if __name__ == "__main__":
    for key in sys.argv[1:] or MEASUREMENTS:
        MEASUREMENTS[key]()
