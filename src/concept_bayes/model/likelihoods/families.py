"""The built-in likelihood families."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import special

from concept_bayes.model.coordinates import Coordinates
from concept_bayes.model.expression import (
    Constant,
    Expr,
    Operand,
    apply_elementwise,
    get_constant_value,
    lift_function,
)
from concept_bayes.model.likelihoods.likelihood import ArgumentDefault, Likelihood
from concept_bayes.model.priors import HalfStudentT
from concept_bayes.registry import register


@register("gaussian")
class Gaussian(Likelihood):
    link = "identity"
    formula = "y ~ Normal(e, sd)"
    arguments: ClassVar[Mapping[str, ArgumentDefault]] = {"sd": HalfStudentT}
    is_gaussian = True

    def build_distribution(self, predictor: jax.Array, sd: jax.Array) -> dist.Distribution:
        return dist.Normal(predictor, sd, validate_args=False)


@register("student_t")
class StudentT(Likelihood):
    """The default prior of ``df`` is that of Juárez and Steel (2010)."""

    link = "identity"
    formula = "y ~ StudentT(df, e, sd)"
    arguments: ClassVar[Mapping[str, ArgumentDefault]] = {
        "sd": HalfStudentT,
        "df": lambda _: dist.Gamma(2.0, 0.1, validate_args=False),
    }
    has_outliers = True

    def build_distribution(self, predictor: jax.Array, sd: jax.Array, df: jax.Array) -> dist.Distribution:
        return dist.StudentT(df, predictor, sd, validate_args=False)


@register("poisson")
class Poisson(Likelihood):
    link = "log"
    formula = "y ~ Poisson(exposure · exp e)"
    arguments: ClassVar[Mapping[str, ArgumentDefault]] = {"exposure": 1.0}
    is_count, size_argument = True, "exposure"

    def build_distribution(self, predictor: jax.Array, exposure: jax.Array) -> dist.Distribution:
        return dist.Poisson(exposure * jnp.exp(predictor), validate_args=False)

    def build_log_likelihood(self, y: Constant, inputs: Sequence[Expr]) -> Expr:
        """Keep the terms without the predictor apart, so that a fixed exposure makes them a constant."""
        predictor, exposure = inputs
        kernel = apply_elementwise(compute_poisson_kernel, predictor, y, exposure)
        return kernel + apply_elementwise(_compute_poisson_constant, y, exposure)


def compute_poisson_kernel(predictor: jax.Array, counts: jax.Array, exposure: jax.Array) -> jax.Array:
    """Compute the terms of the Poisson log likelihood that have the predictor. Counts may be fractional."""
    return counts * predictor - exposure * jnp.exp(predictor)


def _compute_poisson_constant(
    counts: np.ndarray | jax.Array, exposure: np.ndarray | jax.Array
) -> np.ndarray | jax.Array:
    functions = special if isinstance(exposure, np.ndarray) else jax.scipy.special
    return functions.xlogy(counts, exposure) - functions.gammaln(counts + 1)


@register("negative_binomial")
class NegativeBinomial(Likelihood):
    """With the mean μ, the variance is μ + μ² / concentration."""

    link = "log"
    formula = "y ~ NegativeBinomial(mean exposure · exp e, concentration)"
    arguments: ClassVar[Mapping[str, ArgumentDefault]] = {
        "exposure": 1.0,
        "concentration": lambda _: dist.LogNormal(1.5, 2.0, validate_args=False),
    }
    is_count, size_argument = True, "exposure"

    def build_distribution(
        self, predictor: jax.Array, exposure: jax.Array, concentration: jax.Array
    ) -> dist.Distribution:
        logits = predictor + jnp.log(exposure / concentration)
        return dist.NegativeBinomialLogits(concentration, logits, validate_args=False)

    def build_log_likelihood(self, y: Constant, inputs: Sequence[Expr]) -> Expr:
        """Gamma functions are most of the cost, so a shared concentration needs them once for each distinct count."""
        predictor, exposure, concentration = inputs
        if concentration.size > 1:
            return super().build_log_likelihood(y, inputs)
        counts, indices = np.unique(y.value, return_inverse=True)
        coefficients = lift_function(
            _compute_log_multiset_coefficients, counts, indices, concentration, coordinates=y.coordinates
        )
        return (
            apply_elementwise(_compute_negative_binomial_kernel, predictor, y, exposure, concentration)
            + coefficients
        )


def _compute_negative_binomial_kernel(
    predictor: jax.Array, counts: jax.Array, exposure: jax.Array, concentration: jax.Array
) -> jax.Array:
    logits = predictor + (jnp.log(exposure) - jnp.log(concentration))
    return _compute_logistic_kernel(logits, counts, concentration)


def _compute_log_multiset_coefficients(counts: jax.Array, indices: jax.Array, size: jax.Array) -> jax.Array:
    gammaln, size = (
        special.gammaln if isinstance(size, np.ndarray) else jax.scipy.special.gammaln,
        size.reshape(()),
    )
    return (gammaln(counts + size) - gammaln(size) - gammaln(counts + 1))[indices.astype(np.int32)]


def _compute_logistic_kernel(logits: jax.Array, successes: jax.Array, failures: jax.Array) -> jax.Array:
    return -successes * jax.nn.softplus(-logits) - failures * jax.nn.softplus(logits)


@register("binomial")
class Binomial(Likelihood):
    link = "logit"
    formula = "y ~ Binomial(trials, logistic e)"
    arguments: ClassVar[Mapping[str, ArgumentDefault]] = {"trials": None}
    is_count, size_argument = True, "trials"

    def build_distribution(self, predictor: jax.Array, trials: jax.Array) -> dist.Distribution:
        return dist.BinomialLogits(predictor, jnp.asarray(trials).astype(int), validate_args=False)

    def build_log_likelihood(self, y: Constant, inputs: Sequence[Expr]) -> Expr:
        """Keep the binomial coefficients apart, as a constant."""
        predictor, trials = inputs
        kernel = apply_elementwise(_compute_logistic_kernel, predictor, y, failures := trials - y)
        return kernel + apply_elementwise(_compute_log_binomial_coefficients, y, failures)

    def convert_argument(
        self, name: str, value: Operand | None, coordinates: Coordinates, y: np.ndarray
    ) -> Expr:
        if value is None:
            raise ValueError("The binomial family needs trials=. For 0/1 data use family='bernoulli'.")
        trials = super().convert_argument(name, value, coordinates, y)
        if not isinstance(trials, Constant) or (trials.value % 1 > 0).any():
            raise ValueError("trials must be fixed whole numbers.")
        return trials

    def get_upper_bound(self, arguments: Mapping[str, Expr | None]) -> np.ndarray:
        return get_constant_value(arguments["trials"])


def _compute_log_binomial_coefficients(successes: np.ndarray, failures: np.ndarray) -> np.ndarray:
    return -special.betaln(successes + 1, failures + 1) - np.log1p(successes + failures)


@register("bernoulli")
class Bernoulli(Likelihood):
    link = "logit"
    formula = "y ~ Bernoulli(logistic e)"
    is_count = True

    def build_distribution(self, predictor: jax.Array) -> dist.Distribution:
        return dist.BernoulliLogits(predictor, validate_args=False)

    def get_upper_bound(self, arguments: Mapping[str, Expr | None]) -> float:
        return 1.0


@register("categorical")
class Categorical(Likelihood):
    link = "logit"
    formula = "y ~ Categorical(softmax e)"
    has_classes = True

    def build_distribution(self, predictor: jax.Array) -> dist.Distribution:
        return dist.CategoricalLogits(predictor, validate_args=False)
