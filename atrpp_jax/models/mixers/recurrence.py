"""The linear recurrence with a decay, step by step and in chunks.

    state[t] = exp(log_decay[t]) * state[t - 1] + outer(key[t], value[t])
    output[t] = query[t] @ state[t]

The decay is one number for each head, or one for each key channel. Queries and keys may have a
single head, which all heads then share.

`scan_chunks` runs this recurrence and the delta rules. What a chunk of tokens does is linear in the
state before it, so the `Effect` of many chunks is found at once, by large matrix products. Only
the state then passes from chunk to chunk.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, DTypeLike, Float

from atrpp_jax.models.mixers.decay import Decay, product

State = Float[Array, "batch heads keys values"]
Outputs = Float[Array, "batch heads time values"]
Parts = Float[Array, "parts batch heads time size"]


class Remembered(NamedTuple):
    """The carry of a recurrent mixer with a short convolution. Either can be patched alone."""

    tail: Any  # The convolution's last inputs.
    memory: Any


class Steps(NamedTuple):
    """What each token brings to the recurrence."""

    query: Float[Array, "batch #heads time keys"]
    key: Float[Array, "batch #heads time keys"]
    value: Float[Array, "batch heads time values"]
    log_decay: Float[Array, "batch heads time"] | Float[Array, "batch heads time keys"]


class Effect(NamedTuple):
    """What a chunk of tokens does, whatever the state before it.

    outputs = own_outputs + readers @ state
    state = kept * state - erased @ state + written
    """

    own_outputs: Outputs
    readers: Float[Array, "batch #heads time keys"]
    written: State
    kept: Float[Array, "batch heads #keys 1"] | None  # None: nothing fades.
    erased: Float[Array, "batch heads keys keys"] | None = None  # None: nothing is erased.


def linear_recurrence(steps: Steps, state: State | None, chunk_size: int) -> tuple[Outputs, State]:
    """Each token's output, and the last state. A `state` of None stands for zeros."""
    if steps.log_decay.ndim == 3:
        steps = steps._replace(log_decay=steps.log_decay[..., None])
    return scan_chunks(_step, _chunk, steps, state, chunk_size)


def outer(
    key: Float[Array, "*batch keys"], value: Float[Array, "*batch values"]
) -> Float[Array, "*batch keys values"]:
    """What one token writes to a state."""
    return key[..., :, None] * value[..., None, :]


def read(
    query: Float[Array, "*batch keys"], state: Float[Array, "*batch keys values"]
) -> Float[Array, "*batch values"]:
    """`query @ state`, as a sum that the compiler can fuse with the state's update."""
    return (query[..., :, None] * state).sum(-2)


def scan_chunks(
    step: Callable[[State, Any], tuple[State, Array]],
    chunk: Callable[[Any, DTypeLike], Effect],
    inputs: Any,
    state: State | None,
    chunk_size: int,
) -> tuple[Outputs, State]:
    """A `lax.scan` of `step` over tokens if `chunk_size` is 1, and otherwise over chunks.

    `inputs` has a `query`, a `key` and a `value`, and time as its third axis. Inputs of zero must
    leave the state as it is, because they pad the last chunk.

    The matrix products take the narrowest type of those three, which `chunk` is told. Decays, the
    state and the outputs are in float32.
    """
    is_narrow = jnp.bfloat16 in (inputs.query.dtype, inputs.key.dtype, inputs.value.dtype)
    dtype = jnp.bfloat16 if is_narrow else jnp.float32
    inputs = jax.tree.map(lambda x: x.astype(jnp.float32), inputs)
    batch, heads, time, values = inputs.value.shape
    if state is None and 1 < time <= chunk_size:
        effect = chunk(inputs, dtype)
        return effect.own_outputs.astype(jnp.float32), effect.written.astype(jnp.float32)
    if state is None:
        state = jnp.zeros((batch, heads, inputs.key.shape[-1], values))
    if chunk_size == 1 or time == 1:
        by_time = jax.tree.map(lambda x: jnp.moveaxis(x, 2, 0), inputs)
        state, outputs = jax.lax.scan(step, state, by_time)
        return jnp.moveaxis(outputs, 0, 2), state

    # A CPU is fastest on a pair of chunks, which fits its cache, and an accelerator on all at once.
    # Both cut the same chunks.
    pairs = math.ceil(time / (2 * chunk_size))
    stretches = pairs if jax.default_backend() == "cpu" else 1
    chunks = 1 if time <= chunk_size else 2 * pairs // stretches

    def stretch(state: State, inputs: Any) -> tuple[State, Outputs]:
        """Its chunks become more rows. On a CPU, jaxlib 0.10.2 can crash on arrays of 7 axes."""
        rows = jax.tree.map(lambda x: jax.lax.collapse(_split(x, chunks), 0, 2), inputs)
        effects = chunk(rows, dtype)
        state, starts = _pass_state(state, effects, dtype)
        outputs = effects.own_outputs.astype(jnp.float32) + product(effects.readers, starts, dtype)
        by_chunk = outputs.reshape(chunks, batch, *outputs.shape[1:])
        return state, _joined(by_chunk, inputs.value.shape[2])

    if stretches == 1:
        state, outputs = stretch(state, inputs)
        return outputs, state
    by_stretch = jax.tree.map(lambda x: _split(x, stretches), inputs)
    state, outputs = jax.lax.scan(stretch, state, by_stretch)
    return _joined(outputs, time), state


def _split(x: Float[Array, "batch heads time size"], parts: int) -> Parts:
    """Into equal parts of time. Zeros pad the last."""
    x = jnp.pad(x, [(0, 0), (0, 0), (0, -x.shape[2] % parts), (0, 0)])
    return rearrange(x, "b h (parts time) size -> parts b h time size", parts=parts)


def _joined(x: Parts, time: int) -> Float[Array, "batch heads time size"]:
    """Undoes `_split`."""
    return rearrange(x, "parts b h time size -> b h (parts time) size")[:, :, :time]


def _pass_state(state: State, effects: Effect, dtype: DTypeLike) -> tuple[State, Array]:
    """The last state, and in rows like those of `effects` the state at each chunk's start."""

    def cross_chunk(before: State, chunk: Any) -> tuple[State, Array]:
        written, kept, erased = chunk
        after = (before if kept is None else kept * before) + written
        if erased is not None:
            after -= product(erased, before, dtype)
        return after, before.astype(dtype)

    rows = effects.written, effects.kept, effects.erased
    by_chunk = jax.tree.map(lambda x: x.reshape(-1, len(state), *x.shape[1:]), rows)
    last, starts = jax.lax.scan(cross_chunk, state, by_chunk)
    return last, starts.reshape(-1, *state.shape[1:])


def _step(state: State, step: Steps) -> tuple[State, Array]:
    written = outer(step.key, step.value)
    state = jnp.exp(step.log_decay)[..., None] * state + written
    return state, read(step.query, state)


def _chunk(steps: Steps, dtype: DTypeLike) -> Effect:
    """Within a chunk, the recurrence is attention whose scores fade with distance."""
    decay = Decay(steps.log_decay)
    return Effect(
        own_outputs=product(decay.scores(steps.query, steps.key, dtype), steps.value, dtype),
        readers=decay.since_start(steps.query),
        written=product(decay.until_end(steps.key).mT, steps.value, dtype),
        kept=decay.across(),
    )
