"""The search for narrow modes of θ, such as those of a period or a position, at the resolution that they need.

Each coordinate is scanned along a line through the best fit so far. The line is subdivided until the likelihood is
smooth on it and the spacing is below the width of the best peak. Coordinates whose peaks appear only together are then
scanned jointly. Whatever the limit on evaluations leaves unresolved is reported, and fails the diagnosis.
"""

import heapq
from collections.abc import Iterable, Sequence
from itertools import combinations

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.special import softmax

from concept_bayes.approximation.budget import can_afford
from concept_bayes.approximation.laplace import LaplaceApproximation, LogDensity, maximize_log_density
from concept_bayes.approximation.target import Target

# The tuning constants are empirical, unless a comment gives their source.
# Positions and widths are on the unit interval of `_Axis`.
_UNIFORM_FRACTION, _RANGE_IN_SCALES = (
    0.25,
    4.5,
)  # of the positions, spread evenly over the prior's location ± scales
_KNOT_PROBABILITIES = np.linspace(0, 1, 33)
_SEGMENT_SIZE = 32
_INITIAL_SEGMENT_COUNT = 16  # for all coordinates together
_MIN_AUTOCORRELATION = (
    0.6  # 3.4 sds above that of a segment of white noise; twice the Nyquist rate gives 0.64
)
_MIN_RELATIVE_ROUGHNESS, _MIN_ROUGHNESS = (
    1e-3,
    1e-6,
)  # of the peak's height, and in nats: below is rounding error
_FLOOR_IN_HEIGHTS = 3  # below the median; lower values are clipped
_NEGLIGIBLE_PRIOR_MASS, _MAX_UNRESOLVED_PRIOR_MASS = 0.002, 0.01
_WIDTH_OFFSETS = 2.0 ** np.arange(-1, 15)  # in conditional sds
_MAX_NARROW_WIDTH = 0.1
_POINTS_PER_PEAK = (
    8  # in a joint scan; a peak as wide as the best is then missed with probability below 0.002
)
_LINKAGE_DRAW_COUNT = 16
_MAX_ROUNDS, _MAX_REPEATED_SCAN_SIZE = 4, 4096
_MIN_OPTIMIZATIONS, _MAX_OPTIMIZATIONS = 6, 48
_CHAIN_DRAW_COUNT, _CHAIN_OPTIMIZATIONS = 256, 2
_DUPLICATE_DISTANCE, _NEARBY_DISTANCE = 1.5, 3  # in sds
_SIGNIFICANT_LOG_RATIO = 8  # in nats
_MAX_LATE_MASS = 0.01  # of the modes that the last quarter of the optimizations found

_ADVICE = "Narrow the prior, or locate the mode with init= and then narrow the prior around it."


def report_search_problem(target: Target, coordinates: Iterable[int], message: str) -> None:
    """Record in ``target.search_problems`` that a mode in these ``coordinates`` of θ may have been missed."""
    space = target.ir.parameter_space
    all_names = np.repeat([param.name for param in space.params], space.sizes)
    names = list(dict.fromkeys(all_names[list(coordinates)].tolist()))
    location = f"Parameter{'s' * (len(names) > 1)} {', '.join(map(repr, names))}"
    if all(problem[2] != location for problem in target.search_problems):
        target.search_problems.append(
            ["search", f"A mode may have been missed: {message}.", location, _ADVICE]
        )


def report_unsearched_parameters(target: Target) -> None:
    """For a plan without a pilot fit, record the parameters that may have narrow modes."""
    if len(coordinates := np.flatnonzero(target.may_have_narrow_modes)):
        report_search_problem(target, coordinates, "the model is too large for a search of the prior's range")


class _Axis:
    """Maps a coordinate of θ to [0, 1] by the CDF of a mixture of its prior and a wider uniform distribution."""

    def __init__(self, target: Target, index: int, center: float) -> None:
        location, scale = (values[index] for values in target.prior_location_scale)
        lower = min(location - _RANGE_IN_SCALES * scale, center - scale)
        upper = max(location + _RANGE_IN_SCALES * scale, center + scale)
        self._draws = np.sort(np.clip(target.prior_thetas[:, index], lower, upper))
        self._knots = np.concatenate([[lower], np.quantile(self._draws, _KNOT_PROBABILITIES), [upper]])
        uniform = _UNIFORM_FRACTION * (self._knots - lower) / (upper - lower)
        self._positions = (1 - _UNIFORM_FRACTION) * np.concatenate([[0], _KNOT_PROBABILITIES, [1]]) + uniform

    def to_theta(self, positions: np.ndarray) -> np.ndarray:
        return np.interp(positions, self._positions, self._knots)

    def to_position(self, thetas: np.ndarray) -> np.ndarray:
        return np.interp(thetas, self._knots, self._positions)

    def estimate_prior_mass(self, positions: np.ndarray) -> float:
        """The prior mass between the first and the last of ``positions``; at least that of a tenth of a draw."""
        first, last = self._draws.searchsorted(self.to_theta(positions[[0, -1]]))
        return float(max(last - first, 0.1) / len(self._draws))


def _is_rough(values: np.ndarray, tolerance: float) -> bool:
    """Whether the detrended ``values`` have a low autocorrelation, by the ratio of von Neumann (1941)."""
    steps = np.arange(len(values)) - (len(values) - 1) / 2
    residuals = values - values.mean() - steps * (steps @ values) / (steps @ steps)
    mean_square_difference = np.mean(np.diff(residuals) ** 2)
    return bool(mean_square_difference > max(tolerance**2, 2 * (1 - _MIN_AUTOCORRELATION) * residuals.var()))


def _compute_conditional_sds(mode: LaplaceApproximation) -> np.ndarray:
    return 1 / np.linalg.norm(np.linalg.inv(mode.scale), axis=0)


class NarrowModeSearch:
    """Extends the known modes of ``density``.

    Parameters
    ----------
    density : LogDensity
        The marginal density of θ in one configuration.
    target : Target
        The posterior, on which failures of the search are recorded.
    modes : sequence of LaplaceApproximation
        The known modes; at least one.
    rng : numpy.random.Generator
        The source of randomness.
    """

    def __init__(
        self,
        density: LogDensity,
        target: Target,
        modes: Sequence[LaplaceApproximation],
        rng: np.random.Generator,
    ) -> None:
        self._density, self._target, self._rng = density, target, rng
        self.modes, self.evaluation_count = list(modes), 0
        self._coordinates: list[int] = np.flatnonzero(target.may_have_narrow_modes).tolist()
        self._max_evaluations = 0

    def _compute_log_priors(self, thetas: np.ndarray) -> np.ndarray:
        return np.array([point.log_prior for point in self._target.iterate_parameters(thetas)])

    def _evaluate_likelihood(self, center: np.ndarray, block: list[int], values: np.ndarray) -> np.ndarray:
        """The log likelihood at ``center`` with the coordinates ``block`` replaced by each row of ``values``."""
        thetas = np.tile(center, (len(values), 1))
        thetas[:, block] = values.reshape(len(values), len(block))
        self.evaluation_count += len(thetas)
        log_likelihoods = self._density(thetas) - self._compute_log_priors(thetas)
        return np.where(np.isfinite(log_likelihoods), log_likelihoods, -1e100)

    def _select_anchor(self) -> tuple[LaplaceApproximation, float]:
        """The mode with the highest likelihood, and its logarithm. The mode of most mass may have no amplitude."""
        log_priors = self._compute_log_priors(np.array([mode.center for mode in self.modes]))
        log_likelihoods = np.array([mode.log_density for mode in self.modes]) - log_priors
        return self.modes[int(log_likelihoods.argmax())], float(log_likelihoods.max())

    def _can_evaluate(self, count: int) -> bool:
        return self.evaluation_count + count <= self._max_evaluations and can_afford(count)

    def _optimize_from(self, theta: np.ndarray, sds: np.ndarray) -> bool:
        """Maximize from ``theta`` and record a new mode. Returns False if ``theta`` is at a known one."""
        if any(np.linalg.norm((mode.center - theta) / sds) < _NEARBY_DISTANCE for mode in self.modes):
            return False

        def is_known(new: LaplaceApproximation) -> bool:
            # Both distances count, because a wide mode may contain a narrow one.
            return any(
                mode.compute_distance(new.center) < _DUPLICATE_DISTANCE
                and new.compute_distance(mode.center) < _NEARBY_DISTANCE
                for mode in self.modes
            )

        if (log_density := self._density(theta[None])[0]) > -np.inf:
            start = LaplaceApproximation(theta, np.diag(sds), log_density)
            if not is_known(
                mode := maximize_log_density(self._density, start, self._target.max_sds, is_known)
            ):
                self.modes.append(mode)
        return True

    def _optimize_peaks(
        self, block: list[int], values: np.ndarray, sds: np.ndarray, heights: np.ndarray, height: float
    ) -> None:
        """Maximize from the highest rows of ``values``, and from all that exceed half the anchor's ``height``."""
        anchor, count, early_count = self._select_anchor()[0], 0, len(self.modes)
        height = max(height, heights.max(initial=0))
        for index in np.argsort(-heights):
            if count >= _MIN_OPTIMIZATIONS and heights[index] < height / 2:
                return
            if not can_afford():
                report_search_problem(self._target, block, "the search reached its limit on factorizations")
                return
            if count == _MAX_OPTIMIZATIONS:
                late_mass = softmax([mode.log_normalizer for mode in self.modes])[early_count:].sum()
                # Proposals from the prior reach low peaks without a search.
                if late_mass > _MAX_LATE_MASS and heights[index] > _SIGNIFICANT_LOG_RATIO:
                    report_search_problem(
                        self._target, block, f"there are over {count} modes of similar mass"
                    )
                return
            theta, start_sds = anchor.center.copy(), _compute_conditional_sds(anchor)
            theta[block], start_sds[block] = values[index], sds[index]
            count += self._optimize_from(theta, start_sds)
            if count <= 0.75 * _MAX_OPTIMIZATIONS:
                early_count = len(self.modes)

    def _measure_width(self, anchor: LaplaceApproximation, index: int, axis: _Axis, level: float) -> float:
        """The width of the interval around ``anchor`` in which the log likelihood exceeds ``level``."""
        ends = []
        for sign in (-1, 1):
            line = anchor.center[index] + sign * _compute_conditional_sds(anchor)[index] * _WIDTH_OFFSETS
            is_below = self._evaluate_likelihood(anchor.center, [index], line) < level
            ends.append(line[is_below.argmax() if is_below.any() else -1])
        return 0.75 * float(np.ptp(axis.to_position(np.array(ends))))  # the offsets overshoot by 1 to 2 times

    def _scan_line(self, index: int) -> None:
        """Scan one coordinate through the anchor, and maximize from its peaks."""
        anchor, peak = self._select_anchor()
        axis = _Axis(self._target, index, anchor.center[index])

        def evaluate(positions: np.ndarray) -> np.ndarray:
            return self._evaluate_likelihood(anchor.center, [index], axis.to_theta(positions))

        segment_count = max(1, _INITIAL_SEGMENT_COUNT // len(self._coordinates))
        size = segment_count * _SEGMENT_SIZE
        if not can_afford(size + 2 * len(_WIDTH_OFFSETS)):
            report_search_problem(self._target, [index], "the search reached its limit on factorizations")
            return
        positions = (np.arange(size) + self._rng.random() / 2) / size
        values = evaluate(positions)
        median = float(np.median(values))
        height = max(peak, values.max()) - median
        tolerance = _MIN_RELATIVE_ROUGHNESS * height + _MIN_ROUGHNESS
        has_peak = peak - median > _SIGNIFICANT_LOG_RATIO
        max_spacing = self._measure_width(anchor, index, axis, (peak + median) / 2) / 2 if has_peak else 1
        unresolved: list[
            tuple[float, float, np.ndarray, np.ndarray]
        ] = []  # a heap, with the largest mass first
        all_positions, all_values = [positions], [values]

        def add_segments(positions: np.ndarray, values: np.ndarray) -> None:
            for points, segment in zip(
                positions.reshape(-1, _SEGMENT_SIZE), values.reshape(-1, _SEGMENT_SIZE), strict=True
            ):
                clipped = np.maximum(segment, median - _FLOOR_IN_HEIGHTS * height)
                if points[1] - points[0] > max_spacing or _is_rough(clipped, tolerance):
                    heapq.heappush(
                        unresolved, (-axis.estimate_prior_mass(points), points[0], points, segment)
                    )

        add_segments(positions, values)
        while (mass := -sum(entry[0] for entry in unresolved)) > _NEGLIGIBLE_PRIOR_MASS:
            if not self._can_evaluate(_SEGMENT_SIZE):
                break
            *_, positions, values = heapq.heappop(unresolved)
            all_positions.append(midpoints := positions + (positions[1] - positions[0]) / 2)
            all_values.append(evaluate(midpoints))
            add_segments(np.ravel([positions, midpoints], "F"), np.ravel([values, all_values[-1]], "F"))
        order = np.argsort(positions := np.concatenate(all_positions))
        thetas, values = axis.to_theta(positions[order]), np.concatenate(all_values)[order]
        if mass > _MAX_UNRESOLVED_PRIOR_MASS:
            message = (
                f"after {len(values):,} evaluations, {min(mass, 1):.0%} of the prior needs a finer search"
            )
            report_search_problem(self._target, [index], message)
        peaks = 1 + np.flatnonzero(
            (values[1:-1] > values[:-2] + _MIN_ROUGHNESS) & (values[1:-1] >= values[2:])
        )
        peaks = peaks[thetas[peaks + 1] > thetas[peaks - 1]]
        sds = (thetas[peaks + 1] - thetas[peaks - 1]) / 4
        self._optimize_peaks([index], thetas[peaks], sds, values[peaks] - median, peak - median)

    def _are_linked(self, center: np.ndarray, peak: float, pair: list[int]) -> bool:
        """Whether most of one coordinate's peak vanishes when the other is redrawn (compare Omidvar et al., 2014)."""
        draws = self._target.prior_thetas[:_LINKAGE_DRAW_COUNT, pair]
        first, second = (self._evaluate_likelihood(center, [pair[k]], draws[:, k]) for k in range(2))
        both = self._evaluate_likelihood(center, pair, draws)
        return bool(np.median(first + second - 2 * both) < np.median(2 * peak - first - second) / 2)

    def _scan_blocks(self) -> list[list[int]]:
        """Scan each set of linked narrow coordinates jointly. Returns all the sets, including single coordinates."""
        (anchor, peak), widths = self._select_anchor(), dict[int, float]()
        axes = {index: _Axis(self._target, index, anchor.center[index]) for index in self._coordinates}
        for index, axis in axes.items():
            line = axis.to_theta(self._rng.random(_SEGMENT_SIZE))
            median = float(np.median(self._evaluate_likelihood(anchor.center, [index], line)))
            if (width := self._measure_width(anchor, index, axis, (peak + median) / 2)) < _MAX_NARROW_WIDTH:
                widths[index] = max(width, np.finfo(float).eps)
        narrow, links = list(widths), np.eye(len(widths), dtype=bool)
        for i, j in combinations(range(len(narrow)), 2):
            links[i, j] = not can_afford() or self._are_linked(anchor.center, peak, [narrow[i], narrow[j]])
        block_count, labels = connected_components(links, directed=False) if narrow else (0, [])
        blocks = [[narrow[k] for k in np.flatnonzero(labels == label)] for label in range(block_count)]
        for block in (block for block in blocks if len(block) > 1):
            block_widths = np.array([widths[index] for index in block])
            count = int(_POINTS_PER_PEAK / max(block_widths.prod(), 1e-18))
            if not self._can_evaluate(count):
                report_search_problem(self._target, block, f"a joint search needs {count:.1g} evaluations")
                continue
            positions = self._rng.random((count, len(block)))
            values, ends = (
                np.column_stack([axes[index].to_theta(rows[:, k]) for k, index in enumerate(block)])
                for rows in (positions, positions + np.where(positions < 0.5, 1, -1) * block_widths / 4)
            )
            anchor, peak = self._select_anchor()
            log_likelihoods = self._evaluate_likelihood(anchor.center, block, values)
            median = float(np.median(log_likelihoods))
            self._optimize_peaks(
                block, values, np.abs(ends - values), log_likelihoods - median, peak - median
            )
        return blocks

    def _recombine_modes(self, blocks: list[list[int]]) -> None:
        """Maximize from significant modes with two blocks exchanged, or with one taken from another such mode."""
        for position in range(_MAX_OPTIMIZATIONS):
            threshold = max(mode.log_normalizer for mode in self.modes) - _SIGNIFICANT_LOG_RATIO
            significant = [mode for mode in self.modes if mode.log_normalizer > threshold]
            if position >= len(significant):
                return
            mode = significant[position]
            theta, sds = mode.center, _compute_conditional_sds(mode)
            for first, second in combinations(blocks, 2):
                if len(first) == len(second) and can_afford():
                    order = np.arange(len(theta))
                    order[first + second] = second + first
                    self._optimize_from(theta[order], sds[order])
            for block in blocks if len(blocks) > 1 else ():
                is_replaced = np.isin(np.arange(len(theta)), block)
                for other in significant[:_MIN_OPTIMIZATIONS]:
                    start = np.where(is_replaced, other.center, theta)
                    if (
                        can_afford()
                        and self._density(start[None])[0] > mode.log_density - _SIGNIFICANT_LOG_RATIO
                    ):
                        self._optimize_from(start, sds)

    def run_scans(self, max_evaluations: int) -> None:
        """Scan until the best fit no longer improves, or finer scans would exceed ``max_evaluations``."""
        self._max_evaluations = max_evaluations
        scanned_peaks, blocks = dict.fromkeys(self._coordinates, -np.inf), list[list[int]]()
        block_peak = -np.inf
        for _ in range(_MAX_ROUNDS):
            for index in self._coordinates:
                if self._select_anchor()[1] > scanned_peaks[index] + 1:
                    initial_count, peak = self.evaluation_count, self._select_anchor()[1]
                    self._scan_line(index)
                    # A long scan has resolved the roughness of its line, which a better fit only rescales.
                    is_long = self.evaluation_count - initial_count > _MAX_REPEATED_SCAN_SIZE
                    scanned_peaks[index] = np.inf if is_long else peak
            if len(self._coordinates) > 1 and (peak := self._select_anchor()[1]) > block_peak + 1:
                if not can_afford(2 * _SEGMENT_SIZE * len(self._coordinates)):
                    report_search_problem(
                        self._target, self._coordinates, "the search reached its limit on factorizations"
                    )
                    return
                blocks, block_peak = self._scan_blocks(), peak
        self._recombine_modes(blocks)

    def find_missed_mode(self) -> LaplaceApproximation | None:
        """Search from fresh prior draws. Returns a new mode whose mass exceeds that of the known ones, if any."""
        known_count, (anchor, _) = len(self.modes), self._select_anchor()
        log_normalizer = np.logaddexp.reduce([mode.log_normalizer for mode in self.modes])
        thetas = np.tile(anchor.center, (_CHAIN_DRAW_COUNT, 1))
        for index in self._coordinates:
            draws = _Axis(self._target, index, anchor.center[index]).to_theta(self._rng.random(len(thetas)))
            is_redrawn = self._rng.random(len(thetas)) < 2 / (1 + len(self._coordinates))
            thetas[is_redrawn, index] = draws[is_redrawn]
        thetas = thetas[(thetas != anchor.center).any(1)]
        for theta in thetas[np.argsort(-self._density(thetas))[:_CHAIN_OPTIMIZATIONS]]:
            self._optimize_from(theta, _compute_conditional_sds(anchor))
        best = max(self.modes[known_count:], key=lambda mode: mode.log_normalizer, default=None)
        return best if best is not None and best.log_normalizer > log_normalizer else None
