"""Bringing a model field and a target field onto the same levels."""

from dataclasses import replace

import numpy as np

from sigmatune._support.errors import InputError
from sigmatune.observations.fields import Field
from sigmatune.observations.levels import Levels, interpolate_levels
from sigmatune.observations.specs import ObservationSpec


def match_levels(spec: ObservationSpec, model: Field, target: Field) -> tuple[Field, Field]:
    """Return `model` and `target` with equal numbers of levels, which correspond one to one."""
    first, second = model.levels, target.levels
    if first and second and first.has_same_values(second):
        return _take_levels(model, np.argsort(first.values)), _take_levels(
            target, np.argsort(second.values)
        )
    if model.shape[1] == target.shape[1] == 1:
        if first and second and first.kind == second.kind == "pressure":
            raise InputError(
                f"the model is at {first.values[0]:g} hPa and the target at "
                f"{second.values[0]:g} hPa."
            )
        return replace(model, levels=None), replace(target, levels=None)
    if not first or not second:
        if "lev" not in spec.mean:
            sides = ("model", "target") if first else ("target", "model")
            raise InputError(
                f"the {sides[0]} has levels and the {sides[1]} does not. "
                "Add 'lev' to mean, or set pressure or depth."
            )
        return _average_columns(model), _average_columns(target)
    if first.kind != second.kind or first.kind == "other":
        raise InputError(
            f"the model's {len(first.values)} levels ({first.kind}) differ from the target's "
            f"{len(second.values)} ({second.kind}). Set pressure or depth."
        )
    if spec.is_mass_weighted:
        if first.kind == "hybrid":
            return _average_columns(model), _average_columns(target)
        return _intersect_layers(model, first, target, second)
    levels = _choose_coarser_levels(first, second)
    return _interpolate_field(model, first, levels), _interpolate_field(target, second, levels)


def _take_levels(field: Field, indices: np.ndarray) -> Field:
    assert field.levels
    if np.array_equal(indices, np.arange(field.shape[1])):
        return field
    weights = field.level_weights
    return field.replace_values(
        [component.values[:, indices] for component in field.components],
        levels=Levels(
            field.levels.kind, field.levels.values[indices], field.levels.bounds[indices]
        ),
        level_weights=weights[:, indices] if weights.shape[1] > 1 else weights,
    )


def _average_columns(field: Field) -> Field:
    weights = np.where(field.valid_mask, field.level_weights, 0)
    totals = weights.sum(axis=1, keepdims=True)
    with np.errstate(all="ignore"):
        means = [
            np.nansum(weights * c.values, axis=1, keepdims=True) / totals for c in field.components
        ]
    return field.replace_values(means, levels=None, level_weights=totals)


def _intersect_layers(
    model: Field, model_levels: Levels, target: Field, target_levels: Levels
) -> tuple[Field, Field]:
    """Return both fields on the overlaps of their layers, weighted by the overlaps' thicknesses."""
    first, second = model_levels.bounds[:, None], target_levels.bounds[None]
    overlaps = np.minimum(first, second)[..., 1] - np.maximum(first, second)[..., 0]
    model_indices, target_indices = np.nonzero(overlaps > 0)
    if not model_indices.size:
        raise InputError("the model's levels and the target's do not overlap.")
    weights = overlaps[model_indices, target_indices][None, :, None]
    return replace(_take_levels(model, model_indices), level_weights=weights), _take_levels(
        target, target_indices
    )


def _choose_coarser_levels(model: Levels, target: Levels) -> Levels:
    """Return the levels of the side that has fewer within the range of both."""
    top, bottom = (
        max(model.values.min(), target.values.min()),
        min(model.values.max(), target.values.max()),
    )
    candidates = [np.sort(x[(x >= top) & (x <= bottom)]) for x in (target.values, model.values)]
    if not (candidates := [values for values in candidates if values.size]):
        raise InputError("the model's levels and the target's do not overlap.")
    return Levels.from_values(target.kind, min(candidates, key=len))


def _interpolate_field(field: Field, source: Levels, levels: Levels) -> Field:
    is_logarithmic = source.kind != "depth"
    arrays = [
        np.array(
            [
                interpolate_levels(group, source.values[:, None], levels.values, is_logarithmic)
                for group in c.values
            ]
        )
        for c in field.components
    ]
    return field.replace_values(arrays, levels=levels, level_weights=np.ones((1, 1, 1)))
