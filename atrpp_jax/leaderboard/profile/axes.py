"""The task, the model's size and the training of each axis of the profile."""

from __future__ import annotations

from typing import Any, NamedTuple

from ml_collections import ConfigDict

from atrpp_jax.errors import bad_value, choose_from
from atrpp_jax.models.config import ModelConfig
from atrpp_jax.running.resolve.defaults import default_config
from atrpp_jax.tasks.abilities.tracking import GROUPS

USUAL_RATE = 0.01


class Axis(NamedTuple):
    """All that an axis fixes. Its task has its name.

    Attributes:
      task: The task's fields.
      state: The numbers that a model's recurrent layers keep.
      width: That of a model with no recurrent layer. The others are matched to `state`.
      heads: For the mixers that have any.
      steps: The longer of the two budgets.
      examples: Rows of each split that a model is scored on.
    """

    task: dict[str, Any]
    state: int
    width: int
    heads: int
    steps: int
    examples: int


class Size(NamedTuple):
    """The axes at one scale."""

    batch_size: int
    axes: dict[str, Axis]


_CAPACITY = {"keys": 1024, "values": 16, "pairs": 32}
_OVERWRITE = {"keys": 1024, "values": 16, "registers": 4, "length": 48}
_LENGTH = {"keys": 1024, "values": 8, "gap": 16}
_FULL_CAPACITY = {"keys": 4096, "values": 16, "pairs": 512}
_FULL_OVERWRITE = {"keys": 4096, "values": 16, "registers": 64, "length": 1024}
_FULL_LENGTH = {"keys": 4096, "values": 32, "gap": 256}

# The states of the tasks of memory are those of a Gated DeltaNet with one head of 16, or of 64.
# Tracking needs little state, but several heads: each is a further chance to find the group.
SIZES = {
    "small": Size(
        batch_size=16,
        axes={
            "capacity": Axis(_CAPACITY, 400, width=16, heads=1, steps=24_000, examples=4096),
            "overwrite": Axis(_OVERWRITE, 400, width=16, heads=1, steps=8000, examples=1024),
            "tracking": Axis({"length": 32}, 800, width=32, heads=4, steps=4000, examples=256),
            "length": Axis(_LENGTH, 400, width=16, heads=1, steps=6000, examples=512),
        },
    ),
    "full": Size(
        batch_size=64,
        axes={
            "capacity": Axis(_FULL_CAPACITY, 4672, width=128, heads=1, steps=48_000, examples=4096),
            "overwrite": Axis(
                _FULL_OVERWRITE, 4672, width=128, heads=1, steps=16_000, examples=1024
            ),
            "tracking": Axis(
                {"length": 128}, 4672, width=128, heads=4, steps=16_000, examples=1024
            ),
            "length": Axis(_FULL_LENGTH, 4672, width=128, heads=1, steps=16_000, examples=512),
        },
    ),
}
AXES = tuple(SIZES["small"].axes)

# At first a word keeps about two inputs. It fills up while accuracy is above the gate.
_THINNING = {"hint_rate": 1.0, "gate": 0.9, "fade_steps": 200, "final_rate_share": 1.0}


def axis_config(name: str, model: str = "gated_deltanet", size: str = "small") -> ConfigDict:
    """One seed of the model at the usual rate and the longer budget, on each task of the axis.

    The model has one layer, with its MLP, for each mixer of its pattern. So a hybrid is its
    recurrent half, as that is scored alone, with attention added.
    """
    if size not in SIZES:
        raise bad_value("size", size, f"unknown; {choose_from(size, SIZES)}")
    axis = SIZES[size].axes[name]
    config = default_config(name)
    config.task.update(axis.task)
    config.model.update(
        name=model,
        layers=len(ModelConfig(model).pattern),
        width=axis.width,
        heads=axis.heads,
        chunk_size=16 if size == "small" else ModelConfig.chunk_size,
    )
    config.update(match="recurrent_state", match_target=axis.state)
    config.train.update(
        steps=axis.steps,
        batch_size=SIZES[size].batch_size,
        learning_rate=USUAL_RATE,
        warmup_steps=50,
        decay_share=0.5,
        validate_every=500,
        validation_examples=128,
        checkpoint_every=6000,
        steps_per_dispatch=100,
    )
    config.eval.examples = axis.examples
    config.signature.pairs = 0
    if name == "tracking":
        config.train.curriculum.update(_THINNING)
        config.sweep = [{"task.group": group} for group in GROUPS]
    return config
