"""Domains whose nodes are identified by name."""

from collections.abc import Mapping
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from concept_bayes.domains.alignment import get_row_index
from concept_bayes.domains.base import AxisNames, Domain
from concept_bayes.domains.dates import contains_dates
from concept_bayes.domains.label_matching import convert_to_labels, find_labels, match_labels
from concept_bayes.domains.location import Location
from concept_bayes.domains.matrices import build_selection_matrix
from concept_bayes.domains.state import DomainState, decode_column, encode_column
from concept_bayes.domains.values import format_items, to_column
from concept_bayes.registry import register


class LabeledDomain(Domain):
    """A domain with one dimension, named by ``dims``, and a unique label on each node."""

    labels: pd.Index

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame({self.dims[0]: self.labels})

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return (len(self.labels),)

    def locate(self, /, *args: object, **kwargs: object) -> Location:
        """Select nodes by label. This implements ``.at``.

        Parameters
        ----------
        *args
            Labels, an array of labels, or a table with a column of labels.
        **kwargs
            Instead, the labels under the name of the dimension.
        """
        (dim,) = self.dims
        if bool(args) == bool(kwargs) or set(kwargs) - {dim}:
            raise TypeError(f"Give the labels as .at(labels) or .at({dim}=labels).")
        requested = kwargs[dim] if kwargs else args[0] if len(args) == 1 else list(args)
        row_index = get_row_index(requested)
        if isinstance(requested, Mapping | pd.DataFrame):
            requested = self._select_label_column(pd.DataFrame(requested), None, None)
        nodes = find_labels(self.labels, requested, dim)
        matrix, frame = build_selection_matrix(nodes, self.size), pd.DataFrame({dim: self.labels[nodes]})
        return Location(matrix, frame, to_column(requested).shape, None, nodes >= 0, row_index)

    def _describe_node(self, node: int) -> str:
        return format_items(self.labels[[node]])

    def _find_table_nodes(self, table: pd.DataFrame, value_column: str, by: AxisNames) -> np.ndarray:
        return find_labels(self.labels, self._select_label_column(table, value_column, by), self.dims[0])

    def _select_label_column(
        self, table: pd.DataFrame, value_column: str | None, by: AxisNames
    ) -> pd.Series | pd.Index:
        """Return the column ``by``, the column named as the dimension, or the only one that holds labels."""
        (dim,) = self.dims
        if by is not None or dim in [*table, *table.index.names]:
            return self._select_coordinates(table, by)[dim]
        index_matches = table.index.nlevels == 1 and self._are_labels(table.index)
        # An unnamed integer index is most often row numbers, perhaps shuffled or filtered.
        if index_matches and (table.index.name is not None or table.index.dtype.kind not in "iu"):
            return table.index
        candidates = [name for name in table if name != value_column]
        matches = [name for name in candidates if self._are_labels(table[name])]
        if value_column is not None and len(matches) > 1:
            matches = [name for name in matches if table[name].is_unique] or matches
        if len(matches) == 1:
            return table[matches[0]]
        partial_matches = [name for name in candidates if self._are_labels(table[name], min_fraction=0.5)]
        if index_matches and not partial_matches:
            return table.index
        cause = f"{format_items(partial_matches)} could" if partial_matches else "no column does"
        raise ValueError(
            f"Cannot tell which column holds the {dim} labels ({format_items(self.labels, 3)}): {cause}. "
            f"Name it with by=, or call it {dim!r}."
        )

    def _are_labels(self, values: pd.Series | pd.Index, min_fraction: float = 1.0) -> bool:
        if contains_dates(values) != contains_dates(self.labels):
            return False
        return bool((match_labels(self.labels, values) >= 0).sum() >= min_fraction * len(values))


@register("labels")
class Labels(LabeledDomain):
    """Named nodes with no neighbours, for coefficients and groups.

    Parameters
    ----------
    names : sequence
        Unique strings, numbers or dates, in the order that plain arrays follow.

    Examples
    --------
    >>> Labels(["a", "b", "c"]).locate(["c", "a"]).matrix @ np.array([1.0, 2.0, 3.0])
    array([3., 1.])
    """

    dims = ("label",)

    def __init__(self, names: object) -> None:
        labels = convert_to_labels(names, "Labels")
        vars(self).update(labels=labels, coefficient_names=labels, row_index=get_row_index(names))

    @property
    def names(self) -> pd.Index:
        """The label of each node."""
        return self.labels

    def get_state(self) -> DomainState:
        return {"names": encode_column(self.labels)}

    @classmethod
    def from_state(cls, state: DomainState) -> Self:
        return cls(decode_column(state["names"]))

    def __repr__(self) -> str:
        return f"Labels([{format_items(self.labels)}])"
