"""The training loss: cross-entropy, a penalty that sharpens attention, and mixers' own losses."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from atrpp_jax.models import auxiliary_losses
from atrpp_jax.models.attention_maps import maps_in
from atrpp_jax.models.backbone import Backbone, Params
from atrpp_jax.models.layers import MAPS, at_positions, training_streams
from atrpp_jax.models.lookup import gradients_in_order
from atrpp_jax.models.parameters import narrowed
from atrpp_jax.tasks.examples import Example
from atrpp_jax.training.config import TrainConfig


class Sums(NamedTuple):
    """Sums, not means, so that any division of a batch adds up to the same."""

    cross_entropy: Float[Array, ""]
    early_cross_entropy: Float[Array, ""]  # Of the mean over the early exits.
    correct: Float[Array, ""]
    diffuseness: Float[Array, ""]  # Over tokens, of the mean over layers and heads.
    auxiliary: Float[Array, ""]  # Over rows, of what the mixers sow.


def batch_sums(
    model: Backbone, config: TrainConfig, params: Params, batch: Example, keys: PRNGKeyArray
) -> Sums:
    """`keys` has one key for each example, so that dropout does not depend on the devices."""
    if config.precision == "bfloat16":
        params = narrowed(params)
    if not (model.differs_in_training or model.sown_losses):
        return _sums(model, config, params, batch, None)

    def one(example: Example, key: PRNGKeyArray) -> Sums:
        alone = jax.tree.map(lambda x: x[None], example)
        return _sums(model, config, params, alone, training_streams(key))

    return jax.tree.map(jnp.sum, jax.vmap(one)(batch, keys))


def diffuseness(kind: str, weights: Float[Array, "*batch keys"]) -> Float[Array, "*batch"]:
    """The entropy of each row of attention weights, or minus its l2 or max norm."""
    if kind == "entropy":
        return -(weights * jnp.log(weights + 1e-12)).sum(-1)
    return -weights.max(-1) if kind == "max" else -jnp.linalg.norm(weights, axis=-1)


def sharpening_weight(config: TrainConfig, step: Any) -> Float[Array, ""]:
    """The penalty's weight at a step: 0 until it starts, and then a ramp to its coefficient."""
    sharpening = config.sharpening
    since = step + 1 - sharpening.start_share * config.steps
    ramp = jnp.maximum(sharpening.ramp_share * config.steps, 1)
    return sharpening.coefficient * jnp.clip(since / ramp, 0, 1)


@gradients_in_order()
def _sums(model: Backbone, config: TrainConfig, params: Params, batch: Example, rngs: Any) -> Sums:
    run: Any = partial(model.apply, {"params": params}, batch.tokens, rngs=rngs, method="exits")
    losses = [collection for collection, _ in model.sown_losses]
    real = jnp.arange(batch.tokens.shape[1]) < batch.length[:, None]
    if config.sharpening.kind == "none":
        # With an answer at every position, there is nothing to save by selecting them.
        dense = batch.positions.shape == batch.tokens.shape
        exits, sown = run(None if dense else batch.positions, mutable=losses)
        penalty = jnp.zeros(())
    else:
        exits, sown = run(mutable=[MAPS, *losses])
        exits = [at_positions(logits, batch.positions) for logits in exits]
        maps = maps_in(sown[MAPS], *batch.tokens.shape)
        layers = [diffuseness(config.sharpening.kind, weights).mean(1) for weights in maps]
        penalty = (jnp.stack(layers).mean(0) * real).sum()

    def cross_entropy(logits: Array) -> Array:
        wide = logits.astype(jnp.float32)
        # A mask, since the gradient of an index is a scatter: see `lookup.py`.
        is_target = jnp.arange(wide.shape[-1]) == batch.targets[..., None]
        losses = jax.nn.logsumexp(wide, -1) - wide.sum(-1, where=is_target)
        return (losses * batch.supervised).sum()

    # The first block is no exit: attention needs it to join each record's tokens.
    early = jnp.stack([cross_entropy(logits) for logits in exits[1:-1] or exits[-1:]]).mean()
    correct = (exits[-1].argmax(-1) == batch.targets) & batch.scored
    auxiliary = auxiliary_losses.total(sown, real)
    return Sums(cross_entropy(exits[-1]), early, correct.sum(dtype=jnp.float32), penalty, auxiliary)
