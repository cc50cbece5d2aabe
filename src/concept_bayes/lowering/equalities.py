"""The `equal` concepts that become rows of the constraint matrix, and the check that all constraints agree."""

import numpy as np
from scipy import sparse

from concept_bayes.lowering.logic import OrGraph
from concept_bayes.model.concept import And
from concept_bayes.model.concepts.equality import Equal
from concept_bayes.model.constraints import ContradictionError, select_independent_rows
from concept_bayes.model.parameter_space import sample_parameters


def select_linear_constraints(logic: OrGraph) -> dict[int, Equal]:
    """Select, by leaf index, the concepts Cx = 0 that hold in every configuration. They need no term.

    Raises ValueError if the `equal` concepts outside the ORs contradict each other or a zero sum.
    """
    equalities = {
        index: leaf
        for index, leaf in enumerate(logic.leaves)
        if isinstance(leaf, Equal) and leaf.has_constant_matrix and () in logic.guards[index]
    }
    if not all(leaf.is_homogeneous for leaf in equalities.values()):
        _check_consistency(list(equalities.values()))
    return {index: leaf for index, leaf in equalities.items() if leaf.is_homogeneous}


def _check_consistency(equalities: list[Equal]) -> None:
    conjunction = And(tuple(equalities))
    fields = conjunction.fields
    zero_sums = sparse.block_diag([field.zero_sum_matrix for field in fields.values()], "csr")
    if len(equalities) == 1 and not zero_sums.shape[0]:
        return
    draws = sample_parameters(conjunction.params.values())
    matrix = sparse.vstack([zero_sums, *(leaf.build_matrix(fields) for leaf in equalities)], format="csr")
    targets = np.vstack([leaf.sample_targets(draws) for leaf in equalities])
    try:
        select_independent_rows(matrix, np.pad(targets, ((zero_sums.shape[0], 0), (0, 0))))
    except ContradictionError:
        headings = [leaf.format_heading() for leaf in equalities]
        headings += [f"sum_to_zero of {name!r}" for name, field in fields.items() if field.sum_to_zero]
        raise ValueError(
            f"No values of the fields satisfy all of these constraints: {'; '.join(headings)}. Remove one, or "
            "change its template."
        ) from None
