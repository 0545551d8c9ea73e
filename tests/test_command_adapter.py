"""What the `command` and `python` adapters put in a run directory, and count as the model."""

import os
from contextlib import suppress
from pathlib import Path

import pytest

from sigmatune import InputError
from sigmatune.model import ObservationSpec, Run, Segment, Toolchain, load_model
from sigmatune_models.generic import staging
from sigmatune_models.generic.dependencies import find_imported_files

DAY = 86400
LARGE_TEXT = "0" * (staging.MAX_COPIED_LINK_BYTES + 1)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


def write_files(texts):
    for name, text in texts.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def create_toolchain():
    environment = {"PATH": f"{Path('bin').absolute()}:{os.environ['PATH']}"}
    return Toolchain("mpifort", [], environment, Path("cache"), {})


def install_model(parameters=("p",), **keys):
    model = load_model({"adapter": "command", "run": "echo {{p}}", "output": "out.csv"} | keys)
    model = load_model(model.settings.to_table())  # as a campaign stores it
    model.installation = model.install(create_toolchain(), parameters)
    return model


def prepare_run(model, parameters=None, days=30, name="run", resume=None, start=None):
    """Return the run directory `name`, and the command that `model` prepares in it."""
    directory = Path("..", name).resolve()
    directory.mkdir()
    run = Run(parameters or {"p": 0.5}, days * DAY, 0, [], 7, start)
    segment = Segment(run, directory, 1, create_toolchain(), [], Path("../shared"), resume, 30)
    return directory, model.prepare(segment)


def test_prepare_sets_elements_in_several_namelists():
    write_files({"atm/nml": "&p x = 1, 2, drag = 1. /", "ocn/nml": "&p drag = 2., n = 1, t = '' /"})
    assignments = {"x(:)": "p", "ocn/nml:drag": "q", "p": {"n": "days"}, "t": "{{days:04}}_00:00"}
    model = install_model("pq", run="true", namelist=["atm/nml", "ocn/nml"], set=assignments)
    directory, _ = prepare_run(model, {"p": 0.5, "q": 0.25})
    assert (directory / "atm/nml").read_text() == "&p x = 0.5, 0.5, drag = 1. /"
    assert (directory / "ocn/nml").read_text() == "&p drag = 0.25, n = 30, t = '0030_00:00' /"
    assert model.places("pq") == {("", "x(:)"): "p", ("ocn/nml", "drag"): "q"}


@pytest.mark.parametrize(
    ("keys", "path"),
    [
        ({"namelist": "config/nml"}, "nml"),
        ({"namelist": "config/nml", "links": "config"}, "config/nml"),
        ({"namelist": ["config/nml"], "files": "config/*"}, "nml"),
        ({"namelist": ["*/nml"]}, "config/nml"),
        ({"namelist": {"source": "config/nml", "destination": "fort.4"}}, "fort.4"),
    ],
)
def test_prepare_edits_namelist_where_model_finds_it(keys, path):
    write_files({"config/nml": "&g p = 1. /"})
    directory, _ = prepare_run(install_model(run="true", **keys))
    assert (directory / path).read_text() == "&g p = 0.5 /"
    assert Path("config/nml").read_text() == "&g p = 1. /"


def test_prepare_keeps_directories_and_bytes_of_templates():
    write_files({"atm/input": "{{1, 2}, {3}} {{ p }}", "ocn/input": ""})
    Path("ocn/input").write_bytes(b"\xb0C {{p:.2f}}\r\n")
    directory, _ = prepare_run(install_model(templates=["atm/input", "ocn/input"]))
    assert (directory / "atm/input").read_text() == "{{1, 2}, {3}} 0.5"
    assert (directory / "ocn/input").read_bytes() == b"\xb0C 0.50\r\n"


@pytest.mark.parametrize(
    ("keys", "days", "expected"),
    [
        ({}, 730, "24 0003-01-01 1"),
        ({"start_date": "1984-02-01", "calendar": "Gregorian"}, 29, "1 1984-03-01 3"),
        ({"start_date": "2000-02-30", "calendar": "360_day"}, 90, "3 2000-05-30 5"),
    ],
)
def test_prepare_gives_length_as_months_and_end_date(keys, days, expected):
    model = install_model((), run="echo {{months}} {{end_date}} {{end_month}}", **keys)
    assert " ".join(prepare_run(model, days=days)[1].argv[1:]) == expected


@pytest.mark.parametrize(
    ("name", "expected_days"),
    [("days", [12, 31, 365, 730]), ("months", [31, 365, 730]), ("years", [365, 730]), ("p", [730])],
)
def test_trial_lengths_are_whole_in_the_unit_that_the_model_receives(name, expected_days):
    model = install_model(run="echo {{p}} {{NAME}}".replace("NAME", name))
    lengths = model.list_trial_lengths(Run({}, 730 * DAY, 0, [], 0))
    assert lengths == [days * DAY for days in expected_days]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        *(
            ({"run": run}, "shell syntax.*pre_run")
            for run in ["a && b", "a>log", "a | b", "a; b", "N=1 a", "a $HOME", "a\nb", ["a", ">"]]
        ),
        ({"templates": "misspelled"}, "no value named 'p.x'"),
        ({"templates": "unbalanced"}, "two closing braces"),
        ({"post_run": "mean {{dais}}"}, "post_run: .*Did you mean 'days'"),
        ({"pre_run": ["no-such-program"]}, "pre_run: no-such-program is not on PATH"),
        ({"files": ["a/nml", "b/nml"]}, "would both be nml"),
        ({"namelist": ["a/nml", "b/nml"], "set": {"x": "p"}}, "exactly one namelist"),
        ({"namelist": "a/nml", "set": {"x": "p", "g.x": "days"}}, "same variable"),
        ({"links": "large.csv", "output": "*.csv"}, "through the link to .*large.csv"),
        ({"output": "../out.csv"}, "inside the member's run directory"),
        ({"start_date": "2001-02-29"}, "not in the noleap calendar"),
    ],
    ids=str,
)
def test_install_refuses_unsafe_settings(keys, message):
    write_files({"misspelled": "{{p.x}}", "unbalanced": "{{p}\n", "large.csv": LARGE_TEXT})
    write_files({"a/nml": "&g x = 1 /", "b/nml": "&g x = 1 /"})
    with pytest.raises(InputError, match=message):
        install_model(**keys)


def test_writes_in_run_directory_do_not_reach_linked_files():
    texts = {"data/table": "old", "out.csv": "old", "restart": "old", "state": "old"}
    write_files(texts)
    model = install_model(links=["data", "out.csv", "restart"], restart="restart", start="init")
    directory, _ = prepare_run(model, start=Path("state").absolute())
    for name in ("data/table", "data/new", "out.csv", "restart", "init"):
        (directory / name).write_text("new")
    assert {str(p): p.read_text() for p in Path().rglob("*") if p.is_file()} == texts


@pytest.mark.parametrize("mode", [0o644, 0o444, 0o755], ids=oct)
@pytest.mark.parametrize("name", ["large.nc", "archive/1", "argument.nc"])
def test_overwriting_a_linked_input_changes_neither_it_nor_later_runs(monkeypatch, name, mode):
    monkeypatch.setattr(staging, "MAX_MIRRORED_ENTRY_COUNT", 2)
    texts = {"large.nc": LARGE_TEXT, "archive/1": "old", "archive/2": "old", "argument.nc": "old"}
    write_files(texts)
    Path(name).chmod(mode)
    model = install_model(run="echo {{p}} argument.nc", links=["*.nc", "archive"])
    for run_name in ("first", "second", "third"):
        directory, _ = prepare_run(model, name=run_name)
        assert (directory / name).read_text() == texts[name]
        with suppress(PermissionError):
            (directory / name).write_text("new")
    assert Path(name).read_text() == texts[name]


def test_modified_shared_copy_invalidates_the_runs_and_restarts_that_link_to_it():
    write_files({"large.nc": LARGE_TEXT})
    model = install_model(links="large.nc", restart="restart")
    writer, reader = (prepare_run(model, name=name)[0] for name in ("writer", "reader"))
    assert (writer / "large.nc").samefile(reader / "large.nc")
    (reader / "restart").write_text("step 100")
    assert model.diagnose(reader, 0, "") is None
    assert model.progress(reader) > 0
    (writer / "large.nc").write_text(LARGE_TEXT.replace("0", "1"))
    assert "copy of large.nc" in model.diagnose(reader, 0, "").cause
    assert model.progress(reader) == 0
    with pytest.raises(InputError, match=r"copy of large\.nc"):
        model.collect(Run({}, DAY, 0, [], 0), [reader])
    assert model.diagnose(prepare_run(model, name="retry")[0], 0, "") is None


def test_input_too_large_to_copy_is_refused_unless_it_is_read_only(monkeypatch):
    monkeypatch.setattr(staging, "MAX_SHARED_BYTES", len(LARGE_TEXT) - 1)
    write_files({"large.nc": LARGE_TEXT})
    with pytest.raises(InputError, match=r"large\.nc they exceed the limit.*chmod"):
        install_model(links="large.nc")
    monkeypatch.setattr(os, "access", lambda _, mode: mode != os.W_OK)  # also for the superuser
    directory, _ = prepare_run(install_model(links="large.nc"))
    assert (directory / "large.nc").samefile("large.nc")


def test_prepare_skips_campaigns_and_earlier_output():
    write_files({"input": "", "out.csv": "", "runs/a/campaign.json": "", "trial/.sigmatune": ""})
    directory, _ = prepare_run(install_model(files="*"))
    assert {path.name for path in directory.rglob("*")} == {"input", "runs"}


def test_collect_refuses_staged_file_as_output():
    write_files({"old.csv": "T\n1\n"})
    model = install_model(files="old.csv", output="*.csv")
    directory, _ = prepare_run(model)
    with pytest.raises(InputError, match=r"wrote no \*.csv"):
        model.collect(Run({}, DAY, 0, [ObservationSpec(variable="T")], 0), [directory])


def test_progress_counts_only_restarts_with_new_contents():
    write_files({"restart": "initial"})
    model = install_model(files="restart", restart="restart", pre_run="true", post_run="true")
    first, _ = prepare_run(model)
    assert model.progress(first) == 0
    (first / "restart").write_text("step 100")
    os.utime(first / "restart", (1, 1))
    second, command = prepare_run(model, name="second", resume=first)
    assert (bool(command.pre_run), bool(command.post_run)) == (False, True)
    (second / "restart").write_text("step 100")
    assert model.progress(second) == model.progress(first) == 1
    (second / "restart").write_text("step 200")
    assert model.progress(second) > 1


def test_inputs_include_programs_that_a_script_calls():
    programs = {"bin/model": "#!/usr/bin/env python3\nimport physics", "bin/unused": ""}
    write_files(programs | {"bin/physics.py": "", "job.sh": "# unused\nmodel | awk 1"})
    for name in programs:
        Path(name).chmod(0o755)
    inputs = install_model(run="sh job.sh {{p}}", files="job.sh").inputs({})
    assert {path.name for path in inputs} == {"job.sh", "model", "physics.py"}


def test_find_imported_files_follows_only_the_users_modules():
    imports = "import json, numpy, sys\nfrom package import a\nimport_module('dynamic')\n"
    texts = {
        "model.py": imports + "sys.path.append('lib')\ndef run():\n    import local",
        "package/__init__.py": "from . import a",
        "package/a.py": "import indirect",
        "indirect.py": "import model",
        "dynamic.py": "",
        "lib/local.py": "",
    }
    write_files(texts | {"unused.py": ""})
    files = find_imported_files(Path("model.py").absolute())
    assert {str(file.relative_to(Path.cwd())) for file in files} == set(texts)
