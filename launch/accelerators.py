"""What the name of a TPU, such as `v5litepod-16`, says of its hosts, devices and software.

The runtimes are from Cloud TPU's page on software versions. A host here is a worker, one virtual
machine. The hosts and the memory serve only to foresee the plan: the pod makes its own.
"""

from __future__ import annotations

from typing import NamedTuple

from atrpp_jax.errors import bad_value, choose_from


class Generation(NamedTuple):
    """The number in a name counts cores, and JAX joins the two of a v4 or v5p chip."""

    runtime: str  # Empty if queued resources do not serve it.
    cores_per_device: int
    devices_per_host: int  # In a pod.
    memory_gb: int  # Of a device.
    sizes: range | tuple[int, ...]
    has_flex_start: bool


_SQUARES = (1, 4, 8, 16, 32, 64, 128, 256)
GENERATIONS = {
    "v2": Generation("tpu-ubuntu2204-base", 1, 8, 8, range(8, 513, 8), False),
    "v3": Generation("tpu-ubuntu2204-base", 1, 8, 16, range(8, 2049, 8), False),
    "v4": Generation("tpu-ubuntu2204-base", 2, 4, 32, range(8, 8193, 8), False),
    "v5litepod": Generation("v2-alpha-tpuv5-lite", 1, 4, 16, _SQUARES, True),
    "v5p": Generation("v2-alpha-tpuv5", 2, 4, 95, range(8, 12289, 8), True),
    "v6e": Generation("v2-alpha-tpuv6e", 1, 4, 32, _SQUARES, True),
    "tpu7x": Generation("", 1, 8, 96, (2, *range(8, 18433, 8)), False),
}


class Accelerator(NamedTuple):
    """One TPU or pod."""

    generation: Generation
    hosts: int
    devices_per_host: int


def accelerator(name: str, on_gke: bool = False) -> Accelerator:
    """The hosts are those of a queued resource, or else those that xpk asks for."""
    family, _, size = name.partition("-")
    if family == "v5e":
        raise bad_value("accelerator", name, f"gcloud calls it v5litepod-{size}; write that")
    if family not in GENERATIONS or not size.isdecimal():
        remedy = f"write GENERATION-SIZE, as in v6e-8, and {choose_from(family, GENERATIONS)}"
        raise bad_value("accelerator", name, remedy)
    generation, cores = GENERATIONS[family], int(size)
    if not (generation.runtime or on_gke):
        raise bad_value("accelerator", name, "queued resources do not serve it; use --backend=gke")
    if on_gke and family in ("v2", "v3"):
        raise bad_value("accelerator", name, "xpk does not serve it; use --backend=tpu")
    if cores not in generation.sizes:
        nearest = min(generation.sizes, key=lambda other: abs(other - cores))
        raise bad_value("accelerator", name, f"no such size; the nearest is {family}-{nearest}")
    devices = cores // generation.cores_per_device
    is_one_host = cores <= 8 and not on_gke
    hosts = 1 if is_one_host else max(1, devices // generation.devices_per_host)
    return Accelerator(generation, hosts, devices // hosts)
