"""Runs each implementation of each workload in a new process with empty compilation caches, and prints a table.

A workload with no peer runs only the first seed.
"""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import CONCEPT_BAYES, DATA_DIRECTORY
from benchmarks.processes import add_device_arguments, run_measurement, select_device_options
from benchmarks.workloads import WORKLOADS


def list_implementations(name, prefixes):
    """The implementations of a workload that can run here. It prints the reason for each that cannot."""
    workload, implementations = WORKLOADS[name], []
    if workload.dataset and not (DATA_DIRECTORY / workload.dataset).is_dir():
        print(
            f"{name}: skipped, because {workload.dataset!r} is not in {DATA_DIRECTORY}; set CONCEPT_BAYES_DATA"
        )
        return []
    for implementation in filter(lambda key: key.startswith(tuple(prefixes)), workload.implementations):
        if (program := workload.required_programs.get(implementation)) and not shutil.which(program):
            print(f"{name}: {implementation} is skipped, because {program} is not on the PATH")
        else:
            implementations.append(implementation)
    return implementations


def select_competitive(records, baseline):
    """The implementations for the next seed: ours, the baseline, and peers at half the best speed or more."""
    speeds = {record["entrant"]: record.get("ess", np.inf) / record["seconds"] for record in records}
    best_peer_speed = max(
        (speed for name, speed in speeds.items() if not name.startswith(CONCEPT_BAYES)), default=0
    )
    return [
        name
        for name, speed in speeds.items()
        if name.startswith(CONCEPT_BAYES) or name == baseline or speed >= best_peer_speed / 2
    ]


def build_table(records):
    """Medians over seeds. ``gap`` is the largest difference from our means, in Monte Carlo errors."""
    frame = pd.DataFrame(records)
    if "ess" in frame:
        frame["ess_per_second"] = frame["ess"] / frame["seconds"]
        references = {record["workload"]: record for record in records if record["entrant"] == CONCEPT_BAYES}
        frame["gap"] = [
            _compute_max_z_score(record, references.get(record["workload"], {})) for record in records
        ]
    frame = frame.drop(columns=["seed", "means", "errors"], errors="ignore").set_index(
        ["workload", "entrant"]
    )
    medians = frame.astype(float).groupby(level=[0, 1], sort=False).median()
    if "ess" in medians and CONCEPT_BAYES in medians.index.levels[1]:
        speeds = medians["ess_per_second"]
        medians["our_lead"] = [
            speeds.get((name, CONCEPT_BAYES), np.nan) / speed for (name, _), speed in speeds.items()
        ]
    return medians


def _compute_max_z_score(record, reference):
    if record["entrant"] == CONCEPT_BAYES or "means" not in record or "means" not in reference:
        return np.nan
    differences = np.subtract(record["means"], reference["means"])
    return np.max(np.abs(differences) / np.hypot(record["errors"], reference["errors"]))


def build_error_table(records, exact_reference):
    """Medians over seeds of the times, and of the largest errors in the means and the sds, in exact sds."""
    references = [record for record in records if record["entrant"] == exact_reference]
    frame = pd.DataFrame(records)
    if references:
        means, sds = (np.mean([record[key] for record in references], axis=0) for key in ("means", "sds"))
        for column, key, expected in (("mean_error", "means", means), ("sd_error", "sds", sds)):
            frame[column] = [np.max(np.abs(record.get(key, np.nan) - expected) / sds) for record in records]
        frame["speed_up"] = np.median([record["seconds"] for record in references]) / frame["seconds"]
    frame = frame.drop(columns=["seed", "means", "sds"], errors="ignore").set_index(["workload", "entrant"])
    return frame.astype(float).groupby(level=[0, 1], sort=False).median()


def run_workload(name, arguments):
    """The records of the runs that finished. Every run is appended to the log."""
    workload, options, records = WORKLOADS[name], select_device_options(arguments), []
    implementations = list_implementations(name, arguments.only)
    for seed in arguments.seeds if len(workload.implementations) > 1 else arguments.seeds[:1]:
        seed_records = []
        for implementation in implementations:
            record = {"workload": name, "entrant": implementation, "seed": seed} | run_measurement(
                ["benchmarks.measure", name, implementation, seed],
                arguments.timeout,
                options,
                is_numpyro=implementation.startswith("NumPyro"),
            )
            with arguments.log.open("a") as log:
                print(json.dumps(record | {"options": options}), file=log)
            if "status" in record:
                print(f"{name}: {implementation} {record['status']} at seed {seed}", flush=True)
            else:
                seed_records.append(record)
        records += seed_records
        implementations = select_competitive(seed_records, workload.baseline)
    return records


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument(
        "--only", nargs="+", default=[""], help="prefixes of the names of the implementations to run"
    )
    parser.add_argument(
        "--log", type=Path, default=Path("out/benchmarks.jsonl"), help="the file to append each run to"
    )
    parser.add_argument("--timeout", type=float, default=1800, help="seconds after which a run is stopped")
    add_device_arguments(parser)
    arguments = parser.parse_args()
    arguments.log.parent.mkdir(parents=True, exist_ok=True)
    for name in arguments.workloads or WORKLOADS:
        if records := run_workload(name, arguments):
            reference = WORKLOADS[name].exact_reference
            table = build_error_table(records, reference) if reference else build_table(records)
            text = table.to_string(float_format="{:.4g}".format)
            print(f"\n{name}. Target: {WORKLOADS[name].target}\n{text}", flush=True)


if __name__ == "__main__":
    main()
