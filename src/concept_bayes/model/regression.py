"""Regression terms, and the step function of a change point."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import sparse

from concept_bayes.domains import Labels
from concept_bayes.domains.dates import contains_dates, to_numbers
from concept_bayes.domains.label_matching import match_labels
from concept_bayes.domains.matrices import build_selection_matrix
from concept_bayes.domains.values import convert_coordinates, format_items, select_columns, to_column
from concept_bayes.linalg.operators import LinearMap
from concept_bayes.model.checks import as_finite_array
from concept_bayes.model.coordinates import Coordinates
from concept_bayes.model.expression import Expr, Operand, lift_function
from concept_bayes.model.field import STORED_LINEAR_ATTRIBUTES, Field, LinearExpr, LinearTerm
from concept_bayes.model.notation import format_coordinate, truncate_notation
from concept_bayes.model.numeric_arguments import as_aligned_expression
from concept_bayes.model.types import ArrayInput, TableInput
from concept_bayes.registry import register

_NUMERIC_DTYPES = ("integer", "integer-na", "floating", "mixed-integer-float", "decimal")  # of infer_dtype
_STEP_TOLERANCE = 8 * np.finfo(float).eps  # relative; a node at 0.1 * 3 counts as the change point 0.3


@register(
    "Regression",
    attributes=STORED_LINEAR_ATTRIBUTES | {name: name for name in ("coefficients", "levels", "intercept")},
)
class Regression(LinearExpr):
    """A design matrix times a field of coefficients, as `linear` returns it.

    Attributes
    ----------
    coefficients : Field
        A field on `Labels`, with one node for each column of the design matrix.
    levels : dict
        For each covariate, its categories with the reference first, or None if it is numeric.
    intercept : bool
        Whether the design matrix has a constant column.
    """

    coefficients: Field
    levels: dict[str, list[str] | None]
    intercept: bool

    def __init__(
        self, table: pd.DataFrame, levels: dict[str, list[str] | None], intercept: bool, name: str
    ) -> None:
        vars(self).update(levels=levels, intercept=intercept)
        column_names, design = self._build_design(table)
        vars(self)["coefficients"] = Field(name, Labels(column_names))
        product = self._build_product(design, table.index)
        super().__init__(product.terms, None, product.coordinates, notation=product.notation)

    def at(self, table: TableInput | None = None, /, **columns: ArrayInput) -> LinearExpr:  # type: ignore[override]
        """Evaluate the term at other values of the covariates, with the same coefficients and categories.

        Parameters
        ----------
        table : DataFrame or dict, optional
            A table with a column for each covariate.
        **columns : array_like
            The covariates by name, in place of ``table``.

        Returns
        -------
        Expr
            One value for each row.

        Examples
        --------
        >>> linear({"dose": [1.0, 2, 3]}, "dose").at(dose=[4.0, 5.0]).shape
        (2,)
        """
        frame = pd.DataFrame(columns if table is None else table)
        return self._build_product(self._build_design(frame)[1], frame.index)

    def _build_design(self, table: pd.DataFrame) -> tuple[list[str], sparse.csr_array]:
        """Return the column names and the design matrix, in treatment coding."""
        names = ["intercept"] if self.intercept else []
        blocks: list[np.ndarray | sparse.csr_array] = [np.ones((len(table), 1))] if self.intercept else []
        # Once the columns span a constant, each categorical covariate omits its reference category.
        omitted_count = int(self.intercept)
        for name, column in select_columns(table, list(self.levels)).items():
            if (levels := self.levels[name]) is None:
                names.append(name)
                blocks.append(as_finite_array(column, f"The covariate {name!r}")[:, None])
                continue
            codes = match_labels(pd.Index(levels), column.astype(object))
            if (codes < 0).any():
                raise ValueError(
                    f"The covariate {name!r} contains {format_items(np.asarray(column)[codes < 0][:1])}, which "
                    f"is missing or not among {format_items(levels)}. Fill or drop those rows."
                )
            names += [f"{name}[{level}]" for level in levels[omitted_count:]]
            blocks.append(build_selection_matrix(codes - omitted_count, len(levels) - omitted_count))
            omitted_count = 1
        if not names:
            raise ValueError("linear() needs an intercept or at least one column.")
        return names, sparse.hstack(list(map(sparse.csr_array, blocks)), format="csr")

    def _build_product(self, design: sparse.csr_array, row_index: pd.Index) -> LinearExpr:
        term = LinearTerm(self.coefficients, LinearMap.from_operator(design))
        notation = truncate_notation(f"linear({', '.join(map(str, self.levels)) or 'intercept'})")
        return LinearExpr(
            (term,), None, Coordinates(design.shape[:1]).with_row_index(row_index), notation=notation
        )


def linear(
    df: TableInput, columns: str | Sequence[str] = (), intercept: bool = True, *, name: str = "coef"
) -> Regression:
    """Build a regression term with one value for each row of a table.

    Parameters
    ----------
    df : DataFrame or dict
        The table of covariates.
    columns : str or sequence of str
        The columns to use. Text, boolean and categorical columns are coded against their first category.
    intercept : bool
        Whether to add a constant column, named "intercept".
    name : str
        The name of the field of coefficients in results.

    Returns
    -------
    Expr
        The term. Its attribute ``coefficients`` is a field, whose prior is flat unless the model has a concept
        such as ``near(term.coefficients, 0, sd=5)``. Its method ``at`` takes another table.

    Examples
    --------
    >>> term = linear(pd.DataFrame({"dose": [1.0, 2, 3], "arm": ["a", "b", "a"]}), ["dose", "arm"])
    >>> list(term.coefficients.domain.names)
    ['intercept', 'dose', 'arm[b]']
    """
    table = pd.DataFrame(df)
    covariates = select_columns(table, [columns] if isinstance(columns, str) else list(columns))
    if intercept and "intercept" in covariates:
        raise ValueError(
            "The column 'intercept' clashes with the intercept. Pass intercept=False, or rename it."
        )
    levels = {covariate: _find_levels(covariate, column) for covariate, column in covariates.items()}
    return Regression(table, levels, bool(intercept), name)


def _find_levels(name: str, column: pd.Series) -> list[str] | None:
    """The categories of a covariate, or None if it is numeric."""
    if not isinstance(column.dtype, pd.CategoricalDtype):
        dtype = pd.api.types.infer_dtype(column)
        if contains_dates(column.dropna()) or dtype.startswith("time"):
            raise TypeError(
                f"The covariate {name!r} contains dates or times. Convert it to a number, such as years since "
                "the start, or to categories with .astype('category')."
            )
        if dtype in _NUMERIC_DTYPES:
            return None
        numbers = pd.to_numeric(pd.Series(column.dropna().unique(), dtype=object), errors="coerce").astype(
            float
        )
        are_integer_codes = dtype == "string" and not (numbers % 1 > 0).any()
        if dtype != "boolean" and numbers.notna().mean() > 0.5 and not are_integer_codes:
            raise TypeError(
                f"The covariate {name!r} contains numbers as text, or mixed with text. Convert it with "
                "pandas.to_numeric, or to categories with .astype('category')."
            )
    return [str(level) for level in pd.Categorical(column).remove_unused_categories().categories]


def step(expression: Expr, /, **change: Operand) -> Expr:
    """Build a step function: 0 up to and including a change point on one axis, and 1 after it.

    Parameters
    ----------
    expression : Expr
        The expression, usually a field, at whose coordinates the step function is evaluated.
    **change : number, date, array_like or Param
        One keyword: the name of an axis of numbers or dates, and the change point on it. On an axis of dates,
        a number or a parameter counts days since 1970.

    Returns
    -------
    Expr
        An expression with the shape of ``expression`` that depends on no field.

    Examples
    --------
    >>> import concept_bayes as cb, numpyro.distributions as dist
    >>> h = cb.Field("h", cb.Grid(year=(1871, 1970, 100)))
    >>> step(h, year=cb.Param("change", dist.DiscreteUniform(1871, 1969))).shape
    (100,)
    """
    if len(change) != 1 or not isinstance(expression, Expr):
        raise TypeError("step() takes an expression, then an axis and the point on it: step(h, year=1898).")
    ((axis, point),) = change.items()
    coordinates, subject = expression.coordinates, "The point of step()"
    frame = coordinates.to_frame()
    if frame is None or axis not in frame or frame[axis].dtype.kind not in "iufM":
        raise ValueError(
            f"The expression has no coordinate {axis!r} of numbers or dates. Name one that it has."
        )
    column = to_column(frame[axis])
    point_text = "array" if np.iterable(point) and not isinstance(point, str) else format_coordinate(point)
    if not isinstance(point, Expr | jax.core.Tracer):
        aligned = coordinates.align_labels(point, subject)
        converted = convert_coordinates(aligned, column, f"step() along {axis!r}")
        point = to_numbers(converted).reshape(np.shape(aligned))
    positions = to_numbers(column).reshape(coordinates.shape)
    positions = positions - _STEP_TOLERANCE * np.abs(positions).max(initial=0)
    threshold = as_aligned_expression(point, coordinates, subject)
    is_after = lift_function(jnp.greater, positions, threshold, coordinates=coordinates)
    return is_after.with_notation(f"step({axis}={point_text})")
