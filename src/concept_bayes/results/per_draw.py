"""Quantities with one value per draw: pointwise log likelihoods, replicated data and log prior densities."""

from dataclasses import replace

import jax
import numpy as np
from jax.tree_util import Partial
from numpyro.distributions import Distribution

from concept_bayes.linalg.compilation import CompiledFunction, Static
from concept_bayes.model.concept import DataConcept
from concept_bayes.model.expression import Param
from concept_bayes.model.likelihoods.observation import Observation
from concept_bayes.model.prior_density import compute_prior_log_density
from concept_bayes.results.catalog import get_observed_values
from concept_bayes.results.coordinates import ArrayAxes
from concept_bayes.results.posterior_data import PosteriorData
from concept_bayes.results.predictive import predict
from concept_bayes.results.selection import DrawSelection, check_draws_size
from concept_bayes.results.tree import build_row_axes, get_draw_shape


def build_term_axes(data: DataConcept) -> ArrayAxes:
    """The axis of the log likelihood terms of ``data``: that of its values, if each value has one term."""
    term_count = data.log_likelihood.size
    if term_count == get_observed_values(data).size and not getattr(data, "is_density", False):
        return build_row_axes(data)
    return ArrayAxes.from_index(f"{data.name}_term", np.arange(term_count))


def compute_log_likelihoods(posterior: PosteriorData, data: DataConcept) -> np.ndarray:
    """The pointwise log likelihood at β = 1, with shape (draw, term)."""
    selection = DrawSelection.from_run(posterior.catalog, posterior.run)
    check_draws_size(len(selection), data.log_likelihood.size)
    return selection.evaluate_columns(data.log_likelihood)


def draw_replicates(posterior: PosteriorData, data: DataConcept) -> np.ndarray:
    """Predictive draws for the rows of ``data`` that are not missing, with shape (draw, row)."""
    draws = predict(posterior.catalog, posterior.run, None, data.name, None, {}).to_numpy()
    pooled = draws.reshape(draws.shape[0] * draws.shape[1], -1)
    return pooled[:, data.observed_indices] if isinstance(data, Observation) else pooled


def compute_log_prior(param: Param, values: np.ndarray) -> np.ndarray:
    """The log prior density at each draw of ``values``, whose last axes have the shape of ``param``."""
    log_prob = CompiledFunction(Partial(_compute_log_prob, Static(param.is_discrete), param.prior))
    batch_shape = values.shape[: values.ndim - len(param.shape)]
    return np.asarray(log_prob(np.asarray(values, float)).reshape(*batch_shape, -1).sum(-1))


def _compute_log_prob(is_discrete: Static, prior: Distribution, values: jax.Array) -> jax.Array:
    return compute_prior_log_density(prior, values.astype(int) if is_discrete.value else values)


def thin_fields(posterior: PosteriorData, count: int) -> PosteriorData:
    """``posterior`` with its fields at evenly spaced draws, about ``count`` over all chains."""
    run = posterior.run
    chain_count, draw_count = get_draw_shape(run)
    step = -(-chain_count * len(run.kept_indices) // max(count, 1))
    if step <= 1:
        return posterior
    fields = {name: values[:, ::step] for name, values in run.fields.items()}
    run = replace(
        run, fields=fields, kept_indices=run.kept_indices[::step], info=run.info | {"num_samples": draw_count}
    )
    return replace(posterior, run=run)
