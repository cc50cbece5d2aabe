"""Meshes and the sphere, against scikit-fem, shapely and dense kriging."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import shapely
import skfem
from scipy.spatial.distance import cdist
from skfem.models import laplace
from sklearn.gaussian_process.kernels import Matern

import concept_bayes as cb
from concept_bayes.domains import decode_domain

POLYGON = shapely.box(0, 0, 1, 1) - shapely.box(0.3, 0.4, 0.6, 0.6)
SITES = pd.DataFrame({"x": [0.1, 0.9, 0.5, 0.5], "y": [0.1, 0.2, 0.9, 0.9]})


@pytest.mark.parametrize("extension", [0, None])
def test_mesh_operators_match_oracles(extension):
    mesh = cb.Mesh.from_points(SITES, 0.2, boundary=POLYGON, extension=extension)
    nodes, weights = mesh.nodes.to_numpy(), mesh.compute_quadrature_weights()
    basis = skfem.Basis(skfem.MeshTri(nodes.T.copy(), mesh.triangles.T.copy()), skfem.ElementTriP1())
    assert abs(mesh.elements.stiffness - laplace.assemble(basis)).max() < 1e-10
    assert np.allclose(
        [weights.sum(), *(weights @ nodes / weights.sum())], [POLYGON.area, *POLYGON.centroid.coords[0]]
    )
    assert np.allclose(mesh.locate(SITES + 0.01).matrix @ nodes, SITES + 0.01)
    assert decode_domain(mesh.to_dict()) == mesh


def test_bad_geometry_names_rows():
    with pytest.raises(ValueError, match="start in rows 0, 2"):
        cb.Mesh.from_points(SITES, boundary=[[0, 0], [1, 1], [1, 0], [0, 1]])
    with pytest.raises(ValueError, match="Rows 1 are outside the mesh"):
        cb.Mesh.from_points(SITES, 0.3).locate(x=[0.5, 50], y=0.5)
    with pytest.raises(ValueError, match=r"rows 1\. Longitude and latitude may be swapped"):
        cb.Points(lon=[10, 20], lat=[30, 120], sphere=True)
    with pytest.raises(ValueError, match="sphere=True"):
        cb.Points(lon=[-170, 170], lat=[0, 0])


def test_coarse_mesh_is_refused_for_fixed_length():
    u = cb.Field("u", cb.Mesh.from_points(SITES, 0.3))
    with pytest.raises(ValueError, match="mesh is too coarse"):
        cb.sample(cb.matern(u, 0.02, 1, 0, sd=1) & cb.observe(u.at(SITES), [1, 0, 1, 0], sd=1))


def test_smooth_posterior_matches_finite_elements_after_saving(tmp_path):
    mesh, y = cb.Mesh.from_points(SITES, 0.3, extension=0, boundary=POLYGON), np.array([1.0, 0, 2, 1])
    u = cb.Field("u", mesh)
    post = cb.sample(cb.smooth(u, 1, weight=2) & cb.observe(u.at(SITES), y, sd=0.3), seed=0, progress=False)
    table = cb.load(post.save(tmp_path / "result.nc")).table(u)
    basis = skfem.Basis(
        skfem.MeshTri(mesh.nodes.to_numpy().T.copy(), mesh.triangles.T.copy()), skfem.ElementTriP1()
    )
    rows = basis.probes(SITES.to_numpy().T).toarray()
    covariance = np.linalg.inv(2 * laplace.assemble(basis).toarray() + rows.T @ rows / 0.09)
    sds = np.sqrt(covariance.diagonal())
    assert np.abs((table["mean"] - covariance @ rows.T @ y / 0.09) / sds).max() < 0.08
    np.testing.assert_allclose(table["sd"], sds, rtol=0.06)


@pytest.mark.slow
def test_coarse_mesh_fails_the_diagnosis_of_a_learned_length():
    u, length = cb.Field("u", cb.Mesh.from_points(SITES, 0.3)), cb.Param("length", dist.LogNormal(-4, 0.3))
    model = cb.matern(u, length, 1, 0, sd=1) & cb.observe(u.at(SITES), [1, 0, 1, 0], sd=1)
    diagnosis = cb.sample(model, seed=0, progress=False).diagnose()
    assert not diagnosis.ok and "mesh is too coarse" in str(diagnosis)


@pytest.mark.parametrize(
    "nu", [1, pytest.param(1.5, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.slow)]
)
def test_default_mesh_agrees_with_exact_kernel(nu):
    rng = np.random.default_rng(0)
    points, noise, count = rng.random((300, 2)), 0.3, 200
    exact = Matern(0.2, nu=nu)(points)
    y = rng.multivariate_normal(np.zeros(count), exact[:count, :count] + noise**2 * np.eye(count))
    mesh = cb.Mesh.from_points(points[:count])
    (term,) = cb.matern(cb.Field("u", mesh), 0.2, nu, sd=1).build_terms("u")
    precision = sum(w.value * (root.T @ root) for w, root in zip(term.weights, term.roots, strict=True))
    rows = mesh.locate(points).matrix.toarray()

    def compute_moments(covariance):
        gain = np.linalg.solve(covariance[:count, :count] + noise**2 * np.eye(count), covariance[:count]).T
        return gain @ y, np.sqrt(np.diag(covariance - gain @ covariance[:count]))

    (mean, sd), (mesh_mean, mesh_sd) = map(
        compute_moments, [exact, rows @ np.linalg.solve(precision.toarray(), rows.T)]
    )
    assert np.abs((mesh_mean - mean) / sd).max() < 0.3
    assert np.abs(mesh_sd / sd - 1).max() < 0.1


def test_sphere_distances_are_chords():
    positions = cb.Points(lon=[179, -179], lat=[0, 0], sphere=True).embedding
    assert np.isclose(cdist(positions, positions)[0, 1], 2 * 6371 * np.sin(np.radians(1)))
