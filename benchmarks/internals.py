"""The two internal functions that the benchmarks need. Everything else uses the public API.

Each is looked up under its current name and then under its name at commit 2334e8a, so that the same harness
can measure both versions.
"""

from contextlib import suppress
from importlib import import_module

_LOCATIONS = {
    "compute_convergence": ["results.convergence:compute_convergence", "results.convergence:convergence"],
    "lower_model": ["lowering.lower:lower_model", "model.problem:Problem"],
}


def import_internal(name):
    for location in _LOCATIONS[name]:
        module_name, attribute = location.split(":")
        with suppress(ModuleNotFoundError, AttributeError):
            return getattr(import_module(f"concept_bayes.{module_name}"), attribute)
    raise ImportError(f"concept_bayes has none of {_LOCATIONS[name]}. Update {__file__}.")
