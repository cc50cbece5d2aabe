"""Graph files: the neighbour lists of GeoDa (GAL) and INLA, and tables of edges."""

import csv
import itertools
import re
import unicodedata
from collections.abc import Generator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

from concept_bayes.domains.graph_sources import ENDPOINT_NAMES, build_adjacency, reorder_nodes
from concept_bayes.domains.label_matching import convert_to_labels, find_labels, match_labels
from concept_bayes.domains.matrices import convert_adjacency
from concept_bayes.domains.values import format_items

type _Line = tuple[int, list[str]]  # the line number, from 1, and the tokens

_COUNT_PATTERN = re.compile(r"[0-9]{1,9}")

_MAX_TITLE_ROWS = 20  # how far down a header is searched for


@dataclass(frozen=True)
class _NeighborList:
    """The neighbours of each id. `key` is the key variable that a GAL header names."""

    neighbors: dict[str, list[str]]
    is_inla: bool = False
    key: str | None = None


def read_graph(path: Path, nodes: object) -> tuple[sparse.csr_array, pd.Index]:
    """Return a file's adjacency matrix and labels."""
    labels = None if nodes is None else convert_to_labels(nodes, "nodes=")
    with _name_file_in_errors(path):
        text = path.read_text(encoding="utf-8-sig")
        if (neighbor_list := _parse_neighbor_list(text)) is None:
            labels, matrix = build_adjacency(_parse_edge_table(text, labels), labels)
        else:
            labels, matrix = _convert_neighbor_list(neighbor_list, labels)
    return matrix, labels


def is_neighbor_file(path: Path) -> bool:
    """Return whether a graph file lists all its nodes, as GAL and INLA files do and tables of edges do not."""
    with _name_file_in_errors(path):
        return _parse_neighbor_list(path.read_text(encoding="utf-8-sig")) is not None


@contextmanager
def _name_file_in_errors(path: Path) -> Generator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise ValueError(
            f"{path.name} is not UTF-8 text. Save it as a GAL file, an INLA graph or a CSV table, in UTF-8."
        ) from None
    except (ValueError, TypeError, csv.Error) as error:
        raise ValueError(f"{path.name}: {error}") from None


def _parse_neighbor_list(text: str) -> _NeighborList | None:
    """Parse a GAL or INLA file. Return None if the text begins like neither."""
    # A comment begins at a # that starts a token or follows a number; "Tract#1" is an id.
    uncommented = (re.sub(r"(^|\s)([0-9]*)#.*", r"\1\2", line) for line in text.splitlines())
    lines = [(number, line.split()) for number, line in enumerate(uncommented, 1) if line.strip()]
    if not lines:
        raise ValueError("the file is empty.")
    (line_number, header), *body = lines
    if not all(map(_COUNT_PATTERN.fullmatch, header[:2])):
        return None
    if len(header) == 1:
        # GAL puts a node's neighbours on the line after its count, and INLA on the same line.
        first_record = next((tokens for _, tokens in body if tokens[1:] != ["0"]), [])
        return _NeighborList(_parse_records(int(header[0]), body), is_inla=len(first_record) != 2)
    if header[0] == "0" and any(not re.fullmatch(r"[-+0-9.e]+|{.*|.*}", token) for token in header[2:]):
        key = header[-1] if len(header) > 3 else None  # the header is "0 n source key"
        return _NeighborList(_parse_records(int(header[1]), body), key=key)
    with suppress(ValueError):  # any other header could also be the first row of a whitespace-separated table
        if header[0] == "0":
            return _NeighborList(_parse_records(int(header[1]), body)) if body else None
        if len(header) > 3:
            records = _parse_records(int(header[0]), [(line_number, header[1:]), *body])
            return _NeighborList(records, is_inla=True)
    return None


def _parse_records(node_count: int, lines: list[_Line]) -> dict[str, list[str]]:
    """Parse the records of both formats: an id, a count, and that many neighbours."""
    tokens = [(line_number, token) for line_number, line in lines for token in line]
    neighbors: dict[str, list[str]] = {}
    index = 0
    while index + 1 < len(tokens):
        (line_number, node), (_, count) = tokens[index : index + 2]
        if node in neighbors:
            raise ValueError(f"line {line_number} lists node {node!r} again. Check the counts above it.")
        if not _COUNT_PATTERN.fullmatch(count):
            raise ValueError(
                f"line {line_number} should give the number of neighbours of {node!r}, but has {count!r}."
            )
        end = index + 2 + int(count)
        neighbors[node], index = [token for _, token in tokens[index + 2 : end]], end
    if index != len(tokens) or len(neighbors) != node_count:
        raise ValueError(
            f"the header promises {node_count} nodes, but the file holds {len(neighbors) - (index > len(tokens))} "
            "complete records. It is truncated, or a neighbour count is wrong."
        )
    return neighbors


def _convert_neighbor_list(
    neighbor_list: _NeighborList, labels: pd.Index | None
) -> tuple[pd.Index, sparse.csr_array]:
    neighbors = neighbor_list.neighbors
    are_integers = all(re.fullmatch(r"0|[1-9][0-9]{0,17}", node) for node in neighbors)
    ids = convert_to_labels([int(node) if are_integers else node for node in neighbors], "The file")
    rows = np.repeat(np.arange(len(ids)), [len(adjacent) for adjacent in neighbors.values()])
    columns = find_labels(ids, [node for adjacent in neighbors.values() for node in adjacent], "node")
    edges = sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=(len(ids),) * 2)
    matrix = convert_adjacency(edges > 0, ids)
    if are_consecutive := are_integers and ids.min() in (0, 1) and ids.max() - ids.min() == len(ids) - 1:
        ids, matrix = reorder_nodes(ids, matrix, ids.sort_values())
    if labels is None:
        return ids, matrix
    indices = match_labels(labels, ids)
    # Labels that could be keys are keys. Names, which no number can match, may label keys from 0 or 1.
    are_names = are_consecutive and not labels.astype(str).str.fullmatch(r"[0-9.]+").any()
    if neighbor_list.key is not None and (indices < 0).any() and not are_names:
        raise ValueError(
            f"Unknown node {format_items(ids[indices < 0])}. The ids of this GAL file are values of the key variable "
            f"{neighbor_list.key}, so the labels must be those values."
        )
    if are_consecutive and neighbor_list.is_inla:
        _check_positional_labels(labels, matrix)
        return labels, matrix
    is_matched = indices >= 0
    are_positions = not is_matched.any() or (not is_matched.all() and labels.is_monotonic_increasing)
    if are_consecutive and len(labels) == len(ids) and are_positions:
        return labels, matrix
    return reorder_nodes(ids, matrix, labels)


def _check_positional_labels(labels: pd.Index, matrix: sparse.csr_array) -> None:
    """Reject `labels` that cannot name the positions of an INLA file in order, or may be positions too."""
    node_count = matrix.shape[0]
    if len(labels) != node_count:
        raise ValueError(
            f"an INLA graph holds positions, so it needs one label for each of its {node_count} nodes, in the "
            f"order of the file, but got {len(labels)}."
        )
    for first_position in (0, 1):
        indices = match_labels(labels, np.arange(node_count) + first_position)
        if (indices >= 0).all() and (matrix[indices][:, indices] != matrix).nnz:
            raise ValueError(
                f"an INLA graph holds positions, and the labels {format_items(labels)} are positions in another order. "
                "If they are the file's positions, sort them. If they name its records in order, use "
                "Graph(Graph.read(path).adjacency, nodes)."
            )


def _parse_edge_table(text: str, labels: pd.Index | None) -> pd.DataFrame:
    """Return the edges as text. The columns are named by the header, or numbered if there is none."""
    if labels is None:
        raise ValueError("a table of edges needs nodes=, which fixes their order and keeps islands.")
    lines = [
        line for line in text.splitlines() if line.strip() and not re.match(r"\s*#(\s|$)|sep=.$|```", line)
    ]
    unquoted = [re.sub(r'"[^"]*"', "", line) for line in lines]
    delimiter = next(
        (candidate for candidate in "\t;,|" if 2 * sum(candidate in line for line in unquoted) > len(lines)),
        " ",
    )
    if delimiter == " ":
        lines = [line.expandtabs(1).strip() for line in lines]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = [cells for row in reader if any(cells := [cell.strip() for cell in row])]
    if not rows:
        raise ValueError("the file is empty.")
    rows = _drop_titles(_normalize_cells(rows, labels), labels)
    if {len(row) for row in rows[1:]} == {len(rows[0]) + 1} and (match_labels(labels, rows[0]) < 0).all():
        rows[0] = ["", *rows[0]]  # R's write.table has no heading over its row names
    table = pd.DataFrame(dict(enumerate(itertools.zip_longest(*rows, fillvalue=""))))
    table = table.loc[:, (table != "").any(axis=0)]
    if table.shape[1] < 2:
        raise ValueError("a table of edges needs two columns of labels, separated by commas, tabs or spaces.")
    if not _has_header(table, labels, delimiter):
        _check_no_index_column(table, labels)
        return table
    headings = table.iloc[0].tolist()
    if "" in headings[1:]:
        raise ValueError("some rows have more cells than the header. Give every column a heading.")
    if len(table) == 1:
        raise ValueError(f"the table has no edge below its header {headings}.")
    return table.iloc[1:].set_axis(headings, axis=1)


def _normalize_cells(rows: list[list[str]], labels: pd.Index) -> list[list[str]]:
    """Normalize the cells that are not labels: in NFC with single spaces, and 2.0e+00 (numpy.savetxt) as 2."""
    cells = list({cell for row in rows for cell in row})
    spellings = {}
    for cell in itertools.compress(cells, match_labels(labels, cells) < 0):
        is_integer = re.fullmatch(r"[0-9](\.[0-9]*)?[eE]\+[01][0-9]", cell) and float(cell).is_integer()
        spellings[cell] = (
            f"{float(cell):.0f}" if is_integer else " ".join(unicodedata.normalize("NFC", cell).split())
        )
    return [[spellings.get(cell, cell) for cell in row] for row in rows]


def _drop_titles(rows: list[list[str]], labels: pd.Index) -> list[list[str]]:
    """Drop the rows above a header with the usual names, or else the leading rows of a single cell."""
    headers = (index for index, row in enumerate(rows[:_MAX_TITLE_ROWS]) if _has_endpoint_names(row))
    wide_rows = (index for index, row in enumerate(rows) if sum(map(bool, row)) > 1)
    start = next(itertools.chain(headers, wide_rows), 0)
    has_labels = start > 0 and (match_labels(labels, [row[0] for row in rows[:start]]) >= 0).any()
    return rows if has_labels else rows[start:]


def _has_endpoint_names(row: list[str]) -> bool:
    return any(set(pair) <= {cell.lower() for cell in row} for pair in ENDPOINT_NAMES)


def _has_header(table: pd.DataFrame, labels: pd.Index, delimiter: str) -> bool:
    """Return whether the first row is a header. Reject one that is both a usual header and a new edge."""
    first_row = table.iloc[0].tolist()
    is_label = match_labels(labels, first_row[:2]) >= 0
    if first_row[0] == "":
        return True
    # pandas numbers the columns by default. Edge lists with spaces come from networkx and have no header.
    is_numbered = first_row in (["0", "1"], ["0", "1", "2"]) and not (delimiter == " " and is_label.all())
    if not (is_numbered or _has_endpoint_names(first_row)):
        return not is_label.any() and not any(re.fullmatch(r"[-+0-9.e]*[0-9]", cell) for cell in first_row)
    if not is_label.all():
        return True
    endpoints = [match_labels(labels, table.iloc[:, index]) for index in (0, 1)]
    first_edge, *other_edges = map(set, zip(*endpoints, strict=True))
    if first_edge not in other_edges:
        raise ValueError(
            f"the first row, {delimiter.join(first_row)}, may be a header or an edge. Replace it by "
            "the header node1,node2 (and weight), or add that header above it."
        )
    return True


def _check_no_index_column(table: pd.DataFrame, labels: pd.Index) -> None:
    """Reject three unnamed columns that could be (index, node, node) as well as (node, node, weight)."""
    is_index = table.iloc[:, 0].tolist() == [str(index) for index in range(len(table))]
    is_unweighted = table.shape[1] != 3 or table.iloc[:, 2].nunique() == 1
    if is_index and not is_unweighted and (match_labels(labels, table.iloc[:, 2]) >= 0).all():
        raise ValueError(
            "the first column may be an index, or the last may hold weights. Add the header ,node1,node2 or "
            "node1,node2,weight."
        )
