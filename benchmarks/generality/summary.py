"""The distribution of the results in a log."""

from collections import Counter

import numpy as np
import pandas as pd

from benchmarks.generality.design import select_design
from benchmarks.generality.measure import FLIPPED_PEER, MAX_R_HAT, OURS, PEER

_QUANTILES = {"min": 0, "10%": 0.1, "25%": 0.25, "median": 0.5, "75%": 0.75, "90%": 0.9, "max": 1}
_WORST_COUNT = 10


def compute_rate(record):
    """ESS per second; zero after a timeout or an error."""
    return record["ess"] / record["seconds"] if "ess" in record else 0.0


def compare_sides(seed, records):
    """One row of the table. ``records`` is keyed by (seed, side), and the quicker form of the peer counts."""
    ours, design = records[seed, OURS], select_design(seed)
    row = {
        "seed": seed,
        "model": str(design),
        **vars(design),
        "status": ours["status"],
        "ok": ours.get("ok", False),
    }
    row |= {"seconds": ours.get("seconds", np.nan), "rate": compute_rate(ours)}
    row |= dict.fromkeys(["peer_rate", "ratio", "gap", "gap_sds"], np.nan) | {"peer": "not run"}
    if not (peers := [records[seed, side] for side in (PEER, FLIPPED_PEER) if (seed, side) in records]):
        return row
    peer = max(peers, key=compute_rate)
    row["peer"] = peer["status"] + ", unconverged" * (peer.get("r_hat", 1) > MAX_R_HAT)
    if "ess" in peer:
        row |= {"peer_rate": compute_rate(peer), "ratio": compute_rate(ours) / compute_rate(peer)}
    if all(each.get("r_hat", np.inf) <= MAX_R_HAT for each in (ours, peer)):
        differences = np.abs(np.subtract(ours["means"], peer["means"]))
        row["gap"] = np.max(differences / np.hypot(ours["errors"], peer["errors"]))
        row["gap_sds"] = np.max(differences / ours["sds"])
    return row


def print_summary(seeds, records):
    table = pd.DataFrame([compare_sides(seed, records) for seed in seeds if (seed, OURS) in records])
    if table.empty:
        print("The log has no run of concept-bayes for these seeds.")
        return
    table = table.set_index("seed")
    columns = ["model", "status", "ok", "seconds", "rate", "peer", "peer_rate", "ratio", "gap"]
    print(table[columns].to_string(float_format="{:.4g}".format))
    print(
        f"\n{len(table)} models: {(table.status == 'stalled').sum()} stalled, {(table.status == 'failed').sum()} "
        f"raised an error, and {table.ok.mean():.0%} pass the diagnosis. Peers: {dict(Counter(table.peer))}"
    )
    for label, ratios in {
        "ESS/s over the peer's": table.ratio,
        "The same without assumed peers": table.ratio[table.peer != "assumed"],
    }.items():
        print(f"{label}: {_format_quantiles(ratios)}; {(ratios < 1).sum()} of {ratios.count()} under 1")
    print(f"Largest gap in means, in Monte Carlo errors: {_format_quantiles(table.gap)}")
    print(f"The same in posterior sds: {_format_quantiles(table.gap_sds)}")
    print("\nMedian ratio by factor")
    for factor in (
        "domain",
        "size",
        "prior",
        "forward_map",
        "likelihood",
        "data_strength",
        "learns_parameters",
    ):
        medians = table.groupby(factor).ratio.median()
        print(f"  {factor}: {', '.join(f'{level} {median:.3g}' for level, median in medians.items())}")
    print("\nThe lowest ratios, and every failed diagnosis")
    ranked = table.sort_values("ratio")
    for seed, row in ranked[(np.arange(len(ranked)) < _WORST_COUNT) | ~ranked.ok].iterrows():
        print(f"  {seed}: {row.ratio:.3g}, {row.model}")
        record = records[seed, OURS]
        for key in ("status", "error", "plan", "slowest", "problems"):
            if record.get(key) not in (None, [], "finished"):
                print(f"      {key}: {record[key]}")


def _format_quantiles(values):
    return ", ".join(f"{label} {values.quantile(level):.3g}" for label, level in _QUANTILES.items())
