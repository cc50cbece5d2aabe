"""Anisotropic kernels, against isotropic ones on transformed coordinates."""

import numpy as np
import pytest
from scipy import special, stats
from scipy.spatial.distance import cdist

import concept_bayes as cb


def transform_positions(positions, vector):
    angle, ratio = np.arctan2(vector[1], vector[0]) / 2, np.exp(np.hypot(*vector))
    axes = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    return positions @ axes * [ratio**-0.5, ratio**0.5]


@pytest.mark.parametrize("nu", [1, 2])
def test_anisotropic_mesh_equals_transformed_mesh(nu):
    rng, vector = np.random.default_rng(0), np.array([0.5, -0.8])
    mesh = cb.Mesh.from_points(rng.random((5, 2)), 0.4)
    transformed = cb.Mesh(transform_positions(mesh.nodes.to_numpy(), vector), mesh.triangles)
    values = {"u": rng.normal(size=mesh.size)}
    prior = cb.matern(cb.Field("u", mesh), 0.7, nu, sd=2, anisotropy=True, name="m")
    expected = cb.matern(cb.Field("u", transformed), 0.7, nu, sd=2).energy(values)
    assert np.isclose(prior.energy(values, params={"m_anisotropy": vector}), expected)


@pytest.mark.slow
def test_isotropic_or_anisotropic_matches_quadrature(tmp_path):
    rng = np.random.default_rng(0)
    points = rng.random((25, 2))

    def build_distribution(vector):
        z = np.sqrt(3) * cdist(*[transform_positions(points, vector)] * 2) / 0.3
        return stats.multivariate_normal(cov=(1 + z) * np.exp(-z) + 0.04 * np.eye(len(points)))

    y = build_distribution([0.3, 0.4]).rvs(random_state=rng)
    nodes, weights = special.roots_hermitenorm(30)
    densities = np.array([[build_distribution([a, b]).pdf(y) for a in 0.75 * nodes] for b in 0.75 * nodes])
    evidence = weights @ densities @ weights / weights.sum() ** 2
    f = cb.Field("f", cb.Points(points))
    branches = {name: cb.matern(f, 0.3, 1.5, 0, sd=1, anisotropy=name == "b") for name in "ab"}
    post = cb.sample(cb.either(branches, name="shape") & cb.observe(f, y, sd=0.2), num_samples=300, seed=0)
    post.save(tmp_path / "fit.nc")
    row = cb.load(tmp_path / "fit.nc").summary().loc["P(shape=b)"]
    assert abs(row["mean"] - evidence / (evidence + build_distribution([0, 0]).pdf(y))) < 4 * row["mcse"]
