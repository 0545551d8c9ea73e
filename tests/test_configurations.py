"""Several configurations that share parameters, and observations that combine them."""

import numpy as np
import pytest

import sigmatune
from sigmatune import InputError
from support.map_model import (
    DEFAULTS,
    TRUTH,
    build_observation,
    compute_map,
    read_stored_runs,
    write_experiment,
    write_map,
)

WARM = {"model": {"run": "awk -v warming=4 -f model.awk input.nml"}}
RESPONSE = {
    "name": "response",
    "variable": "y",
    "mean": ["lat", "lon"],
    "configuration": "(Warm - long) / 4",
    "target": {"value": TRUTH["b"] * TRUTH["c"]},
    "noise": 0.01,
}
TABLES = {"configurations": {"warm": WARM}, "observe": [build_observation(), RESPONSE]}


def test_imported_configurations_are_paired_and_tuned_together(tmp_path):
    points = np.random.default_rng(1).uniform(0, 3, (13, 3))
    lines = ["a,b,c,Configuration,files"]
    for name, warming, rows in (("long", 0, points), ("WARM", 4, points[:0:-1])):
        for index, point in enumerate(rows):
            write_map(tmp_path / f"{name}{index}.csv", compute_map(*point, warming))
            printed = point.astype("f4") if warming else point  # as another script rounded it
            lines.append(f"{','.join(map(str, printed))},{name},{name}{index}.csv")
    (tmp_path / "runs.csv").write_text("\n".join(lines))
    out = tmp_path / "out"
    sigmatune.import_runs(write_experiment(tmp_path, **TABLES), tmp_path / "runs.csv", out)
    imported_points, outputs = read_stored_runs(out, is_imported=True)
    assert (imported_points == points[1:]).all()  # the first point has no warm run
    np.testing.assert_allclose(outputs[:, -1], points[1:, 1] * points[1:, 2])

    result, status = sigmatune.resume(out), sigmatune.status(out)
    assert (np.abs(result.estimate - [*TRUTH.values()]) < result.sd).all()
    own_points, outputs = read_stored_runs(out)
    np.testing.assert_allclose(outputs[:, -1], own_points[:, 1] * own_points[:, 2])
    assert status["runs"]["long"] == status["runs"]["warm"] == status["model_time"] / 2
    ensemble, index = status["tuned_member"].rsplit("/", 1)
    assert [*(tmp_path / f"{ensemble}-warm" / index).glob("*/run/out.csv")]

    changed = TABLES | {"configurations": {"warm": WARM | {"long": {"length": "2 years"}}}}
    with pytest.raises(InputError, match=r"configurations\.warm\.long\.length was unset"):
        sigmatune.run(write_experiment(tmp_path, **changed), tmp_path / "new", reuse=out)


def test_configuration_has_its_own_length_and_counts_against_the_budget(tmp_path):
    warm = {"run": "awk -v warming={{days}} -f model.awk input.nml"}
    experiment = write_experiment(
        tmp_path,
        configurations={"plus-4k": {"model": warm, "long": {"length": "730 days"}}},
        observe=[{"variable": "y"}, {"variable": "y", "name": "warm", "configuration": "plus-4k"}],
        method={"name": "design"},
        budget={"long_runs": 5},
    )
    sigmatune.run(experiment, tmp_path / "out")
    points, outputs = read_stored_runs(tmp_path / "out")
    expected = [[compute_map(*point, warming) for warming in (0, 730)] for point in points]
    np.testing.assert_allclose(outputs, np.reshape(expected, (2, -1)))
    assert sigmatune.status(tmp_path / "out")["model_time"] == 6


def test_simulate_returns_the_combined_observation(tmp_path):
    observed = sigmatune.simulate(write_experiment(tmp_path, **TABLES), tmp_path / "out")
    assert float(observed.response) == pytest.approx(DEFAULTS["b"] * DEFAULTS["c"])


def test_point_fails_with_the_name_of_the_configuration_that_failed(tmp_path):
    failing = TABLES | {"configurations": {"warm": {"model": {"output": "absent.csv"}}}}
    with pytest.raises(sigmatune.CampaignError, match=r"warm: .*absent\.csv.*simulation-warm"):
        sigmatune.simulate(write_experiment(tmp_path, **failing), tmp_path / "out")


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"observe": [RESPONSE | {"configuration": "warn"}]}, "Did you mean 'warm'"),
        ({"configurations": {"short": WARM}}, "'short' is reserved"),
        ({"configurations": {"warm": {"model": {"rum": "x"}}}}, "configurations.warm: .*'rum'"),
        ({"configurations": {"warm": {"long": {"length": "36 h"}}}}, "warm: long.length: "),
        ({"method": {"name": "dram"}}, "dram cannot use configurations"),
        ({"observe": [{k: v for k, v in RESPONSE.items() if k != "noise"}]}, "set noise"),
        ({"observe": [RESPONSE | {"target": {"value": "2 degC"}}]}, "or a difference"),
    ],
)
def test_invalid_configurations_are_refused(tmp_path, tables, message):
    with pytest.raises(InputError, match=message):
        sigmatune.run(write_experiment(tmp_path, **TABLES | tables), tmp_path / "out")
