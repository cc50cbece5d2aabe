"""The sets of nodes on which fields are defined, with their interpolation and difference operators."""

from concept_bayes.domains import mesh, product
from concept_bayes.domains.axis import Axis
from concept_bayes.domains.base import Domain, decode_domain
from concept_bayes.domains.graph import Graph, get_graph
from concept_bayes.domains.grid import Grid, get_lattice
from concept_bayes.domains.labels import Labels
from concept_bayes.domains.location import Location
from concept_bayes.domains.points import Points
from concept_bayes.domains.spectral import Spectrum

__all__ = [
    "Axis",
    "Domain",
    "Graph",
    "Grid",
    "Labels",
    "Location",
    "Points",
    "Spectrum",
    "decode_domain",
    "get_graph",
    "get_lattice",
    "mesh",
    "product",
]
