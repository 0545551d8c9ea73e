"""Measure every command and API entry on a small input, and on two that are ten times larger.

    python benchmarks/interfaces.py

Each figure is the CPU time and peak memory of one whole process and its children. A function that
mirrors a command is measured through that command. This script imports no large library, because
a child's peak memory starts from its parent's.
"""

import json
import math
import os
import subprocess
import sys
import time
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

PARAMETER_NAMES = "abcdef"
RUN_COUNT, OUTPUT_COUNT = 40, 300
"""Of the small input. Files, model days and sampler steps are proportional to the run count."""
EXPERIMENT = """
model.adapter = "command"
model.run = "./model.sh {arguments}"
model.links = "model.sh"
model.output = "y.csv"
observe = {{ variable = "y", target.file = "target.csv", noise = 0.1 }}
long.length = "1 day"
method = {{ name = "etki", schedule = "ergodic", members = {run_count} }}
budget = {{ rounds = 1, long_runs = 10_000, keep = "all" }}
"""
MODEL = """#!/bin/sh
awk -v text="$*" 'BEGIN {{ n = split(text, p); print "y"
  for (i = 1; i <= {output_count}; i++) {{
    y = 0; for (j = 1; j <= n; j++) y += sin(p[j] + i * j); print y }} }}' >y.csv
"""
TRUE_VALUE = 0.7
CALIBRATOR = """
import numpy as np
phases = np.outer(np.arange({output_count}), np.arange(1, 7))
model = lambda point: np.sin(point + phases).sum(1)
parameters = dict.fromkeys("abcdef", dict(start=0.4, lower=0, upper=1))
calibrator = Calibrator.from_target(parameters, model(0.7), 0.1, members={run_count})
for _ in range(2):
    calibrator.tell([model(point) for point in calibrator.ask().points])
calibrator.conclude()
"""
HISTORY_FILES = """
import sys; sys.path.append({directory!r})
import numpy as np, reduction
field = np.zeros((reduction.LEVEL_COUNT, {lat_count}, 128), "f4")
for day in range({run_count}):
    reduction.write_history(f"h{{day}}.nc", reduction.LAYOUTS[0], [day], field)
"""
CORRELATION_INTEGRAL = """
import numpy as np
CorrelationIntegral([np.random.default_rng(0).normal(size=(20, {point_count}, 3))]).normality
"""
KALMAN_FILTER = """
import numpy as np
ones = np.ones(3)
series = np.random.default_rng(0).normal(size=({step_count}, 3))
KalmanFilter(series, np.arange(3), ones, ones, ones, ones).costs(lambda states: 0.9 * states)
"""


def measure_process(*arguments):
    """Run Python with `arguments`, and return its CPU seconds and peak memory in MB."""
    with Path("process.log").open("w+") as log:
        process = subprocess.Popen([sys.executable, *arguments], stdout=log, stderr=log)
        _, process.returncode, usage = os.wait4(process.pid, 0)
    assert process.returncode == 0, Path("process.log").read_text()
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def measure_command(arguments):
    """Measure `sigmatune` with the blank-separated `arguments`."""
    return measure_process("-m", "sigmatune", *arguments.split())


def measure_api(name, source):
    """Measure the Python `source`, which uses `name` of `sigmatune`."""
    return measure_process("-c", f"from sigmatune import {name}\n{source}")


def write_experiment(run_count, output_count):
    """Write an experiment whose rounds have `run_count` runs of a program with `output_count`."""
    Path("model.sh").write_text(MODEL.format(output_count=output_count))
    Path("model.sh").chmod(0o755)
    subprocess.run(["./model.sh", *[str(TRUE_VALUE)] * len(PARAMETER_NAMES)], check=True)
    Path("y.csv").rename("target.csv")
    arguments = " ".join("{{" + name + "}}" for name in PARAMETER_NAMES)
    parameters = [
        f"parameters.{x} = {{ start = 0.4, lower = 0, upper = 1 }}" for x in PARAMETER_NAMES
    ]
    text = EXPERIMENT.format(arguments=arguments, run_count=run_count)
    Path("experiment.toml").write_text(text + "\n".join(parameters))


def write_ensemble(run_count):
    """Run the program at `run_count` points, and list them in `runs.csv`."""
    lines = [",".join([*PARAMETER_NAMES, "files"])]
    for index in range(run_count):
        values = [str(index * math.sqrt(prime) % 1) for prime in (2, 3, 5, 7, 11, 13)]
        subprocess.run(["./model.sh", *values], check=True)
        lines.append(",".join([*values, str(Path("y.csv").rename(f"y{index}.csv"))]))
    Path("runs.csv").write_text("\n".join(lines))


def wait_until_finished(campaign):
    """Wait for the background driver of `campaign`."""
    command = [sys.executable, "-m", "sigmatune", "status", campaign, "--json"]
    while json.loads(subprocess.check_output(command))["state"] != "finished":
        time.sleep(3)


def measure_campaigns(run_count, output_count):
    """Yield the name and measurement of each entry that depends on the runs and their outputs."""
    write_experiment(run_count, output_count)
    write_ensemble(run_count)
    method = "run experiment.toml --set method.schedule=auto --set method.name="
    yield "check", measure_command("check experiment.toml")
    yield "run", measure_command("run experiment.toml --out etki")
    yield "resume", measure_command("resume etki --set budget.rounds=2")
    yield "submit", measure_command("submit experiment.toml --out submitted")
    wait_until_finished("submitted")
    yield "cancel", measure_command("cancel submitted")
    yield "status", measure_command("status etki")
    yield "open_campaign", measure_api("open_campaign", "open_campaign('etki')")
    yield "run, design", measure_command(f"{method}design --out design")
    yield "run, history matching", measure_command(f"{method}history-matching --out waves")
    yield "import", measure_command("import experiment.toml runs.csv --out imported")
    yield "run --from", measure_command(f"{method}uki --from imported --out auto")
    yield "refit", measure_command("refit imported --set observe.y.noise=0.2")
    source = "emulator = open_emulator('imported'); emulator.predict({}); emulator.sobol_indices"
    yield "open_emulator", measure_api("open_emulator", source)
    yield "report", measure_command("report design")
    source = CALIBRATOR.format(run_count=run_count, output_count=output_count)
    yield "Calibrator", measure_api("Calibrator", source)

    directory, lat_count = str(Path(__file__).parent), output_count // 30
    source = HISTORY_FILES.format(directory=directory, run_count=run_count, lat_count=lat_count)
    measure_process("-c", source)
    files = " ".join(f"h{day}.nc" for day in range(run_count))
    yield "observe", measure_command(f"observe {files} --variable T")


def measure_other_entries(run_count):
    """Yield the name and measurement of each entry that has at most one size, from `run_count`."""
    step_count = 5 * run_count
    yield "--help", measure_command("--help")
    yield "schema", measure_command("schema experiment")
    yield "sites", measure_command("sites")
    yield "init", measure_command("init held-suarez-demo demo")
    yield "simulate", measure_command(f"simulate demo --length {run_count // 4}d --out simulation")
    measure_command("init lorenz63-summary chain")
    options = f"--set budget.steps={step_count} --set long.length=70"
    yield "run, sampler", measure_command(f"run chain {options} --out draws")
    yield "report, sampler", measure_command("report draws")
    yield "open_chains", measure_api("open_chains", "open_chains('draws')")
    source = f"sample(lambda x: -x @ x, dict(a=1, b=1), steps={5 * step_count})"
    yield "sample", measure_api("sample", source)
    source = CORRELATION_INTEGRAL.format(point_count=2 * step_count)
    yield "CorrelationIntegral", measure_api("CorrelationIntegral", source)
    yield "KalmanFilter", measure_api("KalmanFilter", KALMAN_FILTER.format(step_count=step_count))


def measure_in_new_directory(measure, *sizes):
    """Return the measurements, by name, that `measure` yields for `sizes`."""
    with TemporaryDirectory() as directory, chdir(directory):
        return dict(measure(*sizes))


def print_table(*columns):
    """Print a Markdown row for each name in `columns`, which map names to measurements."""
    for name in columns[0]:
        cells = ["{:.1f} s, {:.0f} MB".format(*column[name]) for column in columns]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    sizes = [(1, 1), (10, 1), (1, 10)]
    print("| | Small | 10 times the runs | 10 times the outputs |")
    print_table(
        *(
            measure_in_new_directory(measure_campaigns, runs * RUN_COUNT, outputs * OUTPUT_COUNT)
            for runs, outputs in sizes
        )
    )
    measure_in_new_directory(measure_other_entries, RUN_COUNT)  # compiles the core and the kernels
    print_table(*(measure_in_new_directory(measure_other_entries, n * RUN_COUNT) for n in (1, 10)))
