"""Finds the arrays that a Linen model's modules return, and the axis of each that runs over tokens.

Such an array is a tap. A site is a tap with a name, and the outputs of a mixer's own layers are
taps too.

Sizes can agree by chance, so the model is traced at two lengths. The token axis is the first one
that is as long as the input and changes with it. Attention weights `[batch, heads, queries, keys]`
have two, and so position t stands for the row of query t, with all its keys.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Shaped

from atrpp_jax.errors import bad_value, choose_from
from atrpp_jax.interventions.interception import Output, intercept, intercept_enclosed, outputs_of
from atrpp_jax.models.layers import Site

Result = TypeVar("Result")
View = Shaped[Array, "batch time heads channels"]  # A tap without heads has one.
Address = tuple[str, str, int]  # A tap's path, place and call.


class Tap(NamedTuple):
    """One array of one module's output."""

    path: str  # The module's names from the root, joined by slashes.
    shape: tuple[int, ...]  # In a batch of one row.
    token_axis: int | None  # None for an array such as a final state.
    head_axis: int | None = None
    growing_axes: tuple[int, ...] = ()  # Others that change with the length, as attention's keys.
    dtype: Any = np.dtype(np.float32)
    place: str = ""  # Within the module's output, if that is a tuple or another tree.
    call: int = 0  # A module may run several times.
    calls: int = 1
    is_site: bool = False
    is_enclosed: bool = False  # By a transformation such as `nn.remat`.
    is_used: bool = True  # Whether the model's result depends on it.
    problem: str = ""  # Why a user cannot name its module, with the remedy.

    @property
    def has_heads(self) -> bool:
        """Whether it is a site with a `head_axis`."""
        return self.head_axis is not None

    @property
    def heads(self) -> int:
        """1 if it has none."""
        return 1 if self.head_axis is None else self.shape[self.head_axis]

    @property
    def channels(self) -> int:
        """The numbers that it holds for one token and head."""
        others = set(range(len(self.shape))) - {self.token_axis, self.head_axis}
        return math.prod(self.shape[axis] for axis in others)

    def view(self, array: Array) -> View:
        """The array by row, token, head and channel. Without a token axis, it is one token's."""
        batch_axes, front = self._front_axes(array)
        rows = math.prod(array.shape[axis] for axis in batch_axes)
        time = 1 if self.token_axis is None else array.shape[self.token_axis]
        return jnp.moveaxis(array, front, range(len(front))).reshape(rows, time, self.heads, -1)

    def restore(self, view: View, like: Array) -> Array:
        """Undoes `view`."""
        _, front = self._front_axes(like)
        order = [*front, *(axis for axis in range(like.ndim) if axis not in front)]
        moved = view.reshape([like.shape[axis] for axis in order])
        return jnp.moveaxis(moved, range(len(front)), front).astype(like.dtype)

    def _front_axes(self, array: Array) -> tuple[list[int], list[int]]:
        """The batch's axis, which is the one that is larger than for one row, and then the rest."""
        batch = [
            axis
            for axis, (size, for_one_row) in enumerate(zip(array.shape, self.shape, strict=False))
            if size != for_one_row and axis not in (self.token_axis, *self.growing_axes)
        ]
        named = [axis for axis in (self.token_axis, self.head_axis) if axis is not None]
        return batch, [*batch, *named]


def find_taps(
    apply: Callable[[Any, Array], Any], variables: Any, row: jax.ShapeDtypeStruct
) -> list[Tap]:
    """All the arrays of `apply(variables, row)`, in the order in which it computes them.

    `row` is the model's input, `[1, time, ...]`. The model is traced, and nothing is compiled.
    """
    time = row.shape[1]
    outputs = _by_address(outputs_of(apply, variables, row))
    other_shapes = _shapes_at_another_length(apply, variables, row)
    calls = collections.Counter(address[:2] for address in outputs)
    arrays = collections.Counter(path for path, _ in calls)

    taps = []
    for address, output in outputs.items():
        path, place, call = address
        tap = Tap(
            path,
            output.shape,
            token_axis=None,
            place=place,
            call=call,
            calls=calls[path, place],
            is_site=isinstance(output.module, Site),
            is_enclosed=output.is_enclosed,
            is_used=output.is_used,
        )
        if output.seen is None:
            tap = tap._replace(problem="it gives no array that JAX can find; choose another module")
        elif output.is_in_loop:
            tap = tap._replace(problem="it is in a scan or a cond; choose a module around or after")
        else:
            tap = tap._replace(dtype=output.seen.dtype)
            tap = _with_token_axis(tap, time, other_shapes.get(address), arrays[path] == 1)
            tap = _with_head_axis(tap, output)
        taps.append(tap)
    return taps


def why_not_patchable(of_module: Sequence[Tap]) -> str:
    """Given all the taps of one module, why it cannot be patched by position. Empty if it can."""
    if problems := [tap.problem for tap in of_module if tap.problem]:
        return problems[0]
    if any(tap.calls > 1 for tap in of_module):
        return "it runs more than once; choose a module around or after it, or give each use a site"
    if all(tap.token_axis is None for tap in of_module):
        gives = ", ".join(str(tap.shape) for tap in of_module)
        return f"it gives {gives} for one row, and needs one axis over the tokens; choose another"
    return ""


def taps_at(taps: Sequence[Tap], path: str, field: str) -> list[Tap]:
    """That module's arrays that have a token axis. `field` names the user's argument in errors."""
    of_module = [tap for tap in taps if tap.path == path]
    if not of_module:
        valid = dict.fromkeys(tap.path for tap in taps if tap.token_axis is not None)
        raise bad_value(field, path, f"no such module was called; {choose_from(path, valid)}")
    if problem := why_not_patchable(of_module):
        raise bad_value(field, path, problem)
    return [tap for tap in of_module if tap.token_axis is not None]


def with_taps(
    run: Callable[[], Result], taps: Sequence[Tap], change: Callable[[int, View], View]
) -> tuple[Result, list[View]]:
    """Calls `run` with each tap passed through `change(index, view)`, and gives those views too."""
    views = {}

    def change_view(index: int, array: Array) -> Array:
        view = taps[index].view(array)
        views[index] = change(index, view)
        return array if views[index] is view else taps[index].restore(views[index], array)

    return with_arrays(run, taps, change_view), [views[index] for index in range(len(taps))]


def with_arrays(
    run: Callable[[], Result], taps: Sequence[Tap], change: Callable[[int, Array], Array]
) -> Result:
    """Calls `run` with each tap, in its own layout, passed through `change(index, array)`."""
    index_of = {(tap.path, tap.place, tap.call): index for index, tap in enumerate(taps)}
    calls: collections.Counter[tuple[str, str]] = collections.Counter()

    def change_array(path: str, place: str, array: Array) -> Array:
        index = index_of.get((path, place, calls[path, place]))
        calls[path, place] += 1
        return array if index is None else change(index, array)

    reach = intercept_enclosed if any(tap.is_enclosed for tap in taps) else intercept
    result = reach(run, {tap.path for tap in taps}, change_array)
    for tap in taps:
        if calls[tap.path, tap.place] != tap.calls:
            remedy = "it is not called once in every pass; give each use a site"
            raise bad_value("site", tap.path, remedy)
    return result


def _by_address(outputs: Sequence[Output]) -> dict[Address, Output]:
    calls: collections.Counter[tuple[str, str]] = collections.Counter()
    by_address = {}
    for output in outputs:
        by_address[output.path, output.place, calls[output.path, output.place]] = output
        calls[output.path, output.place] += 1
    return by_address


def _shapes_at_another_length(
    apply: Callable[[Any, Array], Any], variables: Any, row: jax.ShapeDtypeStruct
) -> dict[Address, tuple[int, ...]]:
    """Empty if the model takes only this length. Twice it comes first: no padding hides that."""
    batch, time, *rest = row.shape
    for length in (2 * time, time - 1):
        other_row = jax.ShapeDtypeStruct((batch, length, *rest), row.dtype)
        try:
            outputs = _by_address(outputs_of(apply, variables, other_row))
        except Exception:  # Whatever a model raises for a length that it cannot take.
            continue
        shapes = {address: output.shape for address, output in outputs.items()}
        if length > time:
            return shapes
        # A module that has no axis of the shorter length may have been given a padded input.
        following = {path for (path, _, _), shape in shapes.items() if length in shape}
        return {address: shape for address, shape in shapes.items() if address[0] in following}
    return {}


def _with_token_axis(
    tap: Tap, time: int, other_shape: tuple[int, ...] | None, is_only_array: bool
) -> Tap:
    shape = tap.shape
    if other_shape is not None and len(other_shape) == len(shape):
        changing = [axis for axis, size in enumerate(shape) if size != other_shape[axis]]
        token_axis = next((axis for axis in changing if shape[axis] == time), None)
        growing = tuple(axis for axis in changing if axis != token_axis)
        return tap._replace(token_axis=token_axis, growing_axes=growing)
    if shape[:2] == (1, time) and (len(shape) > 2 or is_only_array):  # The usual layout.
        return tap._replace(token_axis=1)
    if time not in shape:
        return tap
    problem = (
        f"its output{tap.place} is {shape}, and the model takes only {time} tokens, so that may or "
        "may not run over them; choose a module that gives [batch, time, width]"
    )
    return tap._replace(problem=problem)


def _with_head_axis(tap: Tap, output: Output) -> Tap:
    head_axis = output.module.head_axis if isinstance(output.module, Site) else None
    if head_axis is None or tap.token_axis is None:
        return tap
    if output.seen.shape != tap.shape:
        return tap._replace(problem="a vmap around it hides which axis is head_axis; move it out")
    rank = len(tap.shape)
    valid = [axis for axis in range(rank) if axis not in (tap.token_axis, *tap.growing_axes)]
    if -rank <= head_axis < rank and head_axis % rank in valid:
        return tap._replace(head_axis=head_axis % rank)
    others = [axis for axis in valid if tap.shape[axis] > 1]
    return tap._replace(problem=f"head_axis={head_axis} is no axis over heads; use {others}")
