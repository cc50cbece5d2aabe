"""The description of a generated model, which both sides read. It holds only numbers and names."""

from dataclasses import dataclass

import numpy as np

from benchmarks.generality.design import Design

COEFFICIENT_SD = 2.0  # of the normal prior on the intercept and the regression coefficients
STUDENT_DF = 4.0


@dataclass(frozen=True)
class Parameter:
    """The value that simulated the data and, if it is learned, its NumPyro prior: a class name and arguments."""

    value: float
    prior: tuple | None = None


@dataclass(frozen=True)
class Component:
    """One field of the sum. Its parameters are ``<name>_sd`` and, by kind, ``<name>_length`` or ``<name>_rho``.

    Attributes
    ----------
    kind : {"near", "smooth", "bym2", "kernel"}
    order : int
        The order of "smooth".
    nu : float
        The ν of "kernel", which is infinite for the squared exponential.
    unit_sd : float
        The geometric mean sd of the intrinsic prior at weight 1.
    is_unit_sd_exact : bool
        If not, concept-bayes is given the weight and not the sd, so that the posteriors stay equal.
    median_variance : float
        The median eigenvalue of the prior covariance, from which the peer chooses its parameterization.
    row_indices : array, optional
        For a grouping factor, the level of each row.
    """

    name: str
    kind: str
    shape: tuple[int, ...]
    order: int = 1
    nu: float = np.inf
    unit_sd: float = 1.0
    is_unit_sd_exact: bool = True
    median_variance: float = 1.0
    row_indices: np.ndarray | None = None


@dataclass(frozen=True)
class Geometry:
    """The shape of the domain, with a graph's edges or the coordinates of scattered points."""

    shape: tuple[int, ...]
    edges: np.ndarray | None = None
    points: np.ndarray | None = None


@dataclass(frozen=True)
class ForwardMap:
    """The arrays of the forward map.

    Attributes
    ----------
    indices, weights : array, optional
        Row i of a sparse matrix has ``weights[i]`` at the flat indices ``indices[i]``.
    positions : array, optional
        The coordinates at which that matrix interpolates.
    psf : array, optional
        The blur along each axis.
    """

    indices: np.ndarray | None = None
    weights: np.ndarray | None = None
    positions: np.ndarray | None = None
    psf: np.ndarray | None = None


@dataclass(frozen=True)
class Problem:
    """y ~ likelihood(forward_map(sum of the components) + covariates @ coef).

    Attributes
    ----------
    covariates : array
        Of shape (row, column). The first column is the intercept, unless a component has a flat level.
    count_scale : float
        The exposure of counts, or the trials of binomial data.
    information : float
        The approximate Fisher information of all rows together about a constant added to the predictor.
    """

    design: Design
    geometry: Geometry
    components: tuple[Component, ...]
    parameters: dict[str, Parameter]
    forward_map: ForwardMap
    covariates: np.ndarray
    y: np.ndarray
    count_scale: float
    information: float

    @property
    def variable_names(self):
        """The learned parameters and the fields."""
        learned_names = [name for name, parameter in self.parameters.items() if parameter.prior]
        return learned_names + [each.name for each in self.components] + ["coef"] * bool(self.covariates.size)
