"""Compare DRAM's effective samples per CPU second with pymcmcstat's, on a cheap function.

    python benchmarks/dram.py PYTHON_WITH_PYMCMCSTAT

Both start at the same point, and ArviZ computes the effective size of each chain's second half.
"""

import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

TOTAL_STEP_COUNT = 40_000
"""Summed over the chains."""

# This file also runs in pymcmcstat's environment, which may have an older Python and no sigmatune,
# so each side imports its packages where it uses them.


def build_cost_function(parameter_count):
    """Return -2 log density of a correlated Gaussian in `parameter_count` dimensions."""
    indices = range(parameter_count)
    precision = np.linalg.inv(0.9 ** np.abs(np.subtract.outer(indices, indices)))
    return lambda x, *_: x @ precision @ x


def compute_ess_rate(draws, seconds):
    """Return the mean effective size of `draws` (parameter, chain, draw), divided by `seconds`."""
    from arviz_stats.base import array_stats

    return array_stats.ess(draws, chain_axis=1, draw_axis=2).mean() / seconds


def run_pymcmcstat(parameter_count, seed, output_file):
    """Sample `parameter_count` parameters from `seed`; save the draws and time in `output_file`."""
    from pymcmcstat.MCMC import MCMC

    sampler = MCMC(rngseed=seed)
    sampler.data.add_data_set(np.zeros(1), np.zeros(1))
    for index in range(parameter_count):
        sampler.parameters.add_model_parameter(name=f"x{index}", theta0=1.0)
    cost_function = build_cost_function(parameter_count)
    sampler.model_settings.define_model_settings(sos_function=cost_function, sigma2=1)
    options = {"nsimu": TOTAL_STEP_COUNT, "method": "dram", "waitbar": False, "verbosity": 0}
    sampler.simulation_options.define_simulation_options(**options)
    start_time = time.process_time()
    sampler.run_simulation()
    seconds = time.process_time() - start_time
    np.savez(output_file, seconds=seconds, draws=sampler.simulation_results.results["chain"])


def measure_pymcmcstat(python, parameter_count, seed):
    """Return pymcmcstat's rate for `parameter_count` and `seed`, in the interpreter `python`."""
    with TemporaryDirectory() as directory:
        file = Path(directory, "chain.npz")
        subprocess.run([python, __file__, str(parameter_count), str(seed), file], check=True)
        saved = np.load(file)
        return compute_ess_rate(
            saved["draws"][TOTAL_STEP_COUNT // 2 :].T[:, None], saved["seconds"]
        )


def measure_sigmatune(parameter_count, seed, chain_count):
    """Return sigmatune's rate for `parameter_count` and `seed`, with `chain_count` chains."""
    import sigmatune

    compute_cost = build_cost_function(parameter_count)
    parameters = {f"x{index}": 1 for index in range(parameter_count)}
    settings = {"steps": TOTAL_STEP_COUNT // chain_count, "chains": chain_count, "seed": seed}
    start_time = time.process_time()
    chains = sigmatune.sample(lambda x: -compute_cost(x) / 2, parameters, **settings)
    return compute_ess_rate(chains.to_dataarray().values, time.process_time() - start_time)


def compare_samplers(python):
    """Print the median rates over three seeds. `python` is pymcmcstat's interpreter."""
    measure_sigmatune(2, 0, 4)  # imports everything
    for count in (2, 8):
        rates = [
            [
                measure_sigmatune(count, seed, 4),
                measure_sigmatune(count, seed, 1),
                measure_pymcmcstat(python, count, seed),
            ]
            for seed in (1, 2, 3)
        ]
        four_chains, one_chain, peer = np.median(rates, axis=0)
        print(
            f"{count} parameters: {four_chains:.0f} per second with four chains, {one_chain:.0f} "
            f"with one, pymcmcstat {peer:.0f}: {four_chains / peer:.1f}x, {one_chain / peer:.1f}x"
        )


if __name__ == "__main__":
    if len(sys.argv) == 2:
        compare_samplers(sys.argv[1])
    else:
        run_pymcmcstat(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
