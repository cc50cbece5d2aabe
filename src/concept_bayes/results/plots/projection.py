"""Maps of longitude and latitude: a world map, or a region on axes of degrees."""

from dataclasses import dataclass

import numpy as np

_MAX_REGIONAL_SPANS = 150.0, 100.0  # degrees of longitude and of latitude
_MAX_SEGMENT_LENGTH = 2.0  # degrees; a longer segment would not follow the curvature of the map
_GRATICULE_LONGITUDES, _GRATICULE_LATITUDES = range(-120, 121, 60), range(-60, 61, 30)


@dataclass(frozen=True)
class Projection:
    """Hammer's equal-area projection if ``is_global``, and otherwise the identity, about the meridian ``center``.

    The methods take arrays with a last axis of (longitude, latitude) in degrees. ``stretch`` is the length of a unit
    on the vertical axis of the map, relative to one on the horizontal axis.
    """

    center: float
    is_global: bool
    stretch: float = 1.0

    @classmethod
    def from_points(cls, points: np.ndarray) -> Projection:
        """Choose the projection for a map of the rows of ``points``."""
        longitudes, latitudes = points.T
        ordered = np.sort(longitudes % 360)
        gaps = np.diff(ordered, prepend=ordered[-1] - 360)
        span = 360 - gaps.max()
        if span > _MAX_REGIONAL_SPANS[0] or np.ptp(latitudes) > _MAX_REGIONAL_SPANS[1]:
            return cls(180.0 * (longitudes.min() >= 0 and longitudes.max() > 180), is_global=True)
        center = ordered[gaps.argmax()] + span / 2
        center += 360 * np.round((longitudes.max() - center) / 360)
        mean_latitude = (latitudes.min() + latitudes.max()) / 2
        return cls(float(center), False, float(1 / np.cos(np.radians(mean_latitude))))

    def wrap_points(self, points: np.ndarray) -> np.ndarray:
        """Shift each longitude by whole turns to within 180° of ``center``."""
        turns = np.round((points[..., :1] - self.center) / 360)
        return np.asarray(points - turns * [360, 0])

    def project_points(self, points: np.ndarray) -> np.ndarray:
        """Map points to the plane, without wrapping: those up to 360° from ``center`` lie outside the map."""
        if not self.is_global:
            return points
        half_longitudes = np.radians(points[..., 0] - self.center) / 2
        latitudes = np.radians(points[..., 1].clip(-90, 90))
        scales = (1 + np.cos(latitudes) * np.cos(half_longitudes)) ** -0.5
        x = 2 * np.cos(latitudes) * np.sin(half_longitudes)
        return np.stack([scales * x, scales * np.sin(latitudes)], -1)

    def split_line(self, line: np.ndarray) -> list[np.ndarray]:
        """The part of a line or a ring that each whole turn brings onto the map. The rest follows the map's edge."""
        points, west, east = subdivide_line(line), self.center - 180, self.center + 180
        copies = (points + np.array([shift, 0]) for shift in (-360, 0, 360))
        return [
            copy.clip([west, -90], [east, 90])
            for copy in copies
            if copy[:, 0].max() > west and copy[:, 0].min() < east
        ]

    def split_cells(self, corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Make cells of shape (count, corner, 2) contiguous, and repeat those that cross the map's edge.

        Return the index of each resulting cell, and its corners. A cell that surrounds a pole is omitted.
        """
        corners = corners.copy()
        is_pole = np.abs(corners[..., 1]) == 90
        anchors = np.take_along_axis(self.wrap_points(corners)[..., 0], is_pole.argmin(1)[:, None], 1)
        offsets = np.where(is_pole, 0, (corners[..., 0] - anchors + 180) % 360 - 180)
        corners[..., 0] = anchors + offsets
        indices = np.flatnonzero(np.ptp(offsets, axis=1) <= 180)
        parts = [(indices, corners[indices])]
        for sign in (-1, 1):
            crossing = indices[(sign * (corners[indices, :, 0] - self.center) > 180).any(1)]
            parts.append((crossing, corners[crossing] - [sign * 360, 0]))
        return np.concatenate([part[0] for part in parts]), np.concatenate([part[1] for part in parts])

    def build_edge(self) -> np.ndarray:
        """The closed counterclockwise edge of a world map, before projection."""
        corners = np.array([[180, -90], [180, 90], [-180, 90], [-180, -90], [180, -90]])
        return subdivide_line(corners + np.array([self.center, 0]))

    def build_graticule(self) -> list[np.ndarray]:
        """The meridians and parallels of a world map, before projection."""
        lines = [[[longitude, -90], [longitude, 90]] for longitude in _GRATICULE_LONGITUDES]
        lines += [[[-180, latitude], [180, latitude]] for latitude in _GRATICULE_LATITUDES]
        return [subdivide_line(line + np.array([self.center, 0])) for line in lines]


def subdivide_line(line: np.ndarray) -> np.ndarray:
    """Insert vertices, so that a line that is straight in degrees stays smooth after projection."""
    counts = np.ceil(np.abs(np.diff(line, axis=0)).max(1) / _MAX_SEGMENT_LENGTH).clip(1, 360)
    knots = np.append(0, np.cumsum(counts))
    return np.column_stack([np.interp(np.arange(knots[-1] + 1), knots, column) for column in line.T])
