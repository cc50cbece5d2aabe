"""Color scales, and the ways to draw one value per node in two dimensions: cells, triangles, points or areas."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import Collection, PathCollection, PolyCollection
from matplotlib.colorbar import Colorbar
from matplotlib.colors import Colormap, LogNorm, Normalize
from matplotlib.image import AxesImage
from matplotlib.path import Path
from matplotlib.tri import Triangulation

from concept_bayes.domains import Grid
from concept_bayes.results.plots.basemap import Basemap, Lines
from concept_bayes.results.plots.coordinate import AxisCoordinate, convert_coordinate
from concept_bayes.results.plots.figure import GRAY
from concept_bayes.results.plots.orientation import Orientation, is_row_name

DIVERGING_CMAP = "RdBu_r"

_NO_BASEMAP = Basemap()
_CELL_CORNERS = np.array([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]])


class Surface(ABC):
    """``coordinates`` are the horizontal and the vertical one, if any; ``aspect`` is height over width.

    On a surface that ``is_continuous``, single draws are worth showing. One that ``is_clipped`` by a mask is cut at
    its edge; any other omits the values outside it.
    """

    coordinates: tuple[AxisCoordinate, ...] = ()
    is_image = False
    is_continuous = False
    is_clipped = True
    aspect: float
    basemap = _NO_BASEMAP
    _is_visible: np.ndarray | None = None

    @property
    def has_axes(self) -> bool:
        """Whether ticks and labels are shown. Rows and columns of an image need none, nor does the world."""
        if self.basemap.is_world_map:
            return False
        return bool(self.coordinates) and not (self.is_image and is_row_name(self.coordinates[1].name))

    @abstractmethod
    def _create_mappable(
        self, ax: Axes, values: np.ndarray, cmap: Colormap, norm: Normalize | None
    ) -> AxesImage | Collection: ...

    def draw_values(
        self, ax: Axes, values: np.ndarray, cmap: Colormap, norm: Normalize | None
    ) -> AxesImage | Collection:
        """Draw ``values``, which may have a last axis of red, green and blue on a raster."""
        if self.has_axes:
            for coordinate, axis in zip(self.coordinates, (ax.xaxis, ax.yaxis), strict=True):
                coordinate.configure_axis(axis, is_narrow=True)
            ax.tick_params(labelsize=8)
        else:
            ax.set(xticks=[], yticks=[])
            ax.spines[:].set_visible(self.is_image)
        mappable = self._create_mappable(
            ax, values if self.is_clipped else self.hide_masked(values), cmap, norm
        )
        if self.is_clipped:
            self.basemap.clip_artist(ax, mappable)
        self.basemap.draw_lines(ax)
        ax.yaxis.set_inverted(self.is_image)
        ax.set_aspect(self._stretch if self._has_equal_aspect else "auto")
        return mappable

    def transform_coordinates(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The positions on the axes of points with these values of ``coordinates``."""
        if self.basemap.projection is None:
            return x, y
        positions = self.basemap.transform_points(np.column_stack([x, y]))
        return positions[:, 0], positions[:, 1]

    def hide_masked(self, values: np.ndarray) -> np.ndarray:
        """``values``, whose last axis is that of the sites, with NaN outside the mask."""
        return values if self._is_visible is None else np.where(self._is_visible, values, np.nan)

    def _set_basemap(self, basemap: Basemap, points: np.ndarray) -> None:
        """A mask that contains no site, as within one cell, hides no value."""
        self.basemap = basemap
        if basemap.mask and (is_visible := basemap.find_visible(points)).any():
            self._is_visible = is_visible

    @property
    def _stretch(self) -> float:
        return 1.0 if self.basemap.projection is None else self.basemap.projection.stretch

    def _set_aspect(self, spans: np.ndarray) -> None:
        """Use equal scales, unless the two coordinates are unlikely to share their units."""
        spans = spans if self.basemap.bounds is None else np.ptp(self.basemap.bounds, axis=0)
        ratio = self._stretch * spans[1] / spans[0] if spans.all() else 0
        self._has_equal_aspect = 0.2 < ratio < 5 and not any(axis.is_date for axis in self.coordinates)
        self.aspect = float(ratio) if self._has_equal_aspect else 0.75


class RasterSurface(Surface):
    """A grid of two axes."""

    is_continuous = True

    def __init__(self, grid: Grid, orientation: Orientation, basemap: Basemap = _NO_BASEMAP) -> None:
        frame, names = grid.to_frame(), (orientation.x, orientation.y)
        self._set_basemap(basemap, frame[list(names)].to_numpy())
        self._shape, self._is_transposed = grid.shape, grid.dims[0] == orientation.x
        self.is_image = orientation.is_image
        self.coordinates = tuple(convert_coordinate(frame[name].drop_duplicates()) for name in names)
        self._edges = np.array(
            [
                coordinate.to_numbers()[[0, -1]] + np.array([-0.5, 0.5]) * grid.get_axis(coordinate.name).step
                for coordinate in self.coordinates
            ]
        )
        self._set_aspect(np.ptp(self._edges, axis=1))

    def _create_mappable(
        self, ax: Axes, values: np.ndarray, cmap: Colormap, norm: Normalize | None
    ) -> AxesImage | Collection:
        image = values.reshape(*self._shape, *values.shape[1:])
        mappable = ax.imshow(
            image.swapaxes(0, 1) if self._is_transposed else image,
            cmap,
            norm,
            origin="lower",
            extent=tuple(self._edges.ravel()),
            interpolation="nearest" if max(self._shape) <= 256 else "auto",
        )
        ax.set(xlim=np.sort(self._edges[0]), ylim=np.sort(self._edges[1]))
        return mappable


class _SiteSurface(Surface):
    """The rows of a table, by two of its columns."""

    def __init__(self, frame: pd.DataFrame, orientation: Orientation, basemap: Basemap = _NO_BASEMAP) -> None:
        self.is_image = orientation.is_image
        self.coordinates = tuple(convert_coordinate(frame[name]) for name in (orientation.x, orientation.y))
        self._points = np.column_stack([coordinate.to_numbers() for coordinate in self.coordinates])
        self._set_basemap(basemap, self._points)
        self._set_aspect(np.ptp(basemap.transform_points(self._points), axis=0))


class TriangleSurface(_SiteSurface):
    """The nodes of a mesh, with colors interpolated over its ``triangles``."""

    is_continuous = True

    def __init__(
        self, frame: pd.DataFrame, orientation: Orientation, basemap: Basemap, triangles: np.ndarray
    ) -> None:
        super().__init__(frame, orientation, basemap)
        indices, corners = basemap.transform_cells(self._points[triangles])
        self._corner_nodes = triangles[indices].ravel()
        x, y = corners.reshape(-1, 2).T
        self._triangulation = Triangulation(x, y, np.arange(len(x)).reshape(-1, 3))

    def _create_mappable(
        self, ax: Axes, values: np.ndarray, cmap: Colormap, norm: Normalize | None
    ) -> AxesImage | Collection:
        ax.margins(0)
        return ax.tripcolor(
            self._triangulation, values[self._corner_nodes], shading="gouraud", cmap=cmap, norm=norm
        )


class CellSurface(_SiteSurface):
    """Some nodes of a lattice with ``steps``, each as its cell."""

    def __init__(
        self, frame: pd.DataFrame, orientation: Orientation, basemap: Basemap, steps: np.ndarray
    ) -> None:
        super().__init__(frame, orientation, basemap)
        self._indices, self._corners = basemap.transform_cells(self._points[:, None] + steps * _CELL_CORNERS)

    def _create_mappable(
        self, ax: Axes, values: np.ndarray, cmap: Colormap, norm: Normalize | None
    ) -> AxesImage | Collection:
        mappable = PolyCollection(
            self._corners,  # type: ignore[arg-type]  # An array is the quick form.
            array=values[self._indices],
            cmap=cmap,
            norm=norm,
            linewidths=0,
            antialiaseds=False,
        )
        ax.margins(0)
        ax.add_collection(mappable)
        ax.autoscale_view()
        return mappable


class ScatterSurface(_SiteSurface):
    """Points, by two of their coordinates."""

    is_clipped = False

    def _create_mappable(
        self, ax: Axes, values: np.ndarray, cmap: Colormap, norm: Normalize | None
    ) -> AxesImage | Collection:
        x, y = self.transform_coordinates(*(coordinate.values for coordinate in self.coordinates))
        size = float(np.clip(5000 / len(values), 4, 36))
        edge_width = 0.3 if cmap.name in (DIVERGING_CMAP, "gray") and len(values) < 1000 else 0
        return ax.scatter(
            x, y, c=values, s=size, cmap=cmap, norm=norm, edgecolors=GRAY, linewidths=edge_width
        )


class ChoroplethSurface(Surface):
    """One polygon or multipolygon for each value."""

    def __init__(self, paths: Sequence[Path], mask: Lines = (), outline: Lines = ()) -> None:
        self._paths = paths
        vertices = np.vstack([path.vertices for path in paths])
        self.basemap = Basemap.from_points(vertices, mask, outline)
        self._bounds = np.array([vertices.min(0), vertices.max(0)])
        self._set_aspect(np.ptp(self._bounds, axis=0))
        self._has_equal_aspect = True

    def _create_mappable(
        self, ax: Axes, values: np.ndarray, cmap: Colormap, norm: Normalize | None
    ) -> AxesImage | Collection:
        mappable = PathCollection(
            self._paths,
            array=values,
            cmap=cmap,
            norm=norm,
            edgecolors=GRAY if cmap.name == DIVERGING_CMAP else "white",
            linewidths=0.4 if len(values) < 500 else 0,
        )
        ax.add_collection(mappable, autolim=False)
        ax.set(xlim=self._bounds[:, 0], ylim=self._bounds[:, 1])
        return mappable


def build_norm(*arrays: np.ndarray, center: float | None = None) -> Normalize:
    """A scale over all finite values, symmetric about ``center`` if that is given.

    Non-negative values about a center of 1 are ratios: their scale is logarithmic, so 1/2 mirrors 2.
    """
    values = np.concatenate([np.ravel(array) for array in arrays])
    values = values[np.isfinite(values)]
    if center is None:
        return Normalize(values.min(), values.max()) if values.size else Normalize(0, 1)
    if center == 1 and (values >= 0).all():
        ratio = np.exp(np.abs(np.log(values[values > 0])).max(initial=0) or 1)
        return LogNorm(1 / ratio, ratio, clip=True)
    radius = np.abs(values - center).max(initial=0) or abs(center) or 1
    return Normalize(center - radius, center + radius)


def choose_cmap(center: float | None, is_image: bool) -> str:
    return DIVERGING_CMAP if center is not None else "gray" if is_image else "viridis"


def set_ratio_ticks(colorbar: Colorbar) -> None:
    """Label a logarithmic scale with plain numbers that are symmetric about 1."""
    largest = float(colorbar.norm.vmax or 1)
    digits = 1 if largest > 4 else 2 + max(0, -int(np.floor(np.log10(2 * (largest - 1)))))
    ticks = {float(f"{largest**exponent:.{digits}g}") for exponent in (-0.9, -0.45, 0, 0.45, 0.9)}
    visible = sorted(tick for tick in ticks if 1 / largest <= tick <= largest)
    colorbar.set_ticks(visible, labels=[f"{tick:.10g}" for tick in visible])
    colorbar.minorticks_off()
