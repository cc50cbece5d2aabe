"""The Matérn field on a mesh: the SPDE method of Lindgren, Rue and Lindström (2011).

The precision is κ²/(4πν) · C (1 + C⁻¹G/κ²)^(ν+1), with κ = √(2ν)/ℓ. A fractional power is replaced by a polynomial
with positive coefficients, which is fitted to it over the frequencies that the mesh resolves.
"""

import math
import operator
from collections.abc import Sequence
from functools import cache, partial, reduce
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import chebyshev
from scipy import optimize, sparse, special

from concept_bayes.domains.mesh_elements import Triangulation
from concept_bayes.linalg.operators import build_identity
from concept_bayes.model.coordinates import Coordinates
from concept_bayes.model.expression import Expr, lift_function
from concept_bayes.model.field import LinearExpr, as_linear
from concept_bayes.model.term import QuadraticTerm

MAX_MESH_NU = 3
"""Above it, the precision is too ill conditioned to factor."""

_MAX_EIGENVALUE = 4.0  # of C⁻¹G in the fit, times the squared spacing; an equilateral lattice reaches 6
_LOG_BAND_CENTER, _LOG_BAND_HALF_WIDTH = 5.0, 3.0  # the tabulated values of log(1 + that eigenvalue / κ²)
_TABLE_DEGREE, _FIT_POINT_COUNT = 6, 64


def build_mesh_term(
    elements: Triangulation, residual: LinearExpr, precision: Expr, length: Expr, nu: float
) -> QuadraticTerm:
    """Build the term for the marginal variance 1 / ``precision`` and the scalar ``length``."""
    powers = range(math.ceil(nu) + 2)
    max_eigenvalue = _MAX_EIGENVALUE / np.median(elements.node_spacings) ** 2
    weights = [
        precision * lift_function(_compute_weight, length, nu, power, max_eigenvalue, series)
        for power, series in zip(powers, _tabulate_log_coefficients(nu), strict=True)
    ]
    roots = tuple(map(elements.build_root, powers))
    return QuadraticTerm(residual, roots, tuple(weights), None, partial(elements.compute_spectrum, powers))


def _compute_weight(
    length: jax.Array, nu: jax.Array, power: jax.Array, max_eigenvalue: jax.Array, series: jax.Array
) -> jax.Array:
    square_kappa = 2 * nu / length**2
    position = (jnp.log1p(max_eigenvalue / square_kappa) - _LOG_BAND_CENTER) / _LOG_BAND_HALF_WIDTH
    log_coefficient = jnp.polyval(series, jnp.clip(position, -1, 1))
    return jnp.exp(log_coefficient + (1 - power) * jnp.log(square_kappa)) / (4 * np.pi * nu)


@cache
def _tabulate_log_coefficients(nu: float) -> np.ndarray:
    """Return, for each power, the log of its coefficient as a polynomial in the scaled log bandwidth."""
    if nu == round(nu):
        return np.log(special.comb(nu + 1, np.arange(nu + 2)))[:, None]
    positions = chebyshev.chebpts1(2 * _TABLE_DEGREE)
    fits = [_fit_polynomial(nu, _LOG_BAND_CENTER + _LOG_BAND_HALF_WIDTH * each) for each in positions]
    return np.polyfit(positions, np.array(fits), _TABLE_DEGREE).T


def _fit_polynomial(nu: float, log_band: float) -> np.ndarray:
    """Fit the log coefficients to (1 + x)^(ν+1), weighting log(1 + x) both evenly and by its prior variance."""
    log_bases = (np.arange(_FIT_POINT_COUNT) + 0.5) / _FIT_POINT_COUNT * log_band
    weights = np.sqrt(1 / log_band + 2 * nu * np.exp(-nu * log_bases))
    powers = np.arange(math.ceil(nu) + 2)
    log_monomials = np.outer(np.log(np.expm1(log_bases)), powers)

    def compute_errors(log_coefficients: np.ndarray) -> np.ndarray:
        return weights * (special.logsumexp(log_monomials + log_coefficients, axis=1) - (nu + 1) * log_bases)

    return optimize.least_squares(compute_errors, np.log(special.binom(nu + 1, powers))).x


def build_anisotropic_terms(
    elements: Triangulation, residual: LinearExpr, term: QuadraticTerm, inverse_stretch: Expr
) -> list[QuadraticTerm]:
    """Replace the gradient in the isotropic ``term`` by its stretched form, in one term for each power."""
    along_x, along_y = elements.gradient_roots
    gradient = sparse.vstack([along_x, along_y], format="csr")
    # The stretch is the adjugate of its inverse. Its entries xx, xy and yy multiply these matrices.
    xx, xy, yy = inverse_stretch[1, 1], -inverse_stretch[0, 1], inverse_stretch[0, 0]
    blocks = [along_x, 0 * along_y], [along_y, along_x], [0 * along_x, along_y]
    parts = [sparse.vstack(pair, format="csr") for pair in blocks]
    divergence = sparse.diags_array(1 / elements.masses) @ gradient.T

    def combine(e: Expr, multipliers: Sequence[Expr], matrices: Sequence[sparse.csr_array]) -> Expr:
        pairs = zip(multipliers, matrices, strict=True)
        return reduce(operator.add, (m * e.transform(a, Coordinates(a.shape[:1])) for m, a in pairs))

    tensor = [xx * xx + xy * xy, xy * (xx + yy), yy * yy + xy * xy]
    terms, e = [QuadraticTerm(residual, term.roots[:1], term.weights[:1])], cast(Expr, residual)
    for power, weight in enumerate(term.weights[1:], 1):
        if power % 2:
            rows, root = combine(e, [xx, xy, yy], parts), build_identity(gradient.shape[0])
        else:
            e = combine(e, tensor, [sparse.csr_array(divergence @ part) for part in parts])
            rows, root = e, term.roots[0]
        terms.append(QuadraticTerm(as_linear(rows, "matern()"), (root,), (weight,)))
    return terms
