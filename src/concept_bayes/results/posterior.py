"""The public facade of a result. Each method delegates to the module that implements it."""

from __future__ import annotations  # inspect.signature must not evaluate the names that are imported lazily

from collections.abc import Mapping
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from concept_bayes.model.expression import Expr
from concept_bayes.results import (
    branches,
    display,
    export,
    groups,
    loo,
    predictive,
    selection,
    summary,
    tables,
)
from concept_bayes.results.approximation import label_output
from concept_bayes.results.branches import BranchCondition
from concept_bayes.results.diagnosis_types import Diagnosis
from concept_bayes.results.loo import DEFAULT_SECONDS
from concept_bayes.results.persistence import SavedResult, write_result
from concept_bayes.results.posterior_data import PosteriorData
from concept_bayes.results.tables import Quantity

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from concept_bayes.results.arviz_api import ELPDDataLOO
    from concept_bayes.results.plots.options import Center


class Posterior(PosteriorData):
    """The draws of a model, with their summaries, diagnostics, predictions, plots and files.

    `sample`, `sample_prior` and `load` return one.

    Attributes
    ----------
    model : Concept
        The model as the user wrote it.
    fields : dict of str to Field
        The fields by name, from which expressions can be built.
    info : dict
        JSON values: the plan, seed, library versions, data hashes, dropped rows and default priors.
    idata, tree : xarray.DataTree
        The result for ArviZ, with and without the groups that must be computed.
    weights : dict of str to numpy.ndarray
        The equivalent weight of each concept that is given by its sd, with shape (chain, draw).
    log_evidence : Estimate
        log p(data | model), as a float with an ``.error``. Computed on first use.
    run : Run
        The draws as plain arrays.
    catalog : Catalog
        The model with its default priors, and its parts by name.

    Examples
    --------
    >>> import concept_bayes as cb
    >>> h = cb.Field("h", cb.Grid(x=(0, 1, 5)))
    >>> post = cb.sample(cb.near(h, 0, sd=1) & cb.observe(h[:2], [1.0, 2.0], sd=0.1), seed=0, progress=False)
    >>> post.diagnose().ok, post.draws(h).shape
    (True, (4, 1000, 5))
    >>> post.table(h[:2])["mean"].round(1).tolist()
    [1.0, 2.0]
    >>> post.excursion(h, above=0.5)["in_set"].tolist()
    [True, True, False, False, False]
    >>> post.predict().shape
    (4, 1000, 2)
    """

    @cached_property
    def idata(self) -> xr.DataTree:
        """The result for ArviZ, with log_likelihood, log_prior and posterior_predictive if they are small."""
        return groups.add_small_groups(self, self.tree)

    def arviz(self, *names: str) -> xr.DataTree:
        """Return `idata` with further computed groups, regardless of their size.

        Parameters
        ----------
        *names : {"log_likelihood", "log_prior", "posterior_predictive", "prior_predictive"}
            The groups to add. By default, all that apply to the model.

        Returns
        -------
        xarray.DataTree
        """
        return groups.add_named_groups(self, self.idata, names)

    def summary(self, prob: float = 0.95) -> pd.DataFrame:
        """Summarize the parameters, equivalent weights, fields on `Labels` and branch probabilities.

        Parameters
        ----------
        prob : float
            The probability of the equal-tailed interval.

        Returns
        -------
        pandas.DataFrame
            The columns mean, sd, lower, upper, mcse, ess_bulk, ess_tail and r_hat. Constant rows are omitted.
        """
        return label_output(summary.build_summary(self.catalog, self.run, self.weights, prob), self.run)

    def diagnose(self) -> Diagnosis:
        """Check the convergence, the sampler's statistics and the resolution of the model.

        Returns
        -------
        Diagnosis
            ``.ok`` is true if all checks pass. ``.problems`` has the location and a remedy of each failure.
        """
        return self.diagnosis

    def probabilities(self, name: str | None = None, given: BranchCondition | None = None) -> pd.Series:
        """Estimate the probability of each branch of an OR, conditional on reaching that OR.

        Parameters
        ----------
        name : str, optional
            The name of the OR. By default, all ORs.
        given : dict, optional
            Condition on these branches: ``{"object": "tree"}`` maps the name of an OR to a label.

        Returns
        -------
        pandas.Series
            Indexed by label or, for several ORs, by OR and label. ``.attrs["mcse"]`` has the Monte Carlo
            standard errors.

        Examples
        --------
        >>> import concept_bayes as cb
        >>> h = cb.Field("h", cb.Grid(x=3))
        >>> prior = cb.either({"low": cb.near(h, 0, sd=1), "high": cb.near(h, 5, sd=1)}, name="level")
        >>> post = cb.sample(prior & cb.observe(h, [4.0, 5.0, 6.0], sd=0.5), seed=0, progress=False)
        >>> post.probabilities("level").round(3).to_dict()
        {'low': 0.0, 'high': 1.0}
        """
        return label_output(
            branches.compute_branch_probabilities(self.catalog, self.run, name, given), self.run
        )

    def branches(self, name: str | None = None, given: BranchCondition | None = None) -> pd.DataFrame:
        """Tabulate the prior and the posterior probability of each branch.

        Parameters
        ----------
        name : str, optional
            The name of an OR. By default, all ORs.
        given : dict, optional
            Condition on these branches, as in `probabilities`.

        Returns
        -------
        pandas.DataFrame
            The columns prior, probability and mcse, indexed by OR and label.
        """
        return label_output(branches.build_branch_table(self.catalog, self.run, name, given), self.run)

    def draws(self, e: Expr | str | None = None, given: BranchCondition | None = None) -> xr.DataArray:
        """Evaluate an expression at each draw whose fields were kept.

        Parameters
        ----------
        e : Expr or str, optional
            An expression, or the name of a field, a parameter or an OR. By default, the largest field.
        given : dict, optional
            Use only the draws in these branches, as in `probabilities`.

        Returns
        -------
        xarray.DataArray
            Dimensions (chain, draw, ...), with the coordinates of ``e``. For an OR, the labels.
        """
        return label_output(selection.build_draws_array(self.catalog, self.run, e, given), self.run)

    def predict(
        self,
        e: Expr | str | None = None,
        like: str | None = None,
        given: BranchCondition | None = None,
        **arguments: Expr | ArrayLike,
    ) -> xr.DataArray:
        """Draw from the posterior predictive distribution.

        Parameters
        ----------
        e : Expr or str, optional
            The predictor. By default that of the data set, including the rows with missing values.
        like : str, optional
            The name of the data set whose family and noise to use. By default the only one, or else "obs".
        given : dict, optional
            Use only the draws in these branches, as in `probabilities`.
        **arguments : Expr or array_like
            ``sd``, ``exposure`` or ``trials`` for the rows of ``e``. Required if the data set has one per row.

        Returns
        -------
        xarray.DataArray
            Dimensions (chain, draw, ...).
        """
        return label_output(predictive.predict(self.catalog, self.run, e, like, given, arguments), self.run)

    def table(
        self,
        e: Quantity | None = None,
        prob: float = 0.95,
        above: ArrayLike | None = None,
        given: BranchCondition | None = None,
        simultaneous: bool = False,
        below: ArrayLike | None = None,
    ) -> pd.DataFrame:
        """Tabulate the marginal posterior of each value of an expression.

        Parameters
        ----------
        e : Expr, str or xarray.DataArray, optional
            An expression, the name of a field or a parameter, or the output of `draws` or `predict`.
            By default, the largest field.
        prob : float
            The probability of the equal-tailed interval.
        above, below : float or array_like, optional
            Add the column p_above or p_below, the probability of lying above or below this level.
        given : dict, optional
            Use only the draws in these branches, as in `probabilities`.
        simultaneous : bool
            Widen the intervals to a band that contains all values jointly with probability ``prob``.

        Returns
        -------
        pandas.DataFrame
            One row per value: its coordinates, mean, sd, lower and upper.
        """
        levels = tables.collect_levels(above, below)
        table = tables.build_marginal_table(self.catalog, self.run, e, prob, levels, given, simultaneous)
        return label_output(table, self.run)

    def excursion(
        self,
        e: Quantity | None = None,
        above: ArrayLike | None = None,
        below: ArrayLike | None = None,
        prob: float = 0.95,
        given: BranchCondition | None = None,
    ) -> pd.DataFrame:
        """Find the excursion set (Bolin and Lindgren, 2015): values that *jointly* lie beyond a level.

        Parameters
        ----------
        e : Expr, str or xarray.DataArray, optional
            As in `table`.
        above, below : float or array_like
            The level. Give exactly one of the two.
        prob : float
            The joint probability of the set, and the probability of the marginal intervals.
        given : dict, optional
            Use only the draws in these branches, as in `probabilities`.

        Returns
        -------
        pandas.DataFrame
            The columns of `table`, with in_set, which marks the set, and excursion, the greatest ``prob`` at
            which a value is in the set.
        """
        levels = tables.collect_levels(above, below)
        table = tables.build_excursion_table(self.catalog, self.run, e, prob, levels, given)
        return label_output(table, self.run)

    def loo(self, name: str | None = None, seconds: float = DEFAULT_SECONDS) -> ELPDDataLOO:
        """Cross-validate a data set by leaving out one value at a time.

        Gaussian fields are integrated out in closed form. Other models use Pareto-smoothed importance
        sampling (Vehtari, Gelman and Gabry, 2017).

        Parameters
        ----------
        name : str, optional
            The name of the data set. Required if the model has several.
        seconds : float
            The approximate computing budget. A larger one gives more precision on large models.

        Returns
        -------
        arviz.ELPDDataLOO
            With three further attributes: ``predictions`` (a table with a row per value), ``rmse`` and
            ``method``.

        Examples
        --------
        >>> import concept_bayes as cb
        >>> h = cb.Field("h", cb.Grid(x=5))
        >>> model = cb.smooth(h, order=1, weight=1) & cb.observe(h, [0.0, 1, 2, 3, 4], sd=0.001)
        >>> cb.sample(model, seed=0, progress=False).loo().predictions["mean"].round(2).tolist()
        [1.0, 1.0, 2.0, 3.0, 3.0]
        """
        return loo.build_elpd_data(self, name, seconds)

    def plot(
        self,
        e: Quantity | None = None,
        *,
        given: BranchCondition | None = None,
        geometry: object = None,
        mask: object = None,
        outline: object = None,
        by: str | None = None,
        prob: float | None = None,
        above: ArrayLike | None = None,
        below: ArrayLike | None = None,
        simultaneous: bool = False,
        excursion: bool = False,
        x: str | None = None,
        y: str | None = None,
        panels: str | None = None,
        center: Center = "auto",
        title: str | None = None,
        figure: Figure | None = None,
    ) -> Figure:
        """Plot the result, or one quantity of it. An option that would have no effect raises ValueError.

        Parameters
        ----------
        e : Expr, str or xarray.DataArray, optional
            An expression, the name of a field, a parameter or an OR, or the output of `predict`. By default:
            the fit to each data set on the scale of the data, each field, and the branch probabilities.
        given : dict, optional
            Use only the draws in these branches, as in `probabilities`.
        geometry : GeoDataFrame, GeoJSON dict, or list or dict of shapes, optional
            The area of each label, for a choropleth. Any column that contains the labels identifies them.
        mask, outline : shapely geometry, GeoDataFrame or GeoJSON dict, optional
            Polygons outside which a map is blank, and polygons or lines to draw on it, in its coordinates. The
            default mask of a `Mesh` is its boundary.
        by : str, optional
            The name of an OR. The posterior conditional on each of its branches is plotted.
        prob : float, optional
            The probability of bands and intervals, 0.95 by default. If given, maps add the interval's bounds.
        above, below : float or array_like, optional
            Add a plot of the probability that ``e``, by default the largest field, lies beyond this level.
        simultaneous : bool
            Add the band that contains all values of ``e`` jointly.
        excursion : bool
            Add the excursion set of the level ``above`` or ``below``, at probability ``prob``.
        x, y : str, optional
            The names of the horizontal and the vertical coordinate of a map.
        panels : str, optional
            A third coordinate, of whose values up to 12 get a map each. A `Product` has such panels by default.
        center : float, None or "auto"
            The center of a diverging color scale, or a reference line where there is no color scale.
            "auto" is 1 for a relative risk, and otherwise None.
        title : str, optional
            Replaces the default title.
        figure : matplotlib.figure.Figure, optional
            An empty figure to draw in, such as ``plt.figure()``. By default pyplot is not involved.

        Returns
        -------
        matplotlib.figure.Figure

        Examples
        --------
        >>> import concept_bayes as cb
        >>> h = cb.Field("h", cb.Grid(x=(0, 1, 20)))
        >>> model = cb.smooth(h, sd=1) & cb.observe(h.at(x=[0.1, 0.5, 0.9]), [1.0, 3, 2], sd=0.2)
        >>> cb.sample(model, seed=0, progress=False).plot().axes[0].get_xlabel()
        'x'
        """
        from concept_bayes.results.plots.dispatch import plot_posterior  # defers the import of Matplotlib
        from concept_bayes.results.plots.options import build_options

        options = build_options(self.fields, geometry, prob, x, y, center, panels, mask, outline)
        levels = tables.collect_levels(above, below)
        return plot_posterior(self, e, given, by, options, levels, simultaneous, excursion, title, figure)

    def report(
        self,
        path: str | PathLike[str],
        title: str | None = None,
        show: Mapping[str, Quantity | Figure] | None = None,
        geometry: object = None,
        *,
        mask: object = None,
        outline: object = None,
    ) -> Path:
        """Write the diagnosis, the model, the results and the checks as one self-contained HTML file.

        Parameters
        ----------
        path : str or path-like
            The output file. An earlier report is replaced; any other existing file is refused.
        title : str, optional
            Replaces the default title.
        show : dict, optional
            Further figures by caption. Each is anything that `plot` takes as ``e``, or a Matplotlib figure.
        geometry, mask, outline : optional
            As in `plot`. Each is refused unless it applies to a field or to an item of ``show``.

        Returns
        -------
        pathlib.Path
        """
        from concept_bayes.results.report.page import write_report  # defers the import of Matplotlib

        return write_report(self, path, title=title, show=show, geometry=geometry, mask=mask, outline=outline)

    def export(self, folder: str | PathLike[str], overwrite: bool = False, prob: float = 0.95) -> list[Path]:
        """Write summary.csv, one CSV file per field, and probabilities.csv if the model has an OR.

        Parameters
        ----------
        folder : str or path-like
            The output directory, which is created if necessary.
        overwrite : bool
            Whether to replace existing files.
        prob : float
            The probability of the equal-tailed intervals.

        Returns
        -------
        list of pathlib.Path
        """
        return export.export_tables(self, folder, overwrite, prob)

    def save(self, path: str | PathLike[str], overwrite: bool = False) -> Path:
        """Write the model and the draws as a NetCDF file, which `load` and ArviZ open.

        Parameters
        ----------
        path : str or path-like
            The output file.
        overwrite : bool
            Whether to replace an existing file.

        Returns
        -------
        pathlib.Path
        """
        evidence = vars(self).get(
            "log_evidence"
        )  # the file gets the cached values, but none is computed for it
        log_evidence = None if evidence is None else (float(evidence), evidence.error)
        saved = SavedResult(self.catalog, self.run, self.info, self.weights, log_evidence)
        return write_result(saved, vars(self).get("idata", self.tree), path, overwrite)

    def __repr__(self) -> str:
        return display.format_text(self)

    def _repr_html_(self) -> str:
        return display.format_html(self)
