"""Evaluation of expressions at a subset of a run's draws, in batches of bounded size."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import xarray as xr

from concept_bayes.domains.product import NewLocations
from concept_bayes.inference.run import Run
from concept_bayes.inference.threads import limit_blas_threads
from concept_bayes.lowering.resolution import check_resolution, get_data_interpolations
from concept_bayes.model.checks import index_by_name
from concept_bayes.model.evaluation import evaluate_expression
from concept_bayes.model.expression import Expr
from concept_bayes.model.field import Field, FieldExtension
from concept_bayes.model.pointwise import is_pointwise
from concept_bayes.results.branches import BranchCondition, build_condition_mask
from concept_bayes.results.catalog import Catalog, get_by_name
from concept_bayes.results.coordinates import SCALAR_AXES, ArrayAxes, build_labeled_coordinates
from concept_bayes.results.forecast import Forecast
from concept_bayes.results.kriging import Kriging
from concept_bayes.results.tree import get_draw_shape
from concept_bayes.storage.missing import MissingFunctionError

type DrawPurpose = Literal["draws", "joint", "marginal"]
"""What the caller needs at new points: every draw, their joint distribution, or only their marginals."""

MAX_RETURNED_VALUES = 2**30
"""The maximum number of values (8 GB) that one call returns as draws."""

_BATCH_SIZE = 2**22  # values that are evaluated at once: 32 MB
_MIN_BLOCK_SIZE = 2**25  # values that a table may always have in memory at once: 256 MB
_VALUES_PER_GB = 2**27


@dataclass(frozen=True, eq=False)
class DrawSelection:
    """A subset of the draws of a run, pooled over chains. Each selected draw is one *row*.

    Attributes
    ----------
    candidate_draws : numpy.ndarray
        The indices of the draws of a chain that can be selected: those whose fields were kept, or all.
    chain_indices, candidate_indices : numpy.ndarray
        For each row, its chain and its index in ``candidate_draws``.
    is_complete : bool
        Whether all candidates of all chains are selected, in order.
    extensions : dict
        The values of fields at new points, with one row per selected draw.
    """

    catalog: Catalog
    run: Run
    candidate_draws: np.ndarray
    chain_indices: np.ndarray
    candidate_indices: np.ndarray
    is_complete: bool
    extensions: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def from_run(
        cls, catalog: Catalog, run: Run, given: BranchCondition | None = None, needs_fields: bool = True
    ) -> DrawSelection:
        """The draws that satisfy ``given``; if ``needs_fields``, only those whose fields were kept."""
        candidates = np.asarray(run.kept_indices) if needs_fields else np.arange(get_draw_shape(run)[1])
        if not len(candidates):
            raise ValueError("This run kept no draws of the fields. Sample again with a larger keep=.")
        mask = build_condition_mask(catalog, run, given, candidates)
        chain_indices, candidate_indices = np.nonzero(mask)
        return cls(catalog, run, candidates, chain_indices, candidate_indices, bool(mask.all()))

    def __len__(self) -> int:
        return len(self.chain_indices)

    def select_rows(self, rows: np.ndarray) -> DrawSelection:
        return replace(
            self,
            chain_indices=self.chain_indices[rows],
            candidate_indices=self.candidate_indices[rows],
            is_complete=False,
            extensions={name: values[rows] for name, values in self.extensions.items()},
        )

    def read_variable(self, name: str, rows: np.ndarray | slice | int = slice(None)) -> np.ndarray:
        """The field, parameter or label ``name`` at ``rows``. It may be a view of the run's array."""
        if name in self.extensions:
            return self.extensions[name][rows]
        if name in self.run.fields:
            values = self.run.fields[name]
            if self.is_complete and values.flags.c_contiguous:
                return values.reshape(len(self), *values.shape[2:])[rows]
            return values[self.chain_indices[rows], self.candidate_indices[rows]]
        values = self.run.params[name] if name in self.run.params else self.run.labels[name]
        candidates: np.ndarray = self.candidate_indices[rows]
        draw_indices: np.ndarray = self.candidate_draws[candidates]
        return values[self.chain_indices[rows], draw_indices]

    def prepare(self, expressions: Sequence[Expr], purpose: DrawPurpose = "draws") -> DrawSelection:
        """Validate ``expressions`` against the run, and draw the fields at the new points that they need.

        Unless ``purpose`` is "draws", the result may have only evenly spaced rows, if kriging is expensive.
        """
        extensions = self._collect_extensions(expressions)
        for name, param in (item for e in expressions for item in e.params.items()):
            if get_by_name(self.catalog.model.params, name, "parameter").shape != param.shape:
                raise ValueError(f"The parameter {name!r} was sampled with another shape than {param.shape}.")
        self._check_resolution(expressions)
        if not extensions:
            return self
        is_joint = purpose != "marginal" or not all(map(is_pointwise, expressions))
        krigings = [
            Forecast(self.catalog.logic, group)
            if isinstance(group[0].domain, NewLocations)
            else Kriging(self.catalog.logic, group, is_joint)
            for group in extensions.values()
        ]
        selection = self
        if purpose != "draws":
            subsets = (kriging.select_table_draws(len(self)) for kriging in krigings)
            selection = self.select_rows(min(subsets, key=lambda rows: len(np.unique(rows))))
        check_draws_size(len(selection), sum(len(kriging.points) for kriging in krigings))
        beta, seed = self.run.info.get("beta", 1.0), self.run.info.get("seed")
        values: dict[str, np.ndarray] = {}
        with limit_blas_threads():  # many small factorizations
            for kriging in krigings:
                values |= kriging.draw_extensions(selection.read_variable, beta, seed)
        return replace(selection, extensions=values)

    def _collect_extensions(self, expressions: Sequence[Expr]) -> dict[str, list[FieldExtension]]:
        """Validate the fields of ``expressions``, and group their extensions to new points by base field."""
        extensions: dict[str, list[FieldExtension]] = {}
        for leaf in index_by_name(leaf for e in expressions for leaf in e.fields.values()).values():
            base = leaf.base if isinstance(leaf, FieldExtension) else leaf
            if get_by_name(self.catalog.fields, base.name, "field").domain != base.domain:
                raise ValueError(
                    f"The field {base.name!r} has another domain than the one that was sampled. "
                    f"Build the expression from post.fields[{base.name!r}]."
                )
            if isinstance(leaf, FieldExtension):
                extensions.setdefault(base.name, []).append(leaf)
        return extensions

    def _check_resolution(self, expressions: Sequence[Expr]) -> None:
        """Reject interpolation on a grid that is too coarse. That of the data was checked during sampling."""
        requested = set[tuple[str, str]]().union(*(e.interpolations for e in expressions))
        if unchecked := requested and requested - get_data_interpolations(self.catalog.data.values()):
            with suppress(MissingFunctionError):
                check_resolution(self.catalog.logic, unchecked, self.read_variable)

    def iterate_batches(self, expressions: Sequence[Expr]) -> Iterator[tuple[slice, list[np.ndarray]]]:
        """Rows, and the values of each expression there. The last batch may overlap, so that all have one size."""
        max_size = max(1, *(node.size for e in expressions for node in e.walk()))
        step = max(1, min(len(self), _BATCH_SIZE // max_size))
        names = {name for e in expressions for name in (*e.fields, *e.params)}
        for start in range(0, len(self), step):
            rows = slice(min(start, len(self) - step), start + step)
            inputs = {name: self.read_variable(name, rows) for name in names}
            values = [
                inputs[e.name] if isinstance(e, Field) else evaluate_expression(e, inputs, step)
                for e in expressions
            ]
            yield rows, values

    def evaluate_columns(self, e: Expr, columns: slice = slice(None)) -> np.ndarray:
        """The flattened values ``columns`` of ``e``, with shape (row, column). An entire field is not copied."""
        if isinstance(e, Field) and e.name in self.run.fields:
            stored = self.run.fields[e.name].reshape(-1, len(self.candidate_draws), e.size)[..., columns]
            if self.is_complete:
                return stored.reshape(len(self), -1)
            return stored[self.chain_indices, self.candidate_indices]
        output = np.empty((len(self), len(range(e.size)[columns])))
        for rows, (values,) in self.iterate_batches([e]):
            output[rows] = values.reshape(len(values), e.size)[:, columns]
        return output

    def iterate_blocks(self, e: Expr) -> Iterator[tuple[int, np.ndarray]]:
        """All columns of ``e`` in blocks, each with the index of its first column.

        Each block evaluates the entire expression. To bound the number of passes, a block may be as large as
        a fifth of the draws of the expression's fields.
        """
        input_size = 0 if isinstance(e, Field) else len(self) * sum(leaf.size for leaf in e.fields.values())
        step = max(1, -(-max(_MIN_BLOCK_SIZE, input_size // 5) // len(self)))
        for start in range(0, e.size, step):
            yield start, self.evaluate_columns(e, slice(start, start + step))

    def build_array(self, values: np.ndarray, axes: ArrayAxes, name: str | None = None) -> xr.DataArray:
        """Reshape rows to (chain, draw, ...). An incomplete selection is split into chains of equal length."""
        chain_count = min(get_draw_shape(self.run)[0], len(self))
        draw_count = len(self) // chain_count
        chains = values[: chain_count * draw_count].reshape(chain_count, draw_count, *values.shape[1:])
        return axes.build_array(
            chains, self.candidate_draws if self.is_complete else np.arange(draw_count), name
        )


def check_draws_size(draw_count: int, size: int) -> None:
    """Raise ValueError if ``draw_count`` draws of ``size`` values exceed `MAX_RETURNED_VALUES`."""
    if draw_count * size > MAX_RETURNED_VALUES:
        raise ValueError(
            f"{draw_count:,} draws of {size:,} values would take {draw_count * size / _VALUES_PER_GB:.0f} GB, "
            f"and the limit is {MAX_RETURNED_VALUES // _VALUES_PER_GB} GB. "
            "Ask for part of the expression, or for its table()."
        )


def build_draws_array(
    catalog: Catalog, run: Run, e: Expr | str | None, given: BranchCondition | None
) -> xr.DataArray:
    """The array of `Posterior.draws`. It is read-only if it is a view of the run's draws."""
    selection = DrawSelection.from_run(catalog, run, given)
    if isinstance(e, str) and e in run.labels:
        labels = np.array([*catalog.or_nodes[e].labels, None], object)  # the index −1 means not reached
        return selection.build_array(labels[selection.read_variable(e)], SCALAR_AXES, e)
    name = e if isinstance(e, str) else getattr(e, "name", None)
    e = catalog.resolve_expression(e)
    if not isinstance(e, Field):
        check_draws_size(len(selection), e.size)
    values = selection.prepare([e]).evaluate_columns(e).reshape(len(selection), *e.shape)
    if any(np.may_share_memory(values, stored) for stored in run.fields.values()):
        values.flags.writeable = False
    axes = ArrayAxes.from_coordinates(build_labeled_coordinates(e), f"{name}_dim" if name else "dim")
    return selection.build_array(values, axes, name)
