"""A named way to run the model. `[long]` and `[short]` each define one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sigmatune.model import ExternalModel, Model, ObservationSpec, Run, State


@dataclass(frozen=True)
class Configuration:
    """Times are in seconds, or in the model's own units if it has no calendar."""

    name: str
    model: Model[Any]
    length: float
    discard: float | None
    """The spin-up before the time mean, or None if the final state is observed."""
    observe: Sequence[ObservationSpec]
    integer_names: frozenset[str] = frozenset()
    """The parameters that the model receives as `int`."""
    parts: Sequence[Configuration] = ()
    """The configurations in which each point is run instead, if `observe` names any."""

    @property
    def runnable_parts(self) -> Sequence[Configuration]:
        """One configuration for each run that a point takes."""
        return self.parts or [self]

    @property
    def is_forecast(self) -> bool:
        """Whether runs begin at the target's start states and are observed at their end."""
        return self.discard is None

    @property
    def fitted_observe(self) -> list[ObservationSpec]:
        """The observations that are not held out."""
        return [spec for spec in self.observe if not spec.is_held_out]

    @property
    def averaging_length(self) -> float:
        return self.length - (self.discard or 0)

    def validate_runs(self, parameters: Mapping[str, float] | None = None) -> None:
        """Raise `InputError` if an installed model cannot carry out its run at `parameters`."""
        for part in self.runnable_parts:
            if isinstance(part.model, ExternalModel):
                part.model.validate_run(part.build_run(parameters))

    def build_run(
        self,
        parameters: Mapping[str, float] | None = None,
        seed: int = 0,
        start: State | None = None,
    ) -> Run:
        """Return one run. Without `parameters` it serves as a template for an ensemble."""
        values = round_integers(parameters or {}, self.integer_names)
        return Run(values, self.length, self.discard, self.observe, seed, start)


def round_integers(values: Mapping[str, float], integer_names: frozenset[str]) -> dict[str, float]:
    """Return `values` with those of `integer_names` as `int`, so that they are written as such."""
    return {
        name: round(value) if name in integer_names else value for name, value in values.items()
    }
