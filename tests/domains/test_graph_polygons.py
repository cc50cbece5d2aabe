"""Graphs of contiguous polygons."""

import geopandas
import numpy as np
import pandas as pd
import pytest
import shapely

import concept_bayes as cb

COLUMNS, ROWS = np.divmod(np.arange(6), 2)
AREAS = geopandas.GeoDataFrame(
    {"name": list("abcdef"), "code": [16, 15, 14, 13, 12, 11]},
    geometry=shapely.box(COLUMNS, ROWS, COLUMNS + 1, ROWS + 1),
    index=[50, 40, 30, 20, 10, 0],
)
OFFSETS = np.abs([np.subtract.outer(COLUMNS, COLUMNS), np.subtract.outer(ROWS, ROWS)])
QUEEN = cb.Graph((OFFSETS.max(0) == 1).astype(float), list("abcdef"))


def test_queen_and_rook_contiguity_match_lattice_distances():
    assert cb.Graph(AREAS, "name") == QUEEN
    rook = cb.Graph.from_polygons(AREAS.geometry, contiguity="rook")
    np.testing.assert_array_equal(rook.adjacency.toarray(), OFFSETS.sum(0) == 1)
    assert rook.nodes.tolist() == AREAS.index.tolist()


def test_tolerance_bridges_gaps():
    shrunk = AREAS.set_geometry(AREAS.buffer(-0.01))
    assert not cb.Graph(shrunk).adjacency.nnz
    assert cb.Graph.from_polygons(shrunk, "name", tolerance=0.05) == QUEEN


def test_listed_nodes_match_by_label_or_else_by_row():
    order = list("cafbed")
    expected = cb.Graph(pd.DataFrame(QUEEN.adjacency.toarray(), QUEEN.nodes, QUEEN.nodes), [*order, "island"])
    assert cb.Graph(AREAS, [*order, "island"]) == expected
    assert cb.Graph(AREAS.geometry, list("abcdef")) == QUEEN
    assert cb.Graph(AREAS.geometry, AREAS["name"].iloc[[2, 0, 5, 1, 4, 3]]) == cb.Graph(AREAS, order)
    by_code = cb.Graph(AREAS, pd.Series([14, 16, 11, 15, 12, 13], name="code"))
    np.testing.assert_array_equal(by_code.adjacency.toarray(), expected.adjacency.toarray()[:6, :6])


def test_table_of_edges_with_line_geometry_stays_edges():
    edges = geopandas.GeoDataFrame(
        {"from": ["a"], "to": ["b"]}, geometry=[shapely.LineString([(0, 0), (1, 1)])]
    )
    assert cb.Graph(edges, ["a", "b"]) == cb.Graph([("a", "b")], ["a", "b"])


@pytest.mark.parametrize(
    ("areas", "arguments", "message"),
    [
        (AREAS.set_geometry([*AREAS.geometry[:5], None]), {"nodes": "name"}, "geometry of 'f' is missing"),
        (AREAS, {"nodes": "label"}, "no column 'label'"),
        (AREAS, {"nodes": ["x", "y"]}, "2 labels for 6 areas"),
        (AREAS, {"contiguity": "bishop"}, "'queen' or 'rook'"),
        (AREAS, {"contiguity": "rook", "tolerance": 1}, "tolerance must be"),
        (pd.DataFrame({"a": [1]}), {}, "must be a GeoDataFrame"),
    ],
)
def test_invalid_areas_are_rejected(areas, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        cb.Graph.from_polygons(areas, **arguments)
