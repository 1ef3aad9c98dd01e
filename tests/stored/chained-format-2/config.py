"""A hybrid of a shipped mixer and a user's, which has the name of another shipped one."""

import flax.linen as nn
import jax.numpy as jnp

import atrpp_jax


class Mean(atrpp_jax.Mixer):
    @nn.compact
    def __call__(self, x, carry):
        terms = atrpp_jax.Site(name="terms")(nn.Dense(x.shape[-1])(x))
        total = jnp.cumsum(terms, 1) + (0 if carry is None else carry[:, None])
        return jnp.tanh(total / 8), total[:, -1]


atrpp_jax.register_mixer("kda", Mean)


def get_config():
    config = atrpp_jax.default_config()
    config.task.update(hops=(1,), max_nodes=8, num_keys=8, num_types=4, queries=2)
    config.model.update(name="gla+kda", layers=2, width=12, heads=1, mlp_ratio=0)
    config.train.update(steps=4, batch_size=8, warmup_steps=2, decay_share=0.0)
    config.train.update(validate_every=2, validation_examples=16)
    config.eval.examples = 32
    config.signature.pairs = 8
    return config
