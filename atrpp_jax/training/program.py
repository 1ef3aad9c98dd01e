"""Separates what must be compiled from the numbers that compiled code takes as arguments."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from atrpp_jax import dotted
from atrpp_jax.models.backbone import Backbone
from atrpp_jax.tasks.built import BuiltTask
from atrpp_jax.tasks.curriculum import NO_AIDS, Aids
from atrpp_jax.training.config import TrainConfig

# The traced fields of `train` by dotted name, and the task's own under `aids`.
Hyperparameters = dict[str, Any]

# The loop around the step reads these, and the step does not.
_HOST_FIELDS = (
    "data_dir", "init_from", "continue_from", "origin", "validate_every", "validation_examples",
    "stop_accuracy", "checkpoint_every", "keep_every", "keep_log_spaced", "token_budget",
    "climb", "climb_accuracy",
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Program:
    """Trials with equal programs compile once, and can be packed together."""

    task: BuiltTask
    model: Backbone
    config: TrainConfig

    @classmethod
    def of(cls, task: BuiltTask, model: Backbone, config: TrainConfig) -> Program:
        """With the fields that compiled code does not depend on at their defaults."""
        static = {
            field.name: _static(getattr(config, field.name))
            for field in dataclasses.fields(config)
            if not field.metadata.get("traced") and field.name not in _HOST_FIELDS
        }
        return cls(task, model, TrainConfig(**static))

    def on_rung(self, rung: int) -> Program:
        """What trains on that rung of the task's ladder, from 0. Without a ladder, it is itself."""
        tasks = self.task.rung_tasks
        return dataclasses.replace(self, task=tasks[rung]) if tasks else self

    @property
    def tokens_per_step(self) -> int:
        """With padding, which costs as much as any other token."""
        return self.config.batch_size * self.task.sequence_length("train")

    def configured(self, hyperparameters: Hyperparameters) -> TrainConfig:
        """The whole config of one trial."""
        fields = {name: value for name, value in hyperparameters.items() if name != "aids"}
        return dotted.replaced(self.config, fields)


def hyperparameters_of(config: TrainConfig, seed: int, aids: Aids = NO_AIDS) -> Hyperparameters:
    """The numbers that the compiled step takes as arguments. An aid that is not given is 0."""
    values = {name: value for name, value, field in dotted.walk(config) if field.metadata["traced"]}
    values["data_seed"] = seed if config.data_seed is None else config.data_seed
    with np.errstate(over="ignore"):
        arrays = {
            name: np.asarray(value, np.int32 if name.endswith(("steps", "seed")) else np.float32)
            for name, value in values.items()
        }
    return {**arrays, "aids": {name: np.asarray(value, np.float32) for name, value in aids.items()}}


def _static(value: Any) -> Any:
    if not dataclasses.is_dataclass(value):
        return value
    traced = {
        name: field.default for name, _, field in dotted.walk(value) if field.metadata["traced"]
    }
    return dotted.replaced(value, traced)
