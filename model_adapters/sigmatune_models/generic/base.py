"""What the `command` and `python` adapters share."""

from collections.abc import Sequence
from datetime import timedelta

from pydantic import Field

from sigmatune.model import Duration, ExternalModel, Settings


class ProcessSettings(Settings):
    step: Duration = Field(timedelta(days=1))
    """The time between output records. A bare number means that model time has no unit."""
    ranks: int = Field(1, ge=1)
    """The number of MPI ranks."""
    threads: int = Field(1, ge=1)
    """The number of OpenMP threads of each rank."""


class ProcessModel[S: ProcessSettings](ExternalModel[S]):
    """A user's model, whose variables are known only from its output."""

    saves_states = False

    @property
    def step(self) -> timedelta | float:
        return self.settings.step

    @property
    def threads(self) -> int:
        return self.settings.threads

    @property
    def has_calendar(self) -> bool:
        """Whether model time is in seconds, rather than in the model's own units."""
        return isinstance(self.step, timedelta)

    def rank_counts(self, cores: int) -> Sequence[int]:
        return [self.settings.ranks]
