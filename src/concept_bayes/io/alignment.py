"""Alignment of arrays from different files, by coordinates that may differ in precision."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
import xarray as xr

from concept_bayes.domains import Domain
from concept_bayes.domains.axis import TABLE_TOLERANCE
from concept_bayes.io.stored_array import ArrayFile, ArrayValues

_MAX_ROUNDING_IN_STEPS = 0.05  # the most that is attributed to float32 rounding


def match_coordinates(available: np.ndarray, requested: np.ndarray) -> np.ndarray:
    """Return the index in `available` of each `requested` coordinate, or -1, allowing for float32 rounding.

    Examples
    --------
    >>> match_coordinates(np.array([50.3, 50.2, 50.1]), np.float32([50.1, 50.25]))
    array([ 2, -1])
    """
    index = pd.Index(available)
    if index.has_duplicates:
        raise ValueError(f"the coordinate {index[index.duplicated()][0]} is repeated. Keep one of its rows.")
    kinds = {available.dtype.kind, requested.dtype.kind}
    if kinds == {"M"}:
        available, requested = (
            (dates - available[0]) / np.timedelta64(1, "s") for dates in (available, requested)
        )
    elif not kinds <= set("iuf"):
        return index.get_indexer(requested)
    available, requested = available.astype(float), requested.astype(float)
    order = np.argsort(available)
    tolerance = 2 * float(np.finfo(np.float32).eps) * np.abs(available).max()
    if len(available) > 1:
        step = np.diff(available[order]).min()
        tolerance = TABLE_TOLERANCE * step + min(tolerance, _MAX_ROUNDING_IN_STEPS * step)
    nearest = pd.Index(available[order]).get_indexer(requested, method="nearest", tolerance=tolerance)
    return np.where(nearest < 0, -1, order[nearest])


def _select_coordinates(
    array: xr.DataArray, dim: Hashable, requested: np.ndarray, subject: str
) -> xr.DataArray:
    """Reorder `array` along `dim` to the `requested` coordinates, all of which it must have."""
    available = array[dim].to_numpy()
    indices = match_coordinates(available, requested)
    if (is_absent := indices < 0).any():
        raise ValueError(
            f"{subject} lacks {is_absent.sum()} of the {len(requested)} coordinates along {dim!r}, such as "
            f"{requested[is_absent][0]}; its coordinates run from {available[0]} to {available[-1]}. Resample it to "
            "the same grid."
        )
    return array.isel({dim: indices}).assign_coords({dim: requested})


def apply_mask(data: ArrayFile, mask: ArrayFile) -> ArrayValues:
    """Return the data with NaN where `mask` is False. Files that both have coordinates are matched by them."""
    labeled_data, labeled_mask = _label_dimensions(data, mask), _label_dimensions(mask, data)
    if labeled_data is None or labeled_mask is None:
        shape, is_valid = data.values.shape, np.asarray(mask.values)
        if shape[: is_valid.ndim] != is_valid.shape:
            raise ValueError(f"the mask has shape {is_valid.shape}, but the data have shape {shape}.")
        trailing_axes = tuple(range(is_valid.ndim, len(shape)))
        return data.values * np.expand_dims(np.where(is_valid, 1, np.nan), trailing_axes)
    for dim, size in labeled_mask.sizes.items():
        if dim not in labeled_data.dims:
            if size > 1:
                raise ValueError(
                    f"the mask has the dimension {dim!r}, but the data have {labeled_data.dims}. Rename it."
                )
            labeled_mask = labeled_mask.squeeze(dim, drop=True)
        elif dim in labeled_mask.coords and dim in labeled_data.coords:
            labeled_mask = _select_coordinates(labeled_mask, dim, labeled_data[dim].to_numpy(), "the mask")
        elif size != labeled_data.sizes[dim]:
            raise ValueError(
                f"the mask has size {size} along {dim!r}, but the data {labeled_data.sizes[dim]}."
            )
    masked = labeled_data.copy(data=labeled_data.variable.where(labeled_mask.variable))
    return masked if isinstance(data.values, xr.DataArray) else masked.to_numpy()


def _label_dimensions(file: ArrayFile, other: ArrayFile) -> xr.DataArray | None:
    """Return the values with their coordinates. A GeoTIFF takes the names of `other`'s last two dimensions."""
    if isinstance(file.values, xr.DataArray):
        return file.values
    if file.map_coordinates is None:
        return None
    dims: Sequence[Hashable] = ("y", "x")
    if isinstance(other.values, xr.DataArray):
        dims = other.values.dims[-2:]
        if len(dims) < 2 or not all(dim in other.values.coords for dim in dims):
            return None
    coordinates = dict(zip(dims, file.map_coordinates, strict=True))
    return xr.DataArray(file.values, coordinates, (*dims, "channel")[: file.values.ndim])


def align_with_domain(array: xr.DataArray, domain: Domain) -> np.ndarray:
    """Return `array` in the node order of `domain`. Dimensions that the domain lacks keep their positions."""
    extra_dims = [dim for dim in array.dims if dim not in domain.dims]
    shared_dims = [dim for dim in domain.dims if dim in array.dims]
    for dim in shared_dims:
        if dim in array.coords and dim in domain.coords and array[dim].dtype.kind in "iuf":
            nodes = np.asarray(domain.coords[dim][1])
            if nodes.dtype.kind in "iuf" and len(nodes) == array.sizes[dim]:
                array = _select_coordinates(array, dim, nodes, "the array")
    if not extra_dims:
        return domain.align(array, "The array")
    # Aligning the flat indices of one slice gives the permutation for all slices.
    extra_axes = array.get_axis_num(extra_dims)
    array = array.transpose(*extra_dims, *shared_dims)
    first_slice = array.isel(dict.fromkeys(extra_dims, 0), drop=True)
    flat_indices = first_slice.copy(data=np.arange(first_slice.size).reshape(first_slice.shape))
    permutation = domain.align(flat_indices, "The array").astype(int)
    aligned = array.to_numpy().reshape(*array.shape[: len(extra_dims)], -1)[..., permutation]
    return np.moveaxis(aligned, range(len(extra_dims)), extra_axes)
