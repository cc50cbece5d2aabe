"""The section [outputs]: the expression of each output, at the coordinates that it requests."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import pandas as pd

from concept_bayes.cli.errors import build_unknown_name_error
from concept_bayes.cli.formula import Formula
from concept_bayes.cli.grids import build_grid
from concept_bayes.cli.schema.config import OutputSpec
from concept_bayes.cli.schema.inputs import DataSpec, SourceSpec
from concept_bayes.cli.scope import Scope
from concept_bayes.cli.sources import FileTable, SourceTable
from concept_bayes.domains import Grid
from concept_bayes.linalg.operators import build_identity
from concept_bayes.lowering.ir import ModelIR
from concept_bayes.model.concept import Or
from concept_bayes.model.concepts.fuzzy import FuzzyOr
from concept_bayes.model.coordinates import Coordinates
from concept_bayes.model.expression import Expr
from concept_bayes.model.likelihoods.observation import Observation

_NOISE_KEYS = {"sd", "weight"}  # two parameterizations of one argument


@dataclass(frozen=True, eq=False)
class OutputRequest:
    """An output before sampling. ``likelihood_arguments`` are those of a prediction, such as its noise sd."""

    name: str
    expression: Expr
    spec: OutputSpec
    likelihood_arguments: dict[str, Any]

    @property
    def caption(self) -> str:
        return self.spec.caption or self.name.replace("_", " ")


class DataSetBinding(NamedTuple):
    """The section of a data set, and the scope in which its formulas are evaluated."""

    spec: DataSpec
    scope: Scope


type DataSets = Mapping[str, DataSetBinding]


def build_output_request(name: str, spec: OutputSpec, scope: Scope, data_sets: DataSets) -> OutputRequest:
    """Build an output. Its default formula is that of the data set that it names, or else of the first."""
    for data_name in {spec.data, spec.predict} - {None, *data_sets}:
        raise build_unknown_name_error("data set", data_name, data_sets)
    if spec.file is None and (unused_keys := spec.model_fields_set & SourceSpec.model_fields.keys()):
        raise ValueError(f"{min(unused_keys)} applies to a file, but there is none. Add file, or delete it.")
    data_spec = data_sets[spec.predict or spec.data or next(iter(data_sets))].spec
    grid = None if spec.grid is None else build_grid(spec.grid, partial(_read_data_column, data_sets))
    scope = _build_output_scope(spec, grid, scope, data_sets)
    formula = spec.of or data_spec.of
    expression = scope.evaluate_expression(formula)
    _check_rows_used(spec, expression, formula, scope)
    arguments = _evaluate_prediction_arguments(spec, data_spec, scope) if spec.predict else {}
    if grid is not None and expression.shape == (grid.size,):
        expression = expression.transform(build_identity(expression.size), Coordinates.from_domain(grid))
    if spec.at is not None:
        expression = _attach_coordinates(expression, _build_rows(spec.at))
    return OutputRequest(name, expression, spec, arguments)


def _evaluate_prediction_arguments(spec: OutputSpec, data_spec: DataSpec, scope: Scope) -> dict[str, Any]:
    """Evaluate the data set's likelihood arguments at the output's rows. The output's keys override them."""
    overridden = set(spec.likelihood_arguments)
    if overridden & _NOISE_KEYS:
        overridden |= _NOISE_KEYS
    inherited = {key: raw for key, raw in data_spec.likelihood_arguments.items() if key not in overridden}
    return {key: scope.evaluate_value(raw) for key, raw in (inherited | spec.likelihood_arguments).items()}


def _check_rows_used(spec: OutputSpec, expression: Expr, formula: Formula | None, scope: Scope) -> None:
    """Reject ``at``, ``grid``, ``file`` or ``data`` if ``formula`` has the same value without it."""
    keys = list(spec.get_specified("at", "grid", "file", "data"))
    if not keys or (spec.data is not None and (spec.of is None or scope.table is None)):
        return  # data also selects the default formula, and an array has no rows
    try:
        without_rows = replace(scope, table=SourceTable(pd.DataFrame())).evaluate_expression(formula)
    except ValueError:
        return
    if without_rows.shape == expression.shape:
        raise ValueError(
            f"{keys[0]} has no effect, because the formula is a scalar or selects nodes itself. "
            f"Delete {keys[0]}, or name a whole field in the formula."
        )


def _attach_coordinates(expression: Expr, rows: pd.DataFrame) -> Expr:
    """Give ``expression`` every column of ``rows``. A sum of fields on different axes retains only some."""
    frame = expression.coordinates.to_frame()
    if expression.shape != (len(rows),) or (frame is not None and len(frame.columns) >= len(rows.columns)):
        return expression
    return expression.transform(
        build_identity(expression.size), Coordinates(expression.shape, point_table=rows)
    )


def _read_data_column(data_sets: DataSets, name: str, is_date: bool) -> pd.Series:
    """Read a column of the first data set that is a table."""
    tables = (data.scope.table for data in data_sets.values() if data.scope.table is not None)
    return next(tables, SourceTable(pd.DataFrame())).read_column(name, "date" if is_date else "auto")


def _build_output_scope(spec: OutputSpec, grid: Grid | None, scope: Scope, data_sets: DataSets) -> Scope:
    if spec.data is not None:
        return data_sets[spec.data].scope
    if spec.file is not None:
        class_axes = tuple({axis for data in data_sets.values() for axis in data.scope.unindexed_axes})
        return replace(scope, table=FileTable(spec, {}), unindexed_axes=class_axes)
    if grid is not None:
        return _bind_rows(scope, grid.to_frame())
    return scope if spec.at is None else _bind_rows(scope, _build_rows(spec.at))


def _build_rows(columns: Mapping[str, Sequence[float | str]]) -> pd.DataFrame:
    """Tabulate the lists of ``at``. A list of one value is repeated."""
    row_count = max(map(len, columns.values()), default=0)
    if not row_count or any(len(values) not in (1, row_count) for values in columns.values()):
        raise ValueError("the lists in at must have equal lengths. For their Cartesian product, use grid.")
    return pd.DataFrame({name: [*values] * (row_count // len(values)) for name, values in columns.items()})


def _bind_rows(scope: Scope, rows: pd.DataFrame) -> Scope:
    """Index the fields of ``scope`` by ``rows``, except along the axes of a grid or product that it lacks."""
    column_lists = [
        list(filter(None, binding.list_columns(binding.field.domain).values()))
        for binding in scope.fields.values()
        if binding.field.domain.axes or len(binding.factors) > 1
    ]
    unindexed_axes = dict.fromkeys(
        name for columns in column_lists if set(columns) & set(rows) for name in columns if name not in rows
    )
    return replace(scope, table=SourceTable(rows), unindexed_axes=tuple(unindexed_axes))


def check_output_request(request: OutputRequest, ir: ModelIR) -> None:
    """Reject, before sampling, an output that the posterior could not compute."""
    expression = request.expression
    used_names = {getattr(field, "base", field).name for field in expression.fields.values()} | set(
        expression.params
    )
    if unsampled_names := used_names - {*ir.model.fields, *ir.model.params}:
        raise ValueError(f"{min(unsampled_names)!r} is in no concept and no data set, so it is not sampled.")
    labels_by_or = {node.name: node.labels for node in ir.model.walk() if isinstance(node, Or | FuzzyOr)}
    for name, label in (request.spec.given or {}).items():
        if name not in labels_by_or:
            raise build_unknown_name_error("OR", name, labels_by_or)
        if label not in labels_by_or[name]:
            error = build_unknown_name_error("branch", label, labels_by_or[name])
            raise ValueError(f"{error} A label that is text needs quotes.")
    for data in (data for data in ir.data if data.name == request.spec.predict):
        if not isinstance(data, Observation) or data.classes:
            raise ValueError(
                "predict needs numeric observations. Delete it, and set of to density(h) or softmax(h)."
            )
        data.replace_inputs(expression, request.likelihood_arguments)  # raises if the arguments are invalid
