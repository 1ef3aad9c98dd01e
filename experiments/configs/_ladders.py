"""What the two ladders share: the task, the recipe, and one size for every model."""

from __future__ import annotations

from ml_collections import ConfigDict

from atrpp_jax import default_config
from atrpp_jax.circuits.registry import CIRCUITS


def ladder(model: str, layers: int) -> ConfigDict:
    """A config without rungs. The model gets as many parameters as a Transformer of width 64."""
    config = default_config("pointer_chasing")
    config.task.update(num_types=4, record_form="fused", query_form="token")
    config.model.update(layers=layers, mlp_ratio=0)
    config.train.update(steps=20_000, token_budget=4_000_000, decay_share=0)
    config.train.validation_examples = 256
    config.eval.examples = 1024
    config.signature.pairs = 32
    config.match = "none" if model in CIRCUITS else "parameters"
    config.sweep = [{"model.name": model, "model.heads": 4 if "transformer" in model else 2}]
    return config
