"""Probes: checksums of the output of the user's code on reproducible inputs, which a file stores in its place.

The inputs are some draws of the run, then seeded values from 1e-3 to 1e6 of each sign. The latter are omitted for
code with a while loop or a callback, which may not terminate or may raise outside the range that was sampled.
"""

import hashlib
import json
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeIs

import jax
import jax.numpy as jnp
import numpy as np
from scipy.sparse.linalg import LinearOperator

from concept_bayes.linalg.compilation import CompiledFunction, use_float64
from concept_bayes.model.concept import Concept
from concept_bayes.model.concepts.kernels import CustomKernel
from concept_bayes.model.coordinates import Coordinates
from concept_bayes.model.expression import Expr, FunctionCall, Param
from concept_bayes.model.function import Function, has_fixed_cost, trace_function
from concept_bayes.model.likelihoods.observation import CustomFamily, Observation
from concept_bayes.storage.encode import FUNCTION_NAMES, encode_value, is_storable, is_stored_as_matrix
from concept_bayes.storage.missing import PLACEHOLDER_TYPES
from concept_bayes.storage.objects import iterate_graph

type CodeSite = FunctionCall | CustomKernel | Observation | Param | LinearOperator
"""A part of a model that directly contains a function, prior or operator of the user's."""

type Draw = Mapping[str, np.ndarray]
"""The value of each field and parameter."""

# Saved probes depend on the next three constants, so they are part of the file format.
_BUCKET_COUNT = 16
_INPUT_SCALES = 10.0 ** np.arange(-3, 7)
_KERNEL_OFFSETS = np.concatenate([np.zeros(4), np.geomspace(1e-6, 3, 14), -np.geomspace(1e-5, 2, 14)])
_INPUT_PERTURBATION = 1e-11  # relative; measures the conditioning of the code


def get_code(site: CodeSite | Function) -> object:
    """The user's function, prior or operator."""
    if isinstance(site, Param):
        return site.prior
    if isinstance(site, LinearOperator):
        return site
    function = site if isinstance(site, Function) else site.function
    call = None if function is None else function.call
    return call.call if isinstance(call, CustomFamily) else call


def get_code_key(site: CodeSite) -> Hashable:
    """Equal for sites that share their code, so that one probe covers them."""
    return id(site) if isinstance(site, Param | LinearOperator) else site.function


def is_code_site(value: object) -> TypeIs[CodeSite]:
    if isinstance(value, FunctionCall | CustomKernel | Observation):
        return (code := get_code(value)) is not None and id(code) not in FUNCTION_NAMES
    if isinstance(value, LinearOperator):
        return not is_stored_as_matrix(value)
    return isinstance(value, Param) and not is_storable(value.prior)


def has_placeholder(site: CodeSite | Function) -> bool:
    return isinstance(get_code(site), PLACEHOLDER_TYPES)


def find_code_sites(model: Concept | Expr) -> list[CodeSite]:
    """One site for each piece of the user's code, inner ones first."""
    sites: dict[Hashable, CodeSite] = {}
    for value in iterate_graph(model):
        if is_code_site(value):
            sites.setdefault(get_code_key(value), value)
    return list(sites.values())


def build_log_prior_expression(param: Param) -> FunctionCall:
    call = partial(_compute_log_prior, param)
    digest, shape = trace_function(call, [param.shape])
    return FunctionCall(Function(call, digest), (param,), Coordinates(shape))


def _compute_log_prior(param: Param, value: jax.Array) -> jax.Array:
    prior = jax.tree.map(jnp.asarray, param.prior)  # a tracer cannot index a NumPy array
    return jnp.asarray(prior.log_prob(value.astype(int) if param.is_discrete else value))


def _build_expression(site: FunctionCall | CustomKernel | Observation | Param) -> Expr:
    """An expression that calls the site's code, at new positions and missing rows too."""
    if isinstance(site, Param):
        return build_log_prior_expression(site)
    if isinstance(site, Observation):
        return replace(site, y=np.where(np.isnan(site.y), site.values[0], site.y)).log_likelihood
    if isinstance(site, CustomKernel):
        positions = site.e.coordinates.get_positions()
        extents = np.where(np.ptp(positions, axis=0) > 0, np.ptp(positions, axis=0), 1)
        indices = np.arange(len(_KERNEL_OFFSETS)) * len(positions) // len(_KERNEL_OFFSETS)
        shifted_positions = positions[indices] + _KERNEL_OFFSETS[:, None] * extents
        return replace(site, sd=None).build_correlation(positions, shifted_positions)
    return site


def _draw_uniform(seed: int, shape: tuple[int, ...]) -> np.ndarray:
    """Values from 0.5 to 1.5. NumPy guarantees the stream of `RandomState`, but not that of `Generator`."""
    return np.asarray(np.random.RandomState(seed).uniform(0.5, 1.5, shape))


def _iterate_inputs(e: Expr, draws: Sequence[Draw]) -> Iterator[Draw]:
    shapes = {name: leaf.shape for name, leaf in sorted({**e.fields, **e.params}.items())}
    if not shapes:
        yield {}
        return
    yield from ({name: np.asarray(draw[name], float) for name in shapes} for draw in draws)
    calls = [node for node in e.walk() if isinstance(node, FunctionCall)]
    if all(has_fixed_cost(node.function.call, [arg.shape for arg in node.args]) for node in calls):
        base = {name: _draw_uniform(seed, shape) for seed, (name, shape) in enumerate(shapes.items())}
        for scale in _INPUT_SCALES:
            for sign, shift in ((1, 0), (-1, 0), (2, 1)):
                yield {name: sign * scale * (values - shift) for name, values in base.items()}


def _sum_buckets(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Weighted sums of the finite values, then the total weight of the others."""
    is_finite = np.isfinite(values)
    buckets = np.arange(len(values)) % _BUCKET_COUNT
    sums = np.bincount(buckets, np.where(is_finite, values, 0) * weights, min(len(values), _BUCKET_COUNT))
    return np.append(sums, weights[~is_finite].sum())


def _iterate_outputs(site: CodeSite, draws: Sequence[Draw]) -> Iterator[Callable[[float], np.ndarray]]:
    """For each input, a function from a factor on that input to the flattened output."""
    if isinstance(site, LinearOperator):
        vector = _draw_uniform(0, site.shape[1:]) - 0.9
        yield lambda factor: np.ravel(site @ (factor * vector)).astype(float)
        return
    e = _build_expression(site)
    evaluate = CompiledFunction(e.to_jax_function())
    discrete_names = {name for name, param in e.params.items() if param.is_discrete}

    def compute_output(inputs: Draw, factor: float) -> np.ndarray:
        scaled = {
            name: np.asarray(values if name in discrete_names else factor * values)
            for name, values in inputs.items()
        }
        return np.ravel(evaluate(scaled)).astype(float)

    yield from (partial(compute_output, inputs) for inputs in _iterate_inputs(e, draws))


@use_float64
@np.errstate(all="ignore")
def compute_probe(site: CodeSite, draws: Sequence[Draw]) -> np.ndarray:
    """A checksum of the site's output that is continuous in it, with one row for each input."""
    outputs = (compute_output(1.0) for compute_output in _iterate_outputs(site, draws))
    return np.array([_sum_buckets(output, _draw_uniform(0, output.shape)) for output in outputs])


@use_float64
@np.errstate(all="ignore")
def matches_probe(site: CodeSite, draws: Sequence[Draw], probe: np.ndarray, tolerance: float) -> bool:
    """Whether the site gives the rows of ``probe``, to a relative ``tolerance`` and the conditioning of its code."""
    finite_rows: np.ndarray = np.nan_to_num(probe[: len(draws)], posinf=0, neginf=0)
    absolute_tolerance = 1e-4 * tolerance * abs(finite_rows).max(0, initial=0)
    for expected, compute_output in zip(probe, _iterate_outputs(site, draws), strict=False):
        output = compute_output(1.0)
        weights = _draw_uniform(0, output.shape)
        actual = _sum_buckets(output, weights)
        if actual.shape != expected.shape:
            return False
        changes = np.abs(compute_output(1 + _INPUT_PERTURBATION) - output)
        errors = _sum_buckets(
            tolerance * np.abs(output) + np.where(np.isfinite(changes), changes, 0), weights
        )
        errors[-1] = tolerance * actual[-1]
        is_overflow = ~np.isfinite(actual) & ~np.isfinite(expected)
        if not ((np.abs(actual - expected) <= errors + absolute_tolerance) | is_overflow).all():
            return False
    return True


def compute_fingerprint(model: Concept) -> str:
    """A digest of all that a saved result stores of ``model``, and of what the user's code in it computes.

    Examples
    --------
    >>> import concept_bayes as cb
    >>> h = cb.Field("h", cb.Grid(x=3))
    >>> first, second, third = (compute_fingerprint(cb.near(h, template)) for template in (0, 0, 1))
    >>> first == second != third
    True
    """
    sites = find_code_sites(model)  # the model contains a digest of each function already
    priors = [build_log_prior_expression(site).function.digest for site in sites if isinstance(site, Param)]
    operators = [
        compute_probe(site, ()).astype(np.float32) for site in sites if isinstance(site, LinearOperator)
    ]
    nodes, arrays = encode_value((model, priors, operators))
    digest = hashlib.sha256(json.dumps(nodes).encode())
    for array in arrays:
        digest.update(f"{array.dtype.str}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
