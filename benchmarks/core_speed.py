"""Time the core on one processor core, beside Dinosaur or another revision of the core.

    python benchmarks/core_speed.py [--dinosaur PYTHON] [--baseline CHECKOUT]
                                    [--precision single|double] [--grid TRUNCATION LEVELS]

Each figure is the minimum CPU time of interleaved runs, in seconds per model day. The core's runs
include start-up, the running mean of T and its output; Dinosaur's exclude compilation. A virtual
core's speed varies within seconds, so the median ratio of consecutive runs is given as well.
"""

import argparse
import os
import resource
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from support import core

GRIDS = ((42, 30), (85, 30), (42, 20))
STEP_SECONDS = {42: 1200, 85: 600}
STEP_COUNTS = {42: 360, 85: 72}
PRECISION_BITS = {"single": 32, "double": 64}
REPEAT_COUNT = 9


def build_baseline(checkout, directory, precision):
    """Compile the core of `checkout` in `precision` under `directory`; return the executable."""
    build_directory = directory / f"baseline-{precision}"
    configure = ["-S", checkout / "fortran", "-B", build_directory, f"-DPRECISION={precision}"]
    for arguments in (configure, ["--build", build_directory]):
        command = [sys.executable, "-m", "cmake", *arguments]
        subprocess.run(command, env=os.environ | {"FC": "mpifort"}, check=True, capture_output=True)
    return build_directory / "held_suarez"


def get_child_cpu_seconds():
    """Return the user and system time of all finished child processes."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def time_core(executable, directory, truncation, level_count):
    """Return the CPU seconds per model day of `executable` at `truncation` and `level_count`."""
    step_count, step_seconds = STEP_COUNTS[truncation], float(STEP_SECONDS[truncation])
    namelist = {"truncation": truncation, "levels": level_count, "dtime": step_seconds}
    namelist |= {"stop_step": step_count, "mean_steps": step_count, "fincl": ["T"]}
    start_seconds = get_child_cpu_seconds()
    core.run_core(executable, directory, **namelist)
    return (get_child_cpu_seconds() - start_seconds) * 86400 / (step_count * step_seconds)


def time_dinosaur(python, truncation, level_count, precision):
    """Return the CPU seconds per model day of Dinosaur's faster transform, run by `python`."""
    script = Path(__file__).with_name("time_dinosaur.py")
    arguments = (truncation, level_count, STEP_SECONDS[truncation], PRECISION_BITS[precision])
    command = ["taskset", "-c", "0", python, script, *map(str, arguments)]
    return min(float(subprocess.check_output([*command, kind])) for kind in ("plain", "fast"))


def compare_speeds(directory, precision, grids, baseline_checkout, dinosaur_python):
    """Print the core's time in `precision` on each of `grids`, and that of the given peers."""
    executables = {"core": core.build_executables()[precision]}
    if baseline_checkout:
        executables["baseline"] = build_baseline(baseline_checkout, directory, precision)
    for grid in grids:
        samples = [
            {name: time_core(path, directory, *grid) for name, path in executables.items()}
            for _ in range(REPEAT_COUNT)
        ]
        seconds = {name: min(sample[name] for sample in samples) for name in executables}
        if dinosaur_python:
            seconds["Dinosaur"] = time_dinosaur(dinosaur_python, *grid, precision)
        columns = [
            f"{name} {value:.3f} ({value / seconds['core']:.2f}x)"
            for name, value in seconds.items()
        ]
        if baseline_checkout:
            ratios = [sample["baseline"] / sample["core"] for sample in samples]
            columns.append(f"pairs {median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")
        print("T{} L{}".format(*grid), precision, *columns, sep="  ", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dinosaur", help="a Python interpreter with dinosaur installed")
    parser.add_argument("--baseline", type=Path, help="a checkout of another revision")
    parser.add_argument("--precision", choices=PRECISION_BITS, help="default: both")
    parser.add_argument("--grid", nargs=2, type=int, help="truncation (42 or 85) and levels")
    arguments = parser.parse_args()
    grids = [arguments.grid] if arguments.grid else GRIDS
    with TemporaryDirectory() as directory:
        for precision in [arguments.precision] if arguments.precision else PRECISION_BITS:
            compare_speeds(
                Path(directory), precision, grids, arguments.baseline, arguments.dinosaur
            )


if __name__ == "__main__":
    main()
