"""One entry of the `[parameters]` table."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from sigmatune._support.toml_io import ConfigModel


class Parameter(ConfigModel):
    start: float
    """The initial value of the search, and the centre of a normal or log-normal prior."""
    lower: float | str | None = None
    """A number, or the name of another parameter."""
    upper: float | str | None = None
    """A number, or the name of another parameter."""
    sd: float | None = Field(None, gt=0)
    """The standard deviation of the prior, and the scale of the first search."""
    prior: Literal["bounded", "normal", "lognormal"] = "bounded"
    """A bounded prior is uniform between the bounds."""
    scale: Literal["linear", "log"] | None = None
    """The search coordinate, which does not change the prior. Under `auto` it is by default `log`
    for a log-normal prior, or a positive range of more than a factor of 30."""
    type: Literal["real", "integer"] = "real"
    """An integer parameter is run at whole numbers only."""

    @model_validator(mode="before")
    @classmethod
    def _expand_bare_number(cls, table: Any) -> Any:
        return {"start": table} if isinstance(table, int | float) else table

    @model_validator(mode="after")
    def _validate_prior(self) -> Self:
        if self.prior != "bounded" and self.sd is None:
            raise ValueError(f"a {self.prior} prior needs sd")
        if self.prior == "lognormal" and self.start <= 0:
            raise ValueError("a lognormal prior needs a positive start")
        return self

    @model_validator(mode="after")
    def _validate_scale_and_type(self) -> Self:
        if self.scale == "log" and self.start <= 0:
            raise ValueError('scale = "log" needs a positive start')
        if self.scale == "log" and isinstance(self.lower, float) and self.lower < 0:
            raise ValueError(f'scale = "log" cannot reach lower = {self.lower:g}')
        if self.type == "integer" and self.start != round(self.start):
            raise ValueError(f'type = "integer" needs a whole start, not {self.start:g}')
        return self
