"""Bases that are applied by an FFT, against their matrices."""

import jax
import numpy as np
import pytest
from scipy import fft

from concept_bayes.linalg.axis_maps import (
    FourierMap,
    apply_adjoint_bases,
    bases_to_jax_function,
    build_wave_bases,
)
from concept_bayes.model.concepts.spectral_basis import SpectralAxis


def assert_equivalent(bases, matrix, tolerance):
    rng = np.random.default_rng(0)
    values, coefficients = (rng.normal(size=size) for size in matrix.shape)
    with jax.enable_x64(True):
        actual = jax.jit(bases_to_jax_function(bases))({}, coefficients)
    for result, expected in (
        (actual, matrix @ coefficients),
        (apply_adjoint_bases(bases, values), values @ matrix),
    ):
        np.testing.assert_allclose(result, expected, atol=tolerance * expected.std())


@pytest.mark.parametrize("node_count", [7, 22])
def test_arbitrary_frequencies_in_a_kronecker_product(node_count):
    rng = np.random.default_rng(node_count)
    frequencies, amplitudes = np.r_[0, np.pi, rng.uniform(0, 7, 30)], rng.normal(size=(32, 2)) @ [1, 1j]
    waves, other = (
        (amplitudes * np.exp(1j * np.outer(range(node_count), frequencies))).real,
        rng.normal(size=(3, 4)),
    )
    bases = [other, FourierMap.from_waves(node_count, frequencies, amplitudes), 2]
    assert_equivalent(bases, np.kron(np.kron(other, waves), np.eye(2)), 1e-4)


def test_long_cosine_and_hartley_bases_are_exact():
    assert_equivalent(build_wave_bases(((601, False),)), fft.idct(np.eye(601), axis=0, norm="ortho"), 1e-10)
    transform = fft.fft(np.eye(600), norm="ortho")
    assert_equivalent(build_wave_bases(((600, True),)), transform.real - transform.imag, 1e-10)


def test_long_axis_of_a_stationary_kernel():
    axis = SpectralAxis(701, False, 7000.0, 0.6)
    basis = axis.build_axis_basis()
    assert isinstance(basis, FourierMap)
    assert_equivalent([basis], axis.basis, 1e-4)
