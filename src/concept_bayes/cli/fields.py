"""The fields of a config, and how each is evaluated at the rows of a table."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from concept_bayes.cli.errors import build_unknown_name_error, prefix_errors
from concept_bayes.cli.grids import build_grid
from concept_bayes.cli.refinement import DataRows, regress_out_covariates
from concept_bayes.cli.schema.base import check_keys
from concept_bayes.cli.schema.inputs import DataSumSpec, DomainSpec, FieldSpec, MeshSpec
from concept_bayes.cli.shapes import is_geojson_file, read_contiguity_graph, read_region, require_extra
from concept_bayes.cli.sources import (
    DataSource,
    FileTable,
    SourceTable,
    concatenate_columns,
    infer_column_kind,
)
from concept_bayes.domains import Domain, Graph, Grid, Labels, Points
from concept_bayes.domains.graph_files import is_neighbor_file
from concept_bayes.domains.label_matching import match_labels
from concept_bayes.domains.mesh import Mesh
from concept_bayes.domains.product import Product
from concept_bayes.io.headers import MissingColumnError
from concept_bayes.io.tables import ColumnKind, read_table
from concept_bayes.model.constraints import ZeroSumInput
from concept_bayes.model.expression import Expr
from concept_bayes.model.field import Field
from concept_bayes.model.regression import Regression, linear
from concept_bayes.registry import DOMAINS

_COLOR_CHANNELS = ["red", "green", "blue"]


@dataclass(frozen=True)
class FieldBinding:
    """A field, with the columns of labels or the covariates that map it to rows.

    `label_columns` has the column, if one is named, for each coordinate of the domain that consists of labels.
    `undeclared_axes` are the coordinates that come from a table whose ``types`` does not declare them numeric.
    """

    field: Field
    label_columns: Mapping[str, str | None]
    regression: Regression | None = None
    covariates: Mapping[str, ColumnKind] | None = None
    undeclared_axes: frozenset[str] = frozenset()

    @property
    def factors(self) -> tuple[Domain, ...]:
        """The two factors of the field's domain, or else the domain."""
        domain = self.field.domain
        return domain.factors if isinstance(domain, Product) else (domain,)

    def evaluate_at_rows(self, e: Expr, table: SourceTable, unindexed_axes: Sequence[str] = ()) -> Expr:
        """Index `e`, which is on this field's domain or on a grid derived from it, by the rows of `table`."""
        if self.regression is not None:
            if not self.covariates:
                return self.regression.at(pd.DataFrame(index=range(len(table))))
            return self.regression.at(table.read_complete_columns(self.covariates))
        domain = e.coordinates.require_domain("A table")
        rows = self.read_coordinates(domain, table.read_complete_columns, unindexed_axes)
        return e.at(rows if domain.labels is None else rows.iloc[:, 0].to_numpy(object))

    def list_columns(self, domain: Domain) -> dict[str, str | None]:
        """Return the column for each coordinate of `domain`, or None for labels whose column is not named."""
        return {name: self.label_columns.get(name, name) for name in domain.coordinate_names}

    def get_axis_name(self, column: str) -> str:
        """Return the coordinate whose labels are in `column`, or else `column`."""
        return next((name for name, other in self.label_columns.items() if other == column), column)

    def read_coordinates(
        self,
        domain: Domain,
        read_columns: Callable[[Mapping[str, ColumnKind]], pd.DataFrame],
        unindexed_axes: Sequence[str] = (),
    ) -> pd.DataFrame:
        """Read the columns that locate rows in `domain`, under the names of its coordinates."""
        columns: dict[str, str] = {}
        for name, column in self.list_columns(domain).items():
            if column is None:
                raise ValueError(
                    f"add by = '...' to the field {self.field.name!r}: the column of each row's label."
                )
            if column not in unindexed_axes or domain.labels is not None:
                columns[name] = column
        kinds = get_coordinate_kinds(domain)
        for name in self.label_columns:
            kinds[name] = "label"
        rows = read_columns({column: kinds[name] for name, column in columns.items()})
        return pd.DataFrame({name: rows[column] for name, column in columns.items()})


def get_coordinate_kinds(domain: Domain) -> dict[str, ColumnKind]:
    """Return the name and the kind of each column that locates a row in `domain`."""
    return {name: infer_column_kind(domain.coords[name][1]) for name in domain.coordinate_names}


def build_field(
    name: str,
    spec: FieldSpec,
    sources_by_name: Mapping[str, DataSource],
    previous_fields: Mapping[str, FieldBinding],
    all_specs: Collection[FieldSpec],
) -> FieldBinding:
    """Build a field, and infer what `spec` omits from the tables and arrays of the data sets.

    `all_specs`, those of every field, give the covariates to regress out before a grid's resolution is chosen.
    """
    sources = list(sources_by_name.values())
    if spec.columns is not None:
        return _build_regression(name, spec, sources)
    if spec.like is None:
        binding = _bind_domain(name, spec, sources, all_specs)
    elif spec.like in previous_fields:
        binding = replace(previous_fields[spec.like], regression=None, covariates=None)
    else:
        raise build_unknown_name_error("earlier field", spec.like, previous_fields)
    if spec.product is not None:
        with prefix_errors("product"):
            binding = _multiply_bindings(binding, _bind_domain(name, spec.product, sources, all_specs))
    with prefix_errors("sum_to_zero"):
        zero_sums = _resolve_zero_sums(spec.sum_to_zero, binding, sources_by_name)
        return replace(binding, field=Field(name, binding.field.domain, zero_sums))


def _bind_domain(
    name: str, spec: DomainSpec, sources: Sequence[DataSource], all_specs: Iterable[FieldSpec]
) -> FieldBinding:
    """Bind an unconstrained field on the domain of `spec`."""
    tables = [source for source in sources if isinstance(source, SourceTable)]
    undeclared_axes = frozenset(
        axis
        for axis in spec.grid or spec.points or ()
        if tables and not any(table.is_declared_number(axis) for table in tables)
    )
    domain = _build_domain(name, spec, sources, all_specs)
    label_columns = {} if domain.labels is None else {domain.coordinate_names[0]: spec.by}
    return FieldBinding(Field(name, domain), label_columns, undeclared_axes=undeclared_axes)


def _multiply_bindings(first: FieldBinding, second: FieldBinding) -> FieldBinding:
    domain = Product(first.field.domain, second.field.domain)
    label_columns = {
        names[name]: column
        for binding, names in zip((first, second), domain.factor_names, strict=True)
        for name, column in binding.label_columns.items()
    }
    undeclared_axes = first.undeclared_axes | second.undeclared_axes
    return FieldBinding(Field(first.field.name, domain), label_columns, undeclared_axes=undeclared_axes)


def _resolve_zero_sums(
    spec: bool | list[str] | DataSumSpec, binding: FieldBinding, sources: Mapping[str, DataSource]
) -> ZeroSumInput:
    if not isinstance(spec, DataSumSpec):
        return spec if isinstance(spec, bool) else list(map(binding.get_axis_name, spec))
    tables = {name: source for name, source in sources.items() if isinstance(source, SourceTable)}
    if spec.data not in tables:
        raise build_unknown_name_error("table of data", spec.data, tables)
    return binding.read_coordinates(binding.field.domain, tables[spec.data].read_complete_columns)


def _build_domain(
    name: str, spec: DomainSpec, sources: Sequence[DataSource], all_specs: Iterable[FieldSpec]
) -> Domain:
    if spec.domain is not None:
        with prefix_errors("domain"):
            return _build_registered_domain(spec.domain, spec.by)
    if spec.grid is not None:
        covariates: dict[str, ColumnKind] = {}
        for other in all_specs:
            covariates |= _get_covariate_kinds(other)
            if other.by is not None:
                covariates[other.by] = "label"
        return _build_grid(spec, sources, covariates)
    if spec.points is not None:
        coordinates = (
            _concatenate_tables(sources, dict.fromkeys(spec.points, "auto")).dropna().drop_duplicates()
        )
        return Points(coordinates.sort_values(spec.points).reset_index(drop=True), sphere=spec.sphere)
    if spec.mesh is not None:
        with prefix_errors("mesh"), require_extra("mesh"):
            return _build_mesh(spec.mesh, spec.sphere, sources)
    if spec.graph is not None and is_geojson_file(spec.graph):
        if spec.by is None or spec.labels is not None:
            raise ValueError(
                "a graph from GeoJSON takes no labels, and needs by: a column and a property of that name."
            )
        return read_contiguity_graph(spec.graph, spec.by)
    if spec.labels is not None or spec.by is None:
        return Labels(spec.labels or [name]) if spec.graph is None else Graph.read(spec.graph, spec.labels)
    if spec.graph is not None and is_neighbor_file(spec.graph):
        return _read_neighbor_file(spec.graph, spec.by, sources)
    labels = _collect_labels(sources, spec.by)
    return Labels(labels or [name]) if spec.graph is None else Graph.read(spec.graph, labels)


def _build_mesh(spec: MeshSpec, sphere: bool | None, sources: Sequence[DataSource]) -> Mesh:
    kinds: dict[str, ColumnKind] = dict.fromkeys(spec.points, "number")
    boundary = None if spec.boundary is None else read_region(spec.boundary, spec.points)
    if spec.nodes is None or spec.triangles is None or spec.corners is None:
        points = _concatenate_tables(sources, kinds).dropna()
        return Mesh.from_points(
            points, spec.max_edge, spec.cutoff, boundary, extension=spec.extension, sphere=sphere
        )
    nodes = read_table(spec.nodes, kinds, check_totals=False)
    triangles = read_table(spec.triangles, dict.fromkeys(spec.corners, "number"), check_totals=False)
    return Mesh(nodes[spec.points], triangles, boundary=boundary, sphere=sphere)


def _build_registered_domain(table: Mapping[str, object], label_column: str | None) -> Domain:
    """Call the class that is registered as ``table["kind"]``, with the other keys as keyword arguments."""
    arguments = dict(table)
    if (kind := str(arguments.pop("kind"))) not in DOMAINS:
        error = build_unknown_name_error("kind", kind, DOMAINS)
        raise ValueError(f"{error} For a domain from an extension, install its package.")
    cls = DOMAINS.get_registration(kind).cls
    signature = inspect.signature(cls)
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        check_keys(arguments, signature.parameters)
    signature.bind(**arguments)
    domain: Domain = cls(**arguments)
    if label_column is not None and domain.labels is None:
        raise ValueError(
            f"{kind!r} has no labels, so rows are matched by the columns {list(domain.coordinate_names)}. Remove by."
        )
    return domain


def _collect_labels(sources: Sequence[DataSource], column: str) -> list[str]:
    return sorted(_concatenate_tables(sources, {column: "label"})[column].dropna().unique())


def _read_neighbor_file(path: Path, label_column: str, sources: Sequence[DataSource]) -> Graph:
    """Read a GAL or INLA file with the ids in it. The row order of the data never assigns labels to its nodes."""
    graph = Graph.read(path)
    try:
        labels = _collect_labels(sources, label_column)
    except MissingColumnError:  # the column may belong to the file of an output or an array
        return graph
    if (is_unknown := match_labels(graph.nodes, labels) < 0).any():
        raise ValueError(
            f"column {label_column!r} has {labels[is_unknown.argmax()]!r}, but the nodes of {path.name} are "
            f"{graph.nodes.min()} to {graph.nodes.max()}. Set by to the column that contains those ids or, if "
            "they are positions, list all areas in the order of the file as labels = [...]."
        )
    return graph


def _build_grid(
    spec: DomainSpec, sources: Sequence[DataSource], covariates: Mapping[str, ColumnKind]
) -> Grid:
    assert spec.grid is not None
    array, names = sources[0], list(spec.grid)
    if isinstance(array, SourceTable) or all(
        axis.labels or len(axis.get_specified("start", "stop")) == 2 for axis in spec.grid.values()
    ):
        return build_grid(
            spec.grid, partial(_read_axis_column, sources), partial(_read_data_rows, sources, covariates)
        )
    if not isinstance(array, xr.DataArray) and array.shape[len(names) :] == (len(_COLOR_CHANNELS),):
        names.append("channel")
    if len(names) != array.ndim:
        raise ValueError(
            f"the data have shape {array.shape}, so grid needs {array.ndim} axes, not {len(names)}."
        )
    if any(axis.model_fields_set for axis in spec.grid.values()):
        raise ValueError("on array data, either list the names of the axes, or give start and stop for each.")
    if not isinstance(array, xr.DataArray):
        sizes = dict(zip(names, array.shape, strict=True))
        return Grid(**{name: size if name in spec.grid else _COLOR_CHANNELS for name, size in sizes.items()})
    for name in set(names) - set(array.dims):
        raise build_unknown_name_error("dimension", name, array.dims)
    return Grid(**{name: np.sort(array[name].values) for name in names})


def _read_axis_column(sources: Sequence[DataSource], name: str, is_date: bool) -> pd.Series:
    return _concatenate_tables(sources, {name: "date" if is_date else "auto"})[name]


def _read_data_rows(
    sources: Sequence[DataSource], covariates: Mapping[str, ColumnKind], grid: Grid
) -> list[DataRows]:
    """The complete rows of each table that has a column for every axis, with `covariates` regressed out."""
    data_rows = []
    for table in (source for source in sources if isinstance(source, FileTable)):
        try:
            coordinates, values = table.read_columns(get_coordinate_kinds(grid)), table.read_responses()
        except MissingColumnError:
            continue
        covariate_values = pd.DataFrame(index=coordinates.index)
        for name, kind in covariates.items():
            with suppress(MissingColumnError):
                covariate_values[name] = table.read_column(name, kind)
        is_complete = coordinates.notna().all(axis=1) & covariate_values.notna().all(axis=1)
        if values is not None:
            is_complete &= np.isfinite(values)
            values = values[is_complete]
            if covariate_values[is_complete].size:
                regression = linear(covariate_values[is_complete], list(covariate_values))
                values = regress_out_covariates(values, regression.terms[0].inner_map.matrix)
        data_rows.append(DataRows(coordinates[is_complete], values))
    return data_rows


def _get_covariate_kinds(spec: FieldSpec) -> dict[str, ColumnKind]:
    return {key: "label" if key in spec.categorical else "auto" for key in spec.columns or ()}


def _concatenate_tables(sources: Sequence[DataSource], kinds: Mapping[str, ColumnKind]) -> pd.DataFrame:
    """Concatenate the rows of every table that has these columns."""
    frames, errors = [], []
    for table in (source for source in sources if isinstance(source, SourceTable)):
        try:
            frames.append(table.read_columns(kinds))
        except MissingColumnError as error:
            errors.append(error)
    if not frames:
        message = f"no data set is a table with the columns {list(kinds)}."
        raise errors[0] if errors else MissingColumnError(message)
    return pd.DataFrame({name: concatenate_columns(frame[name] for frame in frames) for name in kinds})


def _build_regression(name: str, spec: FieldSpec, sources: Sequence[DataSource]) -> FieldBinding:
    kinds = _get_covariate_kinds(spec)
    rows = _concatenate_tables(sources, kinds).dropna() if kinds else pd.DataFrame(index=[0])
    if not len(rows):
        raise ValueError(f"no row has a value in each of the columns {list(kinds)}.")
    term = linear(rows, list(kinds), spec.intercept, name=name)
    return FieldBinding(
        term.coefficients,
        {"label": None},
        regression=term,
        covariates={key: infer_column_kind(rows[key]) for key in kinds},
    )
