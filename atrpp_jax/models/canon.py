"""Canon layers (Allen-Zhu, 2025): each token gets a learned share of the three before it.

`model.canon` says where they stand. A is after the norm before the mixer, and B on the queries,
keys and values of attention and GLA. C is after the norm before the MLP, and D before the MLP's
activation.
"""

from __future__ import annotations

from jaxtyping import Array, Float

from atrpp_jax.models.layers import CausalConvolution, uniform_weights

_WIDTH = 4

Tail = Float[Array, "batch 3 channels"] | None


def canon_layer(
    name: str, x: Float[Array, "batch time channels"], tail: Tail
) -> tuple[Float[Array, "batch time channels"], Tail]:
    """x plus a causal convolution of it, with no bias and no activation. `tail` is its carry."""
    mixed, tail = CausalConvolution(_WIDTH, initial_taps=uniform_weights, name=name)(x, tail)
    return x + mixed, tail
