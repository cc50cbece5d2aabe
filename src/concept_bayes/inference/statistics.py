"""The kernels' statistics as arrays, under the names of ``idata.sample_stats``."""

from collections.abc import Collection, Sequence

import numpy as np

from concept_bayes.mcmc.hmc import MAX_TREE_DEPTH, Trajectory
from concept_bayes.mcmc.kernel import SolveInfo, StepInfo

TRAJECTORY_STATISTICS = (
    "acceptance_rate",
    "diverging",
    "energy",
    "n_steps",
    "reached_max_treedepth",
    "step_size",
    "tree_depth",
)
"""The statistics that describe the last Hamiltonian trajectory of an iteration."""

SURROGATE_NOTE = (
    "The energy, divergences and tree depths describe NUTS on a surrogate of the parameters' posterior, not on the "
    "posterior itself. Each proposal is tested against the exact posterior; sample_stats.accepted has that probability."
)


def has_surrogate_statistics(kernels: Collection[str]) -> bool:
    """Whether the `TRAJECTORY_STATISTICS` of a plan with these ``kernels`` describe a surrogate."""
    return "surrogate_nuts" in kernels and not {"field_nuts", "numpyro_nuts"} & set(kernels)


def stack_step_statistics(infos: Sequence[StepInfo]) -> dict[str, np.ndarray]:
    """One array for each statistic that the kernel reports."""
    columns = dict(zip(StepInfo._fields, zip(*infos, strict=True), strict=True))
    first = infos[0]
    stats = {
        "failed_factorisations": np.array(columns["failed_factorization_count"]),
        "nonfinite_proposals": np.array(columns["nonfinite_count"]),
    }
    if first.parameter_acceptance is not None:
        stats["accepted"] = np.array(columns["parameter_acceptance"], float)
    if first.label_acceptance is not None:
        stats["labels_accepted"] = np.array(columns["label_acceptance"], float)
    if first.thinning_factor is not None:
        stats["thinning_factor"] = np.array(columns["thinning_factor"])
    if first.solve is not None:
        stats |= stack_solve_statistics(columns["solve"])
    if first.trajectory is not None:
        values = dict(zip(Trajectory._fields, zip(*columns["trajectory"], strict=True), strict=True))
        stats |= {name: np.array(values[name], float) for name in ("energy", "acceptance_rate", "step_size")}
        stats |= {name: np.array(values[name], int) for name in ("n_steps", "tree_depth")}
        stats["reached_max_treedepth"] = (stats["tree_depth"] >= MAX_TREE_DEPTH) | np.array(
            columns["max_depth_count"], bool
        )
        stats["diverging"] = np.array(values["diverging"], bool) | np.array(columns["divergence_count"], bool)
        stats["irreversible_steps"] = np.array(columns["irreversible_count"])
    return stats


def stack_solve_statistics(solves: Sequence[SolveInfo]) -> dict[str, np.ndarray]:
    iteration_counts, is_converged = np.array(solves, int).T
    return {"unconverged_solves": 1 - is_converged, "solver_iterations": iteration_counts}
