"""Stationary autoregressions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from concept_bayes.domains.slices import Slices
from concept_bayes.domains.values import format_items, is_integer
from concept_bayes.linalg.compilation import use_float64
from concept_bayes.model.concepts.basic import near
from concept_bayes.model.concepts.kronecker import Kronecker, MarkovAxis
from concept_bayes.model.concepts.kronecker_terms import AxisOperator
from concept_bayes.model.concepts.quadratic import (
    AxisModel,
    Learn,
    PositiveInt,
    QuadraticConcept,
    support_kronecker,
    validate_arguments,
)
from concept_bayes.model.concepts.stationary import stack_scalars
from concept_bayes.model.concepts.temporal import AR1
from concept_bayes.model.coordinates import Coordinates
from concept_bayes.model.expression import Constant, Expr, Operand, as_expression, lift_function
from concept_bayes.model.numeric_arguments import compute_bounds
from concept_bayes.model.outline import GlossaryEntry, format_value
from concept_bayes.model.term import Innovations
from concept_bayes.registry import register, register_function

MAX_AR_ORDER = 32


@support_kronecker
def ar(
    e: Expr,
    order: PositiveInt = 1,
    coefficients: Operand | Sequence[Operand] | None = None,
    axis: str | None = None,
    template: Operand | None = None,
    *,
    weight: Operand | None = None,
    sd: Operand | None = None,
    name: str | None = None,
    kronecker: AxisModel | None = None,
) -> QuadraticConcept:
    """State a stationary autoregression: rₜ = φ₁ rₜ₋₁ + … + φₚ rₜ₋ₚ + noise, with r = e − t.

    Parameters
    ----------
    e : Expr
        A field with an axis of evenly spaced numbers or dates. Along any other axes, the series are independent
        and share their parameters.
    order : int
        p, in steps. It may be omitted if ``coefficients`` is given.
    coefficients : number, array, Param or list, optional
        φ₁ to φₚ, which must be stationary. If omitted they are learned through the partial autocorrelations
        (Barndorff-Nielsen and Schou 1973), each uniform on (−1, 1). Results then hold those as ``<name>_pacf``,
        which for p = 1 is φ₁; for a higher order, the summary adds each φₖ as ``<name>_coefficient_<k>``.
    axis : str, optional
        The axis of t, which is required if several hold numbers or dates.
    template : number, array or Expr, optional
        t, as in `near`.
    weight : number or Param, optional
        1/σ², instead of ``sd``.
    sd : number or Param, optional
        σ, the marginal sd of r and not that of the noise. It is learned if neither it nor ``weight`` is given.
    name : str, optional
        The prefix of the parameters that the concept learns by default.
    kronecker : AR1, RandomWalk or Independent, optional
        The model of another axis of ``e``.

    Returns
    -------
    Concept
        The prior.

    Examples
    --------
    >>> import concept_bayes as cb
    >>> round(ar(cb.Field("h", cb.Grid(t=2)), coefficients=0.6, sd=1).energy({"h": [1, 1.4]}), 6)
    1.0
    """
    common = validate_arguments("ar", e, template, weight, sd, name)
    if not (is_integer(order) and 1 <= order <= MAX_AR_ORDER):
        raise ValueError(f"order must be a whole number from 1 to {MAX_AR_ORDER}, but is {order!r}.")
    vector = _convert_coefficients(coefficients, order)
    axis = _find_time_axis(common["e"].coordinates) if axis is None else axis
    axis_model = AutoregressiveAxis(axis, int(order) if vector is None else vector.size, vector)
    product = axis_model.build_product(e, None, near)
    return Autoregression(**common, factor=product.factor, axis_model=axis_model)


def _find_time_axis(coordinates: Coordinates) -> str:
    domain = coordinates.require_domain("ar()")
    coords = domain.coords
    names = [
        name
        for name in domain.coordinate_names
        if coords[name][1].dtype.kind in "iufM"
        and (name in domain.dims or len(domain.coordinate_names) == 1)
        and (len(domain.dims) == 1 or not name.startswith(("label", "node")))
    ]
    if len(names) != 1:
        raise ValueError(
            f"ar() needs one axis of numbers or dates, but {domain!r} has {format_items(names) or 'none'}. "
            "Name it with axis=."
        )
    return names[0]


def _convert_coefficients(coefficients: Operand | Sequence[Operand] | None, order: int) -> Expr | None:
    if coefficients is None:
        return None
    if isinstance(coefficients, list | tuple) and coefficients:
        scalars = [as_expression(value, "A coefficient") for value in coefficients]
        if any(scalar.shape for scalar in scalars):
            raise ValueError("Each entry of coefficients must be one number or a scalar parameter.")
        coefficients = lift_function(stack_scalars, *scalars, coordinates=Coordinates((len(scalars),)))
    vector = as_expression(coefficients, "coefficients")
    if vector.fields:
        raise TypeError("coefficients may depend on parameters, but not on a field.")
    if len(vector.shape) > 1 or not 1 <= vector.size <= MAX_AR_ORDER or order not in (1, vector.size):
        raise ValueError(
            f"coefficients has shape {vector.shape}, but order={order} needs one for each lag, up to {MAX_AR_ORDER}."
        )
    if isinstance(vector, Constant):
        with np.errstate(all="ignore"):
            pacf = np.asarray(use_float64(convert_to_pacf)(vector.value))
        if not (np.abs(pacf) < 1).all():
            raise ValueError(
                f"coefficients={np.ravel(vector.value).tolist()} are not stationary: a partial autocorrelation is "
                "outside (-1, 1). For a random walk, use smooth(order=1)."
            )
    elif vector.size == 1 and np.abs(np.array(compute_bounds(vector, (-1, 1)))).max() > 1:
        raise ValueError(
            f"The prior of {vector!r} must lie between -1 and 1, where the series is stationary."
        )
    return vector


@register("AutoregressiveAxis")
@dataclass(frozen=True, eq=False, repr=False)
class AutoregressiveAxis(MarkovAxis):
    """A stationary autoregression of unit variance. ``pacf`` is set if the ``coefficients`` are learned by default."""

    order: int = 1
    coefficients: Expr | None = None
    pacf: Expr | None = None

    meaning = "a stationary autoregression"

    def get_times(self, slices: Slices) -> np.ndarray:
        """In steps."""
        if slices.is_periodic:
            raise ValueError(
                f"ar() needs a first step, but {self.axis!r} is periodic. Use smooth() or matern()."
            )
        gaps = np.diff(slices.get_times("ar()"))
        if not np.allclose(gaps, gaps[:1], rtol=1e-6, atol=0):
            raise ValueError(
                f"ar() needs evenly spaced steps, but those of {self.axis!r} are from {gaps.min():g} to "
                f"{gaps.max():g} apart. Use a Grid that has the missing steps, or near(e, kronecker=AR1(axis))."
            )
        return np.arange(slices.line.size, dtype=float)

    def extend_times(self, slices: Slices, positions: np.ndarray) -> np.ndarray:
        times = super().extend_times(slices, positions)
        if not np.allclose(gaps := np.diff(times), gaps[0], rtol=1e-6, atol=0):
            raise ValueError(
                f"ar() forecasts only the next steps of {self.axis!r}, in order and {gaps[0]:g} apart."
            )
        return np.arange(len(times), dtype=float)

    def fill_parameters(self, learn: Learn, slices: Slices) -> Self:
        if self.coefficients is not None:
            return self
        bound = np.ones(self.order) if self.order > 1 else 1.0
        pacf = learn("pacf", dist.Uniform(-bound, bound, validate_args=False))
        coefficients = lift_function(convert_to_coefficients, pacf, coordinates=pacf.coordinates)
        return replace(self, coefficients=coefficients.with_notation(f"from_pacf({pacf!r})"), pacf=pacf)

    def _build_first_order_model(self, step: float) -> AR1:
        assert self.coefficients is not None
        return AR1(self.axis, (self.pacf or self.coefficients).broadcast(Coordinates(())), lag=step)

    def build_innovations(self, times: np.ndarray) -> Innovations:
        assert self.coefficients is not None
        pacf = self.pacf or lift_function(
            convert_to_pacf, self.coefficients, coordinates=Coordinates((self.order,))
        )
        orders = np.minimum(np.arange(len(times)), self.order)
        return Innovations(
            lift_function(
                _compute_predictors, pacf, orders, coordinates=Coordinates((len(times), self.order))
            ),
            lift_function(_compute_precisions, pacf, orders, coordinates=Coordinates((len(times),))),
        )

    def build_operator(self, slices: Slices) -> AxisOperator:
        if self.order > 1 or slices.line.size == 1:
            return super().build_operator(slices)
        step = float(np.diff(slices.get_times("ar()")).mean())
        return self._build_first_order_model(step).build_operator(slices)


@register("Autoregression", factory=ar)
class Autoregression(Kronecker):
    """Independent series along one axis, each with the variance 1 / weight."""

    axis_model: AutoregressiveAxis

    kind = "ar"  # type: ignore[assignment]

    @property
    def slice_concept(self) -> QuadraticConcept:  # type: ignore[override]
        """Without the cell volume of `near`."""
        sd = self.sd or lift_function(jax.lax.rsqrt, self.precision)
        return replace(self.factor, sd=sd, name=self.name)

    def build_equivalent_weight(self) -> Expr | None:
        return None

    def list_derived_quantities(self) -> dict[str, Expr]:
        model = self.axis_model
        if model.pacf is None or model.coefficients is None or model.order == 1:
            return {}
        return {f"coefficient_{lag + 1}": model.coefficients[lag] for lag in range(model.order)}

    @property
    def glossary_entry(self) -> GlossaryEntry:
        return GlossaryEntry(
            "ar", "a stationary autoregression", "rₜ = Σ φₖ rₜ₋ₖ + noise, r = e − t with the sd σ"
        )

    def format_heading(self) -> str:
        model = self.axis_model
        arguments = [format_value(self.e), f"order={model.order}"]
        if isinstance(model.coefficients, Constant):
            arguments.append(
                f"coefficients=[{', '.join(f'{value:.4g}' for value in model.coefficients.value.flat)}]"
            )
        elif model.coefficients is not None:
            arguments.append(f"coefficients={format_value(model.coefficients)}")
        return f"ar({', '.join([*arguments, *self.format_arguments(['template', 'weight', 'sd'])])})"


def _run_levinson(pacf: jax.Array) -> jax.Array:
    """Row k has the coefficients of the best predictor from k earlier steps, by the Durbin–Levinson recursion."""
    pacf = jnp.ravel(pacf)
    rows = [pacf[:0]]
    for value in pacf:
        rows.append(jnp.append(rows[-1] - value * rows[-1][::-1], value))
    return jnp.stack([jnp.pad(row, (0, len(pacf) - len(row))) for row in rows])


@register_function("ar_coefficients")
def convert_to_coefficients(pacf: jax.Array) -> jax.Array:
    """The coefficients of the autoregression with the partial autocorrelations ``pacf``."""
    return _run_levinson(pacf)[-1].reshape(jnp.shape(pacf))


def convert_to_pacf(coefficients: jax.Array | np.ndarray) -> jax.Array:
    """The inverse of `convert_to_coefficients`, as a vector."""
    row, values = jnp.ravel(coefficients), []
    while len(row):
        values.append(last := row[-1])
        row = (row[:-1] + last * row[:-1][::-1]) / (1 - last**2)
    return jnp.stack(values[::-1])


def _compute_predictors(pacf: jax.Array, orders: jax.Array) -> jax.Array:
    return _run_levinson(pacf)[orders.astype(int)]


def _compute_precisions(pacf: jax.Array, orders: jax.Array) -> jax.Array:
    """NaN if the series is not stationary, so that samplers reject it."""
    precisions = jnp.append(1, 1 / jnp.cumprod(1 - jnp.ravel(pacf) ** 2))
    return jnp.where((jnp.abs(pacf) < 1).all(), precisions, jnp.nan)[orders.astype(int)]
