"""The task, the model's size and the training of each axis of the profile."""

from __future__ import annotations

from typing import Any, NamedTuple

from ml_collections import ConfigDict

from atrpp_jax.errors import bad_value, choose_from
from atrpp_jax.models.config import ModelConfig
from atrpp_jax.running.resolve.defaults import default_config

USUAL_RATE = 0.01

# `hops` and `atrpp` take several layers, and say how fast a model learns. So they are no abilities.
ABILITIES = ("capacity", "overwrite", "tracking", "length")
AXES = (*ABILITIES, "hops", "atrpp")


class Axis(NamedTuple):
    """What an axis fixes at one size."""

    task: dict[str, Any]
    state: int  # The numbers that a model's recurrent layers keep, all together.
    width: int  # That of a model with no recurrent layer. The others are matched to `state`.
    heads: int
    batch_size: int
    steps: int  # The longer of the two budgets.
    examples: int  # Scored rows of each split.
    layers: int = 1  # A longer pattern has one for each of its mixers.


def _hops(most: int) -> dict[str, Any]:
    """On a cycle of 2k + 2 records the way back is longer than the k hops forward.

    Four records would allow so few documents that training would meet those of the test.
    """
    hops = tuple(range(1, most + 1))
    return {
        "name": "pointer_chasing",
        "pointers": "cycle",
        "record_form": "fused",
        "query_form": "token",
        "queries": 16,
        "num_keys": 6,
        "num_types": 4,
        "active_types": 4,
        "rung_hops": hops,
        "rung_records": tuple(max(6, 2 * k + 2) for k in hops),
    }


_CAPACITY = {"name": "capacity", "keys": 1024, "values": 16, "pairs": 32}
_OVERWRITE = {"name": "overwrite", "keys": 256, "values": 16, "registers": 8, "length": 64}
_TRACKING = {"name": "tracking", "length": 32}
_LENGTH = {"name": "length", "keys": 1024, "values": 8, "gap": 16}
_ATRPP = {
    "name": "atrpp",
    "grammar": "branching",
    "order": "shuffled",
    "record_form": "tokens",
    "query_form": "tuple",
    "hops": (1,),
    "max_nodes": 8,
    "num_keys": 12,
    "num_types": 16,
    "active_types": 4,
    "null_rate": 0.1,
}

_LARGE_CAPACITY = _CAPACITY | {"keys": 7680, "pairs": 256}
_LARGE_OVERWRITE = _OVERWRITE | {"keys": 1024, "registers": 32, "length": 1024}
_LARGE_TRACKING = _TRACKING | {"length": 256}
_LARGE_LENGTH = _LENGTH | {"keys": 3840, "values": 32, "gap": 256}

# A Gated DeltaNet layer keeps 400 numbers in one head of 16, and 4,672 in one of 64.
# Tracking needs little state, but several heads: each is a further chance to find the group.
SIZES = {
    "small": {
        "capacity": Axis(_CAPACITY, 400, 16, heads=1, batch_size=16, steps=32_000, examples=4096),
        "overwrite": Axis(_OVERWRITE, 400, 16, heads=1, batch_size=16, steps=12_000, examples=1024),
        "tracking": Axis(_TRACKING, 800, 32, heads=4, batch_size=16, steps=3000, examples=256),
        "length": Axis(_LENGTH, 400, 16, heads=1, batch_size=16, steps=4000, examples=512),
        "hops": Axis(_hops(4), 3200, 32, 2, batch_size=16, steps=3200, examples=1024, layers=4),
        "atrpp": Axis(_ATRPP, 3200, 32, 2, batch_size=32, steps=4000, examples=2048, layers=4),
    },
    "large": {
        "capacity": Axis(_LARGE_CAPACITY, 4672, 64, 1, batch_size=64, steps=48_000, examples=4096),
        "overwrite": Axis(_LARGE_OVERWRITE, 4672, 64, 1, batch_size=64, steps=16_000, examples=512),
        "tracking": Axis(_LARGE_TRACKING, 4672, 128, 4, batch_size=64, steps=16_000, examples=512),
        "length": Axis(_LARGE_LENGTH, 4672, 64, heads=1, batch_size=64, steps=16_000, examples=512),
        "hops": Axis(_hops(8), 46_720, 128, 4, 128, steps=32_000, examples=1024, layers=10),
        "atrpp": Axis(_ATRPP, 18_688, 128, 4, 128, steps=16_000, examples=2048, layers=4),
    },
}

# A key is in few rows, so its gradient is noisy. With much momentum and little weight decay,
# capacity settles in a fraction of the steps.
_STEADY = {"momentum": 0.95, "weight_decay": 0.03, "warmup_steps": 50, "decay_share": 0.5}
_SELDOM_VALIDATED = {"validate_every": 500, "validation_examples": 128, "steps_per_dispatch": 100}
_TRAINING: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("capacity", "overwrite"), _STEADY | _SELDOM_VALIDATED | {"momentum": 0.98}),
    **dict.fromkeys(("tracking", "length"), _STEADY | _SELDOM_VALIDATED),
    "hops": _STEADY | {"decay_share": 0.2, "validation_examples": 256},
    "atrpp": {"stop_accuracy": 0.985},
}
_CURRICULA: dict[str, dict[str, Any]] = {
    # At first a word keeps about two inputs. It fills up while accuracy is above the gate.
    # The rate falls meanwhile. Without that, half the seeds that learn S3 drift on longer words.
    "tracking": {"hint_rate": 1.0, "gate": 0.9, "fade_steps": 200, "final_rate_share": 0.3},
    "hops": {"early_exit_share": 0.6},  # Early lookups leave layers for later ones.
}


def axis_config(name: str, model: str, size: str = "small") -> ConfigDict:
    """One seed of a mixer, a pattern or a circuit, at the usual rate and the longer budget.

    On the four abilities a hybrid is its recurrent half, as that is scored alone, with a layer of
    attention added. One lookup needs no more.
    """
    if size not in SIZES:
        raise bad_value("size", size, f"unknown; {choose_from(size, SIZES)}")
    axis = SIZES[size][name]
    config = default_config(axis.task["name"])
    config.task.update(axis.task)
    layers = max(axis.layers, len(ModelConfig(model).pattern))
    config.model.update(name=model, layers=layers, width=axis.width, heads=axis.heads)
    config.update(match="recurrent_state", match_target=axis.state)
    config.train.update(steps=axis.steps, batch_size=axis.batch_size, learning_rate=USUAL_RATE)
    config.train.update(_TRAINING[name], checkpoint_every=axis.steps // 4)
    config.train.curriculum.update(_CURRICULA.get(name, {}))
    config.eval.examples = axis.examples
    config.signature.update(pairs=128 if name == "atrpp" else 0, sites=("block_input",))
    return config
