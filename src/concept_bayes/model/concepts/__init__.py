"""The prior concepts, and the base classes for new ones. Importing the package registers the built-in ones."""

from concept_bayes.model.concepts import (
    areal,
    autoregression,
    basic,
    equality,
    examples,
    fuzzy,
    kernels,
    kronecker,
    matrix,
    stationary,
    temporal,
)

__all__ = [
    "areal",
    "autoregression",
    "basic",
    "equality",
    "examples",
    "fuzzy",
    "kernels",
    "kronecker",
    "matrix",
    "stationary",
    "temporal",
]
