"""The choice of a surface for values at sites with two coordinates."""

from dataclasses import replace

import numpy as np
import pandas as pd

from concept_bayes.domains import Grid
from concept_bayes.domains.mesh import Mesh
from concept_bayes.domains.sphere import select_horizontal_names
from concept_bayes.results.plots.basemap import Basemap, Lines
from concept_bayes.results.plots.coordinate import convert_coordinate
from concept_bayes.results.plots.options import PlotOptions
from concept_bayes.results.plots.orientation import Orientation, choose_orientation
from concept_bayes.results.plots.surfaces import (
    CellSurface,
    RasterSurface,
    ScatterSurface,
    Surface,
    TriangleSurface,
)

# Listed points are drawn as cells if their count is in this range, and they fill this fraction of a lattice.
_MIN_CELL_COUNT, _MAX_CELL_COUNT = 100, 200_000
_MIN_LATTICE_FILL = 0.1
_LATTICE_TOLERANCE = 1e-3  # in steps


def build_site_surface(
    frame: pd.DataFrame, orientation: Orientation, options: PlotOptions, grid: Grid | None = None
) -> Surface:
    """The surface for one value at each row of ``frame``. ``grid`` is given if the rows are its nodes."""
    names = (orientation.x, orientation.y)
    coordinates = [convert_coordinate(frame[name]) for name in names]
    points = np.column_stack([coordinate.to_numbers() for coordinate in coordinates])
    if any(coordinate.is_date for coordinate in coordinates):
        return ScatterSurface(frame, orientation) if grid is None else RasterSurface(grid, orientation)
    mesh = next((mesh for mesh in options.meshes if _has_nodes(mesh, frame[list(names)])), None)
    # Shapes have the coordinates in their default orientation.
    plotted = frame[[name for name in frame if name in names]]
    is_swapped = choose_orientation(plotted, replace(options, x=None, y=None)).x != orientation.x
    mask, outline = (_swap_lines(lines) if is_swapped else lines for lines in (options.mask, options.outline))
    basemap = Basemap.from_points(
        points, mask, outline, _list_boundary_rings(mesh, names), names in options.spherical_names
    )
    if mesh is not None:
        return TriangleSurface(frame, orientation, basemap, mesh.triangles)
    if grid is not None and basemap.projection is None:
        return RasterSurface(grid, orientation, basemap)
    if grid is not None or _MIN_CELL_COUNT <= len(points) <= _MAX_CELL_COUNT:
        steps = _find_lattice_steps(points)
        if steps is not None:
            return CellSurface(frame, orientation, basemap, steps)
    return ScatterSurface(frame, orientation, basemap)


def _has_nodes(mesh: Mesh, frame: pd.DataFrame) -> bool:
    """Whether the rows of ``frame`` are the nodes of ``mesh``, in their order."""
    if mesh.size != len(frame) or set(mesh.coordinate_names) != set(frame):
        return False
    return np.array_equal(mesh.to_frame()[list(frame)], frame)


def _swap_lines(lines: Lines) -> Lines:
    """Exchange the coordinates, and keep the sense of each ring."""
    return [line[::-1, ::-1] for line in lines]


def _list_boundary_rings(mesh: Mesh | None, names: tuple[str, str]) -> Lines:
    if mesh is None or (boundary := mesh.boundary) is None:
        return []
    horizontal_names = select_horizontal_names(mesh.coordinate_names)
    rings = [ring[list(horizontal_names)].to_numpy() for _, ring in boundary.groupby("ring")]
    return rings if horizontal_names == names else _swap_lines(rings)


def _find_lattice_steps(points: np.ndarray) -> np.ndarray | None:
    """The step along each coordinate, if ``points`` are distinct nodes of a lattice that they partly fill."""
    gaps = [np.diff(np.unique(column)) for column in points.T]
    if not all(map(len, gaps)):
        return None
    spans = np.ptp(points, axis=0)
    step_counts = np.round(spans / [column.min() for column in gaps])
    if len(points) < _MIN_LATTICE_FILL * np.prod(step_counts + 1):
        return None
    indices = (points - points.min(0)) / spans * step_counts
    is_lattice = np.abs(indices - indices.round()).max() < _LATTICE_TOLERANCE
    return spans / step_counts if is_lattice and len(np.unique(points, axis=0)) == len(points) else None
