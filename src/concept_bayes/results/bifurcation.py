"""The result of a sweep over a temperature, and its bifurcation diagram."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from concept_bayes.inference.modes import Mode

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, FigureBase

_PANEL_HEIGHT = 2.2  # in inches
_MIN_MEAN_SD_FRACTION = (
    0.5  # of the sd among the minima, which the mean of a field must have to distinguish them
)
_LOG_AXIS_RATIO = 30  # of the largest temperature to the smallest, above which their axis is logarithmic


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """The local minima and the branch probabilities of a model at each of several temperatures.

    Attributes
    ----------
    over : {"beta", "beta_f"}
        The name of the temperature that varies.
    values : numpy.ndarray
        Its values, in the order that they were given.
    modes : list of list of Mode
        The minima at each value, in order of increasing energy.
    probabilities : pandas.DataFrame
        One row for each value and branch, with the columns ``over``, or, label, probability, error and method.

    Examples
    --------
    >>> import concept_bayes as cb
    >>> h = cb.Field("h", cb.Grid(x=1))
    >>> model = (cb.near(h, -1, weight=1) | cb.near(h, 1, weight=1)) & cb.observe(h, [0.1], sd=1)
    >>> cb.sweep(model, beta=[1, 4]).table[["beta", "minimum", "mean(h)"]].round(2)
       beta  minimum  mean(h)
    0   1.0        0     0.10
    1   4.0        0     0.54
    2   4.0        1    -0.42
    """

    over: str
    values: np.ndarray
    modes: list[list[Mode]]
    probabilities: pd.DataFrame

    @cached_property
    def _stacked_fields(self) -> list[np.ndarray]:
        """For each temperature, a row with all field values at each minimum."""
        return [
            np.array([np.concatenate([field.ravel() for field in mode.values.values()]) for mode in modes])
            for modes in self.modes
        ]

    @cached_property
    def _track_ids(self) -> dict[int, np.ndarray]:
        """By the index of the temperature, an identifier of each minimum that its match at the next one inherits."""
        order = np.argsort(self.values).tolist()
        track_count = len(self.modes[order[0]])
        track_ids = {order[0]: np.arange(track_count)}
        for previous, current in pairwise(order):
            sources, matches = linear_sum_assignment(
                cdist(self._stacked_fields[previous], self._stacked_fields[current])
            )
            track_ids[current] = ids = np.full(len(self.modes[current]), -1)
            ids[matches] = track_ids[previous][sources]
            unmatched = np.flatnonzero(ids < 0)
            ids[unmatched] = track_count + np.arange(len(unmatched))
            track_count += len(unmatched)
        return track_ids

    @cached_property
    def table(self) -> pd.DataFrame:
        """One row for each minimum at each temperature.

        The columns are the temperature; ``minimum``, the rank by energy; ``track``, which identifies a minimum across
        temperatures; ``energy``; the mean of each field; and the branch probabilities at that temperature, with their
        largest ``error``.
        """
        rows = []
        for index, (value, modes) in enumerate(zip(self.values, self.modes, strict=True)):
            branches = self.probabilities[self.probabilities[self.over] == value]
            branch_columns = {
                f"P({name}={label})": probability
                for name, label, probability in branches[["or", "label", "probability"]].to_numpy()
            }
            branch_columns |= {"error": branches["error"].max()} if len(branches) else {}
            for rank, (mode, track) in enumerate(zip(modes, self._track_ids[index], strict=True)):
                mode_columns = {self.over: value, "minimum": rank, "track": track, "energy": mode.energy}
                means = {f"mean({name})": field.mean() for name, field in mode.values.items()}
                rows.append(mode_columns | means | branch_columns)
        return pd.DataFrame(rows)

    def _compute_order_parameter(self) -> tuple[str, np.ndarray]:
        """An axis label, and for each minimum the first field's mean or else the first principal component."""
        stacked, (name, field) = np.vstack(self._stacked_fields), next(iter(self.modes[0][0].values.items()))
        means, centered = self.table[f"mean({name})"].to_numpy(), stacked - stacked.mean(0)
        if means.std() >= _MIN_MEAN_SD_FRACTION * centered.std() or not centered.any():
            return (name if field.size == 1 else f"mean of {name}"), means
        component = np.linalg.svd(centered, full_matrices=False)[2][0]
        return "first principal component", centered @ component / np.sqrt(len(component))

    def plot(self) -> Figure:
        """Draw the bifurcation diagram.

        Returns
        -------
        matplotlib.figure.Figure
            Panels with the positions of the minima, their energies above the lowest, and any branch probabilities.
        """
        from concept_bayes.results.plots.figure import FigureBlock, compose_figure

        return compose_figure(
            [FigureBlock("Minima against temperature", _PANEL_HEIGHT * self._panel_count, self._draw)]
        )

    @property
    def _panel_count(self) -> int:
        return 3 if len(self.probabilities) else 2

    def _draw(self, figure: FigureBase) -> None:
        panels = figure.subplots(self._panel_count, 1, sharex=True, squeeze=False)[:, 0]
        label, positions = self._compute_order_parameter()
        energy_gaps = self.table["energy"] - self.table.groupby(self.over)["energy"].transform("min")
        frame = self.table.assign(position=positions, energy_gap=energy_gaps).sort_values(self.over)
        for panel, column in zip(panels[:2], ("position", "energy_gap"), strict=True):
            for _, track in frame.groupby("track"):
                (line,) = panel.plot(
                    self.over, column, "o-", data=track, markersize=4, markerfacecolor="white"
                )
                lowest = track[track["minimum"] == 0]
                panel.plot(lowest[self.over], lowest[column], "o", markersize=4, color=line.get_color())
        panels[0].set_title("Minima (filled: the lowest)")
        panels[0].set_ylabel(label, parse_math=False)
        panels[1].set(title="Energy above the lowest minimum", ylabel="ΔE")
        if len(self.probabilities):
            self._draw_probabilities(panels[2])
        panels[-1].set_xlabel("β" if self.over == "beta" else r"$\beta_F$")
        panels[-1].set_xscale("log" if self.values.max() > _LOG_AXIS_RATIO * self.values.min() else "linear")

    def _draw_probabilities(self, panel: Axes) -> None:
        from concept_bayes.results.plots.figure import COLORS

        branches = self.probabilities.groupby(["or", "label"], sort=False)
        colors = np.roll(COLORS, -2)  # the first two usually denote tracks in the other panels
        for ((name, label), unsorted_rows), color in zip(branches, colors, strict=False):
            rows = unsorted_rows.sort_values(self.over)
            x, y, margins = rows[self.over], rows["probability"], 2 * rows["error"]
            panel.plot(x, y, ".-", color=color, label=f"{name} = {label}")
            panel.fill_between(x, y - margins, y + margins, color=color, alpha=0.2, linewidth=0)
        suffix = f", the first {len(colors)} of {branches.ngroups}" if branches.ngroups > len(colors) else ""
        panel.set(title=f"Branch probabilities{suffix}", ylabel="probability", ylim=(-0.03, 1.03))
        for text in panel.legend(ncols=4).get_texts():
            text.set_parse_math(False)

    def __repr__(self) -> str:
        return f"Sweep over {len(self.values)} values of {self.over}\n{self.table}"
