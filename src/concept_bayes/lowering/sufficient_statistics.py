"""Gaussian data with many rows, reduced once to a term whose size does not depend on their number."""

from concept_bayes.linalg.operators import LinearMap, build_identity
from concept_bayes.linalg.row_reduction import reduce_rows
from concept_bayes.lowering.layout import FieldLayout
from concept_bayes.lowering.term_values import NO_TERM_VALUES, TermValueIndex
from concept_bayes.lowering.terms import LoweredQuadraticTerm
from concept_bayes.model.coordinates import Coordinates
from concept_bayes.model.expression import Constant
from concept_bayes.model.field import LinearExpr, LinearTerm
from concept_bayes.model.term import QuadraticTerm

_MIN_ROW_COUNT = 2000  # a product with fewer rows costs less than the overhead of a draw
_MIN_REDUCTION = (
    2  # the ratio of rows to unknowns, and of entries before to entries after, that is worth a copy
)


def lower_data_term(
    source_term: QuadraticTerm, multiplicity_index: int, layout: FieldLayout, value_index: TermValueIndex
) -> LoweredQuadraticTerm:
    """Lower conjugate data, as sufficient statistics if their rows far outnumber the unknowns that they read.

    That needs rows and targets that depend on the parameters only through a scalar weight. The reduced term has
    the same d² at every x and θ, and keeps the term of the observations as ``unreduced``.
    """
    term = LoweredQuadraticTerm(source_term, multiplicity_index, layout, value_index)
    affine = term.affine
    is_constant = term.has_constant_rows and affine.has_constant_target and affine.constant_map.is_explicit
    if not (is_constant and len(term.blocks) == 1 and affine.size >= _MIN_ROW_COUNT):
        return term
    if affine.size < _MIN_REDUCTION * len(affine.columns):
        return term
    (block,) = term.blocks
    rows = block.build_rows(NO_TERM_VALUES, 1.0)
    matrix, targets = reduce_rows(rows, block.compute_targets(NO_TERM_VALUES, 1.0))
    if _MIN_REDUCTION * matrix.nnz > rows.nnz:
        return term
    summands = tuple(
        LinearTerm(field, LinearMap.from_operator(matrix[:, layout.slices[name]]))
        for name, field in term.residual.fields.items()
    )
    residual = LinearExpr(summands, Constant(-targets), Coordinates(targets.shape))
    statistics = QuadraticTerm(residual, (build_identity(len(targets)),), (block.weight,))
    reduced = LoweredQuadraticTerm(statistics, multiplicity_index, layout, value_index)
    reduced.unreduced = term
    return reduced
