"""What the ladders and their studies share: the leaderboard's protocol, as a config."""

from __future__ import annotations

from typing import Any

from ml_collections import ConfigDict

from atrpp_jax import default_config, sweep
from atrpp_jax.leaderboard.frontier.entry import shipped_entries
from atrpp_jax.leaderboard.protocols import FRONTIER
from atrpp_jax.running.resolve.named_model import usual_heads

SEEDS = (0, 1, 2, 3, 4)
RATES = sweep.values("train.learning_rate", FRONTIER["learning_rates"])


def protocol_part(name: str) -> ConfigDict:
    """The `load`, `hop` or `easy` part of the protocol, for a Transformer."""
    part = FRONTIER["parts"][name]
    config = default_config(part["task"]["name"])
    config.update(part)
    config.model.heads = usual_heads(config.model.name)
    return config


def ladder(name: str, model: str = "transformer") -> ConfigDict:
    """The `load` or `hop` ladder. The model gets the parameters of a Transformer of width 64."""
    config = protocol_part(name)
    config.match = "parameters"
    config.sweep = [{"model.name": model}]
    return config


def study(name: str, models: list[dict[str, Any]]) -> ConfigDict:
    """That ladder for each of the models as it is given, with five seeds."""
    config = ladder(name)
    config.update(match="none", seeds=SEEDS)
    config.sweep = models
    return config


def as_entered(model: str, ladder_name: str) -> dict[str, Any]:
    """The architecture, at the rate that its shipped entry chose on validation on that ladder."""
    (entry,) = (entry for entry in shipped_entries() if entry["name"] == model)
    rate = entry[ladder_name]["config"]["train"]["learning_rate"]
    return {"model.name": model, "train.learning_rate": rate}
