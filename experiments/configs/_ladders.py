"""What the ladders and their studies share."""

from __future__ import annotations

from typing import Any

from ml_collections import ConfigDict

from atrpp_jax import default_config
from atrpp_jax.errors import bad_value
from atrpp_jax.models.registry import is_shipped
from atrpp_jax.running.resolve.named_model import usual_heads
from experiments.configs._mixers import tuned
from experiments.configs._studies import OPTIMIZER_AS_RUN

_SEEDS = (0, 1, 2, 3, 4)

# One hop takes two lookups, so this has two layers of attention.
HYBRID = "mamba2+query_attention+query_attention"

# The best of 0.01, 0.02 and 0.04 on validation, for one seed at the ladder's own size.
_CHOSEN_RATES = {
    "load": {"transformer": 0.04, "window": 0.04, "mamba2": 0.02, "table": 0.04, HYBRID: 0.04},
    "hop": {"transformer": 0.01},
}


def ladder(name: str, model: str = "transformer") -> ConfigDict:
    """The `load` or `hop` ladder. The model gets the parameters of a Transformer of width 64."""
    if not is_shipped("transformer"):
        remedy = "a ladder sizes every model by the shipped one; give yours another name"
        raise bad_value("model.name", "transformer", remedy)
    config = _for_a_transformer(name)
    config.match = "parameters"
    config.sweep = [{"model.name": model}]
    return config


def study(name: str, models: list[dict[str, Any]]) -> ConfigDict:
    """The ladder for each of the models as it is given, with five seeds."""
    config = _for_a_transformer(name)
    config.train.optimizer = OPTIMIZER_AS_RUN
    config.seeds = _SEEDS
    config.sweep = models
    return config


def at_chosen_rate(model: str, ladder_name: str) -> dict[str, Any]:
    """A sweep's entry for the model, tuned if it can be, at the rate that validation chose."""
    return {**tuned(model), "train.learning_rate": _CHOSEN_RATES[ladder_name][model]}


def _for_a_transformer(name: str) -> ConfigDict:
    config = default_config("pointer_chasing")
    config.task.update(pointers="cycle", record_form="fused", query_form="token", queries=16)
    config.task.update(hops=(1,), num_types=4, active_types=4)
    config.model.update(width=64, mlp_ratio=0, heads=usual_heads(config.model.name))
    config.train.update(steps=20_000, token_budget=4_000_000, decay_share=0)
    config.train.validation_examples = 256
    config.eval.examples = 1024
    config.signature.pairs = 32
    if name == "load":
        config.task.update(num_keys=8, rung_records=(4, 8, 16, 32, 64, 128, 256))
        config.model.layers = 3
        return config
    # On a cycle of 2k + 2 records, the way back is longer than the k hops forward.
    hops = tuple(range(1, 9))
    config.task.update(num_keys=4, rung_hops=hops, rung_records=tuple(2 * k + 2 for k in hops))
    config.model.layers = 6
    config.train.curriculum.early_exit_share = 0.6  # Early lookups leave layers for later ones.
    return config
