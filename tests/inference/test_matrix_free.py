"""Conjugate gradients give the posterior that dense algebra gives, and run only where they are faster."""

import numpy as np
import numpyro.distributions as dist
import oracle
import pandas as pd
import pytest
from scipy import ndimage, special, stats
from scipy.sparse.linalg import aslinearoperator

import concept_bayes as cb
from concept_bayes.approximation.conditional_gaussian import ConditionalGaussian
from concept_bayes.approximation.matrix_free_model import MatrixFreeModel, ReferenceSolution
from concept_bayes.approximation.target import Target
from concept_bayes.inference.options import SamplingOptions
from concept_bayes.inference.planner import build_sampler
from concept_bayes.linalg.cg import DRAW_TOLERANCE, MEAN_TOLERANCE
from concept_bayes.linalg.convolution import Convolution
from concept_bayes.lowering.lower import lower_model

SHAPE = (14, 12)
EVEN = np.outer([1, 2, 1], [1, 4, 6, 4, 1]) / 64
SKEW = np.array([[0.5, 0.2], [0.0, 0.2], [0.1, 0.0]])
CG, FORCED = "conjugate gradients", {"solver": "cg"}


def build_blur_matrix(shape, psf, mode="reflect"):
    units = np.eye(np.prod(shape)).reshape(-1, *shape)
    return np.array([ndimage.convolve(unit, psf, mode=mode).ravel() for unit in units]).T


def simulate_image(shape, psf, sd=0.1, level=0.0, observed=0.7):
    rng = np.random.default_rng(0)
    truth = level + 3 * ndimage.gaussian_filter(rng.standard_normal(shape), 1.5)
    return ndimage.convolve(truth, psf) + sd * rng.standard_normal(shape), rng.random(shape) < observed


def build_deblurring(
    shape=SHAPE, psf=EVEN, order=1, mode="reflect", periodic=(), zero_sum=False, hole=0, level=0.0, unit=1.0
):
    """A model, then its concepts, data and constraints for the oracle."""
    y, mask = simulate_image(shape, psf, level=level)
    mask[2 : 2 + hole, 2 : 2 + hole] = False
    names = [("row", "col")[i] for i in periodic]
    h = cb.Field("h", cb.Grid(row=shape[0], col=shape[1], periodic=names), sum_to_zero=zero_sum)
    data = cb.observe(h.convolve(psf, boundary=mode)[mask], unit * y[mask], sd=0.1 * unit)
    matrix = build_blur_matrix(shape, psf, "wrap" if periodic else mode)[mask.ravel()]
    return (
        cb.smooth(h, order=order, weight=3 / unit**2) & data,
        [(3 / unit**2 * oracle.build_smoothness(shape, order, periodic=periodic), 0)],
        [(matrix, unit * y[mask], 0.1 * unit)],
        np.ones((1, y.size)) if zero_sum else None,
    )


def build_two_data_sets():
    (y, mask), size = simulate_image(SHAPE, EVEN), np.prod(SHAPE)
    rng, h = np.random.default_rng(1), cb.Field("h", cb.Grid(row=SHAPE[0], col=SHAPE[1]))
    rays, sums, sds = rng.random((9, size)), rng.normal(size=9), rng.uniform(0.1, 0.3, mask.sum())
    model = (
        cb.smooth(h, order=1, template=y, weight=2)
        & cb.near(h, 1.0, sd=2)
        & cb.observe(h.convolve(EVEN)[mask], y[mask], sd=sds)
        & cb.observe(cb.matmul(aslinearoperator(rays), h), sums, sd=0.5, name="rays")
    )
    concepts = [(2 * oracle.build_smoothness(SHAPE, 1), y), (np.eye(size) / 4, 1.0)]
    return (
        model,
        concepts,
        [(build_blur_matrix(SHAPE, EVEN)[mask.ravel()], y[mask], sds), (rays, sums, 0.5)],
        None,
    )


def build_color_image():
    shape, psf = (8, 7, 3), EVEN[..., None]
    y, mask = simulate_image(shape, psf)
    h = cb.Field("h", cb.Grid(row=8, col=7, colour=["r", "g", "b"]), sum_to_zero=True)
    return (
        cb.smooth(h, order=1, weight=3) & cb.observe(h.convolve(EVEN)[mask], y[mask], sd=0.1),
        [(3 * np.kron(oracle.build_smoothness((8, 7), 1), np.eye(3)), 0)],
        [(build_blur_matrix(shape, psf)[mask.ravel()], y[mask], 0.1)],
        np.tile(np.eye(3), 56),
    )


def build_regression():
    (y, mask), size = simulate_image(SHAPE, EVEN, level=5), np.prod(SHAPE)
    h = cb.Field("h", cb.Grid(row=SHAPE[0], col=SHAPE[1]), sum_to_zero=True)
    x = np.random.default_rng(1).normal(3, 1, mask.sum())
    e = h.convolve(EVEN)[mask] + cb.linear(pd.DataFrame({"x": x}), ["x"])
    matrix = np.column_stack([build_blur_matrix(SHAPE, EVEN)[mask.ravel()], np.ones(len(x)), x])
    return (
        cb.smooth(h, order=1, weight=3) & cb.observe(e, y[mask], sd=0.1),
        [(3 * oracle.build_smoothness(SHAPE, 1), 0, np.eye(size, size + 2))],
        [(matrix, y[mask], 0.1)],
        np.append(np.ones(size), [0, 0])[None],
    )


CASES = {
    "order 1": build_deblurring,
    "order 2": lambda: build_deblurring(order=2),
    "skew blur": lambda: build_deblurring(psf=SKEW),
    "zero boundary": lambda: build_deblurring(mode="constant"),
    "periodic": lambda: build_deblurring(order=2, periodic=(0, 1)),
    "zero sum": lambda: build_deblurring(order=2, zero_sum=True),
    "hole": lambda: build_deblurring((22, 22), order=2, hole=15),
    "far from zero": lambda: build_deblurring(level=1e4),
    "tiny units": lambda: build_deblurring(unit=1e-25),
    "two data sets": build_two_data_sets,
    "colours": build_color_image,
    "regression": build_regression,
}


@pytest.mark.parametrize("case", CASES)
def test_solve_error_is_below_tolerance_in_posterior_sds(case):
    model, concepts, data, constraints = CASES[case]()
    exact = oracle.compute_posterior(concepts, data, 0.5, constraints)
    matrix_free = MatrixFreeModel(Target(lower_model(model), 0.5, 0, max_configurations=1))
    reference, weights = (
        ReferenceSolution(matrix_free, np.zeros(0), 1000),
        matrix_free.compute_weights(matrix_free.target.reference_parameters),
    )
    basis = np.array([matrix_free.system.apply_basis(unit) for unit in np.eye(matrix_free.system.size)]).T
    precision = np.linalg.pinv(exact.covariance, 1e-12, hermitian=True)

    def compute_norm(error):
        return np.sqrt(error @ precision @ error)

    assert compute_norm(basis @ reference.mean - exact.mean) < MEAN_TOLERANCE
    for seed in range(3):
        noise = matrix_free.system.sample_perturbation(weights, np.random.default_rng(seed))
        solution = reference.factorize(weights).solve(noise, DRAW_TOLERANCE)
        assert solution.is_converged and solution.iteration_count < 60
        assert compute_norm(basis @ solution.x - exact.covariance @ basis @ noise) < DRAW_TOLERANCE


@pytest.mark.parametrize("case", ["order 2", "two data sets", "colours"])
def test_draws_have_exact_moments(case):
    model, concepts, data, constraints = CASES[case]()
    post = cb.sample(model, beta=0.5, num_samples=250, plan=FORCED, progress=False)
    assert post.info["algebra"] == CG and post.diagnose().ok
    oracle.assert_moments(post.draws("h").values, oracle.compute_posterior(concepts, data, 0.5, constraints))


def test_sparse_matern_mean_equals_direct_solution():
    y, mask = simulate_image((70, 70), EVEN)
    h = cb.Field("h", cb.Grid(row=70, col=70))
    model = cb.matern(h, 8, nu=1, sd=1, template=0.5) & cb.observe(h.convolve(EVEN)[mask], y[mask], sd=0.1)
    target = Target(lower_model(model), 1.0, 0, max_configurations=1)
    matrix_free = MatrixFreeModel(target)
    direct = (
        ConditionalGaussian(target, target.configurations[0], False)
        .factorize(target.reference_parameters)
        .gaussian
    )
    assert matrix_free.system.size > y.size
    np.testing.assert_allclose(
        matrix_free.system.apply_basis(ReferenceSolution(matrix_free, np.zeros(0), 200).mean),
        direct.mean,
        atol=1e-4,
    )


@pytest.mark.parametrize(
    ("psf", "order", "beta"),
    [(EVEN, 2, 1.0), (np.ones((1, 1)), 1, 0.7)],
    ids=["blur", "no blur"],
)
@pytest.mark.slow
def test_learned_noise_and_smoothness_match_quadrature(psf, order, beta):
    shape = (9, 8)
    y, mask = simulate_image(shape, psf)
    h = cb.Field("h", cb.Grid(row=9, col=8))
    weight, noise = cb.Param("weight", dist.LogNormal(2, 1)), cb.Param("noise", dist.LogNormal(-2.3, 0.5))
    observed = h.convolve(psf) if psf.size > 1 else h
    model = cb.smooth(h, order=order, weight=weight) & cb.observe(observed[mask], y[mask], sd=noise)
    post = cb.sample(model, beta=beta, num_samples=500, plan=FORCED, progress=False)
    assert post.info["algebra"] == CG

    operator, matrix = oracle.build_smoothness(shape, order), build_blur_matrix(shape, psf)[mask.ravel()]
    log_weights = np.stack(np.meshgrid(np.linspace(0, 5.5, 28), np.linspace(-4.8, -1, 28)), -1).reshape(-1, 2)
    normals = [
        oracle.compute_posterior([(w * operator, 0)], [(matrix, y[mask], s)], beta)
        for w, s in np.exp(log_weights)
    ]
    log_priors = stats.norm([2, -2.3], [1, 0.5]).logpdf(log_weights).sum(1)
    probabilities = special.softmax(log_priors + [normal.log_evidence for normal in normals])
    for sampled, means, variances in (
        (np.log(np.stack([post.draws("weight"), post.draws("noise")], -1)), log_weights, 0),
        (post.draws("h").values, np.array([n.mean for n in normals]), np.array([n.sd**2 for n in normals])),
    ):
        oracle.assert_mean(sampled, probabilities @ means)
        oracle.assert_sd(sampled, np.sqrt(probabilities @ ((means - probabilities @ means) ** 2 + variances)))


def build_large_image(size, width, is_learned=False, **options):
    psf = np.outer(*[np.hanning(width + 2)[1:-1]] * 2)
    y, mask = simulate_image((size, size), psf / psf.sum())
    h = cb.Field("h", cb.Grid(row=size, col=size))
    observed = h.convolve(psf / psf.sum()) if width > 1 else h
    options = options or {"sd": None if is_learned else 0.1}
    values = y[mask] > 0 if "family" in options else y[mask]
    return (
        h,
        cb.smooth(h, order=1, weight=None if is_learned else 3),
        cb.observe(observed[mask], values, **options),
    )


@pytest.mark.slow
def test_learned_parameters_agree_with_direct_solver():
    _, prior, data = build_large_image(40, 5, is_learned=True)
    runs = [cb.sample(prior & data, plan={"solver": solver}, progress=False) for solver in ("cg", "sparse")]
    assert runs[0].info["algebra"] == CG != runs[1].info["algebra"] and runs[0].diagnose().ok
    for name in ("obs_sd", "h_smooth_sd", "h"):
        gaps = runs[0].draws(name).values - runs[1].draws(name).values
        oracle.assert_mean(gaps, np.zeros(gaps.shape[2:]))


@pytest.mark.slow
def test_large_deblurring_with_learned_parameters_converges():
    _, prior, data = build_large_image(512, 9, is_learned=True)
    post = cb.sample(prior & data, num_samples=400, keep=50, progress=False)
    assert post.diagnose().ok, post.diagnose()


def test_unconverged_solve_fails_diagnosis(monkeypatch):
    def build_then_limit_iterations(self, *args, build=ReferenceSolution.__init__):
        build(self, *args)
        monkeypatch.setattr(self.factor, "_max_iterations", 1)

    monkeypatch.setattr(ReferenceSolution, "__init__", build_then_limit_iterations)
    post = cb.sample(build_deblurring()[0], num_samples=100, plan=FORCED, progress=False)
    assert [problem.check for problem in post.diagnose().problems] == ["solves"]


@pytest.mark.parametrize(
    ("size", "width", "is_learned", "is_iterative"),
    [
        (64, 1, False, False),
        pytest.param(64, 1, True, False, marks=pytest.mark.slow),
        (64, 3, False, False),
        (64, 9, True, True),
        (256, 9, False, True),
    ],
)
def test_planner_selects_cg_only_where_faster(size, width, is_learned, is_iterative):
    _, prior, data = build_large_image(size, width, is_learned)
    plan = build_sampler(lower_model(prior & data), SamplingOptions()).plan
    assert (plan.solver == "cg") == is_iterative


@pytest.fixture
def forbid_expansion(monkeypatch):
    monkeypatch.setattr(Convolution, "tocsr", lambda self: pytest.fail("a large blur was expanded"))


def test_large_convolution_is_never_expanded(forbid_expansion):
    _, prior, data = build_large_image(256, 21)
    assert cb.sample(prior & data, num_samples=2, progress=False).draws("h").shape == (4, 2, 256, 256)


def test_large_convolution_with_unidentified_level_is_rejected(forbid_expansion):
    h, prior, _ = build_large_image(256, 1)
    edges = np.outer([1, -2, 1], np.hanning(21))
    with pytest.raises(ValueError, match=r"improper.*level"):
        cb.sample(prior & cb.observe(h.convolve(edges), np.ones((256, 256)), sd=1))


def test_model_beyond_both_solvers_is_rejected_with_limit_and_cure(forbid_expansion):
    h, _, data = build_large_image(256, 41)
    with pytest.raises(ValueError, match=r"limit is [\d,]+.*each branch"):
        cb.sample((cb.near(h, 0, sd=1) | cb.near(h, 1, sd=1)) & data)
    with pytest.raises(ValueError, match=r"limit is [\d,]+.*one concept for each field"):
        cb.sample(cb.smooth(h) & cb.near(h) & data)
