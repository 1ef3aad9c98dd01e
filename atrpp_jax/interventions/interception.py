"""Reads and replaces the output of any Linen module, by its path.

Call these inside the jitted function. One that is already traced ignores an outer interceptor.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from atrpp_jax.errors import bad_value, choose_from

Result = TypeVar("Result")


def rewrite(run: Callable[[], Result], path: str, change: Callable[[Array], Array]) -> Result:
    """Calls `run`, passing the output of the module at `path` through `change`.

    If the module returns a tuple, as a mixer does, its first item is the output.
    """
    calls: list[str] = []

    def interceptor(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        output = call(*args, **kwargs)
        if context.method_name != "__call__":
            return output
        calls.append("/".join(context.module.path))
        if calls[-1] != path:
            return output
        if calls.count(path) > 1:
            raise bad_value(
                "path", path, "this module runs more than once; choose one that runs once"
            )
        return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

    with nn.intercept_methods(interceptor):
        result = run()
    if path not in calls:
        raise bad_value(
            "path",
            path,
            f"no such module ran; {choose_from(path, filter(None, dict.fromkeys(calls)))}",
        )
    return result


def record(run: Callable[[], Result], path: str) -> tuple[Result, Array]:
    """Calls `run`, and also gives the output of the module at `path`."""
    seen = []

    def keep(activation: Array) -> Array:
        seen.append(activation)
        return activation

    return rewrite(run, path, keep), seen[0]


def swap(
    run: Callable[[], Result],
    path: str,
    mask: Bool[Array, "batch time"],
    source: Float[Array, "batch time ..."],
) -> Result:
    """Calls `run` with `source` in place of the module's output, at the masked positions."""
    if source.shape[:2] != mask.shape:
        remedy = (
            f"its output has shape {source.shape}; choose a module that gives [batch, time, ...]"
        )
        raise bad_value("path", path, remedy)
    mask = mask.reshape(mask.shape + (1,) * (source.ndim - 2))
    return rewrite(run, path, lambda activation: jnp.where(mask, source, activation))
