import numpy as np
import pytest

import concept_bayes as cb

FIELD = cb.Field("h", cb.Grid(x=8))
MODEL = cb.smooth(FIELD) & cb.observe(FIELD, np.sin(np.arange(8)), sd=0.3)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "expected"), [("auto", "surrogate"), ("nuts", "posterior")])
def test_statistics_name_their_target(method, expected):
    post = cb.sample(MODEL, method=method, num_samples=50, num_chains=2, progress=False)
    statistics = post.idata.sample_stats
    assert post.info["sample_stats_target"] == statistics["energy"].attrs["target"] == expected
    assert any("surrogate" in note for note in post.diagnose().notes) == (expected == "surrogate")
    assert ("numpyro_nuts" in post.info["plan"]["kernels"]) == (method == "nuts")
    assert ("thinning_factor" in statistics) == (method == "nuts")
    assert not statistics["irreversible_steps"].any()
