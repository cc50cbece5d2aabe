"""The base classes of quadratic prior concepts, which have an expression, a template and a strength."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields
from functools import cached_property, wraps
from typing import ClassVar, Self, TypedDict, cast, dataclass_transform, get_args, get_type_hints

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import sparse

from concept_bayes.domains.matrices import build_selection_matrix
from concept_bayes.domains.spectral import Spectrum
from concept_bayes.domains.values import copy_read_only
from concept_bayes.linalg.marginals import compute_geometric_mean_sds, compute_marginal_variances
from concept_bayes.linalg.null_space import contains_span, label_column_components
from concept_bayes.linalg.operators import build_diagonal
from concept_bayes.model.checks import as_finite_array, check_name
from concept_bayes.model.concept import Concept
from concept_bayes.model.coordinates import Coordinates
from concept_bayes.model.expression import Expr, Operand, as_expression, lift_function
from concept_bayes.model.field import LinearExpr, as_linear
from concept_bayes.model.numeric_arguments import as_aligned_expression, as_strength
from concept_bayes.model.outline import GlossaryEntry, format_value
from concept_bayes.model.term import (
    ONE,
    SpectralCovariance,
    Term,
    build_quadratic_term,
    convert_sd_to_precision,
    split_constant_factor,
)
from concept_bayes.registry import MODEL_CLASSES

type Learn = Callable[[str, dist.Distribution], Expr]
"""Creates a default parameter from the suffix of its name and its prior."""

type RootAndNullBasis = tuple[sparse.csr_array, sparse.csr_array | None]

# A config validates the keys with these annotations as numbers above zero.
type PositiveInt = int
type PositiveFloat = float

_NULL_SPACE_TOLERANCE = 1e-3  # catches a wrong basis, but not the rounding of a float32 operator


class CommonArguments(TypedDict):
    """The validated attributes that every `QuadraticConcept` has."""

    e: LinearExpr
    template: Expr | None
    weight: Expr | None
    sd: Expr | None
    name: str | None


def validate_arguments(
    kind: str,
    e: Expr,
    template: Operand | None,
    weight: Operand | None,
    sd: Operand | None,
    name: str | None,
    allows_strength_array: bool = False,
) -> CommonArguments:
    """Validate and convert the arguments that the constructor of every quadratic concept takes."""
    linear = as_linear(e, f"{kind}()")
    if not linear.size:
        raise ValueError(f"The expression given to {kind}() has no values. Check its mask or slices.")
    if weight is not None and sd is not None:
        raise ValueError(f"Give {kind}() either weight= or sd=, not both.")
    if name is not None:
        check_name(name, "a concept")
    strength_coordinates = linear.coordinates if allows_strength_array else Coordinates(())
    return CommonArguments(
        e=linear,
        template=None
        if template is None
        else as_aligned_expression(template, linear.coordinates, "The template"),
        weight=as_strength(weight, strength_coordinates, "weight"),
        sd=as_strength(sd, strength_coordinates, "sd"),
        name=name,
    )


class AxisModel(ABC):
    """A model of one axis, which the argument ``kronecker`` takes: `AR1`, `RandomWalk` or `Independent`."""

    @abstractmethod
    def build_product(
        self, e: Expr, template: Operand | None, build_factor: Callable[[Expr], QuadraticConcept]
    ) -> QuadraticConcept:
        """Build the Kronecker product with the concept that ``build_factor`` builds on one slice of ``e``."""


def support_kronecker[**P](factory: Callable[P, QuadraticConcept]) -> Callable[P, QuadraticConcept]:
    """Implement the parameter ``kronecker: AxisModel | None = None`` of a function that builds a concept on ``e``.

    The function declares the parameter and ignores it. Given an `AxisModel`, the function is called on one slice
    of ``e`` and without its ``template``, which applies to all of ``e``.
    """

    @wraps(factory)
    def build_concept(*args: P.args, **kwargs: P.kwargs) -> QuadraticConcept:
        if (axis_model := kwargs.pop("kronecker", None)) is None:
            return factory(*args, **kwargs)
        if not isinstance(axis_model, AxisModel):
            raise TypeError(
                f"kronecker= takes AR1(axis), RandomWalk(axis) or Independent(axis), but is {axis_model!r}."
            )
        call = inspect.signature(factory).bind(*args, **kwargs)
        e, template = call.arguments["e"], call.arguments.pop("template", None)

        def build_factor(slice_field: Expr) -> QuadraticConcept:
            call.arguments["e"] = slice_field
            return cast(Callable[..., QuadraticConcept], factory)(*call.args, **call.kwargs)

        return axis_model.build_product(e, template, build_factor)

    return build_concept


@dataclass_transform(eq_default=False, frozen_default=True, kw_only_default=True)
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class QuadraticConcept(Concept):
    """A Gaussian prior concept, with the square distance d² = weight · (e − t)ᵀ O (e − t).

    A subclass defines O through `build_terms`; `SquareRootConcept` and `StationaryKernel` cover the usual
    cases. Every subclass is a frozen dataclass, without a decorator. Its annotated attributes are keyword
    arguments of `build`, appear in its description and, once the class has been passed to `register`, are saved
    and are the keys of its config section.

    Attributes
    ----------
    e : LinearExpr
        The expression that the concept constrains.
    template : Expr or None
        t; None if it was omitted, which means zero unless the default priors center it on the data.
    weight, sd : Expr or None
        The strength, of which at most one is set. With neither, the concept takes a default.
    name : str or None
        The prefix of its default parameters.
    kind : str
        The name of this class in descriptions and configs; by default its stored name.
    meaning, formula : str
        The explanation of this class in descriptions and reports.
    learns_sd : bool
        Whether an omitted strength means a learned ``sd``. Otherwise it means ``weight=1``.
    """

    e: LinearExpr
    template: Expr | None = None
    weight: Expr | None = None
    sd: Expr | None = None
    name: str | None = None

    meaning: ClassVar[str] = "a Gaussian prior"
    formula: ClassVar[str] = "d² = weight · (e − t)ᵀ O (e − t)"
    learns_sd: ClassVar[bool] = True
    is_covariance_function: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclass(frozen=True, eq=False, repr=False, kw_only=True)(cls)

    def __post_init__(self) -> None:
        if not all(isinstance(value, Expr | None) for value in (self.template, self.weight, self.sd)):
            raise TypeError(
                f"template, weight and sd must be expressions here. Call {type(self).__name__}.build(e, ...), "
                "which converts numbers and arrays."
            )

    @classmethod
    @support_kronecker
    def build(
        cls,
        e: Expr,
        template: Operand | None = None,
        *,
        weight: Operand | None = None,
        sd: Operand | None = None,
        name: str | None = None,
        kronecker: AxisModel | None = None,
        **attributes: object,
    ) -> QuadraticConcept:
        """Validate the arguments, and build the concept.

        Parameters
        ----------
        e, template, weight, sd, name, kronecker
            As in `smooth`.
        **attributes
            The attributes that the subclass declares.
        """
        common = validate_arguments(cls.get_kind(), e, template, weight, sd, name)
        return cls(**common, **cls.convert_attributes(attributes, common["e"].coordinates))

    @classmethod
    def convert_attributes(cls, attributes: dict[str, object], coordinates: Coordinates) -> dict[str, object]:
        """Convert the arguments of `build` for the attributes that are annotated as `Expr` or as arrays."""
        hints, converted = get_type_hints(cls), dict(attributes)
        for key, value in attributes.items():
            types = () if value is None else (hints.get(key), *get_args(hints.get(key)))
            if Expr in types:
                converted[key] = expression = as_expression(value, key)
                if expression.fields:
                    raise TypeError(f"{key} may depend on parameters, but not on a field.")
            elif np.ndarray in types:
                converted[key] = copy_read_only(as_finite_array(value, key))
        return converted

    @classmethod
    def get_kind(cls) -> str:
        """Return the ``kind`` that this class declares, or else its stored name or its Python name."""
        if isinstance(kind := vars(cls).get("kind"), str):
            return kind
        return MODEL_CLASSES.get_stored_name(cls) if cls in MODEL_CLASSES.by_class else cls.__name__.lower()

    @classmethod
    def list_attribute_names(cls) -> list[str]:
        """List the attributes that subclasses add, other than those declared with ``field(repr=False)``."""
        return [field.name for field in fields(cls)[len(fields(QuadraticConcept)) :] if field.repr]

    @property
    def kind(self) -> str:
        return self.get_kind()

    @property
    def slice_concept(self) -> QuadraticConcept:
        """Under ``kronecker``, the concept on one slice of e, with the strength of this one; otherwise this one."""
        return self

    @property
    def penalizes_constant(self) -> bool:
        """Whether adding a constant to e changes d², so that the template determines the level of e."""
        return True

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return tuple(value for field in fields(self) if isinstance(value := getattr(self, field.name), Expr))

    @cached_property
    def residual(self) -> LinearExpr:
        """e − t."""
        return as_linear(self.e if self.template is None else self.e - self.template, self.kind)

    @property
    def precision(self) -> Expr:
        """The weight, or 1/sd²."""
        return convert_sd_to_precision(self.sd) if self.sd is not None else self.weight or ONE

    def build_terms(self, prefix: str) -> list[Term]:
        """Build the terms of the energy. The names of auxiliary fields must start with ``prefix``."""
        raise NotImplementedError(f"{type(self).__name__} must define build_terms().")

    def describe_approximation(self) -> str | None:
        """Describe how `build_terms` approximates the concept, for the plan; None if it is exact."""
        return None

    def build_spectral_covariance(self) -> SpectralCovariance | None:
        """Build the covariance in a Kronecker basis that diagonalizes it at all parameter values, if any."""
        return None

    def fill_parameters(self, learn: Learn) -> Self:
        """Return a copy in which each omitted attribute, other than the strength, is ``learn(name, prior)``."""
        return self

    def split_by_units(self) -> dict[str, QuadraticConcept]:
        """Return the concepts that replace this one when its strength is learned, keyed by their axes."""
        return {"": self}

    def build_equivalent_weight(self) -> Expr | None:
        """Build the weight that has the same effect as ``sd``, if there is one."""
        return None

    def list_derived_quantities(self) -> dict[str, Expr]:
        """List scalar functions of the parameters that summaries add, by the suffix of their names."""
        return {}

    def build_marginal_variance(self) -> Expr:
        """Build the largest prior variance of an entry of e − t at β = 1, as a function of the parameters."""
        constant, remainder = split_constant_factor(self.precision)
        return (lift_function(jnp.max, 1 / remainder) if remainder.shape else 1 / remainder) / constant.min()

    def bound_sum_variance(self, weights: np.ndarray) -> float:
        """Return an upper bound on the variance of ``weights @ e``, in units of the largest marginal variance."""
        return float(np.abs(weights).sum() ** 2)

    @property
    def glossary_entry(self) -> GlossaryEntry:
        return GlossaryEntry(self.kind, self.meaning, self.formula)

    def format_heading(self) -> str:
        arguments = self.format_arguments([*self.list_attribute_names(), "template", "weight", "sd"])
        return f"{self.kind}({', '.join([format_value(self.e), *arguments])})"

    def format_arguments(self, names: Iterable[str]) -> Iterator[str]:
        """Format those of the attributes ``names`` that are set and are short: numbers, expressions and names."""
        for name in names:
            value = getattr(self, name)
            is_name_tuple = (
                isinstance(value, tuple) and value and all(isinstance(item, str) for item in value)
            )
            if isinstance(value, float):
                yield f"{name}={value:.4g}"
            elif isinstance(value, Expr | str | int) or is_name_tuple:
                yield f"{name}={format_value(value)}"


class SquareRootConcept(QuadraticConcept):
    """A concept with the operator O = WᵀW for a fixed W, which a subclass gives in `build_root_and_null_basis`.

    ``sd`` is the geometric mean of the marginal sds of e − t in each connected component, as in Sørbye and
    Rue (2014).

    Examples
    --------
    >>> import concept_bayes as cb
    >>> class Constant(cb.SquareRootConcept):
    ...     def build_root_and_null_basis(self):
    ...         return np.eye(self.e.size) - 1 / self.e.size, np.ones((self.e.size, 1))
    >>> round(Constant.build(cb.Field("h", cb.Grid(x=2)), weight=1).energy({"h": [4, 6]}), 6)
    1.0
    """

    def build_root_and_null_basis(
        self,
    ) -> tuple[sparse.sparray | np.ndarray, sparse.sparray | np.ndarray | None]:
        """Build W, with a column for each value of e in C order, and a basis of its null space.

        The basis has one column for each dimension of the null space, and is None if W has full column rank.
        """
        raise NotImplementedError(f"{type(self).__name__} must define build_root_and_null_basis().")

    @cached_property
    def root_and_null_basis(self) -> RootAndNullBasis:
        """The result of `build_root_and_null_basis`, as sparse matrices."""
        root, null_basis = self.build_root_and_null_basis()
        root = sparse.csr_array(root, dtype=float)
        if root.shape[1:] != (self.e.size,):
            raise ValueError(
                f"The root of {self.kind} has shape {root.shape}, but needs {self.e.size} columns."
            )
        if null_basis is None:
            return root, None
        null_basis = sparse.csr_array(null_basis, dtype=float)
        if (
            null_basis.ndim != 2
            or null_basis.shape[0] != self.e.size
            or not _is_annihilated(root, null_basis)
        ):
            raise ValueError(
                f"The null basis of {self.kind}, of shape {null_basis.shape}, must have {self.e.size} rows, and "
                "root @ null_basis must be zero."
            )
        return root, null_basis

    @cached_property
    def penalizes_constant(self) -> bool:
        null_basis = self.root_and_null_basis[1]
        return null_basis is None or not contains_span(
            null_basis, sparse.csr_array(np.ones((self.e.size, 1)))
        )

    def compute_spectrum(self) -> Spectrum | None:
        """Compute a basis that diagonalizes WᵀW, if there is a fast one."""
        return None

    @cached_property
    def unit_sds(self) -> np.ndarray:
        """The geometric mean sd at weight 1: a scalar, or that of each node's component; zero at isolated nodes."""
        root, null_basis = self.root_and_null_basis
        return compute_geometric_mean_sds(
            compute_marginal_variances(root, null_basis), label_column_components(root)
        )

    def build_equivalent_weight(self) -> Expr | None:
        """Of several components, the largest determines the weight."""
        if self.sd is None or self.sd.shape:
            return None
        sds, counts = np.unique(self.unit_sds, return_counts=True)
        return self.precision * sds[np.argmax(counts * (sds > 0))] ** 2

    def build_marginal_variance(self) -> Expr:
        return super().build_marginal_variance() * (self.unit_sds.max() ** 2 if self.sd is None else 1.0)

    def build_terms(self, prefix: str) -> list[Term]:
        (root, null_basis), weight = self.root_and_null_basis, self.precision
        if self.sd is not None:
            if not self.unit_sds.min() == self.unit_sds.max() > 0:
                root, null_basis = scale_root_by_component(root, null_basis, self.unit_sds)
                return [build_quadratic_term(self.residual, root, weight, null_basis)]
            weight = weight * self.unit_sds.max() ** 2
        return [build_quadratic_term(self.residual, root, weight, null_basis, self.compute_spectrum)]


def scale_root_by_component(
    root: sparse.csr_array, null_basis: sparse.csr_array | None, unit_sds: np.ndarray
) -> RootAndNullBasis:
    """Scale W to a geometric mean sd of 1 in each component, and make each isolated node standard normal."""
    isolated = np.flatnonzero(unit_sds == 0)
    blocks = [root @ build_diagonal(unit_sds), build_selection_matrix(isolated, len(unit_sds))]
    if null_basis is not None:
        null_basis = null_basis[:, np.flatnonzero(abs(null_basis[isolated]).sum(0) == 0)]
    return sparse.vstack(blocks, format="csr"), null_basis


def _is_annihilated(root: sparse.csr_array, null_basis: sparse.csr_array) -> bool:
    """Whether ``root`` maps a generic combination of the columns to zero, relative to the magnitudes."""
    vector = null_basis @ np.random.default_rng(0).uniform(1, 2, null_basis.shape[1])
    scale = np.abs(root.data).max(initial=0) * np.abs(vector).max()
    return bool(np.abs(root @ vector).max(initial=0) <= _NULL_SPACE_TOLERANCE * scale)
