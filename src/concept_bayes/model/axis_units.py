"""Infers which axes have the same unit, so that a default prior may give them one scale."""

from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components

from concept_bayes.domains.dates import to_numbers
from concept_bayes.model.coordinates import Coordinates

# Heuristic limits on the ratios of the extents and of the steps of two axes with the same unit.
_MAX_RATIO = 3.0
_MAX_RATIO_OF_EQUAL_STEPS = 1.01
_MAX_EXTENT_RATIO_AT_EQUAL_STEPS = 10.0  # a wide image, or a long strip of a map


class AxisScale(NamedTuple):
    """The extent of an axis of numbers or dates and, on a grid, its step."""

    name: str
    extent: float
    step: float | None
    is_date: bool


def list_axis_scales(coordinates: Coordinates) -> list[AxisScale]:
    """The scale of each column of ``coordinates.get_positions()``."""
    if (domain := coordinates.full_domain) is not None and domain.axes:
        axes = [axis for axis in domain.axes if not axis.is_label]
        return [AxisScale(axis.name, (axis.size - 1) * axis.step, axis.step, axis.is_date) for axis in axes]
    if coordinates.domain is not None and (extents := coordinates.domain.embedding_extents) is not None:
        return [AxisScale(name, extent, None, False) for name, extent in extents]
    if (frame := coordinates.to_frame()) is None:
        return []
    return [
        AxisScale(name, float(np.ptp(to_numbers(column))), None, column.dtype.kind == "M")
        for name, column in frame.items()
        if column.dtype.kind in "iufM"
    ]


def group_by_units(axes: list[AxisScale]) -> list[list[AxisScale]]:
    """Partition the axes into groups with the same unit. An axis with no extent joins the first group.

    Examples
    --------
    >>> axes = [AxisScale("x", 50, 1, False), AxisScale("y", 80, 1, False), AxisScale("depth", 2000, 100, False)]
    >>> [[axis.name for axis in group] for group in group_by_units(axes)]
    [['x', 'y'], ['depth']]
    """
    extended_axes = [axis for axis in axes if axis.extent > 0]
    if len(extended_axes) < 2:
        return [axes]
    adjacency = np.array(
        [[_have_same_unit(first, second) for first in extended_axes] for second in extended_axes]
    )
    group_count, groups = connected_components(adjacency)
    group_by_axis = dict(zip(extended_axes, groups, strict=True))
    return [[axis for axis in axes if group_by_axis.get(axis, 0) == group] for group in range(group_count)]


def _have_same_unit(first: AxisScale, second: AxisScale) -> bool:
    if first.is_date != second.is_date:
        return False
    extent_ratio = max(first.extent, second.extent) / min(first.extent, second.extent)
    if first.step is None or second.step is None:
        return extent_ratio <= _MAX_RATIO
    step_ratio = max(first.step, second.step) / min(first.step, second.step)
    if step_ratio < _MAX_RATIO_OF_EQUAL_STEPS:
        return extent_ratio <= _MAX_EXTENT_RATIO_AT_EQUAL_STEPS
    return max(extent_ratio, step_ratio) <= _MAX_RATIO
