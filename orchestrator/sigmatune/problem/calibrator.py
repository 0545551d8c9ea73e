"""The ask/tell loop, which the driver, `sample`, the benchmarks and notebooks all use."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from sigmatune._support.errors import InputError
from sigmatune._support.toml_io import ConfigModel
from sigmatune._support.types import Array
from sigmatune.config.parameters import Parameter
from sigmatune.config.sections import MethodSettings
from sigmatune.inference.inverse_problem import InverseProblem
from sigmatune.inference.method import (
    CalibrationResult,
    Method,
    Optimizer,
    Proposal,
    create_random,
)
from sigmatune.inference.objective import ErrorModel, ObservationErrors
from sigmatune.inference.parameter_space import ParameterSpace
from sigmatune.problem.registry import OptimizerSpec, get_method_spec, validate_bounds


class CalibratorSettings(ConfigModel):
    """The tables of an experiment that a calibration without files needs."""

    parameters: dict[str, Parameter]
    method: MethodSettings


class Calibrator:
    """Drives `method` from `state`. It reads and writes no files.

        for proposal in calibrator:
            calibrator.tell([model(point) for point in proposal.points])

    `get_random` returns the generator of a round, given its number. Rounds count from 1, and
    `round_count` of them are already done.
    """

    def __init__(
        self,
        method: Method[Any],
        state: Any,
        get_random: Callable[[int], np.random.Generator],
        round_count: int = 0,
    ) -> None:
        self.method, self.state, self.round_count = method, state, round_count
        self._get_random = get_random
        self._pending: Proposal | None = None
        self._result: CalibrationResult | None = None
        self.problem: InverseProblem | None = None
        """Set by `from_target`, after which the evaluations are checked and kept."""
        self.evaluations: list[tuple[Array, Array]] = []
        """The points and outputs of each round."""

    @classmethod
    def from_target(
        cls,
        parameters: Mapping[str, Any],
        target: ArrayLike,
        noise: ArrayLike,
        *,
        method: str = "uki",
        seed: int = 1,
        **settings: Any,
    ) -> Self:
        """Return a calibrator that fits a model's output vector to the vector `target`.

        `noise` is the standard deviation of model minus target, for all outputs or for each.
        `parameters` and `settings` are as in an experiment's `[parameters]` and `[method]`.
        """
        tables = {"parameters": parameters, "method": settings | {"name": method}}
        config = CalibratorSettings.parse(tables)
        spec = get_method_spec(config.method)
        policy = spec.get_short_run_policy(config.method)
        if not isinstance(spec, OptimizerSpec) or (policy and policy.required_by):
            raise InputError("method: a Calibrator needs an optimizer that makes long runs alone.")
        if not parameters:
            raise InputError("parameters: expected at least one.")
        problem = _build_problem(ParameterSpace(config.parameters), target, noise)
        validate_bounds(config.method, problem.space)
        optimizer = spec.create(config.method, problem, None)
        state = optimizer.create_state(problem.space.start_values)
        calibrator = cls(optimizer, state, partial(create_random, seed))
        calibrator.problem = problem
        return calibrator

    @property
    def is_finished(self) -> bool:
        return self.method.is_finished(self.state)

    @property
    def result(self) -> CalibrationResult:
        """An optimizer's estimate so far, in the order of the parameters."""
        assert isinstance(self.method, Optimizer)
        self._result = self._result or self.method.get_result(self.state)
        return self._result

    def conclude(self, outputs: Array | None = None) -> CalibrationResult:
        """Return `result` with the posterior and verdict so far, even if it has not finished.

        `outputs` are those of a further run at the estimate, if one was made.
        """
        assert isinstance(self.method, Optimizer)
        if outputs is not None or not self.is_finished:
            self._result = self.method.conclude(self.state, outputs)
        return self.result

    def ask(self) -> Proposal:
        """Return the next round's points. It returns the same ones until `tell` is called."""
        if self._pending is None:
            self._pending = self.method.ask(self.state, self._get_random(self.round_count + 1))
        return self._pending

    def tell(self, outputs: ArrayLike, proposal: Proposal | None = None) -> None:
        """Complete the round with the `outputs` of its points, which are NaN for a failed run.

        `outputs` has shape (point, output) or (point, start state, output). `proposal` is needed
        only if it was truncated. Raises `NoUsableRunsError` if too few runs gave a result.
        """
        proposal, values = proposal or self.ask(), _convert_numbers(outputs, "outputs")
        if self.problem:
            expected_shape = (len(proposal.points), len(self.problem.target))
            if values.shape != expected_shape:
                raise InputError(f"outputs: expected shape {expected_shape}, not {values.shape}.")
            self.evaluations.append((proposal.points, values))
        values = values[:, None] if values.ndim == 2 else values
        self.state = self.method.tell(self.state, proposal, values)
        self.round_count, self._pending, self._result = self.round_count + 1, None, None

    def __iter__(self) -> Iterator[Proposal]:
        """Yield each round's proposal until the method has finished."""
        while not self.is_finished:
            yield self.ask()
            if self._pending is not None:
                raise InputError("Call tell() with the outputs of each proposal before the next.")


def _convert_numbers(values: ArrayLike, name: str) -> Array:
    """Return `values`, the argument `name`, as an array of floats."""
    try:
        return np.asarray(values, float)
    except TypeError, ValueError:
        raise InputError(f"{name}: expected numbers, in rows of one length.") from None


def _build_problem(space: ParameterSpace, target: ArrayLike, noise: ArrayLike) -> InverseProblem:
    """Return the problem of matching the vector `target`, with independent errors `noise`."""
    values: Array = np.atleast_1d(_convert_numbers(target, "target"))
    if values.ndim != 1 or not values.size or not np.isfinite(values).all():
        raise InputError("target: expected a vector of finite numbers.")
    sd = _convert_numbers(noise, "noise")
    if sd.shape not in ((), values.shape) or not ((sd > 0) & (sd < np.inf)).all():
        raise InputError(f"noise: expected one positive number, or {len(values)} of them.")
    count = len(values)
    errors = ObservationErrors("target", np.full(count, sd), np.zeros(count), np.ones(count))
    return InverseProblem(space, values, ErrorModel([errors]))
