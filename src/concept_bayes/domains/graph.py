"""Graphs of neighbouring areas."""

from os import PathLike
from pathlib import Path
from typing import Self, cast

import numpy as np
import pandas as pd
from scipy import sparse

from concept_bayes.domains.alignment import get_row_index
from concept_bayes.domains.base import Domain
from concept_bayes.domains.graph_files import read_graph
from concept_bayes.domains.graph_polygons import Contiguity, build_contiguity, find_area_labels, has_polygons
from concept_bayes.domains.graph_sources import build_adjacency, reorder_nodes
from concept_bayes.domains.label_matching import convert_to_labels
from concept_bayes.domains.labels import LabeledDomain
from concept_bayes.domains.matrices import build_incidence_matrix
from concept_bayes.domains.state import DomainState, decode_column, encode_column
from concept_bayes.registry import register


@register("graph")
class Graph(LabeledDomain):
    """Labelled nodes joined by undirected edges.

    Parameters
    ----------
    edges : sequence, DataFrame, mapping, matrix or graph
        Label pairs (a list, an array or a DataFrame, with an optional third entry or ``weight`` column), a
        mapping from each node to its neighbours (a list, or a mapping to weights or to edge attributes), a
        symmetric adjacency matrix, or a networkx or libpysal graph. Repeated and reversed pairs count
        once, and self-loops are dropped. A GeoDataFrame of polygons is read as in `from_polygons`.
    nodes : sequence, optional
        All the labels, islands included, in the order that plain arrays follow. Required with pairs.

    Examples
    --------
    >>> graph = Graph([("Fife", "Perth")], nodes=["Fife", "Perth", "Orkney"])
    >>> graph.find_components()
    array([0, 0, 1])
    """

    dims = ("node",)
    _adjacency: sparse.csr_array

    def __init__(self, edges: object, nodes: object = None) -> None:
        if has_polygons(edges):
            vars(self).update(vars(self.from_polygons(cast(pd.DataFrame, edges), nodes)))
            return
        labels, adjacency = build_adjacency(edges, nodes)
        vars(self).update(labels=labels, _adjacency=adjacency, row_index=get_row_index(nodes))

    @classmethod
    def read(cls, path: str | PathLike[str], nodes: object = None) -> Self:
        """Read a GAL file, an INLA graph file or a table of edges. The content decides which, not the suffix.

        Parameters
        ----------
        path : str or path
            A text file in UTF-8.
        nodes : sequence, optional
            The labels, in the order that plain arrays follow; required for a table. An INLA file holds
            positions, so `nodes` lists one label for each, in that order. So does a GAL file that numbers
            its nodes from 0 or 1, but if its header names a key variable, numeric labels must be the keys.

        Examples
        --------
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     _ = Path(directory, "edges.csv").write_text("node1,node2\\nFife,Perth")
        ...     Graph.read(Path(directory, "edges.csv"), nodes=["Fife", "Perth", "Orkney"])
        Graph(3 nodes, 1 edges)
        """
        graph = cls(*read_graph(Path(path), nodes))
        vars(graph)["row_index"] = get_row_index(nodes)
        return graph

    @classmethod
    def from_polygons(
        cls,
        areas: pd.DataFrame | pd.Series,
        nodes: object = None,
        contiguity: Contiguity = "queen",
        tolerance: float = 0.0,
    ) -> Self:
        """Join the areas that touch or overlap. This needs the extra ``concept-bayes[geo]``.

        Parameters
        ----------
        areas : GeoDataFrame or GeoSeries
            One polygon or multipolygon for each node.
        nodes : str or sequence, optional
            The name of the column of labels; by default the index. A sequence is matched to the index or the
            column that holds its labels, and then sets their order. If none does, it labels the rows.
        contiguity : {"queen", "rook"}
            Whether one common point suffices, or a common border is required.
        tolerance : float
            Under "queen", the widest gap between neighbours, in the units of the coordinates.

        Examples
        --------
        >>> import geopandas, shapely
        >>> squares = geopandas.GeoSeries(shapely.box([0, 1, 2], [0, 0, 1], [1, 2, 3], [1, 1, 2]))
        >>> Graph.from_polygons(squares), Graph.from_polygons(squares, contiguity="rook")
        (Graph(3 nodes, 2 edges), Graph(3 nodes, 1 edges))
        """
        if not has_polygons(areas):
            raise TypeError(
                f"areas must be a GeoDataFrame or a GeoSeries of polygons, but is {type(areas).__name__}."
            )
        row_labels, is_listed = find_area_labels(areas, nodes), not isinstance(nodes, str | None)
        labels, adjacency = reorder_nodes(
            row_labels,
            build_contiguity(areas, row_labels, contiguity, tolerance),
            convert_to_labels(nodes, "nodes=") if is_listed else None,
        )
        graph = cls(adjacency, labels)
        vars(graph)["row_index"] = get_row_index(nodes if is_listed else areas)
        return graph

    @property
    def adjacency(self) -> sparse.csr_array:  # type: ignore[override]
        """A copy of the symmetric matrix W of edge weights."""
        return self._adjacency.copy()

    @property
    def nodes(self) -> pd.Index:
        """The label of each node."""
        return self.labels

    def build_incidence_matrix(self, signed: bool = True) -> sparse.csr_array:
        """Return the weighted incidence matrix B, with one row per edge and one column per node.

        Parameters
        ----------
        signed : bool
            If true BᵀB = D − W, the Laplacian, and otherwise BᵀB = D + W. D is the diagonal of degrees.

        Examples
        --------
        >>> Graph([("a", "b", 4.0)], nodes=["a", "b"]).build_incidence_matrix().toarray()
        array([[ 2., -2.]])
        """
        return build_incidence_matrix(self._adjacency, signed)

    def get_state(self) -> DomainState:
        edges = sparse.triu(self._adjacency, format="coo")
        nodes = encode_column(self.labels)
        return {"nodes": nodes, "first": edges.row, "second": edges.col, "weight": edges.data}

    @classmethod
    def from_state(cls, state: DomainState) -> Self:
        nodes = decode_column(state["nodes"])
        endpoints = tuple(np.asarray(state[key], dtype=int) for key in ("first", "second"))
        upper = sparse.csr_array(
            (np.asarray(state["weight"], dtype=float), endpoints), shape=(len(nodes),) * 2
        )
        return cls(upper + upper.T, nodes)

    def __repr__(self) -> str:
        return f"Graph({self.size} nodes, {self._adjacency.nnz // 2} edges)"

    # Released names
    components = Domain.find_components
    incidence = build_incidence_matrix
    roughness = Domain.build_roughness_root


def get_graph(domain: Domain | None) -> Graph | None:
    """Return the graph on the nodes of ``domain``, or None if it has no ``adjacency``."""
    if domain is None or isinstance(domain, Graph):
        return domain
    if (adjacency := domain.adjacency) is None:
        return None
    return Graph(sparse.csr_array(adjacency), range(domain.size) if domain.labels is None else domain.labels)
