import flax.linen as nn
import jax.numpy as jnp
import pytest

import atrpp_jax
from atrpp_jax.models.order import order_warnings
from tests import builders


class Attention(atrpp_jax.Mixer):
    slope: float = 0.0

    @nn.compact
    def __call__(self, x):
        q, k, v = (nn.Dense(x.shape[-1])(x) for _ in range(3))
        distance = jnp.arange(x.shape[1])[:, None] - jnp.arange(x.shape[1])
        scores = q @ k.swapaxes(1, 2) / 8 - self.slope * distance
        return nn.softmax(jnp.where(distance >= 0, scores, -jnp.inf)) @ v


@pytest.mark.parametrize(
    ("fields", "is_blind"),
    [({}, True), ({"mixers": {"mine": {"slope": 0.01}}}, False), ({"positions": "learned"}, False)],
)
def test_only_attention_with_no_positions_at_all_gets_the_warning(fields, is_blind):
    atrpp_jax.register_mixer("mine", Attention)
    _, model, _ = builders.assembled({"name": "recall"}, name="mine", width=16, **fields)
    assert bool(order_warnings(model)) == is_blind
