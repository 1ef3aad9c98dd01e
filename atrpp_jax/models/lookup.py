"""Reads rows of a table, with a gradient that is the same in every run.

The gradient of a row is a sum over the places that read it. JAX finds it with a scatter, whose
terms a GPU adds in whichever order its threads arrive, so that the last digits change.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Table = Float[Array, "rows width"]
Indices = Int[Array, "*batch"]
Rows = Float[Array, "*batch width"]

_ROWS_AT_ONCE = 1024  # Each takes a number of memory for each index.
_IS_TRAINING = contextvars.ContextVar("is_training", default=False)


def look_up(table: Table, indices: Indices) -> Rows:
    """`table[indices]`, for indices from 0."""
    return _in_order(table, indices) if _IS_TRAINING.get() else table[indices]


@contextlib.contextmanager
def gradients_in_order() -> Iterator[None]:
    """For tracing a training pass. Outside it, a model also has forward derivatives, as `jvp`."""
    before = _IS_TRAINING.set(True)
    try:
        yield
    finally:
        _IS_TRAINING.reset(before)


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
        return jnp.tensordot(indices == row, gradients, indices.ndim)

    rows = table.shape[0]
    return jax.lax.map(of_one_row, jnp.arange(rows), batch_size=min(rows, _ROWS_AT_ONCE))
