"""Conversion of a run to the DataTree that ArviZ reads."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from concept_bayes.inference.run import Run
from concept_bayes.inference.statistics import TRAJECTORY_STATISTICS, has_surrogate_statistics
from concept_bayes.model.concept import DataConcept
from concept_bayes.model.likelihoods.observation import Observation
from concept_bayes.results.approximation import label_output
from concept_bayes.results.catalog import Catalog, get_observed_values
from concept_bayes.results.coordinates import SCALAR_AXES, ArrayAxes, disambiguate_axes


def get_draw_shape(run: Run) -> tuple[int, int]:
    """The number of chains, and the number of draws per chain before thinning."""
    unthinned = [*run.params.values(), *run.labels.values(), *run.stats.values()]
    chain_count, kept_count = next(iter(run.fields.values())).shape[:2]
    return chain_count, unthinned[0].shape[1] if unthinned else run.info.get("num_samples") or kept_count


def is_thinned(run: Run) -> bool:
    """Whether the fields were stored at only some of the draws."""
    return len(run.kept_indices) < get_draw_shape(run)[1]


def build_tree(catalog: Catalog, run: Run, info: Mapping[str, Any]) -> xr.DataTree:
    """The groups that need no computation. The fields in the tree are the run's arrays, not copies."""
    axes, kept = _build_variable_axes(catalog), np.asarray(run.kept_indices)
    params = {
        name: _convert_to_integers(values) if catalog.model.params[name].is_discrete else values
        for name, values in run.params.items()
    }
    unthinned = params | run.labels

    def select_kept(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {name: values[:, kept] if is_thinned(run) else values for name, values in arrays.items()}

    groups = {
        "posterior": _build_dataset(run.fields | select_kept(unthinned), axes, kept),
        "sample_stats": _build_dataset(select_kept(run.stats), {}, kept),
        "observed_data": _build_observed_data(catalog),
    }
    for name in run.labels:
        labels = [str(label) for label in catalog.or_nodes[name].labels]
        groups["posterior"][name].attrs["labels"] = json.dumps(labels)
    groups["posterior"].attrs |= {
        "inference_library": "concept-bayes",
        "inference_library_version": info["versions"]["concept-bayes"],
    }
    if is_thinned(run):
        draw_indices = np.arange(get_draw_shape(run)[1])
        groups["all_draws"] = _build_dataset(unthinned, axes, draw_indices)
        groups["all_stats"] = _build_dataset(run.stats, {}, draw_indices)
        groups["field_mean"] = _build_dataset({name: mean for name, (mean, _) in run.moments.items()}, axes)
        groups["field_sd"] = _build_dataset({name: sd for name, (_, sd) in run.moments.items()}, axes)
    is_surrogate = has_surrogate_statistics(info.get("plan", {}).get("kernels", ()))
    for group_name in groups.keys() & {"sample_stats", "all_stats"}:
        for name in run.stats.keys() & set(TRAJECTORY_STATISTICS):
            groups[group_name][name].attrs["target"] = "surrogate" if is_surrogate else "posterior"
    if info.get("prior"):
        groups["prior"] = groups["posterior"]
    for name in groups.keys() - {"observed_data"}:
        label_output(groups[name], run)
    root = {"/": label_output(xr.Dataset(), run)}
    return xr.DataTree.from_dict(root | {name: group for name, group in groups.items() if group.data_vars})


def _build_variable_axes(catalog: Catalog) -> dict[str, ArrayAxes]:
    """The axes of each field, parameter and label in the posterior group."""
    variables = {**catalog.fields, **catalog.model.params}
    axes = {name: ArrayAxes.from_coordinates(e.coordinates, f"{name}_dim") for name, e in variables.items()}
    return disambiguate_axes(axes | dict.fromkeys(catalog.or_nodes, SCALAR_AXES))


def _build_dataset(
    arrays: Mapping[str, np.ndarray], axes: Mapping[str, ArrayAxes], draw_indices: np.ndarray | None = None
) -> xr.Dataset:
    """If ``draw_indices`` is given, each array starts with the axes (chain, draw)."""
    draw_dims = () if draw_indices is None else ("chain", "draw")
    variables, coords = {}, dict[str, object]()
    for name, values in arrays.items():
        variable_axes = axes.get(name, SCALAR_AXES)
        variables[name] = (*draw_dims, *variable_axes.dims), values
        if draw_indices is not None:
            coords |= {"chain": np.arange(len(values)), "draw": draw_indices}
        coords.update(variable_axes.coords)
    return xr.Dataset(variables, coords)


def build_row_axes(data: DataConcept) -> ArrayAxes:
    """The axis of the observed values of ``data``. Its coordinate is their flat index among all rows."""
    rows = (
        data.observed_indices if isinstance(data, Observation) else np.arange(get_observed_values(data).size)
    )
    return ArrayAxes.from_index(f"{data.name}_row", rows)


def _build_observed_data(catalog: Catalog) -> xr.Dataset:
    axes = disambiguate_axes({name: build_row_axes(data) for name, data in catalog.data.items()})
    values = {
        name: convert_data_dtype(catalog, name, get_observed_values(data))
        for name, data in catalog.data.items()
    }
    return _build_dataset(values, axes)


def convert_data_dtype(catalog: Catalog, name: str, values: np.ndarray) -> np.ndarray:
    """Observed or predicted values of the data set ``name``, as integers if they are counts or classes."""
    return _convert_to_integers(values) if name in catalog.discrete_data else values


def _convert_to_integers(values: np.ndarray) -> np.ndarray:
    """``values`` as int64, by which ArviZ recognizes discrete variables; unchanged if the cast is inexact."""
    is_exact = np.all(np.abs(values) < 2.0**63) and np.array_equal(values, np.round(values))
    return values.astype(np.int64) if is_exact else values
