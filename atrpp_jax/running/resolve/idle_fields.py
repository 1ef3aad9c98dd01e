"""Tells whether a field acts on a trial. It traces models, and compiles nothing."""

from __future__ import annotations

import contextlib
import dataclasses
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp

from atrpp_jax import dotted
from atrpp_jax.models import programs
from atrpp_jax.models.backbone import Backbone
from atrpp_jax.models.checks import options_in_force
from atrpp_jax.models.config import ModelConfig
from atrpp_jax.models.layers import training_streams
from atrpp_jax.running.resolve.trials import Trial
from atrpp_jax.settings import Values
from atrpp_jax.tasks.curriculum import aids_in
from atrpp_jax.tasks.registry import class_of, make_task

# Tracing a model takes some tenths of a second, so a very large sweep is checked only in part.
MOST_MODELS_TRACED = 64

# These fields of `model` always count.
SIZE_FIELDS = ("name", "layers", "looped_blocks", "width", "mlp_ratio", "memory.tokens")


def switched_off(trial: Trial) -> dict[str, str]:
    """Each field that cannot act, with the cause."""
    of_curriculum = trial.train.curriculum.idle_fields(trial.model.layers)
    idle = dotted.flattened(of_curriculum, "train.curriculum.")
    if not trial.train.curriculum.hint_rate:
        aids = aids_in(class_of(trial.task))
        idle |= {f"task.{aid.field}": "without hints" for aid in aids if aid.needs_hints}
    if trial.train.sharpening.kind == "none":
        for name in ("coefficient", "start_share", "ramp_share"):
            idle[f"train.sharpening.{name}"] = "with train.sharpening.kind='none'"
    if not make_task(trial.task).ladder:
        idle["train.climb_accuracy"] = "without a ladder"
    return idle | dotted.flattened(make_task(trial.task).idle_fields(), "task.")


def is_the_same_without(built: Backbone, field: str) -> bool:
    """Whether it traces to the same program with that field at its default."""
    unset = dataclasses.replace(built.config, mixers=Values())
    defaults = options_in_force(unset) | dotted.flattened(dotted.as_dict(ModelConfig()), "model.")
    other = built.clone(config=dotted.replaced(built.config, {field: defaults[f"model.{field}"]}))
    with contextlib.suppress(Exception):  # A value that breaks the model is one that it reads.
        return program_of(built) == program_of(other)
    return False


@lru_cache(maxsize=256)
def program_of(model: Backbone) -> str:
    """A hash of how it starts, and of what it computes in training and outside it."""
    shallow = model.clone(
        config=dataclasses.replace(model.config, layers=len(model.config.pattern))
    )

    def run(key: Any, tokens: Any) -> Any:
        logits, variables = shallow.init_with_output(key, tokens)
        if not shallow.differs_in_training:
            return logits
        return logits, shallow.apply(variables, tokens, rngs=training_streams(key))

    tokens = jax.ShapeDtypeStruct((1, model.vocabulary.length), jnp.int32)
    return programs.digest(run, jax.eval_shape(jax.random.key, 0), tokens).whole
