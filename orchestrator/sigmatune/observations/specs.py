"""What an experiment observes: one `[[observe]]` table."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from sigmatune._support.errors import InputError
from sigmatune._support.names import LONG
from sigmatune._support.toml_io import ConfigModel, PathPattern, ensure_list, find_file
from sigmatune.observations.expressions import Expression, parse_expression
from sigmatune.observations.target_specs import (
    ExpressionText,
    NoiseField,
    PathPatterns,
    TargetSpec,
    find_all_files,
    validate_expression,
)
from sigmatune.observations.units import has_dimension, parse_quantity

SEASONS = {"DJF": (12, 1, 2), "MAM": (3, 4, 5), "JJA": (6, 7, 8), "SON": (9, 10, 11)}

_AXIS_SPELLINGS = {"longitude": "lon", "latitude": "lat"} | dict.fromkeys(
    ("level", "levels", "depth"), "lev"
)
_FITTING_KEYS = frozenset({"name", "runs", "target", "noise", "model_error", "weight"})
"""The keys that do not affect what a run is reduced to."""

type StandardDeviation = float | str | list[float | str] | NoiseField


class Region(ConfigModel):
    lat: tuple[float, float] = (-90, 90)
    lon: tuple[float, float] = (0, 360)
    """From west to east, in either convention."""

    @model_validator(mode="after")
    def _validate_limits(self) -> Self:
        if self.lat[0] == self.lat[1] or max(map(abs, self.lat)) > 90 or self.lon[0] == self.lon[1]:
            raise ValueError("expected two different latitudes within 90 degrees, and longitudes")
        return self


class ObservationSpec(ConfigModel):
    variable: str = ""
    """A variable's name, or an expression such as "FSNT - FLNT"."""
    function: PathPattern | None = None
    """As in "file.py:name": a function from an xarray Dataset of the output to a DataArray."""
    name: str | None = None
    """The observation's label. By default, its variable."""
    units: str | None = None
    """Overrides the unit of the model's variable or expression."""
    mean: tuple[Literal["lon", "lat", "lev"], ...] = ()
    """The axes to average over."""
    vertical: Literal["plain", "mass"] = "plain"
    """Whether levels are weighted equally, or by mass or thickness."""
    pressure: Annotated[
        list[Annotated[float, Field(gt=0, le=1100)]], BeforeValidator(ensure_list)
    ] = []
    """The levels to interpolate to, in hPa."""
    surface_pressure: str | None = None
    """A variable, or a constant such as "1000 hPa", for files without PS."""
    depth: tuple[float, float] | None = None
    """The range of ocean or soil levels, in metres. Their mean is weighted by thickness."""
    region: Region | None = None
    surface: Literal["all", "land", "ocean"] = "all"
    mask: ExpressionText | None = None
    """A variable or expression that weights each cell, from 0 to 1."""
    resolution: float | None = Field(None, ge=0.1, le=180)
    """The size in degrees of the latitude bands or boxes of the result."""
    select: dict[str, float | str] | None = None
    """The coordinate value to read along each further dimension."""
    select_index: dict[str, int] | None = None
    """The index, from 0, to read along each further dimension."""
    months: list[Annotated[int, Field(ge=1, le=12)]] = []
    """The months to use, by number or as a season such as "DJF"."""
    by: Literal["period", "month", "season"] = "period"
    seasonal: bool = True
    """Whether the model has a seasonal cycle, so that it must cover the target's months."""
    statistic: Literal["mean", "variance"] = "mean"
    """Over time, at each point, before any spatial mean."""
    output: Annotated[list[str], BeforeValidator(ensure_list)] | None = None
    """Patterns for the output files that hold the variable, if it is in several streams."""
    static_files: PathPatterns | None = None
    """Files with the model's coordinates, cell areas or masks, if its output lacks them."""
    configuration: str | None = None
    """A name in `[configurations]`, or an expression such as "warm - long". By default `long`."""
    runs: Literal["long", "short", "both"] = "both"
    target: TargetSpec | None = None
    noise: StandardDeviation | None = None
    """The standard deviation of each value, run and target together. By default, estimated."""
    model_error: StandardDeviation | None = None
    """The standard deviation of the structural error, which no parameter can remove."""
    weight: float = Field(1, ge=0)
    """Multiplies the observation's share of the squared misfit. 0 holds it out of the fit."""

    @field_validator("noise", "model_error", mode="before")
    @classmethod
    def _validate_standard_deviation(cls, value: Any) -> Any:
        if isinstance(value, bool) or value == []:
            raise ValueError(f"must be a number, not {str(value).lower()}")
        try:
            if isinstance(value, dict):
                return NoiseField.parse(value)
            amounts = [] if isinstance(value, NoiseField | None) else ensure_list(value)
            if not all(0 < parse_quantity(amount)[0] < math.inf for amount in amounts):
                raise ValueError(f"must be above zero, not {value!r}")
        except InputError as error:
            raise ValueError(str(error)) from None
        return value

    @field_validator("variable")
    @classmethod
    def _validate_variable(cls, text: str) -> str:
        return text and validate_expression(text)

    @field_validator("function")
    @classmethod
    def _validate_function(cls, reference: str | None) -> str | None:
        if reference is not None:
            path, _, name = reference.rpartition(":")
            if not path or not name.isidentifier():
                raise ValueError(
                    'expected a file and a function, as in "diagnostics.py:jet_latitude"'
                )
        return reference

    @field_validator("surface_pressure")
    @classmethod
    def _validate_surface_pressure(cls, text: str | None) -> str | None:
        if text is not None and text.strip()[:1].isdigit():
            number, units = parse_quantity(text)
            if number <= 0 or not has_dimension(units, "Pa"):
                raise ValueError(f'expected a pressure such as "1000 hPa", not {text!r}')
            return text
        return text and validate_expression(text)

    @field_validator("mean", mode="before")
    @classmethod
    def _normalize_axes(cls, names: Any) -> Any:
        lowered = (str(name).lower() for name in ensure_list(names))
        return sorted({_AXIS_SPELLINGS.get(name, name) for name in lowered})

    @field_validator("months", mode="before")
    @classmethod
    def _expand_seasons(cls, months: Any) -> Any:
        return [
            month
            for item in ensure_list(months)
            for month in SEASONS.get(str(item).upper(), [item])
        ]

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if not self.variable and not self.function:
            raise ValueError("variable is missing")
        if self.depth and not 0 <= self.depth[0] < self.depth[1]:
            raise ValueError(f"depth must be [top, bottom] in metres, not {list(self.depth)}")
        if self.depth and self.pressure:
            raise ValueError("depth and pressure cannot both be set")
        if self.statistic == "variance" and self.variable and self.expression.has_means:
            raise ValueError('statistic = "variance" cannot be used with mean(...)')
        return self

    def resolve_paths(self, site_paths: Mapping[str, str]) -> Self:
        """Return a copy whose `function` and `static_files` name existing files on this site."""
        changes: dict[str, Any] = {}
        if self.function:
            pattern, _, name = self.function.rpartition(":")
            changes["function"] = f"{find_file(pattern, site_paths)}:{name}"
        if self.static_files:
            changes["static_files"] = [*map(str, find_all_files(self.static_files, site_paths))]
        return self.model_copy(update=changes) if changes else self

    @property
    def label(self) -> str:
        return self.name or self.variable or str(self.function).rpartition(":")[2]

    @property
    def is_held_out(self) -> bool:
        """Whether it is reduced, stored and reported, but never fitted."""
        return self.weight == 0

    @property
    def expression(self) -> Expression:
        return parse_expression(self.variable)

    @property
    def variable_names(self) -> list[str]:
        """The model variables that `variable` reads."""
        return self.expression.variable_names if self.variable else []

    @property
    def configuration_expression(self) -> Expression:
        return parse_expression(self.configuration or LONG)

    @property
    def configuration_names(self) -> list[str]:
        """The configurations whose long runs it reads."""
        return self.configuration_expression.variable_names

    @property
    def combines_configurations(self) -> bool:
        """Whether it is computed from the values of its configurations."""
        return not isinstance(self.configuration_expression.root, str)

    @property
    def is_linear_in_time(self) -> bool:
        """Whether its value over a period is sure to be the mean of those over equal parts."""
        return self.statistic == "mean" and not self.function and not self.expression.has_means

    @property
    def is_mass_weighted(self) -> bool:
        """Whether it averages over levels by mass or thickness."""
        return "lev" in self.mean and (self.vertical == "mass" or bool(self.depth))

    @property
    def month_groups(self) -> dict[int, tuple[int, ...]]:
        """The months of the year that each separate value averages, by its number. () is all."""
        if self.by == "period":
            return {0: tuple(self.months)}
        groups = SEASONS.values() if self.by == "season" else zip(range(1, 13))
        selected = (tuple(m for m in group if m in (self.months or group)) for group in groups)
        return {number: months for number, months in enumerate(selected, 1) if months}

    @property
    def reduction_settings(self) -> dict[str, Any]:
        """The keys that are set and determine what a run is reduced to."""
        return self.model_dump(exclude=set(_FITTING_KEYS), exclude_defaults=True)
