"""Several steps of the delta rule for each token."""

from __future__ import annotations

from functools import partial
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float

from atrpp_jax.models.layers import (
    PUBLISHED_EPSILON,
    Linear,
    Site,
    head_site,
    merge_heads,
    normalise,
    output_projection,
    random_log_rate,
    random_step_bias,
    short_convolution,
    slow_log_rate,
    split_heads,
    unit_length,
)
from atrpp_jax.models.mixer import Carry, Mixer
from atrpp_jax.models.mixers.delta_rule import Writes, delta_rule
from atrpp_jax.models.mixers.recurrence import Remembered
from atrpp_jax.settings import SHARED, option

ByWrite = Float[Array, "batch heads time writes size"]


class DeltaProduct(Mixer):
    """DeltaProduct (Siems et al., 2025). In each head, with unit q and k,

        for j in 1 to n:  S = S + beta[t, j] * outer(k[t, j], v[t, j] - k[t, j] @ S)
        y[t] = norm(q[t] @ S / sqrt(size)) * silu(z[t])

    So a token's transition is a product of n Householder matrices. With strengths beta up to 2
    they can reflect, and two reflections make a rotation. The rest is as in Gated DeltaNet, but
    for the decay. With `forgets`, S fades before each token's writes: that is Gated DeltaProduct.

    With `tuned` it has that decay, which starts slow, and its convolution starts mostly positive.
    """

    heads: int = option(SHARED, "Heads.", minimum=1)
    householders: int = option(2, "n, the writes of each token.", minimum=1, maximum=16)
    reflects: bool = option(True, "Let the strengths reach 2, and not only 1.")
    forgets: bool | None = option(None, "Be Gated DeltaProduct. None: only if `tuned`.")
    expand: int = option(SHARED, "The values' width over the keys'.", minimum=1, maximum=16)
    conv_width: int = option(SHARED, "Tokens that the convolution sees.", minimum=1, maximum=256)
    chunk_size: int = option(SHARED, "Writes in each step of the scan.", minimum=1, maximum=4096)
    least_rate: float = option(0.0, "Rates of decay start from this to 16.", minimum=0, maximum=16)
    tuned: bool = option(False, "Our aids to learning: a slow decay, and positive taps at first.")

    has_heads: ClassVar[bool] = True

    @property
    def steps_per_token(self) -> int:
        """One for each write."""
        return self.householders

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch time width"], carry: Carry
    ) -> tuple[Float[Array, "batch time width"], Carry]:
        width, heads, count = x.shape[-1], self.heads, self.householders
        inner = width * self.expand
        tail, state = carry or (None, None)

        def by_write(name: str, x: Array) -> ByWrite:
            layout = "batch time (writes heads size) -> batch heads time writes size"
            return head_site(name, rearrange(x, layout, writes=count, heads=heads))

        # One query, and a key and a value for each write, mixed over the last few tokens.
        projected = Linear(width + count * (width + inner), name="input")(x)
        mixed, tail = short_convolution(projected, tail, self.conv_width, tuned=self.tuned)
        queries, keys, values = jnp.split(nn.silu(mixed), [width, (1 + count) * width], -1)
        queries = unit_length(head_site("queries", split_heads(queries, heads)))
        keys = unit_length(by_write("keys", keys))
        values = by_write("values", values)
        strengths = nn.sigmoid(Linear(count * heads, name="strength")(x))
        strengths = by_write("strengths", strengths * (2 if self.reflects else 1))

        # The delta rule takes each write as a step. A token's last step gives its output.
        forgets = self.tuned if self.forgets is None else self.forgets
        writes = Writes(
            query=jnp.repeat(queries, count, axis=2),
            key=_in_turn(keys),
            value=_in_turn(values),
            strength=_in_turn(strengths),
            log_decay=_in_turn(self._log_decays(x)) if forgets else None,
        )
        y, state = delta_rule(writes, state, self.chunk_size)
        y = y[:, :, count - 1 :: count]

        y = normalise(self.config, "norm", y / keys.shape[-1] ** 0.5, PUBLISHED_EPSILON)
        gates = Site(name="gates")(nn.silu(Linear(inner, name="gate")(x)))
        return output_projection(width)(merge_heads(y) * gates), Remembered(tail, state)

    def _log_decays(self, x: Array) -> ByWrite:
        """The state fades once for each token, before its first write."""
        step_bias = self.param("step_bias", random_step_bias, (self.heads,))
        start = slow_log_rate if self.tuned else partial(random_log_rate, least=self.least_rate)
        rate = jnp.exp(self.param("log_rate", start, (self.heads,)))
        log_decays = -rate * nn.softplus(Linear(self.heads, name="step")(x) + step_bias)
        log_decays = head_site("log_decays", split_heads(log_decays, self.heads))
        is_first = jnp.arange(self.householders) == 0
        return jnp.expand_dims(log_decays * is_first, -1)


def _in_turn(x: ByWrite) -> Float[Array, "batch heads time*writes size"]:
    return rearrange(x, "batch heads time writes size -> batch heads (time writes) size")
