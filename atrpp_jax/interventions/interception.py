"""Reads and replaces the output of any Linen module, by its path.

Call these inside the jitted function. One that is already traced ignores an outer interceptor.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from atrpp_jax.errors import bad_value, choose_from

Result = TypeVar("Result")
Replacement = tuple[Bool[Array, "batch time"], Float[Array, "batch time ..."]]


def rewrite(
    run: Callable[[], Result], paths: Collection[str], change: Callable[[str, Array], Array]
) -> Result:
    """Calls `run`, passing the output of the module at each of `paths` through `change`.

    If the module returns a tuple, as a mixer does, its first item is the output.
    """
    calls: list[str] = []

    def interceptor(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        output = call(*args, **kwargs)
        if context.method_name != "__call__":
            return output
        calls.append(path := "/".join(context.module.path))
        if path not in paths:
            return output
        if calls.count(path) > 1:
            raise bad_value(
                "path", path, "this module runs more than once; choose one that does not"
            )
        if isinstance(output, tuple):
            return change(path, output[0]), *output[1:]
        return change(path, output)

    with nn.intercept_methods(interceptor):
        result = run()
    for path in set(paths) - set(calls):
        choices = choose_from(path, filter(None, dict.fromkeys(calls)))
        raise bad_value("path", path, f"no such module ran; {choices}")
    return result


def record(run: Callable[[], Result], paths: Collection[str]) -> tuple[Result, dict[str, Array]]:
    """Calls `run`, and also gives the output of the module at each path."""
    seen: dict[str, Array] = {}
    return rewrite(run, paths, seen.setdefault), seen


def swap(
    run: Callable[[], Result],
    replacements: Mapping[str, Replacement],
    heads: Bool[Array, " heads"] | None = None,
) -> Result:
    """Calls `run` with other outputs at the masked positions, and only in `heads` if given."""

    def change(path: str, activation: Array) -> Array:
        mask, source = replacements[path]
        if source.shape[:2] != mask.shape:
            remedy = f"its output is {source.shape}; choose a module that gives [batch, time, ...]"
            raise bad_value("path", path, remedy)
        mask = mask if heads is None else mask[..., None] & heads
        return jnp.where(
            mask.reshape(mask.shape + (1,) * (source.ndim - mask.ndim)), source, activation
        )

    return rewrite(run, replacements, change)
