"""The base class of likelihood families, and the adapter for a family that is given as a function."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, get_args

import jax
import numpy as np
import numpyro.distributions as dist

from concept_bayes.domains.values import copy_read_only
from concept_bayes.linalg.compilation import use_float64
from concept_bayes.model.coordinates import Coordinates
from concept_bayes.model.expression import Constant, Expr, FunctionCall, Operand
from concept_bayes.model.function import Function
from concept_bayes.model.numeric_arguments import as_positive_expression
from concept_bayes.registry import LIKELIHOODS, MODEL_CLASSES, Registry, register

type Link = Literal["identity", "log", "logit"]

type ArgumentDefault = float | Callable[[float], dist.Distribution] | None
"""A fixed value; a function from the scale of the data to the prior of a learned value; or None if required."""

_RESERVED_ARGUMENTS = {"e", "y", "name", "family", "weight"}


@dataclass(frozen=True)
class Likelihood:
    """A family of distributions p(y | η, arguments) for data that are independent given the predictor η.

    A subclass implements ``build_distribution(self, predictor, *arguments)``, which takes JAX arrays in the
    order of `arguments` and returns a NumPyro distribution. `register` gives it the name for
    ``observe(family=)`` and for configs. An instance has no state.

    Attributes
    ----------
    arguments : dict
        The default of each further input, all of which are positive. A number is a fixed value. A function
        maps the scale of the data on the scale of η to a prior, under which the input is learned as
        ``<data name>_<argument>``. None makes the argument required.
    link : {"identity", "log", "logit"} or None
        The function that maps the mean of y to η. Default priors take their level and scale from it. With
        None, concepts on the fields need an explicit strength.
    formula : str
        The distribution, for descriptions and reports.
    is_count : bool
        Whether y is an integer from zero to `get_upper_bound`, whose mean increases with η. This enables the
        checks for invalid counts and for separation.
    size_argument : str or None
        The argument that multiplies the mean, such as an exposure. It may be zero where y is.
    has_outliers : bool
        Whether default priors use the median and the median absolute deviation of y.
    is_gaussian, has_classes : bool
        Whether this is the built-in Gaussian or categorical family, which have their own code paths.

    Examples
    --------
    >>> import concept_bayes as cb, jax.numpy as jnp
    >>> @cb.register("exponential_waiting_time")
    ... class WaitingTime(cb.Likelihood):
    ...     link, formula = "log", "y ~ Exponential(mean exp e)"
    ...     def build_distribution(self, predictor):
    ...         return dist.Exponential(jnp.exp(-predictor))
    >>> h = cb.Field("h", cb.Grid(x=2))
    >>> cb.observe(h, [1.0, 2.0], family="exponential_waiting_time").energy({"h": [0, 0]})
    3.0
    """

    registry: ClassVar[Registry] = LIKELIHOODS
    arguments: ClassVar[Mapping[str, ArgumentDefault]] = {}
    link: ClassVar[Link | None] = None
    formula: ClassVar[str] = "y ~ family(e)"
    is_count: ClassVar[bool] = False
    size_argument: ClassVar[str | None] = None
    has_outliers: ClassVar[bool] = False
    is_gaussian: ClassVar[bool] = False
    has_classes: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.link not in (None, *get_args(Link.__value__)):
            raise ValueError(
                f"The link of {cls.__name__} is {cls.link!r}. Use 'identity', 'log', 'logit' or None."
            )
        if reserved := _RESERVED_ARGUMENTS & set(cls.arguments):
            raise ValueError(
                f"{cls.__name__} has an argument {min(reserved)!r}, which observe() takes itself. Rename it."
            )

    def __call__(self, *inputs: jax.Array) -> dist.Distribution:
        """Call ``build_distribution``, whose signature differs between families, and check its result."""
        if (build_distribution := getattr(self, "build_distribution", None)) is None:
            raise TypeError(f"{type(self).__name__} must define build_distribution(self, predictor, ...).")
        distribution = build_distribution(*inputs)
        if not isinstance(distribution, dist.Distribution):
            raise TypeError(
                f"A family must return a NumPyro distribution, but returned {type(distribution).__name__}."
            )
        return distribution

    def build_log_likelihood(self, y: Constant, inputs: Sequence[Expr]) -> Expr:
        """Build the log likelihood of each value of ``y``. ``inputs`` are the predictor and the arguments."""
        return FunctionCall(Function(LogLikelihood(self)), (y, *inputs), y.coordinates)

    def build_default_prior(self, argument: str, data_scale: float) -> dist.Distribution:
        """Build the prior of an omitted argument that is learned."""
        default = self.arguments[argument]
        assert callable(default)
        return default(data_scale)

    def convert_argument(
        self, name: str, value: Operand | None, coordinates: Coordinates, y: np.ndarray
    ) -> Expr | None:
        """Validate the argument ``name``, and return None if it is to be learned.

        An array may be NaN where ``y`` is missing, and the `size_argument` may be zero where ``y`` is not positive.
        """
        if value is None:
            default = self.arguments[name]
            if default is None:
                raise ValueError(f"The {LIKELIHOODS.get_stored_name(type(self))} family needs {name}=.")
            return None if callable(default) else as_positive_expression(default, coordinates, name)
        if isinstance(value, Expr | jax.core.Tracer) or not np.ndim(value):
            return as_positive_expression(value, coordinates, name)
        values = coordinates.align(value, name)
        is_empty = (values == 0) & ~(y > 0) & (name == self.size_argument)
        is_unknown = np.isnan(y) & ~is_empty & ~(np.isfinite(values) & (values > 0))
        as_positive_expression(np.where(is_empty | is_unknown, 1.0, values), coordinates, name)
        # A positive exposure has a finite log.
        minimum = 0.0 if self.link == "logit" or name != self.size_argument else 1e-300
        return Constant(copy_read_only(np.where(is_unknown, np.nan, np.maximum(values, minimum))))

    def get_upper_bound(self, arguments: Mapping[str, Expr | None]) -> float | np.ndarray:
        """Return the largest possible count: one number, or one for each value of y."""
        return np.inf

    @use_float64
    def check_values(
        self, data_name: str, y: np.ndarray, predictors: Sequence[Expr], arguments: Mapping[str, Expr | None]
    ) -> None:
        """Refuse values of ``y`` that are impossible for all inputs, such as a negative Gamma variable."""
        if self.is_count:
            _check_counts(data_name, y, self.get_upper_bound(arguments))
            return
        supports = []
        shapes = [() if e is None else e.shape for e in (*predictors, *arguments.values())]
        jax.eval_shape(
            lambda *inputs: supports.append(self(*inputs).support),
            *(jax.ShapeDtypeStruct(shape, float) for shape in shapes),
        )
        (support,) = supports
        depends_on_inputs = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(support))
        if support is not None and not support.event_dim and not depends_on_inputs:
            cure = "Mark it as missing with NaN, or choose another family"
            problem = f", outside the family's support, {support}. {cure}"
            _refuse_invalid_values(data_name, y, ~np.asarray(support(y)) & ~np.isnan(y), problem)


def get_likelihood(family: str) -> Likelihood:
    """Return the likelihood that is registered under the name ``family``."""
    likelihood: Likelihood = LIKELIHOODS.get_registration(family).cls()
    return likelihood


@register("Custom")
@dataclass(frozen=True)
class CustomFamily(Likelihood):
    """The family of ``observe(e, y, family=call)``. ``is_tuple`` records that ``e`` was a tuple."""

    call: Callable[..., dist.Distribution]
    is_tuple: bool

    registry = MODEL_CLASSES  # it has state, so it is stored by attribute

    def build_distribution(self, *inputs: jax.Array) -> dist.Distribution:
        code = getattr(self.call, "__code__", None)
        takes_tuple = self.is_tuple and code is not None and code.co_argcount == 1
        return self.call(inputs) if takes_tuple else self.call(*inputs)


@dataclass(frozen=True)
class LogLikelihood:
    """The JAX function (y, *inputs) ↦ log p(y | inputs). Equal likelihoods share compiled code."""

    likelihood: Likelihood
    __name__ = "log_likelihood"

    def __call__(self, y: jax.Array, *inputs: jax.Array) -> jax.Array:
        distribution = self.likelihood(*inputs)
        is_categorical = isinstance(distribution, dist.CategoricalLogits | dist.CategoricalProbs)
        return distribution.log_prob(y.astype(int) if is_categorical else y)


def _check_counts(data_name: str, y: np.ndarray, upper_bound: float | np.ndarray) -> None:
    for is_invalid, problem in (
        (y < 0, ": a negative count. Mark missing values as NaN"),
        (y % 1 > 0, ": a fractional count. Pass raw counts, with exposure= or trials= for rates"),
        (
            y > upper_bound,
            ": a count above its number of trials. Give the trials of each row, or use a Poisson family",
        ),
    ):
        _refuse_invalid_values(data_name, y, is_invalid, problem)


def _refuse_invalid_values(data_name: str, y: np.ndarray, is_invalid: np.ndarray, problem: str) -> None:
    if is_invalid.any():
        index = int(np.argmax(is_invalid))
        raise ValueError(f"The data {data_name!r} hold {y.ravel()[index]:g} at position {index}{problem}.")
