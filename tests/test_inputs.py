"""The files that users write: other spellings work, and mistakes are named before anything runs."""

import time
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sigmatune as api
from sigmatune import InputError
from sigmatune._support.durations import format_duration, parse_duration
from sigmatune._support.resources import get_resource_path
from sigmatune.config.changes import find_changes
from sigmatune.problem.loading import build_experiment, load_experiment
from support.commands import run_sigmatune

EXAMPLE = get_resource_path("examples") / "held-suarez/experiment.toml"
TEXT = EXAMPLE.read_text()


def write_edited_example(directory, old, new):
    assert old in TEXT
    (directory / "experiment.toml").write_text(TEXT.replace(old, new), newline="")
    return directory / "experiment.toml"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\r\n"),
        ("# The Held", "\ufeff# The Held"),
        ('"400 days"', '"400d"'),
        ('"400 days"', '"400 Days"'),
        ('"3 hours"', '"3 h"'),
        ('"3 hours"', '"03:00:00"'),
        ("[long]\nlength", "[LONG]\nLength"),
        ("[[observe]]", "[observe]"),
        ('"held-suarez"', '"Held-Suarez"'),
        ('"uki"', '"UKI"'),
        ('"T"', '"t"'),
        ("delta_T_y", "DELTA_T_Y"),
        ('["lon", "lev"]', '["Level", "longitude"]'),
    ],
)
def test_load_normalizes_alternative_spellings(tmp_path, old, new):
    assert (
        load_experiment(write_edited_example(tmp_path, old, new)).to_table()
        == load_experiment(EXAMPLE).to_table()
    )


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ("discard =", "dicard =", "long: unknown key 'dicard'. Did you mean 'discard'?"),
        ("truncation = 42", "trunkation = 42", "model: unknown key 'trunkation'"),
        ("truncation = 42", "truncation = 4200", "model.truncation: should be less than"),
        ("start = 20, lower = 0", "start = -1, lower = 0", "start (-1) is outside its bounds"),
        (
            "efolda        = { start = 2",
            "efolda = { start = -3",
            "parameters.efolda: start (-3) is outside",
        ),
        ('"uki"', '"ukii"', "method.name: there is no method 'ukii'. Did you mean 'uki'?"),
        ('"3 hours"', '"50 min"', "short.length: 50 minutes is 2.5 steps of 20 minutes"),
        ('"400 days"', "400", "long.length: 400 needs a unit"),
        ('"400 days"', '"13 months"', "'months' is not a fixed unit"),
        ('"400 days"', '"1e9 years"', "longer than the limit"),
        ('"200 days"', '"400 days"', "long.discard: must be shorter"),
        ('"T"', '"Q"', "observe[1]: variable: there is no variable 'Q'"),
        ("efolda = 40", "efold = 40", "truth.parameters: there is no parameter 'efold'"),
        ('"auto"', '"automatic"', "method.schedule: should be 'auto'"),
        ('"held-suarez"', '"held_suarez"', "Did you mean 'held-suarez'?"),
        ("seed = 1", "seed = ", "not valid TOML"),
        ("seed = 1", "seed = " + "[" * 5000, "not valid TOML"),
        ("seed = 1", "#" * 2_000_000, "larger than the limit"),
    ],
    ids=lambda text: text[:24],
)
def test_run_reports_file_and_key_for_invalid_input(tmp_path, old, new, expected_message):
    file = write_edited_example(tmp_path, old, new)
    with pytest.raises(InputError) as error:
        api.run(file, tmp_path / "out")
    assert str(error.value).startswith(str(file))
    assert expected_message in str(error.value)
    assert not (tmp_path / "out").exists()


KEYS = st.sampled_from(
    """seed model model.levels model.step model.ranks parameters parameters.efolda truth long short
    parameters.efolds.upper parameters.efolda.sd truth.parameters truth.model truth.windows observe
    observe.1.mean observe.1.name observe.7 long.length long.discard short.length short.states
    method.schedule budget.rounds""".split()  # noqa: SIM905
)
VALUES = st.recursive(
    st.booleans()
    | st.integers(-3, 3)
    | st.floats()
    | st.sampled_from(["", "0 days", "efolda", "T"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["start", "a"]), inner)
    ),
    max_leaves=3,
)


@given(st.lists(st.tuples(KEYS, VALUES), min_size=10, max_size=10))
def test_arbitrary_override_is_rejected_or_round_trips(changes):
    for key, value in changes:
        try:
            experiment = load_experiment(EXAMPLE, {key: value})
        except InputError:
            continue
        assert not find_changes(experiment, build_experiment(experiment.to_table()))


@given(st.integers(1, 10**9))
def test_durations_round_trip_through_text(seconds):
    assert parse_duration(format_duration(timedelta(seconds=seconds))).total_seconds() == seconds


def test_missing_compiler_error_gives_the_install_command(tmp_path):
    (tmp_path / "site.toml").write_text('compiler = "no-such-fortran"')
    arguments = (EXAMPLE, "--out", tmp_path / "out", "--site", tmp_path / "site.toml")
    (line,) = run_sigmatune("run", *arguments, status=2).splitlines()
    assert "no-such-fortran is not on PATH" in line
    assert "conda install" in line
    assert not (tmp_path / "out").exists()


def test_resume_rejects_changes_outside_the_budget(tmp_path):
    lorenz = get_resource_path("examples") / "lorenz63"
    api.run(lorenz, tmp_path, overrides={"budget.rounds": 1})
    before = (tmp_path / "experiment.toml").read_text()
    (line,) = run_sigmatune(
        "run", lorenz, "--out", tmp_path, "--set", "long.length=400", status=2
    ).splitlines()
    assert "long.length was 500.0 and is now 400.0" in line
    assert (tmp_path / "experiment.toml").read_text() == before
    assert api.run(lorenz, tmp_path).stop_reason == "converged"


def test_run_and_init_refuse_a_directory_with_other_files(tmp_path):
    file = api.init("lorenz63", tmp_path)
    with pytest.raises(InputError, match="holds other files"):
        api.run(file, tmp_path)
    with pytest.raises(InputError, match="exists already"):
        api.init("lorenz96", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["experiment.toml"]


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"parameters": {f"p{i}": 1 for i in range(1001)}}, "expected 1 to 1000 parameters"),
        ({"method.name": "etki", "method.members": 10_001}, "method.members: should be less"),
        ({"method.name": "etki", "method.members": 10_000, "short.states": 11}, "100,000 runs"),
    ],
)
def test_load_rejects_exceeded_limits_within_a_second(changes, expected_message):
    start_time = time.process_time()
    with pytest.raises(InputError, match=expected_message):
        load_experiment(EXAMPLE, changes)
    assert time.process_time() - start_time < 1
