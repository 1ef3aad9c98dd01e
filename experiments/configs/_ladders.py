"""What the ladders and their studies share: the leaderboard's protocol, as a config."""

from __future__ import annotations

from typing import Any

from ml_collections import ConfigDict

from atrpp_jax import default_config, sweep
from atrpp_jax.errors import bad_value
from atrpp_jax.leaderboard.frontier.entry import shipped_entries
from atrpp_jax.leaderboard.protocols import FRONTIER
from atrpp_jax.models.registry import is_shipped
from atrpp_jax.running.resolve.named_model import usual_heads
from experiments.configs._mixers import tuned

SEEDS = (0, 1, 2, 3, 4)
RATES = sweep.values("train.learning_rate", FRONTIER["learning_rates"])


def protocol_part(name: str) -> ConfigDict:
    """The `load`, `hop` or `easy` part of the protocol, for a Transformer."""
    part = FRONTIER["parts"][name]
    if not is_shipped("transformer"):
        remedy = "the protocol sizes every model by the shipped one; give yours another name"
        raise bad_value("model.name", "transformer", remedy)
    config = default_config(part["task"]["name"])
    config.update(part)
    config.model.heads = usual_heads(config.model.name)
    return config


def ladder(name: str, model: str = "transformer") -> ConfigDict:
    """The `load` or `hop` ladder. The model gets the parameters of a Transformer of width 64."""
    config = protocol_part(name)
    config.train.optimizer = "muon"  # Only an entry needs the protocol's.
    config.match = "parameters"
    config.sweep = [{"model.name": model}]
    return config


def study(name: str, models: list[dict[str, Any]]) -> ConfigDict:
    """The protocol's ladder for each of the models as it is given, with five seeds."""
    config = protocol_part(name)
    config.seeds = SEEDS
    config.sweep = models
    return config


def as_entered(model: str, ladder_name: str) -> dict[str, Any]:
    """The shipped entry of that model: tuned if it can be, at the rate that validation chose."""
    entered = (entry[ladder_name]["config"] for entry in shipped_entries())
    (config,) = (config for config in entered if config["model"]["name"] == model)
    return {**tuned(model), "train.learning_rate": config["train"]["learning_rate"]}
