"""The general plan: HMC on θ and the fields together, in a transport that is fitted from gradients alone."""

import math
from functools import partial
from typing import Any

import numpy as np
from jax.tree_util import Partial

from concept_bayes.approximation.target import Target
from concept_bayes.inference.devices import find_accelerator, resolve_device
from concept_bayes.inference.kernel_cycle import may_be_nan
from concept_bayes.inference.options import SamplingOptions
from concept_bayes.inference.parameterizations.noncentered import NoncenteredParameterization, PositionDecoder
from concept_bayes.inference.plan import KernelName, Plan
from concept_bayes.inference.sampler import Sampler
from concept_bayes.inference.solver_costs import estimate_product_cost
from concept_bayes.inference.threads import run_in_background
from concept_bayes.inference.transport_pilot import TransportPilot, TransportTuning
from concept_bayes.linalg.axis_maps import AxisMap, get_basis_shape
from concept_bayes.linalg.compilation import Placement
from concept_bayes.lowering.ir import ModelIR
from concept_bayes.lowering.rounding_checks import check_data_resolution, check_log_density
from concept_bayes.mcmc.adaptation import StepSizeState
from concept_bayes.mcmc.batched_hmc import BatchedHmc
from concept_bayes.mcmc.joint_hmc import JointHmcKernel
from concept_bayes.mcmc.kernel import Kernel
from concept_bayes.mcmc.numpyro_nuts import NUMPYRO_WARMUP, NumPyroNutsKernel
from concept_bayes.mcmc.split_hmc import compute_loop_length
from concept_bayes.model.field import LinearExpr
from concept_bayes.model.likelihoods.observation import Observation
from concept_bayes.progress import report_progress
from concept_bayes.transport.affine import Transport, compute_potential, compute_residual_potential
from concept_bayes.transport.blocks import PriorBlock, TransportError, find_prior_blocks
from concept_bayes.transport.curvature import ModelDerivatives
from concept_bayes.transport.density import build_coefficient_model, build_data_inputs, is_theta_coupled
from concept_bayes.transport.fit import TransportFitter
from concept_bayes.transport.optimization import has_second_mode, optimize_transport

_RANDOM_STREAM = 12
_WARMUP_COUNT = 50  # The pilot has fitted all but each chain's step size.
_BLOCK_LENGTH, _MAX_BLOCK_ENTRIES = 50, 2**21

# Approximate seconds of one gradient on one core, as in `solver_costs`.
_CALL_SECONDS, _ELEMENT_SECONDS = 1e-5, 1e-8
_BATCHED_PRODUCT_SECONDS, _VECTOR_PRODUCT_SECONDS = (
    6e-11,
    2e-10,
)  # for each entry and column, with the adjoint

_MIN_BLOCK_SIZE, _MAX_BLOCK_SIZE = (
    256,
    1024,
)  # between them, the rotation may cost as much as the rest of a gradient
_MIN_OPTIMIZED_SECONDS = 6e-5  # Below it, the pilot's functions take longer to optimize than to run.
_FREE_DRAW_SECONDS = 6e-4  # Work of this much in each draw adds less to a default run than compiling does.
_DESCENT_SECONDS = 2e-4  # the sum of the gradient costs of all descents towards other modes
_DESCENT_COUNT_RANGE = (2, 24)
_MIN_FLOAT32_SECONDS = 4e-5  # A quicker gradient is dominated by overhead, and float32 does not shorten it.
_MIN_ACCELERATED_SECONDS = 4e-4  # From this, a GPU saves more than its longer compilation costs.
_CPU_BATCH_SIZE = (
    2  # Larger batches gain little, and leave fewer threads. XLA's products with one row are slow.
)
_MAX_ACCELERATOR_BATCH_ENTRIES = 2**25

_SECOND_MODE_PROBLEM = [
    "search",
    "The posterior of the fields has a second mode, and the chains sample only one.",
    "The fields",
    "Remove the ambiguity with a template or more data, or use a coarser grid, on which all modes can be searched for.",
]


def may_have_field_modes(ir: ModelIR) -> bool:
    """Whether a function of the user's, or a fuzzy OR, can give the fields several modes."""
    observations = [data for data in ir.nonconjugate_data if isinstance(data, Observation)]
    return bool(ir.product_terms) or any(
        data.link is None or not isinstance(data.predictors[0], LinearExpr) for data in observations
    )


class TransportPlanner:
    """Represents a model for the transport, which is quick, and fits it on demand.

    Parameters
    ----------
    target : Target
    options : SamplingOptions
    max_eigenbasis_size : int
        The largest block of the prior whose eigenvectors may be computed.

    Attributes
    ----------
    gradient_cost : float
        The estimated seconds of one gradient on one core.
    search_problems : list of list of str
        As in `Target`, once `fit_tuning` has run.

    Raises
    ------
    TransportError
        If the model has no such representation.
    """

    def __init__(self, target: Target, options: SamplingOptions, max_eigenbasis_size: int) -> None:
        self._target, self._options, ir = target, options, target.ir
        if any(param.is_discrete for param in ir.parameter_space.params):
            raise TransportError("a parameter is discrete")
        self.search_problems: list[list[str]] = []
        self._blocks = find_prior_blocks(ir, target.constraints, max_eigenbasis_size)
        self._model = build_coefficient_model(ir, self._blocks, target.constraints, target.beta)
        size = len(self._model.is_exact)
        row_count = sum(term.affine.size for term in ir.conjugate_terms)
        row_count += sum(
            expression.size for data in ir.nonconjugate_data for expression in data.expressions[:1]
        )
        cost = _CALL_SECONDS + _ELEMENT_SECONDS * (size + row_count) + estimate_product_cost(ir)
        cost += sum(map(_estimate_basis_cost, self._blocks))
        affordable_size = np.clip(
            math.sqrt(cost / _VECTOR_PRODUCT_SECONDS / 2), _MIN_BLOCK_SIZE, _MAX_BLOCK_SIZE
        )
        max_block_size = 64 * round(affordable_size / 64)
        # The information is spread evenly over the nodes of a large block, so rotating a few of them gains nothing.
        self._is_rotatable = np.repeat(
            [not block.basis.is_identity or block.basis.size <= max_block_size for block in self._blocks],
            [block.basis.size for block in self._blocks],
        )
        self._block_size = int(np.clip(self._is_rotatable.sum(), 1, max_block_size))
        self.gradient_cost = cost + _VECTOR_PRODUCT_SECONDS * self._block_size**2

    @property
    def has_competing_blocks(self) -> bool:
        """Whether a block with a learned strength is a difference from other fields, as in ``bym2``.

        The data then determine only a sum, whose split the strengths shift further than any fixed rotation follows.
        """
        return any(
            block.residual is not None
            and len(block.residual.fields) > 1
            and any(any(term.scalar_indices) for term in block.terms)
            for block in self._blocks
        )

    def _select_placement(self) -> Placement:
        device = None if self._options.device is None else resolve_device(self._options.device)
        if device is None and self.gradient_cost > _MIN_ACCELERATED_SECONDS:
            device = find_accelerator()
        return Placement(device, np.float32 if self.gradient_cost > _MIN_FLOAT32_SECONDS else np.float64)

    def _build_hmc(self, transport: Transport, placement: Placement) -> BatchedHmc:
        """A compiled sampler. It is in float64 if a forward model's callback cannot be traced in float32."""
        batch_size = _CPU_BATCH_SIZE
        max_entries = _MAX_BLOCK_ENTRIES // batch_size
        if placement.is_accelerated:
            batch_size = max(
                1, min(self._options.num_chains, _MAX_ACCELERATOR_BATCH_ENTRIES // transport.size)
            )
            max_entries = _MAX_ACCELERATOR_BATCH_ENTRIES // batch_size
        block_length = int(np.clip(max_entries // transport.size, 1, _BLOCK_LENGTH))
        potential = Partial(compute_residual_potential, self._model)
        hmc = BatchedHmc(potential, batch_size, block_length, self._target.parameter_count, placement)
        starts = [np.random.default_rng(0)], [np.zeros(transport.size)], [StepSizeState.start_at(1)]
        try:
            hmc.run_iterations(placement.transfer(transport), *starts, range(0), 1, False)
        except TypeError, ValueError:
            if placement.dtype == np.float64:
                raise
            return self._build_hmc(transport, placement._replace(dtype=np.float64))
        return hmc

    def fit_tuning(
        self, theta: np.ndarray | None, max_seconds: float, requires_one_mode: bool
    ) -> TransportTuning:
        """Fit a transport from ``theta``, or from the prior and ``init``, within an estimated time.

        A second mode of the fields raises `TransportError` if ``requires_one_mode``, and is otherwise recorded.
        """
        target, placement = self._target, self._select_placement()
        ir, rng = target.ir, target.create_rng(_RANDOM_STREAM)
        report_progress("fitting the transport")
        level = int(self.gradient_cost > _MIN_OPTIMIZED_SECONDS)
        derivatives = ModelDerivatives(self._model, build_data_inputs(ir), target.parameter_count, level)
        fitter = TransportFitter(
            derivatives,
            target.parameter_count,
            self._block_size,
            self._is_rotatable,
            is_theta_coupled(ir, self._blocks),
        )
        identity, self._decoder = fitter.build_identity(), PositionDecoder(self._model, placement, level)
        build_hmc = partial(self._build_hmc, identity)

        def compile_sampler() -> BatchedHmc:
            hmc = build_hmc(placement)
            run_in_background(
                self._decoder.decode, self._decoder.placement.transfer(identity), np.zeros((1, identity.size))
            )
            return hmc

        compilation = run_in_background(compile_sampler)
        location, prior_scale = target.prior_location_scale if target.parameter_count else np.zeros((2, 0))
        unit_level = np.concatenate([block.basis.apply_adjoint(1 - block.origin) for block in self._blocks])
        starts = (
            [theta]
            if theta is not None
            else [location, *(target.initial_thetas if self._options.init else ())]
        )
        fits = [optimize_transport(fitter, start, prior_scale, unit_level, rng) for start in starts]
        transport, potential = min(fits, key=lambda fit: fit[1])
        check_log_density(ir, -potential)
        descent_count = int(np.clip(_DESCENT_SECONDS / self.gradient_cost, *_DESCENT_COUNT_RANGE))
        if may_have_field_modes(ir) and has_second_mode(fitter, transport, descent_count, rng):
            if requires_one_mode:
                raise TransportError("the fields have several modes")
            self.search_problems.append(_SECOND_MODE_PROBLEM)
        report_progress("compiling")
        pilot = TransportPilot(
            fitter,
            transport,
            compilation.result(),
            build_hmc,
            lambda transport, positions: self._decoder.decode(
                self._decoder.placement.transfer(transport), positions
            ),
            rng,
            max_seconds / self.gradient_cost,
            _FREE_DRAW_SECONDS / self.gradient_cost,
        )
        report_progress("running pilot chains")
        tuning = pilot.run()
        check_data_resolution(ir, derivatives.evaluate(tuning.transport, np.zeros(identity.size)).params)
        return tuning

    def build_sampler(self, tuning: TransportTuning, reasons: list[str]) -> Sampler[np.ndarray]:
        target, transport, placement = self._target, tuning.transport, tuning.hmc.placement
        parameterization = NoncenteredParameterization(target.ir.logic, transport, self._decoder)
        target.search_problems += self.search_problems
        name: KernelName
        kernel: Kernel[np.ndarray, Any]
        if self._options.method == "nuts":
            potential = Partial(compute_potential, self._model, transport)
            kernel = NumPyroNutsKernel(potential, may_be_nan(target.ir), compute_loop_length(transport.size))
            name, warmup_count, placement = "numpyro_nuts", NUMPYRO_WARMUP, Placement()
        else:
            kernel = JointHmcKernel(
                tuning.hmc, transport, tuning.step_size, tuning.time_factor, tuning.thinning_factor
            )
            name, warmup_count = "joint_hmc", _WARMUP_COUNT
            if placement.dtype == np.float32:
                reasons.append(
                    "The trajectories run in float32, whose log density agreed with float64 in the pilot."
                )
            if tuning.thinning_factor > 1:
                reasons.append(
                    f"One draw is {tuning.thinning_factor} trajectories, because they are autocorrelated."
                )
        if placement.is_accelerated:
            cause = "it was requested" if self._options.device else "a gradient is costly"
            reasons.append(f"The chains run as one batch on {placement.device_name}, because {cause}.")
        reasons += [block.description for block in self._blocks if block.description]
        plan = Plan("spectral", "noncentered", (name,), "scan", tuple(reasons), placement.device_name)
        return Sampler(plan, parameterization, kernel, warmup_count, {"sample_stats_target": "posterior"})


def _estimate_basis_cost(block: PriorBlock) -> float:
    cost = 0.0
    for basis in block.basis.axis_bases:
        vector_count = block.basis.size / get_basis_shape(basis)[1]
        if isinstance(basis, AxisMap):
            cost += vector_count * basis.cost
        elif isinstance(basis, np.ndarray):
            cost += basis.size * (_VECTOR_PRODUCT_SECONDS + _BATCHED_PRODUCT_SECONDS * (vector_count - 1))
    if block.basis.is_flat is None:  # The terms are then applied as well.
        cost += _ELEMENT_SECONDS / 4 * sum(root.root.nnz for term in block.terms for root in term.blocks)
    return cost
