"""The protocol that every Gaussian solver implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np

from concept_bayes.linalg.covariance_roots import UnitCovariance
from concept_bayes.linalg.factor import CholeskyFactor
from concept_bayes.linalg.gaussian import GaussianFactor, WhitenedGaussian

type SolverName = Literal["dense", "banded", "sparse", "spectral", "covariance", "kronecker", "cg"]

SOLVER_NAMES: tuple[SolverName, ...] = get_args(SolverName.__value__)


class CovarianceCondition(NamedTuple):
    """The right-hand side of a condition Ex = mean + Ru, with u standard normal.

    The root R satisfies RRᵀ = variance · covariance.
    """

    mean: np.ndarray
    covariance: UnitCovariance
    variance: float


class KroneckerValues(NamedTuple):
    """The prior of a Kronecker product of a Markov chain and a Gaussian on one slice.

    Attributes
    ----------
    mean : numpy.ndarray
        The mean, step by step.
    coefficients, precisions : numpy.ndarray
        The chain, as in `concept_bayes.linalg.innovations`.
    slice_prior : UnitCovariance or CholeskyFactor
        The covariance of a slice, and then the prior is normalized as a `CovarianceCondition` is; or the factor of
        its precision, and then the prior counts as rows.
    """

    mean: np.ndarray
    coefficients: np.ndarray
    precisions: np.ndarray
    slice_prior: UnitCovariance | CholeskyFactor


class SystemValues(NamedTuple):
    """The numerical values of a system, which change while its structure is fixed.

    Attributes
    ----------
    weights : numpy.ndarray
        w, with one weight per group of rows. A solver that `supports_batching` also accepts the shape
        ``(batch_size, group_count)``.
    targets : numpy.ndarray
        b, with one target per row.
    conditions : sequence of CovarianceCondition
        One for each condition matrix that the solver was built with.
    product : KroneckerValues or None
        The further prior that the solver ``"kronecker"`` needs.
    """

    weights: np.ndarray
    targets: np.ndarray
    conditions: Sequence[CovarianceCondition] = ()
    product: KroneckerValues | None = None


class GaussianSolver(ABC):
    """A solver for the densities exp(−½‖√w (Wx − b)‖²) δ(Cx) that have the same W and C.

    A solver is built once, by symbolic analysis of the structure (see `select.build_solver`). `factorize`
    then does the numerical work for each set of weights w and targets b.

    Attributes
    ----------
    name : SolverName
        The kind of solver.
    reason : str
        One sentence that states why it was selected. It depends only on the structure.
    has_log_determinant : bool
        Whether its factors define `GaussianFactor.log_normalizer`.
    supports_batching : bool
        Whether `factorize` accepts a matrix of weights. `GaussianFactor.log_normalizer` then has one entry,
        and `GaussianFactor.draw_sample` takes one column of noise, per row of weights.
    """

    name: SolverName
    reason: str
    has_log_determinant = True
    supports_batching = False

    @abstractmethod
    def factorize(self, values: SystemValues) -> GaussianFactor:
        """Factorize the precision.

        Parameters
        ----------
        values : SystemValues
            The weights, targets and covariance conditions.

        Returns
        -------
        GaussianFactor
            The Gaussian that they define.

        Raises
        ------
        FactorError
            If the Gaussian is improper, or no factorization passes its accuracy check.
        """

    def factorize_whitened(self, values: SystemValues) -> WhitenedGaussian:
        """`factorize`, by a method whose noise can serve as a sampler's coordinates."""
        factor = self.factorize(values)
        if not isinstance(factor, WhitenedGaussian):
            raise ValueError(f"solver={self.name!r} has no whitening transform. Use a direct solver.")
        return factor
