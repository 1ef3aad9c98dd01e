"""Muon (Jordan et al., 2024), as in github.com/KellerJordan/Muon. For a matrix with gradient G,

    M = beta * M + (1 - beta) * G
    U = beta * M + (1 - beta) * G
    step = orthogonalised(U) * max(1, outputs / inputs) ** 0.5

That scale gives every output a step of one size, so queries, keys and values move as far in one
fused matrix as in three. It is written out here because Optax's `scale_by_muon` has the scale in
some versions alone, and corrects the momentum's bias, which the reference does not.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Inexact

Matrix = Inexact[Array, "inputs outputs"]

_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5


class Rule(NamedTuple):
    """What a value of `train.optimizer` stands for. The defaults are the reference's."""

    scales_by_shape: bool = True
    corrects_bias: bool = False
    epsilon: float = 1e-7


RULES = {
    "muon": Rule(),
    "muon_debiased": Rule(corrects_bias=True, epsilon=1e-8),
    "muon_unscaled": Rule(scales_by_shape=False, corrects_bias=True, epsilon=1e-8),
}


def scale_by_muon(beta: float, rule: Rule) -> optax.GradientTransformation:
    """The direction of Muon's step, for matrices whose rows are inputs, as Linen's kernels are."""

    def init(params: Any) -> optax.contrib.MuonState:
        count, momentum = jnp.zeros((), jnp.int32), optax.tree.zeros_like(params)
        return optax.contrib.MuonState(count, momentum, jnp.array(_COEFFICIENTS))

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        count = optax.safe_increment(state.count)
        # A loop for each shape compiles and runs faster than one for each matrix.
        stacks = _stacked(gradients)
        momenta = optax.tree.update_moment(stacks, _stacked(state.mu), beta, 1)
        state = state._replace(count=count, mu=_unstacked(momenta, gradients))
        if rule.corrects_bias:
            momenta = optax.tree.bias_correction(momenta, beta, optax.safe_increment(count))
            stacks = optax.tree.bias_correction(stacks, beta, count)
        nesterov = jax.tree.map(lambda m, g: beta * m + (1 - beta) * g, momenta, stacks)

        def step(matrix: Matrix) -> Matrix:
            inputs, outputs = matrix.shape
            scale = max(1, outputs / inputs) ** 0.5 if rule.scales_by_shape else 1
            return scale * orthogonalised(matrix, state.ns_coeffs, rule.epsilon)

        return _unstacked(jax.tree.map(jax.vmap(step), nesterov), gradients), state

    return optax.GradientTransformation(init, update)


def orthogonalised(matrix: Matrix, coefficients: Array, epsilon: float) -> Matrix:
    """With its singular values brought near 1, by Newton-Schulz iterations:

    X = a * X + (b * A + c * A @ A) @ X, where A = X @ X^H
    """
    rows, columns = matrix.shape
    if rows > columns:  # This makes A the smaller of the two squares.
        return orthogonalised(matrix.T, coefficients, epsilon).T
    a, b, c = coefficients.astype(matrix.dtype)

    def iterate(_: int, x: Matrix) -> Matrix:
        square = x @ x.T.conj()
        return a * x + (b * square + c * square @ square) @ x

    # The iteration needs singular values of at most 1.
    start = matrix / (jnp.linalg.norm(matrix) + epsilon)
    return jax.lax.fori_loop(0, _ITERATIONS, iterate, start)


def _stacked(matrices: Any) -> dict[Any, Array]:
    by_kind: dict[Any, list[Array]] = {}
    for matrix in jax.tree.leaves(matrices):
        by_kind.setdefault(_kind(matrix), []).append(matrix)
    return {kind: jnp.stack(alike) for kind, alike in by_kind.items()}


def _unstacked(stacks: Any, like: Any) -> Any:
    remaining = {kind: iter(stack) for kind, stack in stacks.items()}
    return jax.tree.map(lambda matrix: next(remaining[_kind(matrix)]), like)


def _kind(matrix: Array) -> tuple[tuple[int, ...], str]:
    return matrix.shape, matrix.dtype.name
