"""The pure training step, and its loop over several steps on every device."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from atrpp_jax.models.backbone import Backbone, Params
from atrpp_jax.tasks.base import Aids, Example, Task, example_keys, stream_key
from atrpp_jax.training.config import TrainConfig
from atrpp_jax.training.devices import AXIS
from atrpp_jax.training.optimizer import make_optimizer


class Totals(NamedTuple):
    """Sums since the last line of metrics. They are checkpointed, so resuming changes no line."""

    steps: Float[Array, ""]
    loss: Float[Array, ""]
    accuracy: Float[Array, ""]
    gradient_norm: Float[Array, ""]


class TrainState(NamedTuple):
    step: Int[Array, ""]
    params: Params
    optimizer: Any
    level: Int[Array, ""]  # Steps that have passed the curriculum's gate.
    totals: Totals
    finite: Bool[Array, ""]
    valid_data: Bool[Array, ""]


@partial(jax.jit, static_argnums=(0, 1))
def initial_state(model: Backbone, config: TrainConfig, seed: ArrayLike) -> TrainState:
    params = model.init(stream_key(seed, "parameters"), jnp.zeros((1, 2), jnp.int32))["params"]
    zero, yes = jnp.zeros((), jnp.int32), jnp.ones((), bool)
    totals = Totals(*jnp.zeros(len(Totals._fields)))
    return TrainState(zero, params, make_optimizer(config).init(params), zero, totals, yes, yes)


def hint_rate(config: TrainConfig, level: Any) -> Any:
    return config.curriculum.hint_rate * (1 - level / config.curriculum.fade_steps)


def training_batch(
    task: Task,
    config: TrainConfig,
    seed: ArrayLike,
    step: ArrayLike,
    level: ArrayLike,
    indices: Int[Array, " batch"],
) -> Example:
    """Depends on its arguments alone, so devices and restarts cannot change the data."""
    keys = example_keys(jax.random.fold_in(stream_key(seed, "training"), step), indices)
    aids = Aids(hint_rate(config, level), config.curriculum.zero_hop_share)
    return jax.vmap(lambda key: task.training_example(key, aids))(keys)


def train_step(
    task: Task, model: Backbone, config: TrainConfig, state: TrainState, data_seed: ArrayLike
) -> TrainState:
    """One device's share of a step. It must run under a map over `AXIS`."""
    share = config.batch_size // jax.lax.axis_size(AXIS)
    indices = jax.lax.axis_index(AXIS) * share + jnp.arange(share)
    batch = training_batch(task, config, data_seed, state.step, state.level, indices)

    def mean_loss(params: Params) -> tuple[Array, Array]:
        logits = model.apply({"params": params}, batch.tokens, batch.positions)
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets).mean()
        return loss, ((logits.argmax(-1) == batch.targets) & batch.scored).sum()

    (loss, correct), gradients = jax.value_and_grad(mean_loss, has_aux=True)(state.params)
    counts = jnp.stack([correct, batch.scored.sum(), (~batch.valid).sum()]).astype(jnp.float32)
    gradients, loss, counts = jax.lax.psum((gradients, loss, counts), AXIS)
    gradients, loss = jax.tree.map(lambda x: x / jax.lax.axis_size(AXIS), (gradients, loss))
    accuracy, norm = counts[0] / jnp.maximum(counts[1], 1), optax.tree.norm(gradients)

    updates, optimizer = make_optimizer(config).update(gradients, state.optimizer, state.params)
    passed = accuracy >= config.curriculum.gate
    return TrainState(
        step=state.step + 1,
        params=optax.apply_updates(state.params, updates),
        optimizer=optimizer,
        level=jnp.minimum(state.level + passed, config.curriculum.fade_steps),
        totals=jax.tree.map(jnp.add, state.totals, Totals(jnp.ones(()), loss, accuracy, norm)),
        finite=state.finite & jnp.isfinite(loss) & jnp.isfinite(norm),
        valid_data=state.valid_data & (counts[2] == 0),
    )


@lru_cache(maxsize=16)
def dispatcher(
    task: Task, model: Backbone, config: TrainConfig, devices: tuple[Any, ...]
) -> Callable[[TrainState, ArrayLike, ArrayLike], TrainState]:
    """`(replicated state, data seed, step) -> state` at that step, or at the first bad one."""

    def advance(state: TrainState, data_seed: Array, until: Array) -> TrainState:
        return jax.lax.while_loop(
            lambda state: (state.step < until) & state.finite & state.valid_data,
            lambda state: train_step(task, model, config, state, data_seed),
            state,
        )

    return jax.pmap(advance, AXIS, in_axes=(0, None, None), devices=devices)
