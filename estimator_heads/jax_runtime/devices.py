"""Finds JAX's devices by TensorFlow's names for them."""

import contextlib
from collections.abc import Sequence

import jax

Place = tuple[str, int]
"""A platform such as `"gpu"`, and a position among a process's devices of that platform."""


def make_cpus(places: Sequence[Place]) -> None:
    """Has JAX split the CPU into as many devices as are named, unless it has started already."""
    needed = max((index + 1 for platform, index in places if platform == "cpu"), default=1)
    if needed > max(jax.config.jax_num_cpu_devices, 1):
        with contextlib.suppress(RuntimeError):  # `find` then reports any that are missing.
            jax.config.update("jax_num_cpu_devices", needed)


def find(places: Sequence[Place] | None) -> list[jax.Device]:
    """These devices of each process in turn, or else all of JAX's."""
    if places is None:
        return sorted(jax.devices(), key=lambda device: device.process_index)
    names = [f"{platform}:{index}" for platform, index in places]
    if len(set(places)) < len(places) or len({platform for platform, _ in places}) > 1:
        raise ValueError(f"devices must be distinct and of one kind for JAX, got {names}.")
    make_cpus(places)
    platform, found = places[0][0], list[jax.Device]()
    for process in range(jax.process_count()):
        try:
            own = jax.local_devices(process, platform)
        except RuntimeError:  # JAX has no such platform.
            own = []
        if any(index >= len(own) for _, index in places):
            remedy = (
                "JAX makes its CPUs as it starts: set JAX_NUM_CPU_DEVICES."
                if platform == "cpu"
                else "Install JAX's own build for them, such as jax[tpu] or jax[cuda12]."
            )
            raise ValueError(
                f"devices must be among JAX's {len(own)} {platform.upper()}s, got {names}. {remedy}"
            )
        found += [own[index] for _, index in places]
    return found
