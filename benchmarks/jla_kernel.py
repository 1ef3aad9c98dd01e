"""The gated delta rule of jax-linear-attention."""

from __future__ import annotations

from jaxtyping import Array
from jla.ops import linear_attention


def rule(query: Array, key: Array, value: Array, log_decay: Array, strength: Array) -> Array:
    """By its hand-written kernels on a Hopper GPU, and by its plain JAX on any other device."""
    gates = {"g": log_decay, "beta": strength}
    return linear_attention("gated_deltanet", query, key, value, scale=1.0, **gates)[0]
