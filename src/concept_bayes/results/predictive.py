"""Posterior predictive draws: new data from the likelihood of a data set."""

from collections.abc import Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import xarray as xr
from jax.tree_util import Partial

from concept_bayes.inference.run import Run
from concept_bayes.linalg.compilation import CompiledFunction, Static
from concept_bayes.model.coordinates import Coordinates
from concept_bayes.model.expression import Operand
from concept_bayes.model.likelihoods.observation import Observation
from concept_bayes.model.likelihoods.outcomes import Predictor
from concept_bayes.model.likelihoods.point_process import PointProcessData
from concept_bayes.results.branches import BranchCondition
from concept_bayes.results.catalog import Catalog, get_by_name
from concept_bayes.results.coordinates import ArrayAxes, build_labeled_coordinates
from concept_bayes.results.kriging import derive_rng
from concept_bayes.results.selection import DrawSelection, check_draws_size
from concept_bayes.storage.missing import MissingFunctionError

_MAX_RATE = 1e15  # beyond it, a Poisson count equals its mean to seven digits, and nears the limit of 2**53
_MAX_DIRECT_RATE = 1e9  # NumPy's acceptance test has a rounding error of about 1e-16 · rate · log(rate)
_ARRIVAL_MARGIN = 10.0  # in sds; an arrival time exceeds it with a probability below 1e-20


class MissingSamplerError(MissingFunctionError, NotImplementedError):
    """New data were requested from a family whose distribution does not implement ``sample``."""

    def __init__(self, message: str) -> None:
        ValueError.__init__(self, message)


def predict(
    catalog: Catalog,
    run: Run,
    e: Predictor | str | None,
    like: str | None,
    given: BranchCondition | None,
    arguments: Mapping[str, Operand],
) -> xr.DataArray:
    """Draw one new data set for each posterior draw. See `Posterior.predict` for the parameters."""
    if like is None:
        like = next(iter(catalog.data)) if len(catalog.data) == 1 else "obs"
    data = get_by_name(catalog.data, like, "data set")
    assert isinstance(data, Observation | PointProcessData)
    if e is not None or arguments:
        data = _replace_inputs(catalog, data, e, arguments)
    coordinates = data.coordinates if isinstance(data, Observation) else data.e.coordinates
    selection = DrawSelection.from_run(catalog, run, given)
    check_draws_size(len(selection), coordinates.size)
    selection = selection.prepare(data.expressions)
    seeds = derive_rng(run.info.get("seed"), "predict", like).integers(2**62, size=len(selection))
    draws = _draw_in_batches(data, selection, seeds, run.info.get("beta", 1.0))
    if (shape := draws.shape[1:]) != coordinates.shape:  # a custom family at new points
        coordinates = next((e.coordinates for e in data.expressions if e.shape == shape), Coordinates(shape))
    if isinstance(data, Observation) and coordinates is data.predictors[0].coordinates:
        coordinates = build_labeled_coordinates(data.predictors[0])
    array = selection.build_array(draws, ArrayAxes.from_coordinates(coordinates, f"{like}_dim"), like)
    return (
        array.assign_attrs(classes=list(data.classes))
        if isinstance(data, Observation) and data.classes
        else array
    )


def _replace_inputs(
    catalog: Catalog,
    data: Observation | PointProcessData,
    e: Predictor | str | None,
    arguments: Mapping[str, Operand],
) -> Observation:
    if isinstance(data, PointProcessData):
        raise ValueError(
            f"{data.name!r} holds positions, so predict() gives counts on its own grid. Omit the expression and "
            "the arguments."
        )
    if data.function is None:
        return data.replace_inputs(catalog.resolve_expression(e) if isinstance(e, str) else e, arguments)
    predictors = tuple(map(catalog.resolve_expression, e if isinstance(e, tuple | list) else [e]))
    if arguments or len(predictors) != len(data.predictors):
        raise ValueError(
            f"The family of {data.name!r} takes {len(data.predictors)} expressions and nothing else."
        )
    return replace(data, predictors=predictors)


def _draw_in_batches(
    data: Observation | PointProcessData, selection: DrawSelection, seeds: np.ndarray, beta: float
) -> np.ndarray:
    """Each draw has its own seed, so the result does not depend on the batch size."""
    if isinstance(data, PointProcessData):
        point_count = float(len(data.positions)) if data.is_density else None
        with np.errstate(divide="ignore"):  # Nodes outside the window have no weight.
            sample = Partial(_sample_node_counts, np.log(data.quadrature), point_count)
    else:
        shape = data.y.shape if data.function is not None and data.predictors[0].size == 1 else ()
        sample = Partial(_sample_values, Static((data.likelihood, len(data.predictors), shape)), float(beta))
    sample_batch, draws = CompiledFunction(Partial(_map_over_draws, sample)), np.empty((0,))
    for rows, inputs in selection.iterate_batches(data.expressions):
        try:
            values = sample_batch(seeds[rows], inputs)
        except NotImplementedError as error:
            raise MissingSamplerError(
                f"The family of {data.name!r} cannot draw new data, because its distribution does not "
                "implement sample(). Add the method sample(self, key, sample_shape=()) to that class."
            ) from error
        if isinstance(values, Partial):
            generators = map(np.random.default_rng, seeds[rows])
            values = np.array(list(map(values.func, *values.args, generators, strict=True)), float)
        if not rows.start:
            draws = np.empty((len(selection), *values.shape[1:]))
        draws[rows] = values
    return draws


def _map_over_draws(sample: Partial, seeds: jax.Array, inputs: list[jax.Array]) -> jax.Array | Partial:
    """The draws or, for counts, a NumPy sampler with its arguments. JAX's take over a second to compile."""
    return jax.vmap(lambda seed, values: sample(jax.random.key(seed), *values))(seeds, inputs)


def _sample_values(
    structure: Static, beta: jax.Array, key: jax.Array, *inputs: jax.Array
) -> jax.Array | Partial:
    """Draw y once. It is NaN at the rows where an argument is, and Gaussian noise has the variance sd²/β."""
    likelihood, predictor_count, shape = structure.value
    predictors, arguments = inputs[:predictor_count], inputs[predictor_count:]
    valid_arguments = [jnp.where(jnp.isnan(argument), 1.0, argument) for argument in arguments]
    if likelihood.is_gaussian:
        valid_arguments[0] /= jnp.sqrt(beta)
    distribution = likelihood(*predictors, *valid_arguments)
    sample_shape = shape[: max(0, len(shape) - len(distribution.shape()))]

    def mask_rows(values: jax.Array) -> jax.Array:
        for argument in arguments:
            values = jnp.where(jnp.isnan(argument), jnp.nan, values)
        return values

    def broadcast_parameter(values: jax.Array) -> jax.Array:
        return mask_rows(jnp.broadcast_to(values, distribution.shape(sample_shape)).astype(float))

    if type(distribution).sample is dist.Poisson.sample:
        return Partial(_draw_poisson, broadcast_parameter(distribution.rate))
    if type(distribution).sample is dist.GammaPoisson.sample:  # which includes the negative binomials
        parameters = distribution.concentration, distribution.rate
        return Partial(_draw_gamma_poisson, *map(broadcast_parameter, parameters))
    return mask_rows(distribution.sample(key, sample_shape))


def _sample_node_counts(
    log_weights: jax.Array, point_count: jax.Array | None, key: jax.Array, log_intensity: jax.Array
) -> jax.Array | Partial:
    """Draw the count at each node: Poisson, or multinomial with a total of ``point_count``."""
    log_rates = log_intensity + log_weights
    if point_count is None:
        return Partial(_draw_poisson, jnp.exp(log_rates))
    # NumPyro's multinomial draws each point, which takes memory for points × nodes.
    return jax.random.multinomial(key, point_count, jax.nn.softmax(log_rates.ravel())).reshape(
        log_rates.shape
    )


def _draw_poisson(rate: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw Poisson counts, by the reduction of Ahrens and Dieter (1974) for large rates. A NaN rate gives NaN.

    Arrival m of a unit-rate process has the time T ~ Gamma(m). If T < λ, then Poisson(λ) = m + Poisson(λ − T).
    """
    is_sampled = (rate >= 0) & (rate < _MAX_RATE)
    remaining = np.where(is_sampled, rate, 0.0)
    arrivals = np.floor(remaining - _ARRIVAL_MARGIN * np.sqrt(remaining)) * (remaining > _MAX_DIRECT_RATE)
    counts = arrivals + rng.poisson(np.maximum(remaining - rng.standard_gamma(np.abs(arrivals)), 0.0))
    return np.where(is_sampled, counts, np.where(rate < 0, np.nan, rate))


def _draw_gamma_poisson(concentration: np.ndarray, rate: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    with np.errstate(all="ignore"):
        gamma = rng.standard_gamma(np.where(concentration >= 0, concentration, np.nan))
        return _draw_poisson(gamma / rate, rng)
