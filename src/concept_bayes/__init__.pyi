from .calibration import calibrate
from .domains import Domain, Graph, Grid, Labels, Points, Spectrum
from .domains.mesh import Mesh
from .domains.product import Product
from .inference.modes import modes
from .model.complexity_priors import pc_bym2, pc_length
from .model.concept import Concept, either
from .model.concepts.areal import bym2, car, leroux
from .model.concepts.autoregression import ar
from .model.concepts.basic import near, periodic, smooth
from .model.concepts.equality import equal
from .model.concepts.examples import from_examples
from .model.concepts.fuzzy import distance, fuzzy_or
from .model.concepts.kernels import KernelConcept, kernel
from .model.concepts.matrix import concept
from .model.concepts.quadratic import QuadraticConcept, SquareRootConcept
from .model.concepts.stationary import StationaryKernel, matern, rbf
from .model.concepts.temporal import AR1, Independent, RandomWalk
from .model.expression import Expr, Param
from .model.field import Field
from .model.likelihoods.likelihood import Likelihood
from .model.likelihoods.observation import observe
from .model.likelihoods.point_process import observe_density, observe_points
from .model.operations import apply, matmul
from .model.priors import pc_sd
from .model.regression import linear, step
from .registry import register
from .results.loading import load
from .results.posterior import Posterior
from .sampling import sample, sample_prior
from .sweeping import sweep

__all__ = [
    "AR1",
    "Concept",
    "Domain",
    "Expr",
    "Field",
    "Graph",
    "Grid",
    "Independent",
    "KernelConcept",
    "Labels",
    "Likelihood",
    "Mesh",
    "Param",
    "Points",
    "Posterior",
    "Product",
    "QuadraticConcept",
    "RandomWalk",
    "Spectrum",
    "SquareRootConcept",
    "StationaryKernel",
    "apply",
    "ar",
    "bym2",
    "calibrate",
    "car",
    "concept",
    "distance",
    "either",
    "equal",
    "from_examples",
    "fuzzy_or",
    "kernel",
    "leroux",
    "linear",
    "load",
    "matern",
    "matmul",
    "modes",
    "near",
    "observe",
    "observe_density",
    "observe_points",
    "pc_bym2",
    "pc_length",
    "pc_sd",
    "periodic",
    "rbf",
    "register",
    "sample",
    "sample_prior",
    "smooth",
    "step",
    "sweep",
]
