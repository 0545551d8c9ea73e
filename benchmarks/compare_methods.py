"""Compare `auto` with outside methods on the problems in `suite/`.

    python benchmarks/compare_methods.py [--methods M ...] [--problems PREFIX ...] [--seeds 100 8]

The peers need DFO-LS and iterative_ensemble_smoother. A trial is solved at the first round whose
answer has a noise-free misfit within `Problem.tolerance` of `Problem.best_misfit`.
"""

import argparse
import zlib
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from suite import climates, extras, peers, regressions
from suite.auto import run_auto
from suite.peers import Trial
from suite.problem import Problem

type Record = dict[str, Any]

BUILDERS = regressions.BUILDERS | climates.BUILDERS | extras.BUILDERS
STANDARD_GROUPS = ["mgh", "nist", "gcm", "e3sm", "lorenz"]
METHODS = {
    "auto": run_auto,
    "auto-wide": partial(run_auto, batch_fraction=2),
    "dfols": peers.run_dfols,
    "lm": peers.run_levenberg_marquardt,
    "esmda": peers.run_esmda,
    "lhs-gp": peers.run_hypercube_emulator,
}


@cache
def build_problem(name: str, seed: int) -> Problem:
    """Return the instance of problem `name` whose target and random response `seed` draws."""
    return BUILDERS[name](np.random.default_rng([zlib.crc32(name.encode()), seed]))


def measure_trial(method: str, name: str, seed: int) -> Record:
    """Return the cost to solve (or infinity), the final excess in tolerances, and coverage."""
    problem = build_problem(name, seed)
    trial = Trial(problem, np.random.default_rng([seed, zlib.crc32(name.encode()), 1]))
    METHODS[method](trial)
    solved_at, answer, excess = (np.inf, np.inf), None, np.inf
    for round_count, (run_count, values) in enumerate([(0, problem.start), *trial.answers]):
        if answer is None or not np.array_equal(values, answer):
            answer = values
            excess = (problem.compute_misfit(values) - problem.best_misfit) / problem.tolerance
            if excess <= 1:
                solved_at = min(solved_at, (run_count, round_count))
    has_intervals = problem.has_truth and trial.sd is not None
    return {
        "method": method,
        "problem": name,
        "cost": solved_at[0] / (problem.parameter_count + 1),
        "runs_to_solve": solved_at[0],
        "rounds_to_solve": solved_at[1],
        "stop_cost": trial.run_count / (problem.parameter_count + 1),
        "stop_rounds": len(trial.answers),
        "excess": excess,
        "converged": trial.stop_reason == "converged",
        "blamed": problem.has_truth and "structural_error" in trial.codes,
        "covered": [*(abs(answer - problem.reference) <= 1.645 * trial.sd)]
        if has_intervals
        else [],
    }


def summarize_records(records: Sequence[Record]) -> dict[str, float]:
    """Return percentages of trials, and median costs. A bad point exceeds 3 tolerances."""
    column = {key: np.array([r[key] for r in records]) for key in records[0] if key != "covered"}
    covered = [flag for record in records for flag in record["covered"]]
    return {
        **{f"{limit}(N+1)": 100 * np.mean(column["cost"] <= limit) for limit in (3, 5, 10, 20)},
        "5 rounds": 100 * np.mean(column["rounds_to_solve"] <= 5),
        "final": 100 * np.mean(column["excess"] <= 1),
        "bad conv": 100 * np.mean(column["converged"] & (column["excess"] > 3)),
        "blamed": 100 * np.mean(column["blamed"]),
        "coverage": 100 * np.mean(covered) if covered else np.nan,
        "stop/N+1": np.median(column["stop_cost"]),
        "stop rnds": np.median(column["stop_rounds"]),
    }


def print_tables(records: Sequence[Record], methods: Sequence[str], names: Sequence[str]) -> None:
    print(f"{'solved: median runs/rounds':26}" + "".join(f"{method:>15}" for method in methods))
    for name in names:
        cells = []
        for method in methods:
            trials = [r for r in records if (r["method"], r["problem"]) == (method, name)]
            costs = np.array([[r["runs_to_solve"], r["rounds_to_solve"]] for r in trials], float)
            runs, rounds = np.quantile(costs, 0.5, axis=0, method="lower")
            median = f"{runs:g}/{rounds:g}" if runs < np.inf else "-"
            cells.append(f"{np.isfinite(costs[:, 0]).sum()}: {median}")
        print(f"{name:26}" + "".join(f"{cell:>15}" for cell in cells))
    rows = {m: summarize_records([r for r in records if r["method"] == m]) for m in methods}
    print(f"\n{'':16}" + "".join(f"{heading:>10}" for heading in rows[methods[0]]))
    for method, row in rows.items():
        print(f"{method:16}" + "".join(f"{value:10.1f}" for value in row.values()))


def main() -> None:
    methods = list(METHODS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    parser.add_argument("--problems", nargs="+", default=STANDARD_GROUPS, help="prefixes of names")
    parser.add_argument("--seeds", nargs=2, type=int, default=[0, 8], metavar=("FIRST", "COUNT"))
    arguments = parser.parse_args()
    names = [name for name in BUILDERS if name.startswith(tuple(arguments.problems))]
    records = [
        measure_trial(method, name, seed)
        for name in names
        for method in arguments.methods
        for seed in range(arguments.seeds[0], sum(arguments.seeds))
    ]
    print_tables(records, arguments.methods, names)


if __name__ == "__main__":
    main()
