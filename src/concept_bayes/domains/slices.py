"""A domain as a sequence of equal slices along one axis."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from concept_bayes.domains.base import Domain
from concept_bayes.domains.dates import to_numbers
from concept_bayes.domains.grid import Grid, get_lattice
from concept_bayes.domains.labels import Labels
from concept_bayes.domains.product import Product
from concept_bayes.domains.values import format_items, to_column


@dataclass(frozen=True, eq=False)
class Slices:
    """The slices of a domain along one of its dimensions. Use `split_domain`.

    Attributes
    ----------
    domain : Domain
        The whole domain.
    dim : str
        The name of the dimension.
    line : Domain
        The nodes of that dimension, which are the *steps*.
    remainder : Domain or None
        The nodes of the other dimensions, if there are any.
    """

    domain: Domain
    dim: str
    line: Domain
    remainder: Domain | None

    @cached_property
    def slice_domain(self) -> Domain:
        """The domain of one slice: ``remainder``, or else a single node."""
        return self.remainder or Labels(["value"])

    @property
    def is_periodic(self) -> bool:
        return any(axis.is_periodic for axis in self.line.axes)

    @cached_property
    def _line_positions(self) -> np.ndarray | None:
        if len(self.line.coordinate_names) > 1:
            return None
        if (embedding := self.line.embedding) is not None:
            return embedding[:, 0]
        column = to_column(self.line.to_frame().iloc[:, 0])
        return to_numbers(column) if column.dtype.kind in "iufM" and self.line.adjacency is None else None

    @cached_property
    def order(self) -> np.ndarray:
        """The nodes of ``line`` by increasing position, if they have positions. It is the order of the steps."""
        positions = self._line_positions
        return np.arange(self.line.size) if positions is None else np.argsort(positions, kind="stable")

    @cached_property
    def nodes(self) -> np.ndarray:
        """The nodes of ``domain``, with a row for each step and a column for each node of a slice."""
        indices = np.arange(self.domain.size).reshape(self.domain.shape)
        return np.moveaxis(indices, self.domain.dims.index(self.dim), 0).reshape(self.line.size, -1)[
            self.order
        ]

    def get_times(self, subject: str) -> np.ndarray:
        """Return the increasing positions of the steps; for dates, in days. Errors name ``subject``."""
        if (positions := self._line_positions) is None:
            raise ValueError(
                f"{subject} needs an axis of numbers or dates, but {self.dim!r} is {self.line!r}. For an axis "
                "without an order, use Independent."
            )
        times = positions[self.order]
        if len(duplicates := self.order[1:][np.diff(times) == 0]):
            raise ValueError(
                f"{subject} needs distinct values of {self.dim!r}, but its rows {format_items(duplicates)} repeat "
                "others. Build the axis from the unique values, and observe the field with .at(...)."
            )
        return times


def split_domain(domain: Domain, axis: str) -> Slices:
    """Split ``domain`` along the dimension that ``axis`` names, or of which it is the only coordinate.

    Examples
    --------
    >>> split_domain(Grid(x=2, year=3), "year").nodes
    array([[0, 3],
           [1, 4],
           [2, 5]])
    """
    if domain.coordinate_names == (axis,) and len(domain.dims) == 1:
        return Slices(domain, domain.dims[0], domain, None)
    if axis not in domain.dims:
        raise ValueError(f"{domain!r} has no axis {axis!r}. Its axes are {format_items(domain.dims)}.")
    if len(domain.dims) == 1:
        return Slices(domain, axis, domain, None)
    if isinstance(domain, Product):
        index = int(domain.dims.index(axis) >= len(domain.first.dims))
        factor, other = domain.factors[index], domain.factors[1 - index]
        inner = split_domain(
            factor, next(dim for dim in factor.dims if domain.factor_names[index][dim] == axis)
        )
        if inner.remainder is None:
            return Slices(domain, axis, inner.line, other)
        factors = (other, inner.remainder) if index else (inner.remainder, other)
        return Slices(domain, axis, inner.line, Product(*factors))
    if (grid := get_lattice(domain)) is None:
        raise TypeError(
            f"{domain!r} cannot be split along {axis!r}. Use a Grid, or a Product of two domains."
        )
    remainder = Grid.from_axes(other for other in grid.axes if other.name != axis)
    return Slices(domain, axis, Grid.from_axes([grid.get_axis(axis)]), remainder)
