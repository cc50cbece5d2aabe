"""Hard linear constraints."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
from scipy import sparse

from concept_bayes.domains.matrices import build_selection_matrix
from concept_bayes.linalg.operators import find_nonzero_columns
from concept_bayes.model.concepts.quadratic import QuadraticConcept, validate_arguments
from concept_bayes.model.constraints import select_independent_rows
from concept_bayes.model.coordinates import Coordinates
from concept_bayes.model.evaluation import evaluate_expression
from concept_bayes.model.expression import Constant, Expr, Operand
from concept_bayes.model.field import Field
from concept_bayes.model.outline import format_value
from concept_bayes.model.parameter_space import PRIOR_DRAW_COUNT, sample_parameters
from concept_bayes.model.term import ONE, CovarianceTerm, Term
from concept_bayes.registry import register

MAX_EQUAL_SIZE = 4096
"""The most values of one constraint, and the most unknowns that a constraint in covariance form may involve."""

_TESTED_DRAW_COUNT = 4  # of a learned template, whose equations must have a solution at each


def equal(e: Expr, template: Operand | None = 0) -> QuadraticConcept:
    """State the hard linear constraint e = t. The other prior concepts are conditioned on it.

    The values of ``e`` may be linearly dependent, on each other and on other constraints. With a zero template,
    outside every OR, the constraint is imposed as ``sum_to_zero`` is, and the solvers stay sparse. Otherwise it
    is a covariance of zero, which takes dense algebra on the unknowns that ``e`` involves.

    Parameters
    ----------
    e : Expr
        A field, or an expression that is linear in fields, with at most 4,096 values.
    template : number, array or Expr
        t. It may depend on parameters and, linearly, on fields.

    Returns
    -------
    Concept
        The prior, whose energy is zero where e = t and infinite elsewhere.

    Raises
    ------
    ValueError
        If no values of the fields satisfy the constraint.

    Examples
    --------
    >>> import concept_bayes as cb
    >>> h = cb.Field("h", cb.Grid(x=3))
    >>> (cb.near(h, [1, 2, 6], sd=1) & equal(h.sum(), 3)).combine().template.round(6).tolist()
    [-1.0, 0.0, 4.0]
    """
    concept = Equal(**validate_arguments("equal", e, template, None, None, None))
    if concept.e.size > MAX_EQUAL_SIZE:
        raise ValueError(f"equal is limited to {MAX_EQUAL_SIZE:,} values. Use near with a small sd.")
    _ = concept.independent_rows  # refuses a contradiction
    return concept


@register("Equal", factory=equal)
class Equal(QuadraticConcept):
    kind, meaning, formula, learns_sd = "equal", "a hard constraint", "e = t", False

    @property
    def has_constant_matrix(self) -> bool:
        """Whether no parameter multiplies a field."""
        return all(term.multiplier is None for term in self.residual.terms)

    @property
    def is_homogeneous(self) -> bool:
        """Whether the constraint is Cx = 0 for a constant C."""
        return self.has_constant_matrix and self.residual.offset is None

    def build_matrix(self, fields: Mapping[str, Field]) -> sparse.csr_array:
        """Build the constant matrix of e − t on the concatenation of ``fields``."""
        blocks = {name: sparse.csr_array((self.e.size, field.size)) for name, field in fields.items()}
        for term in self.residual.terms:
            blocks[term.field.name] = blocks[term.field.name] + term.inner_map.matrix
        return sparse.hstack(list(blocks.values()), format="csr")

    def sample_targets(self, draws: Mapping[str, np.ndarray]) -> np.ndarray:
        """Evaluate the right-hand side of the equations, as a column for each of the first prior ``draws``."""
        offset = self.residual.offset or Constant(np.zeros(self.e.shape))
        values = evaluate_expression(offset, draws, PRIOR_DRAW_COUNT)[:_TESTED_DRAW_COUNT]
        return -values.reshape(_TESTED_DRAW_COUNT, self.e.size).T

    @cached_property
    def independent_rows(self) -> np.ndarray:
        """The flat indices of a maximal set of linearly independent values; all if the matrix is learned."""
        if not self.has_constant_matrix:
            return np.arange(self.e.size)
        matrix = self.build_matrix(self.residual.fields)
        if len(rows := select_independent_rows(matrix)) == self.e.size or self.is_homogeneous:
            return rows
        targets = self.sample_targets(sample_parameters(self.residual.params.values()))
        return select_independent_rows(matrix, targets)

    def build_marginal_variance(self) -> Expr:
        return Constant(np.zeros(()))

    def build_terms(self, prefix: str) -> list[Term]:
        """The covariance form, which the lowering replaces by rows of its constraint matrix where it can."""
        rows, residual = self.independent_rows, self.residual
        if not len(rows):
            return []
        unknown_count = sum(len(find_nonzero_columns(term.inner_map.matrix)) for term in residual.terms)
        if unknown_count > MAX_EQUAL_SIZE:
            raise ValueError(
                f"{self.format_heading()} involves {unknown_count:,} unknowns. With a non-zero template, a "
                f"parameter or inside an OR, the limit is {MAX_EQUAL_SIZE:,}. Constrain a field to zero and add "
                "the template where it is observed, or use near() with a small sd."
            )
        if len(rows) < residual.size:
            residual = residual.transform(
                build_selection_matrix(rows, residual.size), Coordinates(rows.shape)
            )
        return [CovarianceTerm(residual, Constant(np.zeros((len(rows), len(rows)))), ONE)]

    def format_heading(self) -> str:
        return f"equal({format_value(self.e)}, template={format_value(self.template or 0)})"
