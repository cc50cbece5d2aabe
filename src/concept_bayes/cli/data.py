"""The data sets and arrays of a config."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import xarray as xr

import concept_bayes as cb
from concept_bayes.cli.errors import build_unknown_name_error, prefix_errors
from concept_bayes.cli.fields import FieldBinding, get_coordinate_kinds
from concept_bayes.cli.schema.inputs import ArraySpec, DataSpec
from concept_bayes.cli.scope import Scope
from concept_bayes.cli.shapes import read_region, require_extra
from concept_bayes.cli.sources import DataSource, SourceTable, open_array, open_source
from concept_bayes.domains.dates import convert_dates_to_days
from concept_bayes.io.alignment import align_with_domain, apply_mask
from concept_bayes.io.stored_array import ArrayValues
from concept_bayes.io.tables import ColumnKind
from concept_bayes.model.concept import Concept
from concept_bayes.model.likelihoods.likelihood import get_likelihood
from concept_bayes.registry import ENTRY_POINT_GROUP, LIKELIHOODS

_POINT_PROCESS_FAMILIES = {"density": cb.observe_density, "points": cb.observe_points}
_VALUE_COLUMN = "draw"  # a name that no coordinate can have


def open_data(spec: DataSpec) -> DataSource:
    """Open a data set: a `SourceTable`, or an array with NaN where the mask excludes values."""
    if spec.family not in (families := [*LIKELIHOODS, *_POINT_PROCESS_FAMILIES]):
        raise ValueError(
            f"{build_unknown_name_error('family', spec.family, families)} For another, install its package, "
            f"with an entry point in the group {ENTRY_POINT_GROUP!r}."
        )
    if spec.window is not None and spec.family != "points":
        raise ValueError("window belongs to family = 'points'. Remove it.")
    response_kinds = {} if spec.y is None else {spec.y: _get_response_kind(spec)}
    source = open_source(spec, response_kinds)
    if isinstance(source, SourceTable):
        if spec.mask is not None:
            raise ValueError("a mask applies to an image or an array. In a table, leave the cells empty.")
        if spec.y is None and spec.family not in _POINT_PROCESS_FAMILIES:
            raise ValueError("add y = '...', the column of observed values.")
        source.read_columns(response_kinds)
        return source
    if spec.y is not None or spec.family in _POINT_PROCESS_FAMILIES:
        raise ValueError("y, and the families density and points, need a table. For NetCDF, set variable.")
    if spec.mask is None:
        return source.values
    with prefix_errors("mask"):
        return apply_mask(source, open_array(spec.mask, is_mask=True))


def _has_classes(spec: DataSpec) -> bool:
    return spec.family in LIKELIHOODS and get_likelihood(spec.family).has_classes


def _get_response_kind(spec: DataSpec) -> ColumnKind:
    return "label" if _has_classes(spec) else "number"


def build_data_scope(spec: DataSpec, source: DataSource, scope: Scope) -> Scope:
    """Return the scope of a data set's formulas. An axis named like the column of classes is not indexed."""
    if not isinstance(source, SourceTable):
        return scope
    return replace(scope, table=source, unindexed_axes=(str(spec.y),) if _has_classes(spec) else ())


def build_data(spec: DataSpec, source: DataSource, scope: Scope) -> Concept:
    if isinstance(source, SourceTable) and spec.family in _POINT_PROCESS_FAMILIES:
        return _build_point_process_data(spec, source, scope)
    scope = build_data_scope(spec, source, scope)
    y = (
        source.read_column(str(spec.y), _get_response_kind(spec)).to_numpy()
        if isinstance(source, SourceTable)
        else source
    )
    arguments = {}
    for key, raw in spec.likelihood_arguments.items():
        with prefix_errors(key):
            arguments[key] = scope.evaluate_value(raw)
    e = scope.evaluate_expression(spec.of)
    if _has_classes(spec) and len(e.shape) < 2:
        raise ValueError(
            f"classes need a field with a last axis named {spec.y!r}, as in grid = ['x', {spec.y!r}]."
        )
    return cb.observe(e, _apply_transform(y, spec.transform), name=spec.name, family=spec.family, **arguments)


def _apply_transform(y: ArrayValues, name: str | None) -> ArrayValues:
    if name is None:
        return y
    if (is_invalid := np.asarray(y < 0 if name == "sqrt" else y <= 0)).any():
        raise ValueError(
            f"cannot take the {name} of the value {np.asarray(y)[is_invalid][0]:g}. Remove transform."
        )
    return getattr(np, name)(y)


def _build_point_process_data(spec: DataSpec, table: SourceTable, scope: Scope) -> Concept:
    if unused_keys := spec.get_specified("y", "transform") | spec.likelihood_arguments:
        raise ValueError(
            f"with family {spec.family!r}, the data are the columns of the grid's axes. Remove {min(unused_keys)}."
        )
    e = scope.evaluate_expression(spec.of)
    domain = e.coordinates.require_domain(f"The family {spec.family!r}")
    positions = table.read_complete_columns(get_coordinate_kinds(domain))
    if spec.window is not None:
        with prefix_errors("window"), require_extra("mesh"):
            window = read_region(spec.window, domain.coordinate_names[:2])
            return cb.observe_points(e, positions, name=spec.name, window=window)
    return _POINT_PROCESS_FAMILIES[spec.family](e, positions, name=spec.name)


def build_array(spec: ArraySpec, fields: Mapping[str, FieldBinding]) -> np.ndarray:
    """Build a constant. A table's column is aligned with the field ``on``, or else stays in row order."""
    if spec.on is not None and spec.on not in fields:
        raise build_unknown_name_error("field", spec.on, fields)
    is_mask_file = spec.is_mask and spec.file is not None and spec.column is None
    source = open_array(spec, is_mask=True) if is_mask_file else open_source(spec, {})
    if isinstance(source, SourceTable):
        values = _read_array_column(spec, source, fields)
    elif spec.column is not None:
        raise ValueError("only tables have columns. Remove column.")
    elif isinstance(source.values, xr.DataArray):
        values = _align_variable(source.values, spec.on, fields)
    elif spec.on is not None:
        values = fields[spec.on].field.domain.align(source.values, "The array")
    else:
        values = source.values
    return np.nan_to_num(values) != 0 if spec.is_mask else values


def _align_variable(array: xr.DataArray, on: str | None, fields: Mapping[str, FieldBinding]) -> np.ndarray:
    """Align a NetCDF variable with the field `on`, or with the first whose dimensions match."""
    domains = [binding.field.domain for name, binding in fields.items() if on in (None, name)]
    matches = [domain for domain in domains if set(array.dims) <= set(domain.dims)]
    matches += [domain for domain in domains if on is None and set(domain.dims) < set(array.dims)]
    if matches:
        return align_with_domain(array, matches[0])
    if on is not None:
        return domains[0].align(array, "The array")
    # A grid's axes increase, so by position a decreasing coordinate would mirror the array.
    for dim, index in array.indexes.items():
        if not index.is_monotonic_increasing and index.dtype.kind in "iufM":
            for domain in (domain for domain in domains if array.shape[-len(domain.shape) :] == domain.shape):
                raise ValueError(
                    f"the coordinate {dim!r} does not increase, and the dimensions {array.dims} are not those "
                    f"of the field, {domain.dims}, so the two cannot be aligned. Give them the same names."
                )
    return array.to_numpy()


def _read_array_column(spec: ArraySpec, table: SourceTable, fields: Mapping[str, FieldBinding]) -> np.ndarray:
    if spec.column is None:
        raise ValueError("add column = '...', the column to read.")
    if spec.on is None:
        return convert_dates_to_days(table.read_column(spec.column))
    binding, column = fields[spec.on], spec.column
    domain = binding.field.domain
    # Labels with no column of their own are in the one that has the name of their coordinate.
    binding = replace(binding, label_columns={name: by or name for name, by in binding.label_columns.items()})
    rows = binding.read_coordinates(domain, lambda kinds: table.read_columns({**kinds, column: "number"}))
    values = table.read_column(column, "number").rename(_VALUE_COLUMN)
    return domain.from_table(rows.join(values), _VALUE_COLUMN, list(rows))
