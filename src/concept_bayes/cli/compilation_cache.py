"""JAX's persistent compilation cache, in a directory that only the user can access."""

import os
import stat
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from concept_bayes.storage.files import write_atomically

# JAX reads the access time of every entry at each write, so the limits also keep the entries few.
_DEFAULT_SETTINGS = {
    "JAX_COMPILATION_CACHE_MAX_SIZE": str(32 * 2**20),
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.05",
}
_CACHE_WARNING = "Error (reading|writing) persistent compilation cache"  # JAX then compiles as usual
_FALSE_VALUES = ("n", "no", "f", "false", "off", "0")  # as JAX parses them
_ZSTD_CHECKSUM_FLAG = 0b100  # in the fifth byte of a Zstandard frame (RFC 8878)


@contextmanager
def use_compilation_cache() -> Iterator[None]:
    """Enable the cache through JAX's environment variables, so this must precede the import of JAX.

    A variable that is already set is kept. If the user names a directory, or no private one is available,
    nothing is changed.
    """
    is_enabled = os.environ.get("JAX_ENABLE_COMPILATION_CACHE", "1").lower() not in _FALSE_VALUES
    if not is_enabled or "JAX_COMPILATION_CACHE_DIR" in os.environ or not (directory := _create_directory()):
        yield
        return
    os.environ.update(_DEFAULT_SETTINGS | dict(os.environ), JAX_COMPILATION_CACHE_DIR=str(directory))
    warnings.filterwarnings("ignore", _CACHE_WARNING)
    initial_versions = _list_file_versions(directory)
    try:
        yield
    finally:  # JAX writes KEY-atime whenever it reads or writes KEY-cache
        used_names = {name for name, _ in _list_file_versions(directory) - initial_versions}
        for key in {name.rpartition("-")[0] for name in used_names}:
            with suppress(OSError, ImportError):  # another run evicted it, or Python lacks Zstandard
                _verify_entry(directory / f"{key}-cache")


def _create_directory() -> Path | None:
    """Create the cache directory. Return None if it is not writable, or if another user could put code in it."""
    try:
        root = platformdirs.user_cache_path("concept-bayes", appauthor=False)
        if not root.is_absolute():  # with no home directory, it would be in the working directory
            return None
        for path in root, root / "jax":
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
        directory = path.resolve()
        is_private = os.name != "posix" or _is_private(directory)  # on Windows, mkdir sets an access list
        return directory if is_private and os.access(directory, os.R_OK | os.W_OK | os.X_OK) else None
    except OSError, RuntimeError:
        return None


def _is_private(directory: Path) -> bool:
    """Whether only this user and root can access ``directory``, or replace it or one of its ancestors."""
    user_id, status = os.geteuid(), directory.stat()
    if status.st_uid != user_id or status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        return False
    for status in map(Path.stat, directory.parents):
        is_shared_group = status.st_gid not in (0, user_id)  # a user private group has the user's id
        is_writable = status.st_mode & (stat.S_IWOTH | stat.S_IWGRP * is_shared_group)
        if status.st_uid not in (0, user_id) or (is_writable and not status.st_mode & stat.S_ISVTX):
            return False
    return True


def _list_file_versions(directory: Path) -> set[tuple[str, int]]:
    """The name and the modification time of each file. Other runs may delete files meanwhile."""
    versions = set()
    for path in directory.glob("*-*"):
        with suppress(OSError):
            versions.add((path.name, path.stat().st_mtime_ns))
    return versions


def _verify_entry(path: Path) -> None:
    """Delete a corrupt entry, which JAX never replaces, or add a checksum, which JAX omits but verifies."""
    from compression import zstd

    content = path.read_bytes()
    try:
        executable = zstd.decompress(content)
    except zstd.ZstdError:
        path.unlink()
        return
    if not content[4] & _ZSTD_CHECKSUM_FLAG:
        with write_atomically(path) as temporary:
            temporary.write_bytes(
                zstd.compress(executable, options={zstd.CompressionParameter.checksum_flag: 1})
            )
