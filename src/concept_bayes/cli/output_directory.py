"""The output directory of a run, in which no file is overwritten without ``--force``."""

import json
import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from concept_bayes.storage.files import write_atomically

POSTERIOR_FILE = "posterior.nc"
_MANIFEST_FILE = "run.json"
_RESULT_NAMES = (POSTERIOR_FILE, "summary.csv", "figure.png", "report.html", "tables", "outputs")
RUN_OUTPUT_NAMES = (*_RESULT_NAMES, _MANIFEST_FILE)


def check_outputs_writable(directory: Path, names: Iterable[str], overwrite: bool) -> None:
    """Raise if ``directory`` is not writable or, unless ``overwrite``, already contains one of ``names``."""
    if not overwrite and (existing := [name for name in names if os.path.lexists(directory / name)]):
        raise ValueError(
            f"{directory / existing[0]} exists already. Choose another path, or add --force to overwrite it."
        )
    ancestor = next(path for path in (directory.absolute(), *directory.absolute().parents) if path.exists())
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK | os.X_OK):
        raise ValueError(f"cannot write to {directory}: {ancestor} is not a writable directory.")


def _read_manifest(directory: Path) -> dict[str, object]:
    """The content of ``run.json`` in ``directory``; empty if that is absent or not a JSON object."""
    try:
        manifest = json.loads((directory / _MANIFEST_FILE).read_text(encoding="utf-8"))
    except OSError, ValueError:
        return {}
    return manifest if isinstance(manifest, dict) else {}


@dataclass(frozen=True)
class OutputDirectory:
    """The directory ``--out``. Its manifest records the config, the files written, and whether all were."""

    path: Path

    @property
    def checkpoint_path(self) -> Path:
        return self.path / "checkpoint"

    @property
    def has_checkpoint(self) -> bool:
        """Whether a run created `checkpoint_path`. The user may have another directory of that name."""
        return _read_manifest(self.checkpoint_path).get("format") == "concept-bayes checkpoint"

    @property
    def config_path(self) -> Path | None:
        manifest = _read_manifest(self.path)
        return self.path / str(manifest["config"]) if "config" in manifest else None

    @property
    def is_interrupted(self) -> bool:
        """Whether a run stopped while it wrote its results, which its checkpoint can reproduce."""
        return _read_manifest(self.path).get("complete") is False and self.has_checkpoint

    def delete_checkpoint(self) -> None:
        if self.has_checkpoint:
            shutil.rmtree(self.checkpoint_path)

    def begin_results(self, config_path: Path) -> None:
        """Mark the results as incomplete, and delete those of the previous run, so that two are never mixed.

        The posterior stays until it is replaced atomically, and so does any file of the user's in a subdirectory.
        """
        listed = _read_manifest(self.path).get("files")
        previous_files = listed if isinstance(listed, list) else []
        self._write_manifest(config_path, complete=False)
        for entry in (self.path / name for name in _RESULT_NAMES if name != POSTERIOR_FILE):
            files = [path for path in entry.glob("*") if self._get_relative_name(path) in previous_files]
            for path in filter(Path.is_file, [entry, *files]):
                path.unlink()

    def finish_results(
        self, config_path: Path, files: Iterable[Path], is_ok: bool, is_approximate: bool
    ) -> None:
        names = sorted(map(self._get_relative_name, files))
        self._write_manifest(config_path, complete=True, ok=is_ok, approximate=is_approximate, files=names)

    def _get_relative_name(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix()

    def _write_manifest(self, config_path: Path, **entries: object) -> None:
        config_path, directory = config_path.resolve(), self.path.resolve()
        if config_path.anchor == directory.anchor:  # Windows has no relative path between drives
            config_path = config_path.relative_to(directory, walk_up=True)
        manifest = {"config": config_path.as_posix(), **entries}
        with write_atomically(self.path / _MANIFEST_FILE) as temporary:
            temporary.write_text(json.dumps(manifest, indent=2) + "\n", "utf-8")
