"""Indexing and broadcasting, with gradients that suit training.

The gradient of a table's row is a sum over the places that read it. JAX finds it with a scatter,
whose terms a GPU adds in whichever order its threads arrive, so that the last digits change.
Training forbids XLA to do that, and XLA's own remedy can be a loop with a turn for each term.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Table = Float[Array, "rows *width"]
Indices = Int[Array, "*batch"]
Rows = Float[Array, "..."]  # The axes of the indices, and then those of a row.

_ROWS_AT_ONCE = 1024  # Each takes a number of memory for each index.
_IS_TRAINING = contextvars.ContextVar("is_training", default=False)


def look_up(table: Table, indices: Indices) -> Rows:
    """`table[indices]`."""
    return _in_order(table, indices) if _IS_TRAINING.get() else table[indices]


def look_up_tokens(x: Float[Array, "batch heads time size"], at: Int[Array, " some"]) -> Rows:
    """`x[:, :, at]`."""
    if _IS_TRAINING.get():
        return jnp.moveaxis(_in_order(jnp.moveaxis(x, 2, 0), at), 0, 2)
    return x[:, :, at]


def look_up_in_each(tables: Float[Array, "batch rows *width"], indices: Indices) -> Rows:
    """`tables[i][indices[i]]` for each i."""
    if _IS_TRAINING.get():
        return jax.vmap(_in_order)(tables, indices)
    return tables[jnp.arange(len(tables))[:, None], indices]


def for_each_token(weights: Float[Array, " channels"], batch: int, time: int) -> Array:
    """`weights`, to be broadcast. A CPU sums their gradient up to 4 times faster as a product."""
    if _IS_TRAINING.get() and jax.default_backend() == "cpu":
        return _repeated(batch * time, weights).reshape(batch, time, -1)
    return weights


@contextlib.contextmanager
def gradients_in_order() -> Iterator[None]:
    """For tracing a training pass. Outside it, a model also has forward derivatives, as `jvp`."""
    before = _IS_TRAINING.set(True)
    try:
        yield
    finally:
        _IS_TRAINING.reset(before)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _repeated(times: int, row: Array) -> Array:
    return jnp.broadcast_to(row, (times, len(row)))


_repeated.defvjp(
    lambda times, row: (_repeated(times, row), None),
    lambda times, _, gradients: (jnp.ones(times, gradients.dtype) @ gradients,),
)


@jax.custom_vjp
def _in_order(table: Table, indices: Indices) -> Rows:
    return table[indices]


def _forward(table: Table, indices: Indices) -> tuple[Rows, tuple[Table, Indices]]:
    return table[indices], (table, indices)


def _backward(inputs: tuple[Table, Indices], gradients: Rows) -> tuple[Table, None]:
    sums = jax.lax.platform_dependent(*inputs, gradients, default=_scatter, cuda=_products)
    return sums, None


_in_order.defvjp(_forward, _backward)


def _scatter(table: Table, indices: Indices, gradients: Rows) -> Table:
    return jnp.zeros_like(table).at[indices].add(gradients)


def _products(table: Table, indices: Indices, gradients: Rows) -> Table:
    """The same sums as matrix products, whose order is fixed."""

    def of_one_row(row: Array) -> Array:
        return jnp.tensordot(indices % rows == row, gradients, indices.ndim)

    rows = table.shape[0]
    return jax.lax.map(of_one_row, jnp.arange(rows), batch_size=min(rows, _ROWS_AT_ONCE))
