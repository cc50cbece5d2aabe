"""The Gaussian for the fields given θ, and the posterior density in the coordinates z that whiten it.

With Gaussian data and quadratic concepts it is the exact conditional posterior. Otherwise Gaussian sites replace the
other terms, and it defines only the coordinates: the density of z is always that of the model itself.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jax.tree_util import Partial

from concept_bayes.approximation.budget import charge_factorizations
from concept_bayes.approximation.target import ModePartition, ParameterPoint, Target
from concept_bayes.linalg.factor import FactorError
from concept_bayes.linalg.gaussian import LOG_2PI, GaussianFactor, WhitenedGaussian
from concept_bayes.linalg.solver import GaussianSolver
from concept_bayes.lowering.assembly import Assembly, PseudoObservations
from concept_bayes.lowering.normalizer import PriorNormalizer
from concept_bayes.lowering.term_values import TermValues

_MAX_CACHED_THETAS = 4096  # many batches for each chain that may run at once


class PotentialArguments(NamedTuple):
    """The arguments of `compute_potential` between the energy and z."""

    transform: Partial
    term_values: TermValues
    multiplicities: np.ndarray
    beta: float
    mode_partition: ModePartition | None


@dataclass(frozen=True, eq=False)
class FactoredConditional:
    """A `ConditionalGaussian`, factorized at one θ and one configuration.

    Attributes
    ----------
    conditional : ConditionalGaussian
        Its source.
    parameters : ParameterPoint
        The value of θ.
    configuration, term_multiplicities : numpy.ndarray
        The label of each OR, and how often each term occurs under those labels.
    gaussian : GaussianFactor
        The factorized Gaussian.
    log_parameter_terms : float
        The terms of the log posterior that do not depend on the fields.
    """

    conditional: ConditionalGaussian
    parameters: ParameterPoint
    configuration: np.ndarray
    term_multiplicities: np.ndarray
    gaussian: GaussianFactor
    log_parameter_terms: float

    @property
    def theta(self) -> np.ndarray:
        return self.parameters.theta

    @property
    def solver(self) -> GaussianSolver:
        """The backend that factorizes the conditional at this point, with its ``name`` and ``reason``."""
        return self.conditional.assembly.get_solver(self.parameters.term_values, self.term_multiplicities)

    @property
    def _whitened_gaussian(self) -> WhitenedGaussian:
        assert isinstance(self.gaussian, WhitenedGaussian), (
            "z needs a ConditionalGaussian with is_whitened=True"
        )
        return self.gaussian

    @cached_property
    def potential_arguments(self) -> PotentialArguments:
        target = self.conditional.target
        return PotentialArguments(
            self._whitened_gaussian.to_jax_function(),
            target.select_energy_values(self.parameters.term_values),
            self.term_multiplicities,
            target.beta,
            self.conditional.mode_partition,
        )

    def compute_log_density(self, z: np.ndarray | None) -> float:
        """The unnormalized log posterior of θ and the configuration.

        If ``z`` is None, the fields are integrated out. Otherwise the result is the joint density with ``z``, divided
        by N(z; 0, I). Entries of ``z`` beyond the Gaussian's ``noise_size`` are ignored.
        """
        if z is None:
            return self.log_parameter_terms + self.gaussian.log_normalizer
        z = z[: self.gaussian.noise_size]
        potential = self.conditional.target.potential(*self.potential_arguments, z)
        return self.compute_log_density_from_potential(z, float(potential))

    def compute_log_density_from_potential(self, z: np.ndarray, potential: float) -> float:
        """`compute_log_density`, given the value of `compute_potential` at ``z``."""
        log_jacobian = self._whitened_gaussian.log_jacobian
        return self.log_parameter_terms + log_jacobian + 0.5 * (z @ z + len(z) * LOG_2PI) - potential


class ConditionalGaussian:
    """The Gaussian for the fields as a function of θ. Its sparsity structure is analyzed once.

    Parameters
    ----------
    target : Target
        The posterior.
    configuration : numpy.ndarray or None
        The label of each OR. If None, each call of `factorize` supplies them.
    is_whitened : bool
        Whether every factor must be a `WhitenedGaussian`, so that z can serve as coordinates.
    sites : PseudoObservations, optional
        The Gaussian sites that replace the non-quadratic terms.
    normalizer : PriorNormalizer, optional
        The normalizer of the prior in this configuration, if it has already been built.

    Attributes
    ----------
    mode_partition : ModePartition or None
        Where the fields have several modes in this configuration, the part of their space that this Gaussian covers.
    """

    def __init__(
        self,
        target: Target,
        configuration: np.ndarray | None,
        is_whitened: bool,
        sites: PseudoObservations | None = None,
        normalizer: PriorNormalizer | None = None,
    ) -> None:
        ir = target.ir
        self.target, self.configuration, self.is_whitened = target, configuration, is_whitened
        self.term_multiplicities = (
            ir.fixed_multiplicities if configuration is None else ir.compute_multiplicities(configuration)
        )
        self.assembly = Assembly(
            ir.layout,
            ir.gaussian_terms,
            self.term_multiplicities,
            target.constraints,
            pseudo_observations=sites,
            solver=target.solver_name,
        )
        self.normalizer = normalizer or ir.build_normalizer(
            self.term_multiplicities,
            target.prior_null_space.basis,
            target.reference_parameters.term_values,
            target.beta,
        )
        self.mode_partition: ModePartition | None = None
        self._scalars_by_theta: dict[bytes, np.ndarray] = {}

    def with_sites(self, sites: PseudoObservations) -> ConditionalGaussian:
        """A whitened Gaussian for the same configuration, with ``sites`` in place of any current ones."""
        return ConditionalGaussian(self.target, self.configuration, True, sites, self.normalizer)

    @cached_property
    def _log_configuration_terms(self) -> float:
        """The terms of the log posterior that depend only on a fixed configuration; omitted if it is the only one."""
        if self.configuration is None or len(self.target.configurations or ()) == 1:
            return 0.0
        return self.target.ir.logic.compute_log_prior(self.configuration) - self.normalizer.constant

    def _compute_log_parameter_terms(
        self, parameters: ParameterPoint, multiplicities: np.ndarray | None = None
    ) -> float | np.ndarray:
        log_terms = self.target.compute_log_parameter_terms(parameters, self.normalizer, multiplicities)
        return self._log_configuration_terms + log_terms

    def prepare_diagonalization(self, parameters: ParameterPoint) -> None:
        """Diagonalize the precision where possible, which pays off over thousands of calls near ``parameters``."""
        self.assembly.prepare_diagonalization(parameters.term_values, self.target.beta)
        self.normalizer.prepare_diagonalization(parameters.term_values)

    @property
    def supports_batching(self) -> bool:
        """Whether `evaluate_batch` applies: θ sets only the two weights of an exact, diagonalized Gaussian."""
        ir = self.target.ir
        is_closed_form = self.normalizer.is_closed_form and not ir.value_index.arrays
        return is_closed_form and ir.is_gaussian and self.assembly.supports_batching

    def evaluate_batch(self, thetas: np.ndarray) -> tuple[np.ndarray, GaussianFactor]:
        """The log marginal posteriors and the batched Gaussian of one batch of θ. May raise `FactorError`."""
        charge_factorizations()  # a batch in a diagonal basis costs less than one factorization
        parameters = self.target.evaluate_batch(thetas)
        if len(self._scalars_by_theta) > _MAX_CACHED_THETAS:
            self._scalars_by_theta = {}
        self._scalars_by_theta.update(
            zip(map(np.ndarray.tobytes, thetas), parameters.term_values.scalars, strict=True)
        )
        gaussians = self.assembly.build_gaussian(parameters.term_values, self.target.beta)
        return np.asarray(self._compute_log_parameter_terms(parameters) + gaussians.log_normalizer), gaussians

    def build_batch_gaussian(self, thetas: np.ndarray) -> GaussianFactor:
        """The Gaussian of `evaluate_batch`, from the weights that it has cached if it has those of all ``thetas``."""
        rows = [self._scalars_by_theta.get(theta.tobytes()) for theta in thetas]
        if any(row is None for row in rows):
            return self.evaluate_batch(thetas)[1]
        return self.assembly.build_gaussian(TermValues({}, np.array(rows), []), self.target.beta)

    def factorize(
        self, parameters: ParameterPoint, configuration: np.ndarray | None = None
    ) -> FactoredConditional:
        """Factorize at ``parameters``. ``configuration`` is used only if none is fixed. May raise `FactorError`."""
        ir = self.target.ir
        if not parameters.is_valid:
            raise FactorError("a weight is negative or not finite")
        charge_factorizations()
        log_prior, multiplicities = 0.0, None
        if self.configuration is not None:
            configuration = self.configuration
        else:
            assert configuration is not None
            log_prior = ir.logic.compute_log_prior(configuration)
            multiplicities = ir.compute_multiplicities(configuration)
        build_gaussian = (
            self.assembly.build_whitened_gaussian if self.is_whitened else self.assembly.build_gaussian
        )
        gaussian = build_gaussian(parameters.term_values, self.target.beta, multiplicities)
        return FactoredConditional(
            self,
            parameters,
            configuration,
            self.term_multiplicities if multiplicities is None else multiplicities,
            gaussian,
            float(log_prior + self._compute_log_parameter_terms(parameters, multiplicities)),
        )
