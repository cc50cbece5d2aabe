"""A low-rank correction makes the Cholesky factor of a stiff precision as accurate as QR of its root."""

import numpy as np
from scipy import sparse

from concept_bayes.linalg.banded import BandedFactorizer
from concept_bayes.linalg.corrected_factor import factorize_corrected
from concept_bayes.linalg.factor import PrecisionRoot


def test_corrected_factor_whitens_a_stiff_precision():
    size, weights = 1500, np.array([3e12, 0.7])
    differences = sparse.diags_array([1.0, -2.0, 1.0], offsets=[0, 1, 2], shape=(size - 2, size))
    matrix = sparse.vstack([differences, sparse.eye_array(size)], format="csr")
    root = PrecisionRoot(matrix, np.repeat([0, 1], [size - 2, size]), 2)
    factorize = BandedFactorizer(root).factorize_precision
    upper = np.linalg.qr(np.sqrt(weights)[root.groups, None] * matrix.toarray(), mode="r")

    def compute_error(factor):
        whitened = upper @ factor.solve_upper(np.eye(size))
        return np.abs(np.linalg.eigvalsh(whitened.T @ whitened) - 1).max()

    corrected = factorize_corrected(root, factorize, weights)
    assert compute_error(corrected) < 1e-4 < compute_error(factorize(weights))
    assert abs(corrected.log_determinant - 2 * np.log(np.abs(upper.diagonal())).sum()) < 1e-4
