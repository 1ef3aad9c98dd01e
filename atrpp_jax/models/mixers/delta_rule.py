"""The delta rule, step by step and in chunks: a write first erases what its key held.

    faded = exp(log_decay[t]) * state[t - 1]
    change[t] = strength[t] * (value[t] - key[t] @ faded)
    state[t] = faded + outer(key[t], change[t])
    output[t] = query[t] @ state[t]

Five mixers are cases of it:

    Mixer            Decay             Writes for each token
    deltanet         None              One
    gated_deltanet   For each head     One
    kda              For each channel  One
    gated_deltanet2  For each channel  One, which erases what `removal_key[t] @ faded` finds
    deltaproduct     For each head     Several, as a longer sequence

The chunked form is that of Yang et al. (2024).
"""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, DTypeLike, Float

from atrpp_jax.models.mixers.decay import Decay, product
from atrpp_jax.models.mixers.recurrence import Effect, Outputs, State, outer, read, scan_chunks
from atrpp_jax.models.mixers.triangular import solve_unit_lower


class Writes(NamedTuple):
    """What each token brings to the recurrence."""

    query: Float[Array, "batch heads time keys"]
    key: Float[Array, "batch heads time keys"]
    value: Float[Array, "batch heads time values"]
    strength: Float[Array, "batch heads time 1"]
    log_decay: Float[Array, "batch heads time #keys"] | None = None  # None: nothing fades.
    removal_key: Float[Array, "batch heads time keys"] | None = None  # None: the key.


def delta_rule(writes: Writes, state: State | None, chunk_size: int) -> tuple[Outputs, State]:
    """Each token's output, and the last state. A `state` of None stands for zeros."""
    return scan_chunks(_step, _chunk, writes, state, chunk_size)


def _step(state: State, write: Writes) -> tuple[State, Array]:
    if write.log_decay is not None:
        state *= jnp.exp(write.log_decay)[..., None]
    held = read(write.key if write.removal_key is None else write.removal_key, state)
    change = write.strength * (write.value - held)
    state += outer(write.key, change)
    return state, read(write.query, state)


def _chunk(writes: Writes, dtype: DTypeLike) -> Effect:
    """Each change depends linearly on the earlier ones, so one solve finds them all.

        changes = own_changes - probes @ state

    where `state` is that before the chunk. The paper calls these U and W. With the changes as its
    values, the rest is the plain linear recurrence. The solve is in float32 whatever `dtype` is,
    since each change passes its rounding error on to all the later ones.
    """
    query, key, value, strength, log_decay, removal_key = writes
    removal_key = key if removal_key is None else removal_key
    decay = Decay(log_decay)
    overlaps = strength * jnp.tril(decay.scores(removal_key, key), -1)
    own_changes, probes = solve_unit_lower(
        overlaps, (strength * value, strength * decay.since_start(removal_key))
    )
    scores, writers = decay.scores(query, key, dtype), decay.until_end(key).mT
    return Effect(
        own_outputs=product(scores, own_changes, dtype),
        readers=decay.since_start(query) - product(scores, probes, dtype),
        written=product(writers, own_changes, dtype),
        kept=decay.across(),
        erased=product(writers, probes, dtype),
    )
