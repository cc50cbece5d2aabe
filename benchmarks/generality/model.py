"""A generated problem as a user would state it, with the public API of concept-bayes."""

import operator
from functools import reduce

import numpy as np
from scipy import sparse

from benchmarks.generality.problem import COEFFICIENT_SD, STUDENT_DF

AXIS_NAMES = ("x", "y", "z")


def build_model(problem):
    """The model to pass to ``cb.sample``."""
    priors, data = build_concepts(problem)
    return reduce(operator.and_, priors.values()) & data


def build_concepts(problem):
    """The prior of each field by its name, and the data."""
    import numpyro.distributions as dist

    import concept_bayes as cb

    parameters = {
        name: cb.Param(name, getattr(dist, each.prior[0])(*each.prior[1:])) if each.prior else each.value
        for name, each in problem.parameters.items()
    }
    domain, priors, terms = _build_domain(cb, problem), {}, []
    for component in problem.components:
        if component.row_indices is None:
            field = cb.Field(component.name, domain)
            terms.append(field)
        else:
            (size,) = component.shape
            levels = cb.Grid(time=size) if component.kind == "smooth" else cb.Labels(range(size))
            field = cb.Field(component.name, levels)
            terms.append(field[component.row_indices])
        priors[component.name] = _build_prior(cb, component, field, parameters)
    predictor = _apply_forward_map(cb, problem, reduce(operator.add, terms))
    if problem.covariates.size:
        coefficients = cb.Field(
            "coef", cb.Labels([f"x{index}" for index in range(problem.covariates.shape[1])])
        )
        priors["coef"] = cb.near(coefficients, 0, sd=COEFFICIENT_SD)
        if len(predictor.shape) > 1:
            predictor = predictor[np.ones(predictor.shape, bool)]
        predictor = predictor + problem.covariates @ coefficients
    arguments = _build_likelihood_arguments(problem, parameters)
    return priors, cb.observe(predictor, problem.y.reshape(predictor.shape), **arguments)


def _build_domain(cb, problem):
    geometry = problem.geometry
    if geometry.edges is not None:
        return cb.Graph(list(map(tuple, geometry.edges.tolist())), nodes=range(geometry.shape[0]))
    if geometry.points is not None:
        return cb.Points(geometry.points)
    return cb.Grid(**dict(zip(AXIS_NAMES, geometry.shape, strict=False)))


def _build_prior(cb, component, field, parameters):
    sd = parameters[f"{component.name}_sd"]
    match component.kind:
        case "near":
            return cb.near(field, 0, sd=sd)
        case "bym2":
            return cb.bym2(field, sd=sd, rho=parameters[f"{component.name}_rho"], template=0)
        case "smooth" if component.is_unit_sd_exact:
            return cb.smooth(field, order=component.order, sd=sd)
        case "smooth":
            return cb.smooth(field, order=component.order, weight=component.unit_sd**2 * sd**-2)
    length = parameters[f"{component.name}_length"]
    if component.nu == np.inf:
        return cb.rbf(field, length, template=0, sd=sd)
    return cb.matern(field, length, nu=component.nu, template=0, sd=sd)


def _apply_forward_map(cb, problem, total):
    import jax.numpy as jnp

    forward_map, shape = problem.forward_map, problem.geometry.shape
    psf = None if forward_map.psf is None else reduce(np.multiply.outer, [forward_map.psf] * len(shape))
    match problem.design.forward_map:
        case "subset":
            return total[np.isin(np.arange(total.size), forward_map.indices).reshape(shape)]
        case "interpolation":
            return total.at(**dict(zip(AXIS_NAMES, forward_map.positions.T, strict=False)))
        case "blur":
            return total.convolve(psf)
        case "exp_blur":
            return cb.apply(jnp.log, cb.apply(jnp.exp, total).convolve(psf))
        case "asinh":
            return cb.apply(jnp.arcsinh, total)
        case "projection":
            rows = np.indices(forward_map.indices.shape)[0]
            entries = forward_map.weights.ravel(), (rows.ravel(), forward_map.indices.ravel())
            return sparse.csr_array(entries, shape=(len(rows), total.size)) @ total
    return total


def _build_likelihood_arguments(problem, parameters):
    family, count_scale = problem.design.likelihood, problem.count_scale
    if family == "binomial" and count_scale == 1:
        return {"family": "bernoulli"}
    return {"family": family} | {
        "gaussian": {"sd": parameters.get("noise")},
        "student_t": {"sd": parameters.get("noise"), "df": STUDENT_DF},
        "poisson": {"exposure": count_scale},
        "binomial": {"trials": count_scale},
        "negative_binomial": {"exposure": count_scale, "concentration": parameters.get("concentration")},
    }[family]
