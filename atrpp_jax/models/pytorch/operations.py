"""PyTorch's basic operations in JAX, by their names in ATen and with its arguments.

PyTorch itself breaks most others down into these. The caller gives each result its right type.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax
from jaxtyping import Array

from atrpp_jax.models.pytorch import indexing, linear_algebra, windows
from atrpp_jax.models.pytorch.indexing import along

_SAME_NAME = (
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "bitwise_and", "bitwise_not",
    "bitwise_or", "bitwise_xor", "ceil", "copysign", "cos", "cosh", "exp", "exp2", "expm1", "floor",
    "fmax", "fmin", "fmod", "hypot", "isinf", "isnan", "log", "log10", "log1p", "log2", "logaddexp",
    "logical_and", "logical_not", "logical_or", "logical_xor", "maximum", "minimum", "pow",
    "reciprocal", "remainder", "round", "sign", "signbit", "sin", "sinh", "sqrt", "tan", "tanh",
    "trunc", "where",
)  # fmt: skip
_SPECIAL = ("digamma", "erf", "erfc", "lgamma")
_OPERATORS = ("eq", "ge", "gt", "le", "lt", "mul", "ne", "neg")


def _axes(dim: Any) -> Any:
    """An empty list stands for all."""
    return tuple(dim) or None if isinstance(dim, Sequence) else dim


def _reduction(reduce: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, dim=None, keepdim=False: reduce(x, axis=_axes(dim), keepdims=keepdim)


def _extreme(reduce: Callable[..., Array], find: Callable[..., Array]) -> Callable[..., Any]:
    def operation(x: Array, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            return reduce(x)
        return reduce(x, dim, keepdims=keepdim), find(x, dim, keepdims=keepdim)

    return operation


def _slice(x: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Array:
    return x[along(x, dim, slice(*slice(start, end, step).indices(x.shape[dim])))]


def _slice_scatter(
    x: Array, source: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Array:
    return x.at[along(x, dim, slice(*slice(start, end, step).indices(x.shape[dim])))].set(source)


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "floor":
        return jnp.floor_divide(a, b)
    return jnp.trunc(jnp.divide(a, b)) if rounding_mode else jnp.divide(a, b)


def _clamp(x: Array, min: Any = None, max: Any = None) -> Array:
    """A value that is at a bound has the gradient that the installed PyTorch gives it.

    Before 2.14 it keeps all of it. From then on it shares it with a bound that is a tensor, and
    has none at a bound that is a number.
    """
    for bound, is_beyond, nearer in ((min, jnp.less, jnp.maximum), (max, jnp.greater, jnp.minimum)):
        if bound is None:
            continue
        if torch.__version__ < "2.14":
            x = jnp.where(is_beyond(x, bound), bound, x)
        elif isinstance(bound, jax.Array):
            x = nearer(x, bound)
        else:
            x = jnp.where(is_beyond(x, bound) | (x == bound), bound, x)
    return x


def _hardtanh(x: Array, low: float = -1, high: float = 1) -> Array:
    """A value that is at a bound has no gradient."""
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x))


def _expand(x: Array, sizes: Sequence[int], implicit: bool = False) -> Array:
    padded = (1,) * (len(sizes) - x.ndim) + x.shape
    return jnp.broadcast_to(x, [a if b == -1 else b for a, b in zip(padded, sizes, strict=True)])


def _squeeze(x: Array, dim: Any = None) -> Array:
    axes = range(x.ndim) if dim is None else dim if isinstance(dim, Sequence) else [dim]
    return jnp.squeeze(x, [axis for axis in axes if x.ndim and x.shape[axis] == 1])


def _pad(x: Array, widths: Sequence[int], value: float = 0) -> Array:
    """The widths come in pairs, from the last axis backwards."""
    pairs = [(before, after, 0) for before, after in zip(widths[::2], widths[1::2], strict=True)]
    return lax.pad(x, jnp.array(value, x.dtype), [(0, 0, 0)] * (x.ndim - len(pairs)) + pairs[::-1])


def _split(x: Array, sizes: Sequence[int], dim: int = 0) -> Sequence[Array]:
    return lax.split(x, sizes, dim % x.ndim)


def _layer_norm(x: Array, shape: Sequence[int], weight: Any, bias: Any, epsilon: float) -> Any:
    axes = tuple(range(-len(shape), 0))
    mean, scale = x.mean(axes, keepdims=True), lax.rsqrt(x.var(axes, keepdims=True) + epsilon)
    y = (x - mean) * scale * (1 if weight is None else weight) + (0 if bias is None else bias)
    return y, mean, scale


def _group_norm(x: Array, weight: Any, bias: Any, *sizes: Any) -> Any:
    batch, _, _, groups, epsilon = sizes
    y, mean, scale = _layer_norm(x.reshape(batch, groups, -1), [0], None, None, epsilon)
    by_channel = jnp.moveaxis(y.reshape(x.shape), 1, -1)
    by_channel = by_channel * (1 if weight is None else weight) + (0 if bias is None else bias)
    return jnp.moveaxis(by_channel, -1, 1), mean[..., 0], scale[..., 0]


def _vector_norm(x: Array, order: float = 2, dim: Any = None, keepdim: bool = False) -> Array:
    """As in PyTorch, its gradient at 0 is 0."""
    if order == math.inf:
        return jnp.max(abs(x), _axes(dim), keepdims=keepdim)
    if not order > 0:
        raise NotImplementedError(f"a norm of order {order}")
    total = (abs(x) ** order).sum(_axes(dim), keepdims=keepdim)
    return jnp.where(total > 0, jnp.where(total > 0, total, 1) ** (1 / order), 0)


def _variance(x: Array, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Array:
    return x.var(_axes(dim), ddof=1 if correction is None else correction, keepdims=keepdim)


def _variance_and_mean(
    x: Array, dim: Any = None, correction: Any = None, keepdim: bool = False
) -> tuple[Array, Array]:
    return _variance(x, dim, correction, keepdim), x.mean(_axes(dim), keepdims=keepdim)


def _product_and_bias(bias: Array, a: Array, b: Array, beta: float = 1, alpha: float = 1) -> Array:
    return beta * bias + alpha * (a @ b)


def _distances(a: Array, b: Array, order: float, compute_mode: int | None = None) -> Array:
    return _vector_norm(a[..., :, None, :] - b[..., None, :, :], order, -1)


def _fourier(x: Array, dim: Sequence[int], normalization: int, onesided: bool) -> Array:
    transform = jnp.fft.rfftn if onesided else jnp.fft.fftn
    return transform(x, axes=dim, norm=("backward", "ortho", "forward")[normalization])


def _inverse_fourier(x: Array, dim: Sequence[int], normalization: int, last_size: int) -> Array:
    sizes = [*(x.shape[axis] for axis in dim[:-1]), last_size]
    return jnp.fft.irfftn(x, sizes, dim, norm=("forward", "ortho", "backward")[normalization])


def _complex_fourier(x: Array, dim: Sequence[int], normalization: int, forward: bool) -> Array:
    if forward:
        return _fourier(x, dim, normalization, onesided=False)
    return jnp.fft.ifftn(x, axes=dim, norm=("forward", "ortho", "backward")[normalization])


def _unchanged(x: Array, non_blocking: bool = False) -> Array:
    return x


OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(jnp, name) for name in _SAME_NAME},
    **{name: getattr(operator, name) for name in _OPERATORS},
    # Entry by entry.
    "add": lambda a, b, alpha=1: a + (b if alpha == 1 else alpha * b),
    "sub": lambda a, b, alpha=1: a - (b if alpha == 1 else alpha * b),
    "div": _divide,
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), jnp.left_shift),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), jnp.right_shift),
    "abs": lambda x: abs(x) if jnp.iscomplexobj(x) else x * jnp.sign(x),  # Its slope at 0 is 0.
    "clamp": _clamp,
    **{name: getattr(lax, name) for name in _SPECIAL},
    "erfinv": lax.erf_inv,
    "hardtanh": _hardtanh,
    "rsqrt": lambda x: lax.rsqrt(1.0 * x),
    "sigmoid": jax.nn.sigmoid,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "leaky_relu": lambda x, slope=0.01: jnp.where(x > 0, x, slope * x),
    "elu": lambda x, alpha=1, scale=1, inner=1: (
        scale * jnp.where(x > 0, x, jax.nn.elu(inner * x, alpha))
    ),
    "gelu": lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh"),
    "softplus": lambda x, beta=1, threshold=20: jax.nn.softplus(beta * x) / beta,
    "log_sigmoid_forward": lambda x: (jax.nn.log_sigmoid(x), None),
    # Copies.
    **dict.fromkeys(("alias", "clone", "lift_fresh_copy", "_to_copy"), _unchanged),
    "detach": lax.stop_gradient,
    "copy": lambda x, source, non_blocking=False: jnp.broadcast_to(source, x.shape),
    # New arrays.
    "arange": jnp.arange,
    "full": jnp.full,
    "full_like": lambda x, value: jnp.full(x.shape, value),
    "scalar_tensor": jnp.asarray,
    "empty": jnp.zeros,
    **dict.fromkeys(("empty_strided", "empty_permuted"), lambda sizes, _: jnp.zeros(sizes)),
    # Shapes.
    **dict.fromkeys(("view", "_unsafe_view"), jnp.reshape),
    "permute": jnp.transpose,
    "expand": _expand,
    "repeat": jnp.tile,
    "squeeze": _squeeze,
    "unsqueeze": jnp.expand_dims,
    "flip": jnp.flip,
    "diagonal": jnp.diagonal,
    "constant_pad_nd": _pad,
    "cat": lambda xs, dim=0: jnp.concatenate([x for x in xs if x.shape != (0,)], dim),
    "split_with_sizes": _split,
    # Indexing.
    "slice": _slice,
    "select": lambda x, dim, index: x[along(x, dim, index)],
    "slice_scatter": _slice_scatter,
    "select_scatter": lambda x, source, dim, index: x.at[along(x, dim, index)].set(source),
    "diagonal_scatter": indexing.diagonal_scatter,
    "index": indexing.index,
    "index_select": lambda x, dim, index: jnp.take(x, index, dim),
    "embedding": lambda table, index, *_: table[index],
    "gather": indexing.gather,
    "as_strided": indexing.as_strided,
    "as_strided_scatter": indexing.as_strided_scatter,
    "index_put": indexing.index_put,
    "masked_scatter": indexing.masked_scatter,
    "scatter": indexing.scatter,
    "scatter_add": partial(indexing.scatter, reduce="add"),
    "scatter_reduce": indexing.scatter_reduce,
    # Order.
    "sort": indexing.sort,
    "topk": indexing.topk,
    "kthvalue": indexing.kthvalue,
    "cummax": partial(indexing.running_extreme, lax.cummax),
    "cummin": partial(indexing.running_extreme, lax.cummin),
    "searchsorted": indexing.searchsorted,
    "bucketize": lambda x, bounds, **side: indexing.searchsorted(bounds, x, **side),
    # Windows.
    "convolution": windows.convolution,
    "unfold": windows.unfold,
    "max_pool2d_with_indices": windows.max_pool,
    "avg_pool2d": windows.average_pool,
    # Along axes.
    **{name: _reduction(getattr(jnp, name)) for name in ("sum", "mean", "prod", "any", "argmax")},
    "argmin": _reduction(jnp.argmin),
    "amax": _reduction(jnp.max),
    "amin": _reduction(jnp.min),
    "max": _extreme(jnp.max, jnp.argmax),
    "min": _extreme(jnp.min, jnp.argmin),
    "var": _variance,
    "var_mean": _variance_and_mean,
    "linalg_vector_norm": _vector_norm,
    "cumsum": jnp.cumsum,
    "cumprod": jnp.cumprod,
    "logcumsumexp": lambda x, dim: lax.cumlogsumexp(x, dim % x.ndim),
    "_softmax": lambda x, dim, _: jax.nn.softmax(x, dim),
    "_log_softmax": lambda x, dim, _: jax.nn.log_softmax(x, dim),
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    # Products.
    **dict.fromkeys(("mm", "bmm"), jnp.matmul),
    **dict.fromkeys(("addmm", "addmv"), _product_and_bias),
    "_cdist_forward": _distances,
    # Linear algebra.
    "linalg_solve_triangular": linear_algebra.solve_triangular,
    "triangular_solve": linear_algebra.triangular_solve,
    "_linalg_solve_ex": linear_algebra.solve,
    "linalg_inv_ex": linear_algebra.inverse,
    "linalg_cholesky_ex": linear_algebra.cholesky,
    "cholesky_solve": linear_algebra.cholesky_solve,
    "linalg_matrix_exp": jax.scipy.linalg.expm,
    # Complex numbers.
    "_fft_r2c": _fourier,
    "_fft_c2r": _inverse_fourier,
    "_fft_c2c": _complex_fourier,
    "complex": lambda real, imaginary: real + 1j * imaginary,
    **dict.fromkeys(("_conj", "_conj_physical", "conj_physical"), jnp.conj),
    "_neg_view": operator.neg,
    "angle": jnp.angle,
    "view_as_complex": lambda x: lax.complex(x[..., 0], x[..., 1]),
    "view_as_real": lambda x: jnp.stack([x.real, x.imag], -1),
    "polar": lambda radius, angle: radius * jnp.exp(1j * angle),
}
