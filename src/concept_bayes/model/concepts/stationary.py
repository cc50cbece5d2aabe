"""Kernels that depend only on distance: the squared exponential and the Matérn."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field, replace
from functools import cached_property
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from scipy.special import softmax

from concept_bayes.domains import get_lattice
from concept_bayes.domains.mesh import Mesh
from concept_bayes.domains.values import parse_duration
from concept_bayes.model.axis_units import AxisScale, group_by_units, list_axis_scales
from concept_bayes.model.checks import as_positive_float
from concept_bayes.model.concepts.anisotropy import (
    build_anisotropy_prior,
    build_inverse_stretch,
    build_ratio_and_angle,
    validate_anisotropy,
)
from concept_bayes.model.concepts.kernels import MAX_KERNEL_NODES, KernelConcept
from concept_bayes.model.concepts.mesh_matern import MAX_MESH_NU, build_anisotropic_terms, build_mesh_term
from concept_bayes.model.concepts.quadratic import (
    AxisModel,
    Learn,
    PositiveFloat,
    QuadraticConcept,
    support_kronecker,
)
from concept_bayes.model.concepts.rational_fit import MIN_NOISE_SD
from concept_bayes.model.concepts.rational_table import MAX_ACCURATE_LENGTH
from concept_bayes.model.concepts.spde import SparseMatern
from concept_bayes.model.concepts.spectrum import MAX_LEARNED_LENGTH, KernelSpectrum
from concept_bayes.model.coordinates import Coordinates
from concept_bayes.model.expression import Expr, FunctionCall, Operand, lift_function
from concept_bayes.model.numeric_arguments import as_strength
from concept_bayes.model.term import SpectralCovariance, Term
from concept_bayes.model.types import Duration
from concept_bayes.registry import Added, register, register_function

type Length = Operand | Duration
type Lengths = Length | Sequence[Length] | Mapping[str, Length]

_MAX_DENSE_MATERN_NODES = 640  # up to here, the exact kernel is as quick as any sparse approximation
_MIN_NU = 0.05  # below it, the scale mixture of Gaussians overflows
_STORED_ATTRIBUTES = {name: Added(name) for name in ("has_default_length", "is_anisotropic", "anisotropy")}

# For these ν, the Matérn correlation is a polynomial in z = √(2ν) r/ℓ, highest power first, times exp(−z).
_HALF_INTEGER_POLYNOMIALS = {0.5: [1], 1.5: [1, 1], 2.5: [1 / 3, 1, 1]}


class StationaryKernel(KernelConcept):
    """A Gaussian process with the covariance sd² f(r²/ℓ²), where a subclass gives f in `build_profile`.

    r is the Euclidean distance; along a periodic axis, the chord.

    Attributes
    ----------
    length : Expr or None
        ℓ, or one for each axis. It is learned if omitted.
    has_default_length : bool
        Whether ``length`` was omitted, and has been replaced by default parameters.
    is_anisotropic : bool
        Whether a ratio and an angle are learned.
    anisotropy : Expr or None
        Their parameter, once the defaults are filled in: log(ratio) · (cos 2·angle, sin 2·angle).

    Examples
    --------
    >>> import concept_bayes as cb
    >>> class CauchyKernel(cb.StationaryKernel):
    ...     def build_profile(self, square_distances):
    ...         return 1 / (1 + square_distances)
    >>> CauchyKernel.build(cb.Field("f", cb.Points([0.0, 1.0])), length=2, sd=1)
    cauchykernel(f, length=2, sd=1)
    """

    length: Expr | None = None
    has_default_length: bool = field(default=False, repr=False)
    is_anisotropic: bool = field(default=False, repr=False)
    anisotropy: Expr | None = field(default=None, repr=False)

    @classmethod
    def list_attribute_names(cls) -> list[str]:
        return super().list_attribute_names() + ["anisotropy"] * (cls in (Rbf, Matern))

    def list_derived_quantities(self) -> dict[str, Expr]:
        return {} if self.anisotropy is None else build_ratio_and_angle(self.anisotropy)

    def build_profile(self, square_distances: Expr) -> Expr:
        """Build the correlations f from the matrix of r²/ℓ². f(0) must be 1."""
        raise NotImplementedError(f"{type(self).__name__} must define build_profile().")

    @classmethod
    def convert_attributes(cls, attributes: dict[str, object], coordinates: Coordinates) -> dict[str, object]:
        length = _convert_lengths(attributes.get("length"), coordinates)
        validate_anisotropy(attributes.get("is_anisotropic", False), length, coordinates)
        return super().convert_attributes(attributes | {"length": length}, coordinates)

    def fill_parameters(self, learn: Learn) -> Self:
        """Learn one length for each group of axes in one unit, with a median of a fifth of the group's diagonal."""
        if self.is_anisotropic and self.anisotropy is None:
            return replace(self, anisotropy=learn("anisotropy", build_anisotropy_prior())).fill_parameters(
                learn
            )
        if self.length is not None:
            return self
        axes = list_axis_scales(self.e.coordinates)
        groups, lengths = [axes] if self.is_anisotropic else group_by_units(axes), dict[AxisScale, Expr]()
        for group in groups:
            extent = np.linalg.norm([axis.extent for axis in group]) or 1.0
            prefix = (
                "".join(f"{axis.name}_" for axis in dict.fromkeys(group)).replace("/", "_")
                if len(groups) > 1
                else ""
            )
            length = learn(f"{prefix}length", dist.LogNormal(np.log(extent / 5), 1.25, validate_args=False))
            lengths |= dict.fromkeys(group, length)
        if len(groups) > 1:
            by_axis = [lengths[axis] for axis in axes]
            length = lift_function(stack_scalars, *by_axis, coordinates=Coordinates((len(axes),)))
            length = length.with_notation(repr(by_axis))
        return replace(self, length=length, has_default_length=True)

    def build_correlation(self, first: np.ndarray, second: np.ndarray) -> Expr:
        assert self.length is not None
        domain, frequencies = self.e.coordinates.domain, np.zeros(first.shape[1])
        if domain is not None and domain.axes:  # 1 / period, or 0 for an axis that is not periodic
            frequencies = np.array(
                [axis.is_periodic / (axis.size * axis.step) for axis in domain.axes if not axis.is_label]
            )
        compute = _compute_square_chords if frequencies.any() else _compute_square_distances
        coordinates = Coordinates((len(first), len(second)))
        positions: list[Operand] = [first, second]
        if self.anisotropy is not None:
            stretch, center = build_inverse_stretch(self.anisotropy), first[0]
            positions = [
                lift_function(jnp.matmul, each - center, stretch, coordinates=Coordinates(each.shape))
                for each in (first, second)
            ]
        return self.build_profile(
            lift_function(compute, *positions, self.length, frequencies, coordinates=coordinates)
        )


def _find_spectrum(concept: StationaryKernel, nu: float) -> KernelSpectrum | None:
    """Return the spectrum of a kernel on all the nodes of a grid, unless they are independent."""
    length, grid = concept.length, get_lattice(concept.e.coordinates.full_domain)
    assert length is not None
    if grid is None or concept.is_anisotropic:
        return None
    if isinstance(length, FunctionCall) and length.function.call is stack_scalars:
        lengths = length.args
    elif length.size > 1:
        lengths = tuple(length[index] for index in range(length.size))
    else:
        lengths = (length.broadcast(Coordinates(())),) * sum(not axis.is_label for axis in grid.axes)
    spectrum = KernelSpectrum(grid, lengths, nu)
    return spectrum if spectrum.coupled_indices else None


def _build_spectral_covariance(concept: StationaryKernel, nu: float) -> SpectralCovariance | None:
    spectrum = _find_spectrum(concept, nu)
    if spectrum is None:
        return None
    shape = " × ".join(map(str, spectrum.padded_shape))
    limit = f" at lengths up to {MAX_LEARNED_LENGTH} grid extents" if spectrum.learned_lengths else ""
    return SpectralCovariance(
        concept.residual,
        spectrum.build_axis_bases(),
        spectrum.build_log_variances(concept.precision),
        f"{concept.kind}({concept.e!r}) is represented by its aliased spectrum at {shape} frequencies; "
        f"posterior sds are within about 2% of the exact kernel's{limit}",
    )


def _iterate_differences(first: jax.Array, second: jax.Array) -> Iterator[jax.Array]:
    """Yield the differences along each axis. As one array with a short last axis, they are several times slower."""
    return (first[:, axis, None] - second[:, axis] for axis in range(first.shape[1]))


def _compute_square_distances(
    first: jax.Array, second: jax.Array, length: jax.Array, frequencies: jax.Array
) -> jax.Array:
    inverse_lengths = np.ones(len(frequencies)) / length
    return jnp.asarray(
        sum(
            (differences * inverse_lengths[axis]) ** 2
            for axis, differences in enumerate(_iterate_differences(first, second))
        )
    )


def _compute_square_chords(
    first: jax.Array, second: jax.Array, length: jax.Array, frequencies: jax.Array
) -> jax.Array:
    inverse_lengths = np.ones(len(frequencies)) / length
    return jnp.asarray(
        sum(
            (differences * jnp.sinc(differences * frequencies[axis]) * inverse_lengths[axis]) ** 2
            for axis, differences in enumerate(_iterate_differences(first, second))
        )
    )


def _convert_lengths(lengths: object, coordinates: Coordinates) -> Expr | None:
    """Convert a length, or a list or a mapping with one for each numeric axis. Durations become days."""
    if isinstance(lengths, pd.Series) and not isinstance(lengths.index, pd.RangeIndex):
        lengths = lengths.to_dict()
    if isinstance(lengths, Mapping):
        names = [axis.name for axis in list_axis_scales(coordinates)]
        if set(lengths) != set(names):
            raise ValueError(f"length needs one entry for each of {names}, but has {list(lengths)}.")
        lengths = [lengths[name] for name in names]
    if isinstance(lengths, list | tuple):
        scalars = [as_strength(_convert_duration(length), Coordinates(()), "length") for length in lengths]
        lengths = lift_function(stack_scalars, *scalars, coordinates=Coordinates((len(scalars),)))
    return as_strength(
        _convert_duration(lengths), Coordinates(coordinates.get_positions().shape[1:]), "length"
    )


def _convert_duration(length: object) -> object:
    is_duration = isinstance(length, str | np.timedelta64) or hasattr(length, "total_seconds")
    return parse_duration(length, "length")[0] if is_duration else length


@register_function("stack")
def stack_scalars(*values: jax.Array) -> jax.Array:
    return jnp.stack(values)


@support_kronecker
def rbf(
    e: Expr,
    length: Lengths | None = None,
    template: Operand | None = None,
    *,
    weight: Operand | None = None,
    sd: Operand | None = None,
    name: str | None = None,
    anisotropy: bool = False,
    kronecker: AxisModel | None = None,
) -> QuadraticConcept:
    """State a Gaussian process with the mean t and the squared exponential covariance σ² exp(−r²/2ℓ²).

    Parameters
    ----------
    e : Expr
        A field on Points, a Grid or a Mesh. r is the distance between two of its positions.
    length : number, duration, Param, list or dict, optional
        ℓ, or one for each axis. It is learned if omitted.
    template : number, array or Expr, optional
        t, as in `near`.
    weight : number or Param, optional
        1/σ², instead of ``sd``.
    sd : number or Param, optional
        σ. It is learned if neither it nor ``weight`` is given.
    name : str, optional
        The prefix of the parameters that the concept learns by default.
    anisotropy : bool
        Whether to learn, on two planar coordinates, the direction of the longest length and its ratio to the
        shortest. ℓ is then their geometric mean. On a Grid the covariance is then dense.
    kronecker : AR1, RandomWalk or Independent, optional
        The model of one axis of ``e``. The operator is then its Kronecker product with this concept's on the others.

    Returns
    -------
    Concept
        The prior.

    References
    ----------
    Rasmussen and Williams (2006), Gaussian Processes for Machine Learning, section 4.2.

    Examples
    --------
    >>> import concept_bayes as cb
    >>> rbf(cb.Field("f", cb.Points([0.0, 1.0, 2.5])), length=1, sd=2)
    rbf(f, length=1, sd=2)
    """
    return Rbf.build(e, template, weight=weight, sd=sd, name=name, length=length, is_anisotropic=anisotropy)


@register("Rbf", attributes=_STORED_ATTRIBUTES, factory=rbf)
class Rbf(StationaryKernel):
    kind, meaning = "rbf", "a Gaussian process with very smooth draws, at distance r and length ℓ"
    formula = "covariance sd² exp(−r² / 2ℓ²)"

    def build_profile(self, square_distances: Expr) -> Expr:
        return lift_function(_compute_rbf, square_distances, coordinates=square_distances.coordinates)

    def build_spectral_covariance(self) -> SpectralCovariance | None:
        return _build_spectral_covariance(self, np.inf)


def _compute_rbf(square_distances: jax.Array) -> jax.Array:
    return square_distances.__array_namespace__().exp(-0.5 * square_distances)


@support_kronecker
def matern(
    e: Expr,
    length: Lengths | None = None,
    nu: PositiveFloat = 1.5,
    template: Operand | None = None,
    *,
    weight: Operand | None = None,
    sd: Operand | None = None,
    name: str | None = None,
    anisotropy: bool = False,
    kronecker: AxisModel | None = None,
) -> QuadraticConcept:
    """State a Gaussian process with the Matérn covariance σ² 2^(1−ν)/Γ(ν) z^ν K_ν(z), where z = √(2ν) r/ℓ.

    On a large grid it is represented by its spectrum, or by a sparse approximation after Lindgren, Rue and
    Lindström (2011). The plan then states the error. On a Mesh it is sparse, by finite elements, for one length
    and ν up to 3.

    Parameters
    ----------
    e : Expr
        A field on Points, a Grid or a Mesh. r is the distance between two of its positions.
    length : number, duration, Param, list or dict, optional
        ℓ, or one for each axis. It is learned if omitted.
    nu : float
        The smoothness ν, at least 0.05. Draws have ⌈ν⌉ − 1 derivatives.
    template, weight, sd, name
        The mean, 1/σ², σ and the prefix of default parameters, as in `rbf`.
    anisotropy : bool
        Whether to learn, on two planar coordinates, the direction of the longest length and its ratio to the
        shortest. ℓ is then their geometric mean. On a Grid the covariance is then dense.
    kronecker : AR1, RandomWalk or Independent, optional
        The model of one axis of ``e``. The operator is then its Kronecker product with this concept's on the others.

    Returns
    -------
    Concept
        The prior.

    Examples
    --------
    >>> import concept_bayes as cb
    >>> round(matern(cb.Field("f", cb.Points([0.0])), length=1, sd=2).energy({"f": [2.0]}), 6)
    0.5
    """
    if as_positive_float(nu, "nu") < _MIN_NU:
        raise ValueError(f"nu must be {_MIN_NU} or more, but is {nu}. For independent values, use near().")
    return Matern.build(
        e, template, weight=weight, sd=sd, name=name, length=length, nu=float(nu), is_anisotropic=anisotropy
    )


@register("Matern", attributes=_STORED_ATTRIBUTES, factory=matern)
class Matern(StationaryKernel):
    nu: float

    kind, meaning = "matern", "a Gaussian process of smoothness ν, at distance r and length ℓ"
    formula = "covariance sd² Matérn_ν(√(2ν) r / ℓ)"

    @property
    def is_well_conditioned(self) -> bool:
        return self.nu <= 2.5

    def build_profile(self, square_distances: Expr) -> Expr:
        nu, coordinates = self.nu, square_distances.coordinates
        if polynomial := _HALF_INTEGER_POLYNOMIALS.get(nu):
            return lift_function(
                _compute_half_integer_matern, square_distances, 2 * nu, polynomial, coordinates=coordinates
            )
        # The Matérn is a mixture of squared exponentials over a Gamma(ν, ν) variance: a trapezoid rule in its log.
        half_width = 9 / np.sqrt(nu)
        log_variances = np.arange(
            -half_width - 24 / nu, np.log1p(half_width + 24 / nu), min(0.4, 0.7 / np.sqrt(nu))
        )
        weights = softmax(nu * (log_variances - np.exp(log_variances)))
        return lift_function(
            _compute_rbf_mixture, square_distances, np.exp(-log_variances), weights, coordinates=coordinates
        )

    def build_spectral_covariance(self) -> SpectralCovariance | None:
        return _build_spectral_covariance(self, self.nu)

    def _build_node_correlation(self) -> Expr:
        """On a grid, a profile with no closed form is evaluated once for each lag, not for each pair of nodes."""
        grid = get_lattice(self.e.coordinates.full_domain)
        if grid is None or self.is_anisotropic or self.nu in _HALF_INTEGER_POLYNOMIALS:
            return super()._build_node_correlation()
        positions, shape = self.e.coordinates.get_positions(), grid.shape
        offsets = np.indices(shape).reshape(len(shape), -1).T * (grid.size // np.cumprod(shape))
        by_lag = self.build_correlation(positions[:1], positions)
        return lift_function(_expand_lags, by_lag, offsets, coordinates=Coordinates((grid.size, grid.size)))

    @cached_property
    def _sparse_form(self) -> SparseMatern | None:
        """The approximation that `build_terms` uses in place of the dense covariance, if any."""
        if self.e.size <= _MAX_DENSE_MATERN_NODES or (spectrum := _find_spectrum(self, self.nu)) is None:
            return None
        form = SparseMatern(spectrum)
        return form if self.e.size > MAX_KERNEL_NODES or form.is_preferable_to_dense else None

    def build_terms(self, prefix: str) -> list[Term]:
        if isinstance(mesh := self.e.coordinates.full_domain, Mesh):
            assert self.length is not None
            if self.nu > MAX_MESH_NU or self.length.size > 1:
                raise ValueError(
                    f"On a Mesh, matern() needs one length and nu up to {MAX_MESH_NU}, but has "
                    f"length={self.length!r} and nu={self.nu:g}. Rescale the coordinates, or use Points."
                )
            length = self.length.broadcast(Coordinates(()))
            term = build_mesh_term(mesh.elements, self.residual, self.precision, length, self.nu)
            if self.anisotropy is None:
                return [term]
            stretch = build_inverse_stretch(self.anisotropy)
            return [*build_anisotropic_terms(mesh.elements, self.residual, term, stretch)]
        if self._sparse_form is None:
            return super().build_terms(prefix)
        return [self._sparse_form.build_term(self.residual, self.precision, prefix)]

    def list_derived_quantities(self) -> dict[str, Expr]:
        """List the practical range 2ℓ, at which the correlation is about 0.14."""
        ranges = {} if self.length is None or self.length.shape else {"range": 2 * self.length}
        return ranges | super().list_derived_quantities()

    def describe_approximation(self) -> str | None:
        if isinstance(mesh := self.e.coordinates.full_domain, Mesh):
            fit = "" if self.nu == round(self.nu) else ", with a polynomial for the fractional power ν + 1"
            return f"matern({self.e!r}) is represented by finite elements on {mesh.size:,} nodes{fit}"
        if self._sparse_form is None:
            return None
        form, _, sd_error = self._sparse_form.table.fit
        fields = (
            f"a sum of {form.component_count} Markov fields" if form.component_count > 1 else "a Markov field"
        )
        is_learned = self._sparse_form.spectrum.learned_lengths
        return (
            f"matern({self.e!r}) is approximated by {fields} of order {form.degree}; posterior sds are within about "
            f"{max(sd_error, 0.01):.0%} of the exact kernel's, for noise above {MIN_NOISE_SD:g} of its sd"
            + (f" and lengths up to {MAX_ACCURATE_LENGTH} grid extents" if is_learned else "")
        )


def _expand_lags(by_lag: jax.Array, offsets: jax.Array) -> jax.Array:
    """Expand the first row of a multilevel Toeplitz matrix. Each row of ``offsets`` sums to a node's flat index."""
    indices = offsets.astype(np.int32)
    return by_lag[0][sum(abs(differences) for differences in _iterate_differences(indices, indices))]


def _compute_half_integer_matern(
    square_distances: jax.Array, twice_nu: jax.Array, polynomial: jax.Array
) -> jax.Array:
    xp = square_distances.__array_namespace__()
    z = xp.sqrt(
        twice_nu * xp.maximum(square_distances, 1e-36)
    )  # the bound keeps the gradient finite at r = 0
    return sum(coefficient * z**power for power, coefficient in enumerate(polynomial[::-1])) * xp.exp(-z)


def _compute_rbf_mixture(square_distances: jax.Array, precisions: jax.Array, weights: jax.Array) -> jax.Array:
    def add_component(total: jax.Array, component: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        precision, weight = component
        return total + weight * jnp.exp(-0.5 * precision * square_distances), None

    return jax.lax.scan(
        jax.checkpoint(add_component), jnp.zeros_like(square_distances), (precisions, weights)
    )[0]
