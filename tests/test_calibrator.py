"""Ask and tell without files, the method registry, and the driver's log."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pytest

import sigmatune
from sigmatune import Calibrator, InputError
from sigmatune._support.records import Key, deserialize_record, serialize_record
from sigmatune.inference.diagnostics import Diagnostic
from sigmatune.inference.method import CalibrationResult, Optimizer, Proposal
from sigmatune.problem.registry import METHODS, OptimizerSpec

RESPONSE = np.array([[1, 0.5, -1, 0], [0, 2, 1, 1]])
PARAMETERS = {
    "a": {"start": 1, "lower": 0, "upper": 10},
    "b": {"start": 1, "lower": 0, "upper": 10},
}


@pytest.mark.parametrize("schedule", ["auto", "ergodic"])
def test_calibrator_recovers_the_parameters_of_a_linear_model(schedule):
    calibrator = Calibrator.from_target(PARAMETERS, [3, 2] @ RESPONSE, 0.01, schedule=schedule)
    for proposal in calibrator:
        assert calibrator.ask() is proposal
        calibrator.tell(proposal.points @ RESPONSE)
    assert calibrator.result.stop_reason == "converged"
    assert calibrator.result.estimate == pytest.approx([3, 2], abs=0.02)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"target": [1, np.nan]}, "target: expected a vector of finite"),
        ({"noise": [1, 2, 3]}, "noise: expected one positive number, or 2"),
        ({"noise": 0}, "noise: expected one positive"),
        ({"method": "dram"}, "needs an optimizer"),
        ({"schedule": "alternating"}, "long runs alone"),
    ],
)
def test_calibrator_rejects_invalid_arguments(arguments, expected_message):
    with pytest.raises(InputError, match=expected_message):
        Calibrator.from_target(PARAMETERS, **{"target": [1, 2], "noise": 1} | arguments)


def test_calibrator_rejects_missing_or_misshapen_outputs():
    calibrator = Calibrator.from_target(PARAMETERS, [1, 2], 1)
    with pytest.raises(InputError, match="outputs: expected shape"):
        calibrator.tell([[1, 2]])
    with pytest.raises(InputError, match="outputs: expected numbers, in rows of one length"):
        calibrator.tell([None, [1, 2]])
    with pytest.raises(InputError, match=r"Call tell\(\)"):
        list(calibrator)


@dataclass(frozen=True)
class SearchState:
    point: Annotated[np.ndarray, Key("point")]
    misfit: Annotated[float, Key("misfit")] = np.inf


@dataclass(frozen=True)
class RandomSearch(Optimizer[SearchState]):
    problem: object

    def create_state(self, start):
        return SearchState(start)

    def ask(self, state, random):
        return Proposal("long", state.point * random.uniform(0.8, 1.25, (5, len(state.point))))

    def tell(self, state, proposal, outputs):
        misfits = self.problem.compute_misfit(outputs[:, 0])
        best = SearchState(proposal.points[misfits.argmin()], misfits.min())
        return min(state, best, key=lambda candidate: candidate.misfit)

    def get_result(self, state):
        diagnostic = Diagnostic("best_misfit", "It searched.", {"misfit": state.misfit})
        return CalibrationResult(state.point, diagnostics=[diagnostic])


def test_method_added_to_the_registry_runs_resumes_and_reports(tmp_path, monkeypatch):
    spec = OptimizerSpec(lambda _, problem, __: RandomSearch(problem), lambda *_: 5)
    monkeypatch.setitem(METHODS, "random-search", spec)
    experiment, overrides = sigmatune.init("lorenz63", tmp_path), {"method.name": "random-search"}
    sigmatune.run(experiment, tmp_path / "resumed", overrides=overrides | {"budget.rounds": 2})
    resumed = sigmatune.resume(tmp_path / "resumed", overrides={"budget.rounds": 4})
    whole = sigmatune.run(
        experiment, tmp_path / "whole", overrides=overrides | {"budget.rounds": 4}
    )
    assert resumed.parameters.equals(whole.parameters)
    status = sigmatune.status(tmp_path / "resumed")
    assert (status["verdict"], status["model_time"]) == (["It searched."], 20)
    assert status["diagnostics"][0]["code"] == "best_misfit"
    assert "round 4: 5 long" in (tmp_path / "resumed/driver.log").read_text()
    assert sigmatune.report(tmp_path / "resumed").with_name("fit.pdf").exists()


def test_record_is_stored_by_declared_key_not_by_field_name():
    @dataclass
    class Renamed:
        new_name: Annotated[int, Key("old")]

    @dataclass
    class Undeclared:
        name: int

    assert serialize_record(Renamed(3)) == {"old": 3}
    assert deserialize_record(Renamed, {"old": 3, "unknown": 4}, "file") == Renamed(3)
    with pytest.raises(TypeError, match="declares no stored Key"):
        serialize_record(Undeclared(3))
