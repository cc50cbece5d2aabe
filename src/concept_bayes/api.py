"""The facade: connects the public methods of `Concept` to their implementations in ``interop/``."""

from concept_bayes.interop.combination import combine_concepts
from concept_bayes.interop.distribution import build_distribution
from concept_bayes.interop.energy import compute_energy
from concept_bayes.interop.log_density import compute_log_density
from concept_bayes.interop.numpyro_model import build_numpyro_model
from concept_bayes.interop.whitened import sample_whitened_prior
from concept_bayes.model.concept import ConceptBackend

CONCEPT_BACKEND = ConceptBackend(
    compute_energy,
    combine_concepts,
    build_distribution,
    sample_whitened_prior,
    compute_log_density,
    build_numpyro_model,
)
