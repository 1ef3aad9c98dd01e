"""Which devices train, and how state gets to them and back."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import jax
from flax import jax_utils

from atrpp_jax.errors import bad_value

AXIS = "devices"
Tree = TypeVar("Tree")

# Below this, a CPU device spends longer waiting for the others than computing.
_SMALLEST_CPU_SHARE = 8


def use_cpu_cores(batch_sizes: Iterable[int]) -> None:
    """Makes a device of each CPU core that the batches can use, which is faster than threads.

    Does nothing if the user chose a count, or if JAX has started.
    """
    forced = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if forced or jax.config.jax_num_cpu_devices > 0:  # type: ignore[attr-defined]
        return
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    sizes = set(batch_sizes)
    most = max(1, min(cores or 1, min(sizes) // _SMALLEST_CPU_SHARE))
    count = max(n for n in range(1, most + 1) if all(size % n == 0 for size in sizes))
    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", count)


def check_batch_size(batch_size: int, devices: int) -> None:
    if batch_size % devices:
        remedy = f"{devices} devices cannot share it; use a multiple of {devices}"
        raise bad_value("train.batch_size", batch_size, remedy)


def replicate(tree: Tree, devices: Sequence[Any]) -> Tree:
    return jax_utils.replicate(tree, devices, axis_name=AXIS)


def to_host(replicated: Tree) -> Tree:
    return jax.tree.map(lambda x: jax.device_get(x.addressable_shards[0].data)[0], replicated)
