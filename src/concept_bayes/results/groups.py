"""The groups of an ArviZ tree that must be computed: log_likelihood, log_prior and the predictive draws."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
import xarray as xr

from concept_bayes.results.catalog import get_by_name, get_observed_values
from concept_bayes.results.coordinates import SCALAR_AXES
from concept_bayes.results.per_draw import (
    build_term_axes,
    compute_log_likelihoods,
    compute_log_prior,
    draw_replicates,
)
from concept_bayes.results.posterior_data import PosteriorData
from concept_bayes.results.selection import DrawSelection
from concept_bayes.results.tree import build_row_axes, convert_data_dtype, get_draw_shape
from concept_bayes.storage.missing import MissingFunctionError

MAX_DEFAULT_GROUP_SIZE = 2**24
"""The maximum number of values (128 MB) in a group that `Posterior.idata` computes by default."""


def add_small_groups(posterior: PosteriorData, tree: xr.DataTree) -> xr.DataTree:
    """A copy of ``tree`` with each group that is small and needs no function that a loaded result lacks."""
    tree, run = tree.copy(), posterior.run
    row_count = sum(
        max(get_observed_values(data).size, len(getattr(data, "positions", ())))
        for data in posterior.catalog.data.values()
    )
    is_small = row_count * get_draw_shape(run)[0] * len(run.kept_indices) <= MAX_DEFAULT_GROUP_SIZE
    for name, build_group in _get_builders(posterior).items() if len(run.kept_indices) else ():
        if is_small or name == "log_prior":
            with suppress(MissingFunctionError):
                tree[name] = xr.DataTree(build_group(posterior))
    return tree


def add_named_groups(posterior: PosteriorData, tree: xr.DataTree, names: Sequence[str]) -> xr.DataTree:
    """A copy of ``tree`` with the groups ``names``, or with all groups if ``names`` is empty."""
    tree, builders = tree.copy(), _get_builders(posterior)
    for name in names or builders:
        if name not in tree.children:
            tree[name] = xr.DataTree(get_by_name(builders, name, "group")(posterior))
    return tree


def _get_builders(posterior: PosteriorData) -> dict[str, Callable[[PosteriorData], xr.Dataset]]:
    builders: dict[str, Callable[[PosteriorData], xr.Dataset]] = {}
    if posterior.catalog.model.params:
        builders["log_prior"] = _build_log_prior
    if posterior.catalog.data and posterior.is_prior:
        builders["prior_predictive"] = _build_predictive
    elif posterior.catalog.data:
        builders |= {"log_likelihood": _build_log_likelihood, "posterior_predictive": _build_predictive}
    return builders


def _build_log_likelihood(posterior: PosteriorData) -> xr.Dataset:
    """The likelihood is raised to the power β, as it is in the posterior."""
    selection, arrays = DrawSelection.from_run(posterior.catalog, posterior.run), {}
    for name, data in posterior.catalog.data.items():
        values = posterior.beta * compute_log_likelihoods(posterior, data)
        arrays[name] = selection.build_array(values, build_term_axes(data))
    return xr.Dataset(arrays)


def _build_predictive(posterior: PosteriorData) -> xr.Dataset:
    selection = DrawSelection.from_run(posterior.catalog, posterior.run)
    arrays, errors = {}, []
    for name, data in posterior.catalog.data.items():
        try:
            values = convert_data_dtype(posterior.catalog, name, draw_replicates(posterior, data))
            arrays[name] = selection.build_array(values, build_row_axes(data))
        except MissingFunctionError as error:  # the other data sets can still be predicted
            errors.append(error)
    if not arrays:
        raise errors[0]
    return xr.Dataset(arrays)


def _build_log_prior(posterior: PosteriorData) -> xr.Dataset:
    """The log prior densities of the parameters. The concepts are not included."""
    run, kept = posterior.run, np.asarray(posterior.run.kept_indices)
    return xr.Dataset(
        {
            name: SCALAR_AXES.build_array(compute_log_prior(param, run.params[name])[:, kept], kept)
            for name, param in posterior.catalog.model.params.items()
        }
    )
