"""Concepts with no closed-form normalizer: the fuzzy OR, and distances that are not quadratic."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Self, cast

import jax
import jax.numpy as jnp
import numpy as np

from concept_bayes.linalg.tracing import evaluate_eagerly
from concept_bayes.model.checks import as_positive_float, check_name
from concept_bayes.model.concept import Concept, Or, check_or_operands
from concept_bayes.model.concepts.equality import Equal
from concept_bayes.model.concepts.quadratic import validate_arguments
from concept_bayes.model.expression import Expr, Operand, lift_function
from concept_bayes.model.field import LinearExpr, as_linear
from concept_bayes.model.operations import apply
from concept_bayes.model.outline import GlossaryEntry, format_value
from concept_bayes.model.term import ONE
from concept_bayes.registry import register, register_function


def distance(
    e: Expr,
    fn: Callable[[jax.Array], jax.Array],
    template: Operand | None = None,
    *,
    weight: Operand | None = None,
) -> Concept:
    """State a concept with any differentiable square distance: d² = w ∫ f(e − t).

    Its normalizer is unknown, so every prior concept on the same fields must have fixed strengths.

    Parameters
    ----------
    e : Expr
        A field, or an expression that is linear in fields.
    fn : callable
        f, a JAX function that is zero at zero and grows without bound. If it returns an array, that is summed.
        On a grid, the sum is multiplied by the cell volume, as in `near`.
    template : number or array, optional
        t; zero by default.
    weight : number, optional
        w; 1 by default.

    Returns
    -------
    Concept
        The prior, whose energy is d²/2.

    Examples
    --------
    >>> import jax.numpy as jnp, concept_bayes as cb
    >>> pseudo_huber = lambda r: 2 * (jnp.sqrt(1 + r**2) - 1)
    >>> distance(cb.Field("h", cb.Grid(x=3)).diff("x"), pseudo_huber).energy({"h": [0, 0, 0.75]})
    0.25
    """
    common = validate_arguments("distance", e, template, weight, None, None)
    residual = (
        common["e"]
        if common["template"] is None
        else as_linear(common["e"] - common["template"], "distance()")
    )
    if not callable(fn):
        raise TypeError(f"distance() takes a function of e − t, such as jnp.abs, but got {fn!r}.")
    values, factor = apply(fn, residual), common["weight"] or ONE
    if not np.ndim(volume := residual.coordinates.volume):
        factor = factor * volume
    elif values.shape == residual.shape:
        values = values * volume
    else:
        raise ValueError(
            f"The cells of this domain differ in volume, so fn must return one value for each, of shape "
            f"{residual.shape}, but returns shape {values.shape}."
        )
    square_distance = lift_function(compute_weighted_sum, values, factor)
    _check_growth(fn, residual.shape)
    return Distance(residual, square_distance)


@register_function("weighted_total")
def compute_weighted_sum(values: jax.Array, weight: jax.Array) -> jax.Array:
    return weight * values.sum()


@evaluate_eagerly
def _check_growth(fn: Callable[[jax.Array], jax.Array], shape: tuple[int, ...]) -> None:
    """Refuse a function that is smaller at a large residual than at zero, such as a log density."""
    compute_sum = jax.jit(lambda residual: jnp.sum(fn(residual)))
    direction = np.random.default_rng(0).normal(size=shape)
    at_zero, at_large_residual = (float(compute_sum(scale * direction)) for scale in (0, 1e6))
    if at_large_residual < at_zero or np.isnan([at_zero, at_large_residual]).all():
        raise ValueError(
            f"A square distance must grow away from the template, but fn gives {at_zero:g} there and "
            f"{at_large_residual:g} far from it. Give d² itself, and not a log density."
        )


@register("Distance", attributes={"square": "square_distance"})
@dataclass(frozen=True, eq=False, repr=False)
class Distance(Concept):
    """A concept whose d² is ``square_distance``, a scalar function of ``residual``."""

    residual: LinearExpr
    square_distance: Expr

    has_normalizer = False

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.square_distance,)

    @property
    def glossary_entry(self) -> GlossaryEntry:
        return GlossaryEntry("distance", "your own square distance", "d² = weight · ∫ fn(e − t)")

    def format_heading(self) -> str:
        return f"distance({format_value(self.residual)})"


def fuzzy_or(
    *factors: Concept | Mapping[Hashable, Concept], beta_f: float = 1.0, name: str | None = None
) -> Concept:
    """Join n concepts by the fuzzy OR, with the energy E = ½ β_F^(n−1) Πⱼ dⱼ², which is zero at each template.

    Parameters
    ----------
    *factors : Concept, or one dict
        The concepts with the square distances dⱼ². Each may be an AND, and has fixed strengths, with a default
        weight of 1. A dict gives each a label, as in `either`; otherwise they are numbered from 0.
    beta_f : float
        β_F. As it goes to zero, the rest of the model dominates, and the minima merge into one.
    name : str, optional
        The name of the OR in results. The label of a draw is that of the factor with the smallest dⱼ².

    Returns
    -------
    Concept
        The prior. Its normalizer is unknown, so no concept on its fields can learn a strength.

    Examples
    --------
    >>> import concept_bayes as cb
    >>> h = cb.Field("h", cb.Grid(x=1))
    >>> fuzzy_or(cb.near(h, -1), cb.near(h, 1), beta_f=4).energy({"h": [0]})
    2.0
    >>> fuzzy_or({"low": cb.near(h, -1), "high": cb.near(h, 1)}).labels
    ('low', 'high')
    """
    by_label = factors[0] if len(factors) == 1 and isinstance(factors[0], Mapping) else None
    operands = factors if by_label is None else tuple(by_label.values())
    if not operands:
        raise ValueError("fuzzy_or() needs at least one concept.")
    check_or_operands(operands, "a fuzzy OR")
    concepts = cast(tuple[Concept, ...], operands)
    if any(isinstance(node, Or | FuzzyOr) for factor in concepts for node in factor.walk()):
        raise ValueError(
            "A factor of a fuzzy OR cannot contain another OR. List all the alternatives in one fuzzy_or()."
        )
    if any(isinstance(node, Equal) for factor in concepts for node in factor.walk()):
        raise ValueError("equal() has no finite distance to multiply in a fuzzy OR. Use near(), or either().")
    if name is not None:
        check_name(name, "a fuzzy OR")
    labels = tuple(label.item() if isinstance(label, np.generic) else label for label in by_label or ())
    return FuzzyOr(concepts, as_positive_float(beta_f, "beta_f"), name, labels)


@register("FuzzyOr", attributes={"keys": "explicit_labels"})
@dataclass(frozen=True, eq=False, repr=False)
class FuzzyOr(Concept):
    """The product of the square distances of ``factors``. ``explicit_labels`` is empty if they are numbered."""

    factors: tuple[Concept, ...]
    beta_f: float
    name: str | None
    explicit_labels: tuple[Hashable, ...] = ()

    has_normalizer = False
    name_stem = "well"

    @property
    def labels(self) -> tuple[Hashable, ...]:
        return self.explicit_labels or tuple(range(len(self.factors)))

    @property
    def children(self) -> tuple[Concept, ...]:
        return self.factors

    def with_children(self, children: tuple[Concept, ...]) -> Self:
        return replace(self, factors=children)

    @property
    def child_prefixes(self) -> list[str]:
        return [f"factor {label}: " for label in self.labels]

    @property
    def glossary_entry(self) -> GlossaryEntry:
        return GlossaryEntry("fuzzy OR", "one of the factors is small", "E = ½ β_F^(n−1) Π dⱼ²")

    def format_heading(self) -> str:
        return "fuzzy OR" + (f" {self.name!r}" if self.name else "") + f", beta_f={self.beta_f:g}"
