"""Whether two targets select the same points of a model's output."""

import numpy as np

from sigmatune.observations.fields import Field
from sigmatune.observations.gaps import MissingDataMask
from sigmatune.observations.grids import VectorGrid, is_same_grid

_MIN_GLOBAL_AREA = 0.999


def has_same_coverage(
    field: Field | None, previous: Field | None, previous_mask: MissingDataMask | None
) -> bool:
    """Return whether runs that were reduced for `previous` are valid for the target `field`.

    None stands for a target without a field. A format 1 campaign has `previous_mask` instead.
    """
    if field and previous and _is_same_footprint(field, previous):
        return True
    if field and previous_mask:
        everywhere = field.replace_values([np.zeros(field.shape) for _ in field.components])
        return np.array_equal(previous_mask.apply_to(everywhere).valid_mask, field.valid_mask)
    return not previous_mask and _is_complete(field) and _is_complete(previous)


def _is_same_footprint(first: Field, second: Field) -> bool:
    return (
        is_same_grid(first.grid, second.grid)
        and np.array_equal(first.valid_mask, second.valid_mask)
        and np.array_equal(np.asarray(first.cell_weights), np.asarray(second.cell_weights))
        and list(first.months) == list(second.months)
    )


def _is_complete(field: Field | None) -> bool:
    """Return whether `field` excludes no point and no month."""
    if not field or isinstance(field.grid, VectorGrid):
        return True
    is_unmasked = bool(field.valid_mask.all()) and field.cell_weights is None
    return (
        is_unmasked
        and float(field.grid.areas.sum()) > _MIN_GLOBAL_AREA
        and len(field.months) in (0, 12)
    )
