"""What the ladders and their studies share: the leaderboard's protocol, as a config."""

from __future__ import annotations

from typing import Any

from ml_collections import ConfigDict

from atrpp_jax import default_config, sweep
from atrpp_jax.circuits.registry import CIRCUITS
from atrpp_jax.tasks.ancestry.leaderboard import FRONTIER

SEEDS = (0, 1, 2, 3, 4)
RATES = sweep.values("train.learning_rate", FRONTIER["learning_rates"])


def protocol_part(name: str) -> ConfigDict:
    """The `load`, `hop` or `easy` part of the protocol, for a Transformer."""
    part = FRONTIER["parts"][name]
    config = default_config(part["task"]["name"])
    config.update(part)
    return config


def ladder(name: str, model: str = "transformer") -> ConfigDict:
    """The `load` or `hop` ladder. The model gets the parameters of a Transformer of width 64."""
    config = protocol_part(name)
    config.match = "none" if model in CIRCUITS else "parameters"
    config.sweep = [architecture(model)]
    return config


def study(name: str, models: list[dict[str, Any]]) -> ConfigDict:
    """That ladder for each of the models as it is given, with every rate and five seeds."""
    config = ladder(name)
    config.update(match="none", seeds=SEEDS)
    config.sweep = sweep.product(models, RATES)
    return config


def architecture(model: str) -> dict[str, Any]:
    """A sweep's entry. A recurrent model's state grows with its heads' size, so it gets fewer."""
    return {"model.name": model, "model.heads": 4 if "transformer" in model else 2}
