"""Screening, importing and tuning two climates, on an emulator of E3SM run as a `command` model.

    python benchmarks/e3sm_workflow.py [screening] [import] [climates] [--seeds 3]

The environment variable LEAST_SQUARES_DATA names the directory that holds `quadtune/*.npy`.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import e3sm_model
import f90nml
import numpy as np
import tomli_w
from e3sm_model import LATITUDES, NOISE_SD, compute_terms, write_history
from scipy.stats import qmc
from suite.climates import E3SM_PARAMETERS
from suite.problem import DATA_DIRECTORY

import sigmatune

MEMBER_COUNT, RANKED_COUNT, QUADRATURE_COUNT = 60, 5, 200
MATRIX_DIRECTORY = DATA_DIRECTORY / "quadtune"
LOWER, DEFAULTS, UPPER = np.array([*E3SM_PARAMETERS.values()]).T
CLIMATES = {"long": "present-day", "warm": "plus-4k"}
"""The model's argument for each configuration."""


def compute_fields(values, configuration="long"):
    return compute_terms(MATRIX_DIRECTORY, CLIMATES[configuration], values, DEFAULTS).sum(axis=0)


def build_command(configuration):
    return [sys.executable, "e3sm_model.py", str(MATRIX_DIRECTORY), CLIMATES[configuration]]


def write_experiment(directory, seed, observe, **tables):
    """Write the namelist and an experiment with further `tables`, and return the latter's path."""
    physics = f90nml.Namelist(zip(E3SM_PARAMETERS, DEFAULTS.tolist(), strict=True))
    namelist = {"physics": physics, "run": {"seed": 1, "defaults": DEFAULTS.tolist()}}
    f90nml.Namelist(namelist.items()).write(directory / "input.nml")
    model = {
        "adapter": "command",
        "run": build_command("long"),
        "files": [e3sm_model.__file__],
        "namelist": "input.nml",
        "set": {"seed": "seed"},
        "output": "history.nc",
        "step": "1 day",
    }
    parameters = {
        name: dict(zip(("lower", "start", "upper"), row, strict=True))
        for name, row in E3SM_PARAMETERS.items()
    }
    common = {"seed": seed, "model": model, "parameters": parameters, "long": {"length": "5 years"}}
    path = directory / "experiment.toml"
    path.write_text(tomli_w.dumps(common | {"observe": observe} | tables))
    return path


def compute_exact_indices():
    """Return each parameter's share of the area-weighted variance, averaged over the fields."""
    fractions = (np.arange(QUADRATURE_COUNT) + 0.5) / QUADRATURE_COUNT
    terms = [
        compute_terms(MATRIX_DIRECTORY, "present-day", LOWER + fraction * (UPPER - LOWER), DEFAULTS)
        for fraction in fractions
    ]
    variances = np.var(terms, axis=0).mean(axis=-1) @ np.cos(np.radians(LATITUDES))
    return (variances / variances.sum(axis=0)).mean(axis=1)


def measure_screening(directory, seed):
    observe = [{"variable": name} for name in NOISE_SD]
    method = {"name": "design", "members": MEMBER_COUNT}
    sigmatune.run(write_experiment(directory, seed, observe, method=method), directory / "out")
    indices = sigmatune.open_emulator(directory / "out").sobol_indices
    estimated, exact = indices.total.mean("observation").values, compute_exact_indices()
    found = np.intersect1d(*(np.argsort(-row)[:RANKED_COUNT] for row in (estimated, exact)))
    return (
        f"{len(found)} of the {RANKED_COUNT} most influential; largest error of an index "
        f"{np.abs(estimated - exact).max():.3f}; lowest skill {float(indices.skill.min()):.2f}"
    )


def write_ensemble(directory, configurations, random):
    """Write a Latin hypercube's output in each of `configurations`, and return its table."""
    points = qmc.scale(
        qmc.LatinHypercube(len(LOWER), rng=random).random(MEMBER_COUNT), LOWER, UPPER
    )
    lines = [",".join([*E3SM_PARAMETERS, "configuration", "files"])]
    for index, values in enumerate(points):
        for configuration in configurations:
            name = f"{configuration}-{index}.nc"
            write_history(directory / name, compute_fields(values, configuration), random)
            lines.append(",".join([*map(str, values), configuration, name]))
    (directory / "runs.csv").write_text("\n".join(lines))
    return directory / "runs.csv"


def measure_import(directory, seed, has_warm_climate=False):
    """Import an ensemble and tune from it, with the response to +4 K if `has_warm_climate`."""
    random, tables = np.random.default_rng(seed), {}
    truth = LOWER + (UPPER - LOWER) * random.uniform(0.1, 0.9, len(LOWER))
    write_history(directory / "target.nc", compute_fields(truth), random)
    observe = [
        {"variable": name, "target": {"file": "target.nc"}, "noise": sd}
        for name, sd in NOISE_SD.items()
    ]
    if has_warm_climate:
        tables["configurations"] = {"warm": {"model": {"run": build_command("warm")}}}
        response = compute_fields(truth, "warm") - compute_fields(truth)
        write_history(directory / "response.nc", response, random)
        observe += [
            {
                "name": f"{name} response",
                "variable": name,
                "configuration": "warm - long",
                "target": {"file": "response.nc"},
                "noise": NOISE_SD[name] * np.sqrt(1 + e3sm_model.RUN_NOISE_FRACTION),
            }
            for name in ("SWCF", "LWCF")
        ]
    table = write_ensemble(directory, CLIMATES if has_warm_climate else ["long"], random)
    sigmatune.import_runs(
        write_experiment(directory, seed, observe, **tables), table, directory / "out"
    )
    result = sigmatune.resume(directory / "out")
    errors = result.estimate.values - truth
    relative_error = np.sqrt(np.mean((errors / (UPPER - LOWER)) ** 2))
    run_counts = sigmatune.status(directory / "out")["runs"]
    new_runs = " and ".join(f"{count} {name}" for name, count in run_counts.items() if count)
    return (
        f"{result.stop_reason} after {new_runs} runs; "
        f"misfit {result.final_misfit:.2f}; RMS error {relative_error:.3f} of the range; "
        f"{np.sum(np.abs(errors) < 2 * result.sd.values)} of {len(errors)} within 2 sd"
    )


MEASUREMENTS = {
    "screening": measure_screening,
    "import": measure_import,
    "climates": lambda directory, seed: measure_import(directory, seed, has_warm_climate=True),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=MEASUREMENTS)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.names or MEASUREMENTS:
        for seed in range(1, arguments.seeds + 1):
            with tempfile.TemporaryDirectory() as directory:
                print(
                    f"{name}, seed {seed}: {MEASUREMENTS[name](Path(directory), seed)}", flush=True
                )


if __name__ == "__main__":
    main()
