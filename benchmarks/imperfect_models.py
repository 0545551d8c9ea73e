"""The long runs and rounds until a fit is good: `auto` against the best fixed schedule.

    python benchmarks/imperfect_models.py [FIRST_SEED [SEED_COUNT [PROBLEM ...]]]

A fit is good if its misfit, by four runs that no method has seen, is below the 95% point of noise
alone, or within 10% of the best that any method reached for that seed. The problem `coarse-core`,
a T21 core on T42 targets, runs only if it is named. Its misfit is printed for several budgets.
"""

import sys
from itertools import product

import numpy as np
from scipy.special import chdtri

from support.trials import COARSE_CORE, PROBLEMS, TwinTrial

MAX_RUN_COUNT = 150
SMALL_BUDGET = 4
COARSE_CORE_BUDGETS = (9, 13, 45)
AUTO = ("auto", "current")


def measure_costs(table, seed):
    """Return each method's long runs and rounds until a good fit, or infinity if it has none."""
    schedules = ["ergodic", *["alternating", "block", "pretune"] * ("short" in table)]
    curves = {method: [] for method in [AUTO, *product(schedules, ("current", "prior"))]}
    with TwinTrial(table, seed) as trial:
        output_count = len(trial.problem.target)
        noise_level = chdtri(output_count, 0.05) / output_count
        for (schedule, noise), curve in curves.items():
            results = trial.iterate_results(MAX_RUN_COUNT, schedule=schedule, process_noise=noise)
            for run_count, result in results:
                curve.append((run_count, len(curve), trial.measure_misfit(result.estimate)))
                if curve[-1][2] <= noise_level:
                    break
    limit = max(noise_level, 1.1 * min(row[2] for curve in curves.values() for row in curve))
    return {
        method: next((row[:2] for row in curve if row[2] <= limit), (np.inf, np.inf))
        for method, curve in curves.items()
    }


def print_coarse_core_misfits(seed):
    """Print the misfit of the last estimate within each of `COARSE_CORE_BUDGETS` long runs."""
    with TwinTrial(COARSE_CORE, seed) as trial:
        results = list(trial.iterate_results(max(COARSE_CORE_BUDGETS), schedule="auto"))
        for budget in COARSE_CORE_BUDGETS:
            run_count, result = [pair for pair in results if pair[0] <= budget][-1]
            misfit = trial.measure_misfit(result.estimate)
            print(f"coarse-core, seed {seed}: {misfit:.3g} after {run_count} runs", flush=True)


def main(first_seed="6000", seed_count="20", *names):
    seeds = range(int(first_seed), int(first_seed) + int(seed_count))
    for name in names or PROBLEMS:
        if name == "coarse-core":
            for seed in seeds:
                print_coarse_core_misfits(seed)
            continue
        trials = [measure_costs(PROBLEMS[name], seed) for seed in seeds]
        costs = {method: np.array([trial[method] for trial in trials]) for method in trials[0]}
        for method, rows in costs.items():
            run_count, round_count = np.median(rows, axis=0)
            print(
                f"{name}, {'/'.join(method)}: {run_count:g} runs, {round_count:g} rounds, "
                f"{np.isfinite(rows[:, 0]).mean():.0%} of seeds, "
                f"{np.mean(rows[:, 0] <= SMALL_BUDGET):.0%} within {SMALL_BUDGET} runs",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
