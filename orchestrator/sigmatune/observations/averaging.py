"""Area-weighted means of a model field and a target field over their common valid points."""

from dataclasses import dataclass

import numpy as np

from sigmatune._support.types import Array
from sigmatune.observations.fields import Field
from sigmatune.observations.grids import IndexArray
from sigmatune.observations.overlay import Overlay, Pieces
from sigmatune.observations.quantities import Quantity


@dataclass(frozen=True)
class BinMeans:
    """Arrays of shape (month group, level, bin), with one level after a mean over levels."""

    model: Quantity
    target: Quantity | None
    areas: Array
    """The fraction of the sphere that was averaged. For a mean over levels, its mean over them."""


def compute_bin_means(
    overlay: Overlay, model: Field, target: Field | None, over_levels: bool
) -> BinMeans:
    """Average `model` and `target`, which have the same levels, where both have data."""
    fields = [model, target] if target else [model]
    shape = (*model.shape[:2], overlay.bin_count)
    areas, weight_sums = np.zeros(shape), np.zeros(shape)
    sums = [np.zeros((len(field.components), *shape)) for field in fields]
    level_weights = np.broadcast_to(model.level_weights, model.shape)
    for pieces in overlay.iterate_pieces():
        piece_areas = pieces.areas * get_piece_weights(pieces, model, target)
        for layer in np.ndindex(*shape[:2]):
            used = _find_valid_pieces(pieces, model, target, layer)
            bins, cells = pieces.bins[used], (pieces.model_cells[used], pieces.target_cells[used])
            weights = piece_areas[used] * level_weights[layer][cells[0]]
            areas[layer] += np.bincount(bins, piece_areas[used], overlay.bin_count)
            weight_sums[layer] += np.bincount(bins, weights, overlay.bin_count)
            for field, field_cells, field_sums in zip(fields, cells, sums, strict=False):
                for component, total in zip(field.components, field_sums, strict=True):
                    weighted = weights * component.values[layer][field_cells]
                    total[layer] += np.bincount(bins, weighted, overlay.bin_count)
    if over_levels:
        areas, weight_sums = areas.mean(1, keepdims=True), weight_sums.sum(1, keepdims=True)
        sums = [field_sums.sum(2, keepdims=True) for field_sums in sums]
    with np.errstate(all="ignore"):
        means = [
            field.combine_means(list(total / weight_sums))
            for field, total in zip(fields, sums, strict=True)
        ]
    return BinMeans(means[0], means[1] if target else None, areas)


def get_piece_weights(pieces: Pieces, model: Field, target: Field | None) -> Array | float:
    """Return the smaller of the two sides' surface and mask weights."""
    sides = (model, pieces.model_cells), (target, pieces.target_cells)
    weights = [
        field.cell_weights[cells]
        for field, cells in sides
        if field and field.cell_weights is not None
    ]
    return np.min(weights, axis=0) if weights else 1.0


def _find_valid_pieces(
    pieces: Pieces, model: Field, target: Field | None, layer: tuple[int, ...]
) -> IndexArray | slice:
    is_valid = model.valid_mask[layer][pieces.model_cells]
    if target:
        is_valid &= target.valid_mask[layer][pieces.target_cells]
    return slice(None) if is_valid.all() else np.flatnonzero(is_valid)
