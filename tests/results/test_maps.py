"""Maps on meshes and on the sphere, panels by time, masks and outlines."""

import geopandas
import numpy as np
import pandas as pd
import pytest
import shapely
from matplotlib.backends.backend_agg import FigureCanvasAgg
from results.posterior_builders import build_posterior
from scipy.spatial import ConvexHull, Delaunay

import concept_bayes as cb
from concept_bayes.results.plots.projection import Projection

NODES = np.mgrid[0:5, 0:5].reshape(2, -1).T.astype(float)
SQUARE = shapely.box(0.5, 0.5, 3.5, 3.5)
MESH = cb.Mesh(NODES, Delaunay(NODES).simplices, boundary=SQUARE)
YEARS = cb.Grid(year=(2001, 2004, 4))


def build_fixed_posterior(domain, mean):
    """A field "h" whose draws are ``mean`` plus small noise that averages to zero."""
    field, noise = (
        cb.Field("h", domain),
        np.array([-0.01, 0.01] * 10).reshape(2, 10, *[1] * len(domain.shape)),
    )
    return field, build_posterior(cb.near(field, 0, sd=1), {"h": np.reshape(mean, domain.shape) + noise})


def get_axes(figure):
    return {ax.get_title("left"): ax for ax in figure.axes}


def read_colors(ax, points):
    """The rendered color at each of ``points``, which are in the coordinates of the axes."""
    canvas = FigureCanvasAgg(ax.get_figure(root=True))
    canvas.draw()
    columns, rows = ax.transData.transform(points).astype(int).T
    return np.asarray(canvas.buffer_rgba())[::-1][rows, columns, :3] / 255


def compute_colors(ax, values):
    return ax.collections[0].to_rgba(np.asarray(values, float))[:, :3]


@pytest.mark.parametrize("is_time_first", [False, True])
def test_product_has_triangulated_panel_for_each_year(is_time_first):
    values = NODES[:, :1] + 10 * np.arange(4)
    domain = cb.Product(YEARS, MESH) if is_time_first else cb.Product(MESH, YEARS)
    field, post = build_fixed_posterior(domain, values.T if is_time_first else values)
    axes = get_axes(post.plot(field))
    assert list(axes) == [f"{year}: mean" for year in range(2001, 2005)]
    ax = axes["2003: mean"]
    np.testing.assert_allclose(read_colors(ax, [(1.5, 2.7)]), compute_colors(ax, [21.5]), atol=0.02)
    assert ax.collections[0].get_clim() == pytest.approx((1, 33))  # of the nodes within the boundary


def test_mask_blanks_holes_and_follows_swapped_axes():
    field, post = build_fixed_posterior(MESH, NODES[:, 0])
    mask = geopandas.GeoDataFrame(geometry=[shapely.box(0, 0, 4, 2) - shapely.box(2.5, 0.5, 3.5, 1.5)])
    ax = get_axes(post.plot(field, mask=mask, outline=SQUARE.exterior, x="y"))["mean"]
    expected = [[1, 1, 1], *compute_colors(ax, [2])]
    np.testing.assert_allclose(read_colors(ax, [(1, 3), (1, 2)]), expected, atol=0.02)


def test_listed_cells_get_panels_and_grid_takes_them_on_request():
    field, post = build_fixed_posterior(cb.Product(MESH, YEARS), NODES[:, :1] + 10 * np.arange(4))
    cells = cb.Grid(year=(2002, 2003, 2), x=(1, 3, 11), y=(1, 3, 11)).to_frame()
    ax = get_axes(post.plot(field.at(cells.sample(frac=1, random_state=0))))["2003: mean"]
    np.testing.assert_allclose(read_colors(ax, [(1.45, 2.1)]), compute_colors(ax, [21.4]), atol=0.01)
    field, post = build_fixed_posterior(cb.Grid(depth=2, east=3, north=4), np.arange(24))
    image = get_axes(post.plot(field, panels="depth"))["1: mean"].images[0].get_array()
    np.testing.assert_allclose(image, np.arange(12, 24).reshape(3, 4).T)


def test_areas_with_numeric_labels_give_series_or_choropleths():
    areas = geopandas.GeoDataFrame({"code": [7, 5, 6]}, geometry=shapely.box([0, 1, 2], 0, [1, 2, 3], 2))
    field, post = build_fixed_posterior(cb.Product(cb.Graph(areas, "code"), YEARS), np.arange(12))
    assert list(get_axes(post.plot(field))) == ["7", "5", "6"]
    ax = get_axes(post.plot(field, geometry=areas[::-1]))["2002: mean"]
    np.testing.assert_allclose(read_colors(ax, [(0.5, 1), (2.5, 1)]), compute_colors(ax, [1, 9]), atol=0.01)


def test_world_map_is_continuous_across_the_antimeridian():
    heights, longitudes = np.linspace(-0.999, 0.999, 800), np.arange(800) * 137.508 % 360 - 180
    angles, radii = np.radians(longitudes), np.sqrt(1 - heights**2)
    positions = np.column_stack([radii * np.cos(angles), radii * np.sin(angles), heights])
    nodes = np.column_stack([longitudes, np.degrees(np.arcsin(heights))])
    field, post = build_fixed_posterior(
        cb.Mesh(nodes, ConvexHull(positions).simplices, sphere=True), positions[:, 0]
    )
    ax, points = get_axes(post.plot(field))["mean"], np.array([[-174, 12], [174, -14], [20, 45]])
    colors = read_colors(ax, Projection(0, is_global=True).project_points(points))
    np.testing.assert_allclose(colors, compute_colors(ax, np.cos(np.radians(points)).prod(1)), atol=0.05)


def test_region_across_the_antimeridian_is_contiguous():
    sites = pd.DataFrame({"lon": [175.0, -175, 179], "lat": [55.0, 65, 60]})
    field, post = build_fixed_posterior(cb.Points(sites, sphere=True), np.arange(3))
    ax = get_axes(post.plot(field))["mean"]
    assert ax.collections[0].get_offsets()[:, 0].tolist() == [175, 185, 179]
    assert ax.get_aspect() == pytest.approx(2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": shapely.box(50, 50, 60, 60)}, "mask= has no effect"),
        ({"outline": shapely.box(50, 50, 60, 60)}, "outline= has no effect"),
        ({"mask": shapely.LineString([(0, 0), (1, 1)])}, "needs polygons, but has a LineString"),
        ({"mask": "coast.geojson"}, "takes a shapely geometry"),
        ({"outline": {"type": "Polygon"}}, "not valid GeoJSON"),
        ({"panels": "year"}, "panels='year' has no effect"),
    ],
)
def test_unusable_options_are_rejected(options, message, tmp_path):
    _, post = build_fixed_posterior(MESH, NODES[:, 0])
    with pytest.raises((ValueError, TypeError), match=message):
        post.plot(**options)
    if "panels" not in options:
        with pytest.raises((ValueError, TypeError), match=message):
            post.report(tmp_path / "report.html", **options)
