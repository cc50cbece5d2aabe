"""The result types of `Posterior.diagnose`."""

from dataclasses import dataclass, field
from html import escape

import xarray as xr


@dataclass(frozen=True)
class Finding:
    """One failed check.

    Attributes
    ----------
    check : str
        The identifier of the check: "chains", "draws", "finite", "stuck", "r_hat", "ess_bulk", "ess_tail",
        "or", "divergences", "tree_depth", "bfmi", "factorisations", "solves", "resolution", "noise",
        "search", "pareto_k", "approximation", "integration" or "engine".
    what : str
        The failure, with the measured value and its limit.
    where : str
        The parameter, field, OR or chain, with the user's names and coordinates.
    advice : str
        A remedy.
    """

    check: str
    what: str
    where: str
    advice: str

    def __str__(self) -> str:
        return f"{self.where}: {self.what} {self.advice}".strip()


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis:
    """The outcome of all checks of a run. Its truth value is `ok`.

    Attributes
    ----------
    problems : list of Finding
        The failed checks.
    notes : list of str
        Remarks that do not fail the run.
    maps : dict of str to xarray.Dataset
        For each field, ``r_hat``, ``ess_bulk`` and ``ess_tail`` at each node; NaN at constant nodes. Empty if
        the draws are independent.
    figures : dict of str to float
        The worst ``r_hat``, ``ess_bulk``, ``ess_tail``, ``divergences`` and ``bfmi``, as far as they apply.

    Examples
    --------
    >>> import concept_bayes as cb
    >>> prior = cb.near(cb.Field("h", cb.Grid(x=3)), 0, sd=1)
    >>> diagnosis = cb.sample_prior(prior, num_chains=1, progress=False).diagnose()
    >>> diagnosis.ok, [problem.advice for problem in diagnosis.problems]
    (False, ['Use num_chains=4.'])
    """

    problems: list[Finding]
    notes: list[str] = field(default_factory=list)
    maps: dict[str, xr.Dataset] = field(default_factory=dict)
    figures: dict[str, float] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """Whether every check passed."""
        return not self.problems

    @property
    def headline(self) -> str:
        """The outcome in one sentence."""
        if self.ok:
            return "The run passed all checks."
        count = len(self.problems)
        return f"Do not rely on this run: {count} check{'s' * (count > 1)} failed."

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        problems = (f"- {problem}" for problem in self.problems)
        return "\n".join([self.headline, *problems, *(f"Note: {note}" for note in self.notes)])

    def _repr_html_(self) -> str:
        items = [
            f"<li><b>{escape(problem.where)}</b>: {escape(problem.what)} {escape(problem.advice)}</li>"
            for problem in self.problems
        ]
        items += [f"<li>Note: {escape(note)}</li>" for note in self.notes]
        return f"<p><b>{self.headline}</b></p><ul>{''.join(items)}</ul>"
