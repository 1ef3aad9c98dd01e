"""The hard distribution: 16 keys on one random cycle, and 1 to 4 hops.

    python -m experiments.run --config=pointer_chasing

It has the model and the training settings of `atrpp`.
"""

from ml_collections import ConfigDict

from atrpp_jax import default_config
from experiments.configs import atrpp


def get_config() -> ConfigDict:
    """The config of `atrpp`, with pointer chasing for its task."""
    config = atrpp.get_config()
    config.task = default_config("pointer_chasing").task
    config.task.update(hops=(1, 2, 3, 4), queries=16, zero_hop_share=0.3)
    # On whole cycles alone, k - 1 hops earn no credit for k, and a model seldom finds its fourth.
    config.task.cut_share = 0.5
    return config
