"""AdamW or Muon, with warm-up, a flat middle and a linear decay."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float

from atrpp_jax.models.backbone import Backbone
from atrpp_jax.models.parameters import decay_mask, muon_mask
from atrpp_jax.training import muon
from atrpp_jax.training.config import TrainConfig

_SECOND_BETA = 0.99
_NO_LIMIT = 1e30


def learning_rate(config: TrainConfig, step: ArrayLike) -> Float[Array, ""]:
    """The peak rate times the least of 1, the warm-up's share so far and the decay's left."""
    warm = (step + 1) / jnp.maximum(config.warmup_steps, 1)
    left = (config.steps - step) / jnp.maximum(config.decay_share * config.steps, 1)
    return config.learning_rate * jnp.minimum(1.0, jnp.minimum(warm, left))


def make_optimizer(config: TrainConfig, model: Backbone) -> optax.GradientTransformation:
    """The config's numbers may be traced. The model's mixers have a say on their parameters."""
    mixers = model.mixers

    def labels(params: Any) -> Any:
        return jax.tree.map(lambda uses: "muon" if uses else "adam", muon_mask(mixers, params))

    adam = optax.scale_by_adam(b1=config.momentum, b2=_SECOND_BETA)
    direction = optax.contrib.split_real_and_imaginary(adam)  # As PyTorch's Adam does.
    if config.optimizer in muon.RULES:
        of_matrices = muon.scale_by_muon(config.momentum, muon.RULES[config.optimizer])
        direction = optax.partition({"muon": of_matrices, "adam": direction}, labels)

    return optax.chain(
        # For z = x + iy, JAX's gradient is dL/dx - i dL/dy. The steepest way up is its conjugate.
        optax.stateless(lambda gradients, _: jax.tree.map(jnp.conj, gradients)),
        optax.clip_by_global_norm(jnp.where(config.clip_norm > 0, config.clip_norm, _NO_LIMIT)),
        direction,
        optax.add_decayed_weights(config.weight_decay, partial(decay_mask, mixers)),
        optax.scale_by_learning_rate(partial(learning_rate, config)),
    )
