"""A gated depthwise convolution. It has no state beyond its radius."""

from __future__ import annotations

import flax.linen as nn
from jaxtyping import Array, Float

from atrpp_jax.models.config import MAX_RADIUS
from atrpp_jax.models.layers import (
    CausalConvolution,
    Linear,
    Site,
    output_projection,
)
from atrpp_jax.models.mixer import Carry, Mixer
from atrpp_jax.settings import SHARED, option


class Convolution(Mixer):
    """A gated convolution, after Dauphin et al. (2017). In each channel of u = x W,

    y[t] = silu(gate[t]) * sum over j from 0 to radius of w[j] u[t - j]
    """

    radius: int = option(SHARED, "Earlier tokens that it sees.", minimum=0, maximum=MAX_RADIUS)

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch time width"], carry: Carry
    ) -> tuple[Float[Array, "batch time width"], Carry]:
        width = x.shape[-1]
        convolution = CausalConvolution(self.radius + 1, name="convolution")
        mixed, tail = convolution(Linear(width, name="input")(x), carry)
        mixed = Site(name="convolution_output")(mixed)
        gates = Site(name="gates")(nn.silu(Linear(width, name="gate")(x)))
        return output_projection(width)(mixed * gates), tail
