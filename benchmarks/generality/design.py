"""The factors of a generated model, and a balanced choice of their levels for each seed."""

from collections import Counter
from dataclasses import dataclass
from functools import cache

import numpy as np

BLOCK_SIZE = 60  # consecutive seeds that are balanced together
FIXED_PERIOD = 5  # one seed in this many has no learned parameter

_GRID_PRIORS = ("smooth1", "smooth2", "matern0.5", "matern1", "matern1.5", "matern2.5", "rbf", "near", "sum")
_GRID_MAPS = ("nodes", "subset", "interpolation", "blur", "projection", "asinh", "exp_blur")
PRIORS = dict.fromkeys(("line", "image", "volume"), _GRID_PRIORS) | {
    "graph": ("icar", "bym2", "sum"),
    "points": ("matern0.5", "matern1.5", "matern2.5", "rbf", "sum"),
    "groups": ("near", "sum"),
}
FORWARD_MAPS = dict.fromkeys(("line", "image", "volume"), _GRID_MAPS) | {
    "graph": ("nodes", "subset", "projection", "asinh"),
    "points": ("nodes", "subset", "asinh"),
    "groups": ("rows",),
}
SIZES = ("small", "medium", "large")
LIKELIHOODS = ("gaussian", "poisson", "binomial", "negative_binomial", "student_t")


@dataclass(frozen=True)
class Design:
    """The level of each factor. Weak binomial data are Bernoulli."""

    domain: str
    size: str
    prior: str
    forward_map: str
    likelihood: str
    data_strength: str
    has_covariates: bool
    learns_parameters: bool

    def __str__(self):
        return (
            f"{self.size} {self.domain}, {self.prior}{' + covariates' * self.has_covariates}"
            f"{'' if self.learns_parameters else ' (fixed)'}, {self.forward_map}, "
            f"{self.data_strength} {self.likelihood}"
        )


def list_priors(domain, size):
    """rbf is limited to 6,000 nodes, and the peer's dense kernel on a small volume has no Bessel function."""
    excluded = {"rbf"} if size == "large" and domain != "points" else set()
    excluded |= {"matern1"} if (domain, size) == ("volume", "small") else set()
    return [prior for prior in PRIORS[domain] if prior not in excluded]


def select_design(seed):
    return _build_block(seed // BLOCK_SIZE)[seed % BLOCK_SIZE]


@cache
def _build_block(block_index):
    """Each level is the one that has occurred least with the domain, and then with the levels chosen before."""
    rng, counts, designs = np.random.default_rng([0, block_index]), Counter(), []

    def select_level(levels, selected):
        def compute_cost(level):
            pair_counts = [counts[level, other] for other in selected]
            return pair_counts[:1], counts[level] + sum(pair_counts), rng.random()

        level = min(levels, key=compute_cost)
        counts.update([level, *((level, other) for other in selected)])
        selected.append(level)

    for index in range(BLOCK_SIZE):
        selected = []
        select_level(PRIORS, selected)
        select_level(SIZES, selected)
        domain, size = selected
        for levels in (list_priors(domain, size), FORWARD_MAPS[domain], LIKELIHOODS, ("weak", "strong")):
            select_level(levels, selected)
        select_level((False, True), selected)
        designs.append(Design(*selected, learns_parameters=index % FIXED_PERIOD != FIXED_PERIOD - 1))
    return designs
