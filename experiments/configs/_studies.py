"""What the studies share: their two sizes, and the settings that they start from."""

from __future__ import annotations

from typing import Any

from ml_collections import ConfigDict

from atrpp_jax import default_config
from atrpp_jax.errors import bad_value
from experiments.configs import atrpp, quickstart
from experiments.configs._mixers import tuned

Variants = dict[str, dict[str, Any]]

MAMBA2: dict[str, Any] = {**tuned("mamba2"), "model.heads": 2}
LSTM: dict[str, Any] = {"model.name": "lstm", "model.layers": 1, "model.mlp_ratio": 0}

# The studies whose results are in the docs were run with this, and keep it to reproduce them.
OPTIMIZER_AS_RUN = "muon_unscaled"


def is_full(size: str) -> bool:
    """Whether the size is `full`, not `small`. Any other is refused."""
    if size not in ("small", "full"):
        raise bad_value("config size", size, "write :small or :full after the study's name")
    return size == "full"


def ancestry(size: str) -> ConfigDict:
    """A config for ancestor queries: `atrpp`'s task with 5 seeds, or `quickstart` with 3."""
    config = _large_transformer() if is_full(size) else quickstart.get_config()
    config.update(seeds=tuple(range(5 if is_full(size) else 3)), sweep=[])
    if not is_full(size):
        config.train.optimizer = OPTIMIZER_AS_RUN
    return config


def _large_transformer() -> ConfigDict:
    """A plain one with hints, since the studies vary its mixer, its depth and those aids."""
    config, flagship = default_config(), atrpp.get_config()
    config.update(task=flagship.task, eval=flagship.eval, signature=flagship.signature)
    config.task.zero_hop_share = 0.5
    config.model.update(layers=8, width=128)
    config.train.update(steps=50_000, batch_size=64, learning_rate=0.005, validate_every=500)
    config.train.curriculum.update(atrpp.SEVERAL_HOPS)
    return config


def automata(size: str) -> ConfigDict:
    """A config for automata. At full size it has the Transformer of Liu et al.

    The length of its training is our choice.
    """
    config = default_config("automata")
    config.signature.pairs = 0
    config.model.update(positions="learned", mlp_ratio=4)
    config.train.update(optimizer="adamw", momentum=0.9)
    if is_full(size):
        config.seeds = tuple(range(20))
        config.model.update(width=512, heads=8)
        config.train.update(steps=40_000, batch_size=16, learning_rate=1e-4)
        config.train.update(weight_decay=1e-4, validate_every=1000)
    else:
        config.seeds = (0, 1, 2)
        config.task.length = 16
        config.model.width = 32
        config.train.update(steps=3000, learning_rate=0.002, weight_decay=0, validate_every=200)
        config.train.stop_accuracy = 0.999
        config.eval.examples = 1024
    return config


def flipflop(size: str) -> ConfigDict:
    """A flip-flop config. At full size it has the model, training and test sets of Liu et al."""
    config = default_config("flipflop")
    config.signature.pairs = 0
    config.train.update(batch_size=16, warmup_steps=50, decay_share=1.0, validation_examples=128)
    config.train.update(optimizer="adamw", momentum=0.9)
    if is_full(size):
        config.seeds = tuple(range(25))
        config.model.update(layers=6, width=512, heads=8, mlp_ratio=4, positions="learned")
        config.train.update(steps=10_000, learning_rate=3e-4, validate_every=500)
        config.eval.update(examples=16_000, sparse_examples=160_000)
    else:
        config.seeds = tuple(range(5))
        config.task.length = 128
        config.model.update(layers=2, width=48)
        config.train.update(steps=800, learning_rate=0.003)
        config.eval.update(examples=2048, sparse_examples=16_384)
    return config


def labelled(variants: Variants) -> list[dict[str, Any]]:
    """A sweep with one entry for each variant, labelled by its name."""
    return [{"label": label, **fields} for label, fields in variants.items()]
