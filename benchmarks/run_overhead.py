"""Time what the driver adds to runs of an external program, beside libEnsemble if it is given.

python benchmarks/run_overhead.py [PYTHON_WITH_LIBENSEMBLE]
"""

import os
import shlex
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from support.commands import COMMAND

PROGRAM = """
model = { adapter = "command", run = "./model.sh {{a}}", links = "model.sh", output = "out.csv" }
parameters.a = 1
observe = { variable = "y", target.file = "target.csv", noise = 0.1 }
long.length = "1 day"
method = { name = "etki", schedule = "ergodic" }
budget = { rounds = 1, long_runs = 10_000, keep = "all" }
"""
CORE_COUNT = os.cpu_count()
ENSEMBLES = {
    "compute for 1 s": (6, "(ulimit -t 1; while :; do :; done)"),
    "sleep for 30 ms": (300, "sleep 0.03"),
    "do nothing": (300, ""),
}


def write_program(workload):
    Path("model.sh").write_text(f"#!/bin/sh\n{workload}\nprintf 'y\\n%s\\n' $1 >out.csv\n")
    Path("model.sh").chmod(0o755)
    Path("target.csv").write_text("y\n2\n")
    Path("program.toml").write_text(PROGRAM)


def time_ensemble(argv):
    """Return the wall time, CPU time and mean interval between a core's runs of `argv`."""
    Path("starts").write_text("")
    before, start_time = os.times(), time.perf_counter()
    subprocess.run([*map(str, argv)], check=True, capture_output=True)
    after, wall = os.times(), time.perf_counter() - start_time
    cpu_seconds = sum(after[2:4]) - sum(before[2:4])  # the children's
    starts = np.sort(np.loadtxt("starts"))
    return np.array([wall, cpu_seconds, np.mean(starts[CORE_COUNT:] - starts[:-CORE_COUNT])])


def print_overheads(peer_python):
    """Print what each tool adds to the same runs under xargs, as the median of three."""
    launchers = {
        "xargs": lambda n: ["sh", "-c", f"seq {n} | xargs -n1 -P{CORE_COUNT} ./model.sh"],
        "sigmatune": lambda n: [
            *COMMAND,
            *f"run program.toml --set=method.members={n} --out o{time.time_ns()}".split(),
        ],
    }
    if peer_python:
        script = Path(__file__).with_name("time_libensemble.py")
        launchers["libEnsemble"] = lambda n: [peer_python, script, n, CORE_COUNT]
    print("| Runs | | Each run, ms | Wall time, s | Processor time, s |")
    for runs, (members, workload) in ENSEMBLES.items():
        write_program(f"date +%s.%N >>{shlex.quote(str(Path.cwd()))}/starts; {workload}")
        repetitions = np.array(
            [
                [time_ensemble(build_argv(members)) for build_argv in launchers.values()]
                for _ in range(3)
            ]
        )
        added = np.median(repetitions - repetitions[:, :1], axis=0)
        for name, (wall, cpu_seconds, period) in list(zip(launchers, added, strict=True))[1:]:
            share = wall / np.median(repetitions[:, 0, 0])
            cells = f"{1000 * period:.2f} | {wall:.2f} ({share:.1%}) | {cpu_seconds:.2f}"
            print(f"| {members} that {runs} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    with TemporaryDirectory() as directory:
        os.chdir(directory)
        print_overheads(sys.argv[1] if sys.argv[1:] else None)
