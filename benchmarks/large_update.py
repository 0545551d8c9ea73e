"""The time and memory of one long round's own computation.

python benchmarks/large_update.py auto      50 parameters, 500 runs and 100,000 outputs
python benchmarks/large_update.py ergodic   100 parameters and a million outputs
"""

import resource
import sys
import time

import numpy as np

from sigmatune import Calibrator

SIZES = {"auto": (50, 100_000), "ergodic": (100, 1_000_000)}
AUTO_RUN_COUNT = 500


def print_usage(description, function):
    """Call `function`, and print its CPU time and the peak memory so far."""
    start_time = time.process_time()
    result = function()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(
        f"{description}: {time.process_time() - start_time:.1f} s, peak {peak:.2f} GB", flush=True
    )
    return result


def main(schedule):
    parameter_count, output_count = SIZES[schedule]
    random = np.random.default_rng(0)
    truth = random.normal(size=parameter_count) / 4
    owners = random.integers(parameter_count, size=output_count)

    def simulate(points):
        outputs = np.empty((len(points), output_count))
        for row, point in zip(outputs, points, strict=True):
            row[:] = random.normal(np.tanh(point / 2)[owners], 0.1)
        return outputs

    parameters = {f"p{index}": {"start": 0, "sd": 1} for index in range(parameter_count)}
    target = simulate([truth])[0]
    calibrator = Calibrator.from_target(parameters, target, 0.1 * np.sqrt(2), schedule=schedule)
    if schedule == "auto":
        points = random.uniform(
            -1, 1, (AUTO_RUN_COUNT - (parameter_count + 2) // 2, parameter_count)
        )
        calibrator.state = calibrator.method.add_evaluations(
            calibrator.state, points, simulate(points)
        )
    outputs = simulate(calibrator.ask().points)
    print_usage(f"a round of {len(outputs)} members", lambda: calibrator.tell(outputs))
    result = print_usage("the posterior and the verdict", calibrator.conclude)
    print(f"largest error {np.abs(result.estimate - truth).max():.1g}")


if __name__ == "__main__":
    main(*sys.argv[1:])
