"""The lowering of a model to its intermediate representation."""

from collections.abc import Container, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg, sparse

from concept_bayes.domains import Labels
from concept_bayes.domains.product import NewLocations
from concept_bayes.linalg.operators import build_identity
from concept_bayes.lowering.energy_terms import LikelihoodTerm, ObservationTerm, PointProcessTerm
from concept_bayes.lowering.equalities import select_linear_constraints
from concept_bayes.lowering.ir import ModelIR
from concept_bayes.lowering.layout import FieldLayout
from concept_bayes.lowering.logic import OrGraph
from concept_bayes.lowering.sufficient_statistics import lower_data_term
from concept_bayes.lowering.term_values import TermValueIndex
from concept_bayes.lowering.terms import lower_term
from concept_bayes.model.checks import index_by_name
from concept_bayes.model.concept import And, Concept, DataConcept
from concept_bayes.model.concepts.fuzzy import Distance, FuzzyOr
from concept_bayes.model.concepts.quadratic import QuadraticConcept
from concept_bayes.model.coordinates import Coordinates
from concept_bayes.model.defaults.fill import Defaults
from concept_bayes.model.evaluation import evaluate_expression
from concept_bayes.model.expression import Expr, get_constant_value, lift_function
from concept_bayes.model.field import Field, FieldExtension
from concept_bayes.model.likelihoods.observation import Observation
from concept_bayes.model.likelihoods.point_process import PointProcessData
from concept_bayes.model.parameter_space import ParameterSpace
from concept_bayes.model.term import ProductTerm, QuadraticTerm, Term, build_quadratic_term

_MIN_EIGENVALUE_RATIO = 1e-13  # below this, the inverse of a covariance is dominated by rounding error


def lower_model(model: Concept) -> ModelIR:
    """Fill in a model's defaults, flatten its logic, and lower its concepts to terms on one vector of unknowns.

    Parameters
    ----------
    model : Concept
        Prior concepts and data, combined with AND and OR.

    Returns
    -------
    ModelIR
        Nothing in it is factored, compiled or checked for propriety yet.

    Examples
    --------
    >>> import concept_bayes as cb
    >>> h = cb.Field("h", cb.Grid(x=3))
    >>> ir = lower_model(cb.smooth(h, weight=2) & cb.observe(h, [1, 0, 4], family="poisson"))
    >>> ir.layout.size, len(ir.quadratic_terms), len(ir.nonquadratic_terms)
    (3, 1, 1)
    """
    _validate_fields(model)
    defaults = Defaults(model)
    logic = OrGraph(defaults.model)

    level_fields = {
        leaf.name: Field(f"{leaf.name}_level", Labels(["level"]))
        for leaf in logic.leaves
        if isinstance(leaf, PointProcessData) and leaf.is_density
    }
    conjugate_terms: list[tuple[QuadraticTerm, int]] = []
    likelihood_terms: list[LikelihoodTerm] = []
    product_terms: list[ProductTerm] = []
    fuzzy_ors: dict[str, ProductTerm] = {}
    for leaf_index, leaf in enumerate(logic.leaves):
        if isinstance(leaf, Observation) and leaf.is_conjugate:
            conjugate_terms.append((leaf.build_term(), leaf_index))
        elif isinstance(leaf, DataConcept):
            likelihood_terms.append(_build_likelihood_term(leaf, level_fields))
        elif isinstance(leaf, FuzzyOr | Distance):
            product_terms += [_build_product_term(leaf)] * len(logic.guards[leaf_index])
            if isinstance(leaf, FuzzyOr):
                fuzzy_ors[str(leaf.name)] = product_terms[-1]
    equalities = select_linear_constraints(logic)
    prior_terms, optional_field_leaves = _build_prior_terms(logic, equalities)

    term_fields = [field for term, _ in prior_terms for field in term.residual.fields.values()]
    fields = index_by_name([*model.fields.values(), *term_fields, *level_fields.values()])
    layout = FieldLayout(
        {name: field for name, field in fields.items() if name in model.fields},
        {name: field for name, field in fields.items() if name not in model.fields},
        list(equalities.values()),
    )
    value_index = TermValueIndex()

    return ModelIR(
        source_model=model,
        defaults=defaults,
        logic=logic,
        layout=layout,
        parameter_space=ParameterSpace(defaults.model.params.values()),
        value_index=value_index,
        prior_terms=tuple(lower_term(term, index, layout, value_index) for term, index in prior_terms),
        conjugate_terms=tuple(
            lower_data_term(term, index, layout, value_index) for term, index in conjugate_terms
        ),
        likelihood_terms=tuple(likelihood_terms),
        product_terms=tuple(product_terms),
        fuzzy_ors=fuzzy_ors,
        density_level_fields=level_fields,
        optional_field_leaves=optional_field_leaves,
    )


def _validate_fields(model: object) -> None:
    if not isinstance(model, Concept):
        raise TypeError(
            f"Expected a concept, such as smooth(h) & observe(h.at(...), y), but got {type(model).__name__}."
        )
    if not model.fields:
        raise ValueError(
            "The model has no field. Create one with Field(name, domain), and add a concept or data on it."
        )
    for field in model.fields.values():
        if isinstance(field, FieldExtension) and isinstance(field.domain, NewLocations):
            raise ValueError(
                f"The model evaluates {field.base.name!r} outside the nodes of {field.base.domain!r} (first at "
                f"{field.domain.to_frame().iloc[0].to_dict()}). Extend its factors to all locations that have data."
            )
        if isinstance(field, FieldExtension):
            raise ValueError(
                f"The model evaluates {field.base.name!r} at locations that are not among its Points (the first: "
                f"{field.domain.to_frame().iloc[0].to_dict()}). Build the Points from all locations that have data."
            )


def _build_prior_terms(
    logic: OrGraph, skipped_leaves: Container[int]
) -> tuple[list[tuple[Term, int]], dict[str, int]]:
    """The quadratic concepts' terms with their multiplicity indices, and `ModelIR.optional_field_leaves`."""
    prior_terms: list[tuple[Term, int]] = []
    optional_field_leaves: dict[str, int] = {}
    for leaf_index, leaf in enumerate(logic.leaves):
        if not isinstance(leaf, QuadraticConcept) or leaf_index in skipped_leaves:
            continue
        terms = leaf.build_terms(str(leaf.name))
        prior_terms += [(term, leaf_index) for term in terms]
        if () in logic.guards[leaf_index]:
            continue
        # In configurations that lack the leaf, a standard normal pseudo-prior keeps its auxiliary fields proper.
        for name, field in index_by_name(f for term in terms for f in term.residual.fields.values()).items():
            if name not in leaf.fields:
                optional_field_leaves[name] = leaf_index
                pseudo_prior = build_quadratic_term(field, build_identity(field.size))
                prior_terms.append((pseudo_prior, len(logic.leaves) + leaf_index))
    return prior_terms, optional_field_leaves


def _build_likelihood_term(data: DataConcept, level_fields: Mapping[str, Field]) -> LikelihoodTerm:
    if isinstance(data, PointProcessData):
        return PointProcessTerm(data, level_fields.get(data.name))
    return ObservationTerm(data) if isinstance(data, Observation) else LikelihoodTerm(data)


def _build_product_term(leaf: FuzzyOr | Distance) -> ProductTerm:
    if isinstance(leaf, Distance):
        return ProductTerm(((leaf.square_distance,),))
    factors = tuple(
        tuple(_build_square_distance(node) for node in factor.walk() if not isinstance(node, And))
        for factor in leaf.factors
    )
    return ProductTerm(factors, leaf.beta_f, leaf.labels)


def _build_square_distance(concept: Concept) -> Expr:
    """The d² of a concept with constant strengths, as a function of one linear expression."""
    if isinstance(concept, Distance):
        return concept.square_distance
    assert isinstance(concept, QuadraticConcept)
    term, *other_terms = concept.build_terms(str(concept.name))
    if other_terms or set(term.residual.fields) != set(concept.fields):
        raise ValueError(
            f"{concept.kind}() on {concept.e.size:,} values needs auxiliary fields, so it cannot be a factor of a "
            "fuzzy OR. Use a smaller region, or either()."
        )
    if isinstance(term, QuadraticTerm):
        weighted_roots = [
            root * np.sqrt(get_constant_value(weight))
            for root, weight in zip(term.roots, term.weights, strict=True)
        ]
        precision_root = sparse.vstack(weighted_roots, format="csr")
    else:
        covariance = evaluate_expression(term.matrix, {}, 1)[0] / get_constant_value(term.weight)
        eigenvalues, eigenvectors = linalg.eigh(covariance)
        if eigenvalues[0] < _MIN_EIGENVALUE_RATIO * eigenvalues[-1]:
            raise ValueError(
                f"The covariance of {concept.kind}() is singular, so it has no finite distance to multiply "
                "in a fuzzy OR. Use matern()."
            )
        precision_root = (eigenvectors / np.sqrt(eigenvalues)).T
    whitened_residual = term.residual.transform(precision_root, Coordinates((precision_root.shape[0],)))
    return lift_function(_sum_squares, whitened_residual)


def _sum_squares(values: jax.Array) -> jax.Array:
    return jnp.sum(values**2)
