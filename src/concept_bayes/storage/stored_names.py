"""The names in a saved result that no `register` decorator declares: library functions, and the keys of a run.

The keys of these tables are the file format, and never change. To rename a function or an attribute, edit the
value. Importing this module registers every built-in class. NumPyro's objects are stored under NumPyro's public
names; see `concept_bayes.model.prior_arguments`.
"""

import operator

import jax
import jax.numpy as jnp
import jax.scipy.special

from concept_bayes.linalg.convolution import Convolution
from concept_bayes.linalg.operators import LinearMap
from concept_bayes.model import complexity_priors, concepts, regression, term  # noqa: F401
from concept_bayes.model.likelihoods import observation, point_process  # noqa: F401
from concept_bayes.model.types import ArrayFunction
from concept_bayes.registry import OWN_FUNCTIONS, register

register("Convolution")(Convolution)
register("LinearMap")(LinearMap)

_LIBRARY_FUNCTIONS = {
    "operator": (operator, "add mul neg pow sub truediv"),
    "jax.numpy": (
        jnp,
        """abs absolute add arccos arcsin arcsinh arctan arctan2 arctanh cbrt ceil clip cos cosh cumprod cumsum
        diag diff divide dot exp exp2 expm1 flip floor greater greater_equal heaviside hypot less less_equal log
        log10 log1p log2 logaddexp matmul max maximum mean median min minimum multiply negative outer power prod
        ravel reciprocal sign sin sinc sinh sort sqrt square std subtract sum tan tanh transpose var where""",
    ),
    "jax.nn": (jax.nn, "elu gelu log_sigmoid log_softmax logsumexp relu sigmoid softmax softplus"),
    "jax.scipy.special": (jax.scipy.special, "erf erfc expit gammaln log_ndtr logit ndtr ndtri"),
}

# Functions from arrays to an array, none of which accesses a file or imports a module.
FUNCTIONS: dict[str, ArrayFunction] = OWN_FUNCTIONS | {
    f"{prefix}.{name}": getattr(module, name)
    for prefix, (module, names) in _LIBRARY_FUNCTIONS.items()
    for name in names.split()
}

RUN_ATTRIBUTES = {
    "params": "params",
    "fields": "fields",
    "kept": "kept_indices",
    "moments": "moments",
    "labels": "labels",
    "shares": "branch_probabilities",
    "stats": "stats",
    "info": "info",
}
"""The attributes of `concept_bayes.inference.run.Run`."""

INFO_KEYS = {
    "algebra": "algebra",
    "beta": "beta",
    "data_hashes": "data_hashes",
    "defaults": "defaults",
    "dropped_rows": "dropped_rows",
    "exact_probabilities": "exact_probabilities",
    "independent": "independent",
    "init": "init",
    "device": "device",
    "target_ess": "target_ess",
    "approximation": "approximation",
    "approximate": "approximate",
    "keep": "keep",
    "method": "method",
    "model_problems": "model_problems",
    "moves": "moves",
    "notes": "notes",
    "num_chains": "num_chains",
    "num_samples": "num_samples",
    "num_warmup": "num_warmup",
    "plan": "plan",
    "prior": "prior",
    "problems": "problems",
    "search_problems": "search_problems",
    "seconds": "seconds",
    "seed": "seed",
    "sample_stats_target": "sample_stats_target",
    "versions": "versions",
    "warnings": "warnings",
}
"""The keys of ``Run.info`` and ``Posterior.info``. Any other key, such as a user's, is stored as it is."""

STATS_KEYS = {
    "acceptance_rate": "acceptance_rate",
    "accepted": "accepted",
    "diverging": "diverging",
    "energy": "energy",
    "failed_factorisations": "failed_factorisations",
    "irreversible_steps": "irreversible_steps",
    "labels_accepted": "labels_accepted",
    "lp": "lp",
    "missed_mode": "missed_mode",
    "log_importance_ratio": "log_importance_ratio",
    "n_steps": "n_steps",
    "nonfinite_proposals": "nonfinite_proposals",
    "reached_max_treedepth": "reached_max_treedepth",
    "solver_iterations": "solver_iterations",
    "step_size": "step_size",
    "thinning_factor": "thinning_factor",
    "tree_depth": "tree_depth",
    "unconverged_solves": "unconverged_solves",
}
"""The keys of ``Run.stats``."""
