"""The base class of domains: one abstract method, and defaults for everything that the layers above ask."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import ClassVar, Self, cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from concept_bayes.domains.alignment import CoordinateLabels, Dimension, align_labels, is_labeled
from concept_bayes.domains.axis import Axis, broadcast_along_axis
from concept_bayes.domains.dates import Column
from concept_bayes.domains.label_matching import match_labels
from concept_bayes.domains.location import Location, parse_coordinates
from concept_bayes.domains.matrices import (
    DIRECTION_TOLERANCE,
    build_laplacian_root,
    build_selection_matrix,
    convert_adjacency,
)
from concept_bayes.domains.spectral import Spectrum
from concept_bayes.domains.state import DomainState, compute_digest
from concept_bayes.domains.values import (
    check_coordinate_name,
    convert_to_floats,
    format_items,
    resolve_order,
    select_columns,
    to_column,
)
from concept_bayes.registry import DOMAINS, Registry

type AxisNames = str | Sequence[str] | None


class Domain(ABC):
    """A finite set of nodes, numbered in C order, on which a field has one value each.

    A subclass must implement only `to_frame`. It then works with `Field`, ``near``, ``.at`` at its nodes,
    ``observe``, tables and plots. Each further member that it defines adds features:

    | Member | Adds |
    |---|---|
    | `build_interpolation` | ``.at`` between nodes |
    | ``adjacency`` | ``smooth`` by the graph Laplacian, ``car``, ``bym2`` |
    | `build_roughness_root` | ``smooth`` by any difference operator |
    | `compute_roughness_spectrum` | The spectral solver for ``smooth`` |
    | `cell_volume` | Strengths and integrals that do not depend on the resolution |
    | `embedding` | ``matern``, ``rbf``, ``kernel`` |
    | ``axes`` | ``.diff``, ``.shift``, ``.convolve``, ``periodic``, images |

    Domains are immutable and compare by value: declare a subclass with ``@dataclass(frozen=True, eq=False)``.
    Decorate it with `register` to save it in results and to name it in configs.

    Attributes
    ----------
    adjacency : scipy.sparse.csr_array or None
        The symmetric matrix of non-negative edge weights, if the nodes form a graph.
    axes : tuple of Axis
        If the nodes are those of a `Grid` in the same order, that grid's ``axes``; otherwise empty. They
        determine `cell_volume` and `embedding`, which must then not be overridden.
    labels : pandas.Index or None
        The unique name of each node, if the only coordinate is a name and not a quantity.
    coefficient_names : pandas.Index or None
        The same, if the nodes are unrelated coefficients, which summaries list one by one.
    row_index : pandas.Index or None
        The index of the table that gave the nodes. The table's other columns are aligned by it.

    Examples
    --------
    >>> from dataclasses import dataclass
    >>> import concept_bayes as cb
    >>> @dataclass(frozen=True, eq=False)
    ... class Star(cb.Domain):
    ...     leaf_count: int
    ...
    ...     def to_frame(self):
    ...         return pd.DataFrame({"vertex": range(self.leaf_count + 1)})
    ...
    ...     @property
    ...     def adjacency(self):
    ...         is_center = np.arange(self.size) == 0
    ...         return sparse.csr_array(is_center[:, None] != is_center)
    >>> cb.smooth(cb.Field("h", Star(2)), weight=1).energy({"h": [0, 1, 3]})
    5.0
    """

    registry: ClassVar[Registry] = DOMAINS
    adjacency: sparse.csr_array | None = None
    axes: tuple[Axis, ...] = ()
    labels: pd.Index | None = None
    coefficient_names: pd.Index | None = None
    row_index: pd.Index | None = None

    # Nodes and coordinates. A domain with several dimensions overrides shape, dims, coords and get_dimensions.

    @abstractmethod
    def to_frame(self) -> pd.DataFrame:
        """Return the coordinates, with one row per node and one column of numbers, dates or text for each."""

    @cached_property
    def _columns(self) -> dict[str, Column]:
        columns = {name: to_column(column) for name, column in self.to_frame().items()}
        if not columns or not all(len(column) for column in columns.values()):
            raise ValueError(f"{type(self).__name__}.to_frame() must return at least one column and one row.")
        for name in columns:
            check_coordinate_name(name)
        return columns

    @property
    def coordinate_names(self) -> tuple[str, ...]:
        """The columns of `to_frame`, which are the keywords of ``.at``."""
        return tuple(self._columns)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The shape of a field's values."""
        return next(iter(self._columns.values())).shape

    @cached_property
    def size(self) -> int:
        """The number of nodes."""
        return math.prod(self.shape)

    @property
    def dims(self) -> tuple[str, ...]:
        """The name of each dimension of a field's values: by default the only coordinate, or else "point"."""
        return self.coordinate_names if len(self.coordinate_names) == 1 else ("point",)

    @property
    def coords(self) -> dict[str, tuple[str, Column]]:
        """The coordinates for xarray, as name -> (dimension, values)."""
        (dim,) = self.dims
        columns = {dim: np.arange(self.size), **self._columns}
        return {name: (dim, values.copy()) for name, values in columns.items()}

    def get_dimensions(self) -> list[Dimension]:
        """Return the labels along each dimension, by which pandas and xarray inputs are aligned."""
        (dim,) = self.dims
        coordinates = [CoordinateLabels(name, pd.Index(column)) for name, column in self._columns.items()]
        if dim not in self._columns:
            coordinates.append(CoordinateLabels(dim, pd.RangeIndex(self.size), requires_name=True))
        return [Dimension(self.size, tuple(coordinates), dim, self.row_index)]

    # Evaluation

    def locate(self, /, *args: object, **kwargs: object) -> Location:
        """Return the linear map that evaluates a field at some coordinates. This implements ``.at``.

        Parameters
        ----------
        *args
            One table with a column for each coordinate, or one array with a row for each location.
        **kwargs
            Instead, the values of each coordinate by name. They broadcast.
        """
        columns, shape, row_index = parse_coordinates(self.coordinate_names, args, kwargs)
        frame = pd.DataFrame(columns)
        matrix = sparse.csr_array(self.build_interpolation(frame), dtype=float)
        if matrix.shape != (len(frame), self.size) or not np.isfinite(matrix.data).all():
            raise ValueError(
                f"{type(self).__name__}.build_interpolation() must return finite weights of shape "
                f"{(len(frame), self.size)}, but the result has shape {matrix.shape} and "
                f"{(~np.isfinite(matrix.data)).sum()} non-finite weights. Check the coordinates for NaN."
            )
        positions = None if (embedding := self.embedding) is None else matrix @ embedding
        return Location(matrix, frame, shape, positions, np.ones(len(frame), bool), row_index)

    def build_interpolation(self, coordinates: pd.DataFrame) -> sparse.csr_array:
        """Return the interpolation weights, with one row per location and one column per node.

        The default selects the first node at each location, and rejects a location that has none.

        Parameters
        ----------
        coordinates : pandas.DataFrame
            One row per location, with the columns of `to_frame`.
        """
        nodes = self._find_nodes(dict(coordinates.items()))
        if (nodes < 0).any():
            raise ValueError(
                f"{type(self).__name__} has no node at {coordinates[nodes < 0].iloc[0].to_dict()}, and does not "
                "interpolate. Use the coordinates that its to_frame() lists."
            )
        return build_selection_matrix(nodes, self.size)

    def _find_nodes(self, coordinates: Mapping[str, Column]) -> np.ndarray:
        """Return the first node at each location, or -1."""
        node_codes, location_codes = [], []
        for name, column in self._columns.items():
            codes, distinct = pd.factorize(pd.Index(column))
            node_codes.append(codes)
            location_codes.append(match_labels(distinct, coordinates[name]))
        keys = pd.MultiIndex.from_arrays(node_codes)
        first_nodes = np.flatnonzero(~keys.duplicated())
        matches = keys[first_nodes].get_indexer(pd.MultiIndex.from_arrays(location_codes))
        return np.append(first_nodes, -1)[matches]

    # Geometry

    @property
    def cell_volume(self) -> float | np.ndarray:
        """The volume of each node's cell, which weights it in ``near``: one number, or one per node."""
        return math.prod((axis.cell_width for axis in self.axes), start=1.0)

    def compute_quadrature_weights(self) -> np.ndarray:
        """Return the weight of each node in an integral; by default its `cell_volume`."""
        return np.full(self.size, self.cell_volume, dtype=float)

    def compute_window_weights(self, window: object, location: Location | None = None) -> np.ndarray:
        """Return the weight of each node in an integral over a part of the domain.

        Parameters
        ----------
        window : polygon or None
            The part, which only a `Mesh` accepts. None gives `compute_quadrature_weights`.
        location : Location, optional
            The points of a pattern, which must lie in the window.
        """
        if window is not None:
            raise TypeError(f"window= needs a field on a Mesh, but the domain is {self!r}.")
        return self.compute_quadrature_weights()

    @property
    def embedding_extents(self) -> list[tuple[str, float]] | None:
        """The name and the extent of each column of `embedding`, for kernel lengths; None to take the coordinates'.

        Columns with one name share a length.
        """
        return None

    @property
    def embedding(self) -> np.ndarray | None:
        """The nodes as points of shape (size, d), whose Euclidean distances kernels use; None if there are none."""
        columns = [
            broadcast_along_axis(self.axes, axis, axis.compute_positions(np.arange(axis.size)))
            for axis in self.axes
            if not axis.is_label
        ]
        return np.column_stack(columns) if columns else None

    def get_positions(self) -> np.ndarray:
        """Return `embedding`, or raise TypeError if the domain has none."""
        if (embedding := self.embedding) is None:
            raise TypeError(
                f"A kernel needs distances, which {self!r} lacks. Put the field on Points or on a Grid with an "
                "axis of numbers or dates, or use near (on a Graph also smooth, car or bym2)."
            )
        return embedding

    def group_coincident_nodes(self) -> np.ndarray | None:
        """Number the distinct positions of the nodes, which a kernel cannot tell apart; None if not applicable."""
        if self.axes or (embedding := self.embedding) is None:
            return None
        return np.unique(embedding, axis=0, return_inverse=True)[1]

    @cached_property
    def _adjacency(self) -> sparse.csr_array | None:
        """The validated ``adjacency``."""
        matrix = self.adjacency
        return None if matrix is None else convert_adjacency(matrix, pd.RangeIndex(self.size))

    @property
    def has_isolated_nodes(self) -> bool:
        """Whether the nodes form a graph in which one has no edge."""
        return self._adjacency is not None and not self._adjacency.sum(1).all()

    def find_components(self) -> np.ndarray:
        """Return the number of each node's connected component. ``sum_to_zero`` applies within each."""
        if self._adjacency is None:
            return np.zeros(self.size, dtype=int)
        return connected_components(self._adjacency, directed=False)[1].astype(int)

    # Difference operators

    @property
    def default_order(self) -> int:
        """The order of ``smooth`` if none is given: 1 on a graph, and otherwise 2."""
        return 2 if self._adjacency is None else 1

    def build_roughness_root(
        self, order: int | None = None, axis: AxisNames = None
    ) -> tuple[sparse.csr_array, sparse.csr_array]:
        """Return the difference operator of ``smooth``. The default has WᵀW = Lᵏ for the graph Laplacian L.

        Parameters
        ----------
        order : int, optional
            The order k of the derivative; by default `default_order`.
        axis : str or sequence of str, optional
            The coordinates to differentiate along; by default all.

        Returns
        -------
        root : scipy.sparse.csr_array
            W, with one column per node, such that ‖Wh‖² approximates ∫|∇ᵏh|².
        null_basis : scipy.sparse.csr_array
            Independent columns that span the whole null space of W. It is never estimated numerically.
        """
        if self._adjacency is None:
            raise TypeError(
                f"The nodes of {type(self).__name__} have no neighbours to smooth over. Use near, or put the "
                "field on a Graph or Grid."
            )
        if axis is not None and tuple(np.atleast_1d(axis)) != self.dims:
            raise ValueError(f"A graph has no axis {axis!r}. Leave axis= out.")
        root = build_laplacian_root(self._adjacency, resolve_order(order, self.default_order))
        components = self.find_components()
        return root, build_selection_matrix(components, components.max() + 1)

    def compute_roughness_spectrum(self, order: int | None = None, axis: AxisNames = None) -> Spectrum | None:
        """Diagonalize the root of `build_roughness_root`, for the same arguments; None if no basis is known."""
        return None

    # Alignment of data

    def align(self, values: object, subject: str = "values") -> np.ndarray:
        """Return one float per node, in the domain's shape.

        Parameters
        ----------
        values : number, array, Series, DataFrame or DataArray
            A number broadcasts, a plain array follows the order of the nodes, and the rest align by label.
        subject : str
            The name of ``values`` in error messages.

        Examples
        --------
        >>> import concept_bayes as cb
        >>> cb.Grid(row=2, col=2).align([1, 2, 3, 4], "the template")
        array([[1., 2.],
               [3., 4.]])
        """
        if extra_dims := [dim for dim in getattr(values, "dims", ()) if dim not in self.dims]:
            raise ValueError(
                f"{subject} has dimensions {extra_dims} that the domain {self.dims} lacks. Rename them."
            )
        array = convert_to_floats(align_labels(values, self.get_dimensions, subject), subject)
        may_broadcast = array.ndim == 0 or (is_labeled(values) and array.ndim == len(self.shape))
        if may_broadcast and all(
            size in (1, full) for size, full in zip(array.shape, self.shape, strict=False)
        ):
            return np.broadcast_to(array, self.shape).copy()
        if array.shape not in {self.shape, (self.size,)}:
            raise ValueError(
                f"{subject} has shape {array.shape}, but the domain has shape {self.shape}, along {self.dims}. "
                "Give one value per node in that order, or a single number."
            )
        return array.reshape(self.shape)

    def from_table(self, df: pd.DataFrame, column: str, by: AxisNames = None) -> np.ndarray:
        """Arrange a table's column by the table's coordinates or labels; nodes with no row get NaN.

        Parameters
        ----------
        df : pandas.DataFrame
            At most one row per node, in any order.
        column : str
            The column of values.
        by : str or sequence of str, optional
            The column of each coordinate, if they are not named as in the domain.

        Examples
        --------
        >>> import concept_bayes as cb
        >>> cb.Grid(x=3).from_table(pd.DataFrame({"x": [2, 0], "y": [5.0, 7.0]}), "y")
        array([ 7., nan,  5.])
        """
        table = pd.DataFrame(df)
        values = convert_to_floats(select_columns(table, [column])[column], f"Column {column!r}")
        nodes = self._find_table_nodes(table, column, by)
        if (is_duplicate := pd.Index(nodes).duplicated()).any():
            raise ValueError(
                f"The table has duplicate rows for {self._describe_node(nodes[is_duplicate][0])}. Keep one row "
                "per node, or observe the field at the rows with .at(...)."
            )
        result = np.full(self.size, np.nan)
        result[nodes] = values
        return result.reshape(self.shape)

    def _select_coordinates(self, table: pd.DataFrame, by: AxisNames) -> dict[str, pd.Series]:
        """Return the table's column for each coordinate."""
        names = self.coordinate_names if by is None else np.atleast_1d(by).tolist()
        if len(names) != len(self.coordinate_names):
            raise ValueError(f"by= must name one column for each of {format_items(self.coordinate_names)}.")
        return dict(zip(self.coordinate_names, select_columns(table, names).values(), strict=True))

    def _find_table_nodes(self, table: pd.DataFrame, value_column: str, by: AxisNames) -> np.ndarray:
        """Return the node of each row."""
        nodes = self._find_nodes(self._select_coordinates(table, by))
        if (nodes < 0).any():
            raise ValueError(
                f"Rows {format_items(table.index[nodes < 0])} of the table are at none of the points of {self!r}. "
                "Add their coordinates to the domain, or drop them."
            )
        # A table in the order of the nodes distinguishes nodes that have equal coordinates.
        return np.arange(self.size) if np.array_equal(nodes, self._find_nodes(self._columns)) else nodes

    # Descriptions

    def describe_direction(self, vector: ArrayLike | sparse.sparray) -> str:
        """Describe a direction in the space of values, for messages about an improper posterior.

        Parameters
        ----------
        vector : array or sparse array
            One entry per node.
        """
        entries = np.asarray(
            vector.toarray() if isinstance(vector, sparse.sparray | sparse.spmatrix) else vector, dtype=float
        ).ravel()
        entries = entries / (np.abs(entries).max() or 1.0)
        if np.ptp(entries) < DIRECTION_TOLERANCE:
            return "level"
        is_nonzero = np.abs(entries) > DIRECTION_TOLERANCE
        first_node, components = int(is_nonzero.argmax()), self.find_components()
        component_level = entries[first_node] * (components == components[first_node])
        if np.allclose(entries, component_level, rtol=0, atol=DIRECTION_TOLERANCE):
            return f"the level of the component holding {self._describe_node(first_node)}"
        if trend := self._describe_trend(entries):
            return trend
        if is_nonzero.sum() == 1:
            return f"the value at {self._describe_node(first_node)}"
        return f"the values at {is_nonzero.sum()} nodes (first: {self._describe_node(first_node)})"

    def _describe_trend(self, vector: np.ndarray) -> str | None:
        """Describe ``vector`` if it is a polynomial of low degree in the coordinates."""
        return None

    def _describe_node(self, node: int) -> str:
        indices = dict(zip(self.dims, np.unravel_index(node, self.shape), strict=True))
        return ", ".join(
            f"{name}={format_items(values[[indices[dim]]])}" for name, (dim, values) in self.coords.items()
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.size} nodes)"

    # Saving and equality

    def get_state(self) -> DomainState:
        """Return the data that define the domain, for saving and for equality.

        The default reads the attribute named after each parameter of the constructor.
        """
        stored_names = {name: key for key, name in self._get_renamed_attributes().items()}
        names = inspect.signature(type(self)).parameters
        if missing := [name for name in names if not hasattr(self, name)]:
            raise TypeError(
                f"{type(self).__name__} has no attribute for the constructor's parameter {missing[0]!r}. Declare "
                "it with @dataclass(frozen=True, eq=False), or override get_state and from_state."
            )
        return {"arguments": {stored_names.get(name, name): getattr(self, name) for name in names}}

    @classmethod
    def from_state(cls, state: DomainState) -> Self:
        """Invert `get_state`; by default, call the constructor.

        Parameters
        ----------
        state : mapping
            The result of `get_state`.
        """
        names = cls._get_renamed_attributes()
        return cls(**{names.get(key, key): value for key, value in state["arguments"].items()})

    @classmethod
    def _get_renamed_attributes(cls) -> Mapping[str, str]:
        """Return the ``attributes`` of `register`: the Python name of each stored name."""
        return DOMAINS.by_class[cls].attributes if cls in DOMAINS.by_class else {}

    def to_dict(self) -> dict[str, object]:
        """Return the registered name and the state, from which `decode_domain` rebuilds the domain."""
        return {"kind": DOMAINS.get_stored_name(type(self)), **self.get_state()}

    @cached_property
    def _digest(self) -> bytes:
        return compute_digest([type(self).__qualname__, self.get_state()])

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Domain) and self._digest == other._digest)

    def __hash__(self) -> int:
        return hash(self._digest)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(
            f"A {type(self).__name__} is immutable, so {name!r} cannot be assigned. Build a new one; declare a "
            "subclass with @dataclass(frozen=True, eq=False)."
        )

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)


def decode_domain(state: DomainState) -> Domain:
    """Rebuild a domain from the result of its ``to_dict()``.

    Examples
    --------
    >>> from concept_bayes.domains import Grid
    >>> decode_domain(Grid(x=3).to_dict()) == Grid(x=3)
    True
    """
    cls = cast(type[Domain], DOMAINS.get_registration(str(state.get("kind"))).cls)
    return cls.from_state(state)
