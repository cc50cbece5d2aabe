"""The contiguity graph of polygons."""

from typing import Literal

import numpy as np
import pandas as pd
from scipy import sparse

from concept_bayes.domains.alignment import Dimension, find_order
from concept_bayes.domains.label_matching import convert_to_labels, match_labels
from concept_bayes.domains.values import format_items, is_number, select_columns

type Contiguity = Literal["queen", "rook"]

_POLYGON_TYPES = ("Polygon", "MultiPolygon")


def has_polygons(source: object) -> bool:
    """Whether ``source`` is a GeoDataFrame or a GeoSeries of areas, as opposed to a table of edges."""
    if not isinstance(source, pd.DataFrame | pd.Series) or not hasattr(source, "geom_type"):
        return False
    return bool(source.geom_type.isin(_POLYGON_TYPES).any())


def find_area_labels(areas: pd.DataFrame | pd.Series, nodes: object) -> pd.Index:
    """Return the label of each row of ``areas``. `Graph.from_polygons` documents ``nodes``."""
    table = pd.DataFrame(areas)
    if nodes is None:
        return convert_to_labels(table.index, "The index of the areas")
    if isinstance(nodes, str):
        return convert_to_labels(select_columns(table, [nodes])[nodes], f"The column {nodes!r}")
    labels = convert_to_labels(nodes, "nodes=")
    is_text, name = labels.dtype.kind not in "iufM", getattr(nodes, "name", None)
    columns = [pd.Index(column) for _, column in table.items() if column.dtype.name != "geometry"]
    keys = [
        key
        for key in (table.index, *columns)
        # Numbers can match by chance, so they need a name.
        if (is_text or (key.name is not None and (key.name == name or key is table.index)))
        and key.is_unique
        and (match_labels(labels, key) >= 0).all()
    ]
    if keys:
        return labels[match_labels(labels, next((key for key in keys if key.name == name), keys[0]))]
    if len(labels) != len(table):
        raise ValueError(
            f"nodes= has {len(labels):,} labels for {len(table):,} areas, and no column of the areas is among them. "
            "Give one label for each row, or the name of a column."
        )
    if isinstance(nodes, pd.Series):
        return labels[find_order(nodes.index, Dimension(len(table), row_index=table.index), "nodes=")]
    return labels


def build_contiguity(
    areas: pd.DataFrame | pd.Series, labels: pd.Index, contiguity: Contiguity, tolerance: float
) -> sparse.csr_array:
    """Return the symmetric matrix that has a 1 for each pair of contiguous rows of ``areas``."""
    import shapely  # optional, and installed with GeoPandas

    if contiguity not in ("queen", "rook"):
        raise ValueError(f"contiguity must be 'queen' or 'rook', but is {contiguity!r}.")
    if not is_number(tolerance) or tolerance < 0 or (tolerance and contiguity == "rook"):
        raise ValueError(
            f"tolerance must be zero or, with contiguity='queen', a positive distance, but is {tolerance!r}."
        )
    shapes = np.asarray(areas.geometry, object)
    if (is_invalid := ~areas.geom_type.isin(_POLYGON_TYPES).to_numpy() | shapely.is_empty(shapes)).any():
        raise ValueError(
            f"The geometry of {format_items(labels[is_invalid])} is missing, empty or not a polygon. Repair those "
            "rows, or drop them."
        )
    shapes = shapely.make_valid(shapes)
    tree = shapely.STRtree(shapes)
    pairs = tree.query(shapes, "dwithin", tolerance) if tolerance else tree.query(shapes, "intersects")
    first, second = pairs[:, pairs[0] < pairs[1]]
    weights = np.ones(len(first))
    if contiguity == "rook":
        weights *= shapely.length(shapely.intersection(shapes[first], shapes[second])) > 0
    upper = sparse.csr_array((weights, (first, second)), (len(shapes),) * 2)
    return sparse.csr_array(upper + upper.T)
