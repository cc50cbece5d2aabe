"""The four space-time interactions of Knorr-Held (2000), on lung cancer in Ohio."""

import numpy as np
import pandas as pd
import pytest

import concept_bayes as cb


def build_interaction(kind, graph, years):
    """The field, with zero sums that span the null space of its prior; and that prior."""
    axes = {"I": False, "II": "year", "III": "node", "IV": ["node", "year"]}[kind]
    field = cb.Field("interaction", cb.Product(graph, years), sum_to_zero=axes)
    sd = cb.Param("interaction_sd", cb.pc_sd(0.5))
    if kind == "I":
        return field, cb.near(field, 0, sd=sd)
    if kind == "IV":
        return field, cb.car(field, alpha=1, sd=sd, kronecker=cb.RandomWalk("year"))
    return field, cb.smooth(field, order=1, axis=axes, sd=sd)


def build_model(kind, directory):
    counts = pd.read_csv(directory / "counts.csv")
    graph = cb.Graph(pd.read_csv(directory / "edges.csv"), nodes=counts["county"].unique())
    years = cb.Grid(year=(1968, 1988, 21))
    area, trend = cb.Field("area", graph), cb.Field("trend", years)
    interaction, prior = build_interaction(kind, graph, years)
    rho = cb.Param("rho", cb.pc_bym2(graph, 0.5, 2 / 3))
    prior &= cb.bym2(area, sd=cb.Param("area_sd", cb.pc_sd(1.0)), rho=rho, template=0)
    prior &= cb.smooth(trend, order=1, sd=cb.Param("trend_sd", cb.pc_sd(1.0)))
    rows = counts[["county", "year"]].rename(columns={"county": "node"})
    log_risk = interaction.at(rows) + area.at(rows) + trend.at(rows)
    return prior & cb.observe(log_risk, counts["y"], family="poisson", exposure=counts["E"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Leave-one-out is unreliable")  # for under 1% of the counts
def test_interactions_with_temporal_structure_predict_best(shared_data):
    scores = {}
    for kind in ("I", "II", "III", "IV"):
        post = cb.sample(build_model(kind, shared_data("ohio_lung")), num_samples=500, progress=False)
        assert post.diagnose().ok
        for axis in post.fields["interaction"].sum_to_zero or ():
            assert np.abs(post.draws("interaction").sum(axis)).max() < 1e-4
        scores[kind] = post.loo().predictions["elpd"].to_numpy()
    for structured, independent in [("II", "I"), ("IV", "III")]:
        differences = scores[structured] - scores[independent]
        assert differences.sum() > 2 * differences.std() * np.sqrt(len(differences))
