"""Linear finite elements on flat triangles, in the plane or inscribed in a sphere."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from concept_bayes.domains.matrices import build_selection_matrix
from concept_bayes.domains.spectral import Spectrum
from concept_bayes.domains.sphere import project_to_sphere
from concept_bayes.domains.values import format_items

MAX_SPECTRAL_NODES = 3000
"""Up to this size, the dense eigenvalues cost less than the sparse log determinants of a default run."""

_WEIGHT_TOLERANCE = 1e-8  # a smaller barycentric coordinate is rounding error
_MIN_ALTITUDE_RATIO = 1e-9  # to the longest edge; the vertices of a flatter triangle are collinear
_SEARCH_BLOCK_SIZE = 2**16


@dataclass(frozen=True, eq=False)
class Triangulation:
    """Triangles over nodes, with the lumped mass matrix C and the stiffness matrix G of their hat functions.

    Attributes
    ----------
    positions : numpy.ndarray
        The nodes, with two columns in the plane and three on the sphere.
    triangles : numpy.ndarray
        The indices of three nodes in each row, in either orientation.
    """

    positions: np.ndarray
    triangles: np.ndarray

    @property
    def size(self) -> int:
        return len(self.positions)

    @property
    def is_spherical(self) -> bool:
        return self.positions.shape[1] == 3

    @property
    def corners(self) -> np.ndarray:
        """The positions of the vertices, with shape (triangle, 3, dimension)."""
        return self.positions[self.triangles]

    @cached_property
    def _edges(self) -> np.ndarray:
        """The vector along the edge opposite each vertex."""
        corners = self.corners
        return corners[:, [2, 0, 1]] - corners[:, [1, 2, 0]]

    @cached_property
    def edge_lengths(self) -> np.ndarray:
        return np.linalg.norm(self._edges, axis=2)

    @cached_property
    def centroids(self) -> np.ndarray:
        """The center of each triangle, on the surface."""
        return self.project(self.corners.mean(1))

    @cached_property
    def radii(self) -> np.ndarray:
        """The distance from each centroid to the farthest vertex."""
        return np.linalg.norm(self.corners - self.centroids[:, None], axis=2).max(1)

    @cached_property
    def signed_areas(self) -> np.ndarray:
        """The areas, which are negative for clockwise triangles."""
        first, second = self._edges[:, 0], self._edges[:, 1]
        if not self.is_spherical:
            return (first[:, 0] * second[:, 1] - first[:, 1] * second[:, 0]) / 2
        normals = np.cross(first, second)
        return np.copysign(np.linalg.norm(normals, axis=1) / 2, np.vecdot(normals, self.corners[:, 0]))

    @property
    def areas(self) -> np.ndarray:
        return np.abs(self.signed_areas)

    @cached_property
    def masses(self) -> np.ndarray:
        """The diagonal of C: the integral of each hat function."""
        return self.sum_at_nodes(self.areas[:, None] / 3)

    @cached_property
    def node_spacings(self) -> np.ndarray:
        """The mean length of the edges at each node."""
        lengths = self.edge_lengths
        return self.sum_at_nodes(lengths.sum(1, keepdims=True) - lengths) / self.sum_at_nodes(np.array(2.0))

    @cached_property
    def components(self) -> np.ndarray:
        """The number of each node's connected component."""
        pairs = self.triangles.ravel(), np.roll(self.triangles, 1, axis=1).ravel()
        graph = sparse.csr_array((np.ones(self.triangles.size), pairs), shape=(self.size, self.size))
        return connected_components(graph, directed=False)[1].astype(int)

    def project(self, positions: np.ndarray) -> np.ndarray:
        """Move points inside the flat triangles to the surface."""
        return project_to_sphere(positions) if self.is_spherical else positions

    def sum_at_nodes(self, values: np.ndarray) -> np.ndarray:
        """Add up values that broadcast to the shape of `triangles`."""
        weights = np.broadcast_to(values, self.triangles.shape)
        return np.bincount(self.triangles.ravel(), weights.ravel(), self.size)

    def select_triangles(self, is_selected: np.ndarray) -> Triangulation:
        """Keep some triangles, and the nodes that they use."""
        nodes, triangles = np.unique(self.triangles[is_selected], return_inverse=True)
        return Triangulation(self.positions[nodes], triangles)

    def validate(self) -> None:
        """Reject what makes C singular or the interpolation ambiguous."""
        if len(unused := np.setdiff1d(np.arange(self.size), self.triangles)):
            raise ValueError(f"Rows {format_items(unused)} of nodes are in no triangle. Drop them.")
        tolerance = _WEIGHT_TOLERANCE * np.median(self.edge_lengths)
        if len(pairs := KDTree(self.positions).query_pairs(tolerance, output_type="ndarray")):
            raise ValueError(
                f"Rows {format_items(np.unique(pairs))} of nodes are duplicates of one another. Merge them."
            )
        is_flat = 2 * self.areas <= _MIN_ALTITUDE_RATIO * self.edge_lengths.max(1) ** 2
        if is_flat.any():
            raise ValueError(
                f"Rows {format_items(np.flatnonzero(is_flat))} of triangles have no area, because their nodes "
                "are collinear or repeated. Drop them."
            )
        # Two counterclockwise triangles with the same directed edge lie on the same side of it.
        oriented = np.where(self.signed_areas[:, None] > 0, self.triangles, self.triangles[:, ::-1])
        edge_codes = oriented * self.size + np.roll(oriented, 1, axis=1)
        _, edges, counts = np.unique(edge_codes, return_inverse=True, return_counts=True)
        if len(overlapping := np.flatnonzero((counts[edges] > 1).any(1))):
            raise ValueError(
                f"Rows {format_items(overlapping)} of triangles overlap. Check that the triangles index the rows "
                "of nodes from 0, and that none is repeated."
            )

    # Interpolation

    def compute_barycentric_weights(self, positions: np.ndarray, triangle_indices: np.ndarray) -> np.ndarray:
        """Compute the weights of the vertices of one triangle for each point. A sphere is projected radially."""
        offsets = self.positions[self.triangles[triangle_indices]] - positions[:, None]
        first, second = offsets[:, [1, 2, 0]], offsets[:, [2, 0, 1]]
        if self.is_spherical:
            volumes = np.vecdot(np.cross(first, second), positions[:, None])
        else:
            volumes = first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]
        return volumes / volumes.sum(1, keepdims=True)

    @cached_property
    def _search_trees(self) -> list[tuple[np.ndarray, KDTree, float]]:
        """The triangles in classes of similar size, each with a tree of its centroids and its search radius."""
        classes = np.floor(2 * np.log2(self.radii))
        members = [np.flatnonzero(classes == each) for each in np.unique(classes)]
        return [(rows, KDTree(self.centroids[rows]), 1.001 * self.radii[rows].max()) for rows in members]

    def _iterate_candidates(self, positions: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield pairs of indices of a point and of a triangle that may contain it."""
        for start in range(0, len(positions), _SEARCH_BLOCK_SIZE):
            point_tree = KDTree(positions[start : start + _SEARCH_BLOCK_SIZE])
            for triangle_indices, tree, radius in self._search_trees:
                pairs = point_tree.sparse_distance_matrix(tree, radius, output_type="ndarray")
                yield start + pairs["i"], triangle_indices[pairs["j"]]

    def find_triangles(self, positions: np.ndarray) -> np.ndarray:
        """Return the index of a triangle that contains each point, or -1."""
        result = np.full(len(positions), -1)
        for rows, triangle_indices in self._iterate_candidates(positions):
            weights = self.compute_barycentric_weights(positions[rows], triangle_indices)
            is_inside = weights.min(1) >= -_WEIGHT_TOLERANCE
            result[rows[is_inside]] = triangle_indices[is_inside]
        return result

    def build_interpolation(self, positions: np.ndarray, triangle_indices: np.ndarray) -> sparse.csr_array:
        """Evaluate the hat functions at points in the given triangles."""
        weights = self.compute_barycentric_weights(positions, triangle_indices)
        weights[weights < _WEIGHT_TOLERANCE] = 0
        matrix = self._build_rows(weights / weights.sum(1, keepdims=True), self.triangles[triangle_indices])
        matrix.eliminate_zeros()
        return matrix

    def _build_rows(self, values: np.ndarray, nodes: np.ndarray) -> sparse.csr_array:
        rows = np.repeat(np.arange(len(nodes)), 3)
        return sparse.csr_array((values.ravel(), (rows, nodes.ravel())), shape=(len(nodes), self.size))

    # Operators

    @cached_property
    def gradient_roots(self) -> tuple[sparse.csr_array, sparse.csr_array]:
        """The two components of √area · ∇h in each triangle: along x and y in the plane, and else in its own frame."""
        edges = self._edges
        if self.is_spherical:
            tangents = edges[:, 0] / self.edge_lengths[:, :1]
            normals = np.cross(np.cross(edges[:, 0], edges[:, 1]), tangents) / (2 * self.areas[:, None])
            edges = edges @ np.stack([tangents, normals], axis=2)
        scaled = edges * (np.sqrt(self.areas) / (2 * self.signed_areas))[:, None, None]
        along_x, along_y = (
            self._build_rows(values, self.triangles) for values in (-scaled[..., 1], scaled[..., 0])
        )
        return along_x, along_y

    @cached_property
    def stiffness(self) -> sparse.csr_array:
        """G, with hᵀGh = ∫|∇h|²."""
        along_x, along_y = self.gradient_roots
        return sparse.csr_array(along_x.T @ along_x + along_y.T @ along_y)

    def build_root(self, power: int) -> sparse.csr_array:
        """Build a square root of C (C⁻¹G)^``power``."""
        if power % 2:
            root = sparse.vstack(self.gradient_roots, format="csr")
        else:
            root = sparse.diags_array(np.sqrt(self.masses), format="csr")
        for _ in range(power // 2):
            root = root @ sparse.diags_array(1 / self.masses) @ self.stiffness
        return sparse.csr_array(root)

    def build_null_basis(self) -> sparse.csr_array:
        """Build the null space of G: the indicator of each component."""
        return build_selection_matrix(self.components, self.components.max() + 1)

    def _build_symmetric_laplacian(self) -> np.ndarray:
        scales = sparse.diags_array(self.masses**-0.5)
        return (scales @ self.stiffness @ scales).toarray()

    @cached_property
    def eigenvalues(self) -> np.ndarray:
        """The λ of Gx = λCx, in ascending order. They are exactly zero on the null space."""
        values = linalg.eigvalsh(self._build_symmetric_laplacian(), overwrite_a=True, driver="evd")
        values[: self.components.max() + 1] = 0
        return values.clip(0)

    @cached_property
    def eigenvectors(self) -> np.ndarray:
        """The X with XᵀCX = I and XᵀGX = diag(`eigenvalues`)."""
        vectors = linalg.eigh(self._build_symmetric_laplacian(), overwrite_a=True, driver="evd")[1]
        return vectors / np.sqrt(self.masses)[:, None]

    def compute_spectrum(self, powers: range) -> Spectrum | None:
        """Diagonalize `build_root` for each of ``powers``; None above `MAX_SPECTRAL_NODES`."""
        if self.size > MAX_SPECTRAL_NODES:
            return None
        return Spectrum(tuple(self.eigenvalues**power for power in powers), self._get_axis_bases, self)

    def _get_axis_bases(self) -> list[np.ndarray]:
        return [self.eigenvectors]
