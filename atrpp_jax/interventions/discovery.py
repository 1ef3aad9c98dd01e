"""Finds the sites in a block, by tracing it. Nothing is compiled.

The block is traced at three sizes. The axis of a site that follows the batch's size is its batch
axis, and the one that follows the length is its axis over tokens.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.core.tracers import current_trace

from atrpp_jax.interventions.interception import rewrite
from atrpp_jax.models import programs
from atrpp_jax.models.block import Block
from atrpp_jax.models.layers import Site
from atrpp_jax.models.registry import is_own

# The sites of the block itself, and what a mixer's own sites must therefore not be called.
_TAKEN = ("block_input", "mixer_input", "mixer_output", "mlp_output", "state")

# The sizes that are traced: a first piece, a second with its carry, and some chosen outputs.
_BATCH, _OTHER_BATCH = 2, 3
_FIRST, _SECOND, _THIRD, _OUTPUTS = 3, 5, 7, 2


class FoundSite(NamedTuple):
    """A site in one block."""

    path: str  # Of its module, within the block.
    axes: tuple[int, ...] = (0, 1)  # Over the batch, the tokens and, if it has them, the heads.
    heads: int = 0
    size: int = 0  # Numbers for each token.
    after_selection: bool = False  # It sees only the positions whose output is wanted.
    covers_the_past: bool = False  # Given a carry, it also holds the earlier tokens.
    problem: str = ""  # Why it cannot be patched.


class _Call(NamedTuple):
    shape: tuple[int, ...] | None  # None if it was given no array.
    head_axis: int | None
    is_enclosed: bool  # By a transformation such as `scan`, out of which no value can be read.


@lru_cache(maxsize=256)
def sites_in(block: Block) -> dict[str, FoundSite]:
    """By name, in the order in which the block reaches them."""
    first, second, third = _trace(block)
    sites = [
        _describe(path, calls, second.get(path, []), third.get(path, []))
        for path, calls in first.items()
    ]
    paths = [site.path for site in sites if not site.problem]
    unused = _unused(block, paths) if is_own(block.mixer) else []
    problem = "its result is not used, so a patch would do nothing; write x = Site(name=...)(x)"
    return {
        _name(site.path): FoundSite(site.path, problem=problem) if site.path in unused else site
        for site in sites
    }


def _unused(block: Block, paths: list[str]) -> list[str]:
    """Each site gets a switch that blanks it. No output depends on that of an unused one."""

    def run(switches: list[Any]) -> Any:
        def blank(path: str, value: Any) -> Any:
            return jnp.where(switches[paths.index(path)], jnp.zeros_like(value), value)

        x = jnp.zeros((_BATCH, _FIRST, block.config.width))
        params = nn.meta.unbox(block.init(jax.random.key(0), x)["params"])
        return rewrite(lambda: block.apply({"params": params}, x), paths, blank)

    program = jax.make_jaxpr(run)([False] * len(paths)).jaxpr
    read = {id(value) for step in programs.needed_equations(program) for value in step.invars}
    return [path for path, on in zip(paths, program.invars, strict=True) if id(on) not in read]


def _name(path: str) -> str:
    """`mixer/keys` is `keys`, `mixer/inner/keys` is `inner.keys`, and so on."""
    short = path.removeprefix("mixer/").replace("local/mixer/", "local/")
    return (path if short in _TAKEN else short).replace("/", ".")


def _trace(block: Block) -> list[dict[str, list[_Call]]]:
    traces: list[dict[str, list[_Call]]] = []

    def watched(run: Callable[[], Any]) -> Any:
        calls: dict[str, list[_Call]] = collections.defaultdict(list)
        outermost = current_trace()

        def watch(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            output, module = call(*args, **kwargs), context.module
            if isinstance(module, Site) and context.method_name == "__call__":
                is_enclosed = current_trace() != outermost
                seen = _Call(getattr(output, "shape", None), module.head_axis, is_enclosed)
                calls["/".join(module.path)].append(seen)
            return output

        traces.append(calls)
        with nn.intercept_methods(watch):
            return run()

    def run_all() -> None:
        def inputs(batch: int, time: int) -> Any:
            return jnp.zeros((batch, time, block.config.width))

        params = nn.meta.unbox(block.init(jax.random.key(0), inputs(_BATCH, _FIRST))["params"])
        variables, positions = {"params": params}, jnp.zeros((_OTHER_BATCH, _OUTPUTS), jnp.int32)
        _, carry = watched(lambda: block.apply(variables, inputs(_BATCH, _FIRST)))
        watched(lambda: block.apply(variables, inputs(_BATCH, _SECOND), carry))
        watched(lambda: block.apply(variables, inputs(_OTHER_BATCH, _THIRD), None, positions))

    jax.eval_shape(run_all)
    return traces


def _describe(path: str, first: list[_Call], second: list[_Call], third: list[_Call]) -> FoundSite:
    calls = [*first, *second, *third]
    if any(call.is_enclosed for call in calls):
        return FoundSite(path, problem="it is inside a scan, remat, vmap or jit; move it outside")
    if not len(first) == len(second) == len(third) == 1:
        return FoundSite(path, problem="it is not called once in every pass; give each use a site")
    shapes = [call.shape for call in calls if call.shape is not None]
    if len(shapes) < 3:
        return FoundSite(path, problem="it is given no single array; give each array a site")

    sizes = list(zip(*shapes, strict=False))  # For each axis, its size in the three traces.
    changing = [axis for axis, size in enumerate(sizes) if len(set(size)) > 1]
    batch = [axis for axis in changing if sizes[axis] == (_BATCH, _BATCH, _OTHER_BATCH)]
    time = [
        axis
        for axis in changing
        if sizes[axis][0] == _FIRST and sizes[axis][2] in (_THIRD, _OUTPUTS)
    ]
    if (len(batch), len(time), len(changing)) != (1, 1, 2) or len(set(map(len, shapes))) > 1:
        problem = "it needs one axis over the batch and one over the tokens; reshape what it gets"
        return FoundSite(path, problem=problem)

    shape, head_axis = shapes[0], first[0].head_axis
    _, with_carry, with_positions = sizes[time[0]]
    site = FoundSite(
        path,
        axes=(batch[0], time[0]),
        size=math.prod(shape) // (_BATCH * _FIRST),
        after_selection=with_positions == _OUTPUTS,
        covers_the_past=with_carry != _SECOND,
    )
    if head_axis is None:
        return site
    if not -len(shape) <= head_axis < len(shape) or head_axis % len(shape) in changing:
        others = [axis for axis in range(len(shape)) if axis not in changing]
        return FoundSite(path, problem=f"head_axis={head_axis} is no axis over heads; use {others}")
    return site._replace(axes=(*site.axes, head_axis % len(shape)), heads=shape[head_axis])
