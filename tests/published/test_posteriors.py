"""Published posteriors, with default settings. Each data set's SOURCE.md gives the model and the source."""

from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import oracle
import pandas as pd
import pytest
from inference.checks import get_draws, sample_converged

import concept_bayes as cb


def assert_published(sampled, mean, sd, ess):
    """The figures are text, so that their rounding counts beside the published run's Monte Carlo error."""
    rounding = [10.0 ** Decimal(text).as_tuple().exponent / np.sqrt(12) for text in (mean, sd)]
    mean, sd = float(mean), float(sd)
    kurtosis = ((sampled - sampled.mean()) ** 4).mean() / sampled.var() ** 2
    oracle.assert_mean(sampled, mean, reference_error=np.hypot(sd / np.sqrt(ess), rounding[0]))
    oracle.assert_sd(
        sampled, sd, reference_error=np.hypot(sd * np.sqrt((kurtosis - 1) / 4 / ess), rounding[1])
    )


def read_graph(directory, name, nodes):
    return cb.Graph(pd.read_csv(directory / name).to_numpy(), nodes=nodes)


@pytest.fixture
def scotland(shared_data):
    directory = shared_data("scotland_lip")
    table = pd.read_csv(directory / "scotland.csv").eval("x = aff / 10")
    return table, read_graph(directory, "edges_connected.csv", table["id"]), cb.linear(table, ["x"])


@pytest.mark.slow
def test_scotland_bym_matches_stan(scotland):
    table, graph, regression = scotland
    phi, theta = cb.Field("phi", graph, sum_to_zero=True), cb.Field("theta", graph)
    tau_phi, tau_theta = (
        cb.Param("tau_phi", dist.Gamma(1, 1)),
        cb.Param("tau_theta", dist.Gamma(3.2761, 1.81)),
    )
    eta = regression + phi + theta
    post = sample_converged(
        cb.smooth(phi, weight=tau_phi)
        & cb.near(theta, 0, weight=tau_theta)
        & cb.near(regression.coefficients, 0, sd=5)
        & cb.observe(eta, table["observed"], family="poisson", exposure=table["expected"])
    )
    beta, spatial, unstructured = (get_draws(post, e) for e in (regression.coefficients, tau_phi, tau_theta))
    assert_published(beta[..., 0], "-0.284", "0.163", 1346)
    assert_published(beta[..., 1], "0.419", "0.163", 1431)
    assert_published(spatial**-0.5, "0.669", "0.135", 965)
    assert_published(spatial, "2.51", "1.02", 965)
    assert_published(unstructured**-0.5, "0.478", "0.0672", 2620)
    assert_published(unstructured, "4.64", "1.29", 2620)
    assert_published(table["expected"][4] * np.exp(get_draws(post, eta)[..., 4]), "14.1", "3.43", 4760)
    assert_published(get_draws(post, phi)[..., 4] * spatial**0.5, "1.27", "0.459", 1781)
    assert_published(get_draws(post, theta)[..., 4] * unstructured**0.5, "0.411", "0.701", 3732)


@pytest.mark.slow
def test_scotland_bym2_matches_stan(scotland):
    table, graph, regression = scotland
    area = cb.Field("area", graph)
    sigma, rho = cb.Param("sigma", dist.HalfNormal(5.0)), cb.Param("rho", dist.Beta(0.5, 0.5))
    post = sample_converged(
        cb.bym2(area, sd=sigma, rho=rho)
        & cb.near(regression.coefficients, 0, sd=5)
        & cb.observe(regression + area, table["observed"], family="poisson", exposure=table["expected"])
    )
    beta = get_draws(post, regression.coefficients)
    assert_published(beta[..., 0], "-0.217", "0.129", 1927)
    assert_published(beta[..., 1], "0.365", "0.134", 2065)
    assert_published(get_draws(post, sigma), "0.514", "0.0885", 739)
    assert_published(get_draws(post, rho), "0.878", "0.144", 686)
    assert_published(
        table["expected"][4] * np.exp(get_draws(post, regression + area)[..., 4]), "13.8", "3.13", 5079
    )


@pytest.mark.slow
def test_new_york_bym2_matches_stan(shared_data):
    directory = shared_data("nyc_injuries")
    table = pd.read_csv(directory / "tracts.csv")
    area, regression = cb.Field("area", read_graph(directory, "edges.csv", table["id"])), cb.linear(table, [])
    sigma, rho = cb.Param("sigma", dist.HalfNormal(1.0)), cb.Param("rho", dist.Beta(0.5, 0.5))
    post = sample_converged(
        cb.bym2(area, sd=sigma, rho=rho)
        & cb.near(regression.coefficients, 0, sd=1)
        & cb.observe(regression + area, table["injuries"], family="poisson", exposure=table["exposure"])
    )
    assert_published(get_draws(post, regression.coefficients), "-6.61", "0.0232", 2614)
    assert_published(get_draws(post, rho), "0.540", "0.0400", 274)
    assert_published(get_draws(post, sigma), "1.18", "0.0335", 401)
    mu = table["exposure"].to_numpy() * np.exp(get_draws(post, regression + area))
    for tract, published in {
        1: ("1.43", "0.966", 7798),
        2: ("1.62", "1.02", 8974),
        3: ("0.903", "0.641", 7406),
        500: ("21.5", "4.45", 4258),
        1000: ("1.71", "1.03", 7397),
        1500: ("2.22", "1.20", 7807),
        1900: ("1.00", "0.757", 5466),
    }.items():
        assert_published(mu[..., tract - 1], *published)


@pytest.mark.slow
def test_gp_regr_matches_posteriordb(shared_data):
    directory = shared_data("posteriordb_gp")
    table, f = (data := pd.read_csv(directory / "data.csv")), cb.Field("f", cb.Points(data[["x"]]))
    rho, alpha = cb.Param("rho", dist.Gamma(25.0, 4.0)), cb.Param("alpha", dist.HalfNormal(2.0))
    variance = cb.Param("sigma", dist.HalfNormal(1.0))
    post = sample_converged(
        cb.rbf(f, rho, sd=alpha) & cb.observe(f, table["y"], sd=cb.apply(jnp.sqrt, variance))
    )
    for row in pd.read_csv(directory / "reference_gp_regr.csv", dtype=str).itertuples():
        assert_published(get_draws(post, row.parameter), row.mean, row.sd, 9000)


def test_mauna_loa_matches_published_log_evidence(shared_data):
    table = pd.read_csv(shared_data("mauna_loa_co2") / "co2_monthly.csv").eval("t = year + (month - 1) / 12")
    times = cb.Points(table[["t"]])
    trend, season, medium, short = (cb.Field(name, times) for name in ("trend", "season", "medium", "short"))

    def compute_seasonal_kernel(s, t):
        d = s[:, None] - t
        return 3.27**2 * jnp.exp(-(d**2) / (2 * 180**2) - 2 * jnp.sin(jnp.pi * d) ** 2 / 1.44**2)

    def compute_rational_kernel(s, t):
        return 0.446**2 * (1 + (s[:, None] - t) ** 2 / (2 * 17.7 * 0.957**2)) ** -17.7

    post = sample_converged(
        cb.rbf(trend, 41.8, sd=34.4)
        & cb.kernel(season, compute_seasonal_kernel)
        & cb.kernel(medium, compute_rational_kernel)
        & cb.rbf(short, 0.138, sd=0.197)
        & cb.observe(trend + season + medium + short, table["co2"] - table["co2"].mean(), sd=0.0336**0.5)
    )
    assert post.log_evidence == pytest.approx(-83.214, abs=1e-3)  # the published parameters are rounded


@pytest.mark.slow
def test_meuse_kriging_matches_gstat(shared_data):
    directory, nugget = shared_data("meuse"), 0.05066243
    table, cells = pd.read_csv(directory / "meuse.csv"), pd.read_csv(directory / "meuse_grid.csv")

    def compute_spherical_kernel(p, q):
        r = jnp.minimum(jnp.sqrt(((p[:, None] - q) ** 2).sum(-1)) / 897.0209, 1)
        return 0.59060780 * (1 - 1.5 * r + 0.5 * r**3)

    def summarize(values):
        low, first, median, third, high = np.quantile(values, [0, 0.25, 0.5, 0.75, 1])
        return [low, first, median, values.mean(), third, high]

    f, level = cb.Field("f", cb.Points(table[["x", "y"]])), cb.linear(table, [])
    post = sample_converged(
        cb.kernel(f, compute_spherical_kernel) & cb.observe(level + f, np.log(table["zinc"]), sd=nugget**0.5)
    )

    # The figures belong to ordinary kriging, which the draws must then match in every cell.
    known, new = table[["x", "y"]].to_numpy(float), cells[["x", "y"]].to_numpy(float)
    with jax.enable_x64(True):
        inner, cross = (
            np.array(compute_spherical_kernel(known, known)),
            np.array(compute_spherical_kernel(known, new)),
        )
    system = np.pad(inner + nugget * np.eye(len(known)), (0, 1), constant_values=1)
    system[-1, -1] = 0
    rhs = np.vstack([cross, np.ones(len(new))])
    weights = np.linalg.solve(system, rhs)
    mean, variance = np.log(table["zinc"]) @ weights[:-1], inner[0, 0] + nugget - (weights * rhs).sum(0)
    assert summarize(mean) == pytest.approx(
        [4.7765547, 5.2376293, 5.5728839, 5.7072287, 6.1717619, 7.4399911]
    )
    assert summarize(variance) == pytest.approx(
        [0.0854949, 0.1372864, 0.1621838, 0.1853319, 0.2116152, 0.5002756], abs=1e-6
    )
    predicted = post.predict(level.at(cells) + f.at(cells[["x", "y"]])).values
    oracle.assert_mean(predicted, mean)
    oracle.assert_sd(predicted, np.sqrt(variance))
