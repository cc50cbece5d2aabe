"""The level of a data set: the intercept of a small generalised linear model, fitted by Fisher scoring."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg
from scipy.special import expit

from concept_bayes.model.concept import DataConcept
from concept_bayes.model.defaults.data_scales import estimate_scale
from concept_bayes.model.expression import Constant
from concept_bayes.model.likelihoods.observation import Observation
from concept_bayes.model.likelihoods.point_process import PointProcessData
from concept_bayes.model.term import split_constant_factor

_MAX_VARIANCE_INFLATION = 1000.0  # above it, the nuisance columns can represent the level
_OUTLIER_THRESHOLD = 3.0  # in robust sds
_MIN_SIZE = 1e-299  # a smaller exposure is a placeholder for zero
_MAX_LOG_MEAN = 300  # prevents overflow in the first iterations
_MAX_ITERATIONS = 100
_MAX_STEP = 2.0  # on the scale of the link
_STEP_TOLERANCE = 1e-12  # on the scale of the link


class LevelFit(NamedTuple):
    """A level, its standard error and the scale of the data, all on the scale of the link."""

    level: float
    standard_error: float
    data_scale: float


@dataclass(frozen=True, eq=False)
class Response:
    """The response variable of a generalised linear model with a canonical link.

    Attributes
    ----------
    link : {"identity", "log", "logit"}
    values : numpy.ndarray
    sizes : numpy.ndarray
        The exposure or the number of trials of each value; 1 under the identity link.
    rows : numpy.ndarray
        The flat index in the predictor of each value.
    reference_rows : numpy.ndarray, optional
        For a contrast of two classes, the index of the reference class's score, which is subtracted.
    noise_sd : float, optional
        The noise level, if it is fixed.
    has_outliers : bool
    """

    link: str
    values: np.ndarray
    sizes: np.ndarray
    rows: np.ndarray
    reference_rows: np.ndarray | None = None
    noise_sd: float | None = None
    has_outliers: bool = False

    @classmethod
    def from_data(cls, data: DataConcept) -> Self | None:
        """The response of data without classes; None for a density, which has no level, or an unknown link."""
        if isinstance(data, PointProcessData) and not data.is_density:
            return cls("log", data.counts.ravel(), data.quadrature.ravel(), np.arange(data.counts.size))
        if not isinstance(data, Observation) or data.link is None:
            return None
        size, sd = data.size_argument, data.noise_sd
        # If an exposure has a learned factor, the constant factor carries the units.
        sizes = data.select_observed_values(1.0 if size is None else split_constant_factor(size)[0])
        noise_sd = float(np.nanmedian(sd.value)) if isinstance(sd, Constant) else None
        return cls(data.link, data.values, sizes, data.observed_indices, None, noise_sd, data.has_outliers)

    @classmethod
    def from_contrast(cls, data: Observation, category: int, reference: int) -> Self:
        """The Bernoulli response of the class ``category`` against ``reference``, at the rows of either."""
        is_either = np.isin(data.values, [category, reference])
        values = (data.values[is_either] == category).astype(float)
        row_starts = data.observed_indices[is_either] * len(data.classes or ())
        return cls("logit", values, np.ones(len(values)), row_starts + category, row_starts + reference)

    def select_rows(self, predictor: np.ndarray) -> np.ndarray:
        """The rows of a flat predictor that belong to the values, minus those of the reference class."""
        return predictor[self.rows] - (0 if self.reference_rows is None else predictor[self.reference_rows])

    def compute_link_values(self) -> np.ndarray:
        """The values on the scale of the link, with half a count added to keep them finite."""
        if self.link == "identity":
            return self.values
        denominators = self.sizes if self.link == "log" else self.sizes - self.values + 0.5
        with np.errstate(divide="ignore"):  # A node outside the window of a point pattern has the size zero.
            return np.log(self.values + 0.5) - np.log(denominators)

    def compute_moments(self, predictor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean of each value and its derivative in the predictor, which is the Fisher weight."""
        if self.link == "identity":
            return predictor, self.sizes
        if self.link == "log":
            mean = np.exp(np.minimum(predictor + np.log(self.sizes), _MAX_LOG_MEAN))
            return mean, mean
        return self.sizes * expit(predictor), self.sizes * expit(predictor) * expit(-predictor)


def fit_level(
    response: Response, column: np.ndarray, nuisance: np.ndarray, offset: np.ndarray
) -> LevelFit | None:
    """Fit the predictor ``level · column + nuisance @ b + offset``; return None if ``nuisance`` spans ``column``.

    All arguments have one row for each value of ``response``.
    """
    is_used = response.sizes > _MIN_SIZE
    residuals = (response.compute_link_values() - offset)[is_used]
    if not len(residuals):
        return None
    data_scale = estimate_scale(residuals, response.has_outliers)
    if response.has_outliers:
        is_used[is_used] = np.abs(residuals - np.median(residuals)) <= _OUTLIER_THRESHOLD * data_scale
    response = _add_pseudocount(
        replace(response, values=response.values[is_used], sizes=response.sizes[is_used])
    )
    column, nuisance, offset = column[is_used], nuisance[is_used], offset[is_used]
    norms = np.linalg.norm(nuisance, axis=0)
    basis = (
        linalg.orth(nuisance[:, norms > 0] / norms[norms > 0], rcond=1e-9) if norms.any() else nuisance[:, :0]
    )
    if column @ column >= _MAX_VARIANCE_INFLATION * (column @ column - np.sum((column @ basis) ** 2)):
        return None
    column_norm = np.linalg.norm(column)
    design = np.column_stack([column / column_norm, basis])
    coefficients = np.linalg.solve(design.T @ design, design.T @ (response.compute_link_values() - offset))
    for _ in range(_MAX_ITERATIONS):
        mean, weights = response.compute_moments(design @ coefficients + offset)
        covariance = np.linalg.pinv(design.T @ (weights[:, None] * design), hermitian=True)
        step = covariance @ (design.T @ (response.values - mean))
        if response.link == "identity" or (step_length := np.abs(design @ step).max()) < _STEP_TOLERANCE:
            break
        coefficients += step * min(1.0, _MAX_STEP / step_length)
    dispersion = (response.noise_sd or data_scale) if response.link == "identity" else 1.0
    standard_error = float(dispersion * np.sqrt(covariance[0, 0]) / column_norm)
    return LevelFit(float(coefficients[0] / column_norm), standard_error, data_scale)


def _add_pseudocount(response: Response) -> Response:
    """Half a count gives a finite level to counts that are all zero, and to trials that all succeed."""
    if response.link == "identity":
        return response
    pseudocounts = 0.5 * response.sizes / response.sizes.sum()
    if response.link == "logit" and (response.values == response.sizes).all():
        return replace(response, values=response.values - pseudocounts)
    return response if response.values.any() else replace(response, values=pseudocounts)
