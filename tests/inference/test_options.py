"""The validation of the arguments of a run, and their JSON form."""

import json

import jax
import numpy as np
import numpyro.distributions as dist
import pytest

import concept_bayes as cb
from concept_bayes.inference.options import SamplingOptions

PERIOD = cb.Param("period", dist.Uniform(1, 5))


def test_options_are_stored_as_json_values():
    init = [{PERIOD: np.float32(3), "offsets": np.arange(2)}, {"period": 2}]
    values = SamplingOptions(init=init, device=jax.devices("cpu")[0], target_ess=np.int64(400)).to_json()
    assert json.loads(json.dumps(values)) == values
    assert values["init"] == [{"period": 3, "offsets": [0, 1]}, {"period": 2}]
    assert (values["device"], values["target_ess"]) == ("cpu:0", 400)
    assert SamplingOptions(init={"period": 2}).init == ({"period": 2},)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"init": 3.1}, "init must map parameters to values"),
        ({"init": {0: 3.1}}, "not a parameter"),
        ({"init": {"period": np.nan}}, r"init\['period'\] contains NaN"),
        ({"init": {"period": 2, PERIOD: 3}}, "two values for 'period'"),
        ({"device": "gpu:first"}, "device must be"),
        ({"device": 0}, "device must be"),
        ({"target_ess": 0}, "target_ess must be a finite number above zero"),
    ],
)
def test_invalid_option_is_rejected(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        SamplingOptions(**settings)
