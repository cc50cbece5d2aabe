"""Fields, and the expressions that are linear in them."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from scipy import sparse

from concept_bayes.domains import Domain, Location, Points, get_lattice
from concept_bayes.domains.matrices import build_selection_matrix
from concept_bayes.domains.product import NewLocations, Product
from concept_bayes.domains.state import compute_digest
from concept_bayes.linalg.compilation import Static
from concept_bayes.linalg.operators import LinearMap, build_diagonal, build_identity, find_selected_indices
from concept_bayes.model.checks import check_name, index_by_name
from concept_bayes.model.constraints import TableSum, ZeroSumInput, build_zero_sum_matrix, validate_zero_sums
from concept_bayes.model.coordinates import Coordinates, broadcast_coordinates
from concept_bayes.model.expression import (
    STORED_ATTRIBUTES,
    Constant,
    Expr,
    FieldVariable,
    MapInput,
    NotatedExpr,
    Values,
)
from concept_bayes.model.notation import format_linear_map, format_operation, truncate_notation
from concept_bayes.registry import Uncompared, register

STORED_LINEAR_ATTRIBUTES = STORED_ATTRIBUTES | {"parts": "terms"}


@register(
    "Part",
    attributes={
        "inner": "inner_map",
        "gain": "multiplier",
        "outer": "outer_map",
        "interpolated_axes": Uncompared("interpolated_axes"),
    },
)
@dataclass(frozen=True, eq=False)
class LinearTerm:
    """One term of a linear expression: outer_map · diag(multiplier) · inner_map · field.

    Attributes
    ----------
    field : Field
    inner_map, outer_map : LinearMap
        Fixed maps. There is an ``outer_map`` only after a ``multiplier`` that is not a scalar.
    multiplier : Expr, optional
        A function of the parameters: a scalar, or a vector with one entry for each row of ``inner_map``.
    interpolated_axes : frozenset of str
        The grid axes along which the field is interpolated between nodes.
    """

    field: Field
    inner_map: LinearMap
    multiplier: Expr | None = None
    outer_map: LinearMap | None = None
    interpolated_axes: frozenset[str] = frozenset()

    @property
    def has_vector_multiplier(self) -> bool:
        return self.multiplier is not None and bool(self.multiplier.shape)

    @property
    def is_scaled_identity(self) -> bool:
        """Whether the term is a scalar times the field."""
        matrix = self.inner_map.matrix
        return (
            not self.has_vector_multiplier
            and matrix.shape[0] == matrix.shape[1]
            and not (matrix != matrix.data[0] * build_identity(matrix.shape[0])).nnz
        )

    def apply_map(self, matrix: LinearMap) -> LinearTerm:
        if not self.has_vector_multiplier:
            return replace(self, inner_map=matrix @ self.inner_map)
        return replace(self, outer_map=matrix if self.outer_map is None else matrix @ self.outer_map)

    def apply_multiplier(self, multiplier: Expr) -> LinearTerm:
        return replace(
            self, multiplier=multiplier if self.multiplier is None else self.multiplier * multiplier
        )

    def to_jax_function(self) -> Partial:
        return Partial(
            _evaluate_term,
            Static(self.field.name),
            self.inner_map.to_jax_function(),
            None if self.multiplier is None else self.multiplier.to_jax_function(),
            None if self.outer_map is None else self.outer_map.to_jax_function(),
        )

    def format_structure(self) -> str:
        text = format_linear_map(self.field, self.inner_map)
        return text if self.multiplier is None else format_operation(self.multiplier, "·", text)


@register("Linear", attributes=STORED_LINEAR_ATTRIBUTES)
@dataclass(frozen=True, eq=False, repr=False)
class LinearExpr(NotatedExpr):
    """An affine function of fields: a sum of terms, plus an offset of the same shape that depends on no field."""

    terms: tuple[LinearTerm, ...]
    offset: Expr | None
    coordinates: Coordinates

    @property
    def children(self) -> tuple[Expr, ...]:
        children = [child for term in self.terms for child in (term.field, term.multiplier)]
        return tuple(child for child in (*children, self.offset) if child is not None)

    @cached_property
    def fields(self) -> dict[str, Field]:
        return index_by_name(term.field for term in self.terms)

    @property
    def interpolations(self) -> set[tuple[str, str]]:
        return {(term.field.name, axis) for term in self.terms for axis in term.interpolated_axes}

    @property
    def node_selection(self) -> tuple[Field, np.ndarray] | None:
        """The field and the node indices, if the expression only selects distinct nodes and adds an offset."""
        term = self.terms[0]
        if len(self.terms) > 1 or term.multiplier is not None or not term.inner_map.is_explicit:
            return None
        nodes = find_selected_indices(term.inner_map.matrix)
        return None if nodes is None else (term.field, nodes)

    def with_notation(self, text: str) -> Expr:
        return LinearExpr(self.terms, self.offset, self.coordinates, notation=truncate_notation(text))

    def transform(self, matrix: MapInput, coordinates: Coordinates) -> LinearExpr:
        linear_map = LinearMap.from_operator(matrix)
        offset = None if self.offset is None else self.offset.transform(linear_map, coordinates)
        return LinearExpr(tuple(term.apply_map(linear_map) for term in self.terms), offset, coordinates)

    def apply_location(self, location: Location) -> Expr:
        coordinates = Coordinates.from_location(location)
        at_nodes = self.transform(location.matrix, coordinates)
        if location.is_known.all():
            terms = tuple(
                replace(term, interpolated_axes=term.interpolated_axes.union(location.interpolated_axes))
                for term in at_nodes.terms
            )
            return replace(at_nodes, terms=terms)
        if self.offset is not None or not all(term.is_scaled_identity for term in self.terms):
            raise ValueError(
                "To predict at new points, take .at() of each field first, then combine the results."
            )
        new_rows = np.flatnonzero(~location.is_known)
        frame = location.frame.iloc[new_rows]
        is_product = isinstance(self.terms[0].field.domain, Product)
        new_points = NewLocations(frame) if is_product else Points(frame, sphere=location.sphere)
        scatter = build_selection_matrix(new_rows, coordinates.size).T
        extension_terms = (
            replace(
                term,
                field=FieldExtension(term.field, new_points),
                inner_map=LinearMap.from_operator(scatter * term.inner_map.matrix.data[0]),
            )
            for term in self.terms
        )
        return LinearExpr((*at_nodes.terms, *extension_terms), None, coordinates)

    def try_add(self, other: Expr) -> Expr | None:
        if other.fields and not isinstance(other, LinearExpr):
            return None
        left, right = _restrict_to_common_nodes(self, other)
        coordinates = broadcast_coordinates([left.coordinates, right.coordinates])
        left, right = left.broadcast(coordinates), right.broadcast(coordinates)
        assert isinstance(left, LinearExpr)
        terms, offset = (right.terms, right.offset) if isinstance(right, LinearExpr) else ((), right)
        if left.offset is not None:
            offset = left.offset if offset is None else left.offset + offset
        is_zero = isinstance(offset, Constant) and not offset.value.any()
        return LinearExpr(_merge_terms(left.terms + terms), None if is_zero else offset, coordinates)

    def try_multiply(self, other: Expr) -> Expr | None:
        if other.fields:
            return None
        coordinates = broadcast_coordinates([self.coordinates, other.coordinates])
        shape, size = coordinates.shape, coordinates.size
        expanded = self.broadcast(coordinates)
        assert isinstance(expanded, LinearExpr)
        if isinstance(other, Constant):
            diagonal = other.value if other.size == size else np.broadcast_to(other.value, shape)
            return expanded.transform(build_diagonal(diagonal.ravel()), coordinates)
        multiplier = other
        if other.shape:
            if any(term.outer_map is not None for term in expanded.terms):
                return None
            multiplier = other.broadcast(coordinates).transform(build_identity(size), Coordinates((size,)))
        offset = None if expanded.offset is None else expanded.offset * other
        return LinearExpr(
            tuple(term.apply_multiplier(multiplier) for term in expanded.terms), offset, coordinates
        )

    def to_jax_function(self) -> Partial:
        offset = None if self.offset is None else self.offset.to_jax_function()
        return Partial(
            _evaluate_sum, Static(self.shape), [term.to_jax_function() for term in self.terms], offset
        )

    def format_structure(self) -> str:
        summands = [term.format_structure() for term in self.terms]
        return " + ".join(summands if self.offset is None else [*summands, repr(self.offset)])


@register(
    "Field",
    attributes={"name": "name", "domain": "domain", "sum_to_zero": "sum_to_zero"},
    uses_constructor=True,
)
class Field(LinearExpr, FieldVariable):
    """An unknown function, with one value at each node of a domain. It has the methods of `Expr`.

    Parameters
    ----------
    name : str
        The name of the field in results.
    domain : Grid, Graph, Points, Mesh, Labels or Product
        The nodes at which the field has values. A registered subclass of `Domain` is accepted too.
    sum_to_zero : bool, str, sequence of str or DataFrame
        The zero sums that the prior is conditioned on. True gives one in each connected component of two or
        more nodes. The names of axes give one along each of them, at every node of the other axes; along a
        graph, again in each such component. A table gives one over ``.at`` of its rows.

    Examples
    --------
    >>> import concept_bayes as cb
    >>> h = cb.Field("h", cb.Grid(row=25, col=25))
    >>> h[5:20, 5:20].shape
    (15, 15)
    """

    def __init__(self, name: str, domain: Domain, sum_to_zero: ZeroSumInput | TableSum = False) -> None:
        check_name(name, "a field")
        if not isinstance(domain, Domain):
            raise TypeError(
                f"The domain of {name!r} must be a Grid, Graph, Points, Labels or another subclass of Domain, "
                f"but is {domain!r}."
            )
        vars(self).update(name=name, domain=domain, sum_to_zero=validate_zero_sums(sum_to_zero, domain))
        identity = LinearMap.from_operator(build_identity(domain.size))
        super().__init__((LinearTerm(self, identity),), None, Coordinates.from_domain(domain))

    @property
    def children(self) -> tuple[Expr, ...]:
        return ()

    @cached_property
    def zero_sum_matrix(self) -> sparse.csr_array:
        """Linearly independent rows C such that Ch = 0 states ``sum_to_zero``."""
        return build_zero_sum_matrix(self.sum_to_zero, self.domain)

    def __repr__(self) -> str:
        return self.name

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("A Field is immutable; build a new one.")


class FieldExtension(Field):
    """The values of ``base``, a field on Points or a Product, at new points. A posterior draws them on demand."""

    base: Field

    def __init__(self, base: Field, points: Domain) -> None:
        # The name seeds the draws, so a saved result repeats its predictions only if the digest never changes.
        if isinstance(points, Points):
            digest = hashlib.sha256(points.get_positions().tobytes()).digest()
        else:
            digest = compute_digest(points.get_state())
        super().__init__(f"{base.name} at new points {digest.hex()[:8]}", points)
        vars(self)["base"] = base

    def __repr__(self) -> str:
        return self.base.name


def as_linear(expression: object, subject: str) -> LinearExpr:
    """Require an expression to be linear in fields. The error names ``subject``, the caller."""
    if not isinstance(expression, LinearExpr):
        raise TypeError(
            f"{subject} needs an expression that is linear in fields, such as h, h[mask] or h.at(...), but got "
            f"{expression!r}. A nonlinear function of fields can only be observed or summarised."
        )
    return expression


def find_linear_subexpressions(expression: Expr) -> list[LinearExpr]:
    """The maximal linear subexpressions, without duplicates."""
    if isinstance(expression, LinearExpr):
        return [expression]
    return list(
        dict.fromkeys(leaf for child in expression.children for leaf in find_linear_subexpressions(child))
    )


def collect_fields(*expressions: Expr) -> dict[str, Field]:
    """The fields that the expressions depend on, by name."""
    variables = (variable for expression in expressions for variable in expression.fields.values())
    return index_by_name(variable for variable in variables if isinstance(variable, Field))


def _merge_terms(terms: tuple[LinearTerm, ...]) -> tuple[LinearTerm, ...]:
    """Add up the terms of each field that have no multiplier."""
    index_by_name(term.field for term in terms)  # rejects different fields with one name
    merged: dict[str | int, LinearTerm] = {}
    for index, term in enumerate(terms):
        key = term.field.name if term.multiplier is None else index
        if previous := merged.get(key):
            axes = previous.interpolated_axes | term.interpolated_axes
            term = replace(term, inner_map=previous.inner_map + term.inner_map, interpolated_axes=axes)
        merged[key] = term
    return tuple(merged.values())


def _restrict_to_common_nodes(left: Expr, right: Expr) -> tuple[Expr, Expr]:
    """Restrict two expressions on different grids, such as h and a shift of it, to the intersection."""
    left_domain, right_domain = left.coordinates.full_domain, right.coordinates.full_domain
    if left_domain is right_domain or right_domain is None or (lattice := get_lattice(left_domain)) is None:
        return left, right
    is_shifted = left.coordinates.is_shifted or right.coordinates.is_shifted
    if not is_shifted and lattice.shape == right_domain.shape:
        return left, right
    if (intersection := lattice.intersect_nodes(right_domain)) is None:
        return left, right
    domain, left_nodes, right_nodes = intersection
    coordinates = Coordinates(domain.shape, domain, is_shifted=is_shifted)
    return (
        left.transform(build_selection_matrix(left_nodes, left.size), coordinates),
        right.transform(build_selection_matrix(right_nodes, right.size), coordinates),
    )


def _evaluate_term(
    name: Static, inner_map: Partial, multiplier: Partial | None, outer_map: Partial | None, values: Values
) -> jax.Array:
    value = inner_map(jnp.ravel(values[name.value]))
    value = value if multiplier is None else multiplier(values) * value
    return value if outer_map is None else outer_map(value)


def _evaluate_sum(shape: Static, terms: list[Partial], offset: Partial | None, values: Values) -> jax.Array:
    total = sum((term(values) for term in terms[1:]), terms[0](values)).reshape(shape.value)
    return total if offset is None else total + offset(values)
