"""Penalized-complexity priors of a length and of a mixing proportion (Simpson et al., 2017)."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.typing import ArrayLike
from scipy import linalg, optimize

from concept_bayes.domains import Domain, Graph, get_graph
from concept_bayes.domains.values import is_integer, is_number
from concept_bayes.linalg.null_space import split_column_components
from concept_bayes.registry import register

MAX_PROPORTION = 1 - 1e-6
"""The upper end of the support of `pc_bym2`. The distance diverges at 1, but only as √−log(1 − ρ)."""

_MAX_COMPONENT_SIZE = 6000  # of a dense eigendecomposition
_SERIES_THRESHOLD = 1e-2  # below it, x − log(1 + x) suffers cancellation
_BISECTION_STEPS = 60


def pc_length(lower: float, prob: float, dim: int = 2) -> dist.Distribution:
    """The penalised-complexity prior of the length of a Matérn field (Fuglstad et al., 2019).

    ℓ^(−d/2) is exponential, with P(ℓ < ``lower``) = ``prob``, so the prior shrinks towards an infinite length.
    INLA and sdmTMB state it for the practical range 2ℓ: halve their threshold.

    Parameters
    ----------
    lower : float
        A positive length that ℓ is unlikely to fall below, in the units of the coordinates.
    prob : float
        The prior probability that ℓ is below ``lower``, strictly between 0 and 1.
    dim : int
        d, the number of dimensions of the space. It is 2 on a sphere.

    Returns
    -------
    numpyro.distributions.Distribution
        A prior for `Param`.

    Examples
    --------
    >>> round(float(pc_length(5, 0.05).cdf(5.0)), 4)
    0.05
    """
    if not (is_number(lower) and is_number(prob) and lower > 0 and 0 < prob < 1):
        raise ValueError(f"pc_length needs lower > 0 and 0 < prob < 1, but got lower={lower}, prob={prob}.")
    if not (is_integer(dim) and dim > 0):
        raise ValueError(f"dim must be a positive whole number, but is {dim!r}.")
    return PcLength(float(lower), float(prob), float(dim))


@register("PcLength", attributes={name: name for name in ("lower", "prob", "dim")}, uses_constructor=True)
class PcLength(dist.Distribution):
    """The Fréchet distribution with P(ℓ < x) = ``prob`` ^ ((``lower`` / x) ^ (``dim`` / 2))."""

    arg_constraints = {  # noqa: RUF012
        "lower": dist.constraints.positive,
        "prob": dist.constraints.unit_interval,
        "dim": dist.constraints.positive,
    }
    support = dist.constraints.positive

    def __init__(self, lower: float, prob: float, dim: float) -> None:
        self.lower, self.prob, self.dim = lower, prob, dim
        super().__init__(validate_args=False)

    def _compute_log_exponent(self, value: ArrayLike) -> jax.Array:
        """log(−log F(value)), for the distribution function F."""
        return jnp.log(-jnp.log(self.prob)) + self.dim / 2 * (jnp.log(self.lower) - jnp.log(value))

    def log_prob(self, value: ArrayLike) -> jax.Array:  # type: ignore[override]
        log_exponent = self._compute_log_exponent(value)
        return jnp.log(self.dim / 2) - jnp.log(value) + log_exponent - jnp.exp(log_exponent)

    def cdf(self, value: ArrayLike) -> jax.Array:
        return jnp.exp(-jnp.exp(self._compute_log_exponent(value)))

    def icdf(self, q: ArrayLike) -> jax.Array:
        return self.lower * (jnp.log(self.prob) / jnp.log(q)) ** (2 / self.dim)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        return self.icdf(_sample_open_uniform(key, sample_shape))


def pc_bym2(graph: Domain, upper: float, prob: float) -> dist.Distribution:
    """The penalised-complexity prior of ρ, the spatial fraction of the variance of `bym2` (Riebler et al., 2016).

    The distance √(2 KL) from the model with ρ = 0 is exponential, with P(ρ < ``upper``) = ``prob``, as in INLA.
    Unlike in `pc_sd`, ``prob`` is thus the probability of *not* exceeding ``upper``. The prior is truncated at
    ρ = 1 − 10⁻⁶, and the statement holds exactly for the truncated prior.

    Parameters
    ----------
    graph : Graph
        The graph of the field, with connected components of at most 6,000 nodes.
    upper : float
        A value of ρ, strictly between 0 and 1. Riebler et al. use 0.5.
    prob : float
        The prior probability that ρ is below ``upper``. Riebler et al. use 2/3. It must exceed the probability
        under a uniform distance, which depends on the graph.

    Returns
    -------
    numpyro.distributions.Distribution
        A prior for `Param`.

    Examples
    --------
    >>> graph = Graph([(0, 1), (1, 2), (2, 3)], nodes=range(4))
    >>> round(float(pc_bym2(graph, 0.5, 2 / 3).cdf(0.5)), 4)
    0.6667
    """
    if not isinstance(graph, Domain) or (resolved := get_graph(graph)) is None:
        raise TypeError(
            f"pc_bym2 needs the Graph of the areas, but got {graph!r}. For a field on a Product, give the Graph "
            "that it was built from."
        )
    if not (is_number(upper) and is_number(prob) and 0 < upper < MAX_PROPORTION and 0 < prob < 1):
        raise ValueError(f"pc_bym2 needs 0 < upper < 1 and 0 < prob < 1, but got upper={upper}, prob={prob}.")
    variances = _compute_spatial_eigenvalues(resolved)
    distance, max_distance = (
        float(rho * _compute_distance_ratio(np.asarray(rho), variances)) for rho in (upper, MAX_PROPORTION)
    )
    if prob <= (1 + 1e-9) * distance / max_distance:
        raise ValueError(
            f"On this graph, a prior that shrinks towards rho = 0 has P(rho < {upper:g}) above "
            f"{distance / max_distance:.3g}, but prob is {prob:g}. Raise prob, or lower upper."
        )
    rate = optimize.brentq(
        lambda rate: np.expm1(-rate * distance) / np.expm1(-rate * max_distance) - prob,
        1e-12 / max_distance,
        -2 * np.log1p(-prob) / distance,
    )
    return PcBym2(float(upper), float(prob), float(rate), variances)


def _compute_spatial_eigenvalues(graph: Graph) -> np.ndarray:
    """The eigenvalues of the covariance of the spatial part of `bym2`, except the ones of the isolated nodes."""
    incidence, blocks = graph.build_incidence_matrix(), []
    for nodes in split_column_components(incidence):
        if len(nodes) > _MAX_COMPONENT_SIZE:
            raise ValueError(
                f"pc_bym2 is limited to connected components of {_MAX_COMPONENT_SIZE:,} nodes, but one has "
                f"{len(nodes):,}. Use a Beta prior."
            )
        if len(nodes) > 1:
            root = incidence[:, nodes]
            eigenvalues, eigenvectors = linalg.eigh((root.T @ root).toarray(), driver="evd")
            variances = np.append(0, 1 / eigenvalues[1:])
            blocks.append(variances / np.exp(np.log(eigenvectors**2 @ variances).mean()))
    if not blocks:
        raise ValueError("pc_bym2 needs a graph with at least one edge.")
    return np.concatenate(blocks)


def _compute_distance_ratio[Array: (np.ndarray, jax.Array)](rho: Array, variances: np.ndarray) -> Array:
    """d/ρ, where d² = 2 KL = Σ (x − log(1 + x)) over x = ρ (variance − 1). It is finite at ρ = 0."""
    xp, excess = rho.__array_namespace__(), variances - 1
    x = rho[..., None] * excess
    is_small = xp.abs(x) < _SERIES_THRESHOLD
    large = xp.where(is_small, 1, x)
    series = xp.polyval(xp.asarray([-1 / 7, 1 / 6, -1 / 5, 1 / 4, -1 / 3, 1 / 2]), x)
    ratios = xp.where(is_small, series, (large - xp.log1p(large)) / large**2)
    return xp.sqrt((excess**2 * ratios).sum(-1))


@register(
    "PcBym2",
    attributes={name: name for name in ("upper", "prob", "rate", "variances")},
    uses_constructor=True,
)
class PcBym2(dist.Distribution):
    """The distribution of ρ whose distance is exponential with ``rate``, truncated at `MAX_PROPORTION`.

    ``variances`` are the eigenvalues of the spatial covariance. ``upper`` and ``prob`` only describe the prior.
    """

    arg_constraints = {  # noqa: RUF012
        "upper": dist.constraints.unit_interval,
        "prob": dist.constraints.unit_interval,
    }
    pytree_data_fields = ("rate", "variances")
    support = dist.constraints.interval(0.0, MAX_PROPORTION)

    def __init__(self, upper: float, prob: float, rate: float, variances: np.ndarray) -> None:
        self.upper, self.prob, self.rate, self.variances = upper, prob, rate, variances
        super().__init__(validate_args=False)

    def _compute_untruncated_cdf(self, value: ArrayLike) -> jax.Array:
        rho = jnp.asarray(value, float)
        return -jnp.expm1(-self.rate * rho * _compute_distance_ratio(rho, self.variances))

    def log_prob(self, value: ArrayLike) -> jax.Array:  # type: ignore[override]
        rho, excess = jnp.asarray(value, float), self.variances - 1
        ratio = _compute_distance_ratio(rho, self.variances)
        derivative = (excess**2 / (1 + rho[..., None] * excess)).sum(-1) / (2 * ratio)
        mass = self._compute_untruncated_cdf(MAX_PROPORTION)
        return jnp.log(self.rate * derivative / mass) - self.rate * rho * ratio

    def cdf(self, value: ArrayLike) -> jax.Array:
        rho = jnp.clip(value, 0, MAX_PROPORTION)
        return self._compute_untruncated_cdf(rho) / self._compute_untruncated_cdf(MAX_PROPORTION)

    def icdf(self, q: ArrayLike) -> jax.Array:
        def bisect(step: jax.Array, lower: jax.Array) -> jax.Array:
            middle = lower + MAX_PROPORTION * 0.5 ** (step + 1.0)
            return jnp.where(self.cdf(middle) <= q, middle, lower)

        return jnp.asarray(jax.lax.fori_loop(0, _BISECTION_STEPS, bisect, jnp.zeros(jnp.shape(q))))

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        return self.icdf(_sample_open_uniform(key, sample_shape))


def _sample_open_uniform(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jax.random.uniform(key, shape, minval=jnp.finfo(jnp.result_type(float)).eps)
