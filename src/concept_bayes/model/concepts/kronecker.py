"""The Kronecker product of a concept and a model of another axis."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from concept_bayes.domains import Grid
from concept_bayes.domains.matrices import build_selection_matrix
from concept_bayes.domains.product import Product
from concept_bayes.domains.slices import Slices, split_domain
from concept_bayes.linalg.null_space import select_pivots
from concept_bayes.linalg.operators import build_identity
from concept_bayes.model.concepts.kronecker_terms import AxisOperator, build_product_term
from concept_bayes.model.concepts.quadratic import AxisModel, Learn, QuadraticConcept, validate_arguments
from concept_bayes.model.coordinates import Coordinates
from concept_bayes.model.expression import Expr, Operand
from concept_bayes.model.field import Field, LinearExpr, as_linear, collect_fields
from concept_bayes.model.outline import GlossaryEntry, format_value
from concept_bayes.model.term import Innovations, Term, build_quadratic_term
from concept_bayes.registry import register


@dataclass(frozen=True, eq=False, repr=False)
class MarkovAxis(AxisModel):
    """An `AxisModel` in which each step depends on a few earlier ones.

    Attributes
    ----------
    axis : str
        The name of the axis.
    meaning : str
        The explanation of this class in descriptions and reports.
    is_proper : bool
        Whether the operator has full rank.
    """

    axis: str

    meaning: ClassVar[str]
    is_proper: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not isinstance(self.axis, str):
            raise TypeError(f"{type(self).__name__} takes the name of an axis first, but got {self.axis!r}.")

    @abstractmethod
    def build_innovations(self, times: np.ndarray) -> Innovations:
        """Build the model of steps at the increasing ``times``. A step with a flat prior has the precision zero."""

    def get_times(self, slices: Slices) -> np.ndarray:
        """Return the position of each step, or raise ValueError if the model does not apply to this axis."""
        if slices.is_periodic:
            raise ValueError(f"{self!r} needs a first step, but the axis is periodic. Use RandomWalk.")
        return slices.get_times(repr(self))

    def extend_times(self, slices: Slices, positions: np.ndarray) -> np.ndarray:
        """Return the argument of `build_innovations` for the steps of ``slices``, followed by later ones."""
        return np.append(slices.get_times(repr(self)), positions)

    def build_operator(self, slices: Slices) -> AxisOperator:
        """Build the operator of the steps of ``slices``, or raise ValueError if the model does not apply to them."""
        return AxisOperator.from_innovations(self.build_innovations(self.get_times(slices)))

    def fill_parameters(self, learn: Learn, slices: Slices) -> Self:
        """Return a copy in which each omitted attribute is ``learn(name, prior)``."""
        return self

    def compute_unit_sd(self, slices: Slices) -> float:
        """Compute the sd of a step to which ``sd=`` refers, under the operator alone."""
        return 1.0

    def bound_variance(self, slices: Slices) -> float:
        """Return an upper bound on the variance of a step, under the operator alone."""
        return 1.0

    def check_steps(self, slices: Slices) -> None:
        """Raise ValueError if the model does not apply to the steps of ``slices``."""
        self.get_times(slices)

    def build_product(
        self, e: Expr, template: Operand | None, build_factor: Callable[[Expr], QuadraticConcept]
    ) -> Kronecker:
        linear = as_linear(e, "kronecker=")
        slices = split_domain(linear.coordinates.require_domain("kronecker="), self.axis)
        self.check_steps(slices)
        factor = build_factor(Field(linear.terms[0].field.name, slices.slice_domain))
        if factor.template is not None:  # one that the concept derives from its other arguments
            selection = build_selection_matrix(slices.nodes.argsort(None) % factor.e.size, factor.e.size)
            template = factor.template.broadcast(factor.e.coordinates).transform(
                selection, linear.coordinates
            )
        return Kronecker(
            e=linear,
            template=validate_arguments(factor.kind, linear, template, None, None, None)["template"],
            weight=factor.weight,
            sd=factor.sd,
            name=factor.name,
            factor=replace(factor, template=None, weight=None, sd=None, name=None),
            axis_model=self,
        )

    def __repr__(self) -> str:
        values = [(item, getattr(self, item.name)) for item in fields(self)[1:] if item.repr]
        arguments = [f"{item.name}={format_value(value)}" for item, value in values if value != item.default]
        return f"{type(self).__name__}({', '.join([repr(self.axis), *arguments])})"


@register("Kronecker")
class Kronecker(QuadraticConcept):
    """The operator A ⊗ O, where ``axis_model`` gives A along one axis of e, and ``factor`` gives O along the others.

    ``factor`` acts on a placeholder for one slice of e, and has neither a template nor a strength.
    """

    factor: QuadraticConcept
    axis_model: MarkovAxis

    @property
    def kind(self) -> str:
        return self.factor.kind

    @property
    def learns_sd(self) -> bool:  # type: ignore[override]
        return self.factor.learns_sd

    @property
    def is_covariance_function(self) -> bool:  # type: ignore[override]
        return self.factor.is_covariance_function

    @cached_property
    def slices(self) -> Slices:
        return split_domain(self.e.coordinates.require_domain("kronecker="), self.axis_model.axis)

    @cached_property
    def slice_concept(self) -> QuadraticConcept:
        sd, unit_sd = self.sd, self.axis_model.compute_unit_sd(self.slices)
        sd = sd if sd is None or unit_sd == 1 else sd / unit_sd
        return replace(self.factor, weight=self.weight, sd=sd, name=self.name)

    @property
    def penalizes_constant(self) -> bool:
        return self.axis_model.is_proper and self.slice_concept.penalizes_constant

    @property
    def expressions(self) -> tuple[Expr, ...]:
        attributes = (*self.factor.expressions, *vars(self.axis_model).values())
        return super().expressions + tuple(e for e in attributes if isinstance(e, Expr) and not e.fields)

    def fill_parameters(self, learn: Learn) -> Self:
        """A parameter of the axis that has the name of one of the factor's gets the axis as a prefix."""
        names, prefix = self.factor.list_attribute_names(), self.axis_model.axis.replace("/", "_")
        factor = self.factor.fill_parameters(learn)
        axis_model = self.axis_model.fill_parameters(
            lambda name, prior: learn(f"{prefix}_{name}" if name in names else name, prior), self.slices
        )
        return replace(self, factor=factor, axis_model=axis_model)

    def split_by_units(self) -> dict[str, QuadraticConcept]:
        return {axes: replace(self, factor=part) for axes, part in self.factor.split_by_units().items()}

    def build_equivalent_weight(self) -> Expr | None:
        return self.slice_concept.build_equivalent_weight()

    def list_derived_quantities(self) -> dict[str, Expr]:
        return self.slice_concept.list_derived_quantities()

    def build_marginal_variance(self) -> Expr:
        return self.slice_concept.build_marginal_variance() * self.axis_model.bound_variance(self.slices)

    def describe_approximation(self) -> str | None:
        return self.slice_concept.describe_approximation()

    @cached_property
    def _axis_operator(self) -> AxisOperator:
        return self.axis_model.build_operator(self.slices)

    def _arrange_steps(self, e: LinearExpr) -> LinearExpr:
        """An expression on the domain of e, with a row for each step."""
        nodes = self.slices.nodes
        return e.transform(build_selection_matrix(nodes.ravel(), e.size), Coordinates(nodes.shape))

    def _repeat_field(self, auxiliary: Field) -> LinearExpr:
        """An auxiliary field of the factor for every step, as rows. Its zero sums hold in each."""
        slices, step_count = self.slices, self.slices.line.size
        if auxiliary.domain == slices.remainder and len(auxiliary.shape) == 1:  # Results can then show it.
            dims = [dim for dim in slices.domain.dims if dim != slices.dim]
            return self._arrange_steps(
                Field(auxiliary.name, slices.domain, dims if auxiliary.sum_to_zero else False)
            )
        steps = Grid(kronecker_step=[f"step {index}" for index in range(step_count)])
        repeated = Field(auxiliary.name, Product(steps, auxiliary.domain), auxiliary.sum_to_zero)
        return repeated.transform(build_identity(repeated.size), Coordinates((step_count, auxiliary.size)))

    def build_terms(self, prefix: str) -> list[Term]:
        slice_terms, axis = self.slice_concept.build_terms(prefix), self._axis_operator
        auxiliaries = {
            name: self._repeat_field(auxiliary)
            for name, auxiliary in collect_fields(*(term.residual for term in slice_terms)).items()
            if name not in self.factor.e.fields
        }
        series = auxiliaries | dict.fromkeys(self.factor.e.fields, self._arrange_steps(self.residual))
        terms = [build_product_term(axis, term, series) for term in slice_terms]
        # The energy does not change along the axis's null space, so a pseudo-prior there leaves that of e as it is.
        for auxiliary in auxiliaries.values() if axis.null_basis is not None else ():
            pinned = as_linear(auxiliary[select_pivots(axis.null_basis)[0]], "kronecker=")
            terms.append(build_quadratic_term(pinned, build_identity(pinned.size)))
        return terms

    @property
    def glossary_entry(self) -> GlossaryEntry:
        term, meaning, formula = self.factor.glossary_entry
        return GlossaryEntry(
            f"{term} ⊗ {type(self.axis_model).__name__}",
            f"in each slice, {meaning}; along {self.axis_model.axis!r}, {self.axis_model.meaning}",
            f"the Kronecker product of the axis's operator and that of: {formula}",
        )

    def format_heading(self) -> str:
        arguments = [
            format_value(self.e),
            *self.factor.format_arguments(self.factor.list_attribute_names()),
            *self.format_arguments(["template", "weight", "sd"]),
            f"kronecker={self.axis_model!r}",
        ]
        return f"{self.kind}({', '.join(arguments)})"
