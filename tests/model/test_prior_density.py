import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

from concept_bayes.model.prior_density import compute_prior_log_density


@pytest.mark.parametrize(("alpha", "beta"), [(0.5, 0.5), (1.0, 1.0), (1.0, 3.0), (200.0, 7.0)])
def test_beta_log_density_matches_scipy_up_to_boundaries(alpha, beta):
    values = np.array([0, 1e-30, 0.3, 1 - 1e-12, 1])
    with jax.enable_x64(True):
        actual = np.asarray(compute_prior_log_density(dist.Beta(alpha, beta), values))
    np.testing.assert_allclose(actual, stats.beta(alpha, beta).logpdf(values), atol=1e-11)
