"""Published fits on meshes and on the sphere."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import concept_bayes as cb

pytestmark = pytest.mark.slow


def test_gorilla_total_intensity_is_gamma(shared_data):
    """Under a flat intercept, the total has the posterior Gamma(647, 1)."""
    directory = shared_data("gorillas")
    nests, boundary = pd.read_csv(directory / "nests.csv"), pd.read_csv(directory / "boundary.csv")
    u = cb.Field("u", cb.Mesh.from_points(nests[["x", "y"]], 0.4, 0.2, boundary))
    log_intensity = u + cb.Field("b", cb.Labels(["intercept"]))[0]
    post = cb.sample(cb.matern(u, nu=1, template=0) & cb.observe_points(log_intensity, nests), seed=0)
    total = post.table(cb.apply(jnp.exp, log_intensity).integral()).iloc[0]
    assert post.diagnose().ok
    assert abs(total["mean"] - 647) < 4 * np.sqrt(647 / 400)
    assert abs(total["sd"] / np.sqrt(647) - 1) < 4 / np.sqrt(2 * 400)


@pytest.mark.parametrize("is_subset", [True, False])
def test_jason_mean_wind_on_sphere(shared_data, is_subset):
    """At the published covariance, the subset's mean is 7.0251, with the variance 0.3878."""
    df = pd.read_csv(shared_data("jason3_wind") / "jason3.csv")
    df = df[df.subset == 1] if is_subset else df
    variance, nu = 5.5352901, 0.6564517
    u = cb.Field("u", cb.Mesh.from_points(df[["lon", "lat"]], sphere=True))
    level = cb.Field("b", cb.Labels(["mean"]))[0]
    prior = cb.matern(u, 0.3188992 * 6371 * np.sqrt(2 * nu), nu, 0, sd=np.sqrt(variance))
    data = cb.observe(u.at(df) + level, df.windspeed, sd=np.sqrt(1.0788558 * variance))
    row = cb.sample(prior & data, num_samples=250, seed=0).table(level).iloc[0]
    assert abs(row["sd"] / np.sqrt(0.3878) - 1) < 0.1
    assert not is_subset or abs(row["mean"] - 7.0251) < 0.3 * np.sqrt(0.3878)
