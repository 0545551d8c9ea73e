"""Stated standard deviations: a number, a number with a unit, a percentage, a list or a field."""

import re
from collections.abc import Mapping
from typing import Literal

import numpy as np

from sigmatune._support.errors import InputError
from sigmatune._support.toml_io import ensure_list
from sigmatune._support.types import Array
from sigmatune.observations.specs import ObservationSpec
from sigmatune.observations.target_specs import NoiseField, TargetSpec
from sigmatune.observations.units import convert_amount, get_conversion, parse_quantity
from sigmatune.observations.vectors import Series
lazy from sigmatune.observations.alignment import remap_values
lazy from sigmatune.observations.targets import read_target_mean

type NoiseKey = Literal["noise", "model_error"]

NOISE_KEYS: tuple[NoiseKey, ...] = ("noise", "model_error")

_PERCENT_PATTERN = re.compile(r"(?:%|percent)( of target)?")


def read_noise_field(
    spec: ObservationSpec, key: NoiseKey, paths: Mapping[str, str]
) -> Series | None:
    """Return the field that `key` of `spec` names, averaged like the target, or None."""
    if not isinstance(source := getattr(spec, key), NoiseField):
        return None
    if not (files := source.file or (spec.target and spec.target.file)):
        raise InputError(f"{key}.file is missing, and there is no target.file.")
    period = spec.target.period if spec.target and not source.file else None
    target = TargetSpec.model_construct(
        file=files, variable=source.variable, units=source.units, period=period
    )
    changes = {"target": target, "statistic": "mean", "noise": 1}
    return read_target_mean(spec.model_copy(update=changes), paths).mean


def compute_stated_sd(
    spec: ObservationSpec, key: NoiseKey, target: Series, field: Series | None = None
) -> Array:
    """Return `key` of `spec` for each valid value of `target`, in its unit. Zero if it is unset.

    `field` is what `read_noise_field` returned.
    """
    stated = getattr(spec, key)
    if stated is None:
        return np.zeros(target.size)
    if isinstance(stated, NoiseField):
        if not field:
            raise InputError("a field can only be used with a target file.")
        values = remap_values(field.values, field, target.coords)[0]
        sd = values * get_conversion(field.units, target.units)[0]
    else:
        sd = _convert_amounts(ensure_list(stated), spec, target)
    sd = np.asarray(sd)[target.valid_mask].ravel()
    if count := np.count_nonzero(~(sd > 0)):
        raise InputError(f"it is zero or missing at {count} of the target's {sd.size} values.")
    return sd


def _convert_amounts(amounts: list[float | str], spec: ObservationSpec, target: Series) -> Array:
    """Return one amount, or one for each value, in the shape of a window of `target`."""
    magnitudes = np.abs(target.values.mean(axis=0))
    if len(amounts) == 1:
        return np.broadcast_to(
            _convert_amount(amounts[0], magnitudes, target.units), magnitudes.shape
        )
    if (len(amounts),) != magnitudes.shape:
        raise InputError(
            f"it has {len(amounts)} values, and the target has shape {magnitudes.shape}."
        )
    if list(target.coords) == ["lev"] and len(spec.pressure) == len(amounts):
        amounts = [amounts[index] for index in np.argsort(spec.pressure)]
    return np.array(
        [_convert_amount(*pair, target.units) for pair in zip(amounts, magnitudes, strict=True)]
    )


def _convert_amount(amount: float | str, magnitudes: Array, units: str) -> Array | float:
    """Return `amount` in `units`. A percentage is of `magnitudes`, unless `units` is percent."""
    number, amount_units = parse_quantity(amount)
    match = _PERCENT_PATTERN.fullmatch(amount_units)
    if match and (match[1] or not _PERCENT_PATTERN.fullmatch(units)):
        return number / 100 * magnitudes
    return convert_amount(amount, units)
