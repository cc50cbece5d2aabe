"""Compilation of JAX functions whose data are arguments, so that new data reuse the compiled code.

Such a function is a `jax.tree_util.Partial` of a module-level function: a pytree whose leaves are its arrays.
Two of them with the same tree structure and shapes share one compilation.
"""

from collections.abc import Callable, Generator, Hashable
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache, wraps
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from concept_bayes.linalg.callbacks import use_float64_callbacks

# YNN fusion of reductions can allocate gigabytes on an image.
_COMPILER_OPTIONS: dict[str, str | int] = {"xla_cpu_experimental_ynn_fusion_type": ""}


@cache
def get_host_device() -> jax.Device:
    return jax.local_devices(backend="cpu")[0]


@cache
def is_compiler_option_supported(name: str, value: str | int) -> bool:
    """Whether the installed XLA accepts an option. It rejects every compilation that has an unknown one."""
    try:
        with jax.default_device(get_host_device()):
            jax.jit(lambda: None, compiler_options={name: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def jit[Result](
    function: Callable[..., Result], optimization_level: int = 1, static_argnums: int | None = None
) -> Callable[..., Result]:
    """`jax.jit` with our XLA options. Level 1 compiles a third faster than the default, and runs as fast.

    The result takes ``device=``, and runs on the CPU without it, whatever JAX's default backend is. The options are
    probed at the first call, so that importing a module does not initialize a backend.
    """

    @cache
    def build_jitted() -> Callable[..., Result]:
        requested = _COMPILER_OPTIONS | {"xla_backend_optimization_level": optimization_level}
        supported = {
            name: value for name, value in requested.items() if is_compiler_option_supported(name, value)
        }
        return jax.jit(function, compiler_options=supported, static_argnums=static_argnums)

    def call(*args: object, device: jax.Device | None = None) -> Result:
        with jax.default_device(device or get_host_device()):
            return build_jitted()(*args)

    return call


@jax.tree_util.register_static
@dataclass(frozen=True)
class Static[Value]:
    """A hashable argument of a `Partial` that is part of its tree structure, and so is never traced."""

    value: Value


def use_float64[**Params, Result](function: Callable[Params, Result]) -> Callable[Params, Result]:
    """Decorate ``function`` to run with JAX's float64 enabled, without changing the caller's setting."""

    @wraps(function)
    def call(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        with jax.enable_x64(True):
            return function(*args, **kwargs)

    return call


class Placement(NamedTuple):
    """Where a compiled function runs, by default on the CPU, and in which precision."""

    device: jax.Device | None = None
    dtype: type[np.float32 | np.float64] = np.float64

    @property
    def is_accelerated(self) -> bool:
        return self.device is not None and self.device.platform != "cpu"

    @property
    def device_name(self) -> str:
        """As ``sample(device=)`` takes it."""
        if self.device is None:
            return "cpu"
        index = jax.local_devices(backend=self.device.platform).index(self.device)
        return f"{self.device.platform}:{index}" if index else self.device.platform

    @contextmanager
    def activate(self) -> Generator[None]:
        """Set the precision. A GPU would otherwise round the factors of float32 products to 10 bits."""
        with jax.enable_x64(self.dtype == np.float64), jax.default_matmul_precision("highest"):
            yield

    def transfer[Tree](self, tree: Tree) -> Tree:
        """Copy the arrays of ``tree`` to the device, in this precision."""
        # JAX remembers how it converted an array in one precision, so it must never round a shared one itself.
        if self.dtype == np.float32:
            tree = jax.tree.map(_round_to_32_bits, tree)
        with self.activate():
            return jax.device_put(tree, self.device or get_host_device())


_HOST_PLACEMENT = Placement()


def _round_to_32_bits(leaf: object) -> np.ndarray:
    array = np.asarray(leaf)
    with np.errstate(over="ignore"):
        return array.astype(
            {"f": np.float32, "c": np.complex64, "i": np.int32}.get(array.dtype.kind, array.dtype)
        )


@lru_cache(maxsize=128)
def _compile_structure(structure: Hashable, optimization_level: int) -> Callable[..., object]:
    def call(leaves: list[jax.Array], *args: object) -> object:
        return jax.tree.unflatten(structure, leaves)(*args)

    return jit(use_float64_callbacks(call), optimization_level)


class CompiledFunction:
    """A JAX function that is called from the host, and returns a pytree of NumPy arrays.

    Parameters
    ----------
    function : jax.tree_util.Partial
        The function, with its data bound.
    optimization_level : int
        XLA's optimization level. Use 0 if the function runs so briefly that compilation dominates.
    placement : Placement
        By default, the CPU and float64.
    """

    def __init__(
        self, function: Partial, optimization_level: int = 1, placement: Placement = _HOST_PLACEMENT
    ) -> None:
        self.function, self._optimization_level, self._placement = function, optimization_level, placement
        leaves, structure = jax.tree.flatten(function)
        self._leaves = placement.transfer(leaves)
        self._compiled = _compile_structure(structure, optimization_level)

    def __call__(self, *args: object) -> Any:
        with self._placement.activate():
            return jax.tree.map(
                np.asarray, self._compiled(self._leaves, *args, device=self._placement.device)
            )

    def __reduce__(self) -> tuple[type[CompiledFunction], tuple[Partial, int]]:
        return CompiledFunction, (self.function, self._optimization_level)
