"""The core calibrated against two other models, whose own parameters are 40, 4, 60 and 10.

    python benchmarks/other_models.py isca OUT CLIMATOLOGY.nc
    python benchmarks/other_models.py cam OUT RUNDIR CASE SITE

RUNDIR holds a 400-day FHS94 run: means of T and U in its h0 files, and monthly initial files.
CASE, built on SITE, makes the three-hour targets from the last three of those.
"""

import sys
from pathlib import Path

import tomli_w

import sigmatune
from sigmatune._support.names import SHORT
from sigmatune.driver.cancellation import CancellationToken
from sigmatune.driver.results import require_outputs
from sigmatune.driver.runner import open_runner, prepare_site
from sigmatune.execution.sites import Site
from sigmatune.problem.loading import build_experiment
from sigmatune.reporting.terminal import log_to_terminal, print_status
from support.trials import load_example

NOISE = {"T": "0.3 K", "U": "0.8 m/s"}
"""Of the difference between two 200-day means."""


def calibrate_core(out, files, **changes):
    table = load_example("cesm-fhs94", budget={"long_runs": 24})
    table["model"] = {"adapter": "held-suarez", "snapshots": "cam"}
    del table["truth"], table["short"]
    mean = {"mean": ["lon", "lev"], "resolution": 10}
    table["observe"] = [
        {"variable": name, "target": {"file": files}, "noise": noise, **mean}
        for name, noise in NOISE.items()
    ]
    out.mkdir(exist_ok=True)
    (out / "experiment.toml").write_text(tomli_w.dumps(table | changes))
    sigmatune.run(out, out / "campaign")
    print_status(
        sigmatune.status(out / "campaign"), load_example("cesm-fhs94")["truth"]["parameters"]
    )


def calibrate_core_to_cam(out, run_directory, case, site):
    starts = sorted(Path(run_directory).glob("*.cam.i.*.nc"))[-3:]
    observe = [{"variable": name, "mean": ["lon", "lev"]} for name in NOISE]
    twin = build_experiment(load_example("cesm-fhs94", model__case=case, observe=observe))
    with open_runner(
        out / "cam", prepare_site(Site.load(site), twin, CancellationToken())
    ) as runner:
        short = twin.configurations[SHORT]
        runs = [short.build_run(twin.truth.parameters, start=start) for start in starts]
        require_outputs(runner.run_ensemble("short", twin.adapter, runs, is_long=False), "CAM")
    ends = sorted(out.glob("cam/members/short/*/*/run/*.h0.*-10800.nc"))
    forecasts = [{"start": str(a), "target": str(b)} for a, b in zip(starts, ends, strict=True)]
    means = [
        str(f)
        for f in sorted(Path(run_directory).glob("*.cam.h0.*.nc"))
        if f.stem[-16:] > "0001-07-21"
    ]
    calibrate_core(out, means, short={"length": "3 hours", "forecasts": forecasts})


if __name__ == "__main__":
    log_to_terminal()
    model_name, out, *arguments = sys.argv[1:]
    function = calibrate_core_to_cam if model_name == "cam" else calibrate_core
    function(Path(out).resolve(), *arguments)
