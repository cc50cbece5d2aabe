"""Writing and reading the file of a result. docs/results.md describes the format."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xarray as xr

from concept_bayes.inference.run import Run
from concept_bayes.model.concept import Concept
from concept_bayes.registry import UnknownNameError
from concept_bayes.results import version_1
from concept_bayes.results.approximation import label_output
from concept_bayes.results.catalog import Catalog
from concept_bayes.results.tree import build_tree, get_draw_shape
from concept_bayes.storage import netcdf
from concept_bayes.storage import version_1 as model_version_1
from concept_bayes.storage.decode import BUILDERS, decode_value
from concept_bayes.storage.encode import encode_value
from concept_bayes.storage.files import check_path_unused
from concept_bayes.storage.objects import get_by_stored_name, replace_in_graph
from concept_bayes.storage.probes import Draw
from concept_bayes.storage.reattach import CodeRecord, has_missing_code, reattach_code, record_code
from concept_bayes.storage.stored_names import INFO_KEYS, RUN_ATTRIBUTES, STATS_KEYS

FORMAT, VERSION = "concept-bayes", 2

type _State = dict[str, Any]
"""The content of the group `_STATE_GROUP`. Its keys are stored names."""

_STATE_GROUP, _DRAWS_GROUP = "/concept_bayes", "/posterior"
_PROBE_DRAW_COUNT = 8
_RUN_KEYS = {"info": INFO_KEYS, "stats": STATS_KEYS}


class _UnsupportedFileError(Exception):
    """An intact file that this release cannot read."""


@dataclass(frozen=True, eq=False)
class SavedResult:
    """The content of a file, apart from the groups that only ArviZ reads.

    Attributes
    ----------
    catalog : Catalog
    run : Run
    info : dict
        `Posterior.info`.
    weights : dict
        `Posterior.weights`: the draws of the equivalent weight of each concept.
    log_evidence : (float, float) or None
        The estimate and its standard error, if they were computed.
    """

    catalog: Catalog
    run: Run
    info: dict[str, Any]
    weights: dict[str, np.ndarray]
    log_evidence: tuple[float, float] | None


def write_result(result: SavedResult, tree: xr.DataTree, path: str | PathLike[str], overwrite: bool) -> Path:
    """Write ``result`` beside the ArviZ groups of ``tree``, and return the expanded ``path``."""
    path = Path(path).expanduser()
    check_path_unused(path, overwrite)
    tree = netcdf.encode_dates(_restore_draws(tree, result))
    tree[_STATE_GROUP] = _pack_state(_build_state(result) | {"checksums": netcdf.compute_checksums(tree)})
    tree.attrs = label_output(
        xr.Dataset(attrs={"format": FORMAT, "format_version": VERSION}), result.run
    ).attrs
    netcdf.write_tree(tree, path)
    return path


def _restore_draws(tree: xr.DataTree, result: SavedResult) -> xr.DataTree:
    """A copy of ``tree`` with the run's draws, which the user may have replaced in `Posterior.idata`."""
    tree = tree.copy()
    variables = tree[_DRAWS_GROUP].variables if _DRAWS_GROUP in tree.groups else {}
    if not all(
        name in variables and variables[name].data is draws for name, draws in result.run.fields.items()
    ):
        tree[_DRAWS_GROUP] = build_tree(result.catalog, result.run, result.info)[_DRAWS_GROUP].copy()
    return tree


def _build_state(result: SavedResult) -> _State:
    catalog, record = result.catalog, result.catalog.code_record
    if record is None or not has_missing_code(catalog.source):
        model_version = VERSION if record is None else record.model_version
        record = record_code(catalog.source, _select_probe_draws(result.run), model_version)
    run = {
        key: getattr(result.run, attribute) for key, attribute in RUN_ATTRIBUTES.items() if key != "fields"
    }
    return {
        "source": catalog.source,
        "model": catalog.model,
        "fields": catalog.fields,
        "discrete_data": catalog.discrete_data,
        "weights": result.weights,
        "run": run | {key: _encode_keys(run[key], names) for key, names in _RUN_KEYS.items()},
        "info": _encode_keys(result.info, INFO_KEYS),
        "log_evidence": result.log_evidence,
        "code": {"model_version": record.model_version, "versions": record.versions, "probes": record.probes},
    }


def _encode_keys[T](values: Mapping[str, T], names: Mapping[str, str]) -> dict[str, T]:
    return _decode_keys(values, {name: stored for stored, name in names.items()})


def _decode_keys[T](values: Mapping[str, T], names: Mapping[str, str]) -> dict[str, T]:
    return {names.get(key, key): value for key, value in values.items()}


def _select_probe_draws(run: Run) -> list[Draw]:
    """Evenly spaced draws over all chains. Saved probes depend on this choice, so it is part of the format."""
    total = get_draw_shape(run)[0] * len(run.kept_indices)
    count = min(_PROBE_DRAW_COUNT, total)
    indices = (divmod(probe_index * total // count, len(run.kept_indices)) for probe_index in range(count))
    return [
        {name: values[chain, index] for name, values in run.fields.items()}
        | {name: values[chain, run.kept_indices[index]] for name, values in run.params.items()}
        for chain, index in indices
    ]


def _pack_state(state: _State) -> xr.Dataset:
    """Concatenate the arrays of each dtype in one variable: thousands of small variables would be slow."""
    nodes, arrays = encode_value(state)
    layout = [(array.dtype.name, array.shape) for array in arrays]
    document = {"format_version": VERSION, "nodes": nodes, "arrays": layout}
    variables = {
        dtype: np.concatenate([array.ravel() for array in arrays if array.dtype.name == dtype])
        for dtype in sorted({dtype for dtype, _ in layout})
    } | {"json": np.frombuffer(json.dumps(document, separators=(",", ":")).encode(), np.uint8)}
    return xr.Dataset(
        {name: (f"{name}_index", values) for name, values in variables.items()},
        attrs={"sha256": _compute_state_checksum(variables)},
    )


def _compute_state_checksum(variables: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name in sorted(variables):
        digest.update(variables[name].data)
    return digest.hexdigest()


def _read_state(file: BinaryIO, version: int) -> _State:
    with netcdf.open_group(file, _STATE_GROUP) as group:
        variables = {str(name): variable.to_numpy() for name, variable in group.data_vars.items()}
        if _compute_state_checksum(variables) != group.attrs["sha256"]:
            raise ValueError("its model does not match its checksum")
    document, arrays = json.loads(variables["json"].tobytes()), []
    if document.get("format_version", 1) != version:
        raise ValueError("its format_version is not that of its model")
    for dtype, shape in document["arrays"]:
        values, variables[dtype] = np.split(variables[dtype], [math.prod(shape)])
        arrays.append(values.reshape(shape).copy())
    if version > 1:
        return dict(decode_value(document["nodes"], arrays, BUILDERS))
    state = decode_value(document["nodes"], arrays, model_version_1.BUILDERS)
    code = {"model_version": 1, "versions": state["info"]["versions"], "probes": ()}
    return dict(state, code=code, checksums={}, discrete_data=None)


def read_result(path: str | PathLike[str], model: Concept | None) -> SavedResult:
    """Read and verify a file that `write_result` wrote, and reattach the user's code from ``model`` if given."""
    path = Path(path).expanduser()
    if not isinstance(model, Concept | None):
        raise TypeError(f"model must be the concept that was sampled, but is a {type(model).__name__}.")
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no file {path}. Give the path of a result, such as out/posterior.nc."
        )
    with path.open("rb") as file:
        with _translate_read_errors(path):
            version = _read_version(file)
            state = _read_state(file, version)
            catalog = Catalog(state["source"], state["model"], state["fields"], _build_code_record(state))
            run = _read_run(file, state)
            _check_run(catalog, run)
            if version == 1:
                version_1.check_draws_against_moments(run)
        if model is not None:
            catalog = _reattach_model(catalog, run, model)
            if version == 1:
                version_1.check_code_against_groups(file, catalog, run)
    if state["discrete_data"] is not None:  # recomputing it would need the user's custom families
        vars(catalog)["discrete_data"] = state["discrete_data"]
    info = _decode_keys(state["info"], INFO_KEYS)
    return SavedResult(catalog, run, info, state["weights"], state["log_evidence"])


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except _UnsupportedFileError as error:
        raise ValueError(f"{path} {error}") from None
    except UnknownNameError as error:
        raise ValueError(f"Cannot load {path}. {error}") from None
    except MemoryError:
        raise
    except Exception as error:  # HDF5 and xarray raise many types for damaged metadata
        raise ValueError(
            f"{path} is truncated, damaged or not a saved result ({error}). "
            "Copy it again, or sample and save again."
        ) from error


def _read_version(file: BinaryIO) -> int:
    attributes = netcdf.read_root_attributes(file)
    if attributes.get("format") != FORMAT:
        raise _UnsupportedFileError(
            "is a NetCDF or HDF5 file, but not a result that save() wrote. Open it with xarray or ArviZ."
        )
    if (version := int(str(attributes["format_version"]))) > VERSION:
        raise _UnsupportedFileError(
            f"has format version {version}, and this release reads up to {VERSION}. Upgrade concept-bayes."
        )
    return version


def _build_code_record(state: _State) -> CodeRecord:
    return CodeRecord(state["code"]["model_version"], state["code"]["versions"], state["code"]["probes"])


def _read_run(file: BinaryIO, state: _State) -> Run:
    checksums = dict(state["checksums"])
    fields = netcdf.read_group(file, _DRAWS_GROUP, list(state["fields"]), checksums.pop(_DRAWS_GROUP, {}))
    for group, variables in checksums.items():  # only ArviZ reads these, and it verifies nothing
        netcdf.read_group(file, group, [], variables)
    values = state["run"] | {key: _decode_keys(state["run"][key], names) for key, names in _RUN_KEYS.items()}
    values["fields"] = fields
    return Run(**{get_by_stored_name(RUN_ATTRIBUTES, key): value for key, value in values.items()})


def _check_run(catalog: Catalog, run: Run) -> None:
    chain_count, draw_count = get_draw_shape(run)
    for name, field in catalog.fields.items():
        if run.fields[name].shape != (chain_count, len(run.kept_indices), *field.shape):
            raise ValueError(f"the draws of {name!r} do not have the shape of the field")
    groups = (run.params, run.labels, run.branch_probabilities, run.stats)
    if any(values.shape[:2] != (chain_count, draw_count) for group in groups for values in group.values()):
        raise ValueError("its variables differ in their numbers of chains or draws")
    if (set(catalog.model.params), set(catalog.or_nodes)) != (set(run.params), set(run.labels)):
        raise ValueError("its draws are not those of its model")


def _reattach_model(catalog: Catalog, run: Run, model: Concept) -> Catalog:
    assert catalog.code_record is not None
    replacements = reattach_code(catalog.source, model, catalog.code_record, _select_probe_draws(run))
    source, model_with_defaults, fields, probes = replace_in_graph(
        (catalog.source, catalog.model, catalog.fields, catalog.code_record.probes), replacements
    )
    return Catalog(source, model_with_defaults, fields, replace(catalog.code_record, probes=probes))
