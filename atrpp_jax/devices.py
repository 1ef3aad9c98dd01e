"""Which devices a process uses, and how arrays get to them."""

from __future__ import annotations

import contextlib
import glob
import os
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial, wraps
from typing import Any, TypeVar

import jax
import jaxlib
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from atrpp_jax.errors import bad_value

AXIS = "devices"
PLATFORMS = ("cpu", "gpu", "tpu")
Tree = TypeVar("Tree")


def _unless_flagged(**options: Any) -> dict[str, Any]:
    """Those of XLA's options that the user has not set in XLA_FLAGS, which they would override."""
    flagged = re.findall(r"--(\w+)", os.environ.get("XLA_FLAGS", ""))
    return {name: value for name, value in options.items() if name not in flagged}


# The `compiler_options` of a `jax.jit` that runs a model. Unlike XLA_FLAGS, they hold once JAX has
# started, and leave the user's other programs alone. JAX takes them on an outermost `jit` only.
COMPILE_MODEL = _unless_flagged(
    xla_gpu_autotune_level=0,
    xla_gpu_enable_triton_gemm=False,
)
# On a CPU these two hand fused sums to YNNPACK, which can then give a wrong number or crash. They
# may give it matrix products alone. See https://github.com/jax-ml/jax/issues/39103 and 39257.
if jaxlib.__version__ in ("0.10.2", "0.11.0"):
    COMPILE_MODEL |= _unless_flagged(
        xla_cpu_experimental_ynn_fusion_type="LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
    )
# Training magnifies a change in the last digit, so it gets no kernel whose order of sums varies.
COMPILE_TRAINING = COMPILE_MODEL | _unless_flagged(xla_gpu_exclude_nondeterministic_ops=True)
# For a program that takes far longer to compile than all its runs do.
COMPILE_QUICKLY = COMPILE_MODEL | _unless_flagged(xla_backend_optimization_level=0)
# For a sampler, which runs no slower at this level and compiles in half the time.
COMPILE_SAMPLER = COMPILE_MODEL | _unless_flagged(xla_backend_optimization_level=1)

# Below this, a CPU device spends longer waiting for the others than computing.
_SMALLEST_CPU_SHARE = 8
# A quarter of the size at which an H100 took 22 ms for a step.
_IDLE_ACCELERATOR_FLOATS = 2**23


def cpu_cores() -> int:
    """The number of CPU cores that this process may use."""
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def visible_gpus() -> list[str]:
    """This process's GPUs, as CUDA_VISIBLE_DEVICES names them. It does not start JAX."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible == "" or os.environ.get("JAX_PLATFORMS") == "cpu":
        return []
    if visible:
        return visible.split(",")
    installed = len(glob.glob("/dev/nvidia[0-9]*"))
    return [str(index) for index in range(installed)]


def in_use() -> str:
    """The devices of this process in words, such as `4 tpu device(s) (TPU v5 lite)`."""
    words = f"{jax.local_device_count()} {jax.default_backend()} device(s)"
    if jax.default_backend() != "cpu":
        words += f" ({jax.local_devices()[0].device_kind})"
    if jax.process_count() > 1:
        words += f", as host {jax.process_index()} of {jax.process_count()}"
    return words


def require(platform: str | None) -> None:
    """Refuses to go on unless JAX runs on that platform. JAX itself falls back to the CPU."""
    if platform is None or platform == jax.default_backend():
        return
    if chosen := os.environ.get("JAX_PLATFORMS"):
        remedy = f"unset JAX_PLATFORMS={chosen}"
    elif platform == "cpu":
        remedy = "set JAX_PLATFORMS=cpu"
    else:
        extra = "cuda" if platform == "gpu" else "tpu"
        remedy = f"check the driver, and install atrpp-jax with the extra [{extra}]"
    raise bad_value("platform", platform, f"JAX runs on {in_use()}; {remedy}")


def use_cpu_cores(batch_sizes: Iterable[int], trials: int = 1) -> None:
    """Makes a device of each CPU core that the work can use, which is faster than threads.

    Does nothing if the user chose a count, or if JAX has started.
    """
    forced = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if forced or jax.config.jax_num_cpu_devices > 0:  # type: ignore[attr-defined]
        return
    sizes = set(batch_sizes)
    useful = max(trials, min(sizes) // _SMALLEST_CPU_SHARE)
    most = max(1, min(cpu_cores(), useful))
    count = max(n for n in range(1, most + 1) if all(size % n == 0 for size in sizes))
    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", count)


def host_devices() -> list[Any]:
    """The CPU's, on which examples are drawn: an accelerator compiles a sampler far more slowly."""
    try:
        return jax.local_devices(backend="cpu")
    except RuntimeError:  # JAX_PLATFORMS leaves it out.
        return jax.local_devices()


def on_the_host() -> contextlib.AbstractContextManager[Any]:
    """Within this, JAX computes on the CPU."""
    is_default = host_devices()[0] == jax.local_devices()[0]
    return contextlib.nullcontext() if is_default else jax.default_device(host_devices()[0])


def host_jit(
    function: Callable[..., Any], static_argnums: Any = (), options: Any = COMPILE_SAMPLER
) -> Callable[..., Any]:
    """As `jax.jit`, for a function that makes examples. It runs on the CPU."""
    compiled = jax.jit(function, static_argnums=static_argnums, compiler_options=options)
    inner = jax.jit(function, static_argnums=static_argnums)

    @wraps(function)
    def run(*arguments: Any) -> Any:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments)):
            return inner(*arguments)  # The program around it has the device and the options.
        with on_the_host():
            return compiled(*arguments)

    return run


def padding_is_free(residual_floats: int) -> bool:
    """Whether a pass with that many numbers in all layers' streams leaves the device idle."""
    return jax.default_backend() != "cpu" and residual_floats <= _IDLE_ACCELERATOR_FLOATS


def split_rows(tree: Tree) -> Tree:
    """Shares each array's first axis among the devices of this process."""
    return jax.device_put(tree, _sharding(tuple(jax.local_devices()), AXIS))


def replicate(tree: Tree) -> Tree:
    """Gives each device of this process a whole copy."""
    whole = _sharding(tuple(jax.local_devices()), None)

    def gathered(leaf: Any) -> Any:
        # Through the host: a direct copy would compile a collective for each shape.
        is_split = isinstance(leaf, jax.Array) and not leaf.is_fully_replicated
        return np.asarray(leaf) if is_split else leaf

    return jax.device_put(jax.tree.map(gathered, tree), whole)


def split_shapes(tree: Tree) -> Tree:
    """The shape, type and sharding that `split_rows` would give each array."""
    return _shapes(tree, _sharding(tuple(jax.local_devices()), AXIS))


def replicated_shapes(tree: Tree) -> Tree:
    """Those that `replicate` would give."""
    return _shapes(tree, _sharding(tuple(jax.local_devices()), None))


def over_rows(function: Callable[[Any, Any], Any], shared: Any, rows: Any) -> Any:
    """`function(shared, rows)` with each device on its own rows. Call it inside `jit`.

    Left to itself, XLA would add collectives, and several of those in flight can deadlock a CPU.
    """
    split = _sharding(tuple(jax.local_devices()), AXIS)
    specs: Any = {"in_specs": (PartitionSpec(), split.spec), "out_specs": split.spec}
    return jax.shard_map(function, mesh=split.mesh, check_vma=False, **specs)(shared, rows)


def mapped(
    function: Callable[..., Any], group: Sequence[Any], spec: Any, options: dict[str, Any]
) -> Any:
    """Compiled, with each device of the `group` on its own part of every array, by the `spec`."""
    split = NamedSharding(_sharding(tuple(group), None).mesh, spec)
    specs: Any = {"in_specs": spec, "out_specs": spec}
    each = jax.shard_map(function, mesh=split.mesh, check_vma=False, **specs)
    return jax.jit(each, in_shardings=split, out_shardings=split, compiler_options=options)


def placed(tree: Tree, group: Sequence[Any], spec: Any) -> Tree:
    """As `mapped` wants its inputs. With several hosts, JAX will not split NumPy's arrays."""
    return jax.device_put(tree, NamedSharding(_sharding(tuple(group), None).mesh, spec))


def pmap(function: Callable[..., Any], group: Sequence[Any]) -> Any:
    """As `jax.pmap` over `AXIS`, which takes no compiler options. `one_each` places its inputs."""

    @wraps(function)
    def on_one_device(*arguments: Any) -> Any:
        results = function(*jax.tree.map(lambda x: x[0], arguments))
        return jax.tree.map(lambda x: x[None], results)

    return mapped(on_one_device, group, PartitionSpec(AXIS), COMPILE_TRAINING)


def one_each(tree: Tree, group: Sequence[Any]) -> Tree:
    """Gives each device of this process one row. The `group` may hold those of other hosts too."""
    place = partial(jax.make_array_from_process_local_data, _sharding(tuple(group), AXIS))
    return jax.tree.map(place, tree)


def shapes_of_one_each(tree: Tree, group: Sequence[Any]) -> Tree:
    """The shape, type and sharding that `one_each` would give each array."""
    split = _sharding(tuple(group), AXIS)
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((len(group), *x.shape[1:]), x.dtype, sharding=split), tree
    )


def shareable(rows: int) -> int:
    """Rounds a number of rows up to one that `split_rows` takes: a multiple of the device count."""
    device_count = jax.local_device_count()
    rows_per_device = (max(rows, 1) + device_count - 1) // device_count
    return rows_per_device * device_count


def _shapes(tree: Tree, sharding: NamedSharding) -> Tree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


@cache
def _sharding(devices: tuple[Any, ...], axis: str | None) -> NamedSharding:
    spec = PartitionSpec(axis) if axis else PartitionSpec()
    return NamedSharding(Mesh(np.array(devices), (AXIS,)), spec)
