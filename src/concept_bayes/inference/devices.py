"""The device on which compiled blocks run."""

import jax

_ACCELERATOR_PLATFORM = "gpu"


def resolve_device(name: str) -> jax.Device:
    """The local device called ``name``, such as "cpu", "gpu" or "gpu:1"."""
    platform, _, index = name.partition(":")
    try:
        return jax.local_devices(backend=platform)[int(index or 0)]
    except RuntimeError, IndexError:
        available = sorted({f"{device.platform}:{device.id}" for device in _list_devices()})
        raise ValueError(
            f"device={name!r} is not available. JAX has {', '.join(available)}. Use one of those, or install a "
            "build of JAX for your device."
        ) from None


def find_accelerator() -> jax.Device | None:
    """The first GPU, if JAX's default backend is one."""
    return next((device for device in jax.local_devices() if device.platform == _ACCELERATOR_PLATFORM), None)


def _list_devices() -> list[jax.Device]:
    return [*jax.local_devices(), *jax.local_devices(backend="cpu")]
