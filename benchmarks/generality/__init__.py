"""A seeded generator of ordinary models, each with a plain NumPyro peer of the same posterior.

``generate_model(seed)`` simulates a problem, and ``build_model(problem)`` states it with concept-bayes.
"""

from benchmarks.generality.generator import generate_model
from benchmarks.generality.model import build_model

__all__ = ["build_model", "generate_model"]
