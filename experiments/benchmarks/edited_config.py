"""A user's file, for the benchmark: one seed of `quickstart`, with a mixer that it registers."""

from ml_collections import ConfigDict

import atrpp_jax
from atrpp_jax.models.mixers.attention import Attention
from atrpp_jax.models.mixers.mamba2 import Mamba2
from experiments.configs import quickstart


class EditedAttention(Attention):
    """As one's own mixer, it is checked before it trains."""


class EditedMamba2(Mamba2):
    """The same."""


_MIXERS = {"attention": EditedAttention, "mamba2": EditedMamba2}


def get_config(kind: str = "attention") -> ConfigDict:
    """With the heads that `quickstart` gives that kind of mixer."""
    atrpp_jax.register_mixer("edited", _MIXERS[kind])
    config = quickstart.get_config()
    config.update(seeds=(0,), sweep=[{"model.name": "edited"}])
    config.model.heads = 2 if kind == "mamba2" else 4
    return config
