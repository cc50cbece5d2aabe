"""The intermediate representation of a model, which inference and the NumPyro interop consume."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import jax
import numpy as np
from jax.tree_util import Partial
from scipy import sparse

from concept_bayes.linalg.compilation import CompiledFunction
from concept_bayes.linalg.null_space import select_pivots
from concept_bayes.lowering.assembly import Assembly
from concept_bayes.lowering.density import build_term_energy
from concept_bayes.lowering.energy_terms import EnergyTerm, LikelihoodTerm
from concept_bayes.lowering.layout import FieldLayout
from concept_bayes.lowering.logic import OrGraph
from concept_bayes.lowering.normalizer import DataNormalizer, PriorNormalizer
from concept_bayes.lowering.term_values import TermValueIndex, TermValues
from concept_bayes.lowering.terms import (
    LoweredCovarianceTerm,
    LoweredFactors,
    LoweredQuadraticTerm,
    LoweredTerm,
    select_active_terms,
    select_covariance_terms,
    select_quadratic_terms,
    split_independent_terms,
)
from concept_bayes.model.concept import Concept, DataConcept
from concept_bayes.model.defaults.fill import Defaults
from concept_bayes.model.expression import Constant, Expr, get_constant_value
from concept_bayes.model.field import Field
from concept_bayes.model.parameter_space import ParameterSpace, validate_parameter_values
from concept_bayes.model.term import ProductTerm


@dataclass(frozen=True, eq=False, repr=False)
class ModelIR:
    """A model as terms on one vector x of unknowns. `lower_model` builds it.

    With unconstrained parameters θ and a configuration c of the ORs, the posterior is proportional to

        p(θ) p(c) N(θ)^β exp(−β E(x, θ, c)) / Z(θ, c),    E = ½ Σ m(c) d²(x, θ) + Σ energy(x, θ)

    on Cx = 0. The first sum is over `gaussian_terms`, with the multiplicities m, and the second over
    `nonquadratic_terms`. N normalizes the conjugate data, and Z the prior terms jointly. The samplers
    evaluate the parts of this formula separately, so that they can cache them.

    Attributes
    ----------
    source_model : Concept
        The model as the user stated it.
    defaults : Defaults
        The model with its omitted strengths, templates and names filled in, and a description of each.
    logic : OrGraph
        The ORs, and the leaves that each configuration contains.
    layout : FieldLayout
        The position of each field in x.
    parameter_space : ParameterSpace
        The map from θ to the parameters by name and their log prior density.
    value_index : TermValueIndex
        The map from the parameters by name to the `TermValues` that the terms read.
    prior_terms, conjugate_terms : tuple of LoweredTerm
        The terms of the quadratic prior concepts, and those of the linear Gaussian data.
    likelihood_terms : tuple of LikelihoodTerm
        One for each other data set.
    product_terms : tuple of ProductTerm
        One for each occurrence of a fuzzy OR or a general distance.
    fuzzy_ors : mapping of str to ProductTerm
        The product terms that are fuzzy ORs, by name.
    density_level_fields : mapping of str to Field
        The auxiliary level of each density, by the name of its data. They are the last fields of the layout.
    optional_field_leaves : mapping of str to int
        For each auxiliary field that some configurations lack, the index of the leaf that introduces it.
    """

    source_model: Concept
    defaults: Defaults
    logic: OrGraph
    layout: FieldLayout
    parameter_space: ParameterSpace
    value_index: TermValueIndex
    prior_terms: tuple[LoweredTerm, ...]
    conjugate_terms: tuple[LoweredTerm, ...]
    likelihood_terms: tuple[LikelihoodTerm, ...]
    product_terms: tuple[ProductTerm, ...]
    fuzzy_ors: Mapping[str, ProductTerm]
    density_level_fields: Mapping[str, Field]
    optional_field_leaves: Mapping[str, int]

    # Structure

    @property
    def model(self) -> Concept:
        """The model with its defaults filled in."""
        return self.defaults.model

    @property
    def constraints(self) -> sparse.csr_array:
        """The matrix C of the declared constraints Cx = 0."""
        return self.layout.constraints

    @cached_property
    def data(self) -> list[DataConcept]:
        """All data sets."""
        return [leaf for leaf in self.logic.leaves if isinstance(leaf, DataConcept)]

    @property
    def nonconjugate_data(self) -> list[DataConcept]:
        """The data sets of `likelihood_terms`."""
        return [term.data for term in self.likelihood_terms]

    @property
    def gaussian_terms(self) -> tuple[LoweredTerm, ...]:
        """The prior and conjugate terms: `quadratic_terms` and `covariance_terms` together."""
        return self.prior_terms + self.conjugate_terms

    @cached_property
    def quadratic_terms(self) -> list[LoweredQuadraticTerm]:
        """The Gaussian terms that are given by a root of their precision."""
        return select_quadratic_terms(self.gaussian_terms)

    @cached_property
    def covariance_terms(self) -> list[LoweredCovarianceTerm]:
        """The Gaussian terms that are given by their covariance."""
        return select_covariance_terms(self.gaussian_terms)

    @property
    def nonquadratic_terms(self) -> tuple[EnergyTerm, ...]:
        """The likelihood and product terms. Every configuration contains all of them."""
        return (*self.likelihood_terms, *self.product_terms)

    @property
    def is_gaussian(self) -> bool:
        """Whether x is Gaussian given the parameters and the configuration."""
        return not (self.likelihood_terms or self.product_terms)

    @cached_property
    def nonquadratic_energy(self) -> Expr:
        """The sum of the energies of `nonquadratic_terms`."""
        zero: Expr = Constant(np.zeros(()))
        return reduce(operator.add, (term.energy for term in self.nonquadratic_terms), zero)

    @cached_property
    def output_fields(self) -> dict[str, Field]:
        """The fields that results store: the user's, and the spatial components of ``bym2`` on their domains."""
        user_fields = self.layout.user_fields
        domains = [field.domain for field in user_fields.values()]
        return {
            name: field
            for name, field in self.layout.fields.items()
            if name in user_fields or (field.domain in domains and name.endswith("_spatial"))
        }

    # Configurations

    def compute_multiplicities(self, configuration: np.ndarray) -> np.ndarray:
        """The array that `LoweredTerm.multiplicity_index` indexes, for ``configuration``.

        Its first half counts the occurrences of each leaf. Its second half is 1 for each absent leaf, whose
        auxiliary fields then have a standard normal pseudo-prior (Carlin and Chib, 1995).
        """
        leaf_counts = self.logic.count_leaves(configuration)
        return np.concatenate([leaf_counts, leaf_counts == 0])

    @cached_property
    def fixed_multiplicities(self) -> np.ndarray:
        """The multiplicities that all configurations share, with NaN for the leaves inside an OR."""
        leaf_counts = np.array(
            [np.nan if any(guards) else len(guards) for guards in self.logic.guards], float
        )
        return np.concatenate([leaf_counts, 0 * leaf_counts])

    def clear_absent_fields(self, x: np.ndarray, configurations: np.ndarray) -> None:
        """In each row of ``x``, zero the output fields that follow their pseudo-prior in its configuration."""
        for name in self.optional_field_leaves.keys() & self.output_fields.keys():
            leaf_index = self.optional_field_leaves[name]
            is_absent = [not self.logic.count_leaves(row)[leaf_index] for row in configurations]
            x[np.array(is_absent, bool), self.layout.slices[name]] = 0

    # Parameters

    def compute_term_values(self, params: Mapping[str, object] | None = None) -> TermValues:
        """Validate the user's value of every parameter, and evaluate the `TermValues` there."""
        values, index = validate_parameter_values(self.model.params, params), self.value_index
        if not index.arrays and all(isinstance(scalar, Constant) for scalar in index.scalars):
            return TermValues(
                values, np.array([get_constant_value(scalar).item() for scalar in index.scalars]), []
            )
        term_values: TermValues = CompiledFunction(index.to_jax_function())(values)
        if not (np.isfinite(term_values.scalars).all() and (term_values.scalars >= 0).all()):
            raise ValueError(
                f"params={dict(params or {})} makes a weight negative or infinite. Give values at which every "
                "sd is positive and every weight is finite and non-negative."
            )
        return term_values

    def compute_generic_values(self, seed: int = 0) -> TermValues:
        """Values in general position: the terms' matrices have the ranks that they have for almost all θ."""
        if not any(term.affine.parametric_parts for term in self.gaussian_terms):
            return self.value_index.build_unit_values(1.0)
        theta = np.random.default_rng(seed).uniform(0.2, 0.8, self.parameter_space.size)
        return CompiledFunction(self.build_theta_function())(theta)[0]

    def build_theta_function(self, terms: Sequence[LoweredTerm] | None = None) -> Partial:
        """The JAX function θ ↦ (its `TermValues`, its log prior density). Only the values of ``terms`` are valid."""
        index = self.value_index
        if terms is not None:
            readers: list[LoweredTerm | LoweredFactors] = [*terms]
            readers += [term.factors for term in terms if term.factors is not None]
            index = index.select(
                {i for reader in readers for i in reader.scalar_indices},
                {i for reader in readers for i in reader.array_indices},
            )
        return Partial(_evaluate_theta, self.parameter_space.to_jax_function(), index.to_jax_function())

    # The parts of the density

    @cached_property
    def data_normalizer(self) -> DataNormalizer:
        """log N(θ), the log normalizer of the conjugate data."""
        return DataNormalizer.from_terms(self.conjugate_terms, len(self.value_index.scalars))

    @cached_property
    def normalized_prior_terms(self) -> list[LoweredTerm]:
        """The prior terms in Z: all but those on fields that a product term leaves without a normalizer."""
        unnormalized = self.defaults.unnormalized_fields
        return [term for term in self.prior_terms if not unnormalized & set(term.residual.fields)]

    def build_normalizer(
        self,
        multiplicities: np.ndarray,
        null_basis: sparse.csr_array,
        reference_values: TermValues,
        beta: float,
    ) -> PriorNormalizer:
        """log Z(θ, c) as a function of the term values. The parameters are those of `PriorNormalizer`."""
        terms = self.normalized_prior_terms
        return PriorNormalizer(self.layout, terms, multiplicities, null_basis, reference_values, beta)

    def build_energy_function(self, terms: Iterable[LoweredTerm] | None = None) -> Partial:
        """The JAX function (x, term values, multiplicities) ↦ E, without the covariance terms.

        Samplers move those in whitened coordinates u, where their energy is ½‖u‖².

        Parameters
        ----------
        terms : iterable of LoweredTerm, optional
            The Gaussian terms to include; by default all. The non-quadratic terms are always included.
        """
        quadratic_terms = self.quadratic_terms if terms is None else select_quadratic_terms(terms)
        return build_term_energy(
            self.layout, quadratic_terms, self.fixed_multiplicities, self.nonquadratic_energy
        )

    def build_pinned_assembly(self, multiplicities: np.ndarray, null_basis: sparse.csr_array) -> Assembly:
        """The active Gaussian terms on their own unknowns, with a pivot of each null direction fixed at zero."""
        terms = select_active_terms(self.gaussian_terms, multiplicities)
        components = split_independent_terms(terms, self.constraints)
        columns = np.concatenate([component.columns for component in components if component.terms])
        columns = np.setdiff1d(columns, select_pivots(null_basis)[0])
        return Assembly(self.layout, terms, multiplicities, self.layout.select_constraints(columns), columns)


def _evaluate_theta(
    constrain_parameters: Partial, evaluate_term_values: Partial, theta: jax.Array
) -> tuple[TermValues[jax.Array], jax.Array]:
    params, log_prior = constrain_parameters(theta)
    return evaluate_term_values(params), log_prior
