"""The loop around the training step: validation, checkpoints, resuming and stopping."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from etils import epath

from atrpp_jax.models.backbone import Backbone, Params
from atrpp_jax.tasks.base import Task, check_valid
from atrpp_jax.training import devices as placement
from atrpp_jax.training.checkpoints import Checkpoints
from atrpp_jax.training.config import TrainConfig
from atrpp_jax.training.evaluation import validate
from atrpp_jax.training.metrics import MetricsLog, Row
from atrpp_jax.training.optimizer import learning_rate
from atrpp_jax.training.step import TrainState, dispatcher, hint_rate, initial_state

CHECKPOINTS_FOLDER = "checkpoints"

# The learning curve has a stream of its own, so stopping early selects on no reported example.
_CURVE_SEED = -1


@dataclasses.dataclass(frozen=True)
class Trained:
    params: Params
    steps: int
    hint_rate: float  # Above 0 if the curriculum never ended.


class DivergedError(Exception):
    """The loss stopped being finite."""


def train(
    task: Task,
    model: Backbone,
    config: TrainConfig,
    seed: int,
    folder: epath.Path,
    on_progress: Callable[[int, Row], None] = lambda step, row: None,
) -> Trained:
    """Trains from the newest checkpoint in `folder`, or from scratch, on every device."""
    devices = tuple(jax.devices())
    placement.check_batch_size(config.batch_size, len(devices))
    data_seed = seed if config.data_seed is None else config.data_seed
    with Checkpoints(folder / CHECKPOINTS_FOLDER) as checkpoints:
        state = checkpoints.restore(initial_state.eval_shape(model, config, seed))
        state = state or jax.device_get(initial_state(model, config, seed))
        checkpoints.save(state)
        log = MetricsLog(folder, int(state.step))
        while not _finished(config, int(state.step), log.rows):
            state = _run_to_next_event(
                dispatcher(task, model, config, devices),
                config,
                state,
                data_seed,
                devices,
                lambda step: on_progress(step, log.rows[-1] if log.rows else {}),
            )
            check_valid(bool(state.valid_data))
            step, row = int(state.step), {}
            if step % config.validate_every == 0 or step == config.steps:
                row = _metrics(task, model, config, state)
                state = state._replace(totals=jax.tree.map(np.zeros_like, state.totals))
            if not _is_healthy(state, row):
                raise DivergedError(
                    f"the loss became NaN or infinite by step {step}; the checkpoint of step "
                    f"{checkpoints.latest_step} is kept. Lower "
                    f"train.learning_rate={config.learning_rate}"
                )
            if row:
                log.add(row)
            if step % config.checkpoint_every == 0 or _finished(config, step, log.rows):
                checkpoints.save(state)
    on_progress(int(state.step), log.rows[-1] if log.rows else {})
    return Trained(state.params, int(state.step), float(hint_rate(config, state.level)))


def _run_to_next_event(
    dispatch: Callable[..., TrainState],
    config: TrainConfig,
    state: TrainState,
    data_seed: int,
    devices: tuple[Any, ...],
    on_step: Callable[[int], None],
) -> TrainState:
    """Runs until a validation or a checkpoint is due, or a step goes wrong."""
    step = int(state.step)
    periods = (config.validate_every, config.checkpoint_every)
    event = min(config.steps, *(step + period - step % period for period in periods))
    replicated = placement.replicate(state, devices)
    while step < event:
        on_step(step)
        step = min(event, step + config.steps_per_dispatch)
        replicated = dispatch(replicated, data_seed, step)
        if placement.to_host(replicated.step) < step:
            break
    return placement.to_host(replicated)


def _finished(config: TrainConfig, step: int, rows: list[Row]) -> bool:
    if step >= config.steps:
        return True
    if config.stop_accuracy is None or not rows:
        return False
    return rows[-1]["hint_rate"] == 0 and rows[-1]["validation_accuracy"] >= config.stop_accuracy


def _metrics(task: Task, model: Backbone, config: TrainConfig, state: TrainState) -> Row:
    totals = state.totals
    return {
        "step": int(state.step),
        "train_loss": float(totals.loss / totals.steps),
        "train_accuracy": float(totals.accuracy / totals.steps),
        "gradient_norm": float(totals.gradient_norm / totals.steps),
        "learning_rate": float(learning_rate(config, state.step - 1)),
        "hint_rate": float(hint_rate(config, state.level)),
        **validate(task, model, state.params, _CURVE_SEED, config.validation_examples),
    }


def _is_healthy(state: TrainState, row: Row) -> bool:
    numbers = [*jax.tree.leaves(state.params), row.get("validation_log_loss", 0)]
    return bool(state.finite) and all(np.isfinite(leaf).all() for leaf in numbers)
