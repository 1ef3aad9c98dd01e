"""The pure training step."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from atrpp_jax.models.backbone import Backbone, Params
from atrpp_jax.tasks.examples import Example, stream_key
from atrpp_jax.training.loss import Sums, batch_sums, sharpening_weight
from atrpp_jax.training.optimizer import make_optimizer
from atrpp_jax.training.program import Hyperparameters, Program
from atrpp_jax.training.sampling import row_keys

# In the rows that a CPU takes at once. A mixer that goes token by token needs more to keep it busy.
_CPU_RESIDUAL_FLOATS = 2**14
_CPU_RESIDUAL_FLOATS_BY_TOKEN = 2**16
# For float32 arrays, "high" is TF32 on a GPU and three passes of bfloat16 on a TPU. "default" is
# TF32 and one pass. A CPU multiplies them in full whatever it is told.
_MATMUL_PRECISION = {"auto": "high", "float32": "highest", "bfloat16": "default"}


class Totals(NamedTuple):
    """Sums since the last line of metrics. They are checkpointed, so resuming changes no line."""

    steps: Float[Array, ""]
    loss: Float[Array, ""]
    accuracy: Float[Array, ""]
    gradient_norm: Float[Array, ""]


class TrainState(NamedTuple):
    """All that a checkpoint holds."""

    step: Int[Array, ""]
    params: Params
    optimizer: Any
    curriculum_step: Int[Array, ""]  # Steps that have passed the curriculum's gate.
    totals: Totals
    finite: Bool[Array, ""]
    valid_data: Bool[Array, ""]


@partial(jax.jit, static_argnums=0)
def initial_state(program: Program, seed: ArrayLike) -> TrainState:
    """Fresh weights, at step 0."""
    tokens = jnp.zeros((1, 2), jnp.int32)
    params = nn.meta.unbox(program.model.init(stream_key(seed, "parameters"), tokens)["params"])
    return TrainState(
        step=jnp.zeros((), jnp.int32),
        params=params,
        optimizer=make_optimizer(program.config, program.model).init(params),
        curriculum_step=jnp.zeros((), jnp.int32),
        totals=Totals(*jnp.zeros(len(Totals._fields))),
        finite=jnp.ones((), bool),
        valid_data=jnp.ones((), bool),
    )


def train_step(
    program: Program,
    hyperparameters: Hyperparameters,
    state: TrainState,
    batch: Example,
    axis: str | None = None,
) -> TrainState:
    """One step, or under a map over `axis` one device's share of it."""
    with jax.default_matmul_precision(_MATMUL_PRECISION[program.config.precision]):
        return _train_step(program, hyperparameters, state, batch, axis)


def _train_step(
    program: Program,
    hyperparameters: Hyperparameters,
    state: TrainState,
    batch: Example,
    axis: str | None,
) -> TrainState:
    task, model, config = program.task, program.model, program.configured(hyperparameters)
    curriculum = config.curriculum

    def over_devices(values: Any) -> Any:
        return jax.lax.psum(values, axis) if axis else values

    # This device's rows, and what the whole batch holds.
    share = config.batch_size // (jax.lax.axis_size(axis) if axis else 1)
    indices = jnp.arange(share) + (jax.lax.axis_index(axis) * share if axis else 0)
    counted = (batch.supervised, batch.scored, batch.length, ~batch.valid)
    supervised, scored, tokens, invalid = over_devices(jnp.stack([x.sum() for x in counted]))
    supervised = jnp.maximum(supervised, 1)

    def objective(params: Params, part: Example, dropout_keys: Array) -> tuple[Array, Sums]:
        sums = batch_sums(model, config, params, part, dropout_keys)
        penalty = sharpening_weight(config, state.step) * sums.diffuseness / tokens
        loss = sums.cross_entropy
        if task.has_aids:
            exit_share = curriculum.exit_share_at(state.curriculum_step)
            loss += exit_share * (sums.early_cross_entropy - loss)
        return loss / supervised + penalty + sums.auxiliary / config.batch_size, sums

    # The gradient.
    gradient = partial(jax.grad(objective, has_aux=True), state.params)
    rows = batch._replace(hidden=None), row_keys(config.data_seed, "dropout", state.step, indices)
    parts = _parts(model, *batch.tokens.shape)
    gradients, sums = over_devices(_summed_over_parts(gradient, rows, parts))
    loss, norm = sums.cross_entropy / supervised, optax.tree.norm(gradients)
    accuracy = sums.correct / jnp.maximum(scored, 1)

    # The update.
    optimizer = make_optimizer(config, model)
    updates, optimizer_state = optimizer.update(gradients, state.optimizer, state.params)
    updates = optax.tree.scale(curriculum.rate_share_at(state.curriculum_step), updates)
    return TrainState(
        step=state.step + 1,
        params=optax.apply_updates(state.params, updates),
        optimizer=optimizer_state,
        curriculum_step=curriculum.next_step(state.curriculum_step, accuracy),
        totals=jax.tree.map(jnp.add, state.totals, Totals(jnp.ones(()), loss, accuracy, norm)),
        finite=state.finite & jnp.isfinite(loss) & jnp.isfinite(norm),
        valid_data=state.valid_data & (invalid == 0),
    )


def _parts(model: Backbone, rows: int, time: int) -> int:
    """On a CPU, a few rows at a time are faster, because their activations stay in its cache."""
    if jax.default_backend() != "cpu":
        return 1
    width = model.config.width
    in_parallel = all(m.scores_all_tokens or getattr(m, "chunk_size", 1) > 1 for m in model.mixers)
    floats = _CPU_RESIDUAL_FLOATS if in_parallel else _CPU_RESIDUAL_FLOATS_BY_TOKEN
    # With fewer tokens than channels, adding up the parts' gradients would outweigh finding them.
    fitting = max(1, max(floats // width, width) // time)
    return rows // max(size for size in range(1, min(fitting, rows) + 1) if rows % size == 0)


def _summed_over_parts(function: Callable[..., Any], arguments: Any, parts: int) -> Any:
    if parts == 1:
        return function(*arguments)
    split = jax.tree.map(lambda x: x.reshape(parts, -1, *x.shape[1:]), arguments)
    function = jax.jit(function)  # So that it is traced once, and not again for its shapes.
    shapes = jax.eval_shape(function, *jax.tree.map(lambda x: x[0], split))

    def add(total: Any, part: Any) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, function(*part)), None

    return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), split)[0]
