"""The Cartesian product of two domains."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from concept_bayes.domains.alignment import Dimension
from concept_bayes.domains.axis import Axis
from concept_bayes.domains.base import AxisNames, Domain
from concept_bayes.domains.dates import Column, from_utc
from concept_bayes.domains.grid import Grid
from concept_bayes.domains.location import Location, parse_coordinates
from concept_bayes.domains.spectral import Spectrum
from concept_bayes.domains.values import check_size, format_items
from concept_bayes.registry import register


@register("product")
@dataclass(frozen=True, eq=False, repr=False)
class Product(Domain):
    """The Cartesian product of two domains, such as a mesh and the years of a survey.

    A field on it has the dimensions of ``first``, then those of ``second``. The coordinates keep their names, but if
    both factors are graphs, or both are labels, that of ``second`` gets the suffix ``_2``.

    Parameters
    ----------
    first, second : Domain
        Any two domains. For uneven time steps, use `Points` with one coordinate.

    Examples
    --------
    >>> import concept_bayes as cb
    >>> u = cb.Field("u", cb.Product(cb.Labels(["cod", "hake"]), cb.Grid(year=(2020, 2024, 5))))
    >>> u.shape, u.at(label="cod", year=[2020, 2021]).shape
    ((2, 5), (2,))
    """

    first: Domain
    second: Domain

    def __post_init__(self) -> None:
        for factor in self.factors:
            if not isinstance(factor, Domain):
                raise TypeError(
                    f"Product takes two domains, such as a Mesh and a Grid, but one argument is {factor!r}."
                )
        check_size(self.first.size * self.second.size, "The product", "Use coarser factors.")
        _ = self.factor_names  # rejects ambiguous coordinates

    @property
    def factors(self) -> tuple[Domain, Domain]:
        """``first`` and ``second``."""
        return self.first, self.second

    @cached_property
    def factor_names(self) -> tuple[dict[str, str], ...]:
        """For each factor, the name here of each of its dimensions and coordinates."""
        coordinates = {*self.first.coordinate_names, *self.second.coordinate_names}
        shared = [name for name in self.second.coordinate_names if name in self.first.coordinate_names]
        if shared and self.second.labels is None:
            raise ValueError(f"Both factors have the coordinate {format_items(shared)}. Rename it in one.")
        used, result = set[str](), []
        for factor in self.factors:
            names: dict[str, str] = {}
            for name in dict.fromkeys([*factor.coordinate_names, *factor.dims]):
                is_index = name not in factor.coordinate_names
                unique_name, number = name, 1
                while unique_name in used or (unique_name in coordinates and (is_index or number > 1)):
                    number += 1
                    unique_name = f"{name}_{number}"
                if is_index and len(factor.coordinate_names) == 1:  # The only coordinate names the dimension.
                    unique_name = names[factor.coordinate_names[0]]
                names[name] = unique_name
                used.add(unique_name)
            result.append(names)
        return tuple(result)

    @property
    def _named_factors(self) -> list[tuple[Domain, dict[str, str]]]:
        return list(zip(self.factors, self.factor_names, strict=True))

    # Nodes and coordinates

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return self.first.shape + self.second.shape

    @property
    def dims(self) -> tuple[str, ...]:
        return tuple(names[dim] for factor, names in self._named_factors for dim in factor.dims)

    @property
    def coordinate_names(self) -> tuple[str, ...]:
        return tuple(names[name] for factor, names in self._named_factors for name in factor.coordinate_names)

    @property
    def coords(self) -> dict[str, tuple[str, Column]]:
        return {
            names.get(name, name): (names[dim], values)
            for factor, names in self._named_factors
            for name, (dim, values) in factor.coords.items()
            if _is_listed(factor, name)
        }

    @property
    def axes(self) -> tuple[Axis, ...]:  # type: ignore[override]
        """Those of the factors, if both are lattices."""
        return self.first.axes + self.second.axes if self.first.axes and self.second.axes else ()

    def get_dimensions(self) -> list[Dimension]:
        return [
            replace(
                dimension,
                name=names[dim],
                coordinates=tuple(
                    replace(labels, name=names.get(labels.name, labels.name))
                    for labels in dimension.coordinates
                    if _is_listed(factor, labels.name)
                ),
            )
            for factor, names in self._named_factors
            for dim, dimension in zip(factor.dims, factor.get_dimensions(), strict=True)
        ]

    def to_frame(self) -> pd.DataFrame:
        nodes = np.divmod(np.arange(self.size), self.second.size)
        return self._join_frames([factor.to_frame() for factor in self.factors], nodes)

    def _join_frames(self, frames: Sequence[pd.DataFrame], rows: Sequence[np.ndarray]) -> pd.DataFrame:
        parts = zip(frames, rows, self.factor_names, strict=True)
        return pd.concat(
            [frame.iloc[each].rename(columns=names).reset_index(drop=True) for frame, each, names in parts],
            axis=1,
        )

    # Evaluation

    def locate(self, /, *args: object, **kwargs: object) -> Location:
        """Evaluate along each factor by its own rule. This implements ``.at``.

        Past the end of a factor that is a `Grid` with one axis, ``is_known`` is False, and only a model of that axis
        can forecast the value.

        Parameters
        ----------
        *args
            One table with a column for each coordinate, or one array with a row for each location.
        **kwargs
            Instead, the values of each coordinate by name. They broadcast. A factor that is left out of either
            form keeps all its nodes, as trailing dimensions of the result.
        """
        if len(args) == 1 and not kwargs and isinstance(args[0], pd.DataFrame):
            args = (self._name_label_columns(args[0]),)
        columns, shape, row_index = parse_coordinates(self.coordinate_names, args, kwargs, allows_subset=True)
        locations, strides, free_shapes = [], [], []
        for factor, names in self._named_factors:
            given = {name: columns[names[name]] for name in factor.coordinate_names if names[name] in columns}
            location = _locate_in_factor(factor, given)
            free_shapes.append(location.shape[bool(given) :])
            strides.append(math.prod(free_shapes[-1]) if given else 0)
            locations.append(location)
        sizes = [math.prod(shape), *map(math.prod, free_shapes)]
        check_size(
            math.prod(sizes),
            "The locations",
            f"Give all of {format_items(self.coordinate_names)}, or take fewer at a time.",
        )
        points, *free_nodes = np.indices(sizes).reshape(3, -1)
        rows = [points * stride + nodes for stride, nodes in zip(strides, free_nodes, strict=True)]
        (first, second), (first_rows, second_rows) = locations, rows
        positions = None
        if first.positions is not None and second.positions is not None:
            positions = np.hstack([first.positions[first_rows], second.positions[second_rows]])
        return Location(
            matrix=multiply_rows(first.matrix[first_rows], second.matrix[second_rows]),
            frame=self._join_frames([first.frame, second.frame], rows),
            shape=shape + free_shapes[0] + free_shapes[1],
            positions=positions,
            is_known=first.is_known[first_rows] & second.is_known[second_rows],
            row_index=row_index,
            interpolated_axes=first.interpolated_axes + second.interpolated_axes,
        )

    def _name_label_columns(self, table: pd.DataFrame) -> pd.DataFrame:
        """Add the coordinate of each labeled factor, which finds its column among the unused ones by their values."""
        unused = table.drop(columns=list(self.coordinate_names), errors="ignore")
        for factor, names in self._named_factors:
            name = names[factor.coordinate_names[0]]
            if factor.labels is not None and name not in [*table, *table.index.names] and unused.shape[1]:
                table = table.assign(**{name: factor.locate(unused).frame.iloc[:, 0].array})
        return table

    def _find_table_nodes(self, table: pd.DataFrame, value_column: str, by: AxisNames) -> np.ndarray:
        if by is None:
            table = self._name_label_columns(table.drop(columns=value_column))
        columns = self._select_coordinates(table, by)
        first_nodes, second_nodes = (
            factor._find_table_nodes(  # noqa: SLF001
                pd.DataFrame({name: columns[names[name]].array for name in factor.coordinate_names}),
                value_column,
                None,
            )
            for factor, names in self._named_factors
        )
        return first_nodes * self.second.size + second_nodes

    # Geometry

    @property
    def cell_volume(self) -> float | np.ndarray:
        first, second = (factor.cell_volume for factor in self.factors)
        if not (np.ndim(first) or np.ndim(second)):
            return first * second
        return np.outer(*map(_get_node_volumes, self.factors)).ravel()

    def compute_quadrature_weights(self) -> np.ndarray:
        return np.outer(*(factor.compute_quadrature_weights() for factor in self.factors)).ravel()

    @property
    def embedding(self) -> np.ndarray | None:
        if self.axes:
            return super().embedding
        first, second = (factor.embedding for factor in self.factors)
        if first is None or second is None:
            return None
        return np.hstack([np.repeat(first, len(second), axis=0), np.tile(second, (len(first), 1))])

    def get_positions(self) -> np.ndarray:
        if (embedding := self.embedding) is None:
            raise TypeError(
                f"A kernel needs distances, which a factor of {self!r} lacks. Give that factor its own model, as in "
                "kronecker=Independent(axis)."
            )
        return embedding

    def find_components(self) -> np.ndarray:
        first, second = (factor.find_components() for factor in self.factors)
        return np.add.outer(first * (second.max() + 1), second).ravel()

    # Difference operators

    @property
    def default_order(self) -> int:
        return min(factor.default_order for factor in self.factors)

    def build_roughness_root(
        self, order: int | None = None, axis: AxisNames = None
    ) -> tuple[sparse.csr_array, sparse.csr_array]:
        """Add the roughness along each factor that ``axis`` names; by default, each that is not a list of labels."""
        if self.axes:
            return Grid.from_axes(self.axes).build_roughness_root(order, axis)
        requested = None if axis is None else np.atleast_1d(axis).tolist()
        if unknown := [name for name in requested or () if name not in (*self.dims, *self.coordinate_names)]:
            raise ValueError(
                f"Unknown axis {unknown[0]!r}; the product has {format_items(self.coordinate_names)}."
            )
        masses = [sparse.diags_array(np.sqrt(_get_node_volumes(factor))) for factor in self.factors]
        roots, null_bases = [], [sparse.eye_array(factor.size) for factor in self.factors]
        for index, (factor, names) in enumerate(self._named_factors):
            own_axes = [name for name in names if requested is None or names[name] in requested]
            if not own_axes or (requested is None and factor.coefficient_names is not None):
                continue
            is_whole = set(own_axes) >= set(factor.dims) or set(own_axes) >= set(factor.coordinate_names)
            root, null_bases[index] = factor.build_roughness_root(order, None if is_whole else own_axes)
            roots.append(sparse.kron(root, masses[1]) if index == 0 else sparse.kron(masses[0], root))
        if not roots:
            return super().build_roughness_root(order, axis)
        return sparse.csr_array(sparse.vstack(roots)), sparse.csr_array(sparse.kron(*null_bases))

    def compute_roughness_spectrum(self, order: int | None = None, axis: AxisNames = None) -> Spectrum | None:
        return Grid.from_axes(self.axes).compute_roughness_spectrum(order, axis) if self.axes else None

    def __repr__(self) -> str:
        return f"Product({self.first!r}, {self.second!r})"


@dataclass(frozen=True, eq=False, repr=False)
class NewLocations(Domain):
    """The rows of ``table``: locations of a `Product` at which its nodes do not determine the value."""

    table: pd.DataFrame

    def to_frame(self) -> pd.DataFrame:
        return self.table.reset_index(drop=True)


def multiply_rows(first: sparse.csr_array, second: sparse.csr_array) -> sparse.csr_array:
    """Return the matrix whose row i is the Kronecker product of the rows i of ``first`` and ``second``."""
    left = first.tocoo()
    right = second[left.row].tocoo()
    columns = left.col[right.row].astype(np.int64) * second.shape[1] + right.col
    return sparse.csr_array(
        (left.data[right.row] * right.data, (left.row[right.row], columns)),
        shape=(first.shape[0], first.shape[1] * second.shape[1]),
    )


def _is_listed(factor: Domain, name: str) -> bool:
    """Whether a product keeps this entry of the factor's ``coords``: not an index beside a single coordinate."""
    return name in factor.coordinate_names or len(factor.coordinate_names) > 1


def _get_node_volumes(domain: Domain) -> np.ndarray:
    return np.broadcast_to(np.ravel(domain.cell_volume), domain.size)


def _locate_in_factor(factor: Domain, columns: Mapping[str, Column]) -> Location:
    """Return the location of the flat coordinates ``columns``, or that of all nodes if there are none."""
    if not columns:
        identity = sparse.eye_array(factor.size, format="csr")
        return Location(
            identity, factor.to_frame(), factor.shape, factor.embedding, np.ones(factor.size, bool)
        )
    if not isinstance(factor, Grid) or len(factor.axes) > 1:
        return factor.locate(**columns)
    (axis,), (column,) = factor.axes, columns.values()
    indices = axis.find_indices_past_end(column)
    if (is_known := np.isnan(indices)).all():
        return factor.locate(**columns)
    values = axis.convert_coordinates(column)
    location = factor.locate(
        **{axis.name: from_utc(np.where(is_known, values, axis.values[-1]), axis.timezone)}
    )
    assert location.positions is not None
    matrix = sparse.csr_array(location.matrix * is_known[:, None])
    matrix.eliminate_zeros()
    return replace(
        location,
        matrix=matrix,
        frame=pd.DataFrame({axis.name: from_utc(values, axis.timezone)}),
        positions=np.where(is_known[:, None], location.positions, axis.compute_positions(indices)[:, None]),
        is_known=is_known,
    )
