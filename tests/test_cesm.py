"""Campaigns with the `cesm` adapter, on mock case scripts whose executable is the bundled core."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest

import sigmatune
from sigmatune import CampaignError, InputError
from sigmatune_models.cesm.cime import Case, find_run_failure
from support import cime, commands, core
from support.commands import run_sigmatune, start_sigmatune, wait_until

DAY = 86400
CORE_GRID = {"truncation": 10, "levels": 7, "dtime": 1800, "fincl": "T"}


@pytest.fixture
def create_case(tmp_path, core_executables):
    def create_mock_case(version="2.1", **options):
        (tmp_path / "experiment.toml").write_text(commands.TINY_CASE)
        return cime.make_case(tmp_path, version, core_executables["double"], **options)

    return create_mock_case


def get_modification_times(directory):
    return {file: file.stat().st_mtime_ns for file in [directory, *directory.rglob("*")]}


@pytest.mark.parametrize("version", ["2.1", "3"])
def test_run_calibrates_a_batch_case_without_modifying_it(create_case, tmp_path, version):
    base = create_case(version)
    original_times = get_modification_times(base)
    result = sigmatune.run(tmp_path, tmp_path / "out")
    assert result.estimate.item() == pytest.approx(60, rel=1e-4)
    assert get_modification_times(base) == original_times
    assert not any((tmp_path / "run").iterdir())
    assert len((tmp_path / "bld/clones").read_text().split()) <= os.cpu_count() < result.short_runs
    assert not (tmp_path / "out/shared").exists()
    (base / "user_nl_cam").write_text("co2vmr = 7e-4")
    with pytest.raises(InputError, match="user_nl_cam has changed"):
        sigmatune.resume(tmp_path / "out")


@pytest.mark.parametrize(
    ("version", "length", "steps"),
    [
        ("e3sm", "3 hours", {"stop_step": 6, "snapshot_steps": 6}),
        ("2.1", "5 days", {"stop_step": 240, "mean_start": 48, "mean_steps": 192}),
    ],
)
def test_simulate_equals_a_direct_run(
    create_case, tmp_path, core_executables, version, length, steps
):
    create_case(version)
    actual = sigmatune.simulate(tmp_path, tmp_path / "out", length=length)["T"]
    (request,) = tmp_path.glob("out/members/*/*/1/run/request.json")
    (settings,) = json.loads(request.read_text())["settings"].values()
    pertlim = float(settings["pertlim"])
    core.run_core(
        core_executables["double"], tmp_path / "direct", pertlim=pertlim, **CORE_GRID, **steps
    )
    expected = sigmatune.observe(list(tmp_path.glob("direct/h*.nc")), "T")
    np.testing.assert_allclose(actual, expected, rtol=1e-12)


def test_run_starts_forecasts_from_initial_files(create_case, tmp_path, core_executables):
    create_case()
    initial_file = core.write_baroclinic_jet(tmp_path / "initial.nc", 16, 7, perturbation=1)
    settings = CORE_GRID | {"ncdata": initial_file, "stop_step": 6, "snapshot_steps": 6}
    core.run_core(core_executables["double"], tmp_path / "real", **settings)
    text = commands.TINY_CASE.replace("truth = {", "# {").replace("long_runs = 1", "long_runs = 0")
    core_text = text.replace("model = {", "# {").replace("contrast", "delta_T_y")
    overrides = {
        "short.forecasts": [{"start": "initial.nc", "target": "real/h1.*.nc"}],
        "observe.target.file": "real/h1.*.nc",
        "observe.noise": "1 K",
    }
    core_model = {"model": {"adapter": "held-suarez", "truncation": 10, "levels": 7}}
    for name, experiment, model in [("cesm", text, {}), ("core", core_text, core_model)]:
        (tmp_path / "experiment.toml").write_text(experiment)
        result = sigmatune.run(tmp_path, tmp_path / name, overrides=overrides | model)
        assert result.estimate.item() == pytest.approx(60, rel=1e-4)


@pytest.mark.parametrize("version", ["2.1", "3"])
def test_simulate_reports_a_crash_regardless_of_exit_status(create_case, tmp_path, version):
    create_case(version)
    overrides = {"model.set.held_suarez_efolda": "contrast", "truth.parameters.contrast": -1}
    with pytest.raises(CampaignError, match=r"failed: ERROR.* must be positive.*RUN FAIL"):
        sigmatune.simulate(tmp_path, tmp_path / "out", overrides=overrides)
    logs = tmp_path.glob("out/members/*/*/1/model.log")
    assert "must be positive" in next(logs).read_text()


def test_simulate_names_an_unknown_namelist_variable(create_case, tmp_path):
    create_case(is_exposed=False)
    with pytest.raises(CampaignError, match="held_suarez_delta_t_y not found"):
        sigmatune.simulate(tmp_path, tmp_path / "out")


def test_check_rejects_a_long_run_that_the_case_cannot_make(create_case, tmp_path, monkeypatch):
    create_case("3", COMP_GLC="cism")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="GLC_NCPL"):
        sigmatune.check(tmp_path, overrides={"long.length": "128 hours"})


def test_check_names_a_parameter_without_effect(create_case, tmp_path, monkeypatch):
    create_case()
    monkeypatch.chdir(tmp_path)
    text = commands.TINY_CASE.replace("held_suarez_delta_T_y", "zmconv_ke")
    (tmp_path / "experiment.toml").write_text(text)
    with pytest.raises(CampaignError, match="Changing contrast left"):
        sigmatune.check(tmp_path)


@pytest.mark.parametrize(
    ("command", "overrides", "message"),
    [
        ("echo '\n# note' >>user_nl_cam", {}, "user_nl_cam, line 4: a # would hang"),
        ("./case.setup --reset", {}, "has not been built"),
        ("rm ../bld/cesm.exe", {}, "has not been built"),
        ("rm .case.run", {}, "not a case that is set up"),
        ("./xmlchange NINST=4", {}, "several instances"),
        ("./xmlchange COMP_ATM=scream", {}, "EAMxx"),
        ("./xmlchange RUN_TYPE=branch", {}, "no files of its reference case, case.std"),
        ("touch -d tomorrow SourceMods/src.cam/a.F90", {}, "a.F90 is newer than"),
        ("", {"observe.months": "DJF"}, "windows of whole years"),
        ("", {"model.step": "45 minutes"}, "coupling interval, 1800 s"),
        ("", {"model.set": {"camm.x": "contrast"}}, "no .*user_nl_camm. Did you mean 'cam'"),
        ("", {"model.set": {"x = 1, y": "contrast"}}, "model.set"),
        ("", {"model.set": {"x": "contrst"}}, "Did you mean 'contrast'"),
        ("", {"model.set": {"xml.stop_n": "contrast"}}, "STOP_N controls"),
        ("", {"model.set": {"xml.DEBUG": "contrast"}}, "DEBUG is not in .*env_run.xml"),
        ("", {"model.set": {"paramfile.x": "contrast"}}, "no land model"),
        ("", {"model.multiply": {"zmconv_ke": "contrast"}}, "cannot be multiplied"),
    ],
    ids=str,
)
def test_run_rejects_an_unsuitable_case(create_case, tmp_path, command, overrides, message):
    base = create_case()
    subprocess.run(command, shell=True, cwd=base, check=True, env={"PATH": "/usr/bin:/bin"})
    with pytest.raises(InputError, match=message):
        sigmatune.run(tmp_path, tmp_path / "out", overrides=overrides)
    assert not (tmp_path / "out").exists()


def test_run_script_kills_descendants_on_timeout(tmp_path):
    (tmp_path / "hang").write_text("#!/bin/sh\nsleep 100 & echo $! >pid; wait")
    (tmp_path / "hang").chmod(0o755)
    with pytest.raises(InputError, match=r"timed out after 0\.5 s"):
        Case(tmp_path, os.environ).run_script("hang", timeout_seconds=0.5)
    pid = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_members_in_one_allocation_get_disjoint_cores(create_case, tmp_path):
    create_case(ranks=2)
    script = f"""
        echo + {{cpus}} >>{tmp_path}/log
        case $(pwd -P) in */members/0001/*)  # the first waits for a second, however busy the host
            touch {tmp_path}/started.$$
            for _ in $(seq 300); do
                [ $(ls {tmp_path}/started.* | wc -l) -gt 1 ] && break || sleep 0.1
            done
        esac
        mpiexec -n 2 "$@"; echo - {{cpus}} >>{tmp_path}/log"""
    launcher = json.dumps(["sh", "-c", script, "sh"])
    site = tmp_path / "site.toml"
    site.write_text(f'extends = "local"\ncores_per_node = 4\nlauncher = {launcher}')
    overrides = {"budget.rounds": 1, "long.length": "2 days", "long.discard": "24 hours"}
    sigmatune.run(tmp_path, tmp_path / "out", site=site, overrides=overrides)
    busy_cpus, peak_count = [], 0
    for sign, cpus in map(str.split, (tmp_path / "log").read_text().splitlines()):
        for cpu in cpus.split(":"):
            (busy_cpus.append if sign == "+" else busy_cpus.remove)(cpu)
        assert len(set(busy_cpus)) == len(busy_cpus)
        peak_count = max(peak_count, len(busy_cpus))
    assert peak_count == 4


def test_cancelled_job_continues_from_its_restart(create_case, tmp_path, slurm):
    create_case(ranks=2)
    site = slurm.write_site(tmp_path, 'environment = { MOCK_CIME_PAUSE = "0.5" }')
    arguments = ["simulate", tmp_path, "--json", "--out"]
    driver = start_sigmatune(*arguments, tmp_path / "out", "--site", site, cluster=slurm)
    wait_until(lambda: list(tmp_path.glob("out/members/*/*/1/run/*.cpl.r.0001-01-03*")))
    slurm.cancel_job(*slurm.list_jobs())
    resumed = driver.communicate(timeout=120)[0]
    (period,) = tmp_path.glob("out/members/*/*/2/run/period.json")
    assert json.loads(period.read_text())["from"] >= DAY
    assert resumed == run_sigmatune(*arguments, tmp_path / "uninterrupted")


@pytest.mark.parametrize(
    ("name", "expected"),
    [("cime56_nobatch_success_exit1", None), ("cime6_nobatch_success_then_crash", "RUN FAIL")],
)
def test_find_run_failure_reads_real_status_files(shared_data, name, expected):
    text = Path(shared_data, "history", f"{name}.CaseStatus").read_text()
    cause = find_run_failure(text, "")
    assert expected in cause if expected else cause is None
    truncated = text[: text.index("\n", text.index("case.run starting")) + 1]
    assert "interrupted" in find_run_failure(truncated, "")
