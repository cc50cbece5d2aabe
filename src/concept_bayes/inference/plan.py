"""The plan of a run: its solver, parameterization and kernels, as the planner selects or the user forces them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, cast, get_args

from concept_bayes.linalg.solver import SOLVER_NAMES, SolverName

type ParameterizationName = Literal["collapsed", "whitened", "noncentered", "interweaved", "laplace"]
type KernelName = Literal[
    "potts_exchange",
    "surrogate_nuts",
    "multiple_try",
    "random_walk",
    "field_nuts",
    "field_static_hmc",
    "joint_hmc",
    "numpyro_nuts",
    "interweaving",
]
type Execution = Literal["batch", "scan", "step"]
"""How a block runs: as one batch of independent draws, as compiled loops, or one step at a time on the host."""

KERNEL_DESCRIPTIONS: dict[KernelName, str] = {
    "potts_exchange": "replica exchange with a Potts model of the labels, tested against the exact posterior",
    "surrogate_nuts": "NUTS on a surrogate of the parameters' posterior, tested against the exact posterior",
    "multiple_try": "multiple-try Metropolis between branches and modes",
    "random_walk": "random-walk Metropolis on the parameters, if warm-up finds it necessary",
    "field_nuts": "NUTS on the whitened fields",
    "field_static_hmc": "HMC of fixed length on the whitened fields, if the adapted step size is large",
    "joint_hmc": "HMC on the parameters and the fields together, in a transport that nearly whitens them",
    "numpyro_nuts": "NumPyro's NUTS, with its own integrator and adaptation",
    "interweaving": "perturbation sampling of the fields, interweaved with slice sampling of the parameters",
}
_REQUIRED_PARAMETERIZATIONS: dict[KernelName, ParameterizationName] = {
    "field_nuts": "whitened",
    "joint_hmc": "noncentered",
    "interweaving": "interweaved",
    "numpyro_nuts": "whitened",
}
_FORCED_KEYS = ("solver", "parameterization", "kernels")


@dataclass(frozen=True)
class Plan:
    """What a run does. It depends on the model, the data and β, and not on the seed or the run's length.

    The solver is "mixed" if the configurations have different ones.
    """

    solver: SolverName | Literal["mixed"]
    parameterization: ParameterizationName
    kernels: tuple[KernelName, ...]
    execution: Execution
    reasons: tuple[str, ...]
    device: str = "cpu"

    def to_json(self) -> dict[str, str | list[str]]:
        return {name: value if isinstance(value, str) else list(value) for name, value in vars(self).items()}

    def describe_moves(self) -> str:
        if self.parameterization == "laplace":
            return "independent draws from a Gaussian approximation of the fields, integrated over the parameters"
        if not self.kernels:
            return "independent draws" if self.solver == "cg" else "exact independent draws"
        exact_draws = ["exact draws of the fields"] * (self.parameterization == "collapsed")
        return "; ".join([KERNEL_DESCRIPTIONS[name] for name in self.kernels] + exact_draws)


@dataclass(frozen=True)
class PlanRequest:
    """The parts of a plan that the user forces. The planner selects each part that is None."""

    solver: SolverName | None = None
    parameterization: ParameterizationName | None = None
    kernels: frozenset[KernelName] | None = None

    @classmethod
    def from_argument(cls, plan: object) -> PlanRequest:
        """Validate the ``plan`` argument of `concept_bayes.sample`, and add what its parts imply."""
        if plan is None:
            return cls()
        if not isinstance(plan, Mapping):
            raise TypeError(
                f"plan must be a mapping, such as {{'solver': 'sparse'}} or post.info['plan'], but is {plan!r}."
            )
        for key in plan:
            if key not in (*_FORCED_KEYS, "execution", "reasons", "device"):
                raise ValueError(f"plan has the key {key!r}. Use only {_format_names(_FORCED_KEYS)}.")
        solver, parameterization, kernels = (plan.get(key) for key in _FORCED_KEYS)
        solver = None if solver == "mixed" else solver
        _validate_name("solver", solver, SOLVER_NAMES)
        _validate_name("parameterization", parameterization, get_args(ParameterizationName.__value__))
        if kernels is not None:
            if not isinstance(kernels, list | tuple | set | frozenset) or None in kernels:
                raise TypeError(f"plan['kernels'] must be a list of kernel names, but is {kernels!r}.")
            for name in kernels:
                _validate_name("kernels", name, list(KERNEL_DESCRIPTIONS))
            implied = [value for name, value in _REQUIRED_PARAMETERIZATIONS.items() if name in kernels]
            parameterization = parameterization or (implied[0] if implied else "collapsed")
        if parameterization == "interweaved":
            solver = solver or "cg"
        return cls(
            cast(SolverName | None, solver),
            cast(ParameterizationName | None, parameterization),
            None if kernels is None else frozenset(kernels),
        )

    def allows(self, parameterization: ParameterizationName) -> bool:
        return self.parameterization in (None, parameterization)

    def selects(self, kernel: KernelName, by_default: bool) -> bool:
        return by_default if self.kernels is None else kernel in self.kernels

    def validate_plan(self, plan: Plan) -> None:
        """Refuse a request that the planner could not meet. ``plan`` is the nearest valid one."""
        forced = self.solver, self.parameterization, None if self.kernels is None else sorted(self.kernels)
        actual = plan.solver, plan.parameterization, sorted(plan.kernels)
        for key, forced_value, actual_value in zip(_FORCED_KEYS, forced, actual, strict=True):
            if forced_value not in (None, actual_value):
                raise ValueError(
                    f"plan asks for {key} {forced_value!r}, which cannot sample this model together with the "
                    f"other settings. Omit {key!r} from plan, or give {actual_value!r}. "
                    + " ".join(plan.reasons)
                )


def _validate_name(key: str, name: object, valid_names: Sequence[str]) -> None:
    if name is not None and not (isinstance(name, str) and name in valid_names):
        raise ValueError(f"plan[{key!r}] has the name {name!r}. Use one of {_format_names(valid_names)}.")


def _format_names(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))
