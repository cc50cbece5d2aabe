import jax
import numpy as np

import concept_bayes as cb
from concept_bayes.linalg.compilation import CompiledFunction
from concept_bayes.lowering.lower import lower_model

NODE_COUNT = 6
FIELD = cb.Field("h", cb.Grid(x=NODE_COUNT))
X, TEMPLATE, Y = np.random.default_rng(0).normal(size=(3, NODE_COUNT))
COUNTS = np.arange(NODE_COUNT)
COVARIANCE = np.exp(-np.abs(np.subtract.outer(COUNTS, COUNTS)) / 2)


def test_lower_model_classifies_terms():
    model = (
        cb.smooth(FIELD, weight=1)
        & cb.concept(FIELD, covariance=COVARIANCE)
        & cb.observe(FIELD, Y, sd=1)
        & cb.observe(FIELD, COUNTS, family="poisson", name="counts")
        & cb.distance(FIELD, lambda residual: residual**4)
    )
    ir = lower_model(model)
    assert (len(ir.prior_terms), len(ir.conjugate_terms)) == (2, 1)
    assert (len(ir.quadratic_terms), len(ir.covariance_terms), len(ir.nonquadratic_terms)) == (2, 1, 2)
    assert [data.name for data in ir.nonconjugate_data] == ["counts"]
    assert not ir.is_gaussian


def test_energy_function_compiles_nothing_for_new_data(caplog):
    def evaluate_energy(y, counts):
        prior = cb.smooth(FIELD, 1, weight=2) & cb.near(FIELD.convolve([0.25, 0.5, 0.25]), y, weight=1)
        data = cb.observe(FIELD, y, sd=0.5) & cb.observe(FIELD, counts, family="poisson", name="counts")
        ir = lower_model(prior & data)
        arguments = X, ir.compute_term_values(), ir.fixed_multiplicities
        energy = CompiledFunction(ir.build_energy_function())
        caplog.clear()
        with jax.log_compiles():
            return float(energy(*arguments)), "Compiling" in caplog.text

    first_energy, first_compiles = evaluate_energy(Y, COUNTS)
    second_energy, second_compiles = evaluate_energy(TEMPLATE, COUNTS[::-1] + 1)
    assert first_energy != second_energy
    assert (first_compiles, second_compiles) == (True, False)
