"""The shapes of ``geometry=``, matched to the labels of a domain."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.path import Path

from concept_bayes.domains import Domain
from concept_bayes.domains.label_matching import match_labels
from concept_bayes.domains.product import Product
from concept_bayes.domains.values import format_items

type GeoJson = Mapping[str, Any]


class Geometry:
    """Polygons, identified by their ids, by a property or, if they have neither, by the order of a domain.

    Parameters
    ----------
    source : object
        A GeoDataFrame, a GeoJSON FeatureCollection, or a list or dict of shapes.
    domains : sequence of Domain
        The domains of the model's fields.

    Attributes
    ----------
    quantitative_names : set of str
        The model's coordinates that are numbers or dates, and so never identify areas.
    """

    def __init__(self, source: object, domains: Sequence[Domain]) -> None:
        features = _read_features(source)
        domains = [factor for domain in domains for factor in list_factors(domain)]
        self._shapes = [feature["geometry"] for feature in features]
        properties = pd.DataFrame([feature.get("properties") or {} for feature in features], dtype=object)
        ids = [feature.get("id") for feature in features]
        has_default_ids = all(key is None or str(key) == str(index) for index, key in enumerate(ids))
        has_keys = not has_default_ids or (isinstance(source, Mapping) and "features" not in source)
        columns = [properties[name].tolist() for name in properties] + ([ids] if has_keys else [])
        self._key_columns = [keys for column in columns if (keys := pd.Index(map(str, column))).is_unique]
        self.quantitative_names = {
            name
            for domain in domains
            if domain.labels is None
            for name, (_, values) in domain.coords.items()
            if values.dtype.kind in "iufM"
        }
        self._domain_labels = _list_domain_labels(domains)
        self._is_anonymous = has_default_ids and properties.empty
        positional_labels = [
            labels
            for labels in self._domain_labels
            if len(labels) == len(features)
            and (self._is_anonymous or (has_default_ids and labels.equals(pd.RangeIndex(len(labels)))))
        ]
        self._positional_keys = pd.Index(positional_labels[0].map(str)) if positional_labels else None
        matched = [labels for labels in self._domain_labels if self._find_matches(labels)]
        self._matches_model = bool(matched)
        # A short list of numeric labels, such as age groups, can be a subset of the areas' ids by accident.
        self._excluded_labels = [
            set(labels) for labels in matched if len(labels) < len(matched[0]) and labels.dtype.kind in "iuf"
        ]

    def _find_matches(self, labels: pd.Index) -> list[np.ndarray]:
        """The index of each label's shape, for each key column that contains all ``labels``."""
        texts = [str(label) for label in labels]
        for columns in (self._key_columns, [] if self._positional_keys is None else [self._positional_keys]):
            if matches := [index for keys in columns if ((index := match_labels(keys, texts)) >= 0).all()]:
                return matches
        return []

    def find_paths(self, labels: pd.Index) -> list[Path] | None:
        """The outline of each of the distinct ``labels``, or None if they are not areas of this geometry."""
        matches = [] if set(labels) in self._excluded_labels else self._find_matches(labels)
        if len({tuple(indices) for indices in matches}) > 1:
            raise ValueError(
                "Columns of geometry= contain the labels in different orders. Pass a dict from label to shape."
            )
        return [_build_path(self._shapes[index]) for index in matches[0]] if matches else None

    def find_paths_by_position(self, count: int) -> list[Path] | None:
        """The outlines of ``count`` values that have no labels, if there are equally many unnamed shapes."""
        is_match = count == len(self._shapes) and (self._is_anonymous or self._positional_keys is not None)
        return list(map(_build_path, self._shapes)) if is_match else None

    def describe_mismatch(self) -> str:
        """The error message for a figure that uses none of the shapes."""
        if self._matches_model or not self._domain_labels:
            return (
                "geometry= has no effect: a choropleth needs one value for each area, or for each area and "
                "period. Plot an expression that has them, such as a field on a Graph, or omit geometry=."
            )
        labels = self._domain_labels[0]
        return (
            f"geometry= has {len(self._shapes)} shapes, and no id or column holds all {len(labels)} labels "
            f"({format_items(labels, 3)}). Add such a column, or pass a list of shapes in the nodes' order."
        )


def list_factors(domain: Domain) -> list[Domain]:
    """The domains of which ``domain`` is the product, or else ``domain`` itself."""
    if not isinstance(domain, Product):
        return [domain]
    return [*list_factors(domain.first), *list_factors(domain.second)]


def _list_domain_labels(domains: Iterable[Domain]) -> list[pd.Index]:
    """The labels of each graph, then of other labeled domains and axes; the longest first."""
    entries: list[tuple[bool, pd.Index]] = []
    for domain in domains:
        if domain.labels is not None:
            entries.append((domain.adjacency is not None, domain.labels))
        entries += [(False, pd.Index(axis.values)) for axis in domain.axes if axis.is_label]
    return [labels for _, labels in sorted(entries, key=lambda entry: (not entry[0], -len(entry[1])))]


def _read_features(source: object) -> list[GeoJson]:
    content: Any = getattr(source, "__geo_interface__", source)
    if isinstance(content, Mapping) and content.get("type") == "FeatureCollection":
        return list(content["features"])
    if isinstance(content, str | bytes) or not np.iterable(content) or "coordinates" in content:
        raise TypeError(
            "geometry= takes a GeoDataFrame, a GeoJSON FeatureCollection as a dict (see json.load), "
            f"or a list or dict with one shape for each area, but got {type(source).__name__}. "
            "For one region, use mask= or outline=."
        )
    items = content.items() if hasattr(content, "items") else ((None, shape) for shape in content)
    return [_build_feature(key, getattr(shape, "__geo_interface__", shape)) for key, shape in items]


def _build_feature(key: object, shape: object) -> GeoJson:
    if isinstance(shape, Mapping) and shape.get("type") == "Feature":
        return shape if key is None else {"id": key, "geometry": shape["geometry"]}
    return {"id": key, "geometry": shape}


def _build_path(shape: GeoJson) -> Path:
    return Path.make_compound_path(*(Path(ring, closed=True) for ring in iterate_rings(shape)))


def iterate_rings(shape: GeoJson) -> Iterator[np.ndarray]:
    """Exterior rings counterclockwise and holes clockwise, as Matplotlib's fill rule requires."""
    kind = shape.get("type") if isinstance(shape, Mapping) else type(shape).__name__
    if kind not in ("Polygon", "MultiPolygon"):
        raise ValueError(f"geometry= needs a Polygon or a MultiPolygon for each area, but contains a {kind}.")
    for polygon in [shape["coordinates"]] if kind == "Polygon" else shape["coordinates"]:
        for index, points in enumerate(polygon):
            ring = np.array(points, float)[:, :2]
            ring = np.vstack([ring, ring[:1]])
            x, y = (ring - ring[0]).T
            is_counterclockwise = x[:-1] @ y[1:] > x[1:] @ y[:-1]  # the shoelace formula
            yield ring if is_counterclockwise == (index == 0) else ring[::-1]
