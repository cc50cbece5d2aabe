"""The energy of a model at given values of its fields: the implementation of `Concept.energy`."""

from collections.abc import Mapping
from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from concept_bayes.interop.supports import build_equality_test
from concept_bayes.linalg.compilation import CompiledFunction
from concept_bayes.linalg.float64 import call_in_float64
from concept_bayes.linalg.tracing import evaluate_eagerly, has_tracer
from concept_bayes.lowering.energy import build_model_energy_function
from concept_bayes.lowering.lower import lower_model
from concept_bayes.lowering.mixture import PriorMixture
from concept_bayes.lowering.tracing import require_concrete_values
from concept_bayes.model.checks import as_finite_array, as_positive_float
from concept_bayes.model.concept import Concept, NamedArrays
from concept_bayes.model.expression import Values

type HashableParams = tuple[tuple[str, tuple[int, ...], bytes], ...]
"""The name, shape and float64 bytes of each parameter."""


def compute_energy(
    model: Concept, values: NamedArrays, beta: float = 1.0, params: NamedArrays | None = None
) -> float | jax.Array:
    """The energy E of ``model`` at the fields ``values``. `Concept.energy` documents the parameters."""
    require_concrete_values("energy()", model, beta, params)
    fields, hashable_params = validate_field_values("energy", model, values), freeze_parameters(params or {})
    energy = _compile_energy(model, as_positive_float(beta, "beta"), hashable_params)
    if has_tracer(fields):
        return call_in_float64(energy.function, fields)
    return float(evaluate_eagerly(energy)(fields))


@lru_cache(maxsize=4)
@evaluate_eagerly
def _compile_energy(model: Concept, beta: float, params: HashableParams) -> CompiledFunction:
    """Cached, because callers evaluate one model many times, and its normalizers cost factorizations."""
    ir = lower_model(model)
    mixture = PriorMixture(ir, ir.compute_term_values(thaw_parameters(params)))
    energy = build_model_energy_function(mixture, mixture.build_density_function(beta), beta)
    return CompiledFunction(Partial(_restrict_energy, energy, build_equality_test(ir.layout)))


def _restrict_energy(energy: Partial, test_equalities: Partial, fields: Values) -> jax.Array:
    return jnp.where(test_equalities(fields), energy(fields), jnp.inf)


def freeze_parameters(params: Mapping[str, object]) -> HashableParams:
    arrays = {name: as_finite_array(value, name) for name, value in params.items()}
    return tuple((name, array.shape, array.tobytes()) for name, array in arrays.items())


def thaw_parameters(params: HashableParams) -> dict[str, np.ndarray | jax.Array]:
    return {name: np.frombuffer(buffer).reshape(shape) for name, shape, buffer in params}


def validate_field_values(
    caller: str, model: Concept, values: NamedArrays
) -> dict[str, np.ndarray | jax.Array]:
    """The value of each field in the field's shape. Labeled values are aligned, and scalars are broadcast."""
    if not isinstance(values, Mapping):
        example = next(iter(model.fields), "h")
        raise TypeError(
            f"{caller}() takes the values of the fields by name, as in {caller}({{{example!r}: values}}), but got "
            f"{type(values).__name__}."
        )
    if missing_names := [name for name in model.fields if name not in values]:
        raise ValueError(
            f"No values were given for the field {missing_names[0]!r}. The fields are {list(model.fields)}."
        )
    fields = {}
    for name, field in model.fields.items():
        description = f"The value of {name!r}"
        array = (
            jnp.asarray(values[name])
            if has_tracer(values[name])
            else as_finite_array(field.coordinates.align(values[name], description), description)
        )
        if array.shape not in (field.shape, (field.size,), ()):
            raise ValueError(f"{description} has shape {array.shape}, but the field has shape {field.shape}.")
        fields[name] = array.reshape(field.shape) if array.shape else array + np.zeros(field.shape)
    return fields
