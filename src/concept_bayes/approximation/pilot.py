"""The entry point of `approximation`: the pilot approximation of a posterior, over all its configurations."""

from concept_bayes.approximation.label_fit import fit_labels
from concept_bayes.approximation.mode_approximation import ModeApproximation, select_dominant_approximation
from concept_bayes.approximation.mode_fit import ModeFitter
from concept_bayes.approximation.potts import PottsModel
from concept_bayes.lowering.rounding_checks import check_data_resolution, check_log_density
from concept_bayes.progress import report_progress


def fit_pilot(fitter: ModeFitter) -> tuple[list[ModeApproximation], PottsModel | None]:
    """One approximation for each configuration and mode of the fields.

    If the configurations are too many to enumerate, the result is one approximation and a Potts model of the labels.
    Raises `PilotBudgetError` if the fit cannot finish within ``fitter.budget``.
    """
    report_progress("searching for modes")
    with fitter.budget.activate():
        if fitter.target.configurations is not None:
            approximations, potts = fitter.fit_all_configurations(), None
        else:
            approximation, potts = fit_labels(fitter)
            approximations = [approximation]
    check_fit_resolution(select_dominant_approximation(approximations))
    return approximations, potts


def check_fit_resolution(approximation: ModeApproximation) -> None:
    """Refuse a model whose log density or data float64 cannot resolve at the mode of ``approximation``."""
    target, mode = approximation.conditional.target, approximation.laplace_approximations[0]
    check_log_density(target.ir, mode.log_density)
    check_data_resolution(target.ir, target.evaluate_parameters(mode.center).term_values.params)
