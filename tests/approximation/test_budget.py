"""The pilot fit stays within its limit on factorizations."""

import numpy as np
import pytest

import concept_bayes as cb
from concept_bayes.approximation.errors import PilotBudgetError
from concept_bayes.approximation.mode_fit import ModeFitter
from concept_bayes.approximation.pilot import fit_pilot
from concept_bayes.approximation.target import Target
from concept_bayes.lowering.assembly import Assembly
from concept_bayes.lowering.lower import lower_model


@pytest.fixture(scope="module")
def target():
    h = cb.Field("h", cb.Grid(x=30))
    y = np.sin(np.arange(30) / 4) + 0.2 * np.random.default_rng(0).normal(size=30)
    return Target(lower_model(cb.smooth(h) & cb.observe(h, y)), 1.0, 0, max_configurations=1)


def fit_approximation(target, max_factorizations):
    fitter = ModeFitter(target, False, True, max_factorizations)
    return fitter.fit_parameter_proposals(fit_pilot(fitter)[0])[0]


def test_pilot_fit_omits_optional_work_and_finds_the_same_mode(target, monkeypatch):
    calls, build_gaussian = [], Assembly.build_gaussian
    monkeypatch.setattr(Assembly, "build_gaussian", lambda *args: calls.append(1) or build_gaussian(*args))
    expected = fit_approximation(target, None).laplace_approximations[0]
    assert len(calls) > 100
    calls.clear()
    center = fit_approximation(target, 100).laplace_approximations[0].center
    assert len(calls) <= 100
    assert expected.compute_distance(center) < 0.5


def test_pilot_fit_raises_if_the_required_work_exceeds_the_limit(target):
    with pytest.raises(PilotBudgetError, match="max_factorizations=5"):
        fit_approximation(target, 5)
