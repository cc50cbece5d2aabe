import os
import subprocess
import sys
import warnings

import pytest

from concept_bayes.cli.compilation_cache import use_compilation_cache

zstd = pytest.importorskip("compression.zstd")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses XDG_CACHE_HOME and POSIX permissions")

CONFIG = """
data = { values = [3, 5, 4, 9], family = "poisson" }
fields.h.grid.x = 4
prior = { concept = "near", template = 0, sd = 2 }
"""


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name} | {
        "XDG_CACHE_HOME": str(tmp_path)
    }
    monkeypatch.setattr(os, "environ", environment)
    with warnings.catch_warnings():
        yield tmp_path / "concept-bayes" / "jax"


def test_cache_is_private_and_keeps_user_settings(cache_directory):
    os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"] = "1000"
    with use_compilation_cache():
        assert os.environ["JAX_COMPILATION_CACHE_DIR"] == str(cache_directory)
        assert os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"] == "1000"
    assert cache_directory.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    "setting", [{"JAX_COMPILATION_CACHE_DIR": "x"}, {"JAX_ENABLE_COMPILATION_CACHE": "0"}]
)
def test_cache_yields_to_jax_settings(cache_directory, setting):
    os.environ.update(setting)
    expected = dict(os.environ)
    with use_compilation_cache():
        assert os.environ == expected and not cache_directory.exists()


@pytest.mark.parametrize("fault", ["readable", "writable_parent", "not_directory"])
def test_cache_is_unused_without_private_directory(cache_directory, fault):
    if fault == "not_directory":
        cache_directory.parent.touch()
    else:
        cache_directory.mkdir(0o700, parents=True)
        cache_directory.chmod(0o755) if fault == "readable" else cache_directory.parent.chmod(0o777)
    with use_compilation_cache():
        assert "JAX_COMPILATION_CACHE_DIR" not in os.environ


def test_cache_deletes_corrupt_entries_and_adds_checksums(cache_directory):
    code = os.urandom(1000)  # incompressible, so that only a checksum detects a changed byte
    with use_compilation_cache():
        (entry := cache_directory / "jit_f-0-cache").write_bytes(zstd.compress(code))
        (truncated := cache_directory / "jit_f-1-cache").write_bytes(zstd.compress(code)[:500])
    content = bytearray(entry.read_bytes())
    assert zstd.decompress(content) == code and not truncated.exists()
    content[500] ^= 1
    with pytest.raises(zstd.ZstdError):
        zstd.decompress(content)


@pytest.mark.slow
def test_run_on_new_data_reuses_every_entry_and_survives_corruption(cache_directory, write_config, tmp_path):
    """The key hashes the program with its constants, so equal keys also show that no entry contains the data."""

    def run_config(text, hash_seed):
        program = [sys.executable, "-c", "from concept_bayes.cli.main import app; app()"]
        arguments = ["run", write_config(text), "--out", tmp_path / "out", "--force", "--no-progress"]
        settings = {"PYTHONHASHSEED": hash_seed, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        result = subprocess.run(
            [*program, *arguments], env=os.environ | settings, capture_output=True, text=True
        )
        assert (result.returncode, result.stderr) == (0, "")
        return set(cache_directory.glob("*-cache"))

    entries = run_config(CONFIG, "1")
    (corrupt := max(entries, key=lambda path: path.stat().st_size)).write_bytes(b"corrupt")
    assert run_config(CONFIG.replace("3, 5", "6, 2"), "2") == entries - {corrupt}
