"""Benchmark the samplers on the examples. Name the benchmarks to run, or none for all.

python benchmarks/posteriors.py [examples normality local early sharing kuramoto core]
"""

import sys
import time
import tomllib
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import sigmatune
from sigmatune._support.resources import get_resource_path
from sigmatune.model import Run, load_model
from sigmatune.observations.specs import ObservationSpec
from support.densities import count_adaptation_steps

EXAMPLES = ["lorenz63-cil", "lorenz63-filter", "lorenz63-stochastic", "chua7", "chua7-noisy"]
EXAMPLES += ["kuramoto-sivashinsky", "turing", "lorenz63-summary"]
np.set_printoptions(precision=3, suppress=True)


def run_example(name, overrides):
    """Run the example `name` with `overrides`. Return its dataset and its diagnostics by code."""
    with TemporaryDirectory() as directory:
        campaign = Path(directory, "campaign")
        result = sigmatune.run(get_resource_path("examples") / name, campaign, overrides=overrides)
        diagnostics = sigmatune.status(campaign)["diagnostics"]
    return result, {diagnostic["code"]: diagnostic["message"] for diagnostic in diagnostics}


def compute_moments(result):
    """Return the mean and standard deviation of the second half of the draws in `result`."""
    draws = result.draws[len(result.draws) // 2 :]
    return draws.mean(("step", "chain")).values, draws.std(("step", "chain")).values


def measure_examples():
    """Print each example's error and posterior width over three seeds."""
    for name in EXAMPLES:
        table = tomllib.loads(
            (get_resource_path("examples") / name / "experiment.toml").read_text()
        )
        truth = np.array([table["truth"]["parameters"][key] for key in table["parameters"]])
        ranges = np.array(
            [entry["upper"] - entry["lower"] for entry in table["parameters"].values()]
        )
        prior_sd, rows = ranges / 12**0.5, []
        for seed in (11, 12, 13):
            start_time = time.perf_counter()
            result, diagnostics = run_example(name, {"seed": seed})
            mean, sd = compute_moments(result)
            rows.append((np.abs(mean - truth) / sd, sd / prior_sd, sd / np.abs(truth)))
            print(
                f"  {result.long_runs} runs, {time.perf_counter() - start_time:.0f} s", *diagnostics
            )
        z_scores, sd_ratios, relative_sd = np.array(rows).swapaxes(0, 1)
        print(
            f"{name}: error at most {z_scores.max():.1f} sd; sd at most {sd_ratios.max(0)} of "
            f"the prior's, and {100 * relative_sd.mean(0)}% of the value",
            flush=True,
        )


def check_normality():
    """Print the chi-square check of Lorenz '63 for few and for many radii."""
    for radii in (10, 92):
        overrides = {"observe": {"variable": "state"}, "budget.steps": 1, "likelihood.radii": radii}
        print(radii, "radii:", run_example("lorenz63-cil", overrides)[1])


def compare_la_mcmc_with_am():
    """Print the run counts and posterior moments of both samplers on Lorenz '63."""
    exact, _ = run_example("lorenz63-cil", {"method.name": "am"})
    exact_mean, exact_sd = compute_moments(exact)
    print(f"am: {exact.long_runs} runs, {exact_mean} +- {exact_sd}. {exact.verdict}")
    approximate, _ = run_example("lorenz63-cil", {})
    mean, sd = compute_moments(approximate)
    print(
        f"la-mcmc: {approximate.long_runs} runs, {exact.long_runs / approximate.long_runs:.0f}x "
        f"fewer; means differ by {(mean - exact_mean) / exact_sd} sd, sd ratio {sd / exact_sd}",
        flush=True,
    )


def measure_early_rejection():
    """Print the fraction of the model time that early rejection saves."""
    early, complete = (
        run_example("lorenz63-summary", {"method.early_rejection": is_enabled})[0]
        for is_enabled in (True, False)
    )
    assert early.draws.equals(complete.draws)
    print(early.verdict, f"Measured: {1 - early.total_core_hours / complete.total_core_hours:.0%}.")


def measure_shared_adaptation():
    """Print the quartiles of the steps that adaptation takes with four chains and with one."""
    for chain_count in (4, 1):
        steps = [count_adaptation_steps(chain_count, seed) for seed in range(20)]
        print(f"{chain_count} chains: adapted after {np.percentile(steps, [25, 50, 75])} steps")


def time_kuramoto_samples():
    """Time the paper's samples: 1024 points from one run of 150,000, or 128 runs of 4,500."""
    model = load_model({"adapter": "kuramoto-sivashinsky"})
    observe = [ObservationSpec(variable="state")]
    for member_count, length, discard in ((1, 150_004, 500), (128, 4500, 500), (128, 200, 40)):
        runs = [
            Run({}, length, discard, observe, seed, windows=1024 // member_count, sampled=True)
            for seed in range(member_count)
        ]
        start_time = time.process_time()
        results = model.simulate(runs)
        print(f"{member_count} members of {length}: {time.process_time() - start_time:.2f} s")
        assert all(np.isfinite(result.observed["state"].values).all() for result in results)


def sample_held_suarez():
    """Compare LA-MCMC with UKI on the core, with 150 long runs in total and no short runs.

    Long runs leave one direction unidentifiable, so the posterior requires proper priors.
    """
    with TemporaryDirectory() as directory:
        file = sigmatune.init("held-suarez-demo", directory)
        file.write_text(file.read_text().replace('[short]\nlength = "3 hours"', ""))
        starts = {"efolda": 30, "efolds": 6, "delta_T_y": 45, "delta_theta_z": 15}
        priors = {k: {"start": x, "sd": x / 2, "prior": "lognormal"} for k, x in starts.items()}

        def run_stage(name, overrides, previous=None):
            reuse = previous and Path(directory, previous)
            overrides = overrides | {"parameters": priors}
            result = sigmatune.run(file, Path(directory, name), overrides=overrides, reuse=reuse)
            print(
                f"{name}: {result.long_runs} runs, {result.estimate.values} +- {result.sd.values}"
            )
            print(result.verdict)
            return result

        uki = run_stage("uki", {})
        settings = {"method.name": "la-mcmc", "budget.long_runs": 150 - uki.long_runs}
        mcmc = run_stage("la-mcmc", settings, "uki")
        final_uki = run_stage("final-uki", {"budget.long_runs": 20}, "la-mcmc")
        print("sd ratio to uki:", mcmc.sd.values / uki.sd.values)
        print("sd ratio to final-uki:", mcmc.sd.values / final_uki.sd.values)


BENCHMARKS = {
    "examples": measure_examples,
    "normality": check_normality,
    "local": compare_la_mcmc_with_am,
    "early": measure_early_rejection,
    "sharing": measure_shared_adaptation,
    "kuramoto": time_kuramoto_samples,
    "core": sample_held_suarez,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[name]()
