"""Finds a model's attention in its traced program, so that no mixer has to mark it.

A softmax is exp(z) over its sum, where z is the scores less their maximum. It is attention if its
last two axes run over the queries and the keys. Changing z there changes nothing else.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax.extend import core
from jaxtyping import Array, Float, Int

from atrpp_jax.interventions.replay import reachable_equations

_MASKED_BELOW = -1e8


def softmaxes(program: core.Jaxpr) -> Iterator[Any]:
    """The equation that gives z, for each softmax over a last axis that is in no loop."""
    for equation, holder in reachable_equations(program):
        if equation.primitive.name != "sub":
            continue
        scores, top = (variable.aval.shape for variable in equation.invars)
        if len(scores) < 2 or top != (*scores[:-1], 1):
            continue
        readers = _readers(equation, holder)
        powers = [reader for reader in readers if reader.primitive.name == "exp"]
        # The powers are divided by their sum, or the logarithm of that is taken from z.
        uses = [*readers, *(later for power in powers for later in _readers(power, holder))]
        if powers and any(use.primitive.name in ("div", "sub") for use in uses):
            yield equation


def shape_of(softmax: Any) -> tuple[int, ...]:
    """That of its scores."""
    return softmax.outvars[0].aval.shape


def pointed(
    z: Float[Array, "*heads queries keys"], query: Int[Array, ""], key: Int[Array, ""]
) -> Float[Array, "*heads queries keys"]:
    """In every head, the query attends to that key alone, unless a mask hides it or it is -1."""
    queries, keys = z.shape[-2:]
    is_key = jnp.arange(keys) == key
    is_query = (jnp.arange(queries) == query)[:, None] | (queries == 1)
    sees_key = (is_key & (z > _MASKED_BELOW)).any(-1, keepdims=True)
    return jnp.where(is_query & sees_key, jnp.where(is_key, 0, -jnp.inf), z).astype(z.dtype)


def _readers(equation: Any, program: core.Jaxpr) -> list[Any]:
    results = set(map(id, equation.outvars))
    return [later for later in program.eqns if not results.isdisjoint(map(id, later.invars))]
