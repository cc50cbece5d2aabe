"""Graded triangulations of a region and its surroundings. Importing this module requires the extra ``mesh``.

The nodes start as the data's points and a triangular lattice, whose spacing doubles in steps away from the region.
Delaunay refinement (Ruppert 1995) then removes the long edges and the small angles where the two meet.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from scipy.spatial import ConvexHull, Delaunay, KDTree

from concept_bayes.domains.mesh_elements import Triangulation
from concept_bayes.domains.mesh_regions import Region
from concept_bayes.domains.sphere import EARTH_RADIUS, compute_extent, project_to_sphere

try:
    import pythoncdt
except ImportError as error:
    raise ImportError(
        "Building a mesh needs pythoncdt. Install it with: pip install 'concept-bayes[mesh]'"
    ) from error

MAX_MESH_NODES = 2_000_000

# A node inserted into a lattice has edges of up to 2/√3 of the spacing. They must not exceed max_edge, or the
# refinement would spread over the whole lattice.
_SPACING_RATIO = 0.85
_GROWTH_RATE = 0.9  # of the spacing, with the distance from the region
_CLEARANCE = 0.55  # in spacings; a lattice node that is closer to a point of the data is dropped
_MIN_ANGLE = math.radians(21)
_MAX_ROUND_COUNT = 60
_MIN_CUTOFF_RATIO = 1e-3  # to max_edge; closer nodes only ruin the condition number
_MIN_SPHERICAL_EDGE = 0.01  # in km; Qhull cannot resolve the curvature of smaller triangles
_ICOSAHEDRON_EDGE = 1.33 * EARTH_RADIUS  # after central projection, at the center of a face

# The default mesh. These values are measured: they keep the posterior close to the exact kernel's.
_MIN_LATTICE_NODES, _LATTICE_NODES_PER_ROOT_POINT = 2600, 60
_DEFAULT_CUTOFF_RATIO = 0.5


@dataclass(frozen=True, eq=False)
class MeshGenerator:
    """The parameters of `Mesh.from_points`, with the defaults filled in."""

    region: Region
    max_edge: float
    cutoff: float
    extension: float

    @classmethod
    def from_options(
        cls,
        region: Region,
        point_count: int,
        max_edge: float | None,
        cutoff: float | None,
        extension: float | None,
    ) -> MeshGenerator:
        unit_node_count = region.area / (math.sqrt(3) / 2 * _SPACING_RATIO**2)  # at max_edge = 1
        if max_edge is None:
            node_count = max(_MIN_LATTICE_NODES, _LATTICE_NODES_PER_ROOT_POINT * math.sqrt(point_count))
            max_edge = max(math.sqrt(unit_node_count / node_count), 2 * (cutoff or 0))
        if (node_count := unit_node_count / max_edge**2) > MAX_MESH_NODES:
            raise ValueError(
                f"max_edge={max_edge:g} would give about {node_count:,.0f} nodes, above the limit of "
                f"{MAX_MESH_NODES:,}. It is in the units of the coordinates, or in km on the sphere."
            )
        extent = compute_extent(region.outline.data)
        if region.is_spherical:  # The outline of a large region may be short.
            extent = max(extent, math.sqrt(region.area))
        max_edge = min(max_edge, extent)
        cutoff = max(
            _DEFAULT_CUTOFF_RATIO * max_edge if cutoff is None else cutoff, _MIN_CUTOFF_RATIO * max_edge
        )
        if region.is_spherical and min(cutoff, max_edge) < _MIN_SPHERICAL_EDGE:
            raise ValueError(
                f"On the sphere, max_edge and cutoff must be at least {_MIN_SPHERICAL_EDGE} km, but are "
                f"{max_edge:.3g} and {cutoff:.3g}. Raise them, or use projected coordinates."
            )
        return cls(region, max_edge, cutoff, extent if extension is None else extension)

    @property
    def _spacing(self) -> float:
        return _SPACING_RATIO * self.max_edge

    @property
    def _follows_outline(self) -> bool:
        return self.extension == 0 and not self.region.is_spherical

    @cached_property
    def _center(self) -> np.ndarray:
        return (self.region.outline.mins + self.region.outline.maxes) / 2

    def triangulate(self, points: np.ndarray) -> Triangulation:
        """Build the mesh. Each of ``points`` is a node, or within about ``cutoff`` of one."""
        seeds = points[_thin_points(points, np.full(len(points), self.cutoff))]
        lattice = self._build_lattice()
        lattice = _drop_neighbors(lattice, seeds, max(_CLEARANCE * self._spacing, self.cutoff))
        if self._follows_outline:
            seeds = _drop_neighbors(seeds, self.region.outline.data, self.cutoff)
            lattice = _drop_neighbors(lattice, self.region.outline.data, _CLEARANCE * self._spacing)
        nodes = np.vstack([seeds, lattice])
        for _ in range(_MAX_ROUND_COUNT):
            elements = self._connect_within_outline(nodes) if self._follows_outline else self._connect(nodes)
            if not len(new_nodes := self._find_refinement_nodes(elements)):
                break
            nodes = np.vstack([nodes, new_nodes])
        return elements

    def _compute_distances(self, elements: Triangulation) -> np.ndarray:
        """Compute a lower bound on the distance of each triangle from the region."""
        return (self.region.compute_distances(elements.centroids) - elements.radii).clip(0)

    def _build_lattice(self) -> np.ndarray:
        """Split the triangles of a coarse lattice in four, until they are as small as their distance requires."""
        if self.region.is_spherical:
            step_count = _ICOSAHEDRON_EDGE / self._spacing
            level_count = max(0, math.floor(math.log2(step_count / 8)))
            elements = _build_geodesic_sphere(max(2, math.ceil(step_count / 2**level_count)))
        else:
            radius = np.linalg.norm(self.region.outline.maxes - self._center) + self.extension
            level_count = max(0, math.ceil(math.log2(2 * radius / self._spacing))) + 1
            elements = _build_hexagon(self._center, self._spacing * 2**level_count)
        nodes = [elements.positions]
        for level in range(level_count, 0, -1):
            distances = self._compute_distances(elements)
            is_coarse = self._spacing * 2**level > self._spacing + _GROWTH_RATE * distances
            elements = _split_triangles(elements.select_triangles(is_coarse))
            nodes.append(elements.positions)
        return np.unique(np.vstack(nodes), axis=0)

    def _connect(self, nodes: np.ndarray) -> Triangulation:
        """Build the Delaunay triangulation, up to ``extension`` from the region."""
        hull = ConvexHull(nodes) if self.region.is_spherical else Delaunay(nodes - self._center)
        elements = Triangulation(nodes, hull.simplices.astype(int))
        is_near = (self.region.compute_distances(nodes)[elements.triangles] < self.extension).all(1)
        return elements.select_triangles(is_near | (self._compute_distances(elements) == 0))

    def _connect_within_outline(self, nodes: np.ndarray) -> Triangulation:
        """Build a constrained Delaunay triangulation of the polygon, which pythoncdt refines to the least angle."""
        outline, ring_numbers = self.region.sample_outline(self._spacing)
        outline, indices = np.unique(outline, axis=0, return_inverse=True)
        edges = np.column_stack([indices[:-1], indices[1:]])[np.diff(ring_numbers) == 0]
        mesher = pythoncdt.Triangulation(
            pythoncdt.VertexInsertionOrder.AUTO, pythoncdt.IntersectingConstraintEdges.TRY_RESOLVE, 0.0
        )
        mesher.insert_vertices(np.vstack([outline, nodes[self.region.contains(nodes)]]))
        is_proper: np.ndarray = edges[:, 0] != edges[:, 1]
        mesher.insert_edges(edges[is_proper].astype("uintc", order="C"))
        outer_triangles = mesher.collect_outer_triangles_and_holes()
        criterion, min_edge = pythoncdt.RefinementCriterion.SMALLEST_ANGLE, _MIN_CUTOFF_RATIO * self.max_edge
        mesher.refine_triangles(MAX_MESH_NODES, criterion, _MIN_ANGLE, outer_triangles, min_edge)
        mesher.finalize_triangulation(outer_triangles)
        vertices, triangles = mesher.vertices_array(), mesher.triangles_array()["vertices"]
        elements = Triangulation(np.column_stack([vertices["x"], vertices["y"]]), triangles.astype(int))
        return elements.select_triangles(np.ones(len(triangles), bool))

    def _find_refinement_nodes(self, elements: Triangulation) -> np.ndarray:
        """Return the circumcenters of the triangles that are too large or too thin, but not two that are close."""
        lengths = elements.edge_lengths
        circumradii = lengths.prod(1) / (4 * elements.areas)
        is_large = (lengths.max(1) > self.max_edge) & (self._compute_distances(elements) == 0)
        is_thin = (lengths.min(1) < 2 * circumradii * math.sin(_MIN_ANGLE)) & (not self._follows_outline)
        indices = np.flatnonzero(is_large | is_thin)
        indices = indices[np.argsort(-circumradii[indices], kind="stable")]
        squares = lengths[indices] ** 2
        weights = squares * (squares.sum(1, keepdims=True) - 2 * squares)
        corners = elements.corners[indices]
        offsets = np.einsum("tv,tvd->td", weights / weights.sum(1, keepdims=True), corners - corners[:, :1])
        centers, radii = elements.project(corners[:, 0] + offsets), circumradii[indices]
        if self._follows_outline:
            is_blocked = ~self.region.contains(centers) | (self.region.outline.query(centers)[0] < radii / 4)
            centers[is_blocked] = elements.centroids[indices[is_blocked]]
        return centers[_thin_points(centers, 0.999 * radii)]


def _thin_points(points: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Select points in order, skipping each that lies within the radius of one that is already selected."""
    tree, is_free, selected = KDTree(points), np.ones(len(points), bool), []
    for index in range(len(points)):
        if is_free[index]:
            selected.append(index)
            is_free[tree.query_ball_point(points[index], radii[index])] = False
    return np.array(selected, int)


def _drop_neighbors(points: np.ndarray, obstacles: np.ndarray, distance: float) -> np.ndarray:
    return points[np.isinf(KDTree(obstacles).query(points, distance_upper_bound=distance)[0])]


def _build_hexagon(center: np.ndarray, radius: float) -> Triangulation:
    angles = np.pi / 3 * np.arange(6)
    corners = center + radius * np.column_stack([np.cos(angles), np.sin(angles)])
    return Triangulation(np.vstack([corners, center]), np.array([[i, (i + 1) % 6, 6] for i in range(6)]))


def _build_geodesic_sphere(frequency: int) -> Triangulation:
    """Divide each edge of an icosahedron into ``frequency`` parts."""
    golden_ratio = (1 + math.sqrt(5)) / 2
    vertices = np.array(
        [np.roll([0, a, b * golden_ratio], shift) for a, b, shift in product((-1, 1), (-1, 1), range(3))]
    )
    steps = np.array(
        [(i, j, frequency - i - j) for i in range(frequency + 1) for j in range(frequency + 1 - i)]
    )
    # Integer weights of the twelve vertices identify the nodes that several faces share.
    weights = steps @ np.eye(len(vertices), dtype=int)[ConvexHull(vertices).simplices]
    positions = project_to_sphere(np.unique(weights.reshape(-1, len(vertices)), axis=0) @ vertices)
    return Triangulation(positions, ConvexHull(positions).simplices.astype(int))


def _split_triangles(elements: Triangulation) -> Triangulation:
    """Split each triangle at the midpoints of its edges. Neighbors compute bitwise equal midpoints."""
    corners = elements.corners
    midpoints = elements.project((corners[:, [1, 2, 0]] + corners[:, [2, 0, 1]]) / 2)
    positions = np.concatenate([corners, midpoints], axis=1).reshape(-1, corners.shape[2])
    children = np.array([[0, 5, 4], [1, 3, 5], [2, 4, 3], [3, 4, 5]])
    return Triangulation(positions, (6 * np.arange(len(corners))[:, None, None] + children).reshape(-1, 3))
