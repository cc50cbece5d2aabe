"""Forecasts: draws of a field past the last step of an axis, under the Kronecker product of each draw."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from scipy import sparse

from concept_bayes.domains import Location
from concept_bayes.domains.dates import to_numbers
from concept_bayes.domains.matrices import build_selection_matrix
from concept_bayes.domains.product import multiply_rows
from concept_bayes.domains.slices import Slices
from concept_bayes.domains.values import check_size, to_column
from concept_bayes.linalg.compilation import CompiledFunction
from concept_bayes.lowering.assembly import Assembly
from concept_bayes.lowering.logic import OrGraph
from concept_bayes.lowering.lower import lower_model
from concept_bayes.lowering.propriety import PriorNullSpace
from concept_bayes.model.concepts.kronecker import Kronecker
from concept_bayes.model.concepts.quadratic import QuadraticConcept
from concept_bayes.model.evaluation import evaluate_expression
from concept_bayes.model.field import FieldExtension
from concept_bayes.results.kriging import DrawReader, check_extendable, count_leaves, derive_rng


class Forecast:
    """Draws several extensions of one field on a `Product` together, by continuing the recursion of its axis."""

    def __init__(self, logic: OrGraph, extensions: Sequence[FieldExtension]) -> None:
        self.logic, self.base = logic, extensions[0].base
        self.extensions = sorted(extensions, key=lambda extension: extension.name)
        self.points = pd.concat(
            [extension.domain.to_frame() for extension in self.extensions], ignore_index=True
        )
        self.priors = {
            leaf_index: leaf
            for leaf_index, leaf in enumerate(logic.leaves)
            if isinstance(leaf, QuadraticConcept) and self.base.name in leaf.fields
        }

    def select_table_draws(self, draw_count: int) -> np.ndarray:
        """Select the draws for a table, which are all."""
        return np.arange(draw_count)

    def draw_extensions(self, read_draws: DrawReader, beta: float, seed: object) -> dict[str, np.ndarray]:
        """Draw the values of each extension, with one row for each draw of the base field."""
        base_values = read_draws(self.base.name)
        rng = derive_rng(seed, *(extension.name for extension in self.extensions))
        values = np.empty((len(base_values), len(self.points)))
        all_multiplicities = count_leaves(self.logic, list(self.priors), read_draws, len(base_values))
        if ((all_multiplicities > 0).sum(1) != 1).any() or self.base.sum_to_zero:
            raise self._build_error("it needs exactly one prior concept in every branch, and no zero sum")
        for prior, multiplicities in zip(self.priors.values(), all_multiplicities.T, strict=True):
            if not len(rows := np.flatnonzero(multiplicities)):
                continue
            if not isinstance(prior, Kronecker) or prior.e.coordinates.full_domain != self.base.domain:
                raise self._build_error("its prior concept needs kronecker=, on the whole field")
            check_extendable(prior, self.base.name)
            params = {name: read_draws(name)[rows] for name in prior.params}
            known = base_values[rows].reshape(len(rows), -1)
            values[rows] = self._draw_values(prior, known, params, beta * multiplicities[rows], rng)
        offsets = np.cumsum([extension.size for extension in self.extensions])[:-1]
        pairs = zip(self.extensions, np.split(values, offsets, axis=1), strict=True)
        return {extension.name: columns for extension, columns in pairs}

    def _draw_values(
        self,
        prior: Kronecker,
        known: np.ndarray,
        params: Mapping[str, np.ndarray],
        exponents: np.ndarray,
        rng: np.random.Generator,
    ) -> np.ndarray:
        slices, draw_count = prior.slices, len(known)
        (step_count, slice_size), (new_times, step_weights) = slices.nodes.shape, self._locate_steps(slices)
        check_size(len(new_times) * slice_size, "The forecast steps", "Forecast fewer steps.")
        matrix = multiply_rows(step_weights, self._locate_in_slice(slices).matrix)
        innovations = prior.axis_model.build_innovations(prior.axis_model.extend_times(slices, new_times))
        coefficients, precisions = (
            evaluate_expression(e[step_count:], params, draw_count) for e in innovations
        )
        means = (
            np.zeros(draw_count)
            if prior.template is None
            else evaluate_expression(prior.template, params, draw_count)
        )
        ir = lower_model(prior.slice_concept)
        if PriorNullSpace(ir, [np.zeros(0, int)]).user_field_basis.shape[1]:
            raise self._build_error(
                f"{prior.kind}() is intrinsic, so part of each new slice has a flat prior"
            )
        assembly = Assembly(ir.layout, ir.prior_terms, ir.fixed_multiplicities, ir.constraints)
        compute_term_values = CompiledFunction(ir.value_index.to_jax_function())
        order, values = coefficients.shape[2], np.empty((draw_count, matrix.shape[0]))
        history_nodes = slices.nodes[-max(order, 1) :]
        for row in range(draw_count):
            if not row or ir.model.params or exponents[row] != exponents[row - 1]:
                term_values = compute_term_values({name: params[name][row] for name in ir.model.params})
                gaussian = assembly.build_gaussian(term_values, exponents[row])
            noise = gaussian.transform_noise(rng.standard_normal((gaussian.noise_size, len(new_times))))
            steps = list(known[row, history_nodes] - means[row])
            for step, innovation in enumerate(noise[:slice_size].T / np.sqrt(precisions[row, :, None])):
                terms = (
                    value * earlier
                    for value, earlier in zip(coefficients[row, step], steps[::-1], strict=False)
                )
                steps.append(sum(terms, innovation))
            values[row] = matrix @ (np.ravel(steps[len(history_nodes) - 1 :]) + means[row])
        return values

    def _locate_in_slice(self, slices: Slices) -> Location:
        domain = slices.slice_domain
        location = domain.locate(self.points[list(domain.coordinate_names)])
        if not location.is_known.all():
            raise self._build_error(f"only {slices.dim!r} may leave the domain, but other coordinates do")
        return location

    def _locate_steps(self, slices: Slices) -> tuple[np.ndarray, sparse.csr_array]:
        """The positions of the new steps, and the weights of each point on the last known step and on these."""
        if slices.dim not in self.points or slices.line.embedding is None:
            raise self._build_error(f"its axis {slices.dim!r} has no positions past its end")
        column, last = to_column(self.points[slices.dim]), slices.get_times("A forecast")[-1]
        if not slices.line.axes:
            times, indices = np.unique(to_numbers(column), return_inverse=True)
            if times[0] <= last:
                raise self._build_error(f"some locations are not past the last step of {slices.dim!r}")
            return times, build_selection_matrix(indices + 1, len(times) + 1)
        (axis,) = slices.line.axes
        if np.isnan(offsets := axis.find_indices_past_end(column) - (axis.size - 1)).any():
            raise self._build_error(f"some locations are not past the last step of {slices.dim!r}")
        upper = np.ceil(offsets).astype(int)
        count, fractions = int(upper.max()), (upper - offsets)[:, None]
        check_size(count, "The forecast steps", "Forecast fewer steps.")
        earlier, later = (build_selection_matrix(upper - lag, count + 1) for lag in (1, 0))
        return last + axis.step * np.arange(1, count + 1), sparse.csr_array(
            earlier * fractions + later * (1 - fractions)
        )

    def _build_error(self, problem: str) -> ValueError:
        return ValueError(
            f"The field {self.base.name!r} has no forecast at {self.points.iloc[0].to_dict()}: {problem}. Include "
            "these locations in its domain, and sample again."
        )
