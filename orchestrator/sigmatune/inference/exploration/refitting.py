"""The best fit to a changed objective, from stored runs alone."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sigmatune._support.types import Array
from sigmatune.inference.auto.conclusion import conclude_search
from sigmatune.inference.auto.long_fit import LongFit
from sigmatune.inference.auto.state import LongState
from sigmatune.inference.diagnostics import Diagnostic
from sigmatune.inference.inverse_problem import InverseProblem
from sigmatune.inference.method import CalibrationResult

MAX_EMULATOR_SHARE = 0.5
"""Above this share of the error variance, the emulator limits the result more than the data do."""
_EXTRAPOLATION_TOLERANCE = 0.02
"""How far, in search widths, the estimate may lie outside the range of the runs."""
_TRANSFERABLE_CODES = ("unidentifiable", "at_bound", "short_runs_disagree")
"""The findings of a search that hold without a run at the estimate."""


@dataclass(frozen=True)
class Refit:
    """Minimises the objective of `problem` on the emulator of the runs in `state`."""

    problem: InverseProblem
    state: LongState

    @cached_property
    def estimate(self) -> Array:
        return self._fit.coordinates.to_valid_values(self._fit.optimum.point)

    @property
    def misfits(self) -> dict[str, float]:
        """The emulator's unweighted misfit of each observation at the estimate."""
        labels = [errors.label for errors in self.problem.error_model.observations]
        tests = self._fit.optimum.analysis.tests[1:]
        return {label: float(test.misfit) for label, test in zip(labels, tests, strict=True)}

    def assess_emulator(self) -> list[Diagnostic]:
        """Return the reasons for which the emulator cannot be trusted at the estimate, if any."""
        fit, diagnostics = self._fit, []
        points, point = fit.emulator.runs.points, fit.optimum.point
        distances = np.maximum(points.min(axis=0) - point, point - points.max(axis=0))
        outside = zip(self.problem.space.names, distances > _EXTRAPOLATION_TOLERANCE, strict=True)
        advice = "Confirm it with new runs: `run --from` this campaign."
        if names := [name for name, is_outside in outside if is_outside]:
            message = (
                f"The estimate is outside the stored runs' range of {', '.join(names)}. {advice}"
            )
            diagnostics.append(Diagnostic("emulator_extrapolates", message, {"parameters": names}))
        if (share := fit.optimum.analysis.emulator_share) > MAX_EMULATOR_SHARE:
            message = f"The emulator causes {share:.0%} of the error at the estimate. {advice}"
            diagnostics.append(Diagnostic("emulator_uncertain", message, {"share": share}))
        return diagnostics

    def compute_result(self) -> CalibrationResult:
        """Return the estimate with its posterior, and the findings that need no new run."""
        hyperparameters = self._fit.emulator.kernel.log_hyperparameters
        state = replace(self.state, estimate=self.estimate, log_hyperparameters=hyperparameters)
        result = conclude_search(self.problem, state)
        findings = [item for item in result.diagnostics if item.code in _TRANSFERABLE_CODES]
        return replace(result, diagnostics=[*self.assess_emulator(), *findings])

    @cached_property
    def _fit(self) -> LongFit:
        return LongFit(self.problem, self.state)
