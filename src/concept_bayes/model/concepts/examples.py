"""The concept of resembling examples, through their mean and their shrunk covariance."""

from typing import Literal

import numpy as np
import xarray as xr
from scipy import linalg, sparse

from concept_bayes.domains import Grid
from concept_bayes.domains.alignment import is_labeled
from concept_bayes.domains.values import is_number
from concept_bayes.linalg.operators import build_identity
from concept_bayes.model.checks import as_finite_array
from concept_bayes.model.concepts.quadratic import (
    AxisModel,
    QuadraticConcept,
    support_kronecker,
    validate_arguments,
)
from concept_bayes.model.coordinates import Coordinates
from concept_bayes.model.expression import Constant, Expr, Operand
from concept_bayes.model.field import Field, as_linear
from concept_bayes.model.term import CovarianceTerm, QuadraticTerm, Term, build_quadratic_term
from concept_bayes.model.types import ArrayInput
from concept_bayes.registry import register

_MAX_DENSE_ROOT_SIZE = 256  # above it, an auxiliary field of scores keeps the operator sparse


@support_kronecker
def from_examples(
    e: Expr,
    examples: ArrayInput,
    shrinkage: float | Literal["auto"] = "auto",
    *,
    weight: Operand | None = None,
    sd: Operand | None = None,
    name: str | None = None,
    kronecker: AxisModel | None = None,
) -> QuadraticConcept:
    """State that ``e`` resembles examples: d² = w (e − t)ᵀ [(1 − α) S + α (tr S / p) I]⁻¹ (e − t).

    Parameters
    ----------
    e : Expr
        A field or a region of one, with p values.
    examples : array
        Two or more, along the first axis. t is their mean, and S their covariance, with their number as divisor.
    shrinkage : "auto" or float
        α, from 0 to 1. "auto" is the estimate of Ledoit and Wolf (2004), kept above zero.
    weight : number or Param, optional
        w, which is 1 unless it or ``sd`` is given.
    sd : number or Param, optional
        The geometric mean of the marginal sds of e − t, instead of ``weight``.
    name : str, optional
        The name of the concept in messages and results.
    kronecker : AR1, RandomWalk or Independent, optional
        The model of one axis of ``e``. The examples then describe one slice along it.

    Returns
    -------
    Concept
        The prior, whose energy is d²/2.

    Examples
    --------
    >>> import concept_bayes as cb
    >>> from_examples(cb.Field("h", cb.Grid(x=2)), [[0, 1], [2, 1], [1, 4]]).energy({"h": [1, 2]})
    0.0
    """
    values = _align_examples(examples, as_linear(e, "from_examples()").coordinates)
    if not (0 <= float(shrinkage) <= 1 if is_number(shrinkage) else str(shrinkage) == "auto"):
        raise ValueError(f"shrinkage must be 'auto' or a number from 0 to 1, but is {shrinkage!r}.")
    if not np.ptp(values, axis=0).any():
        raise ValueError(
            "The examples are all the same, so their covariance is zero. Use near(e, template, sd=...)."
        )
    centered = values - values.mean(0)
    # LAPACK is several times quicker on a tall matrix, and there are seldom more examples than values.
    directions, sds, _ = linalg.svd(centered.T / np.sqrt(len(values)), full_matrices=False)
    alpha = _estimate_shrinkage(centered, sds**2) if shrinkage == "auto" else float(shrinkage)
    is_nonzero = (sds > 1e-12 * sds[0]) & (alpha < 1)
    return Examples(
        **validate_arguments("from_examples", e, values.mean(0), weight, sd, name),
        loadings=directions[:, is_nonzero] * sds[is_nonzero] * np.sqrt(1 - alpha),
        nugget=alpha * float((sds**2).sum()) / values.shape[1],
        shrinkage=alpha,
    )


def _align_examples(examples: ArrayInput, coordinates: Coordinates) -> np.ndarray:
    """Return one flattened example in each row, in the order of ``coordinates``."""
    if isinstance(examples, xr.DataArray) and coordinates.full_domain is not None:
        examples = list(examples.transpose(..., *coordinates.full_domain.dims))
    if isinstance(examples, list | tuple):
        examples = [coordinates.align(item, "An example") if is_labeled(item) else item for item in examples]
    elif np.ndim(examples) == 2:
        examples = coordinates.align_matrix(examples, "The table of examples")
    else:
        examples = coordinates.align_labels(examples, "The array of examples")
    values = as_finite_array(examples, "The examples")
    if values.shape[1:] not in (coordinates.shape, (coordinates.size,)) or len(values) < 2:
        raise ValueError(
            f"from_examples() needs two or more examples of shape {coordinates.shape}, but got an array of "
            f"shape {values.shape}."
        )
    return values.reshape(len(values), -1)


def _estimate_shrinkage(centered: np.ndarray, eigenvalues: np.ndarray) -> float:
    """Compute the Ledoit–Wolf estimate from the eigenvalues of S, so that S itself is never formed."""
    count, size = centered.shape
    dispersion = (eigenvalues**2).sum() - eigenvalues.sum() ** 2 / size
    sampling_error = (((centered**2).sum(1) ** 2).mean() - (eigenvalues**2).sum()) / count
    estimate = min(sampling_error / dispersion, 1.0) if dispersion > 0 else 1.0
    return estimate if estimate > 1e-10 else 1 / count  # two examples give zero, and so a singular covariance


@register("Examples", attributes={"floor": "nugget"}, factory=from_examples)
class Examples(QuadraticConcept):
    """The covariance ``loadings @ loadings.T + nugget · I``, where the loadings are orthogonal columns."""

    loadings: np.ndarray
    nugget: float
    shrinkage: float

    kind, meaning = "from_examples", "e is like the examples, whose mean is t and whose covariance is S"
    formula = "d² = weight · (e − t)ᵀ [(1 − α) S + α (tr S / p) I]⁻¹ (e − t)"
    learns_sd = False

    def build_terms(self, prefix: str) -> list[Term]:
        size, rank = self.loadings.shape
        weight = self.precision
        if self.sd is not None:
            variances = (self.loadings**2).sum(1) + self.nugget
            weight = weight * np.exp(np.log(variances[variances > 0]).mean())
        if not self.nugget:
            return [CovarianceTerm(self.residual, Constant(self.loadings @ self.loadings.T), weight)]
        if size <= max(_MAX_DENSE_ROOT_SIZE, 2 * rank):  # the symmetric inverse square root
            eigenvalues = (self.loadings**2).sum(0)
            factors = (1 - np.sqrt(self.nugget / (self.nugget + eigenvalues))) / eigenvalues
            root = (np.eye(size) - (self.loadings * factors) @ self.loadings.T) / np.sqrt(self.nugget)
            return [build_quadratic_term(self.residual, sparse.csr_array(root), weight)]
        if not rank:
            return [build_quadratic_term(self.residual, build_identity(size), weight / self.nugget)]
        scores = Field(f"{prefix}_scores", Grid(component=rank))
        remainder = as_linear(self.residual - scores.transform(self.loadings, self.e.coordinates), self.kind)
        return [
            QuadraticTerm(remainder, (build_identity(size) / np.sqrt(self.nugget),), (weight,)),
            QuadraticTerm(scores, (build_identity(rank),), (weight,)),
        ]
