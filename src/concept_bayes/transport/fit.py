"""The fit of a `Transport` to the curvature of the posterior around some draws."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg
from scipy.sparse.linalg import LinearOperator, minres

from concept_bayes.linalg.lanczos import compute_ritz_pairs
from concept_bayes.progress import report_progress
from concept_bayes.transport.affine import Directions, LowRankScaling, Transport
from concept_bayes.transport.curvature import Evaluation, ModelDerivatives

# The constants are empirical. They affect only the efficiency.
_MAX_REPRESENTATIVES = 24
_MIN_ROTATED_RATIO = (
    0.1  # of d to p. The rotation mixes coefficients that θ scales differently, so it omits others.
)
_UNROTATED_INFORMATION = (
    0.5  # the part of d that counts for the non-centering, since other coefficients share it
)
_SLOPE_PROBE_COUNT = 16
_SLOPE_STEP = 0.1  # of θ, in sds of the posterior
_MAX_SLOPE = 4.0  # of log d, per unit of θ or per sd, whichever is wider: a precision 1 / sd² has 2
_HESSIAN_STEP, _LANCZOS_STEP = 0.01, 1e-4  # in sds; the second resolves eigenvalues near zero
_MAX_OUTLIER_EIGENVALUE = 0.1
_SCALING_RANK, _MIN_SCALING_FACTOR = 8, 1.7
_MAX_SOLVE_ITERATIONS, _MAX_HESSIAN_PRODUCTS = 8, 80  # for each parameter, and for all
_RIDGE = 1e-10  # keeps the block positive definite where the curvature at the draws vanishes


@dataclass(frozen=True, eq=False)
class TransportFitter:
    """Fits transports of fixed shapes, so that all share their compiled code.

    Attributes
    ----------
    derivatives : ModelDerivatives
    parameter_count : int
    block_size : int
        The most coefficients that are rotated.
    is_rotatable : numpy.ndarray
        Which coefficients may be.
    is_coupled : bool
        Whether θ enters anything but the precisions of the exact blocks.
    """

    derivatives: ModelDerivatives
    parameter_count: int
    block_size: int
    is_rotatable: np.ndarray
    is_coupled: bool

    def _build_unit_directions(self, size: int, prior_shape: tuple[int, ...], is_active: bool) -> Directions:
        slopes = [np.zeros((self.parameter_count, size)) for _ in range(2)]
        zeros = np.zeros(prior_shape), np.zeros(prior_shape)
        return Directions(
            *zeros, np.ones(size), slopes[0] if self.is_coupled else None, slopes[1], np.full(size, is_active)
        )

    def build_identity(self) -> Transport:
        """The transport whose positions are θ and the coefficients themselves."""
        size, block_size = self.derivatives.coefficient_count, self.block_size
        representative_count = min(block_size, _MAX_REPRESENTATIVES)
        return Transport(
            np.zeros(self.parameter_count),
            np.eye(self.parameter_count),
            np.zeros(size),
            np.ones(size),
            np.ones(size),
            self._build_unit_directions(size, (size,), True),
            np.arange(block_size, dtype=np.int32),
            np.zeros((block_size, block_size)),
            np.zeros((block_size, block_size)),
            self._build_unit_directions(block_size, (representative_count, block_size), False),
            np.zeros(representative_count, np.int32),
            _build_scaling(np.zeros((0, size + block_size)), np.zeros(0)),
        )

    @cached_property
    def _evaluate_identity(self) -> Callable[[np.ndarray], Evaluation]:
        return self.derivatives.bind_transport(self.build_identity())

    def evaluate_coefficients(self, theta: np.ndarray, draws: Sequence[np.ndarray]) -> list[Evaluation]:
        """The evaluation at ``theta`` and each of ``draws``, with the gradient in the coefficients only."""
        padding = np.zeros(self.block_size)
        evaluations = [self._evaluate_identity(np.concatenate([theta, c, padding])) for c in draws]
        return [item._replace(gradient=item.gradient[len(theta) : -len(padding)]) for item in evaluations]

    @np.errstate(all="ignore")  # An input or a coefficient that the data do not read gives 0 / 0.
    def fit_transport(
        self,
        theta: np.ndarray,
        theta_scale: np.ndarray,
        draws: Sequence[np.ndarray],
        probe_count: int,
        is_rotated: bool,
        is_sample: bool,
    ) -> Transport:
        """Fit at ``theta``, to the mean curvature among ``draws`` of the coefficients.

        If ``is_sample``, they come from the posterior, and the center is their mean after one Newton step. That
        removes the noise which would couple θ to every coefficient. Otherwise the center is their mean.
        """
        report_progress()
        derivatives, mean = self.derivatives, np.mean(draws, 0)
        evaluations = self.evaluate_coefficients(theta, draws)
        weights, prior_precisions = _regress_curvatures(evaluations), evaluations[0].precisions
        scores = np.nan_to_num(
            derivatives.draw_scores(theta, mean, weights, 0, probe_count), posinf=0, neginf=0
        )
        data_precisions = np.einsum("ij,ij->j", scores, scores) / len(scores)
        data_precisions[prior_precisions + data_precisions == 0] = 1
        sds = (prior_precisions + data_precisions) ** -0.5

        order = np.lexsort([prior_precisions * sds**2, ~self.is_rotatable])[: self.block_size]
        is_informed = self.is_rotatable & (data_precisions > _MIN_ROTATED_RATIO * prior_precisions)
        indices = order[: int(is_informed[order].sum()) * is_rotated]
        block = np.nan_to_num(
            derivatives.compute_block(theta, mean, weights, indices, sds), posinf=0, neginf=0
        )
        rotated_fractions, rotation = _diagonalize_block(block, (prior_precisions * sds**2)[indices])
        rotation *= sds[indices]
        sds[indices] = 0

        center = mean
        if is_sample:
            gradient = np.mean([evaluation.gradient for evaluation in evaluations], 0)
            center = mean - sds**2 * gradient
            center[indices] -= (rotation @ gradient[indices]) @ rotation

        def project(vectors: np.ndarray) -> np.ndarray:
            """The components of gradients along the unrotated directions, followed by the rotated ones."""
            return np.concatenate([vectors * sds, vectors[..., indices] @ rotation.T], axis=-1)

        steps = _SLOPE_STEP * np.linalg.norm(theta_scale, axis=1)
        neighbors = [self.evaluate_coefficients(point, [center])[0] for point in theta + np.diag(steps)]
        inverse_precisions = np.divide(
            1, prior_precisions, out=np.zeros(len(mean)), where=prior_precisions > 0
        )
        ratios = np.reshape(
            [item.precisions * inverse_precisions for item in neighbors], (len(theta), len(mean))
        )
        data_slopes = None
        if self.is_coupled:
            few_draws = draws[:4]
            informations = []
            for point in (theta, *(theta + np.diag(steps))):
                point_weights = _regress_curvatures(self.evaluate_coefficients(point, few_draws))
                point_scores = derivatives.draw_scores(point, mean, point_weights, 0, _SLOPE_PROBE_COUNT)
                informations.append((project(point_scores) ** 2).sum(0))
            data_slopes = np.nan_to_num(np.log(informations[1:] / informations[0]), posinf=0, neginf=0)
            limits = _MAX_SLOPE * np.minimum(np.maximum(steps, _SLOPE_STEP), 1)[:, None]
            data_slopes = np.clip(data_slopes, -limits, limits)
            data_slopes /= steps[:, None]

        identity, size, count = self.build_identity(), len(mean), len(indices)
        prior_fractions = prior_precisions * sds**2
        prior_fractions /= prior_fractions + _UNROTATED_INFORMATION * (1 - prior_fractions)
        unrotated = Directions(
            prior_fractions,
            prior_precisions * center * sds,
            1 - prior_fractions,
            None if data_slopes is None else data_slopes[:, :size],
            identity.unrotated.gradient_slopes,
            sds > 0,
        )
        representatives, clusters = _cluster_profiles(
            ratios[:, indices].T, inverse_precisions[indices] > 0, len(identity.representatives)
        )
        members = (clusters == np.arange(len(identity.representatives))[:, None]) * prior_precisions[indices]
        fitted = Directions(
            members @ rotation.T**2,
            (members * center[indices]) @ rotation.T,
            rotated_fractions,
            None if data_slopes is None else data_slopes[:, size:],
            np.zeros((len(theta), count)),
            np.ones(count, bool),
        )
        for padded, values in zip(identity.rotated, fitted, strict=True):
            if values is not None:
                np.asarray(padded)[..., :count] = values
        identity.rotation[:count, :count] = rotation
        identity.rotation_transpose[:count, :count] = rotation.T
        identity.representatives[: len(representatives)] = indices[representatives]
        return identity._replace(
            theta_center=theta,
            theta_scale=theta_scale,
            center=center,
            inverse_precisions=inverse_precisions,
            scales=sds,
            unrotated=unrotated,
            indices=order.astype(np.int32),
        )

    def rescale_outliers(self, transport: Transport, positions: Sequence[np.ndarray]) -> Transport:
        """Fit the scaling to the extreme eigenvalues of the Hessian, such as that of a level which two fields share.

        The eigenvectors are those at the center. Their curvatures are measured again around ``positions``, over the
        width that they would get, which discounts a flat region that ends abruptly.
        """
        count, evaluate = self.parameter_count, self.derivatives.bind_transport(transport)

        def compute_gradient(position: np.ndarray, step: np.ndarray) -> np.ndarray:
            return evaluate(position + np.pad(step, (count, 0))).gradient[count:]

        is_active = np.concatenate([transport.unrotated.is_active, transport.rotated.is_active])
        center, start = (
            np.zeros(transport.size),
            is_active * np.random.default_rng(0).normal(size=len(is_active)),
        )
        gradient = compute_gradient(center, 0 * start)
        eigenvalues, vectors = compute_ritz_pairs(
            lambda z: (compute_gradient(center, _LANCZOS_STEP * z) - gradient) / _LANCZOS_STEP,
            start,
            _has_no_outliers,
        )
        widths = np.maximum(np.abs(eigenvalues), _RIDGE) ** -0.5
        order = np.argsort(-np.abs(np.log(widths)))[:_SCALING_RANK]
        order = order[np.abs(np.log(widths[order])) > np.log(_MIN_SCALING_FACTOR)]
        factors = []
        for vector, width in zip(vectors[order], widths[order], strict=True):
            differences = [
                compute_gradient(position, width * vector) - compute_gradient(position, -width * vector)
                for position in positions
            ]
            curvature = np.mean(differences, 0) @ vector / (2 * width)
            factors.append(np.clip(curvature**-0.5, min(1, width), max(1, width)) if curvature > 0 else 1.0)
        return transport._replace(scaling=_build_scaling(vectors[order], np.array(factors)))

    def decouple_theta(self, transport: Transport, positions: Sequence[np.ndarray]) -> Transport:
        """Make the fields' mean follow θ to first order, by solving with the mean Hessian at ``positions``."""
        count, size = self.parameter_count, self.derivatives.coefficient_count
        if not count:
            return transport

        evaluate = self.derivatives.bind_transport(transport)

        def compute_gradient(step: np.ndarray) -> np.ndarray:
            return np.mean([evaluate(position + step).gradient for position in positions], 0)[count:]

        def multiply_hessian(vector: np.ndarray) -> np.ndarray:
            length = _HESSIAN_STEP / (np.linalg.norm(vector) or 1)
            return (compute_gradient(length * vector) - gradient) / length

        gradient = compute_gradient(np.zeros(transport.size))
        hessian = LinearOperator(
            (len(gradient),) * 2, lambda z: multiply_hessian(np.pad(z, (count, 0))), dtype=float
        )
        iteration_count = int(np.clip(_MAX_HESSIAN_PRODUCTS // count, 1, _MAX_SOLVE_ITERATIONS))
        solutions = [
            minres(
                hessian,
                multiply_hessian(np.eye(1, transport.size, index)[0]),
                rtol=0.03,
                maxiter=iteration_count,
            )[0]
            for index in range(count)
        ]
        slopes = np.linalg.solve(transport.theta_scale.T, np.nan_to_num(solutions, posinf=0, neginf=0))
        vectors, transpose, factors = map(np.asarray, transport.scaling)
        slopes += (slopes @ transpose * (factors - 1)) @ vectors
        return transport._replace(
            unrotated=transport.unrotated._replace(gradient_slopes=slopes[:, :size]),
            rotated=transport.rotated._replace(gradient_slopes=slopes[:, size:]),
        )


def _has_no_outliers(ritz_values: np.ndarray) -> bool:
    """Whether the Lanczos method would by now have found a direction that needs much scaling."""
    step_count, least, greatest = len(ritz_values), ritz_values[0], ritz_values[-1]
    return bool(least > _MAX_OUTLIER_EIGENVALUE and step_count > 5 * np.sqrt(greatest / least) + 3)


def _build_scaling(vectors: np.ndarray, factors: np.ndarray) -> LowRankScaling:
    padding = _SCALING_RANK - len(factors)
    vectors = np.pad(vectors, ((0, padding), (0, 0)))
    return LowRankScaling(vectors, np.ascontiguousarray(vectors.T), np.append(factors, np.ones(padding)))


def _regress_curvatures(evaluations: Sequence[Evaluation]) -> np.ndarray:
    """The slope of the energy's gradient in each input, which is its mean curvature by Stein's lemma."""
    inputs, gradients = (
        np.array(rows) - np.mean(rows, 0)
        for rows in ([item.inputs for item in evaluations], [item.input_gradients for item in evaluations])
    )
    slopes = np.einsum("ij,ij->j", inputs, gradients) / np.einsum("ij,ij->j", inputs, inputs)
    return np.abs(np.nan_to_num(slopes, posinf=0, neginf=0))


def _diagonalize_block(
    information: np.ndarray, prior_precisions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The data's fraction of the precision, and the directions as rows, in which both are diagonal with the sum 1."""
    if not len(information):
        return np.zeros(0), information
    total = information + np.diag(prior_precisions + _RIDGE)
    try:
        prior_fractions, directions = linalg.eigh(np.diag(prior_precisions), total)
    except (
        linalg.LinAlgError
    ):  # The finite differences of a nonlinear forward model may be slightly indefinite.
        eigenvalues, vectors = linalg.eigh(information)
        return _diagonalize_block((vectors * (np.abs(eigenvalues) + _RIDGE)) @ vectors.T, prior_precisions)
    return np.clip(1 - prior_fractions, 0, 1), np.ascontiguousarray(directions.T)


def _cluster_profiles(
    profiles: np.ndarray, is_proper: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Up to ``count`` proper rows of ``profiles`` by farthest-point clustering (Gonzalez, 1985), and each row's."""
    centers, clusters = list[int](), np.zeros(len(profiles), int)
    distances = np.where(is_proper, np.inf, 0)
    while len(centers) < count and distances.max(initial=0) > 0:
        centers.append(int(distances.argmax()))
        new_distances = np.nan_to_num(np.linalg.norm(profiles - profiles[centers[-1]], axis=1))
        clusters[new_distances < distances] = len(centers) - 1
        distances = np.minimum(distances, new_distances)
    return np.array(centers, int), clusters
