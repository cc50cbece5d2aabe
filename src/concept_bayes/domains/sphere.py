"""Longitude and latitude: their column names, their validation, and their embedding in space."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from scipy.special import cosdg, sindg

from concept_bayes.domains.dates import Column
from concept_bayes.domains.values import format_items

EARTH_RADIUS = 6371.0
"""The mean radius in km."""

_NAME_PATTERNS = r"lon|long|lng|.*longitude", r"lat|.*latitude"
_MAX_PLANAR_SPAN = 180.0


def find_lon_lat_names(names: Sequence[str]) -> tuple[str, str] | None:
    """Return the names that denote the longitude and the latitude, or None if either is absent."""
    longitudes, latitudes = (
        [name for name in names if re.fullmatch(pattern, name, re.IGNORECASE)] for pattern in _NAME_PATTERNS
    )
    return (longitudes[0], latitudes[0]) if longitudes and latitudes else None


def select_horizontal_names(names: Sequence[str]) -> tuple[str, str]:
    """Return the names of the eastward and the northward coordinate; by default the first two."""
    if len(names) < 2:
        raise ValueError(f"A longitude and a latitude are required, but the only coordinate is {names[0]!r}.")
    if [name.lower() for name in names[:2]] == ["y", "x"]:
        return names[1], names[0]
    return find_lon_lat_names(names) or (names[0], names[1])


def validate_sphere_option(sphere: object) -> bool | None:
    """Return the argument ``sphere`` as a Python bool, or None if it was omitted."""
    if not isinstance(sphere, bool | np.bool_ | None):
        raise TypeError(f"sphere must be True or False, but is {type(sphere).__name__}.")
    return None if sphere is None else bool(sphere)


def check_degrees(lon_lat: np.ndarray, row_index: pd.Index | None = None) -> None:
    """Reject the rows of (longitude, latitude) that cannot be degrees."""
    rows = pd.RangeIndex(len(lon_lat)) if row_index is None else row_index
    magnitudes = np.abs(lon_lat)
    if (is_invalid := (magnitudes > 360).any(1)).any():
        raise ValueError(
            f"sphere=True reads degrees, but rows {format_items(rows[is_invalid])} have a coordinate beyond "
            "±360. For projected coordinates, omit sphere=."
        )
    if (is_invalid := magnitudes[:, 1] > 90).any():
        raise ValueError(
            f"The latitude is beyond ±90° in rows {format_items(rows[is_invalid])}. Longitude and latitude may "
            "be swapped: name the columns lon and lat, or give them in that order."
        )


def check_planar_span(*tables: Mapping[str, Column]) -> None:
    """Reject longitudes that span more than 180° in ``tables`` together, which the plane would misrepresent."""
    if (names := find_lon_lat_names(list(tables[0]))) is None or tables[0][names[0]].dtype.kind != "f":
        return
    longitudes = np.concatenate([table[names[0]] for table in tables])
    if (span := np.ptp(longitudes)) > _MAX_PLANAR_SPAN and np.abs(longitudes).max() <= 360:
        raise ValueError(
            f"{names[0]!r} spans {span:.4g}°, from {longitudes.min():.6g} to {longitudes.max():.6g}, so distances "
            "in the plane would be wrong. Give the domain sphere=True for distances on the globe, or "
            "sphere=False to treat the degrees as planar coordinates."
        )


def convert_to_cartesian(lon_lat: np.ndarray) -> np.ndarray:
    """Convert rows of (longitude, latitude) in degrees to points on the Earth's surface, in km."""
    longitudes, latitudes = lon_lat.T
    radii = cosdg(latitudes)
    directions = [radii * cosdg(longitudes), radii * sindg(longitudes), sindg(latitudes)]
    return EARTH_RADIUS * np.column_stack(directions)


def convert_to_degrees(positions: np.ndarray, west: float = -180.0) -> np.ndarray:
    """Invert `convert_to_cartesian`, with longitudes from ``west`` to ``west`` + 360."""
    x, y, z = positions.T
    longitudes, latitudes = np.degrees([np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))])
    return np.column_stack([west + (longitudes - west) % 360, latitudes])


def project_to_sphere(positions: np.ndarray) -> np.ndarray:
    """Scale each vector along the last axis to `EARTH_RADIUS`."""
    return positions * (EARTH_RADIUS / np.linalg.norm(positions, axis=-1, keepdims=True))


def compute_extent(positions: np.ndarray) -> float:
    """Estimate the largest distance between rows, by two searches for the farthest one."""
    farthest = positions[np.linalg.norm(positions - positions.mean(0), axis=1).argmax()]
    return float(np.linalg.norm(positions - farthest, axis=1).max())
