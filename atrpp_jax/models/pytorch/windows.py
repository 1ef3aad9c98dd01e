"""PyTorch's operations that slide a window along an axis, with ATen's arguments."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from atrpp_jax.models.pytorch.indexing import Sizes


def convolution(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Array:
    """Channels are the second axis."""
    if transposed:
        y: Any = _transposed(x, weight, stride, padding, dilation, output_padding, groups)
    elif x.ndim == 3 and groups == x.shape[1] == len(weight) and stride[0] == 1:
        # On a CPU, XLA's gradient of a depthwise convolution is far slower than this sum.
        padded, taps = jnp.pad(x, [(0, 0), (0, 0), (padding[0],) * 2]), weight.shape[-1]
        length = padded.shape[-1] - dilation[0] * (taps - 1)
        starts = range(0, taps * dilation[0], dilation[0])
        y = sum(weight[:, :, n] * padded[..., at : at + length] for n, at in enumerate(starts))
    else:
        both_sides = [(width, width) for width in padding]
        y = lax.conv_general_dilated(
            x, weight, stride, both_sides, rhs_dilation=dilation, feature_group_count=groups
        )
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))


def unfold(x: Array, dim: int, size: int, step: int) -> Array:
    """The axis then counts windows, and a new last axis runs along each."""
    places = np.arange(0, x.shape[dim] - size + 1, step)[:, None] + np.arange(size)
    return jnp.moveaxis(jnp.take(x, places, dim, mode="clip"), dim % x.ndim + 1, -1)


def max_pool(
    x: Array,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> tuple[Array, Array]:
    """Over the last two axes. Of equal values the first is taken, and gets all the gradient."""
    places, is_inside, _ = _pools(x, size, stride, padding, dilation, ceil_mode)
    flat = x.reshape(*x.shape[:-2], -1)
    pools = jnp.where(is_inside, flat[..., places], -jnp.inf)
    best = pools.argmax(-1, keepdims=True)
    chosen = (jnp.broadcast_to(places, pools.shape), pools)
    where, values = (jnp.take_along_axis(array, best, -1)[..., 0] for array in chosen)
    return values, where


def average_pool(
    x: Array,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Array:
    """Over the last two axes."""
    places, is_inside, is_within_padding = _pools(x, size, stride, padding, (1,), ceil_mode)
    totals = jnp.where(is_inside, x.reshape(*x.shape[:-2], -1)[..., places], 0).sum(-1)
    return totals / (divisor or (is_within_padding if count_include_pad else is_inside).sum(-1))


def _pools(
    x: Array, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> tuple[Any, Any, Any]:
    """Each is `[rows, columns, entries of a pool]`: the places in the last two axes, flattened,
    whether they are inside x, and whether they are inside x with its padding."""
    settings = [np.broadcast_to(one, 2) for one in (size, stride or size, padding, dilation)]
    by_axis = []
    for length, taps, step, pad, gap in zip(x.shape[-2:], *settings, strict=True):
        last = (length + 2 * pad - gap * (taps - 1) - 1) / step
        starts = step * np.arange(1 + (math.ceil if ceil_mode else math.floor)(last)) - pad
        by_axis.append(starts[starts < length, None] + gap * np.arange(taps))
    rows, columns = np.broadcast_arrays(by_axis[0][:, None, :, None], by_axis[1][None, :, None, :])
    places = np.stack([rows, columns], -1).reshape(*rows.shape[:2], -1, 2)
    is_inside = ((places >= 0) & (places < x.shape[-2:])).all(-1)
    is_within_padding = (places < x.shape[-2:] + settings[2]).all(-1)
    return np.where(is_inside, places @ [x.shape[-1], 1], 0), is_inside, is_within_padding


def _transposed(
    x: Array,
    weight: Array,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    output_padding: Sizes,
    groups: int,
) -> Array:
    """A convolution, by the mirrored kernel, of the inputs with `stride - 1` zeros between them."""
    inputs, outputs, *taps = weight.shape
    by_group = weight.reshape(groups, inputs // groups, outputs, *taps).swapaxes(1, 2)
    kernel = jnp.flip(by_group.reshape(groups * outputs, -1, *taps), range(2, weight.ndim))
    before = np.multiply(dilation, np.subtract(taps, 1)) - padding
    widths = list(zip(before, before + output_padding, strict=True))
    return lax.conv_general_dilated(
        x, kernel, [1] * len(taps), widths, stride, dilation, feature_group_count=groups
    )
