"""The wall time of `auto` when one long run in ten takes ten times as long because it is queued.

python benchmarks/queue_delays.py simulated [SEEDS]    the driver's rule on a simulated clock
python benchmarks/queue_delays.py slurm [SEEDS]        the driver itself, on a private Slurm

The method and the models are real. A run takes one time unit, or ten if it is delayed. On Slurm a
run sleeps for `RUN_SECONDS`, and every tenth job is submitted with a later start time. A second
job for a stuck member counts as a run, although only one of the two runs the model.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from sigmatune._support.names import LONG
from sigmatune.driver.ensemble import MAX_DUPLICATED_JOB_COUNT
from sigmatune.execution.jobs import GRACE_RUN_FRACTION
from sigmatune.problem.calibrator import Calibrator
from sigmatune.problem.registry import get_method_spec
from support import clusters, trials
from support.commands import get_status, start_sigmatune

DELAY_PERIOD, DELAYED_DURATION, MAX_RUN_COUNT = 10, 10, 100
PROBLEMS = {
    "Lorenz '63, no short runs": trials.TWINS["Lorenz '63, no short runs"],
    "Lorenz '63, biased short runs": trials.PROBLEMS["biased-short-runs"],
    "reduced Lorenz '96": trials.PROBLEMS["lorenz96-reduced"],
}
RUN_SECONDS = 25
"""Long enough that starting Python and Slurm's own latency are a small part of a run."""
SLEEPING_MODEL = f'''
import random, time

def run(parameters, length, seed):
    """Integrate Lorenz '63 with the midpoint rule, and sample it once in each time unit."""
    end_time = time.monotonic() + {RUN_SECONDS}
    sigma, rho, beta = (parameters[name] for name in ("sigma", "rho", "beta"))
    x, y, z, step, rows = random.Random(seed).gauss(1, 1), 1, 20, 0.01, []
    for index in range(100 * round(length)):
        u = x + step / 2 * sigma * (y - x)
        v = y + step / 2 * (x * (rho - z) - y)
        w = z + step / 2 * (x * y - beta * z)
        x += step * sigma * (v - u)
        y += step * (u * (rho - w) - v)
        z += step * (u * v - beta * w)
        rows.append((z, x * x, y * y, z * z))
    time.sleep(max(0, end_time - time.monotonic()))
    return {{
        name: [sum(column[start : start + 100]) / 100 for start in range(0, len(rows), 100)]
        for name, column in zip(("z", "xx", "yy", "zz"), zip(*rows))
    }}
'''
EXPERIMENT = f"""
model = {{ adapter = "python", file = "model.py", function = "run" }}
observe = [{{variable = "z"}}, {{variable = "xx"}}, {{variable = "yy"}}, {{variable = "zz"}}]
long = {{ length = 520, discard = 20 }}
truth.parameters = {{ sigma = 10, rho = 28, beta = 2.6667 }}
budget.long_runs = {MAX_RUN_COUNT}
[parameters]
sigma = {{ start = 7, lower = 0 }}
rho = {{ start = 35, lower = 0 }}
beta = {{ start = 2, lower = 0 }}
"""
# A campaign's file `submitted` has the time of each job. The script names the job's directory.
DELAYING_SBATCH = f"""
script=$(cat) && campaign=${{script#*exec >>}} && counter=${{campaign%%/out/members/*}}/submitted
case $script in *members/truth*) ;; *)
    date +%s.%N >>"$counter"
    [ $(($(wc -l <"$counter") % {DELAY_PERIOD})) != 0 ] ||
        set -- --begin=now+{(DELAYED_DURATION - 1) * RUN_SECONDS} "$@"
esac
printf '%s\\n' "$script" | $original "$@"
"""
MAX_CONCURRENT_CAMPAIGNS = 8


def simulate_calibration(trial, seed, handles_delays):
    """Return the wall time, the long runs submitted and the final misfit of `trial`."""
    experiment, random = trial.experiment, np.random.default_rng(seed)
    spec = get_method_spec(experiment.method)
    method = spec.create(experiment.method, trial.problem, experiment.short)
    state = method.create_state(experiment.space.start_values)
    calibrator = Calibrator(method, state, experiment.create_random)
    clock, run_count, late_runs = 0.0, 0, []
    for number, proposal in enumerate(calibrator, 1):
        outputs = trial.run_round(proposal, number)
        if proposal.configuration != LONG:
            calibrator.tell(outputs)
            continue
        if run_count + len(outputs) > MAX_RUN_COUNT:
            break
        run_count += len(outputs)
        is_late = random.random(len(outputs)) < 1 / DELAY_PERIOD
        is_duplicated = handles_delays and 0 < is_late.sum() <= MAX_DUPLICATED_JOB_COUNT
        if is_duplicated:
            run_count += is_late.sum()
            is_late &= random.random(len(outputs)) < 1 / DELAY_PERIOD
            clock += GRACE_RUN_FRACTION
        if handles_delays and 0 < is_late.sum() <= proposal.max_deferred_count:
            late_proposal = replace(proposal, points=proposal.points[is_late])
            late_runs.append((clock + DELAYED_DURATION, late_proposal, outputs[is_late]))
            proposal = replace(proposal, points=proposal.points[~is_late])
            outputs = outputs[~is_late]
            clock += 1 + GRACE_RUN_FRACTION
        else:
            clock += DELAYED_DURATION if is_late.any() else 1
        while late_runs and late_runs[0][0] <= clock:
            calibrator.state = method.add_late_runs(calibrator.state, *late_runs.pop(0)[1:])
        calibrator.tell(outputs, proposal)
    return clock, run_count, trial.measure_misfit(calibrator.result.estimate)


def measure_simulated(seeds):
    """Yield each problem's name and its results on a simulated clock, by seed and mode."""
    for name, table in PROBLEMS.items():
        rows = []
        for seed in seeds:
            with trials.TwinTrial(table, seed) as trial, np.errstate(all="ignore"):
                rows.append([simulate_calibration(trial, seed, mode) for mode in (False, True)])
        yield name, rows


def run_calibration(slurm, directory, seed, handles_delays):
    """Return the time units after the truth run, the jobs submitted and the final misfit."""
    directory.mkdir()
    (directory / "model.py").write_text(SLEEPING_MODEL)
    (directory / "experiment.toml").write_text(f"seed = {seed}{EXPERIMENT}")
    counter, offset = directory / "submitted", 3 * seed % DELAY_PERIOD  # varies the first delay
    counter.write_text("\n" * offset)
    site = slurm.write_site(
        directory, f"wait_for_queued_members = {str(not handles_delays).lower()}"
    )
    out = directory / "out"
    driver = start_sigmatune("run", directory, "--out", out, "--site", site, cluster=slurm)
    output = driver.communicate()
    assert driver.returncode == 0, output
    submit_times = counter.read_text().split()
    time_units = (time.time() - float(submit_times[0])) / RUN_SECONDS
    status, job_count = get_status(out), len(submit_times)
    details = f"{time_units:.1f} time units, {job_count} runs, {status['stop_reason']}"
    print(f"  seed {seed}, {'default' if handles_delays else 'waiting'}: {details}", flush=True)
    return time_units, job_count, status["misfit"]


def measure_on_slurm(seeds):
    """Yield the problem's name and the driver's results on Slurm, by seed and mode."""
    with (
        TemporaryDirectory() as directory,
        clusters.Slurm() as slurm,
        slurm.wrap_command("sbatch", DELAYING_SBATCH),
        ThreadPoolExecutor(MAX_CONCURRENT_CAMPAIGNS) as threads,
    ):
        futures = [
            threads.submit(run_calibration, slurm, Path(directory, f"{seed}-{mode}"), seed, mode)
            for seed, mode in product(seeds, (False, True))
        ]
        results = [future.result() for future in futures]
        assert not slurm.list_jobs()
    yield "Lorenz '63 on Slurm", np.array(results, float).reshape(len(seeds), 2, -1)


def main(clock="simulated", seed_count=10):
    """Print the means over `seed_count` seeds on `clock`, when waiting and by default."""
    measure = {"simulated": measure_simulated, "slurm": measure_on_slurm}[clock]
    totals = np.zeros((2, 2))
    for name, rows in measure(range(1, int(seed_count) + 1)):
        means, misfits = np.mean(rows, axis=0)[:, :2], np.median(rows, axis=0)[:, 2]
        totals += means
        columns = zip(("wall time", "runs", "median misfit"), [*means.T, misfits], strict=True)
        text = "; ".join(f"{label} {old:.3g} -> {new:.3g}" for label, (old, new) in columns)
        print(f"{name}: {text}", flush=True)
    time_ratio, run_ratio = totals[1] / totals[0]
    print(f"the default takes {time_ratio:.0%} of the wall time and {run_ratio:.0%} of the runs")


if __name__ == "__main__":
    main(*sys.argv[1:])
