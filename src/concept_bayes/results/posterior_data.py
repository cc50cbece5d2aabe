"""The state of a result, which the functions of this package take in place of the `Posterior` facade."""

from dataclasses import astuple, dataclass
from functools import cached_property
from importlib.metadata import version
from platform import python_version
from typing import Any, Self

import numpy as np
import xarray as xr

from concept_bayes.inference.run import Run
from concept_bayes.lowering.ir import ModelIR
from concept_bayes.lowering.lower import lower_model
from concept_bayes.model.concept import Concept
from concept_bayes.model.field import Field
from concept_bayes.results.approximation import check_approximation
from concept_bayes.results.catalog import Catalog
from concept_bayes.results.diagnosis import diagnose_run
from concept_bayes.results.diagnosis_types import Diagnosis
from concept_bayes.results.evidence import Estimate, compute_log_evidence
from concept_bayes.results.model_checks import find_model_problems
from concept_bayes.results.summary import compute_equivalent_weights
from concept_bayes.results.tree import build_tree

_RECORDED_LIBRARIES = ("concept-bayes", "jax", "numpyro", "numpy", "scipy", "arviz")


@dataclass(frozen=True, eq=False, repr=False)
class PosteriorData:
    """A model, its draws, and the derived values that are worth caching.

    Attributes
    ----------
    catalog : Catalog
        The model, and its fields, parameters, data sets and ORs by name.
    run : Run
        The draws as plain arrays.
    info : dict
        JSON values: the plan, seed, library versions, data hashes, dropped rows and default priors.
    """

    catalog: Catalog
    run: Run
    info: dict[str, Any]

    @classmethod
    def from_run(cls, ir: ModelIR, run: Run) -> Self:
        """Wrap ``run``, the draws of the lowered model ``ir``, without copying it."""
        catalog = Catalog(ir.source_model, ir.model, {name: ir.output_fields[name] for name in run.fields})
        info = run.info | {
            "versions": {name: version(name) for name in _RECORDED_LIBRARIES} | {"python": python_version()},
            "data_hashes": catalog.compute_data_hashes(),
            "dropped_rows": catalog.count_dropped_rows(),
            "defaults": dict(ir.defaults.descriptions),
            "warnings": [],
            "model_problems": [list(astuple(finding)) for finding in find_model_problems(catalog, run)],
        }
        posterior = cls(catalog, run, info)
        vars(posterior)["ir"] = ir  # fills the cache, so that the model is not lowered again
        return posterior

    @property
    def model(self) -> Concept:
        """The model as the user wrote it."""
        return self.catalog.source

    @property
    def fields(self) -> dict[str, Field]:
        """The fields by name, from which expressions can be built."""
        return dict(self.catalog.fields)

    @property
    def beta(self) -> float:
        """The inverse temperature of the run."""
        return float(self.info.get("beta", 1.0))

    @property
    def is_prior(self) -> bool:
        """Whether the draws come from `sample_prior`."""
        return bool(self.info.get("prior"))

    @property
    def is_approximate(self) -> bool:
        """Whether the draws come from ``method="laplace"``."""
        return bool(self.info.get("approximate"))

    @cached_property
    def ir(self) -> ModelIR:
        """The lowered model, with the default priors that were sampled, not those of the current release."""
        return lower_model(self.catalog.model)

    @cached_property
    def tree(self) -> xr.DataTree:
        """The draws, sampler statistics and observed data for ArviZ: `idata` without the computed groups."""
        return build_tree(self.catalog, self.run, self.info)

    @cached_property
    def weights(self) -> dict[str, np.ndarray]:
        """The equivalent weight of each concept that is given by its sd, with shape (chain, draw)."""
        return compute_equivalent_weights(self.catalog, self.run)

    @cached_property
    def diagnosis(self) -> Diagnosis:
        """The result of all convergence, sampler and model checks."""
        diagnosis = diagnose_run(self.catalog, self.run, self.info)
        if self.is_approximate:
            check_approximation(self.run, diagnosis)
        return diagnosis

    @cached_property
    def log_evidence(self) -> Estimate:
        """log p(data | model), as a float with an ``.error``. Improper or unnormalized priors raise ValueError."""
        return compute_log_evidence(self.ir, self.info)
