"""How much of each write is left at each later token of a chunk.

A state fades by exp(log_decay[t]) at token t: as a whole, or in each key channel at its own rate.
With G the running sum of the log decays, exp(G[t] - G[s]) of the write of token s is left at token
t. G only falls, so that is at most 1. But exp(-G[s]) alone can overflow, and is never computed.
"""

from __future__ import annotations

import jax.numpy as jnp
from jaxtyping import Array, DTypeLike, Float

Vectors = Float[Array, "*batch time keys"]
Scores = Float[Array, "*batch time time"]
Sums = Float[Array, "*batch time #keys"]
Rows = Float[Array, "rows time keys"]

_SMALLEST_BLOCK = 8


def product(left: Array, right: Array, dtype: DTypeLike) -> Array:
    """`left @ right` in that type. A matrix unit adds up its terms in float32 all the same."""
    return left.astype(dtype) @ right.astype(dtype)


class Decay:
    """The decays of one chunk. A `log_decay` of None stands for a state that never fades."""

    def __init__(self, log_decay: Sums | None) -> None:
        self._sums = None if log_decay is None else _running_sums(log_decay)

    def since_start(self, readers: Vectors) -> Vectors:
        """Scaled to read the state from before the chunk, as it has faded by each token."""
        return readers if self._sums is None else readers * jnp.exp(self._sums)

    def until_end(self, keys: Vectors) -> Vectors:
        """Scaled to write what is left of each token's write at the chunk's end."""
        return keys if self._sums is None else keys * jnp.exp(self._sums[..., -1:, :] - self._sums)

    def across(self) -> Float[Array, "*batch #keys 1"] | None:
        """The share of the state from before the chunk that is left at its end. None: all."""
        return None if self._sums is None else jnp.exp(self._sums[..., -1:, :].mT)

    def scores(self, readers: Vectors, keys: Vectors, dtype: DTypeLike = jnp.float32) -> Scores:
        """At [t, s], the sum of readers[t] * keys[s] * exp(G[t] - G[s]), or 0 if s is after t."""
        if self._sums is None:
            return jnp.tril(product(readers, keys.mT, dtype))
        if self._sums.shape[-1] == 1:
            return product(readers, keys.mT, dtype) * _fading(self._sums)[..., 0]
        readers, keys, sums = jnp.broadcast_arrays(readers, keys, self._sums)
        *batch, time, channels = sums.shape
        in_rows = (x.reshape(-1, time, channels) for x in (readers, keys, sums))
        return _scores_by_halves(dtype, *in_rows).reshape(*batch, time, time)


def _running_sums(log_decay: Sums) -> Sums:
    """As a matrix product. XLA would compute a `cumsum` again in each loop that reads it."""
    so_far = jnp.tri(log_decay.shape[-2])
    return jnp.einsum("ts,...sk->...tk", so_far, log_decay, precision="highest")


def _fading(sums: Sums) -> Float[Array, "*batch time time #keys"]:
    """exp(G[t] - G[s]) for every pair of tokens."""
    between = sums[..., :, None, :] - sums[..., None, :, :]
    causal = jnp.tri(sums.shape[-2], dtype=bool)[..., None]
    # Masking comes before the exponential: a masked infinity would still poison the gradient.
    return jnp.exp(jnp.where(causal, between, -jnp.inf))


def _scores_by_halves(dtype: DTypeLike, readers: Rows, keys: Rows, sums: Rows) -> Scores:
    """For a decay in each channel, where `_fading` of a whole chunk would be too large.

    From a write in the first half to a read in the second, the decay is that up to the middle
    times that from the middle on. Both are at most 1, so one matrix product gives those scores.
    The scores within each half are found in the same way, with the halves as more rows. They get
    no axis of their own, since jaxlib 0.10.2 can crash on a CPU where it sums an array of 7 axes.
    """
    time = sums.shape[-2]
    if time <= _SMALLEST_BLOCK:
        return (readers[..., :, None, :] * keys[..., None, :, :] * _fading(sums)).sum(-1)

    readers, keys, sums = _halves(readers), _halves(keys), _halves(sums)
    rows, _, half, channels = sums.shape
    in_rows = (x.reshape(2 * rows, half, channels) for x in (readers, keys, sums))
    within = _scores_by_halves(dtype, *in_rows).reshape(rows, 2, half, half)
    first, second = within[:, 0], within[:, 1]
    middle = sums[:, 0, -1:]
    late_readers = readers[:, 1] * jnp.exp(sums[:, 1] - middle)
    early_keys = keys[:, 0] * jnp.exp(middle - sums[:, 0])
    corner = product(late_readers, early_keys.mT, dtype)
    return jnp.block([[first, jnp.zeros_like(first)], [corner, second]])[..., :time, :time]


def _halves(x: Rows) -> Float[Array, "rows 2 half keys"]:
    """An odd length is made even by repeating the last token."""
    if x.shape[1] % 2:
        x = jnp.concatenate([x, x[:, -1:]], 1)
    return x.reshape(len(x), 2, -1, x.shape[-1])
