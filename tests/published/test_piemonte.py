"""PM10 in Piemonte (Cameletti et al., 2013): a Matérn field at 34 stations, with an AR(1) over 182 days."""

import numpy as np
import pandas as pd
import pytest

import concept_bayes as cb

COVARIATES = ["A", "UTMX", "UTMY", "WS", "TEMP", "HMIX", "PREC", "EMI"]

# Generalized least squares and kriging with the dense covariance, at the paper's posterior means of the parameters.
EXPECTED_COEFFICIENTS = [3.590, -0.188, -0.159, -0.215, -0.060, -0.122, -0.023, -0.054, 0.031]
EXPECTED_RMSE = 0.359


@pytest.mark.slow
def test_coefficients_and_validation_error_at_the_published_parameters(shared_data):
    paths = [shared_data("piemonte_pm10") / name for name in ("pm10.csv", "pm10_validation.csv")]
    tables = [pd.read_csv(path, parse_dates=["date"]) for path in paths]
    center, scale = tables[0][COVARIATES].mean(), tables[0][COVARIATES].std()
    training, validation = (table.dropna(subset="PM10") for table in tables)
    stations = cb.Points(pd.concat(tables)[["UTMX", "UTMY"]].drop_duplicates())
    u = cb.Field("u", cb.Product(stations, cb.Grid(date=("2005-10-01", "2006-03-31", "1D"))))
    coefficients = cb.Field("coefficients", cb.Labels(["intercept", *COVARIATES]))

    def build_predictor(table):
        design = np.column_stack([np.ones(len(table)), (table[COVARIATES] - center) / scale])
        return u.at(table) + design @ coefficients

    prior = cb.matern(u, 275 / 2, nu=1, template=0, sd=1.2762**0.5, kronecker=cb.AR1("date", 0.9601))
    data = cb.observe(build_predictor(training), np.log(training.PM10), sd=0.0326**0.5)
    post = cb.sample(prior & data, num_samples=500, seed=0, progress=False)
    table = post.table(coefficients)
    assert post.info["plan"]["solver"] == "kronecker"
    assert (np.abs(table["mean"] - EXPECTED_COEFFICIENTS) < 5e-4 + 4 * table["sd"] / np.sqrt(2000)).all()
    errors = post.table(build_predictor(validation))["mean"].to_numpy() - np.log(validation.PM10.to_numpy())
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(EXPECTED_RMSE, abs=0.003)
