"""Rejection sampling inside compiled code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

Proposal = TypeVar("Proposal")

# Where 1 attempt in 100 succeeds, this many failures in a row do not occur.
_MAX_ATTEMPTS = 10_000


class _Round(NamedTuple):
    attempts: Any  # How many have been made.
    proposal: Any
    accepted: Any


def first_accepted(
    attempt: Callable[[Int[Array, ""]], tuple[Proposal, Bool[Array, ""]]],
) -> tuple[Proposal, Bool[Array, ""]]:
    """The first proposal that `attempt(0)`, `attempt(1)`, ... accepts, and whether one did."""

    def next_round(last: _Round) -> _Round:
        return _Round(last.attempts + 1, *attempt(last.attempts))

    def goes_on(last: _Round) -> Bool[Array, ""]:
        return ~last.accepted & (last.attempts < _MAX_ATTEMPTS)

    shapes = jax.eval_shape(next_round, _Round(jnp.int32(0), None, None))
    last = jax.lax.while_loop(goes_on, next_round, jax.tree.map(jnp.zeros_like, shapes))
    return last.proposal, last.accepted
