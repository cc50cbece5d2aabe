"""Meshes, products, constraints and sums in configs, against the same models in Python."""

import json

import numpy as np
import pandas as pd
import pytest
import shapely
from exact_gaussians import evaluate_once

import concept_bayes as cb
from concept_bayes.cli.geometry import check_map_shapes

COUNTS = "county,year,y,area\nb,2001,3,1\na,2001,1,2\nc,2002,4,3\na,2003,2,4\nb,2002,0,5\n"
AREAS = """
data = { file = "counts.csv", y = "y", family = "poisson" }
[fields.u]
graph = "areas.geojson"
by = "county"
product = { grid = "year" }
"""
SITES = "east,north,y\n0.2,0.2,1\n0.8,0.3,2\n0.4,0.9,4\n0.6,0.6,3\n"
SITE_DATA = 'data = { file = "sites.csv", y = "y" }\nprior = { concept = "smooth", sd = 1 }\n'
MESH_FILES = 'nodes = "nodes.csv", triangles = "triangles.csv", corners = ["a", "b", "c"]'
TABLES = {
    "counts": COUNTS,
    "sites": SITES,
    "nodes": "east,north\n0,0\n1,0\n0,1\n1,1\n",
    "triangles": "a,b,c\n0,1,2\n1,3,2\n",
    "shore": "east,north\n0.1,0.1\n0.9,0.1\n0.9,1\n0.1,1\n",
}
DOMAIN = cb.Product(cb.Graph([("a", "b"), ("b", "c")], list("abc")), cb.Grid(year=(2001, 2003, 3)))
VALUES = np.random.default_rng(0).normal(size=(3, 3))


@pytest.fixture(autouse=True)
def write_areas(tmp_path):
    features = [
        {
            "type": "Feature",
            "properties": {"county": name},
            "geometry": shapely.box(x, 0, x + 1, 1).__geo_interface__,
        }
        for x, name in enumerate("abc")
    ]
    (tmp_path / "areas.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def test_product_with_kronecker_and_zero_sums_matches_python(build_from_toml):
    spec = build_from_toml(
        AREAS
        + """
        sum_to_zero = ["county", "year"]
        [params]
        rho = { prior = "pc_bym2", upper = 0.5, prob = 0.8 }
        [arrays]
        t = { file = "template.csv", column = "y", on = "u" }
        [[prior]]
        concept = "leroux"
        rho = "rho"
        weight = 2
        template = "t"
        kronecker = { model = "AR1", axis = "year", rho = 0.6 }
        """,
        counts=COUNTS,
        template=DOMAIN.to_frame()
        .rename(columns={"node": "county"})
        .assign(y=range(9))[::-1]
        .to_csv(index=False),
    )
    u, rho = cb.Field("u", DOMAIN, ["node", "year"]), cb.Param("rho", cb.pc_bym2(DOMAIN.first, 0.5, 0.8))
    expected = cb.leroux(u, rho, np.arange(9), weight=2, kronecker=cb.AR1("year", 0.6)) & cb.observe(
        u.at(node=list("bacab"), year=[2001, 2001, 2002, 2003, 2002]), [3, 1, 4, 2, 0], family="poisson"
    )
    assert spec.model.fields["u"].is_same(u) and spec.model.params["rho"].is_same(rho)
    actual, reference = (model.energy({"u": VALUES}, params={"rho": 0.3}) for model in (spec.model, expected))
    assert actual == pytest.approx(reference)


def test_sum_and_mean_act_on_rows_or_nodes(build_from_toml):
    outputs = """
        sum_to_zero = { data = "obs" }
        [[prior]]
        concept = "near"
        sd = 1
        [outputs]
        index = { of = "sum(exp(u), weights=area, by=year)", data = "obs" }
        by_county = { of = "mean(u, by=county)" }
        centered = { of = "u - mean(u)", data = "obs" }
        last = { at = { year = 2003 } }
    """
    spec = build_from_toml(AREAS + outputs, counts=COUNTS)
    at_rows = VALUES[[1, 0, 2, 0, 1], [0, 0, 1, 2, 1]]
    index = np.bincount([0, 0, 1, 2, 1], np.exp(at_rows) * np.arange(1, 6))
    for output, expected in zip(
        spec.outputs, [index, VALUES.mean(1), at_rows - VALUES.mean(), VALUES[:, 2]], strict=True
    ):
        np.testing.assert_allclose(evaluate_once(output.expression, {"u": VALUES}).ravel(), expected)
    assert spec.ir.constraints @ VALUES.ravel() == pytest.approx([at_rows.sum()])


def test_mesh_is_read_or_generated(build_from_toml, tmp_path):
    def build_domain(keys):
        return build_from_toml(f"{SITE_DATA}[fields.u]\n{keys}", **TABLES).model.fields["u"].domain

    points = 'points = ["east", "north"]'
    actual = build_domain(f"mesh = {{ {points}, {MESH_FILES} }}")
    assert actual == cb.Mesh(pd.read_csv(tmp_path / "nodes.csv"), [[0, 1, 2], [1, 3, 2]])
    actual = build_domain(f'mesh = {{ {points}, max_edge = 40, boundary = "shore.csv" }}\nsphere = true')
    sites, shore = (pd.read_csv(tmp_path / f"{name}.csv")[["east", "north"]] for name in ("sites", "shore"))
    assert actual == cb.Mesh.from_points(sites, 40, boundary=shore, sphere=True)


def test_point_pattern_takes_window(build_from_toml):
    spec = build_from_toml(
        f"""
        data = {{ file = "sites.csv", family = "points", window = "shore.csv" }}
        prior = {{ concept = "near", template = 0, sd = 1 }}
        fields.u.mesh = {{ points = ["east", "north"], {MESH_FILES} }}
        """,
        **TABLES,
    )
    assert spec.model.energy({"u": 0}) == pytest.approx(0.8 * 0.9)


def test_mask_that_overlaps_no_map_is_rejected(build_from_toml):
    field = "[fields.u]\ngrid.east = { start = 0, stop = 1, n = 4 }\ngrid.north = { start = 0, stop = 1, n = 4 }\n"
    spec = build_from_toml(f'{SITE_DATA}{field}[geometry]\nmask = "areas.geojson"', **TABLES)
    check_map_shapes(spec.map_shapes, spec.model, [])
    with pytest.raises(ValueError, match="outline overlaps the map of no field"):
        check_map_shapes({"outline": [shapely.box(5, 5, 6, 6).__geo_interface__]}, spec.model, [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('sum_to_zero = "month"', "sum_to_zero names the axis 'month'"),
        ('sum_to_zero = { data = "other" }', "table of data"),
        ("sum_to_zero = 3", "must be true, false"),
        ("sphere = true", "sphere applies to points or to a mesh"),
        (
            '[[prior]]\nconcept = "car"\nkronecker = { model = "Independent", axis = "year", rho = 1 }',
            "no rho",
        ),
        ('[params]\nl = { prior = "pc_length", lower = 1, prob = 0.1, dim = 1.5 }', "dim must be a whole"),
        ('[params]\nr = { prior = "pc_bym2", upper = 0.5, prob = 0.8, on = "v" }', "field 'v'"),
        ('[fields.v]\nproduct = { grid = "year" }', "product needs two domains"),
        (
            '[fields.v]\nmesh = { points = ["a", "b"], nodes = "nodes.csv" }',
            "needs nodes, triangles and corners",
        ),
        ('[geometry]\nkey = "county"', "needs both file and key"),
    ],
)
def test_invalid_keys_are_rejected(build_from_toml, text, message):
    with pytest.raises(ValueError, match=message):
        build_from_toml(AREAS + text, counts=COUNTS)
