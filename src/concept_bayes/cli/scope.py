"""The evaluation of a formula, to an expression of the model or to a constant."""

import ast
import datetime
import inspect
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from concept_bayes.cli.date_operands import SignedOperand, check_date_operands
from concept_bayes.cli.errors import build_unknown_name_error, prefix_errors
from concept_bayes.cli.fields import FieldBinding
from concept_bayes.cli.formula import MAX_QUOTED_LENGTH, Formula
from concept_bayes.cli.functions import (
    ELEMENTWISE_FUNCTIONS,
    FIELD_FUNCTIONS,
    SECONDS_PER_DAY,
    convert_date_text,
)
from concept_bayes.cli.schema.base import UnevaluatedValue
from concept_bayes.cli.sources import SourceTable
from concept_bayes.domains.dates import convert_dates_to_days
from concept_bayes.domains.values import MAX_NODES
from concept_bayes.io.headers import MissingColumnError
from concept_bayes.model.coordinates import Coordinates
from concept_bayes.model.expression import Expr
from concept_bayes.model.regression import step

MAX_TERM_USES = 200  # uses of named terms in one formula, counting nested uses
MAX_TERM_DEPTH = 4

type Definition = Expr | np.ndarray | Formula
"""The value of a name in [params], [arrays] or [terms]."""

_ARITHMETIC_OPERATORS: dict[type[ast.AST], Callable[..., object]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: lambda x: x,
}
_BOOLEAN_OPERATORS: dict[type[ast.AST], Callable[..., object]] = {
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.BitAnd: np.logical_and,
    ast.BitOr: np.logical_or,
    ast.Invert: np.logical_not,
}


@dataclass(frozen=True)
class Scope:
    """The bindings of the names in a formula.

    Attributes
    ----------
    fields : dict
    definitions : dict
        The parameters, arrays and terms.
    table : SourceTable, optional
        If given, fields are indexed by its rows, and any other name is a column.
    unindexed_axes : tuple of str
        The axes that the rows do not index, such as that of the classes of categorical data.
    subject : Expr, optional
        With no table, any other name is a coordinate of this expression, or of the first field that has it.
    date_parameters : frozenset of str
        The parameters whose priors are written in dates.
    timezone : datetime.tzinfo, optional
        The time zone of the dates that the current operation combines, in which ``date()`` is read.
    term_depth, term_counter
        The nesting depth of terms, and a counter of their uses in the current formula. Both are limited, since
        terms that refer to each other expand exponentially.
    """

    fields: Mapping[str, FieldBinding]
    definitions: Mapping[str, Definition]
    table: SourceTable | None = None
    unindexed_axes: tuple[str, ...] = ()
    subject: Expr | None = None
    date_parameters: frozenset[str] = frozenset()
    timezone: datetime.tzinfo | None = None
    term_depth: int = 0
    term_counter: Iterator[int] = field(default_factory=itertools.count)

    def evaluate_value(self, raw: UnevaluatedValue) -> Any:
        """Evaluate the formulas in a value from a config."""
        if isinstance(raw, list):
            return _build_bounded_list(map(self.evaluate_value, raw))
        if not isinstance(raw, Formula):
            return raw
        # NumPy need not warn, since the model rejects values that are not finite.
        with prefix_errors(repr(raw.text[:MAX_QUOTED_LENGTH])), np.errstate(all="ignore"):
            return replace(self, term_counter=itertools.count()).evaluate_node(raw.tree)

    def evaluate_expression(self, formula: Formula | None) -> Expr:
        """Evaluate a formula that must depend on the model. The default is the sum of all fields."""
        e = self.evaluate_value(formula or Formula(" + ".join(self.fields), self._build_field_sum()))
        if not isinstance(e, Expr):
            raise ValueError(
                f"the formula must use a field or a parameter. The fields are: {', '.join(self.fields)}."
            )
        return e

    def _build_field_sum(self) -> ast.expr:
        first, *others = map(ast.Name, self.fields)
        total: ast.expr = first
        for name in others:
            total = ast.BinOp(total, ast.Add(), name)
        return total

    def evaluate_node(self, node: ast.expr) -> Any:
        """Interpret a node. Formulas are dynamically typed: the model's constructors validate the result."""
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._evaluate_name(name)
            case ast.List(items):
                return _build_bounded_list(map(self.evaluate_node, items))
            case ast.Tuple(items):
                return tuple(_build_bounded_list(map(self.evaluate_node, items)))
            case ast.Slice(lower, upper, stride):
                return slice(*(part and self.evaluate_node(part) for part in (lower, upper, stride)))
            case ast.BinOp(left, ast.MatMult(), right):
                matrix = np.asarray(self._unbind_table().evaluate_node(left), float)
                return matrix @ self._evaluate_unindexed(right, "the right operand of @")
            case ast.BinOp(left, ast.Sub() as operator_node, right) | ast.Compare(
                left, [operator_node], [right]
            ):
                scope = self._enter_difference(left, right, isinstance(node, ast.Compare))
                return _apply_operator(
                    type(operator_node), scope.evaluate_node(left), scope.evaluate_node(right)
                )
            case ast.BinOp(left, operator_node, right):
                return _apply_operator(
                    type(operator_node), self.evaluate_node(left), self.evaluate_node(right)
                )
            case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
                return -number
            case ast.UnaryOp(operator_node, operand):
                return _apply_operator(type(operator_node), self.evaluate_node(operand))
            case ast.Subscript(subject, index):
                return self._evaluate_subscript(self._unbind_table().evaluate_node(subject), index)
        assert isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
        return self._evaluate_call(
            node.func.id, node.args, {str(key.arg): key.value for key in node.keywords}
        )

    def _unbind_table(self, subject: Expr | None = None) -> Scope:
        return replace(self, table=None, subject=self.subject if subject is None else subject)

    def _evaluate_unindexed(self, node: ast.expr, role: str) -> Expr:
        if not isinstance(e := self._unbind_table().evaluate_node(node), Expr):
            raise ValueError(f"{role} must contain a field, but is {ast.unparse(node)!r}.")
        return e

    def _evaluate_name(self, name: str) -> object:
        if name in self.fields:
            return self._evaluate_field(self.fields[name])
        if name not in self.definitions:
            return math.pi if name == "pi" else self._evaluate_column(name)
        if not isinstance(definition := self.definitions[name], Formula):
            return definition
        return self._enter_term(name).evaluate_node(definition.tree)

    def _enter_term(self, name: str) -> Scope:
        if self.term_depth >= MAX_TERM_DEPTH or next(self.term_counter) >= MAX_TERM_USES:
            raise ValueError(
                f"the term {name!r} refers to itself, or exceeds the limits of {MAX_TERM_DEPTH} nested terms "
                f"and {MAX_TERM_USES} uses of terms in a formula."
            )
        return replace(self, term_depth=self.term_depth + 1)

    def _enter_difference(self, left: ast.expr, right: ast.expr, is_comparison: bool) -> Scope:
        """Check that dates are compared only with dates, and return the scope in their time zone."""
        scope = replace(self, term_counter=itertools.count())
        operands = list(scope.iterate_signed_operands(ast.BinOp(left, ast.Sub(), right)))
        check_date_operands(operands, is_comparison)
        zones = (operand.timezone for operand in operands if operand.timezone is not None)
        return replace(self, timezone=next(zones, self.timezone))

    def iterate_signed_operands(self, node: ast.expr, sign: int = 1) -> Iterator[SignedOperand]:
        """Yield the dates and columns that `node` adds or subtracts."""
        match node:
            case ast.BinOp(left, ast.Add() | ast.Sub() as operator_node, right):
                yield from self.iterate_signed_operands(left, sign)
                yield from self.iterate_signed_operands(
                    right, -sign if isinstance(operator_node, ast.Sub) else sign
                )
            case ast.UnaryOp(ast.USub(), operand):
                yield from self.iterate_signed_operands(operand, -sign)
            case ast.Call(ast.Name("date")):
                yield SignedOperand(ast.unparse(node), sign, is_date=True)
            case ast.Name(name) if name in self.date_parameters:
                yield SignedOperand(name, sign, is_date=True)
            case ast.Name(name) if isinstance(term := self.definitions.get(name), Formula):
                yield from self._enter_term(name).iterate_signed_operands(term.tree, sign)
            case ast.Name(name) if name in self.fields or name in self.definitions or name == "pi":
                pass
            case ast.Name(name) | ast.Call(ast.Name("column"), [ast.Constant(str(name))]):
                values = self._read_column(name)
                if self.table is not None:
                    is_declared = self.table.is_declared_number(name)
                else:
                    is_declared = not any(name in binding.undeclared_axes for binding in self.fields.values())
                yield SignedOperand.from_column(name, sign, values, is_declared)

    def _evaluate_field(self, binding: FieldBinding) -> Expr:
        if binding.field.size == 1 and not any(binding.label_columns.values()) and not binding.covariates:
            return binding.field[(0,) * len(binding.field.shape)]
        if self.table is None:
            return binding.field
        return binding.evaluate_at_rows(binding.field, self.table, self.unindexed_axes)

    def _index_by_rows(self, e: Expr) -> Expr:
        if self.table is None or e.coordinates.full_domain is None:
            return e
        binding = self.fields[next(iter(e.fields))]
        return replace(binding, regression=None).evaluate_at_rows(e, self.table, self.unindexed_axes)

    def _read_column(self, name: str) -> pd.Series:
        """Return a column of the table or, with no table, a coordinate."""
        if self.table is None:
            return self._find_coordinate(name)[1]
        try:
            return self.table.read_complete_columns({name: "auto"}, only_observed_rows=True)[name]
        except MissingColumnError as error:
            name_error = build_unknown_name_error("name", name, [*self.fields, *self.definitions])
            raise ValueError(f"{name_error} As a column: {error}") from None

    def _evaluate_column(self, name: str) -> np.ndarray:
        values = convert_dates_to_days(self._read_column(name))
        if self.table is None:
            return values.reshape(self._find_coordinate(name)[0].shape)
        return values.reshape(-1, *[1] * len(self.unindexed_axes))

    def _find_coordinate(self, name: str) -> tuple[Expr, pd.Series]:
        """Find the expression that has the coordinate ``name``, and the value of that at each of its elements."""
        if self.subject is not None and self.subject.shape:
            candidates: list[Expr] = [self.subject]
        else:
            candidates = [binding.field for binding in self.fields.values()]
        valid_names = [*self.fields, *self.definitions]
        for e in candidates:
            frame = e.coordinates.to_frame()
            if frame is not None and name in frame:
                return e, frame[name]
            valid_names += [] if frame is None else list(frame)
        raise build_unknown_name_error("name", name, dict.fromkeys(valid_names))

    def _evaluate_subscript(self, subject: object, index: ast.expr) -> object:
        if not isinstance(subject, Expr):
            return np.asarray(subject)[self._unbind_table().evaluate_node(index)]
        key = self._unbind_table(subject).evaluate_node(index)
        return subject.at(key) if isinstance(key, str) else subject[key]

    def _evaluate_call(self, name: str, args: list[ast.expr], keywords: dict[str, ast.expr]) -> object:
        functions: dict[str, Callable[..., object]] = {
            **ELEMENTWISE_FUNCTIONS,
            **FIELD_FUNCTIONS,
            "sum": partial(self._evaluate_aggregate, "sum"),
            "step": self._evaluate_step,
            "column": self._evaluate_column,
            "date": lambda text, /: convert_date_text(text, self.timezone),
        }
        if name == "mean" and keywords:  # with none, it is the mean over the whole domain
            functions[name] = partial(self._evaluate_aggregate, "mean")
        if name not in functions:
            raise build_unknown_name_error("function", name, functions)
        with prefix_errors(f"{name}()"):
            inspect.signature(functions[name]).bind(*args, **keywords)
            if name in ("step", "sum") or (name == "mean" and keywords):
                return functions[name](*args, **keywords)
            kwargs = {key: self.evaluate_node(node) for key, node in keywords.items()}
            if name not in FIELD_FUNCTIONS:
                return functions[name](*map(self.evaluate_node, args), **kwargs)
            e = self._evaluate_unindexed(args[0], "the first argument")
            return self._index_by_rows(FIELD_FUNCTIONS[name](e, *map(self.evaluate_node, args[1:]), **kwargs))

    def _evaluate_aggregate(
        self, method: str, node: ast.expr, /, *, weights: ast.expr | None = None, by: ast.expr | None = None
    ) -> Expr:
        """Evaluate ``sum`` or ``mean`` over the rows of the table or, with none, over the nodes."""
        if not isinstance(e := self.evaluate_node(node), Expr):
            raise ValueError(f"the first argument must contain a field, but is {ast.unparse(node)!r}.")
        scope, keys = replace(self, subject=e), list[str | pd.Series]()
        for key in by.elts if isinstance(by, ast.List) else [] if by is None else [by]:
            match key:
                case ast.Name(name) | ast.Constant(str(name)):
                    keys.append(self._resolve_group_key(name, e))
                case _:
                    raise ValueError("by takes the name of a column or a coordinate, or a list of them.")
        aggregate = e.sum if method == "sum" else e.mean
        return aggregate(None if weights is None else scope.evaluate_node(weights), keys or None)

    def _resolve_group_key(self, name: str, e: Expr) -> str | pd.Series:
        """Return the name of a coordinate of ``e``, or else a column of the table."""
        frame, axis = e.coordinates.to_frame(), self.get_axis_name(name, e)
        if frame is not None and axis in frame and (self.table is None or len(e.shape) > 1):
            return axis
        return name if self.table is None else self.table.read_complete_columns({name: "auto"})[name]

    def get_axis_name(self, column: str, e: Expr) -> str:
        """Return the coordinate of a field of ``e`` whose labels are in ``column``, or else ``column``."""
        names = (self.fields[name].get_axis_name(column) for name in e.fields if name in self.fields)
        return next((name for name in names if name != column), column)

    def _evaluate_step(self, /, **threshold_nodes: ast.expr) -> Expr:
        """Evaluate ``step(name=threshold)``, where the name is an axis of a field or a column of the table."""
        if len(threshold_nodes) != 1:
            raise ValueError("give one axis and the threshold on it, as in step(year=1898).")
        ((name, node),) = threshold_nodes.items()
        is_axis = any(name in binding.field.domain.coords for binding in self.fields.values())
        threshold = self._evaluate_threshold(name, node, is_axis)
        if self.table is None or is_axis:
            return step(self._index_by_rows(self._find_coordinate(name)[0]), **{name: threshold})
        # step() reads only the coordinates of its argument, so a zero expression carries the column.
        rows = self.table.read_complete_columns({name: "auto"})
        first_field = next(iter(self.fields.values())).field
        support = Coordinates((len(rows), *[1] * len(self.unindexed_axes)), point_table=rows)
        zeros = first_field.transform(sparse.csr_array((len(rows), first_field.size)), support)
        return step(zeros, **{name: threshold})

    def _evaluate_threshold(self, name: str, node: ast.expr, is_axis: bool) -> Any:
        """Evaluate ``node`` in ``step(name=node)``. A constant date on an axis of dates is a timestamp."""
        axis_scope = self._unbind_table() if is_axis else self
        (axis,) = axis_scope.iterate_signed_operands(ast.Call(ast.Name("column"), [ast.Constant(name)], []))
        operands = list(replace(self, term_counter=itertools.count()).iterate_signed_operands(node, -1))
        threshold = replace(self, timezone=axis.timezone).evaluate_node(node)
        text_operands = (
            [SignedOperand(repr(threshold), -1, is_date=True)] if isinstance(threshold, str) else []
        )
        check_date_operands([axis, *operands, *text_operands], is_comparison=True)
        if axis.is_date and isinstance(threshold, float) and any(operand.is_date for operand in operands):
            return pd.Timestamp(round(threshold * (1000 * SECONDS_PER_DAY)), unit="ms", tz=axis.timezone)
        return threshold


def _build_bounded_list(items: Iterable[object]) -> list[object]:
    """Collect ``items``, and stop as soon as they contain more than `MAX_NODES` values."""
    result, value_count = [], 0
    for item in items:
        result.append(item)
        if (value_count := value_count + _count_values(item)) > MAX_NODES:
            raise ValueError(f"the list exceeds the limit of {MAX_NODES:,} values. Use fewer arrays.")
    return result


def _count_values(value: object) -> int:
    return sum(map(_count_values, value)) if isinstance(value, list | tuple) else getattr(value, "size", 1)


def _apply_operator(operator_type: type[ast.AST], *operands: object) -> object:
    shapes = [(operand if isinstance(operand, Expr) else np.asarray(operand)).shape for operand in operands]
    has_expression = any(isinstance(operand, Expr) for operand in operands)
    # An expression combines with an operand of equal size by flat index, without broadcasting.
    is_broadcast = not has_expression or len(set(map(math.prod, shapes))) > 1
    axis_sizes = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    if is_broadcast and math.prod(map(max, axis_sizes)) > MAX_NODES:
        raise ValueError(f"shapes {shapes} broadcast to more than the limit of {MAX_NODES:,} values.")
    if operator_type in _ARITHMETIC_OPERATORS:
        return _ARITHMETIC_OPERATORS[operator_type](
            *(operand if isinstance(operand, Expr) else np.asarray(operand, float) for operand in operands)
        )
    if has_expression:
        raise ValueError(
            "only coordinates, columns and arrays can be compared. For a change point use step()."
        )
    return _BOOLEAN_OPERATORS[operator_type](*operands)
