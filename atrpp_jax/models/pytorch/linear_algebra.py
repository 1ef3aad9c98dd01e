"""PyTorch's solvers and factorisations, with ATen's arguments.

Some also return a code for errors, or the factors of an LU decomposition. Those are None here.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array


def solve_triangular(
    a: Array, b: Array, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    """X with `A X = B`, or with `X A = B`."""
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if a.shape[:-2] != b.shape[:-2]:
        a, b = (jnp.broadcast_to(matrix, batch + matrix.shape[-2:]) for matrix in (a, b))
    return lax.linalg.triangular_solve(
        a, b, left_side=left, lower=not upper, unit_diagonal=unitriangular
    )


def triangular_solve(
    b: Array, a: Array, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Any:
    """The older form of the same."""
    return solve_triangular(a.mT if transpose else a, b, upper != transpose, True, unitriangular), a


def solve(a: Array, b: Array, left: bool = True, check_errors: bool = False) -> Any:
    """X with `A X = B`, or with `X A = B`. B may hold one vector for each matrix."""
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        x = jnp.linalg.solve(a, b[..., None])[..., 0]
    else:
        x = jnp.linalg.solve(a, b) if left else jnp.linalg.solve(a.mT, b.mT).mT
    return x, None, None, None


def inverse(a: Array, check_errors: bool = False) -> Any:
    """A singular matrix gives infinities, where PyTorch raises an error."""
    return jnp.linalg.inv(a), None


def cholesky(a: Array, upper: bool = False, check_errors: bool = False) -> Any:
    """L with `L L* = A`, or its adjoint."""
    return jnp.linalg.cholesky(a, upper=upper), None


def cholesky_solve(b: Array, factor: Array, upper: bool = False) -> Array:
    """X with `L L* X = B`."""
    lower = factor.mT.conj() if upper else factor
    return solve_triangular(lower.mT.conj(), solve_triangular(lower, b, upper=False), upper=True)
