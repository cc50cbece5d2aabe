"""The base classes of concepts and data, and the logic that joins them."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from scipy import sparse
from scipy.sparse.linalg import LinearOperator
from scipy.special import log_softmax

from concept_bayes.backend import get_backend
from concept_bayes.domains.alignment import CoordinateLabels, Dimension, align_labels
from concept_bayes.domains.values import is_number
from concept_bayes.model.checks import as_finite_array, check_name, index_by_name
from concept_bayes.model.expression import Expr, Param
from concept_bayes.model.field import Field, collect_fields
from concept_bayes.model.outline import GlossaryEntry, OutlineNode
from concept_bayes.model.types import ArrayInput
from concept_bayes.registry import Uncompared, register

type NamedArrays = Mapping[str, ArrayInput]


class Concept(OutlineNode):
    """A statement about fields: a prior concept, a data set, or several joined by ``&`` (AND) and ``|`` (OR).

    A concept is immutable, and a model is a concept. Its ``repr`` is an outline of its logic.

    Examples
    --------
    >>> import concept_bayes as cb
    >>> h = cb.Field("h", cb.Grid(x=3))
    >>> cb.smooth(h, order=1) & cb.near(h, 0, sd=2)
    AND
      smooth(h, order=1)
      near(h, template=0, sd=2)
    """

    has_normalizer: ClassVar[bool] = True
    """Whether the integral of exp(−βE) over the fields has a closed form."""
    name_stem: ClassVar[str | None] = None
    """The default ``name`` of a concept that has children and appears in results."""

    @cached_property
    def fields(self) -> dict[str, Field]:
        """The fields that the concept depends on, by name."""
        return collect_fields(*(expression for node in self.walk() for expression in node.expressions))

    @cached_property
    def params(self) -> dict[str, Param]:
        """The parameters that the concept depends on, by name. Those that defaults add are not included."""
        expressions = (expression for node in self.walk() for expression in node.expressions)
        return index_by_name(param for expression in expressions for param in expression.params.values())

    @property
    def num_nodes(self) -> int:
        """The total number of values of the fields."""
        return sum(field.size for field in self.fields.values())

    def energy(
        self, values: NamedArrays, beta: float = 1.0, params: NamedArrays | None = None
    ) -> float | jax.Array:
        """Evaluate the energy E, such that the posterior is proportional to exp(−βE).

        Parameters
        ----------
        values : dict
            The values of each field, by name.
        beta : float
            The inverse temperature β. The energy depends on it only through a probabilistic OR.
        params : dict, optional
            The value of each parameter, by name.

        Returns
        -------
        float or jax.Array
            A JAX scalar if the values are being traced, as under ``jax.grad``.

        Examples
        --------
        >>> import concept_bayes as cb
        >>> cb.near(cb.Field("h", cb.Grid(x=2)), 1, weight=4).energy({"h": [1, 3]})
        8.0
        """
        return _get_backend().compute_energy(self, values, beta, params)

    def compute_log_density(
        self, values: NamedArrays, params: NamedArrays | None = None, beta: float = 1.0
    ) -> float | jax.Array:
        """Evaluate the log joint density of the fields, the parameters and the data.

        It includes all normalizers and the parameters' priors, sums over the ORs, and integrates auxiliary fields
        out. JAX can trace ``values`` and ``params``.

        Parameters
        ----------
        values : dict
            The values of each field, by name.
        params : dict, optional
            The value of each parameter in its natural units, by its name in results. This includes the
            parameters that defaults add.
        beta : float
            The inverse temperature β, which tempers the concepts and the data but not the parameters' priors.

        Returns
        -------
        float or jax.Array
            A JAX scalar if a value is being traced. It is −inf outside the support.

        Examples
        --------
        >>> import concept_bayes as cb
        >>> round(cb.near(cb.Field("h", cb.Grid(x=1)), 0, sd=1).compute_log_density({"h": [0]}), 4)
        -0.9189
        """
        return _get_backend().compute_log_density(self, values, params, beta)

    def to_numpyro(self, beta: float = 1.0) -> Callable[..., None]:
        """Convert the whole model to a NumPyro model function, in which the ORs are summed out.

        Parameters
        ----------
        beta : float
            The inverse temperature β.

        Returns
        -------
        callable
            A model whose sites have the names of the parameters, the fields and the data. With
            ``observed=False`` it samples the data, as ``Predictive`` needs.

        Examples
        --------
        >>> import concept_bayes as cb
        >>> from numpyro.infer.util import log_density
        >>> model = cb.near(cb.Field("h", cb.Grid(x=1)), 0, sd=1).to_numpyro()
        >>> round(float(log_density(model, (), {}, {"h": np.zeros(1)})[0]), 4)
        -0.9189
        """
        return _get_backend().build_numpyro_model(self, beta)

    def combine(self, params: NamedArrays | None = None) -> CombinedConcept:
        """Reduce an AND of quadratic concepts and Gaussian data to one concept.

        Parameters
        ----------
        params : dict, optional
            The value of each parameter, by name.

        Returns
        -------
        CombinedConcept
            The ``operator`` O, ``template`` t̄ and ``offset`` E₀ of Σ dᵢ² = (h − t̄)ᵀ O (h − t̄) + E₀, and the
            ``projector`` on the range of O.

        Examples
        --------
        >>> import concept_bayes as cb
        >>> h = cb.Field("h", cb.Grid(x=1))
        >>> round((cb.near(h, 0, weight=1) & cb.near(h, 2, weight=1)).combine().offset, 6)
        2.0
        """
        return _get_backend().combine_concepts(self, params)

    def distribution(self, beta: float = 1.0, params: NamedArrays | None = None) -> dist.Distribution:
        """Convert a prior over one field to a NumPyro distribution.

        Parameters
        ----------
        beta : float
            The inverse temperature β.
        params : dict, optional
            The value of each parameter, by name.

        Returns
        -------
        numpyro.distributions.Distribution
            Its event shape is the shape of the field. For an OR it is a ``MixtureGeneral``.

        Examples
        --------
        >>> import concept_bayes as cb
        >>> cb.near(cb.Field("h", cb.Grid(x=3)), 0, sd=1).distribution().event_shape
        (3,)
        """
        return _get_backend().build_distribution(self, beta, params)

    def numpyro_sample(
        self, name: str, beta: float | jax.Array = 1.0, params: NamedArrays | None = None
    ) -> jax.Array:
        """Sample the field of a prior inside a NumPyro model, in the whitened (non-centred) parameterisation.

        Parameters
        ----------
        name : str
            The name of the site that records the field, and the prefix of the sampled sites.
        beta : float or jax.Array
            The inverse temperature β.
        params : dict, optional
            The value of each parameter, by name. Like ``beta``, it may be a value that the model samples, and
            inside a plate it may have the plate's axes first.

        Returns
        -------
        jax.Array
            The values of the field, after the axes of any enclosing plates.

        Examples
        --------
        >>> import numpyro, concept_bayes as cb
        >>> with numpyro.handlers.seed(rng_seed=0):
        ...     cb.near(cb.Field("h", cb.Grid(x=3)), 0, sd=1).numpyro_sample("h").shape
        (3,)
        """
        return _get_backend().sample_whitened_prior(self, name, beta, params)

    def __and__(self, other: Concept) -> Concept:
        """The sum of the energies. Quadratic concepts are normalized together."""
        if not isinstance(other, Concept):
            return NotImplemented
        left, right = (side.parts if isinstance(side, And) else (side,) for side in (self, other))
        return And(left + right)

    def __or__(self, other: Concept) -> Concept:
        """An equally weighted mixture of the normalized priors, with one label for the whole field."""
        if not isinstance(other, Concept):
            return NotImplemented
        left, right = (
            side.branches if isinstance(side, Or) and side.is_flattenable else (side,)
            for side in (self, other)
        )
        count = len(left) + len(right)
        return Or(
            left + right, tuple(range(count)), np.full(count, -np.log(count)), None, is_flattenable=True
        )

    def __bool__(self) -> bool:
        raise TypeError("A concept has no truth value. Join concepts with & and |, not with 'and' and 'or'.")

    # The members below are for the package and its extensions.

    @property
    def children(self) -> tuple[Concept, ...]:
        """The concepts directly inside this one."""
        return ()

    @property
    def expressions(self) -> tuple[Expr, ...]:
        """The expressions of this concept itself, without those of its children."""
        return ()

    def walk(self) -> Iterator[Concept]:
        """Iterate over this concept and all its descendants, in preorder."""
        yield self
        for child in self.children:
            yield from child.walk()

    def with_children(self, children: tuple[Concept, ...]) -> Self:
        """Return a copy in which ``children`` replace the current ones."""
        return self


class DataConcept(Concept):
    """A data set: a concept that is normalised over the data, and belongs to every configuration."""

    name: str

    @property
    def link(self) -> str | None:
        """The link function: "identity", "log" or "logit", or None if it is unknown."""
        raise NotImplementedError

    @property
    def log_likelihood(self) -> Expr:
        """The log likelihood of each observation."""
        raise NotImplementedError

    def fill_parameters(self, learn: Callable[[str, dist.Distribution], Expr], data_scale: float) -> Self:
        """Return a copy in which each omitted argument is ``learn(argument_name, default_prior)``.

        ``data_scale`` is the scale of the data, on which the default prior of a noise level depends.
        """
        return self


@register("And")
@dataclass(frozen=True, eq=False, repr=False)
class And(Concept):
    """The conjunction of ``parts``, whose energies add."""

    parts: tuple[Concept, ...]

    @property
    def children(self) -> tuple[Concept, ...]:
        return self.parts

    @property
    def glossary_entry(self) -> GlossaryEntry:
        return GlossaryEntry("AND", "all parts hold at once", "their energies d²/2 add")

    def with_children(self, children: tuple[Concept, ...]) -> Self:
        return replace(self, parts=children)

    def format_heading(self) -> str:
        return "AND"


@register("Or", attributes={"is_chain": Uncompared("is_flattenable")})
@dataclass(frozen=True, eq=False, repr=False)
class Or(Concept):
    """The mixture of ``branches`` with prior probabilities exp(``log_probs``).

    ``is_flattenable`` marks the result of ``|``, to which a further ``|`` adds a branch.
    """

    branches: tuple[Concept, ...]
    labels: tuple[Hashable, ...]
    log_probs: np.ndarray
    name: str | None
    is_flattenable: bool = False

    name_stem = "choice"

    def __post_init__(self) -> None:
        check_or_operands(self.branches, "an OR")

    @property
    def children(self) -> tuple[Concept, ...]:
        return self.branches

    @property
    def child_prefixes(self) -> list[str]:
        pairs = zip(self.labels, np.exp(self.log_probs), strict=True)
        return [f"{label} (prior {probability:.3g}): " for label, probability in pairs]

    @property
    def glossary_entry(self) -> GlossaryEntry:
        return GlossaryEntry("OR", "one branch holds, and the data say which", "Σ pᵢ exp(−βEᵢ) / Zᵢ")

    def with_children(self, children: tuple[Concept, ...]) -> Self:
        return replace(self, branches=children)

    def format_heading(self) -> str:
        return f"OR {self.name!r}" if self.name else "OR"


def check_or_operands(operands: Iterable[object], or_kind: str) -> None:
    """Require the operands of ``or_kind``, such as "an OR", to be concepts that contain no data."""
    for operand in operands:
        if not isinstance(operand, Concept):
            raise TypeError(f"Each branch of {or_kind} must be a concept, but one is {operand!r}.")
        if name := next((node.name for node in operand.walk() if isinstance(node, DataConcept)), None):
            raise ValueError(
                f"The data {name!r} are inside a branch of {or_kind}, but data apply to every branch. "
                "Write them outside, with brackets: (a | b) & observe(...)."
            )


def either(
    # The key type of a Mapping is invariant, so Hashable would exclude dict[str, Concept].
    branches: Mapping[Any, Concept] | Sequence[Concept],
    name: str | None = None,
    probs: ArrayInput | Mapping[Any, float] | None = None,
    energies: ArrayInput | Mapping[Any, float] | None = None,
    b: float = 1.0,
) -> Concept:
    """The probabilistic OR: the mixture Σ pᵢ exp(−βEᵢ)/Zᵢ(β).

    Parameters
    ----------
    branches : dict or list
        A concept for each label. The labels of a list are 0, 1, ….
    name : str, optional
        The name of the OR in results. The default is "choice".
    probs : array_like or dict, optional
        The pᵢ up to a common factor, by label or in the order of ``branches``. They are equal by default.
    energies : array_like or dict, optional
        The eᵢ of pᵢ ∝ exp(−b eᵢ), in place of ``probs``.
    b : float
        The inverse temperature of ``energies``.

    Returns
    -------
    Concept
        The OR.

    Examples
    --------
    >>> import concept_bayes as cb
    >>> h = cb.Field("h", cb.Grid(x=5))
    >>> either({"low": cb.near(h, -1, sd=1), "high": cb.near(h, 1, sd=1)}, name="level").labels
    ('low', 'high')
    """
    if not isinstance(branches, Mapping | list | tuple) or not branches:
        raise TypeError(
            "either() takes a dict with a concept for each label: either({'tree': a, 'person': b})."
        )
    by_label = dict(branches) if isinstance(branches, Mapping) else dict(enumerate(branches))
    labels = tuple(label.item() if isinstance(label, np.generic) else label for label in by_label)
    if name is not None:
        check_name(name, "an OR")
    if probs is not None and energies is not None:
        raise ValueError("Give either probs= or energies=, not both.")
    if not is_number(b) or b < 0:
        raise ValueError(f"b must be a finite number, zero or more, but is {b!r}.")
    if probs is not None:
        weights = _align_to_branches(probs, labels, "probs")
        if (weights < 0).any() or not weights.any():
            raise ValueError("probs must be zero or more, and not all zero.")
        logits = np.log(weights, out=np.full(len(labels), -np.inf), where=weights > 0)
    elif energies is not None:
        logits = -b * _align_to_branches(energies, labels, "energies")
    else:
        logits = np.zeros(len(labels))
    return Or(tuple(by_label.values()), labels, log_softmax(logits), name)


def _align_to_branches(values: object, labels: tuple[Hashable, ...], subject: str) -> np.ndarray:
    """Convert a sequence, a dict or a Series to one number for each of ``labels``."""
    dimension = Dimension(len(labels), (CoordinateLabels("branch", pd.Index(labels, tupleize_cols=False)),))
    values = align_labels(values, lambda: [dimension], subject)
    if isinstance(values, Mapping):
        if set(values) != set(labels):
            raise ValueError(f"{subject} has the labels {list(values)}, but the branches are {list(labels)}.")
        values = [values[label] for label in labels]
    array = as_finite_array(values, subject)
    if array.shape != (len(labels),):
        raise ValueError(
            f"{subject} needs one number for each of the {len(labels)} branches, but has shape {array.shape}."
        )
    return array


class CombinedConcept(Protocol):
    """The result of `Concept.combine`, which `concept_bayes.interop.combination.Combination` implements."""

    @property
    def operator(self) -> np.ndarray | sparse.csr_array | LinearOperator: ...
    @property
    def projector(self) -> np.ndarray | LinearOperator: ...
    @property
    def template(self) -> np.ndarray: ...
    @property
    def templates(self) -> dict[str, np.ndarray]: ...
    @property
    def offset(self) -> float: ...


class ConceptBackend(NamedTuple):
    """The implementations of the methods of `Concept` that need the lowered model. See `concept_bayes.api`."""

    compute_energy: Callable[[Concept, NamedArrays, float, NamedArrays | None], float | jax.Array]
    combine_concepts: Callable[[Concept, NamedArrays | None], CombinedConcept]
    build_distribution: Callable[[Concept, float, NamedArrays | None], dist.Distribution]
    sample_whitened_prior: Callable[[Concept, str, float | jax.Array, NamedArrays | None], jax.Array]
    compute_log_density: Callable[[Concept, NamedArrays, NamedArrays | None, float], float | jax.Array]
    build_numpyro_model: Callable[[Concept, float], Callable[..., None]]


def _get_backend() -> ConceptBackend:
    backend = get_backend()
    assert isinstance(backend, ConceptBackend)
    return backend
