"""Finds, reads and replaces every array in a Linen model that has an entry for each token.

A tap is such an array in the output of a module. Sites are taps, and so are the outputs of a
mixer's own layers. The model always gets one row here; callers batch it with `jax.vmap`.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.core.tracers import current_trace
from jaxtyping import Array, Float

from atrpp_jax.interventions.interception import after_each_call
from atrpp_jax.models.layers import Site

Result = TypeVar("Result")
View = Float[Array, "time heads channels"]  # A tap without heads has one.


class Address(NamedTuple):
    """Which array of which module's output."""

    path: str  # The module's names from the root, joined by slashes.
    call: int  # A module may run several times.
    place: str  # Within its output, if that is a tuple or another tree.


class Tap(NamedTuple):
    """An array with an axis over the tokens, and how to see it as a `View`."""

    address: Address
    axes: tuple[int, ...]  # Over the tokens and, if it has them, the heads.
    heads: int
    channels: int
    is_site: bool
    is_complex: bool

    @property
    def has_heads(self) -> bool:
        """Whether it is a site with a `head_axis`."""
        return len(self.axes) == 2

    def view(self, array: Array) -> View:
        """The array by token, head and channel."""
        moved = jnp.moveaxis(array, self.axes, range(len(self.axes)))
        return moved.reshape(len(moved), self.heads, -1)

    def restore(self, view: View, like: Array) -> Array:
        """Undoes `view`."""
        front = range(len(self.axes))
        shape = jnp.moveaxis(like, self.axes, front).shape
        return jnp.moveaxis(view.reshape(shape), front, self.axes).astype(like.dtype)


def intercept(
    run: Callable[[], Result], change: Callable[[Address, nn.Module, Array], Array]
) -> Result:
    """Calls `run`, and passes each array that a module returns through `change`.

    It leaves out modules inside a transformation such as `scan`, from which no value can be read.
    """
    calls: collections.Counter[str] = collections.Counter()
    outermost = current_trace()

    def change_output(module: nn.Module, output: Any) -> Any:
        path = "/".join(module.path)
        if not path or current_trace() != outermost:
            return output
        number = calls[path]
        calls[path] += 1

        leaves, structure = jax.tree.flatten_with_path(output)
        changed = [
            change(Address(path, number, jax.tree_util.keystr(place)), module, leaf)
            if isinstance(leaf, jax.Array)
            else leaf
            for place, leaf in leaves
        ]
        is_same = all(new is old for new, (_, old) in zip(changed, leaves, strict=True))
        return output if is_same else jax.tree.unflatten(structure, changed)

    return after_each_call(run, change_output)


def find_taps(apply: Callable[[Any, Array], Any], variables: Any, time: int) -> list[Tap]:
    """In the order in which the model reaches them. It traces the model, and compiles nothing.

    Sizes can agree by chance, so the token axis is the one that follows the length in a second
    trace. If the model takes only one length, the usual layout `[1, time, ...]` is assumed.
    """
    seen = _outputs(apply, variables, time)
    other_time = time - 1 if time > 2 else time + 1
    try:
        other_seen = _outputs(apply, variables, other_time)
    except Exception:  # Whatever a model raises for a length that it cannot take.
        other_seen = None

    taps = []
    for address, output in seen.items():
        if other_seen is None:
            axis = 1 if output.shape[:2] == (1, time) and len(output.shape) > 2 else None
        else:
            other_shape = other_seen[address].shape if address in other_seen else ()
            axis = _token_axis(output.shape, other_shape, (time, other_time))
        if axis is not None:
            taps.append(_tap(address, output, axis))
    return taps


class _Output(NamedTuple):
    shape: tuple[int, ...]
    is_site: bool
    is_complex: bool
    head_axis: int | None


def _outputs(
    apply: Callable[[Any, Array], Any], variables: Any, time: int
) -> dict[Address, _Output]:
    seen = {}

    def note(address: Address, module: nn.Module, array: Array) -> Array:
        if jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool:
            head_axis = module.head_axis if isinstance(module, Site) else None
            is_site = isinstance(module, Site)
            seen[address] = _Output(array.shape, is_site, jnp.iscomplexobj(array), head_axis)
        return array

    def run(variables: Any, tokens: Array) -> None:
        intercept(lambda: apply(variables, tokens), note)

    jax.eval_shape(run, variables, jax.ShapeDtypeStruct((1, time), jnp.int32))
    return seen


def _token_axis(
    shape: tuple[int, ...], other_shape: tuple[int, ...], times: tuple[int, int]
) -> int | None:
    """The one axis that changes with the length, if its size is the length."""
    if len(shape) != len(other_shape):
        return None
    sizes = list(zip(shape, other_shape, strict=True))
    changing = [axis for axis, (size, other_size) in enumerate(sizes) if size != other_size]
    return changing[0] if len(changing) == 1 and sizes[changing[0]] == times else None


def _tap(address: Address, output: _Output, token_axis: int) -> Tap:
    shape, head_axis = output.shape, output.head_axis
    per_token = math.prod(shape) // shape[token_axis]
    has_head_axis = head_axis is not None and -len(shape) <= head_axis < len(shape)
    if head_axis is None or not has_head_axis or head_axis % len(shape) == token_axis:
        return Tap(address, (token_axis,), 1, per_token, output.is_site, output.is_complex)
    heads, axes = shape[head_axis], (token_axis, head_axis % len(shape))
    return Tap(address, axes, heads, per_token // heads, True, output.is_complex)
