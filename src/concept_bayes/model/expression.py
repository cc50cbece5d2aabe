"""Expressions: the base class `Expr`, and the node types that its methods build or return.

Fields and the expressions that are linear in them are in `concept_bayes.model.field`.
"""

import operator
from abc import abstractmethod
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import xarray as xr
from jax.tree_util import Partial

from concept_bayes.domains import Domain, Location
from concept_bayes.domains.alignment import (
    Dimension,
    LabeledArray,
    extract_labels,
    find_order,
    get_row_index,
    is_labeled,
)
from concept_bayes.domains.matrices import build_selection_matrix
from concept_bayes.domains.values import copy_read_only
from concept_bayes.linalg.compilation import Static, use_float64
from concept_bayes.linalg.convolution import Convolution
from concept_bayes.linalg.operators import ElementaryOperator, LinearMap, build_identity
from concept_bayes.model.aggregation import GroupKeys, build_aggregation
from concept_bayes.model.checks import as_finite_array, check_name, index_by_name, validate_matrix
from concept_bayes.model.constraints import ZeroSums
from concept_bayes.model.coordinates import Coordinates, broadcast_coordinates
from concept_bayes.model.function import Function
from concept_bayes.model.notation import (
    format_call,
    format_index,
    format_linear_map,
    format_location,
    format_operation,
    parenthesize,
    truncate_notation,
)
from concept_bayes.model.operators import OperatorMixin, OperatorSymbol
from concept_bayes.model.priors import are_priors_equal, get_prior_bounds, validate_prior
from concept_bayes.model.types import ArrayFunction, ArrayInput, Duration, MatrixInput, TableInput
from concept_bayes.registry import Uncompared, register

type Values = Mapping[str, np.ndarray | jax.Array]
"""The value of each field and parameter, by name."""

type Operand = Expr | ArrayInput
"""An operand of arithmetic, or any argument that may be either fixed or learned."""

type MapInput = LinearMap | ElementaryOperator | np.ndarray

STORED_ATTRIBUTES = {"notation": Uncompared("notation"), "support": "coordinates"}
"""The stored names that expressions with a ``notation`` and ``coordinates`` have in common."""


class Expr(OperatorMixin["Expr"]):
    """A quantity that depends on fields and parameters.

    Build one from a `Field` or a `Param` by the methods below, NumPy indexing, arithmetic (``+``, ``-``, ``*``,
    ``/``, ``**``), a matrix product (``A @ e`` or `matmul`) or `apply`. Expressions are immutable.

    Examples
    --------
    >>> import concept_bayes as cb
    >>> h = cb.Field("h", cb.Grid(x=5))
    >>> 2 * h[1:] + 1
    2·h[1:] + 1
    """

    coordinates: Coordinates

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the value."""
        return self.coordinates.shape

    @property
    def size(self) -> int:
        """The number of entries of the value."""
        return self.coordinates.size

    @cached_property
    def fields(self) -> Mapping[str, FieldVariable]:
        """The fields that the expression depends on, by name."""
        return index_by_name(variable for child in self.children for variable in child.fields.values())

    @cached_property
    def params(self) -> dict[str, Param]:
        """The parameters that the expression depends on, by name."""
        return index_by_name(param for child in self.children for param in child.params.values())

    def at(self, /, *args: ArrayInput | TableInput, **kwargs: ArrayInput) -> Expr:
        """Evaluate at given coordinates: by multilinear interpolation on a grid, and by label elsewhere.

        Parameters
        ----------
        *args : DataFrame or array_like
            A table with a column for each coordinate or, if the domain has only one, its values.
        **kwargs : array_like
            The values of each coordinate, by name. A grid axis that is omitted keeps all its nodes.

        Returns
        -------
        Expr
            One value for each point.

        Examples
        --------
        >>> import concept_bayes as cb
        >>> cb.Field("h", cb.Grid(time=(0, 1, 11))).at(time=[0.25, 0.5]).shape
        (2,)
        """
        location = self.coordinates.require_domain(".at()").locate(*args, **kwargs)
        return self.apply_location(location).with_notation(format_location(self, location.frame))

    def diff(self, axis: str | None = None, per: float | Duration | None = None, order: int = 1) -> Expr:
        """Differentiate along a grid axis by finite differences.

        Parameters
        ----------
        axis : str, optional
            The name of the axis. It may be omitted if the grid has only one.
        per : float or duration, optional
            The length that the derivative is expressed per. The default is one unit of the axis.
        order : int
            The order of the derivative.

        Returns
        -------
        Expr
            The derivative. One of odd order is located midway between the nodes.

        Examples
        --------
        >>> import concept_bayes as cb
        >>> cb.Field("h", cb.Grid(time=(0, 1, 11))).diff("time").shape
        (10,)
        """
        matrix, grid = self.coordinates.require_lattice(".diff()").build_derivative(axis, per, order)
        notation = format_call(self, "diff", axis, per=per, order=None if order == 1 else order)
        return self.transform(matrix, Coordinates.from_domain(grid)).with_notation(notation)

    def shift(self, /, **offsets: float | Duration) -> Expr:
        """Translate along grid axes: ``h.shift(time=1)`` is h(time − 1).

        Parameters
        ----------
        **offsets : float or duration
            The offset along each named axis, in its units.

        Returns
        -------
        Expr
            The values at the nodes where they are defined. A sum with other expressions is restricted to
            the common nodes.

        Examples
        --------
        >>> import concept_bayes as cb
        >>> h = cb.Field("h", cb.Grid(time=12))
        >>> (h - h.shift(time=4)).shape
        (8,)
        """
        matrix, grid = self.coordinates.require_lattice(".shift()").build_shift(**offsets)
        result = self.transform(matrix, Coordinates(grid.shape, grid, is_shifted=True))
        return result.with_notation(format_call(self, "shift", **offsets))

    def convolve(self, psf: ArrayInput, boundary: str = "reflect") -> Expr:
        """Convolve on a grid, as ``scipy.ndimage.convolve`` does.

        Parameters
        ----------
        psf : array_like
            The point-spread function, with one dimension for each grid axis that is not an axis of labels.
        boundary : str
            The extension beyond the grid, named as SciPy's ``mode``. A periodic axis always wraps.

        Returns
        -------
        Expr
            The convolution, on the same grid.

        Examples
        --------
        >>> import concept_bayes as cb
        >>> cb.Field("h", cb.Grid(x=5)).convolve([0.25, 0.5, 0.25])
        h.convolve(psf)
        """
        grid = self.coordinates.require_lattice(".convolve()")
        if isinstance(psf, xr.DataArray | xr.Variable) and set(psf.dims) <= set(grid.dims):
            psf = psf.transpose(*grid.dims, missing_dims="ignore")
        convolution = Convolution.from_grid(grid, as_finite_array(psf, "The point-spread function"), boundary)
        return self.transform(convolution, self.coordinates).with_notation(
            format_call(self, "convolve", "psf")
        )

    def integral(self) -> Expr:
        """Integrate by the trapezoid rule on a grid, and sum elsewhere.

        Returns
        -------
        Expr
            A scalar.

        Examples
        --------
        >>> import concept_bayes as cb
        >>> cb.Field("h", cb.Grid(x=5)).integral().shape
        ()
        """
        if (domain := self.coordinates.full_domain) is None:
            weights = np.broadcast_to(self.coordinates.volume, self.shape).ravel()
        else:
            weights = domain.compute_quadrature_weights()
        return self.transform(weights[None], Coordinates(())).with_notation(format_call(self, "integral"))

    def sum(self, weights: ArrayInput | None = None, by: GroupKeys | None = None) -> Expr:
        """Add up the values, in total or within groups. The sum of a linear expression is linear.

        Parameters
        ----------
        weights : array_like, optional
            A fixed factor for each value, such as the area of its cell; 1 by default.
        by : str, array_like, DataFrame or list, optional
            The keys of the groups: the name of a coordinate, a label for each value, or several of these as the
            columns of a DataFrame or a list of names and Series.

        Returns
        -------
        Expr
            A scalar, or one value for each group in sorted order, with the keys as its coordinates.

        Examples
        --------
        >>> import concept_bayes as cb
        >>> h = cb.Field("h", cb.Grid(x=5, year=(2020, 2022, 3)))
        >>> h.sum().shape, h.sum(by="year").shape
        ((), (3,))
        """
        return self._aggregate("sum", weights, by)

    def mean(self, weights: ArrayInput | None = None, by: GroupKeys | None = None) -> Expr:
        """Average the values, in total or within groups: Σ w e / Σ w.

        Parameters
        ----------
        weights, by
            As in `sum`. The weights of a group must not sum to zero.

        Returns
        -------
        Expr
            A scalar, or one value for each group, as in `sum`.

        Examples
        --------
        >>> import concept_bayes as cb
        >>> cb.Field("h", cb.Grid(x=4)).mean(weights=[1, 2, 1, 1], by=["a", "a", "b", "b"])
        h.mean(weights, by=group)
        """
        return self._aggregate("mean", weights, by)

    def _aggregate(self, method: str, weights: ArrayInput | None, by: GroupKeys | None) -> Expr:
        if isinstance(weights, Expr) or isinstance(by, Expr):
            raise TypeError(
                f"weights and by of {method}() must be fixed arrays. For learned weights w, write (w * e).sum()."
            )
        matrix, coordinates = build_aggregation(self.coordinates, weights, by, is_mean=method == "mean")
        keys = None if coordinates.point_table is None else " and ".join(coordinates.point_table)
        notation = format_call(self, method, None if weights is None else "weights", by=keys)
        return self.transform(matrix, coordinates).with_notation(notation)

    def __getitem__(self, index: object) -> Expr:
        flat_indices, coordinates = self.coordinates.take(index)
        result = self.transform(build_selection_matrix(flat_indices, self.size), coordinates)
        return result.with_notation(f"{parenthesize(self)}[{format_index(index)}]")

    def __rmatmul__(self, matrix: MatrixInput) -> Expr:
        row_index = matrix.index if isinstance(matrix, pd.DataFrame) else None
        validated = validate_matrix(self.coordinates.align_matrix(matrix, "The matrix"), self.size)
        rows = validated if len(validated.shape) == 2 else validated.reshape(1, -1)
        result = self.transform(rows, Coordinates(validated.shape[:-1]).with_row_index(row_index))
        return result.with_notation(format_operation("matrix", "@", self))

    def __neg__(self) -> Expr:
        return (self * -1.0).with_notation("−" + parenthesize(self, "+−"))

    # The members below are for the package and its extensions.

    @abstractmethod
    def to_jax_function(self) -> Partial:
        """Return a JAX function from `Values` to the value of this expression."""

    @property
    def children(self) -> tuple[Expr, ...]:
        """The direct subexpressions."""
        return ()

    @property
    def key(self) -> Hashable:
        """A key for common subexpressions: equal keys imply equal values."""
        return id(self)

    @property
    def interpolations(self) -> set[tuple[str, str]]:
        """The (field, axis) pairs for which the field is interpolated between the nodes of that grid axis."""
        return set().union(*(child.interpolations for child in self.children))

    def walk(self) -> Iterator[Expr]:
        """Iterate over this expression and all its subexpressions, in preorder."""
        yield self
        for child in self.children:
            yield from child.walk()

    def with_notation(self, text: str) -> Expr:
        """Return an equal expression whose ``repr`` is ``text``."""
        return self

    def transform(self, matrix: MapInput, coordinates: Coordinates) -> Expr:
        """Apply ``matrix`` to the flattened value, and give the result ``coordinates``."""
        return MappedExpr(LinearMap.from_operator(matrix), self, coordinates)

    def broadcast(self, coordinates: Coordinates) -> Expr:
        """Broadcast, or reshape if the sizes are equal, to the shape of ``coordinates``."""
        if self.shape == coordinates.shape:
            return self
        if self.size == coordinates.size:
            return self.transform(build_identity(self.size), coordinates)
        indices = np.broadcast_to(np.arange(self.size).reshape(self.shape), coordinates.shape)
        return self.transform(build_selection_matrix(indices.ravel(), self.size), coordinates)

    def align_to(self, target: Coordinates, subject: str) -> Expr:
        """Reorder values from a labeled input, such as ``linear(df)``, to ``target``. Errors name ``subject``."""
        labels = self.coordinates.labels
        if labels is None or not target.shape:
            return self
        identity = np.arange(self.size)
        if self.coordinates.has_coordinates:
            # The coordinates of two operands may differ on purpose, so only the rows of one table are aligned.
            rows, target_rows = get_row_index(labels), get_row_index(target.labels)
            if rows is None or target_rows is None or self.shape != target.shape:
                return self
            order = find_order(rows, Dimension(self.size, row_index=target_rows), subject)
            return self if np.array_equal(order, identity) else self[order].with_notation(repr(self))
        indices = np.asarray(target.align_labels(labels, subject))
        if indices.shape == self.shape and np.array_equal(indices.ravel(), identity):
            return self
        selection = build_selection_matrix(indices.ravel(), self.size)
        return self.transform(selection, Coordinates(indices.shape)).with_notation(repr(self))

    def apply_location(self, location: Location) -> Expr:
        """Evaluate at the points of ``location``."""
        if not location.is_known.all():
            raise ValueError("Take .at() of the field first, and apply the function to the result.")
        matrix = LinearMap.from_operator(location.matrix)
        return MappedExpr(matrix, self, Coordinates.from_location(location), location.interpolated_axes)

    def try_add(self, other: Expr) -> Expr | None:
        """Return the sum with ``other`` if it keeps the structure of this class, and otherwise None."""
        return None

    def try_multiply(self, other: Expr) -> Expr | None:
        """Return the product with ``other`` if it keeps the structure of this class, and otherwise None."""
        return None

    def _apply_operator(self, symbol: OperatorSymbol, other: Operand, is_reflected: bool = False) -> Expr:
        this, operand = self._align_operands(other)
        left, right = (operand, this) if is_reflected else (this, operand)
        match symbol:
            case "+":
                result = _add(this, operand)
            case "−":
                result = _add(-this, operand) if is_reflected else _add(this, -operand)
            case "·":
                result = _multiply(this, operand)
            case "/" if not is_reflected:
                result = _multiply(this, 1.0 / operand)
            case _:
                result = apply_elementwise(operator.truediv if symbol == "/" else operator.pow, left, right)
        return result.with_notation(format_operation(left, symbol, right))

    def _align_operands(self, other: Operand) -> tuple[Expr, Expr]:
        """Return this expression and ``other`` with their labels in the same order."""
        coordinates = self.coordinates
        if not isinstance(other, Expr | jax.core.Tracer):
            if coordinates.full_domain is not None and (
                hasattr(other, "dims") or np.shape(other) == (self.size,)
            ):
                other = coordinates.align(other, "The array")
            elif is_labeled(other) and coordinates.has_coordinates:
                other = coordinates.align_labels(other, "The array")
        operand = as_expression(other, "An operand")
        if operand.coordinates.has_coordinates and not coordinates.has_coordinates:
            return self.align_to(operand.coordinates, f"The operand {self!r}"), operand
        return self, operand.align_to(coordinates, f"The operand {operand!r}")


def _add(left: Expr, right: Expr) -> Expr:
    return left.try_add(right) or right.try_add(left) or apply_elementwise(operator.add, left, right)


def _multiply(left: Expr, right: Expr) -> Expr:
    return (
        left.try_multiply(right) or right.try_multiply(left) or apply_elementwise(operator.mul, left, right)
    )


class FieldVariable(Expr):
    """The identity of a field, as every expression knows it. `Field` is the only direct subclass."""

    name: str
    domain: Domain
    sum_to_zero: ZeroSums

    def is_same(self, other: FieldVariable) -> bool:
        """Whether ``other``, which has the same name, denotes the same field."""
        return self is other or (self.domain == other.domain and self.sum_to_zero == other.sum_to_zero)


@register("Param")
@dataclass(frozen=True, eq=False, repr=False)
class Param(Expr):
    """A learned number or array. It is accepted, with arithmetic, wherever a number or a template is.

    Parameters
    ----------
    name : str
        The name of the parameter in results and in ``params=``.
    prior : numpyro.distributions.Distribution
        Any continuous distribution, or a scalar one on finitely many values, such as ``DiscreteUniform``.
        Its shape is the shape of the parameter. It is rebuilt in float64, and rejected if rounding to float32
        may already have changed it.

    Examples
    --------
    >>> import numpyro.distributions as dist
    >>> 2 * Param("noise", dist.HalfNormal(0.1))
    2·noise
    """

    name: str
    prior: dist.Distribution

    def __post_init__(self) -> None:
        check_name(self.name, "a parameter")
        object.__setattr__(self, "prior", validate_prior(self.prior, self.name))

    @property
    def coordinates(self) -> Coordinates:  # type: ignore[override]
        return Coordinates(tuple(self.prior.shape()))

    @cached_property
    def params(self) -> dict[str, Param]:
        return {self.name: self}

    @property
    def key(self) -> Hashable:
        return self.name

    @property
    def is_discrete(self) -> bool:
        """Whether the prior is discrete."""
        return bool(self.prior.support.is_discrete)

    @property
    def bounds(self) -> tuple[float, float]:
        """The lower and upper bounds of the prior's support."""
        return get_prior_bounds(self.prior)

    def is_same(self, other: Param) -> bool:
        """Whether ``other``, which has the same name, denotes the same parameter."""
        return self is other or are_priors_equal(self.prior, other.prior)

    def to_jax_function(self) -> Partial:
        return Partial(get_variable, Static(self.name))

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, repr=False)
class NotatedExpr(Expr):
    """An expression whose ``repr`` is ``notation``, the form in which the user wrote it, if that is known."""

    notation: str | None = field(default=None, kw_only=True)

    def with_notation(self, text: str) -> Expr:
        return replace(self, notation=truncate_notation(text))

    @abstractmethod
    def format_structure(self) -> str:
        """Format an expression that has no ``notation``."""

    def __repr__(self) -> str:
        return self.notation or self.format_structure()


@register("Constant", attributes={"notation": Uncompared("notation"), "labels": Uncompared("labels")})
@dataclass(frozen=True, eq=False, repr=False)
class Constant(NotatedExpr):
    """A fixed array, with the `Coordinates.labels` of the input that it came from."""

    value: np.ndarray
    labels: LabeledArray | None = None

    @property
    def coordinates(self) -> Coordinates:  # type: ignore[override]
        return Coordinates(self.value.shape, labels=self.labels)

    @property
    def key(self) -> Hashable:
        return self.shape, self.value.tobytes()

    def transform(self, matrix: MapInput, coordinates: Coordinates) -> Expr:
        return Constant(LinearMap.from_operator(matrix).apply(self.value.ravel()).reshape(coordinates.shape))

    def to_jax_function(self) -> Partial:
        return Partial(_evaluate_constant, self.value)

    def with_notation(self, text: str) -> Expr:
        return super().with_notation(text) if self.shape else self

    def format_structure(self) -> str:
        return f"array{list(self.shape)}" if self.shape else f"{float(self.value):.4g}"


@dataclass(frozen=True, eq=False, repr=False)
class TracedValue(Expr):
    """A JAX tracer from the user's code, such as a value sampled in their NumPyro model."""

    value: jax.core.Tracer

    @property
    def coordinates(self) -> Coordinates:  # type: ignore[override]
        return Coordinates(self.value.shape)

    def to_jax_function(self) -> Partial:
        return Partial(_evaluate_constant, self.value)

    def __repr__(self) -> str:
        return "a traced value"


@register("Mapped", attributes=STORED_ATTRIBUTES | {"interpolated_axes": Uncompared("interpolated_axes")})
@dataclass(frozen=True, eq=False, repr=False)
class MappedExpr(NotatedExpr):
    """A linear map of an expression that is not itself linear in the fields."""

    matrix: LinearMap
    operand: Expr
    coordinates: Coordinates
    interpolated_axes: tuple[str, ...] = ()

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.operand,)

    @property
    def interpolations(self) -> set[tuple[str, str]]:
        return super().interpolations | {
            (name, axis) for name in self.fields for axis in self.interpolated_axes
        }

    def to_jax_function(self) -> Partial:
        return Partial(
            _evaluate_map, Static(self.shape), self.matrix.to_jax_function(), self.operand.to_jax_function()
        )

    def format_structure(self) -> str:
        return format_linear_map(self.operand, self.matrix)


@register("Applied", attributes=STORED_ATTRIBUTES)
@dataclass(frozen=True, eq=False, repr=False)
class FunctionCall(NotatedExpr):
    """A JAX function applied to expressions."""

    function: Function
    args: tuple[Expr, ...]
    coordinates: Coordinates

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.args

    @cached_property
    def key(self) -> Hashable:
        return self.function, *(arg.key for arg in self.args)

    def to_jax_function(self) -> Partial:
        return Partial(_evaluate_call, Static(self.function), [arg.to_jax_function() for arg in self.args])

    def format_structure(self) -> str:
        return self.function.format_call(list(map(repr, self.args)))


def get_variable(name: Static, values: Values) -> jax.Array:
    """The JAX function of a variable."""
    return jnp.asarray(values[name.value])


def _evaluate_constant(value: jax.Array, values: Values) -> jax.Array:
    return jnp.asarray(value)


def _evaluate_map(shape: Static, matrix: Partial, operand: Partial, values: Values) -> jax.Array:
    return matrix(operand(values).ravel()).reshape(shape.value)


def _evaluate_call(function: Static, args: list[Partial], values: Values) -> jax.Array:
    return jnp.asarray(function.value.call(*(arg(values) for arg in args)), float)


def get_constant_value(expression: Expr | None) -> np.ndarray:
    """The value of an expression that is known to be a `Constant`."""
    assert isinstance(expression, Constant)
    return expression.value


def as_expression(value: object, subject: str) -> Expr:
    """Convert a user's operand to an expression. Errors name ``subject``."""
    if isinstance(value, Expr):
        return value
    if isinstance(value, jax.core.Tracer):
        return TracedValue(value)
    return Constant(copy_read_only(as_finite_array(value, subject)), extract_labels(value))


def lift_function(call: ArrayFunction, *args: Operand, coordinates: Coordinates | None = None) -> Expr:
    """Apply a function of this package without tracing it. The result has ``coordinates``, or is a scalar."""
    operands = tuple(arg if isinstance(arg, Expr) else Constant(np.asarray(arg, float)) for arg in args)
    return fold_constants(FunctionCall(Function(call), operands, coordinates or Coordinates(())))


def apply_elementwise(call: ArrayFunction, *args: Expr) -> Expr:
    """`lift_function` for a function that broadcasts its arguments."""
    coordinates = broadcast_coordinates([arg.coordinates for arg in args])
    operands = (arg.broadcast(coordinates) if arg.size == coordinates.size else arg for arg in args)
    return lift_function(call, *operands, coordinates=coordinates)


def fold_constants(call: FunctionCall) -> Expr:
    """Evaluate a call whose arguments are all constant, and return any other unchanged."""
    constants = [arg.value for arg in call.args if isinstance(arg, Constant)]
    if len(constants) < len(call.args):
        return call
    with np.errstate(all="ignore"):
        value = as_finite_array(use_float64(call.function.call)(*constants), f"The result of {call!r}")
    return Constant(copy_read_only(value), call.coordinates.labels)
