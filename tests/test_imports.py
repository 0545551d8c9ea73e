"""Runs that were made elsewhere: `import` and `--from`."""

import shutil

import numpy as np
import pytest

import sigmatune
from sigmatune import InputError
from sigmatune.inference.fixed_parameters import predict_at_fixed_values
from support.commands import get_status, run_sigmatune
from support.map_model import (
    DEFAULTS,
    PARAMETERS,
    TRUTH,
    build_observation,
    compute_map,
    read_stored_runs,
    write_experiment,
    write_map,
)

POINTS = np.random.default_rng(1).uniform(0, 3, (14, 3)).round(3)
NO_RUNS = {"budget.long_runs": 0}


def write_ensemble(directory, points=POINTS):
    """Write an output file for each of `points`, and return the lines of their table."""
    lines = ["a,b,c,files"]
    for index, point in enumerate(points):
        (directory / f"run {index}").mkdir()
        write_map(directory / f"run {index}/out.csv", compute_map(*point))
        lines.append(f"{','.join(map(str, point))},run {index}/*.csv")
    return lines


def import_lines(directory, lines, **tables):
    """Import the table of `lines` into `directory`/imported, and return that path."""
    (directory / "runs.csv").write_text("\n".join(lines) + "\n")
    experiment = write_experiment(directory, **tables)
    sigmatune.import_runs(experiment, directory / "runs.csv", directory / "imported")
    return directory / "imported"


def reuse_runs(directory, sources, **tables):
    """Start a campaign from `sources` without running it, and return its imported runs."""
    experiment, out = write_experiment(directory, "changed", **tables), directory / "changed"
    sigmatune.run(experiment, out, reuse=sources, overrides=NO_RUNS)
    return read_stored_runs(out, is_imported=True)


def compute_maps(points):
    return np.array([compute_map(*point) for point in points])


def test_imported_ensemble_is_continued_with_few_runs(tmp_path):
    (tmp_path / "runs.csv").write_text("\n".join(write_ensemble(tmp_path)))
    out = tmp_path / "out"
    run_sigmatune("import", write_experiment(tmp_path), tmp_path / "runs.csv", "--out", out)
    status = get_status(out)
    assert (status["state"], status["imported_runs"], status["runs"]["long"]) == ("imported", 14, 0)
    result = sigmatune.resume(out)
    assert result.long_runs <= 8
    assert (np.abs(result.estimate - [*TRUTH.values()]) < result.sd).all()


@pytest.mark.parametrize(
    "reformat",
    [
        lambda lines: [line.replace(",", ";").replace(".", ",", 3) for line in lines],
        lambda lines: ["\ufeffMy ensemble", "", "A, B (m/s), C, Output file", *lines[1:], ",,,"],
        lambda lines: [f"{n or 'member'}\t{x.replace(',', '\t')}" for n, x in enumerate(lines)],
        lambda lines: [line.removesuffix("/*.csv") for line in lines],
        lambda lines: [*lines, "1,1,1,", "1,1,2,N/A", "1,1,3,failed"],
    ],
    ids=["decimal-comma", "title-and-case", "extra-column", "directories", "failed-run"],
)
def test_import_reads_tables_as_people_save_them(tmp_path, reformat):
    out = import_lines(tmp_path, reformat(write_ensemble(tmp_path, POINTS[:3])))
    points, outputs = read_stored_runs(out, is_imported=True)
    assert (points == POINTS[:3]).all()
    np.testing.assert_allclose(outputs, compute_maps(points).reshape(3, -1))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["a,b,cc,files", "1,1,1,run 0"], "no column for the parameter 'c'. Did you mean 'cc'"),
        (["a,b,c", "1,1,1"], "no column named 'files'"),
        (["a,b,c,files", "1,,1,run 0"], "line 2: b has no finite value"),
        (["a,b,c,files", "1,1,1,run 0", "1,1,2,run 7"], "line 3: .*run 7: there is no such file"),
        (["a,b,c,files", "1,1,1,run 0", "1,1,2,run 0"], "lines 2 and 3 name the same output"),
        (["a,b,c,files", "1,1,1,*/o*;h*", "1,1,2,half.csv"], "lines 2 and 3 name the same output"),
        (["a,b,c,files", "1,1,1,x", "1,1,2,run 0", "1,1,3,y"], "line 2: .*\nline 4: .*\nIf a run"),
        (["a,b,c,files", "1,1,1,run 0", "1,1,2,half.csv"], "line 3: .*missing or NaN over 50%"),
    ],
)
def test_import_refuses_a_bad_table_by_line_and_creates_no_campaign(tmp_path, lines, message):
    write_ensemble(tmp_path, POINTS[:1])
    rows = (tmp_path / "run 0/out.csv").read_text().splitlines()
    rows[13:] = [row.rpartition(",")[0] + ",nan" for row in rows[13:]]
    (tmp_path / "half.csv").write_text("\n".join(rows))
    with pytest.raises(InputError, match=f"runs.csv: .*{message}"):
        import_lines(tmp_path, lines)
    assert not (tmp_path / "imported/campaign.json").exists()


def test_import_refuses_to_ignore_a_model_setting_that_is_not_at_its_default(tmp_path):
    write_ensemble(tmp_path, POINTS[:2])
    parameters = {name: PARAMETERS[name] for name in "ab"}
    lines = ["a,b,c,cost,files", "1,1,0.5,30,run 0"]
    with pytest.raises(InputError, match=r"line 3: c is 0\.7, but it is not in \[parameters\]"):
        import_lines(tmp_path, [*lines, "1,2,0.7,40,run 1"], parameters=parameters)
    out = import_lines(tmp_path, [*lines, "1,2,0.5,40,run 1"], parameters=parameters)
    assert sigmatune.status(out)["imported_runs"] == 2


def test_import_refuses_a_run_that_is_longer_than_long_length(tmp_path):
    rows = "".join(f"{day},{day}\n" for day in range(73, 731, 73))
    (tmp_path / "long.csv").write_text(f"time (days),y (K)\n{rows}")
    observe = [build_observation(target={"value": 1})]
    with pytest.raises(InputError, match=r"covers 730 .* more than the run's 365"):
        import_lines(tmp_path, ["a,b,c,files", "1,1,1,long.csv"], observe=observe)


def test_import_names_the_parameter_that_is_outside_its_bounds(tmp_path, caplog):
    import_lines(tmp_path, write_ensemble(tmp_path, [[1, 3600, 1], [1, 7200, 2]]))
    assert "b is from 3600 to 7200 in the runs, and its bounds are 0 and 3" in caplog.text


def test_override_selects_an_observation_by_name(tmp_path):
    observe = [build_observation(name="north"), build_observation(), build_observation(name="x")]
    out = import_lines(tmp_path, write_ensemble(tmp_path), observe=observe)
    refit = sigmatune.refit(out, overrides={"observe.North.weight": 0, "observe.y.weight": 0})
    assert [*refit["misfits"]] == ["x"]
    with pytest.raises(InputError, match=r"no observation 'nort'\. Did you mean 'north'"):
        sigmatune.refit(out, overrides={"observe.nort.weight": 0})


def test_from_reduces_deleted_runs_for_a_new_name_region_and_target(tmp_path):
    tables = {"observe": [{"variable": "y"}], "method": {"name": "design", "members": 4}}
    design = tmp_path / "design"
    sigmatune.run(write_experiment(tmp_path, **tables), design)
    assert [path.name for path in design.glob("members/*/[0-9]*")] == ["000"]
    north = build_observation(name="north", region={"lat": [0, 90]}, mean=["lon"])
    points, outputs = reuse_runs(tmp_path, design, observe=[north])
    np.testing.assert_allclose(outputs, compute_maps(points)[:, 3:].mean(axis=2))
    shutil.rmtree(design)
    first = (tmp_path / "changed").rename(tmp_path / "first")
    points, outputs = reuse_runs(tmp_path, first, observe=[build_observation(name="renamed")])
    np.testing.assert_allclose(outputs, compute_maps(points).reshape(4, -1))


def test_from_several_campaigns_counts_each_run_once(tmp_path):
    header, *lines = write_ensemble(tmp_path)
    first = import_lines(tmp_path, [header, *lines[:3]]).rename(tmp_path / "first")
    second = import_lines(tmp_path, [header, *lines[2:5]])
    reuse_runs(tmp_path, [first, second])
    both = (tmp_path / "changed").rename(tmp_path / "both")
    points, _ = reuse_runs(tmp_path, [first, both, second])
    assert (points == POINTS[:5]).all()


def test_from_gives_an_added_parameter_the_models_default_and_then_tunes_it(tmp_path):
    lines = write_ensemble(tmp_path, np.where([True, False, True], POINTS, DEFAULTS["b"]))
    source = import_lines(tmp_path, lines, parameters={name: PARAMETERS[name] for name in "ca"})
    parameters = PARAMETERS | {"b": PARAMETERS["b"] | {"start": 2.5}}
    points, _ = reuse_runs(tmp_path, source, parameters=parameters)
    assert (points == np.where([True, False, True], POINTS, DEFAULTS["b"])).all()
    result = sigmatune.resume(tmp_path / "changed", overrides={"budget.long_runs": 30})
    assert (np.abs(result.estimate - [*TRUTH.values()]) < result.sd).all()


def test_from_corrects_runs_for_a_removed_parameter(tmp_path):
    source = import_lines(tmp_path, write_ensemble(tmp_path))
    points, outputs = reuse_runs(tmp_path, source, parameters={k: PARAMETERS[k] for k in "ab"})
    assert (points == POINTS[:, :2]).all()
    expected = compute_maps([(*point, DEFAULTS["c"]) for point in points])
    np.testing.assert_allclose(outputs, expected.reshape(14, -1), atol=1e-9)


def test_from_takes_an_added_parameters_value_from_the_command_that_stated_it(tmp_path):
    def build_model(warming):
        command = f"awk -v warming={warming} -f model.awk input.nml"
        files = {"files": "model.awk", "namelist": "input.nml", "output": "out.csv"}
        return {"adapter": "command", "run": command} | files

    source = import_lines(tmp_path, write_ensemble(tmp_path, POINTS[:2]), model=build_model(0.25))
    with pytest.raises(InputError, match=r"model\.run was"):
        reuse_runs(tmp_path, source, model=build_model(0.5))
    parameters = PARAMETERS | {"w": {"start": 1, "lower": 0, "upper": 2}}
    points, _ = reuse_runs(tmp_path, source, model=build_model("{{w}}"), parameters=parameters)
    assert points[:, -1].tolist() == [0.25, 0.25]


def test_refit_converts_the_stored_runs_to_the_units_of_a_new_target(tmp_path):
    out = import_lines(tmp_path, write_ensemble(tmp_path))
    sigmatune.resume(out)
    write_map(target := tmp_path / "celsius.csv", compute_map(1, 2, 1.5) - 273.15)
    target.write_text(target.read_text().replace("(K)", "(degC)"))
    refit = sigmatune.refit(out, overrides={"observe.y.target.file": str(target)})
    assert refit["estimate"] == pytest.approx({"a": 1, "b": 2, "c": 1.5}, abs=0.02)


@pytest.mark.parametrize(("frequency", "kept_count"), [(0.3, 60), (20, 1)])
def test_correction_keeps_only_runs_that_it_predicts_within_the_noise(frequency, kept_count):
    random = np.random.default_rng(1)
    points = np.vstack([np.zeros(4), random.uniform(-1, 1, (59, 4))])
    fixed_points, responses = points * [1, 1, 0, 0], random.normal(0, 10, (4, 50))
    noise = random.normal(0, 0.7, (60, 50))
    outputs, expected = (np.sin(frequency * x) @ responses + noise for x in (points, fixed_points))
    corrected = predict_at_fixed_values(points, fixed_points, outputs, np.ones(50))
    errors = np.sqrt(np.mean((corrected - expected) ** 2, axis=1))
    assert np.isfinite(errors).sum() == kept_count
    assert np.nanmax(errors) < 0.7


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"long": {"length": "2 years", "discard": "1 year"}}, "include some of the spin-up"),
        ({"long": {"length": "500 days"}}, "they cover other seasons"),
        ({"observe": [build_observation(variable="2 * y")]}, "did not observe '2 . y' in this way"),
    ],
)
def test_from_refuses_runs_that_do_not_apply(tmp_path, tables, message):
    source = import_lines(tmp_path, write_ensemble(tmp_path, POINTS[:2]))
    with pytest.raises(InputError, match=message):
        reuse_runs(tmp_path, source, **tables)


def test_from_shorter_runs_confirms_the_estimate_at_full_length(tmp_path):
    source = import_lines(tmp_path, write_ensemble(tmp_path))
    experiment = write_experiment(tmp_path, "longer", long={"length": "4 years"})
    result = sigmatune.run(experiment, tmp_path / "out", reuse=source)
    assert 1 <= result.long_runs <= 8
    assert (np.abs(result.estimate - [*TRUTH.values()]) < result.sd).all()


def test_history_of_the_default_and_tuned_runs_is_kept(tmp_path):
    result = sigmatune.run(write_experiment(tmp_path), tmp_path / "out")
    status = sigmatune.status(tmp_path / "out")
    for key, values in (("default_member", DEFAULTS.values()), ("tuned_member", result.estimate)):
        (path,) = (tmp_path / status[key]).glob("*/run/out.csv")
        written = np.loadtxt(path, delimiter=",", skiprows=1)[:, 2]
        np.testing.assert_allclose(written, compute_map(*map(float, values)).ravel())
    assert len([*tmp_path.glob("out/members/*/[0-9]*")]) <= 3
