"""Data that are values of a likelihood family: measurements, counts and classes."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import jax
import numpy as np
import numpyro.distributions as dist

from concept_bayes.domains.matrices import build_selection_matrix
from concept_bayes.linalg.operators import build_identity
from concept_bayes.model.checks import check_name
from concept_bayes.model.concept import Concept, DataConcept
from concept_bayes.model.coordinates import Coordinates, infer_coordinates
from concept_bayes.model.expression import Constant, Expr, FunctionCall, Operand
from concept_bayes.model.field import LinearExpr, as_linear
from concept_bayes.model.function import Function, make_hashable, trace_function
from concept_bayes.model.likelihoods.likelihood import (
    CustomFamily,
    Likelihood,
    Link,
    LogLikelihood,
    get_likelihood,
)
from concept_bayes.model.likelihoods.outcomes import (
    Predictor,
    align_by_labels,
    broadcast_predictor,
    convert_classes,
    convert_values,
    require_expression,
)
from concept_bayes.model.outline import GlossaryEntry, format_count, format_value
from concept_bayes.model.term import (
    QuadraticTerm,
    build_quadratic_term,
    convert_sd_to_precision,
    split_constant_factor,
)
from concept_bayes.model.types import ArrayInput
from concept_bayes.registry import LIKELIHOODS, Registration, register


@register(
    "Observation",
    attributes={
        name: name for name in ("name", "y", "family", "predictors", "arguments", "function", "classes")
    }
    | {"support": "coordinates"},
    uses_constructor=True,
)
@dataclass(frozen=True, eq=False, repr=False)
class Observation(DataConcept):
    """A data set y ~ p(y | predictors, arguments).

    Attributes
    ----------
    y : numpy.ndarray
        The values, with NaN where they are missing. A class is stored as its index in ``classes``.
    family : str
        The registered name of the likelihood, or "custom" if ``function`` is set.
    predictors : tuple of Expr
        One, unless the family is custom.
    arguments : dict
        The family's other inputs; None for each that is left to a default prior.
    coordinates : Coordinates
        The coordinates of y.
    function : Function or None
        Holds the `CustomFamily` of a family that was given as a function.
    """

    name: str
    y: np.ndarray
    family: str
    predictors: tuple[Expr, ...]
    arguments: Mapping[str, Expr | None]
    coordinates: Coordinates
    function: Function | None = None
    classes: tuple[Hashable, ...] | None = None

    def __post_init__(self) -> None:
        if self.function is None:  # so that loading reports an unregistered family at once
            LIKELIHOODS.get_registration(self.family)

    @property
    def likelihood(self) -> Likelihood:
        if self.function is None:
            return get_likelihood(self.family)
        assert isinstance(self.function.call, CustomFamily)
        return self.function.call

    @property
    def expressions(self) -> tuple[Expr, ...]:
        """The inputs of `build_distribution`, at all rows, including those where y is missing."""
        return (*self.predictors, *(e for e in self.arguments.values() if e is not None))

    @property
    def link(self) -> Link | None:
        return self.likelihood.link

    @property
    def has_outliers(self) -> bool:
        return self.likelihood.has_outliers

    @property
    def size_argument(self) -> Expr | None:
        """The exposure or the number of trials, if the family has one."""
        return self.arguments.get(self.likelihood.size_argument or "")

    @property
    def noise_sd(self) -> Expr | None:
        """The argument ``sd``, if the family has it and it is not left to a default."""
        return self.arguments.get("sd")

    @cached_property
    def observed_indices(self) -> np.ndarray:
        """The flat indices of the values that are not missing."""
        return np.flatnonzero(~np.isnan(self.y))

    @property
    def values(self) -> np.ndarray:
        """The values that are not missing."""
        return self.select_observed_values(self.y)

    def select_observed_values(self, array: float | np.ndarray) -> np.ndarray:
        """Broadcast ``array`` to the shape of y, and select the entries at which y is not missing."""
        return np.broadcast_to(array, self.y.shape).ravel()[self.observed_indices]

    @property
    def upper_bounds(self) -> np.ndarray:
        """For counts, the largest possible count for each of `values`."""
        return self.select_observed_values(self.likelihood.get_upper_bound(self.arguments))

    @property
    def is_conjugate(self) -> bool:
        """Whether the log likelihood is quadratic in the fields."""
        sd = self.noise_sd
        is_linear = isinstance(self.predictors[0], LinearExpr)
        return self.likelihood.is_gaussian and is_linear and (sd is None or not sd.fields)

    def build_distribution(self, *inputs: jax.Array) -> dist.Distribution:
        """Build the distribution of y from the values of `expressions`."""
        return self.likelihood(*inputs)

    def fill_parameters(self, learn: Callable[[str, dist.Distribution], Expr], data_scale: float) -> Self:
        arguments = {
            name: learn(name, self.likelihood.build_default_prior(name, data_scale)) if e is None else e
            for name, e in self.arguments.items()
        }
        return replace(self, arguments=arguments)

    def select_observed(self, e: Expr) -> Expr:
        """Select the rows of an input at which y is not missing. All axes but that of classes are flattened."""
        if not e.shape:
            return e
        constant, remainder = split_constant_factor(e)
        if constant.shape == e.shape and not remainder.shape and not isinstance(e, Constant):
            return remainder * constant.ravel()[self.observed_indices]
        indices = np.arange(e.size).reshape(self.y.size, *([-1] if self.classes else []))[
            self.observed_indices
        ]
        return e.transform(build_selection_matrix(indices.ravel(), e.size), Coordinates(indices.shape))

    @cached_property
    def log_likelihood(self) -> Expr:
        """The log likelihood of each value that is not missing."""
        if self.function is None:
            inputs = [self.select_observed(e) for e in self.expressions]
            return self.likelihood.build_log_likelihood(Constant(self.values), inputs)
        # A custom family may mix rows, so it is evaluated at all of them, with a valid value where y is missing.
        operands = (Constant(np.where(np.isnan(self.y), self.values[0], self.y)), *self.predictors)
        function = Function(LogLikelihood(self.likelihood), self.function.digest)
        shape = trace_function(function.call, [e.shape for e in operands])[1]
        pointwise = FunctionCall(function, operands, Coordinates(shape))
        return self.select_observed(pointwise) if shape == self.y.shape else pointwise

    def build_term(self) -> QuadraticTerm:
        """Build the quadratic term of conjugate data."""
        sd = self.arguments["sd"]
        assert sd is not None
        predictor = self.predictors[0] if self.y.shape else self.predictors[0].broadcast(Coordinates((1,)))
        residual = as_linear(self.select_observed(predictor) - self.values, "observe()")
        precision = convert_sd_to_precision(self.select_observed(sd))
        return build_quadratic_term(residual, build_identity(len(self.observed_indices)), precision)

    def replace_inputs(self, e: Predictor | None, arguments: Mapping[str, Operand]) -> Observation:
        """Build the data set to predict at a new predictor or with new arguments. Its y is a placeholder."""
        is_same_predictor = e is None or e is self.predictors[0]
        replaced = {"sd" if name == "weight" else name for name in arguments}
        inherited = {name: value for name, value in self.arguments.items() if name not in replaced}
        for name, value in inherited.items():
            if not is_same_predictor and value is not None and value.shape:
                raise ValueError(
                    f"The {name} of {self.name!r} differs from row to row, so it is unknown at new points. "
                    f"Pass {name}= to predict()."
                )
        placeholder = np.array(next(iter(e)), object) if isinstance(e, Mapping) else 0
        # Only the new arguments are validated: the inherited ones may be NaN where y is missing.
        inputs = {**dict.fromkeys(inherited, 1), **arguments}
        data = _build_observation(
            self.name, self.predictors[0] if e is None else e, placeholder, self.family, inputs
        )
        return replace(data, arguments={**data.arguments, **inherited})

    @property
    def glossary_entry(self) -> GlossaryEntry:
        meaning = "each y is independent given e" if self.function is None else "y follows your own family"
        return GlossaryEntry(f"{self.family} data", meaning, self.likelihood.formula)

    @property
    def structure_key(self) -> tuple[object, ...]:
        return (self.family,)

    def format_heading(self) -> str:
        inputs = [format_value(e) for e in self.predictors]
        inputs += [
            f"{name}={'learned' if e is None else format_value(e)}" for name, e in self.arguments.items()
        ]
        counts = format_count(len(self.observed_indices), "value")
        if missing_count := self.y.size - len(self.observed_indices):
            counts += f", and {missing_count:,} missing"
        return f"data {self.name!r}: {self.family}({', '.join(inputs)}), {counts}"

    def __getstate__(self) -> tuple[dict[str, object], Registration | None]:
        """Pickle the family's class too: a worker process has not run the script that registered it."""
        return vars(self), LIKELIHOODS.by_name.get(self.family)

    def __setstate__(self, state: tuple[dict[str, object], Registration | None]) -> None:
        attributes, registration = state
        if registration is not None:
            LIKELIHOODS.add_registration(registration)
        vars(self).update(attributes)


def observe(
    e: Predictor,
    y: ArrayInput,
    sd: Operand | None = None,
    name: str = "obs",
    *,
    family: str | type[Likelihood] | Callable[..., dist.Distribution] = "gaussian",
    weight: Operand | None = None,
    **arguments: Operand | None,
) -> Concept:
    """Observe data: each yᵢ is drawn independently from p(y | ηᵢ), where the predictor η is the value of ``e``.

    Missing values of y are dropped from the likelihood, counted, and still predicted.

    Parameters
    ----------
    e : Expr
        The predictor η: linear in fields, or any `apply` of them. For "categorical", it has a last axis of
        classes, or is a dict with an expression for each class. For a function as ``family`` it may be a tuple.
    y : array
        The data, with the shape of ``e`` or with a leading axis of replicates. Labeled data align by label.
    sd : number, array, Param or Expr, optional
        The noise scale of "gaussian" and "student_t". It is learned if omitted, and may depend on a field.
    name : str
        The name of the data set in results, and the prefix of its default parameters.
    family : str or callable
        "gaussian", "student_t", "poisson", "negative_binomial", "binomial", "bernoulli" or "categorical"; a
        registered `Likelihood` or its name; or a function from the value of ``e`` to a NumPyro distribution.
    weight : number, array or Param, optional
        1/sd², instead of ``sd``.
    **arguments : number, array, Param or Expr
        The family's other inputs: ``exposure``, the factor on the mean of "poisson" and "negative_binomial";
        ``trials`` for "binomial"; and, learned if omitted, ``df`` for "student_t" and ``concentration`` for
        "negative_binomial".

    Returns
    -------
    Concept
        The data set, whose energy is the negative log likelihood.

    Examples
    --------
    >>> import concept_bayes as cb
    >>> h = cb.Field("h", cb.Grid(time=(0, 1, 11)))
    >>> observe(h.at(time=[0.2, 0.7]), [1.0, 3.0], sd=1).energy({"h": np.ones(11)})
    2.0
    """
    check_name(name, "data")
    if isinstance(y, Expr) and isinstance(e, Expr):
        raise TypeError(
            "The data must be numbers, not an expression. To couple two expressions, use near(a - b, 0)."
        )
    if isinstance(family, type) and issubclass(family, Likelihood):
        family = LIKELIHOODS.get_stored_name(family)
    if callable(family):
        if sd is not None or weight is not None or arguments:
            raise ValueError(
                "A family of your own takes all its inputs through e: pass a tuple of expressions."
            )
        data = _build_custom_observation(name, e, y, family)
    elif isinstance(family, str) and family in LIKELIHOODS:
        data = _build_observation(name, e, y, family, arguments | {"sd": sd, "weight": weight})
    else:
        raise ValueError(
            f"Unknown family {family!r}. Choose from {', '.join(LIKELIHOODS)}, import the module that registers "
            "it, or pass a function."
        )
    data.likelihood.check_values(name, data.y, data.predictors, data.arguments)
    return data


def _build_observation(
    name: str, e: Predictor, y: ArrayInput, family: str, arguments: Mapping[str, Operand | None]
) -> Observation:
    likelihood, classes = get_likelihood(family), None
    inputs = {key: value for key, value in arguments.items() if value is not None}
    if "sd" in inputs and "weight" in inputs:
        raise ValueError("Give observe() either sd= or weight=, not both.")
    for key in inputs:
        if (argument := "sd" if key == "weight" else key) not in likelihood.arguments:
            valid = ", ".join(likelihood.arguments) or "nothing more"
            raise TypeError(f"The {family} family takes no {argument}=. It takes: {valid}.")
    if likelihood.has_classes:
        predictor, classes, coordinates, values = convert_classes(e, y, name)
    else:
        predictor = require_expression(e)
        y, arguments = align_by_labels(predictor.coordinates, y, inputs, name)
        predictor = broadcast_predictor(predictor, np.shape(y), name)
        coordinates = predictor.coordinates
        values = convert_values(y, coordinates, name)
    if "weight" in inputs:
        weight = likelihood.convert_argument("weight", arguments["weight"], coordinates, values)
        assert weight is not None
        arguments = {**arguments, "sd": weight.value**-0.5 if isinstance(weight, Constant) else weight**-0.5}
    converted = {
        key: likelihood.convert_argument(key, arguments.get(key), coordinates, values)
        for key in likelihood.arguments
    }
    return Observation(name, values, family, (predictor,), converted, coordinates, classes=classes)


def _build_custom_observation(
    name: str, e: Predictor, y: ArrayInput, call: Callable[..., dist.Distribution]
) -> Observation:
    predictors = tuple(map(require_expression, e if isinstance(e, tuple | list) else (e,)))
    candidates = [predictor.coordinates for predictor in predictors if predictor.shape]
    if reference := max(candidates, key=lambda candidate: candidate.has_coordinates, default=None):
        y = align_by_labels(reference, y, {}, name)[0]
    coordinates = infer_coordinates(np.shape(y), candidates)
    predictors = tuple(
        predictor.align_to(coordinates, f"The input {predictor!r}")
        if predictor.shape == coordinates.shape
        else predictor
        for predictor in predictors
    )
    values = convert_values(y, coordinates, name)
    likelihood = CustomFamily(make_hashable(call), isinstance(e, tuple | list))
    try:
        shapes = [values.shape, *(predictor.shape for predictor in predictors)]
        digest, shape = trace_function(LogLikelihood(likelihood), shapes)
    except NotImplementedError:
        raise TypeError(
            "The distribution that family= returns has no log_prob. Define that method."
        ) from None
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The family cannot give a likelihood for data of shape {values.shape}: {error}"
        ) from error
    if shape != values.shape and (shape != values.shape[: len(shape)] or np.isnan(values).any()):
        raise ValueError(
            f"The family gives likelihoods of shape {shape} for data of shape {values.shape}. Make the two match."
        )
    return Observation(name, values, "custom", predictors, {}, coordinates, Function(likelihood, digest))
