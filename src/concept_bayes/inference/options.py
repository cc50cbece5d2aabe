"""The validated arguments of a run, and its limits."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import jax
import numpy as np

from concept_bayes.domains.values import is_integer
from concept_bayes.inference.plan import PlanRequest
from concept_bayes.lowering.ir import ModelIR
from concept_bayes.model.checks import as_finite_array, as_positive_float
from concept_bayes.model.expression import Param

type ParameterValue = float | list[ParameterValue]

MAX_DRAWS = 10**7
"""The most draws, over all chains, that one run may request."""

MAX_CHAINS = 1024

DEFAULT_BYTES = 2 * 10**9
MAX_BYTES = 16 * 10**9
"""The memory that stored draws fill by default, and the most that they may be asked to fill."""

_MAX_EXTENSION_FACTOR = 20
_STATE_COPIES = 4  # of the fields in a chain: its position, two moments and a block
_MINIMUM_VALUES = {"num_samples": 1, "num_chains": 1, "num_warmup": 0, "seed": 0, "keep": 1}


@dataclass(frozen=True)
class SamplingOptions:
    """The arguments of `concept_bayes.sample`. The method "prior" draws from the prior.

    ``init`` and ``device`` may be given in any form that `sample` takes, and are stored as JSON values.
    """

    beta: float = 1.0
    num_samples: int = 1000
    num_chains: int = 4
    num_warmup: int | None = None
    seed: int = 0
    method: str = "auto"
    keep: int | None = None
    plan: PlanRequest = field(default_factory=PlanRequest)
    init: tuple[Mapping[str, ParameterValue], ...] = ()
    target_ess: float | None = None
    device: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "beta", as_positive_float(self.beta, "beta"))
        object.__setattr__(self, "init", normalize_init(self.init))
        object.__setattr__(self, "device", normalize_device(self.device))
        if self.target_ess is not None:
            object.__setattr__(self, "target_ess", as_positive_float(self.target_ess, "target_ess"))
        for name, minimum in _MINIMUM_VALUES.items():
            value = getattr(self, name)
            if value is None and name in ("num_warmup", "keep"):
                continue
            if not is_integer(value) or value < minimum:
                raise ValueError(f"{name} must be a whole number, {minimum} or more, but is {value!r}.")
            object.__setattr__(self, name, int(value))
        if self.num_chains > MAX_CHAINS:
            raise ValueError(
                f"num_chains is {self.num_chains:,}, and the limit is {MAX_CHAINS:,}. Ask for fewer."
            )
        if (draw_count := self.num_chains * (self.num_samples + (self.num_warmup or 0))) > MAX_DRAWS:
            raise ValueError(
                f"The run asks for {draw_count:,} draws over all chains, and the limit is {MAX_DRAWS:,}. "
                "Lower num_samples, num_warmup or num_chains."
            )

    def to_json(self) -> dict[str, object]:
        """The arguments as JSON values, without the requested plan."""
        values = {name: value for name, value in vars(self).items() if name != "plan"}
        return values | {"init": list(self.init) or None}

    def select_kept_indices(self, ir: ModelIR) -> np.ndarray:
        """The indices of the draws whose fields are stored. Refuses a run that needs too much memory."""
        draw_bytes = self.compute_draw_bytes(ir)
        count = min(self.num_samples, max(1, DEFAULT_BYTES // draw_bytes) if self.keep is None else self.keep)
        _validate_byte_count(
            8 * self.num_chains * _STATE_COPIES * ir.layout.size,
            f"The state of {self.num_chains:,} chains",
            "Lower num_chains.",
        )
        _validate_byte_count(
            count * draw_bytes,
            f"Keeping {count:,} draws of the fields in each chain",
            "Lower keep=; means and sds still use every draw.",
        )
        other_count = 2 * ir.parameter_space.size + len(ir.logic.or_nodes) + int(ir.logic.branch_offsets[-1])
        _validate_byte_count(
            8 * self.num_chains * self.num_samples * other_count,
            f"Storing the parameters and branches of {self.num_samples:,} draws in each chain",
            "Lower num_samples.",
        )
        return (np.arange(1, count + 1) * self.num_samples) // count - 1

    def compute_max_length(self, ir: ModelIR) -> int:
        """The draws in each chain to which ``target_ess`` may extend the run, within the limits on draws and memory."""
        if self.target_ess is None:
            return self.num_samples
        length = int(
            _MAX_EXTENSION_FACTOR * max(self.num_samples, min(self.target_ess, MAX_DRAWS) / self.num_chains)
        )
        while length > self.num_samples:
            try:
                replace(self, num_samples=length).select_kept_indices(ir)
            except ValueError:
                length = length * 3 // 4
            else:
                return length
        return self.num_samples

    def compute_draw_bytes(self, ir: ModelIR) -> int:
        """The size of one draw of the fields from every chain."""
        return 8 * self.num_chains * sum(output.size for output in ir.output_fields.values())


def merge_kept_indices(stored: np.ndarray, requested: np.ndarray, draw_count: int) -> np.ndarray:
    """``requested``, with those of the first ``draw_count`` draws replaced by evenly spaced ``stored`` ones."""
    stored, completed = stored[stored < draw_count], requested[requested < draw_count]
    if not np.isin(completed, stored).all():
        count = min(len(completed), len(stored))
        completed = stored[np.arange(1, count + 1) * len(stored) // max(count, 1) - 1]
    return np.concatenate([completed, requested[requested >= draw_count]])


def _validate_byte_count(byte_count: int, subject: str, advice: str) -> None:
    if byte_count > MAX_BYTES:
        raise ValueError(
            f"{subject} needs {byte_count / 1e9:.0f} GB, and the limit is {MAX_BYTES / 1e9:.0f} GB. {advice}"
        )


def validate_method(method: str) -> str:
    """Return ``method`` if a user may request it."""
    if method not in ("auto", "nuts", "laplace"):
        raise ValueError(f"method must be 'auto', 'nuts' or 'laplace', but is {method!r}.")
    return method


def normalize_init(init: object) -> tuple[dict[str, ParameterValue], ...]:
    """Convert the ``init`` argument to one mapping from parameter name to value for each starting point."""
    points = () if init is None else [init] if isinstance(init, Mapping) else init
    if not isinstance(points, list | tuple) or not all(isinstance(point, Mapping) for point in points):
        raise TypeError(
            "init must map parameters to values, such as {'period': 3.1}, or be a list of such mappings, "
            f"but is {init!r}."
        )
    return tuple(map(_normalize_starting_point, points))


def _normalize_starting_point(point: Mapping[object, object]) -> dict[str, ParameterValue]:
    values: dict[str, ParameterValue] = {}
    for key, value in point.items():
        name = key.name if isinstance(key, Param) else key
        if not isinstance(name, str):
            raise TypeError(f"init has the key {key!r}, which is not a parameter. Use a Param or its name.")
        if name in values:
            raise ValueError(f"init has two values for {name!r}. Give a list of mappings to start from both.")
        values[name] = as_finite_array(value, f"init[{name!r}]").tolist()
    return values


def normalize_device(device: object) -> str | None:
    """Convert the ``device`` argument to "platform" or "platform:index", an index of ``jax.local_devices``."""
    if isinstance(device, jax.Device):
        return f"{device.platform}:{jax.local_devices(backend=device.platform).index(device)}"
    if device is None or (isinstance(device, str) and re.fullmatch(r"[a-z]+(:[0-9]+)?", device)):
        return device
    raise (ValueError if isinstance(device, str) else TypeError)(
        f"device must be a jax.Device or a name such as 'cpu', 'gpu' or 'gpu:1', but is {device!r}."
    )
