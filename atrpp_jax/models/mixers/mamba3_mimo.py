"""Mamba-3 with several writes and several reads for each token, in a state of the same size."""

from __future__ import annotations

import flax.linen as nn
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float

from atrpp_jax.models.layers import (
    PUBLISHED_EPSILON,
    Linear,
    head_site,
    merge_heads,
    normalise,
    output_projection,
    split_heads,
)
from atrpp_jax.models.mixer import Carry
from atrpp_jax.models.mixers.mamba3 import Mamba3, delayed
from atrpp_jax.models.mixers.recurrence import Remembered, State, Steps, linear_recurrence
from atrpp_jax.models.positions import turned
from atrpp_jax.settings import SHARED, option

Ranked = Float[Array, "batch heads time rank size"]


class Mamba3Mimo(Mamba3):
    """Mamba-3 (Lahoti et al., 2026), with multiple inputs and outputs (MIMO). In each head,

        X[t, r] = U[r] * X[t], for each r up to the rank
        W[t] = sum over r of outer(B[t, r], X[t, r])
        S[t] = alpha[t] * S[t - 1] + lambda[t] * Delta[t] * W[t]
               + alpha[t] * (1 - lambda[t]) * Delta[t] * W[t - 1]
        y[t] = sum over r of O[r] * (C[t, r] @ S[t] + D * X[t, r]) * silu(Z[r] * z[t])

    Each r has a key B and a query C of its own. All share one value X and one gate z, which the
    learned vectors U and Z scale in each channel. The rest is as in `mamba3`.
    """

    rank: int = option(4, "R, the writes and the reads for each token.", minimum=1, maximum=16)
    chunk_size: int = option(SHARED, "Writes in each step of the scan.", minimum=1, maximum=4096)

    @property
    def steps_per_token(self) -> int:
        """The recurrence takes one for each write."""
        return self.rank

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch time width"], carry: Carry
    ) -> tuple[Float[Array, "batch time width"], Carry]:
        batch, time, width = x.shape
        heads, rank, size, inner = self.heads, self.rank, self.state_size, width * self.expand
        last, state = carry or (None, None)

        def with_head_bias(name: str) -> Ranked:
            shared = Linear(rank * size, name=name)(x).reshape(batch, 1, time, rank, size)
            shared = normalise(self.config, f"{name}_norm", shared, PUBLISHED_EPSILON)
            return shared + self.param(f"{name}_bias", nn.initializers.ones, (heads, 1, rank, size))

        def scales(name: str, start: float) -> Float[Array, "heads 1 rank size"]:
            shape = (heads, 1, rank, inner // heads)
            return self.param(f"{name}_scales", nn.initializers.constant(start), shape)

        queries = head_site("queries", with_head_bias("query"))
        keys = head_site("keys", with_head_bias("key"))
        values = head_site("values", split_heads(Linear(inner, name="value")(x), heads))
        value_scales = scales("value", 1 / rank)
        timing = self.timing(x, last)
        angles = _for_every_rank(timing.angle)
        queries, keys = turned(queries, angles), turned(keys, angles)
        writes = timing.writes(keys, values)

        # A token's writes reach the state one step late, when both of their weights are known.
        steps, last = delayed(queries, writes, timing, last)
        late_values = value_scales * _for_every_rank(steps.value)
        y, state = _ranked_recurrence(
            queries, steps.key, late_values, steps.log_decay, state, self.chunk_size
        )

        # So the token reads its own writes apart, with the skip connection.
        own_values = value_scales * _for_every_rank(values)
        skip = self.param("skip", nn.initializers.ones, (heads, 1, 1, 1))
        own_scores = _for_every_rank(writes.weight) * (queries @ keys.mT)
        y += own_scores @ own_values + skip * own_values

        # Each read is gated, and then they are added up.
        gate_inputs = _for_every_rank(split_heads(Linear(inner, name="gate")(x), heads))
        gates = head_site("gates", nn.silu(scales("gate", 1) * gate_inputs))
        y = (scales("output", 1 / rank) * gates * y).sum(-2)
        return output_projection(width)(merge_heads(y)), Remembered(last, state)


def _for_every_rank(x: Float[Array, "batch heads time size"]) -> Ranked:
    return x[..., None, :]


def _ranked_recurrence(
    queries: Ranked,
    keys: Ranked,
    values: Ranked,
    log_decays: Float[Array, "batch heads time 1"],
    state: State | None,
    chunk_size: int,
) -> tuple[Ranked, State]:
    """At each token the state fades once, takes all of its writes, and is read by all its queries.

    That is the plain recurrence over `rank` times as many steps, but for one thing: there a query
    misses the later writes of its own token. Those are added afterwards.
    """
    rank = queries.shape[-2]
    at_first_write = log_decays * (jnp.arange(rank) == 0)
    steps = (
        rearrange(part, "batch heads time rank size -> batch heads (time rank) size")
        for part in (queries, keys, values, at_first_write[..., None])
    )
    y, state = linear_recurrence(Steps(*steps), state, chunk_size)
    missed = jnp.triu(queries @ keys.mT, 1) @ values
    return y.reshape(missed.shape) + missed, state
