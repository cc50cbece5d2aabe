import os
from pathlib import Path

import numpyro  # noqa: F401  before any test imports ArviZ: see concept_bayes/model/__init__.py
import pytest

os.environ["MPLBACKEND"] = "Agg"  # set here, so that subprocesses open no windows either
os.environ["CONCEPT_BAYES_CACHE"] = "0"  # nor write to the user's cache of compiled code


@pytest.fixture(scope="session")
def shared_data():
    """A function from the name of a data set to its directory; it skips the test where that is absent."""
    default = Path(__file__).resolve().parents[2] / "shared" / "data"
    root = Path(os.environ.get("CONCEPT_BAYES_DATA", default))

    def get_directory(name):
        if not (root / name).is_dir():
            pytest.skip(
                f"data set {name!r} is not in {root}; set CONCEPT_BAYES_DATA to the directory that holds it"
            )
        return root / name

    return get_directory
