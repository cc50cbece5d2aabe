"""Every solver agrees with the dense NumPy oracle."""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import oracle
import pytest
from jax.tree_util import Partial
from scipy import linalg, sparse

from concept_bayes.linalg.banded import BandedFactorizer
from concept_bayes.linalg.bordered import BorderedSolver, BorderPartition
from concept_bayes.linalg.cg import DRAW_TOLERANCE, MEAN_TOLERANCE, ConjugateGradientSolver, ConvergenceError
from concept_bayes.linalg.cholesky import CholeskySolver
from concept_bayes.linalg.compilation import CompiledFunction
from concept_bayes.linalg.covariance import DataSpaceGaussian, NoncenteredGaussian
from concept_bayes.linalg.covariance_roots import UnitCovariance
from concept_bayes.linalg.dense import DenseFactorizer
from concept_bayes.linalg.factor import FactorError, PrecisionRoot
from concept_bayes.linalg.generalized_eigen import diagonalize_grams, diagonalize_roots
from concept_bayes.linalg.matrix_free import MatrixFreeSystem
from concept_bayes.linalg.select import build_solver, specialize_solver
from concept_bayes.linalg.solver import SOLVER_NAMES, CovarianceCondition, SystemValues
from concept_bayes.linalg.sparse import SparseFactorizer

SIZE = 24
IDENTITY = np.eye(SIZE)
LOG_2PI = np.log(2 * np.pi)
FACTORIZERS = {
    "dense": lambda root: DenseFactorizer(root).factorize_precision,
    "dense QR": lambda root: DenseFactorizer(root).factorize_root,
    "banded": lambda root: BandedFactorizer(root).factorize_precision,
    "banded QR": lambda root: BandedFactorizer(root).factorize_root,
    "sparse": lambda root: SparseFactorizer(root).factorize_precision,
}


class System(NamedTuple):
    root: PrecisionRoot
    weights: np.ndarray
    targets: np.ndarray
    constraints: np.ndarray | None = None

    @property
    def values(self):
        return SystemValues(self.weights, self.targets)

    @property
    def oracle_concept(self):
        return np.diag(self.weights[self.root.groups]), self.targets, self.root.matrix.toarray()

    def compute_expected(self):
        """The oracle's Gaussian, with a Dirac delta on each constraint."""
        normal = oracle.integrate_concepts([self.oracle_concept], constraints=self.constraints)
        if self.constraints is None:
            return normal
        log_volume = 0.5 * np.linalg.slogdet(self.constraints @ self.constraints.T)[1]
        return normal._replace(log_evidence=normal.log_evidence - log_volume)


def build_root(*blocks):
    """A root with one group per block of rows."""
    groups = np.repeat(np.arange(len(blocks)), [block.shape[0] for block in blocks])
    matrix = sparse.vstack([sparse.csr_array(block) for block in blocks], format="csr")
    return PrecisionRoot(matrix, groups, len(blocks))


def build_spline(size=SIZE, weights=(3.0, 40.0)):
    """Second differences and nine observations between the nodes, with the unknowns permuted."""
    rng = np.random.default_rng(0)
    permutation = rng.permutation(size)
    observed = oracle.build_interpolation(np.arange(size), (np.arange(9) + rng.random(9)) * (size - 1) / 9)
    root = build_root(oracle.build_difference(size, 2)[:, permutation], observed[:, permutation])
    return System(root, np.array(weights, float), rng.normal(size=root.row_count))


def build_lattice_differences(shape):
    return np.vstack(
        [
            np.kron(oracle.build_difference(shape[0]), np.eye(shape[1])),
            np.kron(np.eye(shape[0]), oracle.build_difference(shape[1])),
        ]
    )


def build_masked_image():
    root = build_root(build_lattice_differences((6, 4)), IDENTITY[::3])
    return System(root, np.array([0.5, 20.0]), np.random.default_rng(0).normal(size=root.row_count))


def build_ridge_regression():
    rng = np.random.default_rng(0)
    root = build_root(IDENTITY, rng.normal(size=(40, SIZE)))
    return System(root, np.array([0.1, 2.0]), rng.normal(size=root.row_count))


def build_zero_sum_image():
    return build_masked_image()._replace(constraints=np.ones((1, SIZE)))


def assert_gaussian_equal(gaussian, expected, tolerance=1e-8):
    root, unit = gaussian.transform_noise(np.eye(gaussian.noise_size)), expected.sd.max()
    np.testing.assert_allclose(gaussian.mean / unit, expected.mean / unit, rtol=0, atol=100 * tolerance)
    np.testing.assert_allclose(root @ root.T / unit**2, expected.covariance / unit**2, rtol=0, atol=tolerance)
    assert gaussian.log_normalizer == pytest.approx(expected.log_evidence, abs=100 * tolerance)
    z = np.linspace(-1, 1, gaussian.noise_size)
    np.testing.assert_allclose(gaussian.draw_sample(z), gaussian.mean + root @ z, rtol=1e-9, atol=1e-9 * unit)


def compute_value_and_jacobian(function, z):
    return function(z), jax.jacrev(function)(z)


def assert_whitens(gaussian, system):
    """The JAX function draws as the host does, and maps the density to a standard normal."""
    z = np.linspace(-1, 1, gaussian.noise_size)
    function = CompiledFunction(Partial(compute_value_and_jacobian, gaussian.to_jax_function()))
    (x, auxiliary), (jacobian, auxiliary_jacobian) = function(z)
    np.testing.assert_allclose(x, gaussian.draw_sample(z), rtol=1e-9, atol=1e-9)
    np.testing.assert_allclose(jacobian, gaussian.transform_noise(np.eye(len(z))), atol=1e-9)
    energy = oracle.compute_square_distance([system.oracle_concept], x) + auxiliary @ auxiliary
    log_density = -0.5 * (energy - z @ z - len(z) * LOG_2PI) + gaussian.log_jacobian
    assert log_density == pytest.approx(gaussian.log_normalizer, abs=1e-6)
    return jacobian, auxiliary_jacobian


def build_single_method_solver(method, root):
    """A solver with no fallback, so that a test cannot pass by another method."""
    return CholeskySolver(root, {method: FACTORIZERS[method](root)}, method.split()[0], "Test.")


def build_bordered_solver(method, partition):
    return BorderedSolver(
        partition, {method: FACTORIZERS[method](partition.core)}, method.split()[0], "Test."
    )


# Each function below returns a solver, the values that express the system for it, and its log normalizer's offset.


def prepare_forced(name, system):
    return build_solver(system.root, system.constraints, solver=name), system.values, 0.0


def prepare_specialized(system):
    reference = SystemValues(system.weights * [2, 0.3], system.targets)
    return specialize_solver(build_solver(system.root, system.constraints), reference), system.values, 0.0


def prepare_bordered(system):
    constraints = np.zeros((0, SIZE)) if system.constraints is None else system.constraints
    is_dense_row = np.arange(system.root.row_count) == system.root.row_count - 1
    partition = BorderPartition(system.root, np.array([1, 4]), is_dense_row, constraints)
    return build_bordered_solver("dense", partition), system.values, 0.0


def prepare_covariance(system):
    """States the first group of rows as a covariance condition, whose density has the factor √w per row."""
    is_first = system.root.groups == 0
    matrix, row_count = system.root.matrix, is_first.sum()
    root = build_root(matrix[~is_first])
    solver = build_solver(
        root, system.constraints, condition_matrices=[matrix[is_first]], solver="covariance"
    )
    condition = CovarianceCondition(
        system.targets[is_first], UnitCovariance(np.eye(row_count)), 1 / system.weights[0]
    )
    values = SystemValues(system.weights[1:], system.targets[~is_first], [condition])
    return solver, values, 0.5 * row_count * np.log(system.weights[0])


SYSTEMS = {
    "spline": build_spline,
    "masked image": build_masked_image,
    "ridge regression": build_ridge_regression,
    "zero sum": build_zero_sum_image,
}
SOLVERS = {
    **{
        name: partial(prepare_forced, name)
        for name in SOLVER_NAMES
        if name not in ("covariance", "kronecker")
    },
    "covariance": prepare_covariance,
    "specialized": prepare_specialized,
    "bordered": prepare_bordered,
}
# `test_build_solver_rejects_unsuitable_forced_solver` covers the pair that is excluded.
SOLVER_CASES = [(name, case) for name in SOLVERS for case in SYSTEMS if (name, case) != ("cg", "zero sum")]


@pytest.mark.parametrize(("name", "case"), SOLVER_CASES)
def test_solver_matches_oracle(name, case):
    system = SYSTEMS[case]()
    solver, values, log_offset = SOLVERS[name](system)
    gaussian, expected = solver.factorize(values), system.compute_expected()
    assert solver.name == {"specialized": "spectral", "bordered": "dense"}.get(name, name)
    assert "QR" not in gaussian.method and solver.has_log_determinant == (name != "cg")
    if solver.has_log_determinant:
        assert_gaussian_equal(gaussian, expected._replace(log_evidence=expected.log_evidence + log_offset))
        return
    scaled = system.root.scale_rows(system.weights).toarray()
    assert np.linalg.norm(scaled @ (gaussian.mean - expected.mean)) < MEAN_TOLERANCE
    z = np.random.default_rng(1).normal(size=(gaussian.noise_size, 5))
    errors = gaussian.draw_sample(z) - gaussian.mean[:, None] - expected.covariance @ scaled.T @ z
    assert np.linalg.norm(scaled @ errors, axis=0).max() < DRAW_TOLERANCE


def test_cg_samples_coefficients_from_mean_or_initial_value():
    system = build_spline()
    gaussian = ConjugateGradientSolver(MatrixFreeSystem.from_root(system.root)).factorize(system.values)
    scaled, expected = system.root.scale_rows(system.weights).toarray(), system.compute_expected()
    z = np.random.default_rng(1).standard_normal(gaussian.noise_size)
    for initial in (None, np.ones(SIZE)):
        solution = gaussian.sample_coefficients(np.random.default_rng(1), initial)
        error = solution.x - expected.mean - expected.covariance @ scaled.T @ z
        assert solution.is_converged and np.linalg.norm(scaled @ error) < DRAW_TOLERANCE + MEAN_TOLERANCE


def test_cg_reports_missing_capabilities_and_non_convergence():
    system = build_spline()
    solver = build_solver(system.root, solver="cg")
    with pytest.raises(NotImplementedError, match="no log determinant"):
        _ = solver.factorize(system.values).log_normalizer
    with pytest.raises(ValueError, match="no whitening transform"):
        solver.factorize_whitened(system.values)
    with pytest.raises(ConvergenceError, match="3 iterations"):
        ConjugateGradientSolver(MatrixFreeSystem.from_root(system.root), max_iterations=3).factorize(
            system.values
        )


@pytest.mark.parametrize("method", FACTORIZERS)
def test_factorization_matches_oracle_and_whitens(method):
    system = build_spline()
    gaussian = build_single_method_solver(method, system.root).factorize(system.values)
    assert_gaussian_equal(gaussian, system.compute_expected())
    jacobian, _ = assert_whitens(gaussian, system)
    assert gaussian.log_jacobian == pytest.approx(np.linalg.slogdet(jacobian)[1])


def test_sparse_jax_function_vmaps_over_vectors_and_factors():
    root, weights = build_spline().root, np.array([[3.0, 40.0], [0.5, 2.0]])
    factorize, z = FACTORIZERS["sparse"](root), np.random.default_rng(3).normal(size=(2, 3, SIZE))
    functions = [factorize(row).to_jax_function() for row in weights]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *functions)
    nested = CompiledFunction(Partial(jax.vmap(jax.vmap(functions[0]))))(z)
    paired = CompiledFunction(Partial(jax.vmap(lambda function, noise: function(noise))))(stacked, z[:, 0])

    def compute_quadratic_form(x, group_weights):
        return (x @ root.matrix.toarray().T) ** 2 @ group_weights[root.groups]

    np.testing.assert_allclose(compute_quadratic_form(nested, weights[0]), (z**2).sum(-1))
    np.testing.assert_allclose(
        list(map(compute_quadratic_form, paired, weights, strict=True)), (z[:, 0] ** 2).sum(-1)
    )


def build_spectral_solver(system):
    solver = specialize_solver(build_solver(system.root), SystemValues(np.ones(2), system.targets))
    assert solver.name == "spectral"
    return solver


@pytest.mark.parametrize("weights", [(3.0, 40.0), (1e-3, 1.0), (1e3, 1e-1)])
def test_spectral_solver_matches_oracle_away_from_reference(weights):
    reference = build_spline(weights=weights)
    solver = build_spectral_solver(reference)
    for system in (reference, reference._replace(targets=2 - reference.targets)):
        gaussian = solver.factorize(system.values)
        assert gaussian.method == "diagonalised"
        assert_gaussian_equal(gaussian, system.compute_expected())
    jacobian, _ = assert_whitens(gaussian, system)
    assert gaussian.log_jacobian == pytest.approx(np.linalg.slogdet(jacobian)[1])


def test_spectral_solver_factorizes_batch_of_weights():
    system, weights = build_spline(), np.array([[3.0, 40.0], [0.1, 2.0], [5.0, 1.0]])
    solver, z = build_spectral_solver(system), np.random.default_rng(0).normal(size=(SIZE, 3))
    batch = solver.factorize(SystemValues(weights, system.targets))
    singles = [solver.factorize(SystemValues(row, system.targets)) for row in weights]
    assert solver.supports_batching
    np.testing.assert_allclose(batch.log_normalizer, [single.log_normalizer for single in singles])
    np.testing.assert_allclose(batch.mean.T, [single.mean for single in singles])
    draws = [single.draw_sample(noise) for single, noise in zip(singles, z.T, strict=True)]
    np.testing.assert_allclose(batch.draw_sample(z).T, draws)
    with pytest.raises(FactorError, match="ratio of weights"):
        solver.factorize(SystemValues(weights * [1, 1e12], system.targets))


@pytest.mark.parametrize("first_row_count", [0, 5, 40])
def test_diagonalize_roots_diagonalizes_both_operators(first_row_count):
    rng = np.random.default_rng(0)
    roots = 1e6 * rng.normal(size=(first_row_count, SIZE)), 1e-6 * rng.normal(size=(30, SIZE))
    result = diagonalize_roots(*roots)
    for root, weight, eigenvalues in zip(roots, result.weights, result.eigenvalues, strict=True):
        transformed = root @ result.basis
        np.testing.assert_allclose(
            weight * transformed.T @ transformed, np.diag(weight * eigenvalues), atol=1e-12
        )
    np.testing.assert_allclose(result.weights @ result.eigenvalues, 1)


def test_diagonalize_grams_matches_diagonalize_roots():
    first, second = np.random.default_rng(0).normal(size=(2, 30, SIZE))
    eigenvalues, _ = diagonalize_grams(first.T @ first, first.T @ first + second.T @ second)
    np.testing.assert_allclose(
        eigenvalues, np.sort(diagonalize_roots(first, second, np.ones(2)).eigenvalues[0])
    )
    with pytest.raises(FactorError):
        diagonalize_grams(IDENTITY, -IDENTITY)


# The border columns, the number of dense rows, and the number of constraints.
BORDERS = {
    "dense columns": ([2, 7, 11], 0, 0),
    "constraint": ([], 0, 1),
    "pivots and constraints": ([0, SIZE - 1], 0, 2),
    "pivots and dense rows": ([0, SIZE - 1], 3, 0),
    "everything": ([0, 5, SIZE - 1], 2, 3),
}


@pytest.mark.parametrize("method", FACTORIZERS)
@pytest.mark.parametrize("case", BORDERS)
def test_bordered_solver_matches_oracle(method, case):
    """The core is second differences alone, so only the border identifies the level and the slope."""
    columns, dense_row_count, constraint_count = BORDERS[case]
    rng = np.random.default_rng(1)
    observed = rng.normal(size=(dense_row_count, SIZE))
    if not dense_row_count and constraint_count < 2:
        observed = IDENTITY[[3, 15]]
    root = build_root(oracle.build_difference(SIZE, 2), observed)
    constraints = rng.normal(size=(constraint_count, SIZE))
    targets = np.random.default_rng(2).normal(size=root.row_count)
    system = System(root, np.array([2.0, 5.0]), targets, constraints if constraint_count else None)
    is_dense_row = (root.groups == 1) & bool(dense_row_count)
    partition = BorderPartition(root, np.array(columns, int), is_dense_row, constraints)
    gaussian = build_bordered_solver(method, partition).factorize(system.values)
    assert_gaussian_equal(gaussian, system.compute_expected())
    if method == "dense" or case == "everything":
        jacobian, auxiliary_jacobian = assert_whitens(gaussian, system)
        assert auxiliary_jacobian.shape[0] == constraint_count
        np.testing.assert_allclose(jacobian @ auxiliary_jacobian.T, 0, atol=1e-9)
        np.testing.assert_allclose(
            auxiliary_jacobian @ auxiliary_jacobian.T, np.eye(constraint_count), atol=1e-9
        )


def factorize_by_each_direct_method(system):
    solvers = [build_single_method_solver(method, system.root) for method in FACTORIZERS]
    solvers += [prepare_specialized(system)[0], prepare_bordered(system)[0]]
    gaussians = [solver.factorize(system.values) for solver in solvers]
    assert [gaussian.method for gaussian in gaussians] == [*FACTORIZERS, "diagonalised", "dense"]
    return gaussians


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_direct_solvers_are_equivariant_under_change_of_units(unit):
    system = build_spline()
    mean, covariance, log_normalizer = system.compute_expected()
    expected = oracle.Normal(mean * unit, covariance * unit**2, log_normalizer + SIZE * np.log(unit))
    rescaled = system._replace(weights=system.weights / unit**2, targets=system.targets * unit)
    for gaussian in factorize_by_each_direct_method(rescaled):
        assert_gaussian_equal(gaussian, expected)


def test_direct_solvers_keep_accuracy_with_large_offset():
    system = build_spline(weights=(1e4, 1e4))
    system = system._replace(targets=0.01 * system.targets)
    expected = system.compute_expected()
    shifted = system._replace(targets=system.targets + 400 * (system.root.groups == 1))
    for gaussian in factorize_by_each_direct_method(shifted):
        assert_gaussian_equal(gaussian, expected._replace(mean=expected.mean + 400))


@pytest.mark.parametrize("size", [SIZE, 300])
@pytest.mark.parametrize("is_specialized", [False, True])
def test_solver_interpolates_when_noise_is_negligible(size, is_specialized):
    system = build_spline(size, weights=(1.0, 1e16))
    root, targets = system.root, system.targets
    differences, observed = (root.matrix.toarray()[root.groups == group] for group in (0, 1))
    solver = build_spectral_solver(system) if is_specialized else build_solver(root)
    expected = oracle.integrate_concepts(
        [(np.eye(size - 2), targets[:-9], differences)], constraints=observed, values=targets[-9:]
    )
    log_noise = 9 * np.log(1e-8 * np.sqrt(2 * np.pi)) - 0.5 * np.linalg.slogdet(observed @ observed.T)[1]
    expected = expected._replace(log_evidence=expected.log_evidence + log_noise)
    assert_gaussian_equal(solver.factorize(system.values), expected, 1e-6)


@pytest.mark.parametrize(("order", "size"), [(3, 1000), (2, 10_000)])
def test_inaccurate_cholesky_factor_falls_back_to_qr(order, size):
    """Data on a polynomial in the null space of the differences must be reproduced exactly."""
    differences = sparse.eye_array(size, format="csr")
    for _ in range(order):
        differences = (differences[1:] - differences[:-1]) * size
    nodes, curve = np.linspace(0, size - 1, 12).astype(int), 1 + np.linspace(0, 1, size) ** (order - 1)
    root = build_root(differences, sparse.eye_array(size, format="csr")[nodes])
    values = SystemValues(np.array([1 / size, 1.0]), np.append(np.zeros(size - order), curve[nodes]))
    with pytest.raises(FactorError):
        build_single_method_solver("banded", root).factorize(values)
    gaussian = build_solver(root).factorize(values)
    assert gaussian.method == "banded QR"
    np.testing.assert_allclose(gaussian.mean, curve, atol=1e-5)
    z = np.random.default_rng(0).normal(size=size)
    quadratic_form = values.weights[root.groups] @ (root.matrix @ gaussian.transform_noise(z)) ** 2
    assert quadratic_form == pytest.approx(z @ z, rel=1e-6)


def test_sparse_factorizer_rejects_indefinite_matrix_without_output(capfd):
    with pytest.raises(FactorError):
        FACTORIZERS["sparse"](build_spline().root)(np.array([-1.0, 1.0]))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("weights", [(1, np.nan), (np.inf, 1), (-1, 1), (0, 1), (1, 0), (0, 0)])
@pytest.mark.parametrize("size", [SIZE, 300])
def test_factorize_rejects_weights_of_improper_gaussian(weights, size):
    system = build_spline(size, weights)
    with pytest.raises(FactorError):
        build_solver(system.root).factorize(system.values)


@pytest.mark.parametrize(("shape", "name"), [((10, 10), "dense"), ((400, 1), "banded"), ((28, 28), "sparse")])
def test_build_solver_selects_by_core_despite_dense_column_row_and_constraint(shape, name):
    rng, size = np.random.default_rng(0), np.prod(shape)
    root = build_root(
        np.pad(build_lattice_differences(shape), ((0, 0), (0, 1))),
        np.column_stack([np.eye(size), rng.normal(size=size)])[::2],
        rng.normal(size=(1, size + 1)),
    )
    constraints = np.append(np.ones(size), 0)[None]
    system = System(root, np.array([2.0, 5.0, 1.0]), rng.normal(size=root.row_count), constraints)
    solver = build_solver(root, sparse.csr_array(constraints))
    gaussian = solver.factorize(system.values)
    assert gaussian.method == solver.name == name
    assert f"{size + 1} unknowns" in solver.reason
    assert_gaussian_equal(gaussian, system.compute_expected())


@pytest.mark.parametrize("name", ["dense", "banded", "sparse", "spectral", "cg"])
def test_specialize_solver_keeps_forced_solver(name):
    system = build_spline()
    solver = specialize_solver(build_solver(system.root, solver=name), system.values, name)
    assert solver.name == name and "requested" in solver.reason


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("lu", {}, "Unknown solver='lu'. Choose from 'dense'"),
        ("covariance", {}, "no prior is given by its covariance"),
        ("dense", {"condition_matrices": [sparse.csr_array(IDENTITY)]}, "needs solver='covariance'"),
        ("cg", {"constraints": np.ones((1, SIZE))}, "it has constraints"),
        ("spectral", {"root": build_root(IDENTITY)}, "2 distinct weights, and there are 1"),
        ("banded", {"root": build_root(np.ones((200, 200)))}, "200 rows are dense"),
        ("dense", {"root": build_root(sparse.eye_array(12_001))}, "12,001 unknowns, and the limit is 12,000"),
    ],
)
def test_build_solver_rejects_unsuitable_forced_solver(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        build_solver(**({"root": build_spline().root} | arguments), solver=name)


def build_covariance(size, rank, seed):
    root = np.random.default_rng(seed).normal(size=(size, rank)) / np.sqrt(rank)
    return root @ root.T


# The matrix of each condition, and the number of columns in its covariance's root.
CONDITIONS = {
    "all unknowns": [(IDENTITY, 60)],
    "some unknowns": [(IDENTITY[[9, 2, 4, 17]], 60)],
    "disjoint": [(IDENTITY[:8], 60), (IDENTITY[10:], 60)],
    "singular": [(IDENTITY[:20], 5)],
    "overlapping": [(IDENTITY[:14], 60), (IDENTITY[8:], 60)],
    "overlapping and singular": [(IDENTITY[:14], 60), (IDENTITY[8:], 12)],
    "no selection": [(oracle.build_difference(SIZE)[:10], 60)],
    "no selection and singular": [(oracle.build_difference(SIZE)[:10], 6), (IDENTITY[5:20], 60)],
}


@pytest.mark.parametrize("constrained", [(), (0, 3), (21, 23)], ids=["unconstrained", "first", "last"])
@pytest.mark.parametrize("case", CONDITIONS)
def test_covariance_solver_matches_oracle(case, constrained):
    system = build_spline(weights=(0.5, 4.0))
    constraints = IDENTITY[list(constrained)].sum(0, keepdims=True)[: len(constrained)]
    concepts, equations, rhs = [system.oracle_concept], [constraints], [np.zeros(len(constraints))]
    conditions, log_offset = [], 0.0
    for seed, (matrix, rank) in enumerate(CONDITIONS[case]):
        covariance, mean = build_covariance(len(matrix), rank, seed), np.linspace(0, 1, len(matrix))
        conditions.append(CovarianceCondition(mean, UnitCovariance(covariance, rank > SIZE), 2.0))
        concept, null_rows, null_values = oracle.build_covariance_concept(2 * covariance, mean, matrix)
        concepts, equations, rhs = [*concepts, concept], [*equations, null_rows], [*rhs, null_values]
        variances = linalg.eigvalsh(2 * covariance)[len(null_rows) :]
        log_offset += 0.5 * (len(null_rows) * LOG_2PI - np.log(variances).sum())
    equations = np.vstack(equations)
    expected = oracle.integrate_concepts(concepts, 1, equations, np.concatenate(rhs))
    log_offset -= 0.5 * np.linalg.slogdet(equations @ equations.T)[1]
    expected = expected._replace(log_evidence=expected.log_evidence + log_offset)

    matrices = [sparse.csr_array(matrix) for matrix, _ in CONDITIONS[case]]
    solver = build_solver(system.root, sparse.csr_array(constraints), condition_matrices=matrices)
    values = SystemValues(system.weights, system.targets, conditions)
    whitened, fastest = solver.factorize_whitened(values), solver.factorize(values)
    assert solver.name == "covariance" and isinstance(whitened, NoncenteredGaussian)
    if not constrained:
        assert isinstance(fastest, DataSpaceGaussian) == (case in ("all unknowns", "disjoint", "singular"))
    assert_gaussian_equal(whitened, expected, 1e-7)
    assert_gaussian_equal(fastest, expected, 1e-7)
    if constrained != (21, 23):
        assert_whitens(whitened, system)


@pytest.mark.parametrize("is_whitened", [False, True])
@pytest.mark.parametrize(("unit", "level"), [(1, 0), (1e-9, 0), (1e9, 0), (0.01, 400)])
def test_covariance_solver_needs_no_jitter_for_numerically_singular_kernel(is_whitened, unit, level):
    x, rng = np.linspace(0, 1, 60), np.random.default_rng(0)
    kernel = np.exp(-0.5 * np.subtract.outer(x, x) ** 2 / 0.3**2)
    observed = oracle.build_interpolation(x, rng.random(9))
    y = unit * np.sin(5 * observed @ x)
    solver = build_solver(build_root(observed), condition_matrices=[sparse.csr_array(np.eye(60))])
    condition = CovarianceCondition(np.full(60, float(level)), UnitCovariance(kernel), unit**2)
    values = SystemValues(np.array([100 / unit**2]), y + level, [condition])
    gaussian = solver.factorize_whitened(values) if is_whitened else solver.factorize(values)
    mean, covariance, log_evidence = oracle.compute_kriging(unit**2 * kernel, 0, observed, y, 0.1 * unit)
    log_normalizer = log_evidence + 30 * LOG_2PI + 9 * np.log(0.1 * unit * np.sqrt(2 * np.pi))
    assert_gaussian_equal(gaussian, oracle.Normal(mean + level, covariance, log_normalizer), 1e-7)


@pytest.mark.parametrize("matrix", [[[1, 2], [2, 1]], [[1, np.nan], [np.nan, 1]], [[-1, 0], [0, 1]]])
def test_unit_covariance_rejects_invalid_matrix(matrix):
    with pytest.raises(FactorError):
        _ = UnitCovariance(np.array(matrix, float)).square_root
