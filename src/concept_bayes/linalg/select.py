"""Solver selection. Every threshold that chooses between direct solvers is defined here.

The speed thresholds are crossover points on a CPU, and affect only the run time; the limits bound memory or
time. ``python -m benchmarks`` measures the effect of changing one.
"""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import numpy as np
from scipy import sparse

from concept_bayes.linalg.banded import BandedFactorizer
from concept_bayes.linalg.bordered import BorderedSolver, BorderPartition
from concept_bayes.linalg.cg import ConjugateGradientSolver
from concept_bayes.linalg.cholesky import CholeskySolver, solve_least_squares
from concept_bayes.linalg.corrected_factor import factorize_corrected
from concept_bayes.linalg.covariance import CovarianceSolver, CovarianceStructure
from concept_bayes.linalg.dense import DenseFactorizer
from concept_bayes.linalg.factor import (
    MAX_DENSE_GROUPS,
    CholeskyFactor,
    FactorError,
    Factorizer,
    PrecisionRoot,
)
from concept_bayes.linalg.kronecker import KroneckerSolver, KroneckerStructure
from concept_bayes.linalg.matrix_free import MatrixFreeSystem
from concept_bayes.linalg.operators import Matrix, to_dense
from concept_bayes.linalg.reduced import ReducedSolver, compute_constraint_null_basis
from concept_bayes.linalg.solver import SOLVER_NAMES, GaussianSolver, SolverName, SystemValues
from concept_bayes.linalg.sparse import SparseFactorizer
from concept_bayes.linalg.spectral import SpectralSolver

SMALL_SYSTEM_MAX_UNKNOWNS = 128
"""Speed: a dense factorization of this size takes 0.7 Mflop, comparable to the overhead of a sparse call."""

SMALL_SYSTEM_MAX_ROWS = 3 * SMALL_SYSTEM_MAX_UNKNOWNS
"""Speed: a small root with at most this many rows is stored dense, since SciPy's overhead would dominate."""

MAX_SPARSE_DENSITY = 0.05
"""Speed: above this ratio of upper-triangle entries to N², fill-in makes a sparse factor nearly dense."""

MAX_BANDWIDTH = 24
"""Speed: a banded factorization takes N · bandwidth² flops, and has none of CHOLMOD's overhead per call."""

DENSE_ROW_MIN_FRACTION = 0.25
"""A row with this fraction of non-zeros alone fills 1/16 of the precision, so it moves to the border."""

DENSE_COLUMN_MIN_ENTRIES = 4 * MAX_BANDWIDTH
DENSE_COLUMN_MIN_RATIO = 10
"""A column with that many entries, and this ratio to the median column, widens the band under any ordering."""

MAX_BORDER_SIZE = 128
"""Speed: the limit on dense rows, and on dense columns. Each adds a solve with the core to a factorization."""

MAX_DENSE_UNKNOWNS = 12_000
"""Memory: one float64 matrix of this size takes 1.2 GB, and a factorization needs several."""

MAX_DENSE_QR_WORK = 2e10
"""Time: the largest rows · N² for which the dense QR fallback is offered, about a second of BLAS."""

MAX_BANDED_QR_WORK = MAX_DENSE_QR_WORK / 20
"""Time: the same for rows · bandwidth². Givens rotations are scalar operations, and far slower than BLAS."""

SPECTRAL_MAX_UNKNOWNS = 600
SPECTRAL_MAX_UNKNOWNS_IF_DENSE = 2500
"""Speed: diagonalization takes O(N³) once and O(N²) per draw, which a dense alternative repays at larger N."""

SPECTRAL_MAX_ENTRIES = 2e7
"""Memory: diagonalization stores several dense copies of the root, of 160 MB each at this size."""

REDUCED_MAX_ENTRIES = 1e5
"""Speed: up to this size of a dense root, eliminating constraints once beats a border in each factorization."""

COVARIANCE_MAX_DENSE_UNKNOWNS = 400
"""Speed: up to this many unknowns outside the covariance conditions, the remaining system is stored dense."""

DATA_SPACE_MAX_ROW_RATIO = 2
"""Speed: data space takes O(rows³) and needs no covariance root, so it wins up to this many rows per unknown."""

KRONECKER_MAX_BANDWIDTH, KRONECKER_MAX_STATION_FRACTION = 256, 0.5
"""Speed: within these limits on the band of the stations, it beats a sparse factor of all steps of all nodes."""

KRONECKER_MAX_COUPLED_UNKNOWNS = 400
"""Speed: the same limit on the other unknowns that the stations' rows read. Each adds a solve with the band."""

MAX_DENSE_SLICE_SIZE = 400
"""Speed: up to this size, a dense factor of one slice solves for all steps at once faster than a sparse one."""

FULL_INVERSE_MAX_UNKNOWNS = 2500
"""Speed: marginal variances take one solve per unknown up to this size, and sparse selected inversion above it."""

_NO_INDICES = np.zeros(0, int)


def find_dense_rows(matrix: sparse.csr_array) -> np.ndarray:
    """A mask of the rows that would each make the precision dense."""
    return np.diff(matrix.indptr) > max(SMALL_SYSTEM_MAX_UNKNOWNS, DENSE_ROW_MIN_FRACTION * matrix.shape[1])


def build_solver(
    root: PrecisionRoot,
    constraints: Matrix | None = None,
    pivot_indices: np.ndarray = _NO_INDICES,
    condition_matrices: Sequence[sparse.csr_array] = (),
    solver: SolverName | None = None,
) -> GaussianSolver:
    """Analyze the structure of a system, and build its solver.

    The first of these that applies is selected:

    1. ``"covariance"`` if there is a covariance condition.
    2. ``"dense"`` if the system is small, or its precision is dense even without a border.
    3. ``"banded"`` if the core has a narrow band.
    4. ``"sparse"``.

    `specialize_solver` may then replace it by ``"spectral"``. ``"cg"`` is never selected here, since it pays
    only if the root is never formed; the planner chooses it from its cost model. ``"kronecker"`` comes from
    `build_kronecker_solver`.

    Parameters
    ----------
    root : PrecisionRoot
        The rows W of the precision.
    constraints : matrix, optional
        C in the constraints Cx = 0.
    pivot_indices : numpy.ndarray, optional
        Unknowns that, once fixed, leave the precision non-singular even without the constraints and the rows
        of `find_dense_rows`.
    condition_matrices : sequence of scipy.sparse.csr_array, optional
        The matrix E of each covariance condition Ex = mean + Ru.
    solver : SolverName, optional
        Forces a solver in place of the automatic selection.

    Raises
    ------
    ValueError
        If the forced solver cannot handle the structure, or a dense solver would exceed its size limit.
    """
    if constraints is None:
        constraints = np.zeros((0, root.size))
    if solver is not None:
        _check_forced_solver(solver, root, constraints.shape[0], len(condition_matrices))
    if condition_matrices:
        structure = CovarianceStructure(
            root, sparse.csr_array(constraints), pivot_indices, condition_matrices
        )
        return _build_covariance_solver(structure)
    if solver == "cg":
        return ConjugateGradientSolver(MatrixFreeSystem.from_root(root), reason=_describe_forced("cg", root))
    if solver == "spectral":
        return _specialize(_build_cholesky_solver(root, constraints, pivot_indices, None), None, solver)
    return _build_cholesky_solver(root, constraints, pivot_indices, solver)


def specialize_solver(
    base: GaussianSolver, reference: SystemValues, solver: SolverName | None = None
) -> GaussianSolver:
    """Return a solver that is faster than ``base`` over thousands of factorizations, or else ``base``.

    A small system with two groups of rows is diagonalized, and a small dense one has its constraints eliminated.

    Parameters
    ----------
    base : GaussianSolver
        The result of `build_solver`, or of an earlier call.
    reference : SystemValues
        Typical weights and targets.
    solver : SolverName, optional
        The name that was forced in `build_solver`. The result keeps it.
    """
    general = base.fallback if isinstance(base, SpectralSolver) else base
    general = general.unreduced if isinstance(general, ReducedSolver) else general
    if not isinstance(general, CholeskySolver) or solver in ("banded", "sparse"):
        return base
    if solver == "spectral" and not reference.weights.all():
        return base
    return _specialize(general, reference, solver)


def build_kronecker_solver(
    structure: KroneckerStructure, order: int, alternative: Literal["sparse", "rebuilt", "none"]
) -> KroneckerSolver | None:
    """Build the solver of a product whose chain has ``order`` lags, unless the ``alternative`` is faster.

    That is a sparse factor of the product, one whose pattern is rebuilt at each value of the parameters, or none.
    """
    (step_count, slice_size), stations = structure.shape, structure.stations
    chain_count = stations.count if alternative == "sparse" else slice_size
    bandwidth = chain_count * max(order, stations.lag_count)
    is_narrow = (
        bandwidth <= KRONECKER_MAX_BANDWIDTH
        and len(structure.coupled_columns) <= KRONECKER_MAX_COUPLED_UNKNOWNS
    )
    has_few_stations = stations.count <= KRONECKER_MAX_STATION_FRACTION * slice_size
    if not {"sparse": is_narrow and has_few_stations, "rebuilt": is_narrow, "none": True}[alternative]:
        return None
    reason = (
        f"The prior is a Kronecker product of {step_count:,} steps and {slice_size:,} nodes, which the other terms "
        f"read at {stations.count:,} stations, so its factor is banded and its cost is linear in the steps."
    )
    return KroneckerSolver(
        structure, build_solver, structure.other_size <= COVARIANCE_MAX_DENSE_UNKNOWNS, reason
    )


def build_slice_factorizer(root: PrecisionRoot) -> Factorizer:
    """Build the verified Cholesky factorization of the precision of one slice of a Kronecker product."""
    factorizer = DenseFactorizer(root) if root.size <= MAX_DENSE_SLICE_SIZE else SparseFactorizer(root)

    def factorize_slice(weights: np.ndarray) -> CholeskyFactor:
        factor = factorizer.factorize_precision(weights)
        solve_least_squares(factor, root, weights, np.zeros((0, root.row_count)))
        return factor

    return factorize_slice


def _check_forced_solver(
    solver: SolverName, root: PrecisionRoot, constraint_count: int, condition_count: int
) -> None:
    if solver not in SOLVER_NAMES:
        raise ValueError(f"Unknown solver={solver!r}. Choose from {', '.join(map(repr, SOLVER_NAMES))}.")
    if solver == "kronecker":
        raise _build_refusal(solver, "no field has a proper prior with kronecker= and no constraint")
    if condition_count and solver != "covariance":
        raise _build_refusal(solver, "a prior is given by its covariance, which needs solver='covariance'")
    if solver == "covariance" and not condition_count:
        raise _build_refusal(solver, "no prior is given by its covariance")
    if solver == "cg" and constraint_count:
        raise _build_refusal(solver, "it has constraints that are not coefficients of a basis")
    if solver == "spectral" and not _has_two_groups(root):
        weight_count = len(np.unique(root.groups))
        raise _build_refusal(solver, f"it needs exactly 2 distinct weights, and there are {weight_count}")
    if solver == "spectral" and root.row_count * root.size > MAX_DENSE_UNKNOWNS**2:
        raise _build_refusal(
            solver, f"its {root.row_count:,} × {root.size:,} root is too large to store dense"
        )


def _build_refusal(solver: SolverName, cause: str) -> ValueError:
    return ValueError(f"solver={solver!r} cannot handle this system: {cause}. Use the automatic selection.")


def _describe_forced(solver: SolverName, root: PrecisionRoot) -> str:
    return f"The {solver} solver was requested, for {root.size:,} unknowns."


def _has_two_groups(root: PrecisionRoot) -> bool:
    return root.group_count == 2 and len(np.unique(root.groups)) == 2


def _build_covariance_solver(structure: CovarianceStructure) -> CovarianceSolver:
    row_count = int(structure.is_coupled.sum())
    is_inner_dense = structure.other_size <= COVARIANCE_MAX_DENSE_UNKNOWNS
    has_few_rows = row_count <= DATA_SPACE_MAX_ROW_RATIO * structure.conditioned_size
    uses_data_space = structure.has_independent_conditions and has_few_rows and is_inner_dense
    reason = (
        f"The prior of {structure.conditioned_size:,} of the {structure.root.size:,} unknowns is given by a "
        f"covariance, and {row_count:,} rows depend on them."
    )
    return CovarianceSolver(structure, build_solver, uses_data_space, is_inner_dense, reason)


def _build_cholesky_solver(
    root: PrecisionRoot, constraints: Matrix, pivot_indices: np.ndarray, solver: SolverName | None
) -> CholeskySolver:
    if solver == "dense":
        return _build_dense_solver(root, constraints, pivot_indices, _describe_forced(solver, root))
    if solver is None and root.size <= SMALL_SYSTEM_MAX_UNKNOWNS:
        reason = (
            f"There are {root.size} unknowns, and dense algebra is fastest up to {SMALL_SYSTEM_MAX_UNKNOWNS}."
        )
        return _build_dense_solver(root, constraints, pivot_indices, reason)
    if solver is None and isinstance(root.matrix, np.ndarray):
        reason = f"The precision of the {root.size:,} unknowns is given by a dense matrix."
        return _build_dense_solver(root, constraints, pivot_indices, reason)

    matrix = sparse.csr_array(root.matrix)
    is_dense_row = find_dense_rows(matrix)
    if (dense_row_count := int(is_dense_row.sum())) > MAX_BORDER_SIZE:
        cause = f"{dense_row_count:,} rows are dense, and a border takes at most {MAX_BORDER_SIZE}"
        if solver is not None:
            raise _build_refusal(solver, cause)
        return _build_dense_solver(root, constraints, pivot_indices, f"With {root.size:,} unknowns, {cause}.")
    border_columns = np.union1d(find_dense_columns(matrix[~is_dense_row]), pivot_indices)
    partition = _partition_root(root, border_columns, is_dense_row, constraints)
    core = root if partition is None else partition.core
    entry_count = len(core.gram.row_indices)
    if solver is None and entry_count > MAX_SPARSE_DENSITY * root.size**2:
        reason = (
            f"The precision of the {root.size:,} unknowns has {entry_count:,} entries in its upper triangle, too "
            "many for a sparse factor."
        )
        return _build_dense_solver(root, constraints, pivot_indices, reason)
    return _build_structured_solver(root, partition, solver)


def find_dense_columns(matrix: sparse.csr_array) -> np.ndarray:
    """The indices of the dense columns, or none if a border cannot take them all."""
    entry_counts = np.bincount(matrix.indices, minlength=matrix.shape[1])
    threshold = max(DENSE_COLUMN_MIN_ENTRIES, DENSE_COLUMN_MIN_RATIO * np.median(entry_counts))
    columns = np.flatnonzero(entry_counts > threshold)
    return columns if len(columns) <= MAX_BORDER_SIZE else _NO_INDICES


def _partition_root(
    root: PrecisionRoot, border_columns: np.ndarray, is_dense_row: np.ndarray, constraints: Matrix
) -> BorderPartition | None:
    has_border = len(border_columns) or is_dense_row.any() or constraints.shape[0]
    return BorderPartition(root, border_columns, is_dense_row, constraints) if has_border else None


def _build_dense_solver(
    root: PrecisionRoot, constraints: Matrix, pivot_indices: np.ndarray, reason: str
) -> CholeskySolver:
    is_small = root.size <= SMALL_SYSTEM_MAX_UNKNOWNS and root.row_count <= SMALL_SYSTEM_MAX_ROWS
    if is_small and root.group_count <= MAX_DENSE_GROUPS:
        root = PrecisionRoot(to_dense(root.matrix), root.groups, root.group_count)
    partition = _partition_root(root, np.unique(pivot_indices), np.zeros(root.row_count, bool), constraints)
    core = root if partition is None else partition.core
    if core.size > MAX_DENSE_UNKNOWNS:
        raise ValueError(
            f"This model needs dense algebra on {core.size:,} unknowns, and the limit is {MAX_DENSE_UNKNOWNS:,}. "
            "Use a coarser grid, or sparse operators in place of dense ones."
        )
    factorizers: dict[str, Factorizer] = {
        "dense": DenseFactorizer(core).factorize_precision,
        **_build_dense_qr_fallback(core),
    }
    if partition is None:
        return CholeskySolver(root, factorizers, "dense", reason)
    return BorderedSolver(partition, factorizers, "dense", reason)


def _build_dense_qr_fallback(core: PrecisionRoot) -> dict[str, Factorizer]:
    is_affordable = core.row_count * core.size**2 < MAX_DENSE_QR_WORK
    return {"dense QR": DenseFactorizer(core).factorize_root} if is_affordable else {}


def _build_structured_solver(
    root: PrecisionRoot, partition: BorderPartition | None, solver: SolverName | None
) -> CholeskySolver:
    """The banded or the sparse solver."""
    core = root if partition is None else partition.core
    banded = BandedFactorizer(core)
    name: SolverName = solver or ("banded" if banded.bandwidth <= MAX_BANDWIDTH else "sparse")
    if solver == "banded" and banded.bandwidth * core.size > MAX_DENSE_UNKNOWNS**2:
        raise _build_refusal(
            solver, f"a band of width {banded.bandwidth:,} on {core.size:,} unknowns is too large"
        )
    factorizers: dict[str, Factorizer] = {
        name: banded.factorize_precision if name == "banded" else SparseFactorizer(core).factorize_precision
    }
    if name == "sparse":  # On a wide band, this is many times faster than QR.
        factorizers["corrected sparse"] = partial(factorize_corrected, core, factorizers[name])
    if core.row_count * banded.bandwidth**2 < MAX_BANDED_QR_WORK:
        factorizers["banded QR"] = banded.factorize_root
    else:
        factorizers |= _build_dense_qr_fallback(core)

    border_text = ""
    if partition is not None:
        border_text = f" outside a border of size {len(partition.columns) + len(partition.border_rows)}"
    reason = (
        f"The precision of the {root.size:,} unknowns is sparse with bandwidth {banded.bandwidth:,}{border_text}, "
        f"and a banded factor is fastest up to bandwidth {MAX_BANDWIDTH}."
        if solver is None
        else _describe_forced(solver, root)
    )
    if partition is None:
        return CholeskySolver(root, factorizers, name, reason)
    return BorderedSolver(partition, factorizers, name, reason)


def _specialize(
    general: CholeskySolver, reference: SystemValues | None, solver: SolverName | None
) -> GaussianSolver:
    root, is_dense = general.root, general.name == "dense"
    entry_count = root.row_count * root.size
    max_size = SPECTRAL_MAX_UNKNOWNS_IF_DENSE if is_dense else SPECTRAL_MAX_UNKNOWNS
    is_spectral = solver == "spectral" or (
        solver is None
        and _has_two_groups(root)
        and (reference is None or reference.weights.all())
        and root.size <= max_size
        and entry_count < SPECTRAL_MAX_ENTRIES
    )
    if general.constraints.shape[0]:
        if not (
            is_spectral
            or (is_dense and root.group_count <= MAX_DENSE_GROUPS and entry_count < REDUCED_MAX_ENTRIES)
        ):
            return general
        basis, log_determinant = compute_constraint_null_basis(to_dense(general.constraints))
        reduced_root = PrecisionRoot(root.matrix @ basis, root.groups, root.group_count)
        inner = _build_dense_solver(
            reduced_root, np.zeros((0, reduced_root.size)), _NO_INDICES, general.reason
        )
        return ReducedSolver(general, _specialize(inner, reference, solver), basis, log_determinant)
    if not is_spectral:
        return general
    reason = (
        f"The precision is a weighted sum of two fixed operators on {root.size:,} unknowns, and diagonalizing "
        f"them once is fastest up to {max_size:,}."
    )
    try:
        return SpectralSolver(
            general, reference, reason if solver is None else _describe_forced(solver, root)
        )
    except FactorError as error:
        if solver is None:
            return general
        raise _build_refusal(solver, str(error)) from error
