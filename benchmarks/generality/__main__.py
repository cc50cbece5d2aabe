"""Runs generated models and their peers, each in a new process, and prints the distribution of the results.

A run that is already in the log is not repeated, unless a higher timeout or cap could change its status.
"""

import argparse
import json
from pathlib import Path

from benchmarks.generality.design import select_design
from benchmarks.generality.measure import OURS, PEER, SIDES
from benchmarks.generality.summary import compute_rate, print_summary
from benchmarks.processes import add_device_arguments, run_measurement, select_device_options

_PEER_GRACE_SECONDS = 120  # beyond the cap, for compiling and the last chunk


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generality", description=__doc__)
    parser.add_argument(
        "--seeds", type=int, nargs=2, default=[0, 60], metavar=("START", "STOP"), help="STOP is excluded"
    )
    parser.add_argument("--only", type=int, nargs="+", metavar="SEED", help="run these seeds instead")
    parser.add_argument(
        "--sides",
        nargs="*",
        choices=SIDES,
        default=[OURS, PEER],
        help="'flipped' is the peer with the other centering; with no side, only the log is summarized",
    )
    parser.add_argument(
        "--rerun", action="store_true", help="repeat runs that are in the log; the last one counts"
    )
    parser.add_argument("--timeout", type=float, default=180, help="seconds after which our run is a stall")
    parser.add_argument("--cap", type=float, default=60, help="seconds after which a peer is extrapolated")
    parser.add_argument("--log", type=Path, default=Path("out/generality.jsonl"))
    add_device_arguments(parser)
    return parser.parse_args()


def read_log(path, options):
    """The last record of each (seed, side) with these options."""
    records = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return {(record["seed"], record["side"]): record for record in records if record["options"] == options}


def is_reusable(record, limit):
    return record is not None and (record["status"] not in ("stalled", "assumed") or record["limit"] >= limit)


def main():
    arguments = parse_arguments()
    arguments.log.parent.mkdir(parents=True, exist_ok=True)
    options = select_device_options(arguments)
    records = read_log(arguments.log, options)
    for seed in arguments.only or range(*arguments.seeds):
        for side in arguments.sides:
            limit = arguments.timeout if side == OURS else arguments.cap
            if not arguments.rerun and is_reusable(records.get((seed, side)), limit):
                continue
            record = {"seed": seed, "side": side, "model": str(select_design(seed)), "limit": limit}
            record["options"] = options
            record |= run_measurement(
                ["benchmarks.generality.measure", seed, side, limit],
                limit + _PEER_GRACE_SECONDS * (side != OURS),
                options,
                is_numpyro=side != OURS,
            )
            records[seed, side] = record
            with arguments.log.open("a") as log:
                print(json.dumps(record), file=log)
            print(
                f"{seed} {side}: {record['status']}, {compute_rate(record):.4g} ESS/s; {record['model']}",
                flush=True,
            )
    print_summary(sorted({*range(*arguments.seeds), *(arguments.only or ())}), records)


if __name__ == "__main__":
    main()
