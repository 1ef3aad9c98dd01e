"""Mixers by name."""

from __future__ import annotations

from atrpp_jax.errors import bad_value, choose_from
from atrpp_jax.models.attention import Attention
from atrpp_jax.models.config import ModelConfig
from atrpp_jax.models.mamba2 import Mamba2
from atrpp_jax.models.mixer import Mixer

MIXERS: dict[str, type[Mixer]] = {
    "transformer": Attention,
    "mamba2": Mamba2,
}


def check_model(config: ModelConfig) -> None:
    if config.name not in MIXERS:
        raise bad_value("model.name", config.name, f"unknown; {choose_from(config.name, MIXERS)}")
    MIXERS[config.name].check(config)
