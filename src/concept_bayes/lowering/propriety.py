"""The null space of the prior, and the rejection of models that it makes improper or ambiguous."""

import math
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property

import numpy as np
from scipy import optimize, sparse

from concept_bayes.linalg.null_space import (
    NullSpaceSizeError,
    compute_column_norms,
    contains_span,
    intersect_null_space,
    multiply_basis,
    orthonormalize_columns,
)
from concept_bayes.linalg.operators import LinearMap, build_diagonal, build_identity
from concept_bayes.lowering.affine import build_generic_map
from concept_bayes.lowering.energy_terms import RecessionCone
from concept_bayes.lowering.ir import ModelIR
from concept_bayes.lowering.term_values import TermValues
from concept_bayes.lowering.terms import LoweredTerm, intersect_term_null_spaces, select_active_terms
from concept_bayes.model.expression import Expr
from concept_bayes.model.field import Field, as_linear, find_linear_subexpressions

_ADVICE = (
    "Constrain it with near(..., sd=...) or sum_to_zero=True, lower the order of smoothness, "
    "or add data that identify it."
)
_NEGLIGIBLE_ENTRY = 1e-9  # relative size of the entries of a direction that are rounding error
_MAX_RANK_TEST_FLOPS = 4e10  # a few seconds for one map
_MAX_STENCIL_SIZE = 16
_MAX_FULLY_TESTED_FIELD = 64  # such as the coefficients of a regression
_MIN_PROGRAM_ROWS = 2000  # a linear program of this size takes milliseconds
_FEASIBILITY_TOLERANCE = 1e-7  # that of HiGHS


class PriorNullSpace:
    """The directions along which the prior is flat, derived from the null spaces that its terms declare.

    Parameters
    ----------
    ir : ModelIR
        The lowered model.
    configurations : sequence of numpy.ndarray
        The configurations to compare.

    Attributes
    ----------
    basis : scipy.sparse.csr_array
        One direction in each column, on all unknowns of the layout.

    Raises
    ------
    ValueError
        If the null space differs between ``configurations``, or depends on the parameters. The ratio of
        improper normalizers would then be arbitrary.
    """

    def __init__(self, ir: ModelIR, configurations: Sequence[np.ndarray]) -> None:
        self._ir, self._term_values = ir, ir.compute_generic_values()
        self._null_space_keys = {term: _build_null_space_key(term) for term in ir.prior_terms}
        first, *others = self._select_distinct(configurations)
        self._configuration = first
        self.basis = self._compute_basis(first, self._term_values)
        for configuration in others if self._shared_basis.shape[1] else ():
            direction = self._find_difference(self._compute_basis(configuration, self._term_values))
            if direction is not None:
                node = ir.logic.or_nodes[np.flatnonzero(first != configuration)[0]]
                raise ValueError(
                    f"The branches of the OR {node.name!r} leave different directions flat: "
                    f"{self._describe_direction(direction)} has an improper prior in one and a proper prior in "
                    "another, so their probabilities are undefined. Give it a proper prior in every branch, for "
                    "example by AND-ing near(..., sd=...) outside the OR."
                )
        if any(term.affine.parametric_parts for term in ir.prior_terms):
            direction = self._find_difference(self._compute_basis(first, ir.compute_generic_values(seed=1)))
            if direction is not None:
                raise ValueError(
                    "The flat directions of the prior depend on the parameters, including "
                    f"{self._describe_direction(direction)}. Constrain them with near(..., sd=...), or fix the "
                    "parameter."
                )

    def _select_distinct(self, configurations: Sequence[np.ndarray]) -> Iterable[np.ndarray]:
        """One of each set of configurations whose terms differ only in their weights and templates."""
        distinct: dict[frozenset[Hashable], np.ndarray] = {}
        for configuration in configurations:
            terms = select_active_terms(self._ir.prior_terms, self._ir.compute_multiplicities(configuration))
            distinct.setdefault(frozenset(map(self._null_space_keys.get, terms)), configuration)
        return distinct.values()

    def _is_shared(self, term: LoweredTerm) -> bool:
        """Whether ``term`` has the same null space in all configurations and at all parameters."""
        return (
            bool(self._ir.fixed_multiplicities[term.multiplicity_index] > 0)
            and not term.affine.parametric_parts
        )

    @cached_property
    def _shared_basis(self) -> sparse.csr_array:
        return self._restrict_to_shared(build_identity(self._ir.layout.size))

    def _restrict_to_shared(self, basis: sparse.csr_array) -> sparse.csr_array:
        return intersect_term_null_spaces(
            basis, filter(self._is_shared, self._ir.prior_terms), self._term_values
        )

    def _compute_basis(
        self, configuration: np.ndarray, term_values: TermValues, shared_basis: sparse.csr_array | None = None
    ) -> sparse.csr_array:
        active_terms = select_active_terms(
            self._ir.prior_terms, self._ir.compute_multiplicities(configuration)
        )
        terms = [term for term in active_terms if not self._is_shared(term)]
        basis = intersect_term_null_spaces(
            self._shared_basis if shared_basis is None else shared_basis, terms, term_values
        )
        return intersect_null_space(basis, self._ir.constraints, None)

    def _find_difference(self, other_basis: sparse.csr_array) -> sparse.csr_array | None:
        """A direction in only one of the spans of `basis` and ``other_basis``; None if they are equal."""
        larger, smaller = sorted((self.basis, other_basis), key=lambda basis: -basis.shape[1])
        if larger.shape[1] == smaller.shape[1] and contains_span(larger, smaller):
            return None
        larger, smaller = orthonormalize_columns(larger), orthonormalize_columns(smaller)
        return larger[:, [int(np.argmin(compute_column_norms(sparse.csr_array(smaller.T @ larger))))]]

    def _describe_direction(self, basis: sparse.csr_array) -> str:
        """The first column of ``basis``, as in "the level of 'h' against the level of 'g'"."""
        direction = basis[:, [0]].toarray().ravel()
        components = self._ir.layout.unstack_fields(direction / np.abs(direction).max())
        return " against ".join(
            f"the {field.domain.describe_direction(components[name]).removeprefix('the ')} of {name!r}"
            for name, field in self._ir.layout.user_fields.items()
            if np.abs(components[name]).max() > _NEGLIGIBLE_ENTRY
        )

    @property
    def user_field_basis(self) -> sparse.csr_array:
        """The columns of `basis` that involve the user's fields."""
        return self.basis[:, np.flatnonzero(compute_column_norms(self.basis[: self._ir.layout.user_size]))]

    def require_proper_prior(self, purpose: str) -> None:
        """Raise ValueError, with a message that begins with ``purpose``, unless the prior integrates to 1."""
        if unnormalized_fields := self._ir.defaults.unnormalized_fields:
            raise ValueError(
                f"{purpose} needs a normalised prior, but a fuzzy OR or a distance() acts on "
                f"{min(unnormalized_fields)!r}. Use either() and quadratic concepts."
            )
        if (basis := self.user_field_basis).shape[1]:
            raise ValueError(
                f"{purpose} needs a proper prior, but {self._describe_direction(basis)} is flat. Constrain it "
                "with near(..., sd=...) or sum_to_zero=True."
            )

    def build_constraints(self) -> sparse.csr_array:
        """The declared constraints, followed by those of `build_gauge_constraints`."""
        return sparse.vstack([self._ir.constraints, self.build_gauge_constraints()], format="csr")

    def build_gauge_constraints(self) -> sparse.csr_array:
        """Constraints that fix the flat levels to which densities and categorical data are invariant.

        Raises ValueError if the posterior is improper along any other direction. Where an exact rank test would be
        too costly, only the flat directions that are polynomials of low degree are tested.
        """
        try:
            return self._build_gauge_constraints(self.basis)
        except NullSpaceSizeError:
            energies = [term.energy for term in self._ir.nonquadratic_terms]
            row_count = sum(
                linear_map.shape[0] for linear_map in self._list_data_maps() + self._build_maps(energies)
            )
            if row_count < self.basis.shape[1]:
                raise ValueError(
                    f"The posterior is improper: the prior is flat along {self.basis.shape[1]:,} directions, and the "
                    f"rest of the model reads only {row_count:,} values. Add a concept that covers the whole field, "
                    "such as smooth() or near()."
                ) from None
        polynomials = sparse.block_diag(list(map(_build_polynomials, self._ir.layout.fields.values())), "csr")
        basis = self._compute_basis(
            self._configuration, self._term_values, self._restrict_to_shared(polynomials)
        )
        return self._build_gauge_constraints(basis)

    def _build_gauge_constraints(self, prior_basis: sparse.csr_array) -> sparse.csr_array:
        ir = self._ir
        if not prior_basis.shape[1]:
            return sparse.csr_array((0, ir.layout.size))
        cones = [
            term.build_recession_cone(self._build_map)
            for term in ir.likelihood_terms
            if term.has_recession_cone
        ]
        cone_maps = [linear_map for cone in cones for linear_map in cone]
        data_maps = self._list_data_maps()
        data_maps += self._build_maps(
            term.energy for term in ir.likelihood_terms if not term.has_recession_cone
        )
        self._check_fuzzy_or_factors(prior_basis, data_maps + cone_maps)
        product_maps = self._build_maps(term.energy for term in ir.product_terms)
        basis = _remove_identified(
            prior_basis, [*data_maps, *product_maps, *(cone.equalities for cone in cones)]
        )
        invariant_basis = _remove_identified(basis, [cone.inequalities for cone in cones])
        predictors = (term.shift_invariant_predictor for term in ir.likelihood_terms)
        unidentified = _remove_identified(
            invariant_basis, self._build_maps(e for e in predictors if e is not None)
        )
        if unidentified.shape[1]:
            raise ValueError(
                f"The posterior is improper: {self._describe_direction(unidentified)} has a flat prior, and the "
                f"likelihood does not identify it. {_ADVICE}"
            )
        if cones and basis.shape[1]:
            self._check_separation(basis, cones)
        is_not_level = np.ones(ir.layout.size)
        for field in ir.density_level_fields.values():
            is_not_level[ir.layout.slices[field.name]] = 0
        gauge_basis = sparse.csr_array(build_diagonal(is_not_level) @ invariant_basis)
        return sparse.csr_array(orthonormalize_columns(gauge_basis).T)

    def _list_data_maps(self) -> list[LinearMap]:
        return [term.affine.evaluate_map(self._term_values) for term in self._ir.conjugate_terms]

    def _build_map(self, expression: Expr) -> LinearMap:
        return build_generic_map(as_linear(expression, "A flat direction"), self._ir.layout)

    def _build_maps(self, expressions: Iterable[Expr]) -> list[LinearMap]:
        """The map of each linear subexpression of ``expressions``."""
        return [self._build_map(linear) for e in expressions for linear in find_linear_subexpressions(e)]

    def _check_fuzzy_or_factors(self, basis: sparse.csr_array, data_maps: list[LinearMap]) -> None:
        """Raise ValueError if one factor of a fuzzy OR, and so the product, can stay zero along a direction."""
        for name, product in self._ir.fuzzy_ors.items():
            other_maps = self._build_maps(
                term.energy for term in self._ir.product_terms if term is not product
            )
            for label, factor in zip(product.labels, product.factors, strict=True):
                unidentified = _remove_identified(basis, data_maps + other_maps + self._build_maps(factor))
                if unidentified.shape[1]:
                    raise ValueError(
                        f"Factor {label} of the fuzzy OR {name!r}, with the rest of the model, leaves "
                        f"{self._describe_direction(unidentified)} flat, so the product can stay zero along it. "
                        f"{_ADVICE}"
                    )

    def _check_separation(self, basis: sparse.csr_array, cones: list[RecessionCone]) -> None:
        """Raise ValueError if a direction in the span of ``basis`` satisfies the inequalities of all ``cones``."""
        products, all_norms = zip(
            *(multiply_basis(cone.inequalities, basis, _MAX_RANK_TEST_FLOPS) for cone in cones), strict=True
        )
        # Scaling by the norms before cancellation keeps a column of rounding errors small.
        slopes, norms = sparse.vstack(products, format="csr"), np.linalg.norm(all_norms, axis=0)
        scales = build_diagonal(np.sqrt(slopes.shape[0]) / np.where(norms > 0, norms, 1))
        if (coefficients := _find_descent_direction(sparse.csr_array(slopes @ scales))) is not None:
            direction = sparse.csr_array(basis @ (scales @ coefficients[:, None]))
            raise ValueError(
                f"The posterior is improper: {self._describe_direction(direction)} is flat, and the likelihood "
                "never decreases along it, because all counts there are zero or the classes are separated. Give "
                "it a proper prior, such as near(..., 0, sd=5)."
            )


def _build_null_space_key(term: LoweredTerm) -> Hashable:
    """A key that is equal only for terms with the same null space."""
    affine, null_basis = term.affine, term.source_term.null_basis
    if affine.parametric_parts or not affine.constant_map.is_explicit:
        return term
    matrices = [affine.constant_map.matrix, *([] if null_basis is None else [sparse.csr_array(null_basis)])]
    return tuple(array.tobytes() for m in matrices for array in (m.indptr, m.indices, m.data))


def _find_descent_direction(slopes: sparse.csr_array) -> np.ndarray | None:
    """A v with ``slopes @ v`` ≤ 0 and not zero, by a linear program (Konis, 2007); None if there is none.

    The program starts with a sample of the constraints, and adds those that its solution violates.
    """
    row_count, dimension = slopes.shape
    if not row_count:
        return None
    rows = np.random.default_rng(0).permutation(row_count)[: _MIN_PROGRAM_ROWS + 10 * dimension]
    # Bounding the mean of all slopes below by −1 makes the minimum either that bound or zero.
    total = sparse.csr_array(slopes.sum(0)[None])
    while True:
        lower_bounds = np.append(np.full(len(rows), -np.inf), -row_count)
        constraint = optimize.LinearConstraint(sparse.vstack([slopes[rows], total]), lower_bounds, 0)
        solution = optimize.milp(total.toarray()[0], constraints=constraint, bounds=optimize.Bounds())
        if solution.x is None or solution.fun > -row_count / 2:
            return None
        values = slopes @ solution.x
        violated = np.setdiff1d(np.flatnonzero(values > _FEASIBILITY_TOLERANCE), rows)
        if not len(violated):
            return np.asarray(solution.x)
        rows = np.append(rows, violated[np.argsort(-values[violated])[: len(rows)]])


def _remove_identified(basis: sparse.csr_array, maps: Iterable[LinearMap]) -> sparse.csr_array:
    """The directions in the span of ``basis`` that all ``maps`` send to zero."""

    def rank_by_cost(linear_map: LinearMap) -> tuple[float, int]:
        """Selections and first differences need no rank test, and stencils leave few directions for wider rows."""
        width = linear_map.entry_count / max(linear_map.shape[0], 1)
        return (0 if width <= 2 else 1 if width <= _MAX_STENCIL_SIZE else 2), -linear_map.shape[0]

    for linear_map in sorted(maps, key=rank_by_cost):
        if basis.shape[1]:
            basis = intersect_null_space(basis, linear_map, None, _MAX_RANK_TEST_FLOPS)
    return basis


def _build_polynomials(field: Field) -> sparse.csr_array:
    """The monomials of degree at most 2 in the indices of ``field``, as columns; the identity for a small field."""
    if field.size <= _MAX_FULLY_TESTED_FIELD:
        return build_identity(field.size)
    axes = np.meshgrid(*(np.linspace(-1, 1, size) for size in field.shape), indexing="ij", sparse=True)
    exponents = (powers for powers in np.ndindex(*np.minimum(field.shape, 3)) if sum(powers) <= 2)
    monomials = [np.ravel(math.prod(map(np.power, axes, powers, strict=True))) for powers in exponents]
    return sparse.csr_array(np.column_stack(monomials))
