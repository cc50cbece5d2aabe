"""The models of one axis that a Kronecker product joins to a concept."""

from dataclasses import dataclass, field, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import sparse

from concept_bayes.domains import Points
from concept_bayes.domains.slices import Slices
from concept_bayes.domains.values import resolve_order
from concept_bayes.linalg.marginals import compute_marginal_variances
from concept_bayes.linalg.operators import build_identity
from concept_bayes.model.concepts.kronecker import MarkovAxis
from concept_bayes.model.concepts.kronecker_terms import AxisOperator, build_independent_innovations
from concept_bayes.model.concepts.quadratic import Learn
from concept_bayes.model.coordinates import Coordinates
from concept_bayes.model.expression import Constant, Expr, Operand, lift_function
from concept_bayes.model.numeric_arguments import as_bounded_scalar, compute_bounds
from concept_bayes.model.term import ONE, Innovations
from concept_bayes.registry import register

_GAP_DECIMALS = 9  # gaps that agree to this many digits of the largest are equal
_MAX_SCALAR_WEIGHTS = (
    24  # With more distinct gaps, one array of weights is quicker to compile than a scalar for each.
)


@register("Independent")
@dataclass(frozen=True, eq=False, repr=False)
class Independent(MarkovAxis):
    """Independent slices that share their parameters, for ``kronecker=``. The operator of the axis is the identity.

    Parameters
    ----------
    axis : str
        The name of the axis. It may hold numbers, dates or labels.

    Examples
    --------
    >>> import concept_bayes as cb
    >>> u = cb.Field("u", cb.Grid(x=2, year=2))
    >>> cb.concept(u, root=[[1, -1]], kronecker=Independent("year")).energy({"u": [[0, 1], [2, 5]]})
    10.0
    """

    meaning = "the slices are independent"

    def get_times(self, slices: Slices) -> np.ndarray:
        return np.arange(slices.line.size, dtype=float)

    def build_innovations(self, times: np.ndarray) -> Innovations:
        return build_independent_innovations(len(times))


@register("RandomWalk")
@dataclass(frozen=True, eq=False, repr=False)
class RandomWalk(MarkovAxis):
    """An intrinsic random walk, for ``kronecker=``. The operator of the axis is that of `smooth`.

    At each node of a slice, polynomials in the axis of a degree below ``order`` have a flat prior. For a walk that
    starts at the template, use ``AR1(axis, rho=1, stationary=False)``.

    Parameters
    ----------
    axis : str
        The name of an axis of numbers or dates. Its steps may be uneven.
    order : int
        The order of the differences.

    Examples
    --------
    >>> import concept_bayes as cb
    >>> u = cb.Field("u", cb.Grid(x=2, year=2))
    >>> cb.concept(u, root=[[1, -1]], kronecker=RandomWalk("year")).energy({"u": [[0, 1], [2, 5]]})
    2.0
    """

    order: int = 1

    meaning, is_proper = "a random walk", False

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "order", resolve_order(self.order, 1))

    def check_steps(self, slices: Slices) -> None:
        if len(slices.get_times(repr(self))) <= self.order:
            raise ValueError(
                f"{self!r} needs more than {self.order} steps, but the axis has {slices.line.size}."
            )

    def build_operator(self, slices: Slices) -> AxisOperator:
        line = slices.line if slices.line.axes else Points(slices.get_times(repr(self)))
        root, null_basis = line.build_roughness_root(self.order)
        return AxisOperator((root,), (ONE,), null_basis)

    def build_innovations(self, times: np.ndarray) -> Innovations:
        root, order = Points(times).build_roughness_root(self.order)[0], self.order
        last, *earlier = (root.diagonal(offset) for offset in range(order, -1, -1))
        coefficients = np.pad(-np.transpose(earlier) / last[:, None], ((order, 0), (0, 0)))
        return Innovations(Constant(coefficients), Constant(np.pad(last**2, (order, 0))))

    def _compute_variances(self, slices: Slices) -> np.ndarray:
        operator = self.build_operator(slices)
        return compute_marginal_variances(operator.roots[0], operator.null_basis)

    def compute_unit_sd(self, slices: Slices) -> float:
        return float(np.exp(0.5 * np.log(self._compute_variances(slices)).mean()))

    def bound_variance(self, slices: Slices) -> float:
        return float(self._compute_variances(slices).max())


@register("AR1")
@dataclass(frozen=True, eq=False, repr=False, init=False)
class AR1(MarkovAxis):
    """A first-order autoregression, for ``kronecker=``: slices that are d apart have the correlation ρᵈ.

    Parameters
    ----------
    axis : str
        The name of an axis of numbers or dates. Its steps may be uneven.
    rho : number or Param, optional
        ρ, for one unit of the axis; for dates, one day. It may be negative if the steps are whole units apart. If
        omitted, the correlation over the median step is learned, uniform on (−1, 1) for even steps and on (0, 1)
        for uneven ones. Results name it ``<name>_rho`` if that step is one unit, and else ``<name>_step_rho``.
    stationary : bool
        If true, every slice has the concept's covariance. If false, the first slice and the innovation of each unit
        of the axis have it, and ρ may be 1: a random walk that starts at the template.

    Examples
    --------
    >>> import concept_bayes as cb
    >>> u = cb.Field("u", cb.Product(cb.Labels(["a"]), cb.Points(year=[2020, 2022])))
    >>> round(cb.concept(u, root=[[1]], kronecker=AR1("year", 0.5)).energy({"u": [[4, 1]]}), 6)
    8.0
    """

    rho: Expr | None = None
    stationary: bool = True
    lag: float = field(default=1.0, repr=False)
    """The distance at which ``rho`` is the correlation."""

    meaning = "a first-order autoregression with the correlation ρ"

    def __init__(
        self, axis: str, rho: Operand | None = None, stationary: bool = True, *, lag: float = 1.0
    ) -> None:
        expression = as_bounded_scalar(rho, -1, 1, "rho")
        if not isinstance(stationary, bool | np.bool_):
            raise TypeError(f"stationary must be True or False, but is {stationary!r}.")
        if isinstance(expression, Constant) and expression.value in ((-1, 1) if stationary else (-1,)):
            raise ValueError(
                f"rho must be strictly between -1 and 1, but is {expression!r}. For a random walk, use "
                "RandomWalk(axis), or AR1(axis, rho=1, stationary=False)."
            )
        vars(self).update(axis=axis, rho=expression, stationary=bool(stationary), lag=lag)
        self.__post_init__()

    @property
    def _may_be_negative(self) -> bool:
        return self.rho is not None and bool(compute_bounds(self.rho, (-1, 1))[0] < 0)

    def _compute_gaps(self, times: np.ndarray) -> np.ndarray:
        """The distances between the steps, in units of ``lag``."""
        gaps = np.diff(times) / self.lag
        is_whole = np.isclose(gaps, gaps.round(), rtol=1e-6, atol=0)
        if self._may_be_negative and not is_whole.all():
            raise ValueError(
                f"rho={self.rho!r} may be negative, which has no meaning for steps that are "
                f"{gaps[~is_whole][0] * self.lag:g} apart along {self.axis!r}. Give it a prior on (0, 1)."
            )
        return np.where(is_whole, gaps.round(), gaps)

    def check_steps(self, slices: Slices) -> None:
        self._compute_gaps(self.get_times(slices))

    def fill_parameters(self, learn: Learn, slices: Slices) -> Self:
        if self.rho is not None:
            return self
        gaps = np.diff(self.get_times(slices))
        lag = float(f"{np.quantile(gaps, 0.5, method='lower'):.12g}") if len(gaps) else 1.0
        is_signed = np.allclose(gaps, lag, rtol=1e-6, atol=0) and (self.stationary or lag == 1)
        prior = dist.Uniform(-1.0 if is_signed else 0.0, 1.0, validate_args=False)
        return replace(self, rho=learn("rho" if lag == 1 else "step_rho", prior), lag=lag)

    def bound_variance(self, slices: Slices) -> float:
        if self.stationary:
            return 1.0
        square = float(self.rho.value**2) ** (1 / self.lag) if isinstance(self.rho, Constant) else 1.0
        return min(1 + float(np.ptp(self.get_times(slices))), 1 / (1 - square) if square < 1 else np.inf)

    def build_innovations(self, times: np.ndarray) -> Innovations:
        assert self.rho is not None
        gaps, count = self._compute_gaps(times), len(times)
        compute_precisions = (
            _compute_stationary_precisions if self.stationary else _compute_started_precisions
        )
        return Innovations(
            lift_function(_compute_correlations, self.rho, gaps, coordinates=Coordinates((count, 1))),
            lift_function(compute_precisions, self.rho, gaps, self.lag, coordinates=Coordinates((count,))),
        )

    def build_operator(self, slices: Slices) -> AxisOperator:
        """For a learned ρ, use fixed roots: (x − ry)² = |r| (x ∓ y)² + (1 − |r|) x² − |r| (1 − |r|) y²."""
        operator, count = super().build_operator(slices), slices.line.size
        if not operator.acts_on_innovations or operator.innovations is None:
            return operator
        gaps = self._compute_gaps(self.get_times(slices))
        gaps = (gaps / gaps.max(initial=0)).round(_GAP_DECIMALS)
        identity = build_identity(count)
        # Rows with equal keys have equal weights: those of a difference follow its gap, the others two gaps.
        families = [
            (
                identity,
                np.column_stack([np.append(-1, gaps), np.append(gaps, -1)]),
                _compute_diagonal_weights,
            ),
            (identity[1:] - identity[:-1], gaps, _compute_difference_weights),
            (identity[1:] + identity[:-1], gaps, _compute_sum_weights),
        ]
        roots, weights = list[sparse.csr_array](), list[Expr]()
        is_grouped = len(np.unique(families[0][1], axis=0)) + len(np.unique(gaps)) <= _MAX_SCALAR_WEIGHTS
        for root, keys, compute_weights in families[: 1 if count == 1 else 2 + self._may_be_negative]:
            row_weights = lift_function(
                compute_weights, *operator.innovations, coordinates=Coordinates((len(keys),))
            )
            _, first_rows, groups = np.unique(keys, axis=0, return_index=True, return_inverse=True)
            roots += [root[groups == group] for group in range(len(first_rows))] if is_grouped else [root]
            weights += [row_weights[int(row)] for row in first_rows] if is_grouped else [row_weights]
        return AxisOperator(tuple(roots), tuple(weights), None, operator.innovations)


def _compute_correlations(rho: jax.Array, gaps: jax.Array) -> jax.Array:
    return jnp.append(0, rho**gaps)[:, None]


def _compute_stationary_precisions(rho: jax.Array, gaps: jax.Array, lag: jax.Array) -> jax.Array:
    return jnp.append(1, 1 / (1 - (rho**gaps) ** 2))


def _compute_started_precisions(rho: jax.Array, gaps: jax.Array, lag: jax.Array) -> jax.Array:
    """For a unit variance in the first step, and in the innovation of one unit of the axis."""
    is_walk = rho == 1
    rho = jnp.where(is_walk, 0.5, rho)
    precisions = (1 - (rho**2) ** (1 / lag)) / (1 - (rho**gaps) ** 2)
    return jnp.append(1, jnp.where(is_walk, 1 / (gaps * lag), precisions))


def _compute_diagonal_weights(coefficients: jax.Array, precisions: jax.Array) -> jax.Array:
    magnitudes = jnp.abs(coefficients[:, 0])
    gains = precisions * (1 - magnitudes)
    return jnp.maximum(gains - jnp.append((gains * magnitudes)[1:], 0), 0)


def _compute_difference_weights(coefficients: jax.Array, precisions: jax.Array) -> jax.Array:
    return (precisions * jnp.maximum(coefficients[:, 0], 0))[1:]


def _compute_sum_weights(coefficients: jax.Array, precisions: jax.Array) -> jax.Array:
    return _compute_difference_weights(-coefficients, precisions)
