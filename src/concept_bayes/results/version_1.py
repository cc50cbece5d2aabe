"""Checks of files of format version 1, which have no checksum of the draws and no probe of the user's code."""

import math
from typing import BinaryIO

import numpy as np

from concept_bayes.inference.run import Run
from concept_bayes.model.evaluation import evaluate_expression
from concept_bayes.results.catalog import Catalog
from concept_bayes.results.per_draw import compute_log_prior
from concept_bayes.results.tree import get_draw_shape, is_thinned
from concept_bayes.storage.merge import ModelMismatchError
from concept_bayes.storage.netcdf import open_group
from concept_bayes.storage.probes import find_code_sites

_CHUNK_VALUES = 2**22
_COMPARED_DRAW_COUNT = 8
_DENSITY_TOLERANCE = 1e-5  # release 0.1.0 derived some constants of priors in float32


@np.errstate(all="ignore")
def check_draws_against_moments(run: Run) -> None:
    """Compare the fields' draws with their means and sds, which the model's checksum does cover.

    Thinned draws can only be bounded: their sum of squares is at most that of all draws.
    """
    draw_count = math.prod(get_draw_shape(run))
    for name, (mean, sd) in run.moments.items():
        draws = run.fields[name].reshape(-1, *mean.shape)
        residual_sum, residual_square_sum = np.zeros((2, *mean.shape))
        chunk_size = max(1, _CHUNK_VALUES // mean.size)
        for start in range(0, len(draws), chunk_size):
            residuals = draws[start : start + chunk_size] - mean
            residual_sum += residuals.sum(0)
            residual_square_sum += (residuals**2).sum(0)
        sd_excess = np.sqrt(residual_square_sum / max(draw_count - 1, 1)) - sd
        error = (
            sd_excess if is_thinned(run) else np.maximum(np.abs(sd_excess), np.abs(residual_sum) / draw_count)
        )
        if (np.isfinite(mean + sd) & ~(error <= 1e-9 * sd + 1e-11 * np.abs(mean) + 1e-150)).any():
            raise ValueError(f"the draws of {name!r} do not match their saved mean and sd")


def check_code_against_groups(file: BinaryIO, catalog: Catalog, run: Run) -> None:
    """Compare the user's code with the groups log_likelihood and log_prior, which the file may contain."""
    draw_indices = run.kept_indices[:_COMPARED_DRAW_COUNT]
    draws = {name: values[0, : len(draw_indices)] for name, values in run.fields.items()}
    draws |= {name: values[0, draw_indices] for name, values in run.params.items()}
    for name, data in catalog.data.items():
        if find_code_sites(data) and (saved := _read_first_draws(file, "log_likelihood", name)) is not None:
            computed = run.info.get("beta", 1.0) * evaluate_expression(
                data.log_likelihood, draws, len(draw_indices)
            )
            _check_densities(computed, saved, f"the log likelihood of {name!r}")
    for name, param in catalog.model.params.items():
        if find_code_sites(param) and (saved := _read_first_draws(file, "log_prior", name)) is not None:
            _check_densities(
                compute_log_prior(param, draws[name]), saved, f"the log prior density of {name!r}"
            )


def _read_first_draws(file: BinaryIO, group: str, name: str) -> np.ndarray | None:
    try:
        with open_group(file, group) as dataset:
            return dataset.variables[name][0, :_COMPARED_DRAW_COUNT].to_numpy()
    except OSError, KeyError:
        return None


def _check_densities(computed: np.ndarray, saved: np.ndarray, description: str) -> None:
    if not np.allclose(computed.reshape(saved.shape), saved, _DENSITY_TOLERANCE, _DENSITY_TOLERANCE, True):
        raise ModelMismatchError(f"{description} differs from the saved one")
