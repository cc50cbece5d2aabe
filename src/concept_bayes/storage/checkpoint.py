"""A directory from which a run resumes, with exactly the draws of an uninterrupted run.

``run.json`` identifies the run, and lists the draws whose fields are kept. For each chain, ``chain-N.draws``
is a log of blocks, each an npz archive after its length, and ``chain-N.npz`` is the chain's state together
with the length of the log that belongs to it. The log is only appended to and the other files are replaced
atomically, so whenever a write stops, the directory holds a consistent earlier state.

The manifest holds its own SHA-256 checksum. Each archive ends with one that also covers the run, the chain and
the archive's offset, so an intact archive in the wrong position is refused too.
"""

import hashlib
import io
import json
import os
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock, Timeout

from concept_bayes.inference.driver import ChainSnapshot, DrawRecords, Moments
from concept_bayes.inference.options import SamplingOptions, merge_kept_indices
from concept_bayes.inference.runner import CheckpointStore
from concept_bayes.model.concept import Concept
from concept_bayes.storage.files import write_atomically
from concept_bayes.storage.probes import compute_fingerprint

_FORMAT, _FORMAT_VERSION = "concept-bayes checkpoint", 3
_MANIFEST, _LOCK, _TEMPORARY_FILES = "run.json", "run.lock", ".????????????????.part"
_LENGTH = struct.Struct("<Q")
_CHECKSUM_SIZE = hashlib.sha256().digest_size
_LENGTH_SETTINGS = "num_samples", "keep", "target_ess"  # They change no draw.
_OPTIONAL_SETTINGS = "init", "device"  # The manifest has these only if they were given.
_RESTART_ADVICE = "Give another path, or delete the checkpoint to start again."


class Checkpoint(CheckpointStore):
    """A context in which this run has exclusive use of the directory ``path``, and writes each block to it."""

    def __init__(self, path: str | os.PathLike[str], model: Concept, options: SamplingOptions) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise TypeError(f"checkpoint must be the path of a directory to create, but is {path!r}.")
        self._path = Path(path).expanduser().absolute()
        settings = {
            name: value
            for name, value in options.to_json().items()
            if name not in _LENGTH_SETTINGS and not (name in _OPTIONAL_SETTINGS and value is None)
        }
        self._identity: dict[str, object] = {
            "format": _FORMAT,
            "version": version("concept-bayes"),
            "format_version": _FORMAT_VERSION,
            "model": compute_fingerprint(model),
        } | settings
        self._run_id = _compute_manifest_checksum(self._identity)
        self._lock = FileLock(self._path / _LOCK, blocking=False)
        self._log_lengths = [0] * options.num_chains
        self._manifest: dict[str, Any] | None = None
        self._is_manifest_written = False

    def __enter__(self) -> Self:
        self._read_manifest()  # before the lock file is created in a directory that may not be a checkpoint
        self._is_new = not self._path.exists()
        self._path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise ValueError(
                f"Another run is using the checkpoint {self._path}. "
                "Wait for it, stop it, or give another path."
            ) from None
        return self

    def __exit__(self, *error: object) -> None:
        self._lock.release()
        if self._is_new and {entry.name for entry in self._path.iterdir()} <= {_LOCK}:
            (self._path / _LOCK).unlink(missing_ok=True)
            self._path.rmdir()

    def _read_manifest(self) -> dict[str, Any] | None:
        """The manifest, which must be that of this run; None if the directory holds no run yet."""
        path = self._path
        if not path.exists() or (
            path.is_dir()
            and all(entry.name == _LOCK or entry.match(_TEMPORARY_FILES) for entry in path.iterdir())
        ):
            return None
        try:
            manifest = dict(json.loads((path / _MANIFEST).read_bytes()))
        except FileNotFoundError, NotADirectoryError, ValueError, TypeError:
            manifest = {}
        if manifest.get("format") != _FORMAT and not any(path.glob("chain-*.draws")):
            raise ValueError(
                f"{path} exists, and is not a checkpoint. Give the path of a directory to create."
            )
        is_version_1 = (
            manifest.get("format") == _FORMAT and not {"format_version", "sha256"} & manifest.keys()
        )
        if is_version_1:
            raise ValueError(f"The checkpoint {path} was made with an earlier release. {_RESTART_ADVICE}")
        with self._translate_read_errors():
            if manifest.pop("sha256", None) != _compute_manifest_checksum(manifest):
                raise ValueError(f"{_MANIFEST} does not match its checksum")
        for name, value in (dict.fromkeys(_OPTIONAL_SETTINGS) | self._identity).items():
            if manifest.get(name) != value:
                difference = (
                    "another model or other data"
                    if name == "model"
                    else f"{name}={manifest.get(name)!r}, not {value!r}"
                )
                raise ValueError(f"The checkpoint {path} was made with {difference}. {_RESTART_ADVICE}")
        return manifest

    @contextmanager
    def _translate_read_errors(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, ValueError, struct.error) as error:
            raise ValueError(
                f"The checkpoint {self._path} is damaged ({error}). {_RESTART_ADVICE}"
            ) from error

    def _get_chain_path(self, chain: int, suffix: str) -> Path:
        return self._path / f"chain-{chain}.{suffix}"

    def _get_context(self, path: Path, offset: int = 0) -> str:
        """What an archive's checksum covers besides its content."""
        return f"{self._run_id} {path.name} {offset}"

    def read_snapshots(self, chain_count: int) -> list[ChainSnapshot]:
        self._manifest = self._read_manifest()
        with self._translate_read_errors():
            return [self._read_snapshot(chain) for chain in range(chain_count)]

    def _read_snapshot(self, chain: int) -> ChainSnapshot:
        if not (path := self._get_chain_path(chain, "npz")).exists():
            return ChainSnapshot(chain)
        arrays = _unpack_archive(path.read_bytes(), self._get_context(path), path)
        iteration, self._log_lengths[chain], draw_count, leaf_count = arrays["header"].tolist()
        leaves = tuple(arrays[f"leaves/{index}"] for index in range(leaf_count))
        return ChainSnapshot(chain, iteration, leaves, Moments(draw_count, *arrays["moments"]))

    def validate_signature(self, signature: str) -> None:
        self._identity["sampler"] = signature
        self._read_manifest()

    def get_planned_length(self) -> int:
        return 0 if self._manifest is None else int(_decode_run_lengths(self._manifest["kept"])[-1]) + 1

    def select_kept_indices(self, requested: np.ndarray, draw_count: int) -> np.ndarray:
        if draw_count > requested[-1] + 1:
            raise ValueError(
                f"The checkpoint {self._path} has {draw_count:,} draws in a chain, more than num_samples. "
                "Ask for at least as many, or give another path."
            )
        stored = requested if self._manifest is None else _decode_run_lengths(self._manifest["kept"])
        stored, completed = stored[stored < draw_count], requested[requested < draw_count]
        if len(completed) > len(stored):
            raise ValueError(
                f"The checkpoint {self._path} has the fields of only {len(stored):,} of the first "
                f"{draw_count:,} draws, and this run would keep {len(completed):,} of them. "
                "Lower keep=, or give another path."
            )
        self._kept_indices = merge_kept_indices(stored, requested, draw_count)
        self._manifest, self._is_manifest_written = {"kept": _encode_run_lengths(self._kept_indices)}, False
        return self._kept_indices

    def read_blocks(self) -> Iterator[tuple[int, DrawRecords]]:
        with self._translate_read_errors():
            for chain, length in enumerate(self._log_lengths):
                if length:
                    yield from ((chain, records) for records in self._read_log(chain, length))

    def _read_log(self, chain: int, length: int) -> Iterator[DrawRecords]:
        path = self._get_chain_path(chain, "draws")
        with path.open("rb") as log:
            while (offset := log.tell()) < length:
                (size,) = _LENGTH.unpack(log.read(_LENGTH.size))
                yield _unpack_archive(log.read(min(size, length)), self._get_context(path, offset), path)

    def write_block(self, snapshot: ChainSnapshot, records: DrawRecords) -> None:
        try:
            self._write_manifest()
            self._append_block(snapshot, records)
        except OSError as error:
            raise OSError(
                error.errno,
                f"The checkpoint {self._path} cannot be written ({error.strerror}). It is intact: "
                "fix the cause, and the same call resumes from it.",
            ) from error

    def _write_manifest(self) -> None:
        if self._is_manifest_written:
            return
        for temporary in self._path.glob(_TEMPORARY_FILES):
            temporary.unlink()
        manifest = self._identity | {"kept": _encode_run_lengths(self._kept_indices)}
        with write_atomically(self._path / _MANIFEST) as temporary:
            temporary.write_text(
                json.dumps(manifest | {"sha256": _compute_manifest_checksum(manifest)}), "utf-8"
            )
        self._is_manifest_written = True

    def _append_block(self, snapshot: ChainSnapshot, records: DrawRecords) -> None:
        chain = snapshot.chain_index
        length = self._log_lengths[chain]
        if records:
            path = self._get_chain_path(chain, "draws")
            block = _pack_archive(records, self._get_context(path, length))
            with path.open("ab") as log:
                log.truncate(length)  # removes a block that a crash left incomplete
                log.writelines([_LENGTH.pack(len(block)), block])
                log.flush()
                os.fsync(log.fileno())
            length += _LENGTH.size + len(block)
        draw_count, *moments = snapshot.moments
        arrays = {f"leaves/{index}": leaf for index, leaf in enumerate(snapshot.leaves)}
        header = snapshot.iteration, length, draw_count, len(snapshot.leaves)
        arrays |= {"header": np.array(header), "moments": np.array(moments)}
        path = self._get_chain_path(chain, "npz")
        with write_atomically(path) as temporary:
            temporary.write_bytes(_pack_archive(arrays, self._get_context(path)))
        self._log_lengths[chain] = length


def _compute_manifest_checksum(manifest: Mapping[str, object]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _compute_archive_checksum(content: memoryview, context: str) -> bytes:
    digest = hashlib.sha256(context.encode())
    digest.update(content)
    return digest.digest()


def _pack_archive(arrays: DrawRecords, context: str) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    with buffer.getbuffer() as content:
        checksum = _compute_archive_checksum(content, context)
    buffer.write(checksum)
    return buffer.getvalue()


def _unpack_archive(data: bytes, context: str, path: Path) -> DrawRecords:
    content = memoryview(data)[:-_CHECKSUM_SIZE]
    if _compute_archive_checksum(content, context) != data[-_CHECKSUM_SIZE:]:
        raise ValueError(f"{path.name} does not match its checksum")
    with np.lib.npyio.NpzFile(io.BytesIO(content), allow_pickle=False) as archive:
        return dict(archive)


def _encode_run_lengths(indices: np.ndarray) -> list[list[int]]:
    """Increasing indices as pairs of a step and its repeat count."""
    steps = np.diff(indices, prepend=0)
    starts = np.flatnonzero(np.diff(steps, prepend=-1))
    counts = np.diff(starts, append=len(steps))
    return [[int(step), int(count)] for step, count in zip(steps[starts], counts, strict=True)]


def _decode_run_lengths(pairs: list[list[int]]) -> np.ndarray:
    steps, counts = np.transpose(pairs)
    return np.cumsum(np.repeat(steps, counts))
