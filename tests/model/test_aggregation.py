"""`Expr.sum` and `Expr.mean`, against pandas."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from exact_gaussians import evaluate_once

import concept_bayes as cb
from concept_bayes.model.field import LinearExpr

RNG = np.random.default_rng(0)
FIELD = cb.Field("h", cb.Grid(x=4, year=(2001, 2003, 3)))
VALUES = RNG.normal(size=(4, 3))
CELLS = pd.DataFrame(
    {
        "x": RNG.integers(4, size=20),
        "year": RNG.integers(2001, 2004, size=20),
        "area": RNG.uniform(1, 2, 20),
        "zone": RNG.choice(["west", "east"], 20),
    },
    index=[f"cell {index}" for index in range(20)],
)
SHUFFLED = CELLS.sample(frac=1, random_state=0)


@pytest.mark.parametrize("method", ["sum", "mean"])
@pytest.mark.parametrize("is_linear", [True, False])
@pytest.mark.parametrize(
    ("by", "keys"),
    [
        ("year", ["year"]),
        (SHUFFLED["zone"], ["zone"]),
        (SHUFFLED[["zone", "year"]], ["zone", "year"]),
        (["year", SHUFFLED["zone"]], ["year", "zone"]),
    ],
)
def test_groups_match_pandas_and_align_by_label(method, is_linear, by, keys):
    e, values = FIELD.at(CELLS), VALUES[CELLS["x"], CELLS["year"] - 2001]
    if not is_linear:
        e, values = cb.apply(jnp.exp, e), np.exp(values)
    sums = CELLS.assign(total=values * CELLS["area"]).groupby(keys)[["total", "area"]].sum()
    expected = sums["total"] / (sums["area"] if method == "mean" else 1)
    result = getattr(e, method)(weights=SHUFFLED["area"], by=by)
    assert isinstance(result, LinearExpr) == is_linear
    np.testing.assert_allclose(evaluate_once(result, {"h": VALUES}), expected)
    assert result.coordinates.to_frame().to_dict("list") == expected.index.to_frame().to_dict("list")


def test_total_is_scalar_and_includes_offset():
    assert FIELD.sum().shape == FIELD.mean().shape == ()
    assert evaluate_once((FIELD + 1).sum(), {"h": VALUES}) == pytest.approx(VALUES.sum() + 12)
    assert evaluate_once(FIELD.mean(), {"h": VALUES}) == pytest.approx(VALUES.mean())


def test_keys_and_weights_broadcast_over_grid():
    halves = xr.DataArray(["b", "b", "a", "a"], {"x": [3, 2, 1, 0]}, name="half")
    result = FIELD.sum(weights=[1, 0, 2], by=halves)
    expected = (VALUES @ [1, 0, 2]).reshape(2, 2).sum(1)
    np.testing.assert_allclose(evaluate_once(result, {"h": VALUES}), expected)
    assert repr(result) == "h.sum(weights, by=half)"


def test_categories_keep_their_order_and_dates_their_zone():
    h = cb.Field("h", cb.Grid(x=3))
    sizes = pd.Series(pd.Categorical(["large", "small", "large"], ["small", "medium", "large"]), name="size")
    assert h.sum(by=sizes).coordinates.to_frame()["size"].tolist() == ["small", "large"]
    days = pd.Series(pd.to_datetime(["2024-01-02", "2024-01-01", "2024-01-02"]).tz_localize("Asia/Tokyo"))
    assert h.sum(by=days).coordinates.to_frame()["group"].tolist() == [days[1], days[0]]


def test_group_totals_are_observed_by_label_and_tabulated():
    totals = pd.Series([30.0, 10.0, 20.0], pd.Index([2003, 2001, 2002], name="year"))
    post = cb.sample(
        cb.near(FIELD, 0, sd=10) & cb.observe(FIELD.sum(by="year"), totals, sd=1e-3), progress=False
    )
    table = post.table(FIELD.mean(by="year"))
    assert table["year"].tolist() == [2001, 2002, 2003]
    np.testing.assert_allclose(table["mean"], [2.5, 5, 7.5], atol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"by": "zone"}, r"by=table\['zone'\]"),
        ({"by": CELLS["zone"].where(CELLS["x"] > 0)}, "is missing at the indices"),
        ({"by": np.arange(3)}, r"by has shape \(3,\)"),
        ({"by": 1}, "must be the name of a coordinate"),
        ({"by": ["year", CELLS["year"]]}, "two keys named 'year'"),
        ({"weights": CELLS["area"] * np.nan}, "weights"),
        ({"weights": CELLS["year"] > 2001, "by": "year"}, "sum to zero in the group {'year': 2001"),
        ({"weights": FIELD.at(CELLS)}, "must be fixed arrays"),
    ],
)
def test_mean_rejects_invalid_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        FIELD.at(CELLS).mean(**arguments)
