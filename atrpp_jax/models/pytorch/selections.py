"""Runs `y[mask] = f(x[mask])`, where the number of chosen rows depends on values.

JAX needs fixed shapes. So `x[mask]` gets as many rows as the mask has entries: first the chosen
ones, and then padding, which is dropped where the rows are written back. That is exact if f treats
each row alone, as an expert of a mixture does. Any other use of such rows is refused.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import torch
from jaxtyping import Array
from torch.utils import _pytree as pytree

_TAKES_THE_COUNT = ("view", "_unsafe_view", "expand", "full", "empty")
_SOFTMAXES = ("_softmax", "_log_softmax")
# Each treats rows alone if its result still has the axis over them.
_BY_ROW = (
    *_TAKES_THE_COUNT, *_SOFTMAXES, "_to_copy", "addmm", "alias", "amax", "amin", "argmax", "bmm",
    "cat", "copy", "detach", "embedding", "full_like", "gelu", "index", "linalg_vector_norm", "max",
    "mean", "min", "mm", "native_layer_norm", "permute", "select", "silu", "slice", "softplus",
    "split_with_sizes", "squeeze", "sum", "unsqueeze", "var",
)  # fmt: skip
_NOWHERE = 2**30  # An index past the end of any axis.


class Selections:
    """Which rows are chosen ones, by PyTorch's symbol for their count."""

    def __init__(self) -> None:
        self._is_chosen: dict[str, Array] = {}

    def apply(self, node: Any, name: str, args: Any, operation: Callable[..., Any]) -> Any:
        """The operation's result, on arguments that may be padded."""
        results, sources = [_shape(node)], [_shape(source) for source in node.all_input_nodes]
        if isinstance(node.meta.get("val"), tuple | list):
            results = [part.shape for part in node.meta["val"] if part is not None]
        if not any(map(_counts, results + sources)):
            return operation(*args)
        if name == "sym_size":
            return args[0].shape[args[1]]
        if name == "nonzero" and not _counts(sources[0]):
            mask = args[0]
            self._is_chosen[str(results[0][0])] = jnp.arange(mask.size) < jnp.count_nonzero(mask)
            return jnp.argwhere(mask, size=mask.size)
        if name in ("index_put", "masked_scatter") and not _counts(results[0]):
            return operation(*self._dropping_padding(node, name, args))
        if not self._treats_rows_alone(node, name, results, sources):
            raise NotImplementedError(f"{name} across entries that a mask has chosen")
        result = operation(*args)
        # Padding is a constant, so that it passes no gradient back, not even NaN.
        is_read = name == "index" and jnp.issubdtype(result.dtype, jnp.inexact)
        return self._padded_with(1, result, results[0]) if is_read else result

    def _treats_rows_alone(self, node: Any, name: str, results: Any, sources: Any) -> bool:
        counts = _counts(results[0])
        if len(counts) != 1 or not self._is_chosen.keys() >= {*counts.values()}:
            return False
        (axis, count), *_ = counts.items()
        if any([*_counts(shape).values()] not in ([], [count]) for shape in sources):
            return False
        if any(map(_is_count, node.all_input_nodes)) and name not in _TAKES_THE_COUNT:
            return False
        if name in _SOFTMAXES:
            return node.args[1] % len(results[0]) != axis
        if name in ("view", "_unsafe_view"):
            (axis_before,) = _counts(sources[0])
            return math.prod(sources[0][:axis_before]) == math.prod(results[0][:axis])
        if name == "index" and _counts(sources[0]):  # It may choose columns, and not rows.
            return not any(map(_counts, sources[1:]))
        return name in _BY_ROW or torch.Tag.pointwise in getattr(node.target, "tags", ())

    def _dropping_padding(self, node: Any, name: str, args: Any) -> Any:
        if name == "masked_scatter":  # It never reaches the padding, if that comes last.
            if _counts(_shape(node.args[2])).keys() != {0}:
                raise NotImplementedError("masked_scatter from chosen columns")
            return args
        indices = [
            index if source is None else self._padded_with(_NOWHERE, index, _shape(source))
            for index, source in zip(args[1], node.args[1], strict=True)
        ]
        return args[0], indices, *args[2:]

    def _padded_with(self, value: int, array: Array, shape: Any) -> Array:
        for axis, count in _counts(shape).items():
            is_chosen = self._is_chosen[count].reshape(-1, *[1] * (array.ndim - 1 - axis))
            array = jnp.where(is_chosen, array, value)
        return array


def _is_count(node: Any) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt)


def _shape(node: Any) -> Any:
    """A count stands for an array of that length."""
    value = next(iter(pytree.tree_leaves(node.meta.get("val"))), None)
    return (value,) if isinstance(value, torch.SymInt) else getattr(value, "shape", ())


def _counts(shape: Any) -> dict[int, str]:
    """By axis, each size that depends on values."""
    return {axis: str(size) for axis, size in enumerate(shape) if not str(size).isdigit()}
