"""The terms of the intermediate representation that are not Gaussian in the unknowns."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from concept_bayes.domains.matrices import build_selection_matrix
from concept_bayes.linalg.operators import LinearMap, build_diagonal, build_identity
from concept_bayes.model.concept import DataConcept
from concept_bayes.model.expression import Expr, lift_function
from concept_bayes.model.field import Field, LinearExpr
from concept_bayes.model.likelihoods.observation import Observation
from concept_bayes.model.likelihoods.point_process import PointProcessData

type MapBuilder = Callable[[Expr], LinearMap]
"""Converts a linear expression to its map of the vector of unknowns."""


class EnergyTerm(Protocol):
    """A summand of the energy of any form: a `LikelihoodTerm`, or the `ProductTerm` of a fuzzy OR or distance."""

    @property
    def energy(self) -> Expr:
        """The summand, as a scalar expression of the fields and parameters."""


class RecessionCone(NamedTuple):
    """The directions v along which a likelihood never decreases: ``equalities @ v = 0``, ``inequalities @ v ≤ 0``.

    A flat prior along one of them makes the posterior improper, as under separation (Albert and Anderson, 1984).
    """

    equalities: LinearMap
    inequalities: LinearMap


def _select_rows(linear_map: LinearMap, mask: np.ndarray) -> LinearMap:
    return LinearMap.from_operator(build_selection_matrix(np.flatnonzero(mask), len(mask))) @ linear_map


@dataclass(frozen=True, eq=False)
class LikelihoodTerm:
    """The negative log likelihood of a data set that is not conjugate.

    Attributes
    ----------
    data : DataConcept
        The data set.
    """

    data: DataConcept

    @cached_property
    def energy(self) -> Expr:
        return lift_function(_negate_sum, self._build_log_likelihood())

    def _build_log_likelihood(self) -> Expr:
        return self.data.log_likelihood

    @property
    def shift_invariant_predictor(self) -> Expr | None:
        """The predictor, if the likelihood depends on its differences only."""
        return None

    @property
    def has_recession_cone(self) -> bool:
        """Whether `build_recession_cone` applies. Otherwise the likelihood decays along all that it reads."""
        return False

    def build_recession_cone(self, build_map: MapBuilder) -> RecessionCone:
        raise NotImplementedError


def _negate_sum(values: jax.Array) -> jax.Array:
    return -jnp.sum(values)


@dataclass(frozen=True, eq=False)
class ObservationTerm(LikelihoodTerm):
    """The likelihood of observed values under a family."""

    data: Observation

    @property
    def _predictor(self) -> Expr:
        return self.data.select_observed(self.data.predictors[0])

    @property
    def shift_invariant_predictor(self) -> Expr | None:
        return None if self.data.classes is None else self._predictor

    @property
    def has_recession_cone(self) -> bool:
        likelihood = self.data.likelihood
        is_discrete = likelihood.is_count or likelihood.has_classes
        has_monotone_tails = is_discrete and likelihood.link in ("log", "logit")
        return has_monotone_tails and isinstance(self.data.expressions[0], LinearExpr)

    def build_recession_cone(self, build_map: MapBuilder) -> RecessionCone:
        data, linear_map, y = self.data, build_map(self._predictor), self.data.values
        if data.classes is not None:
            # No class's predictor may increase relative to that of the observed class.
            class_count = len(data.classes)
            observed_rows = np.repeat(np.arange(len(y)) * class_count + y.astype(int), class_count)
            row_count = len(observed_rows)
            contrasts = build_identity(row_count) - build_selection_matrix(observed_rows, row_count)
            no_rows = _select_rows(linear_map, np.zeros(row_count, bool))
            return RecessionCone(no_rows, LinearMap.from_operator(contrasts) @ linear_map)
        # The predictor of a zero may only decrease, that of a count at its bound only increase.
        signs = (y == 0).astype(float) - (y == data.upper_bounds)
        is_interior = (y > 0) & (y < data.upper_bounds)
        return RecessionCone(
            _select_rows(linear_map, is_interior), LinearMap.from_operator(build_diagonal(signs)) @ linear_map
        )


@dataclass(frozen=True, eq=False)
class PointProcessTerm(LikelihoodTerm):
    """The likelihood of positions, as Poisson counts on the nodes.

    Attributes
    ----------
    level_field : Field or None
        For a density, an auxiliary log intensity under a flat prior. Integrating it out restores the density's
        normalizer: the multinomial-Poisson transformation (Baker, 1994).
    """

    data: PointProcessData
    level_field: Field | None

    @property
    def _log_intensity(self) -> Expr:
        return self.data.e if self.level_field is None else self.data.e + self.level_field[0]

    def _build_log_likelihood(self) -> Expr:
        return self.data.build_count_log_likelihood(self._log_intensity)

    @property
    def shift_invariant_predictor(self) -> Expr | None:
        return self.data.e if self.data.is_density else None

    @property
    def has_recession_cone(self) -> bool:
        return True

    def build_recession_cone(self, build_map: MapBuilder) -> RecessionCone:
        linear_map, counts = build_map(self._log_intensity), self.data.counts.ravel()
        return RecessionCone(_select_rows(linear_map, counts > 0), _select_rows(linear_map, counts == 0))
