"""Leave-one-out cross-validation (LOO): in closed form for Gaussian fields, else by importance sampling."""

import warnings
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import log_softmax, logsumexp

from concept_bayes.domains.values import format_items
from concept_bayes.inference.parameterizations.matrix_free import ALGEBRA
from concept_bayes.inference.threads import limit_blas_threads
from concept_bayes.linalg.gaussian import LOG_2PI
from concept_bayes.model.checks import as_positive_float
from concept_bayes.model.concept import DataConcept
from concept_bayes.model.likelihoods.observation import Observation
from concept_bayes.results import arviz_api
from concept_bayes.results.catalog import get_by_name
from concept_bayes.results.gaussian_loo import GaussianLoo, LooComponents
from concept_bayes.results.per_draw import (
    build_term_axes,
    compute_log_likelihoods,
    draw_replicates,
    thin_fields,
)
from concept_bayes.results.posterior_data import PosteriorData
from concept_bayes.results.predictive import MissingSamplerError
from concept_bayes.results.selection import DrawSelection

DEFAULT_SECONDS = 10.0

_VALUES_PER_SECOND = 2e6  # the cost model of importance sampling, in draws × observations
_BLOCK_SIZE = 2**19  # values of each array that are mixed at once
_UNDEFINED_REASON = (
    "Such a value has no score: it alone identifies a direction in the prior's null space, or its noise is "
    "below the rounding error."
)

MIN_PSIS_DRAWS = 50
"""The minimum number of draws for which a generalized Pareto distribution is fitted to the tail."""

_MAX_SMOOTHED_EFFICIENCY = 0.9  # at a larger ESS per draw, the fit to the tail is noise
_MIN_EFFICIENCY, _MIN_SMALL_SAMPLE_EFFICIENCY = 0.25, 0.6  # of unsmoothed weights that count as reliable
_MAX_PARETO_K = 0.7  # Vehtari, Simpson, Gelman, Yao and Gabry (2024)


@dataclass(frozen=True, eq=False)
class LooResult:
    """The comparison of each observation with its prediction from all other observations.

    Attributes
    ----------
    table : pandas.DataFrame
        By row of the data: ``observed``; the prediction's ``mean`` and ``sd``; ``pit``, the probability
        integral transform of the observed value (randomized for counts and classes); ``elpd``, the log
        predictive density; ``p``, the effective number of parameters; and ``pareto_k``.
    method : str
        A description of the computation and its precision.
    component_count : int
        The number of draws or configurations that were mixed.
    warnings : list of str
        The reasons for which some scores are unreliable or missing.
    """

    table: pd.DataFrame
    method: str
    component_count: int
    warnings: list[str]

    @property
    def elpd(self) -> float:
        return float(self.table["elpd"].sum())

    @property
    def se(self) -> float:
        return float(np.sqrt(len(self.table) * self.table["elpd"].var(ddof=0)))

    @property
    def rmse(self) -> float:
        return float(np.sqrt(np.mean((self.table["observed"] - self.table["mean"]).to_numpy() ** 2)))

    def compute_coverage(self, prob: float) -> float:
        """The fraction of observations inside their central predictive interval of probability ``prob``."""
        return float((abs(self.table["pit"] - 0.5) <= prob / 2).mean())


def build_elpd_data(posterior: PosteriorData, name: str | None, seconds: float) -> arviz_api.ELPDDataLOO:
    """`compute_loo` as ArviZ's result type. Its warnings are issued."""
    loo = compute_loo(posterior, name, as_positive_float(seconds, "seconds"))
    for message in loo.warnings:
        warnings.warn(message, stacklevel=3)
    elpd_data = arviz_api.ELPDDataLOO(
        elpd=loo.elpd,
        se=loo.se,
        p=float(loo.table["p"].sum()),
        n_samples=loo.component_count,
        n_data_points=len(loo.table),
        scale="log",
        warning=bool(loo.warnings),
        good_k=compute_pareto_k_threshold(loo.component_count),
        elpd_i=xr.DataArray(loo.table["elpd"]),
        pareto_k=xr.DataArray(loo.table["pareto_k"]),
        observed=xr.DataArray(loo.table["observed"]),
    )
    vars(elpd_data).update(predictions=loo.table, rmse=loo.rmse, method=loo.method)
    return elpd_data


def compute_loo(
    posterior: PosteriorData, name: str | None, seconds: float, max_rows: int | None = None
) -> LooResult:
    """Cross-validate the data set ``name``, or a random sample of ``max_rows`` of its rows."""
    data = _select_data_set(posterior, name)
    ((dim, (_, row_labels)),) = build_term_axes(data).coords.items()
    rows = np.sort(np.random.default_rng(0).permutation(len(row_labels))[:max_rows])
    has_factorization = ALGEBRA not in posterior.info.get("algebra", "")
    is_marginalized = posterior.ir.is_gaussian and has_factorization
    with limit_blas_threads():  # threads only slow down many small products
        components = (
            GaussianLoo(posterior, data.name).compute_components(seconds)
            if is_marginalized
            else _build_draw_components(posterior, data, seconds)
        )
    is_defined = np.isfinite(components.log_ratio).all(0)[rows]
    if not is_defined.any():
        raise ValueError(f"No value of {data.name!r} can be predicted from the others. {_UNDEFINED_REASON}")
    scored, count = rows[is_defined], len(components)
    blocks = np.array_split(scored, min(len(scored), 1 + len(scored) * count // _BLOCK_SIZE))
    table = pd.concat([_mix_components(components, block) for block in blocks], ignore_index=True)
    table.insert(0, "observed", np.nan)
    if isinstance(data, Observation) and len(row_labels) == len(data.observed_indices):
        table["observed"] = data.values[scored]
    table.index = pd.Index(row_labels[scored], name=dim)
    messages, max_k = [], compute_pareto_k_threshold(count)
    if not is_defined.all():
        undefined = format_items(row_labels[rows[~is_defined]])
        messages.append(
            f"Rows {undefined} of {data.name!r} cannot be predicted from the others. {_UNDEFINED_REASON}"
        )
    if unreliable_count := int((table["pareto_k"] > max_k).sum()):
        advice = (
            "Pass loo() more seconds=" if count < MIN_PSIS_DRAWS else "Refit without those rows to score them"
        )
        messages.append(
            f"Leave-one-out is unreliable for {unreliable_count:,} of {len(table):,} values of {data.name!r}: "
            f"their Pareto k is above {max_k:.2f}, so the score is likely too high. {advice}."
        )
    return LooResult(table, _describe_method(components, is_marginalized), count, messages)


def _select_data_set(posterior: PosteriorData, name: str | None) -> DataConcept:
    data_sets = posterior.catalog.data
    if posterior.is_prior or not data_sets:
        raise ValueError("Leave-one-out needs a posterior given data. Add observe(...) and call sample().")
    first_name = next(iter(data_sets))
    if name is None and len(data_sets) > 1:
        raise ValueError(f"The model has the data sets {list(data_sets)}. Name one: loo({first_name!r}).")
    return get_by_name(data_sets, first_name if name is None else name, "data set")


def _build_draw_components(posterior: PosteriorData, data: DataConcept, seconds: float) -> LooComponents:
    """One component per draw of the fields, for as many draws as fit into ``seconds``."""
    draw_count = max(2 * MIN_PSIS_DRAWS, int(seconds * _VALUES_PER_SECOND / data.log_likelihood.size))
    thinned, beta = thin_fields(posterior, draw_count), posterior.beta
    log_likelihoods = log_density = compute_log_likelihoods(thinned, data)
    mean = variance = cdf = np.broadcast_to(np.nan, log_density.shape)
    if isinstance(data, Observation) and log_density.shape[1] == len(data.observed_indices):
        if data.likelihood.is_gaussian and beta != 1:  # new data have the variance sd²/β
            selection = DrawSelection.from_run(thinned.catalog, thinned.run)
            sd = selection.evaluate_columns(data.select_observed(data.expressions[1]))
            log_density = (
                beta * log_likelihoods + (beta - 1) * (np.log(sd) + 0.5 * LOG_2PI) + 0.5 * np.log(beta)
            )
        with suppress(MissingSamplerError):  # the score needs only the likelihood
            replicates = draw_replicates(thinned, data)
            tie_breaks = np.random.default_rng(0).random(len(data.observed_indices))
            cdf = np.where(replicates == data.values, tie_breaks, replicates < data.values)
            mean, variance = mean if data.classes else replicates, np.broadcast_to(0.0, log_density.shape)
    return LooComponents(-beta * log_likelihoods, log_density, log_density, mean, variance, cdf)


def _mix_components(components: LooComponents, rows: np.ndarray) -> pd.DataFrame:
    """For each of the observations ``rows``, mix the components with their weights without that observation."""
    log_ratio, means = components.log_ratio[:, rows], components.mean[:, rows]
    if components.log_weights is None:
        full_log_weights = np.full((len(components), 1), -np.log(len(components)))
        log_weights, pareto_k = smooth_log_weights(log_ratio)
    else:
        full_log_weights = log_softmax(components.log_weights)[:, None]
        log_weights, pareto_k = log_softmax(full_log_weights + log_ratio, axis=0), np.zeros(len(rows))
    weights = np.exp(log_weights)
    elpd = logsumexp(log_weights + components.loo_log_density[:, rows], axis=0)
    mean = (weights * means).sum(0)
    return pd.DataFrame(
        {
            "mean": mean,
            "sd": np.sqrt((weights * (components.variance[:, rows] + (means - mean) ** 2)).sum(0)),
            "pit": (weights * components.cdf[:, rows]).sum(0).clip(0, 1),
            "elpd": elpd,
            "p": logsumexp(full_log_weights + components.full_log_density[:, rows], axis=0) - elpd,
            "pareto_k": pareto_k,
        }
    )


def _describe_method(components: LooComponents, is_marginalized: bool) -> str:
    count, error = len(components), components.variance_error
    sampling = "Pareto-smoothed importance sampling" if count >= MIN_PSIS_DRAWS else "importance sampling"
    if not is_marginalized:
        return f"{sampling} over {count:,} draws"
    if components.log_weights is None:
        description = (
            f"fields integrated out, and {sampling} over {count:,} draws of the parameters and labels"
        )
    else:
        description = "closed form" if error else "exact"
        description += f", mixed over {count} configurations" if count > 1 else ""
    if error:
        description += f"; each predictive variance is estimated from random probes, to about {error:.1%}"
    return description


def smooth_log_weights(log_ratios: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Normalized log weights for each column of ``log_ratios``, and their Pareto k.

    If the draws are few, tied or of almost equal weight, there is no tail to fit and the weights are not
    smoothed. Then k is 0 if their effective sample size is large, and infinite otherwise.
    """
    count = len(log_ratios)
    log_weights, pareto_k = log_softmax(log_ratios, axis=0), np.full(log_ratios.shape[1], np.nan)
    if count >= MIN_PSIS_DRAWS:
        tail = np.sort(log_weights, axis=0)[-int(min(count / 5, 3 * count**0.5)) :]
        is_uneven = compute_importance_ess(log_weights) < _MAX_SMOOTHED_EFFICIENCY * count
        if (has_tail := (tail[-1] - tail[0] > 1e-9) & is_uneven).any():
            log_weights[:, has_tail], pareto_k[has_tail] = arviz_api.compute_psis(log_weights[:, has_tail])
    min_efficiency = _MIN_EFFICIENCY if count >= MIN_PSIS_DRAWS else _MIN_SMALL_SAMPLE_EFFICIENCY
    fallback_k = np.where(compute_importance_ess(log_weights) >= min_efficiency * count, 0.0, np.inf)
    return log_weights, np.where(np.isnan(pareto_k), fallback_k, pareto_k)


def compute_importance_ess(log_weights: np.ndarray) -> np.ndarray:
    """Kish's effective sample size of each column of normalized ``log_weights``."""
    return np.asarray(1 / np.exp(2 * log_weights).sum(0))


def compute_pareto_k_threshold(draw_count: int) -> float:
    """The maximum Pareto k at which ``draw_count`` draws give a reliable estimate."""
    return float(min(1 - 1 / np.log10(max(draw_count, MIN_PSIS_DRAWS)), _MAX_PARETO_K))
