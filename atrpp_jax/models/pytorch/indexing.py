"""PyTorch's operations that choose entries, or write to chosen ones, with ATen's arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

Sizes = Sequence[int]


def along(x: Array, dim: int, index: Any) -> tuple[Any, ...]:
    """The subscript that applies the index to one axis."""
    return (*[slice(None)] * (dim % x.ndim), index)


def gather(x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    """`y[i, j] = x[index[i, j], j]`, for dim 0."""
    kept = [slice(None if axis == dim % x.ndim else size) for axis, size in enumerate(index.shape)]
    return jnp.take_along_axis(x[tuple(kept)], index, dim)


def index(x: Array, indices: Sequence[Any]) -> Array:
    """`x[indices]`."""
    return x[_subscript(indices)]


def index_put(x: Array, indices: Sequence[Any], values: Array, accumulate: bool = False) -> Array:
    """`x[indices] = values`, or `+=`."""
    if indices[-1] is not None and indices[-1].dtype == bool:
        return _put_under_mask(x, len(indices) - 1, indices[-1], values, accumulate)
    places = x.at[_subscript(indices)]
    values = _with_axes(values, jax.eval_shape(places.get).ndim).astype(x.dtype)
    return places.add(values, mode="drop") if accumulate else places.set(values, mode="drop")


def masked_scatter(x: Array, mask: Array, source: Array) -> Array:
    """The source's entries go, in order, to the places that the mask marks."""
    x, mask = jnp.broadcast_arrays(x, mask)
    return _put_under_mask(x, 0, mask, source.ravel(), accumulate=False)


def scatter(x: Array, dim: int, index: Array, source: Any, reduce: str | None = None) -> Array:
    """`x[index[i, j], j] = source[i, j]`, for dim 0. The source may be a number."""
    places = list(jnp.indices(index.shape, sparse=True))
    places[dim] = index
    if jnp.ndim(source):
        source = source[tuple(map(slice, index.shape))]
    method = {None: "set", "multiply": "mul", "amax": "max", "amin": "min"}.get(reduce, reduce)
    if method == "mul":
        raise NotImplementedError("a scatter that multiplies")  # JAX has no gradient for it.
    return getattr(x.at[tuple(places)], str(method))(jnp.asarray(source, x.dtype))


def scatter_reduce(
    x: Array, dim: int, index: Array, source: Array, reduce: str, include_self: bool = True
) -> Array:
    """Each place gets the sum, mean, maximum or minimum of all that is sent to it."""
    counts = scatter(jnp.zeros_like(x), dim, index, 1, "add")
    method = {"sum": "add", "mean": "add", "prod": "multiply"}.get(reduce, reduce)
    if not include_self:
        limits: Any = jnp.finfo if jnp.issubdtype(x.dtype, jnp.inexact) else jnp.iinfo
        neutral = {"amax": limits(x.dtype).min, "amin": limits(x.dtype).max}.get(reduce, 0)
        x = jnp.where(counts > 0, neutral, x)
    total = scatter(x, dim, index, source, method)
    if reduce != "mean":
        return total
    divide = jnp.divide if jnp.issubdtype(x.dtype, jnp.inexact) else jnp.floor_divide
    return divide(total, jnp.maximum(counts + include_self, 1))


def diagonal_scatter(
    x: Array, source: Array, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Array:
    """`x.diagonal(offset, dim1, dim2)[...] = source`."""
    steps = np.arange(source.shape[-1])
    matrices = jnp.moveaxis(x, (dim1, dim2), (-2, -1))
    written = matrices.at[..., steps + max(-offset, 0), steps + max(offset, 0)].set(source)
    return jnp.moveaxis(written, (-2, -1), (dim1, dim2))


def as_strided(x: Array, sizes: Sizes, strides: Sizes, offset: int | None = None) -> Array:
    """`y[i, j]` is entry `offset + i * strides[0] + j * strides[1]` of x, read row by row."""
    return x.ravel()[_strided(sizes, strides, offset)]


def as_strided_scatter(
    x: Array, source: Array, sizes: Sizes, strides: Sizes, offset: int | None = None
) -> Array:
    """Writes the source to those entries."""
    return x.ravel().at[_strided(sizes, strides, offset)].set(source).reshape(x.shape)


def sort(
    x: Array, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Array, Array]:
    """The values and their places. Equal values keep their order."""
    order = jnp.argsort(lax.stop_gradient(x), dim, descending=descending)
    return jnp.take_along_axis(x, order, dim), order


def topk(
    x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Array, Array]:
    """Of equal values the first is taken. PyTorch leaves that choice open."""
    scores = lax.stop_gradient(jnp.moveaxis(x if largest else -x, dim, -1))
    places = jnp.moveaxis(lax.top_k(scores, k)[1], -1, dim)
    return jnp.take_along_axis(x, places, dim), places


def kthvalue(x: Array, k: int, dim: int = -1, keepdim: bool = False) -> list[Array]:
    """The k-th smallest value, and its place."""
    return [lax.index_in_dim(part, k - 1, dim % x.ndim, keepdim) for part in sort(x, dim)]


def running_extreme(running: Any, x: Array, dim: int) -> tuple[Array, Array]:
    """`cummax` or `cummin`. Of equal values the last is taken, and gets all the gradient."""
    axis, values = dim % x.ndim, lax.stop_gradient(x)
    is_record = (values == running(values, axis)) | jnp.isnan(values)
    places = lax.cummax(jnp.where(is_record, lax.broadcasted_iota(int, x.shape, axis), 0), axis)
    return jnp.take_along_axis(x, places, axis), places


def searchsorted(
    ordered: Array,
    values: Any,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Array | None = None,
) -> Array:
    """How many entries of a row are below each value. Their order does not matter to a count."""
    is_below = jnp.less_equal if right or side == "right" else jnp.less
    rows = ordered if ordered.ndim == 1 else ordered[..., None, :]
    return is_below(rows, jnp.asarray(values)[..., None]).sum(-1)


def _strided(sizes: Sizes, strides: Sizes, offset: int | None) -> Any:
    steps = zip(jnp.indices(sizes, sparse=True), strides, strict=True)
    return sum((step * stride for step, stride in steps), offset or 0)


def _subscript(indices: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _with_axes(x: Array, count: int) -> Array:
    """Adds or drops leading axes of size 1."""
    return x.reshape(((1,) * count + x.shape)[x.ndim :])


def _put_under_mask(x: Array, axis: int, mask: Array, values: Array, accumulate: bool) -> Array:
    """The mask covers x's axes from `axis` on. Along that axis of the values, the n-th goes to the
    n-th place that is marked, or one goes to all."""
    later_axes = x.ndim - axis - mask.ndim
    values = _with_axes(values, axis + 1 + later_axes).astype(x.dtype)
    before, count, after = values.shape[:axis], values.shape[axis], values.shape[axis + 1 :]
    if count <= 1:
        spread = values.sum(axis).reshape(*before, *[1] * mask.ndim, *after)
    else:
        ranks = (jnp.cumsum(mask.ravel()) - 1).reshape(mask.shape)
        spread = jnp.take(values, ranks, axis, mode="clip")
    is_marked = mask.reshape(*mask.shape, *[1] * later_axes)
    return jnp.where(is_marked, x + spread if accumulate else spread, x)
