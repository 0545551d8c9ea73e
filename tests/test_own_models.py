"""The `command` and `python` adapters, and calibration against targets in files."""

import os
import subprocess
import sys
from pathlib import Path

import f90nml
import numpy as np
import pytest

import sigmatune as api
from sigmatune import CampaignError, InputError

FUNCTION = """
import numpy as np

def run(parameters, length, seed):
    noise = np.random.default_rng(seed).normal(0, 0.05, (2, round(length)))
    return {"up": parameters["a"] + parameters["b"] + noise[0], "down": parameters["a"] + noise[1]}

def sum_over_ranks(parameters, comm):
    return {"up": comm.allreduce(parameters["a"]), "down": 0}

def divide_by_zero(parameters):
    return 1 / 0
"""
TWIN = """
model = { adapter = "python", file = "model.py" }
parameters = { a = 1, b = 1 }
truth.parameters = { a = 1.5, b = 1.2 }
observe = [{ variable = "up" }, { variable = "down" }]
long = { length = 120, discard = 20 }
budget.long_runs = 3
"""


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    file = api.init("own-model", tmp_path_factory.mktemp("own-model") / "example")
    subprocess.run([sys.executable, file.with_name("make_targets.py")], check=True)
    return file.parent


@pytest.fixture
def example(example_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    return example_directory.copy(tmp_path / "my model") / "experiment.toml"


@pytest.fixture
def function(tmp_path):
    (tmp_path / "model.py").write_text(FUNCTION)
    (tmp_path / "experiment.toml").write_text(TWIN)
    return tmp_path / "experiment.toml"


def test_run_calibrates_program_against_several_target_files(example, tmp_path):
    original_namelist = example.with_name("input.nml").read_text()
    (tmp_path / "site.toml").write_text(f'paths = {{ obs = "{example.parent / "obs"}" }}')
    overrides = {"observe.2.target.file": "{obs}/ceres.nc"}
    result = api.run(example, "out", site=tmp_path / "site.toml", overrides=overrides)
    assert result.stop_reason == "converged"
    assert (np.abs(result.estimate - [0.6, 0.3]) < 4 * result.sd).all()
    assert (result.sd < [0.01, 0.002]).all()
    assert "at the noise level" in result.verdict
    assert example.with_name("input.nml").read_text() == original_namelist
    used = f90nml.read(Path(api.status("out")["tuned_member"], "1/run/input.nml"))
    assert used["run_nml"]["years"] == 12
    assert used["run_nml"]["seed"] != 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"parameters.albido": 1}, "albido would never reach the model"),
        ({"model.run": "./missing"}, "not on PATH, nor among the files"),
        ({"model.set.nyears": "years"}, "nyears must be in exactly one group"),
        ({"model.set.years": "yeers"}, "Did you mean 'years'"),
        ({"model.files": "none.py"}, "none.py: there is no such file"),
        ({"observe.2.target.file": "{obs}/x.nc"}, r"\[paths\] table has no 'obs'"),
        ({"observe.1.target.variable": "t2n"}, "Did you mean 't2m'"),
        ({"observe.1.target.period": [2001, 2003]}, "at least 8 complete years"),
        ({"observe.2.noise": "2 K"}, "noise of 'net radiation'.*cannot be converted"),
        ({"short.length": "1 day"}, r"Omit \[short\]"),
        ({"truth.parameters.albedo": 0.3}, r"there can be no \[truth\]"),
    ],
    ids=str,
)
def test_run_refuses_bad_input_before_any_member(example, overrides, message):
    with pytest.raises(InputError, match=message):
        api.run(example, "out", overrides=overrides)
    assert not Path("out/members").exists()


def test_run_and_check_report_parameter_without_effect(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.sh").write_text(
        "#!/bin/sh\nprintf 'lat,y\\n0,{{a}}\\n9,%s\\n' $1 >out.csv # {{unused}}\n"
    )
    Path("model.sh").chmod(0o755)
    Path("target.csv").write_text("lat;y\n0;2,5\n9;4\n")
    Path("experiment.toml").write_text(
        """
        model.adapter = "command"
        model.run = "./model.sh {{b}}"
        model.templates = "model.sh"
        model.output = "out.csv"
        parameters = { a = 2, b = 3, unused = 1 }
        observe = { variable = "y", target = { file = "target.csv" }, noise = 0.01 }
        long.length = "30 days"
        """
    )
    result = api.run(tmp_path, "out")
    assert result.estimate.values[:2] == pytest.approx([2.5, 4], abs=0.01)
    assert "does not constrain unused" in result.verdict
    with pytest.raises(CampaignError, match="Changing unused left"):
        api.check(tmp_path)


def test_run_calibrates_function(function):
    result = api.run(function, function.parent / "out")
    assert result.estimate.values == pytest.approx([1.5, 1.2], abs=0.06)


def test_function_receives_communicator(function):
    overrides = {"model.function": "sum_over_ranks", "model.ranks": 2}
    assert api.simulate(function, function.parent / "out", overrides=overrides).up == 3


def test_function_exception_is_the_failure_cause(function):
    with pytest.raises(CampaignError, match="ZeroDivisionError"):
        api.simulate(
            function, function.parent / "out", overrides={"model.function": "divide_by_zero"}
        )


RESTARTING_SCRIPT = """#!/bin/sh
echo "$PWD" >>../../../../../starts
if [ ! -e restart.1 ]; then cat init >restart.1; kill -TERM $$; fi
printf 'y\\n%s\\n' $(awk "{ print \\$1 * $1 }" restart.1) >out.csv
"""


def test_program_receives_start_state_and_continues_from_restart(tmp_path):
    files = {
        "model.sh": RESTARTING_SCRIPT,
        "init": "1",
        "two": "2",
        "six.csv": "y\n6",
        "three.csv": "y\n3",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "experiment.toml").write_text(
        """
        parameters.a = 2
        observe = { variable = "y", target.file = "three.csv", noise = 0.1 }
        long.length = "9 days"
        short = { length = "1 day", forecasts = [{ start = "two", target = "six.csv" }] }
        [model]
        adapter = "command"
        run = "sh model.sh {{a}}"
        files = ["model.sh", "init"]
        output = "out.csv"
        start = "init"
        restart = "restart.*"
        """
    )
    result = api.run(tmp_path, tmp_path / "out")
    assert result.estimate.item() == pytest.approx(3, rel=1e-4)
    assert "Short and long runs agree" in result.verdict
    assert len((tmp_path / "out/starts").read_text().split()) == 2 * result.sizes["point"]
    assert (tmp_path / "init").read_text() == "1"
