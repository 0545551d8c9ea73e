"""The experiment file: what to calibrate, against what, and how."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from functools import cached_property
from typing import Any, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from sigmatune._support.durations import parse_duration, to_model_time
from sigmatune._support.errors import InputError, resolve_name
from sigmatune._support.names import LONG, SHORT
from sigmatune._support.toml_io import ConfigModel, add_error_context, ensure_list, merge_tables
from sigmatune._support.types import Array
from sigmatune.config.configuration import Configuration, round_integers
from sigmatune.config.configuration_names import resolve_configurations, validate_names
from sigmatune.config.parameters import Parameter
from sigmatune.config.sections import (
    BudgetSettings,
    ConfigurationSettings,
    LikelihoodSettings,
    LongSettings,
    MethodSettings,
    ShortSettings,
    TruthSettings,
)
from sigmatune.inference.method import create_random
from sigmatune.inference.parameter_space import ParameterSpace
from sigmatune.model import Model, ObservationSpec, Run, State, load_model
from sigmatune.observations.combination import select_operands
from sigmatune.observations.expressions import rename_variables

MAX_PARAMETERS = 1000
_CALENDAR_LENGTH_KEYS = (("long", "length"), ("long", "discard"), ("truth", "length"))
_MEMBER_STREAM = 2
"""Separates the members' seeds from the method's random numbers."""


class Experiment(ConfigModel):
    seed: int = Field(1, ge=0)
    model: dict[str, Any]
    parameters: dict[str, Parameter]
    truth: TruthSettings | None = None
    observe: list[ObservationSpec] = []
    long: LongSettings
    overrides: dict[str, ConfigurationSettings] | None = Field(None, alias="configurations")
    """Further ways to make long runs, by the name that `observe.configuration` uses."""
    short: ShortSettings | None = None
    method: MethodSettings = MethodSettings()
    likelihood: LikelihoodSettings = LikelihoodSettings()
    budget: BudgetSettings = BudgetSettings()

    @field_validator("parameters", mode="before")
    @classmethod
    def _limit_parameter_count(cls, table: Any) -> Any:
        if isinstance(table, dict) and not 1 <= len(table) <= MAX_PARAMETERS:
            raise ValueError(f"expected 1 to {MAX_PARAMETERS} parameters, but got {len(table)}")
        return table

    @field_validator("observe", mode="before")
    @classmethod
    def _wrap_single_table(cls, tables: Any) -> Any:
        return ensure_list(tables)

    @model_validator(mode="before")
    @classmethod
    def _convert_calendar_lengths(cls, table: Any) -> Any:
        """Let the model convert the lengths in `table` that depend on its calendar."""
        sections = _lowercase_keys(table) if isinstance(table, dict) else {}
        for section, key in _CALENDAR_LENGTH_KEYS:
            if not all(isinstance(sections.get(name), dict) for name in ("model", section)):
                continue
            value = _lowercase_keys(sections[section]).get(key)
            if isinstance(value, str | date):
                model = load_model(_lowercase_keys(sections["model"]))
                with add_error_context(f"{section}.{key}"):
                    table = merge_tables(table, {section: {key: model.convert_length(value)}})
        return table

    def normalize(self) -> Self:
        """Return the experiment with names spelled as the model spells them, and all defaults."""
        model, truth_model, table = self.adapter, self.truth_adapter, self.to_table()
        validate_names(self.overrides or {})
        table.update(model=model.settings.to_table(), observe=[])
        for number, spec in enumerate(self.observe or model.default_observe, 1):
            with add_error_context(f"observe[{number}]"):
                _resolve_observation(spec, truth_model)
                spec = resolve_configurations(spec, self.overrides or {})
                table["observe"].append(_resolve_observation(spec, model).to_table())
        for name, overrides in (self.overrides or {}).items():
            variant = self._build_variant(name)
            sections = {"model": variant.adapter.settings, "long": variant.long}
            table["configurations"][name] = {
                section: _select_keys(settings.to_table(), getattr(overrides, section))
                for section, settings in sections.items()
            }
        table["parameters"] = _resolve_parameter_names(table["parameters"], model, "parameters")
        if self.truth:
            truth = table["truth"]
            for key in ("parameters", "short_parameters"):
                truth[key] = _resolve_parameter_names(truth[key], truth_model, f"truth.{key}")
            truth["model"] = _select_keys(truth_model.settings.to_table(), self.truth.model)
        return self.parse(table)

    def _build_variant(self, name: str, observe: Sequence[ObservationSpec] = ()) -> Experiment:
        """Return the experiment that has `observe` and the configuration `name` alone."""
        table = self.to_table()
        table["observe"] = [spec.to_table() for spec in observe]
        overrides = table.pop("configurations")[name]
        with add_error_context(f"configurations.{name}"):
            variant = Experiment.parse(merge_tables(table, overrides))
            if type(variant.adapter) is not type(self.adapter):
                raise InputError("model.adapter must be the same in all configurations.")
        return variant

    @cached_property
    def variants(self) -> Mapping[str, Experiment]:
        """The experiment of each entry of `[configurations]` that an observation uses."""
        operands = {name: select_operands(self.observe, name) for name in self.overrides or {}}
        return {name: self._build_variant(name, specs) for name, specs in operands.items() if specs}

    @cached_property
    def adapter(self) -> Model[Any]:
        return load_model(_lowercase_keys(self.model))

    @cached_property
    def truth_adapter(self) -> Model[Any]:
        """The model of the truth runs, which has `[model]`'s settings unless `[truth]` differs."""
        if not self.truth:
            return self.adapter
        base = _lowercase_keys(self.model)
        overrides = _lowercase_keys(self.truth.model)
        is_same_adapter = overrides.get("adapter", base.get("adapter")) == base.get("adapter")
        settings = merge_tables(base, overrides) if is_same_adapter else overrides
        return load_model(settings, "truth.model")

    @cached_property
    def space(self) -> ParameterSpace:
        return ParameterSpace(self.parameters)

    @cached_property
    def integer_names(self) -> frozenset[str]:
        return frozenset(name for name, spec in self.parameters.items() if spec.type == "integer")

    @cached_property
    def configurations(self) -> Mapping[str, Configuration]:
        """The ways in which the model may be run, by name."""
        periods: dict[str, tuple[float, float | None]] = {
            LONG: (to_model_time(self.long.length), to_model_time(self.long.discard or 0))
        }
        if self.short:
            periods[SHORT] = (to_model_time(self.short.length), None)
        configurations = {
            name: Configuration(
                name,
                self.adapter,
                length,
                discard,
                [spec for spec in self.observe if _is_observed_in(spec, name)],
                self.integer_names,
            )
            for name, (length, discard) in periods.items()
        }
        parts = {name: variant.configurations[LONG] for name, variant in self.variants.items()}
        return configurations | {LONG: _add_parts(configurations[LONG], parts)}

    @cached_property
    def truth_configuration(self) -> Configuration:
        """The long configuration with the truth's model and length."""
        if not self.truth:
            return self.configurations[LONG]
        length = to_model_time(self.truth.length or self.long.length)
        whole = replace(
            self.configurations[LONG], model=self.truth_adapter, length=length, parts=()
        )
        parts = {name: variant.truth_configuration for name, variant in self.variants.items()}
        return _add_parts(whole, parts)

    @property
    def observes_months(self) -> bool:
        """Whether any observation selects or separates the months of the year."""
        return any(spec.months or spec.by != "period" for spec in self.observe)

    @property
    def has_target(self) -> bool:
        """Whether its runs are compared with anything. A design's need not be."""
        return bool(self.truth) or any(spec.target for spec in self.observe)

    @property
    def needs_default_run(self) -> bool:
        """Whether the campaign should have a full-length run at the start."""
        if self.budget.default_run is None:
            return any(spec.is_held_out for spec in self.observe)
        return self.budget.default_run

    @property
    def truth_window_count(self) -> int:
        """The largest count, up to `truth.windows`, that gives windows of whole steps.

        If an observation selects months, a step is a year, so that every window has them all.
        """
        truth_run = self.truth_configuration
        step = to_model_time(truth_run.model.step)
        if self.observes_months:
            step = to_model_time(parse_duration("1 year"))
        step_count = max(1, round(truth_run.averaging_length / step))
        max_count = self.truth.windows if self.truth else 1
        return next(count for count in range(max_count, 0, -1) if step_count % count == 0)

    def build_runs(
        self,
        template: Run,
        points: Array,
        round_number: int,
        start_states: Sequence[Sequence[State | None]],
        first_member: int = 0,
    ) -> list[Run]:
        """Return a copy of `template` for each row of `points` and each of its `start_states`.

        They are seeded as the members of round `round_number` from index `first_member` on.
        """
        named = (round_integers(self.name_values(point), self.integer_names) for point in points)
        named_points = zip(named, start_states, strict=True)
        members = ((values, start) for values, starts in named_points for start in starts)
        return [
            replace(
                template, parameters=values, seed=self.derive_seed(round_number, index), start=start
            )
            for index, (values, start) in enumerate(members, first_member)
        ]

    def name_values(self, values: Array) -> dict[str, float]:
        """Return `values`, which has one element for each parameter, by parameter name."""
        return dict(zip(self.parameters, values.tolist(), strict=True))

    def create_random(self, round_number: int, *substream: int) -> np.random.Generator:
        """Return the generator of round `round_number`, independent of its members' seeds."""
        return create_random(self.seed, round_number, *substream)

    def derive_seed(self, round_number: int, member_index: int) -> int:
        """Return the 32-bit seed of member `member_index` of round `round_number`."""
        sequence = np.random.SeedSequence([self.seed, _MEMBER_STREAM, round_number, member_index])
        return int(sequence.generate_state(1)[0])


def _is_observed_in(spec: ObservationSpec, name: str) -> bool:
    """Return whether `spec` applies to the runs `name`. Short runs have no other configuration."""
    return spec.runs in (name, "both") and (name == LONG or not spec.configuration)


def _add_parts(whole: Configuration, others: Mapping[str, Configuration]) -> Configuration:
    """Return `whole` with the parts that its observations need: itself and `others`, by name."""
    if not any(spec.configuration for spec in whole.observe):
        return whole
    own = replace(whole, observe=select_operands(whole.observe, LONG))
    parts = [replace(part, name=name) for name, part in {LONG: own, **others}.items()]
    return replace(whole, parts=[part for part in parts if part.observe])


def _select_keys(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the normalised `settings` for the keys that `overrides` has."""
    return {key: settings[key] for key in (name.lower().replace("-", "_") for name in overrides)}


def _resolve_observation(spec: ObservationSpec, model: Model[Any]) -> ObservationSpec:
    """Return `spec` with its variables spelled as `model` spells them, if it can provide them."""
    if keys := [key for key in spec.reduction_settings if key in model.unsupported_observe_keys]:
        raise InputError(f"{keys[0]} cannot be used with the {model.settings.adapter} adapter.")
    if (variables := model.variables) is None:
        return spec
    with add_error_context("variable"):
        spellings = {
            name: resolve_name(name, variables, "variable") for name in spec.variable_names
        }
    return spec.model_copy(update={"variable": rename_variables(spec.variable, spellings)})


def _resolve_parameter_names(
    table: Mapping[str, Any], model: Model[Any], key: str
) -> dict[str, Any]:
    """Return `table`, which is at `key` in the file, keyed by `model`'s parameter names."""
    names = model.parameter_names or table
    with add_error_context(key):
        resolved = {resolve_name(name, names, "parameter"): value for name, value in table.items()}
        if len(resolved) < len(table):
            raise InputError("one parameter is given twice, in different spellings.")
    return resolved


def _lowercase_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in table.items()}
