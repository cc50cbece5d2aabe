"""Files of shapes: GeoJSON, and tables of the vertices of a region."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd

from concept_bayes.cli.errors import build_unknown_name_error
from concept_bayes.domains import Graph
from concept_bayes.io.headers import MissingColumnError
from concept_bayes.io.tables import ColumnKind, read_table

MAX_GEOMETRY_BYTES = 2**27

type GeoJson = dict[str, Any]
type ShapesByLabel = dict[str, GeoJson]

_GEOJSON_SUFFIXES = (".geojson", ".json")


def is_geojson_file(path: Path) -> bool:
    return path.suffix.lower() in _GEOJSON_SUFFIXES


@contextmanager
def _open_geojson(path: Path, expected: str) -> Iterator[GeoJson]:
    """Parse a file. An error from reading its content within the block says that it is not ``expected``."""
    try:
        if path.stat().st_size > MAX_GEOMETRY_BYTES:
            raise ValueError(
                f"the file exceeds the limit of {MAX_GEOMETRY_BYTES:,} bytes. Simplify its shapes."
            )
        yield json.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ValueError(f"Cannot open {path}: {error.strerror}. Check the path.") from None
    except LookupError, TypeError, AttributeError, UnicodeError, RecursionError, json.JSONDecodeError:
        raise ValueError(f"{path.name} is not {expected}. Save it as one.") from None


def read_labeled_shapes(path: Path, key: str) -> ShapesByLabel:
    """Read a FeatureCollection, and key the geometry of each feature by its property ``key``."""
    with _open_geojson(path, "a GeoJSON FeatureCollection") as content:
        features = content["features"]
        records = [{"id": feature.get("id")} | (feature["properties"] or {}) for feature in features]
        shapes = [feature["geometry"] for feature in features]
    for record in records:
        if record.get(key) is None:
            valid_keys = [name for name, value in record.items() if value is not None]
            raise build_unknown_name_error("property", key, valid_keys)
    labels = pd.Index([str(record[key]) for record in records])
    if labels.has_duplicates:
        raise ValueError(
            f"two features are labelled {labels[labels.duplicated()][0]!r}. Merge them into a MultiPolygon."
        )
    return dict(zip(labels, shapes, strict=True))


def read_shapes(path: Path) -> list[GeoJson]:
    """Read the geometries of a FeatureCollection, a Feature or a bare geometry."""
    with _open_geojson(path, "a GeoJSON file") as content:
        features = content["features"] if content["type"] == "FeatureCollection" else [content]
        shapes = [item["geometry"] if item["type"] == "Feature" else item for item in features]
        return [dict(shape) for shape in shapes if shape is not None]


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Report a missing optional package as invalid input."""
    try:
        yield
    except ImportError:
        raise ValueError(
            f"this needs an extra. Install it with: pip install 'concept-bayes[{extra}]'"
        ) from None


def _convert_to_shapely(shapes: Sequence[GeoJson], path: Path) -> list[object]:
    import shapely

    try:
        return [shapely.from_geojson(json.dumps(shape)) for shape in shapes]
    except shapely.errors.ShapelyError as error:
        raise ValueError(f"{path.name} has an invalid shape: {error}") from None


def read_region(path: Path, names: Sequence[str]) -> list[object] | pd.DataFrame:
    """Read polygons from GeoJSON, or a table of vertices with the columns ``names`` and an optional ``ring``."""
    if is_geojson_file(path):
        with require_extra("mesh"):
            return _convert_to_shapely(read_shapes(path), path)
    kinds: dict[str, ColumnKind] = dict.fromkeys(names, "number")
    with suppress(MissingColumnError):
        return read_table(path, kinds | {"ring": "label"}, check_totals=False)
    return read_table(path, kinds, check_totals=False)


def read_contiguity_graph(path: Path, key: str) -> Graph:
    """Read the graph of the features that touch, which are labelled by their property ``key``."""
    shapes = read_labeled_shapes(path, key)
    with require_extra("geo"):
        import geopandas

    return Graph.from_polygons(geopandas.GeoSeries(_convert_to_shapely([*shapes.values()], path), [*shapes]))
