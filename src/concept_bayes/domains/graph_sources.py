"""Conversion of the objects that describe a graph to labels and a symmetric adjacency matrix."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Protocol, cast, runtime_checkable

import numpy as np
import pandas as pd
from scipy import sparse

from concept_bayes.domains.label_matching import convert_to_labels, find_labels
from concept_bayes.domains.matrices import build_selection_matrix, check_edge_weights, convert_adjacency
from concept_bayes.domains.values import convert_to_floats, format_items

ENDPOINT_NAMES = [("node1", "node2"), ("source", "target"), ("from", "to"), ("focal", "neighbor"), ("i", "j")]


@runtime_checkable
class _NetworkxGraph(Protocol):
    @property
    def nodes(self) -> Iterable[object]: ...

    def is_directed(self) -> bool: ...

    def edges(self, data: str, default: float) -> Iterable[tuple[object, object, object]]: ...


def build_adjacency(source: object, nodes: object) -> tuple[pd.Index, sparse.csr_array]:
    """Return the labels and the edge weights of a graph, in the order of `nodes` if given."""
    labels = None if nodes is None else convert_to_labels(nodes, "nodes=")
    if isinstance(source, str) or hasattr(source, "__fspath__"):
        raise TypeError(f"To read a graph from a file, use Graph.read({str(source)!r}).")
    if isinstance(source, _NetworkxGraph):
        source_labels = convert_to_labels(source.nodes, "The graph")
        label_by_node = dict(zip(source.nodes, source_labels, strict=True))
        edges = [
            (label_by_node[first], label_by_node[second], weight)
            for first, second, weight in source.edges(data="weight", default=1.0)
        ]
        return reorder_nodes(source_labels, _convert_pairs(edges, source_labels), labels)
    if hasattr(source, "sparse") and not isinstance(source, pd.DataFrame):  # libpysal's W or Graph
        ids = source.id_order if hasattr(source, "id_order") else getattr(source, "unique_ids", None)
        source_labels = convert_to_labels(ids, "The graph")
        return reorder_nodes(source_labels, convert_adjacency(source.sparse, source_labels), labels)
    if isinstance(source, pd.DataFrame) and _is_labeled_matrix(source):
        source_labels = convert_to_labels(source.index, "The adjacency table")
        return reorder_nodes(
            source_labels, convert_adjacency(source[source.index].to_numpy(), source_labels), labels
        )
    if _is_matrix(source):
        if labels is None:
            node_count = (getattr(source, "shape", None) or np.asarray(source).shape)[0]
            labels = convert_to_labels(range(node_count), "The graph")
        return labels, convert_adjacency(source, labels)
    if labels is None:
        raise ValueError("A graph given by pairs needs nodes=, which fixes their order and keeps islands.")
    return labels, _convert_pairs(source, labels)


def _is_labeled_matrix(table: pd.DataFrame) -> bool:
    if table.shape[0] != table.shape[1] or set(table.index) != set(table.columns):
        return False
    return table.columns.dtype.kind != "i" or _is_matrix(table.to_numpy())


def _is_matrix(source: object) -> bool:
    if sparse.issparse(source):
        return True
    if isinstance(source, list) and all(isinstance(row, list) and len(row) == len(source) for row in source):
        source = np.array(source)
    if not isinstance(source, np.ndarray) or source.ndim != 2 or source.dtype.kind not in "biuf":
        return False
    # Two pairs also make a square, but with zeros on its diagonal only if both interpretations agree.
    return source.shape[0] == source.shape[1] and (len(source) != 2 or not np.diagonal(source).any())


def reorder_nodes(
    source_labels: pd.Index, matrix: sparse.csr_array, labels: pd.Index | None
) -> tuple[pd.Index, sparse.csr_array]:
    """Permute `matrix` from the order of `source_labels` to that of `labels`; extra labels are isolated."""
    if labels is None:
        return source_labels, matrix
    permutation = build_selection_matrix(find_labels(labels, source_labels, "node"), len(labels))
    return labels, convert_adjacency(permutation.T @ matrix @ permutation, labels)


def _iterate_edges(
    neighbors_by_node: Mapping[object, Iterable[object]],
) -> Iterator[tuple[object, object, object]]:
    """Yield (node, neighbour, weight) from a dict of lists, of weights or of networkx's edge attributes."""
    for node, neighbors in neighbors_by_node.items():
        if not isinstance(neighbors, Mapping):
            neighbors = dict.fromkeys([neighbors] if isinstance(neighbors, str) else neighbors, 1.0)
        for neighbor, edge in neighbors.items():
            if not isinstance(edge, Mapping):
                yield node, neighbor, 1.0 if edge is None else edge
                continue
            is_multigraph = bool(edge) and all(isinstance(value, Mapping) for value in edge.values())
            for attributes in edge.values() if is_multigraph else [edge]:
                yield node, neighbor, attributes.get("weight", 1.0)


def _extract_edge_columns(source: object) -> list[object]:
    """Return the two endpoints of each edge, and the weights if there are any."""
    if isinstance(source, Mapping):
        source = list(_iterate_edges(source))
    if isinstance(source, pd.DataFrame) and source.columns.dtype.kind != "i":
        columns = {str(name).strip().lower(): column for name, column in source.items()}
        columns = {name: column for name, column in columns.items() if name not in ("", "unnamed: 0")}
        weight_names = ["2"] if list(columns) == ["0", "1", "2"] else ["weight", "weights"]
        weights = [columns.pop(name) for name in weight_names if name in columns][:1]
        endpoints = next((pair for pair in ENDPOINT_NAMES if set(pair) <= set(columns)), tuple(columns))
        if len(endpoints) != 2:
            raise ValueError(
                f"Cannot tell which of the columns {format_items(list(source))} are the endpoints of an edge. Keep "
                "two (and 'weight'), or call them 'node1' and 'node2'."
            )
        return [columns[name] for name in endpoints] + weights
    if not np.iterable(source):
        raise TypeError(
            f"Cannot build a graph from {type(source).__name__}. Give label pairs or an adjacency matrix."
        )
    rows = cast(Iterable[object], source)
    table = np.asarray(source) if hasattr(source, "shape") else np.array(list(rows), dtype=object)
    if table.size and (table.ndim != 2 or table.shape[1] not in (2, 3)):
        raise ValueError(
            "Edges must be pairs of labels, (label, label, weight), or a square adjacency matrix."
        )
    return list(table.T) if table.size else [[], []]


def _convert_pairs(source: object, labels: pd.Index) -> sparse.csr_array:
    first, second, *weight_columns = _extract_edge_columns(source)
    endpoints = np.sort([find_labels(labels, first, "node"), find_labels(labels, second, "node")], axis=0)
    weights = convert_to_floats((weight_columns or [np.ones(endpoints.shape[1])])[0], "Edge weights")
    check_edge_weights(weights)
    edges = pd.DataFrame({"i": endpoints[0], "j": endpoints[1], "weight": weights}).drop_duplicates()
    if len(conflicts := edges[edges.duplicated(["i", "j"])]):
        pair = labels[conflicts[["i", "j"]].to_numpy()[0]]
        raise ValueError(f"The edge between {format_items(pair)} has two different weights. Give it one.")
    upper = sparse.csr_array((edges["weight"], (edges["i"], edges["j"])), shape=(len(labels),) * 2)
    return convert_adjacency(upper + upper.T, labels)
