"""The profile's axis `hops`: how many hops does a model learn in 3,200 steps?

    python -m experiments.run --config=hops:mamba2

About a minute on 2 CPU cores. rungs.csv has the accuracy at each number of hops.
"""

from ml_collections import ConfigDict

from atrpp_jax.leaderboard.axes import axis_config


def get_config(model: str = "transformer") -> ConfigDict:
    """One seed of a mixer, a pattern such as `mamba2+transformer`, or a circuit."""
    return axis_config("hops", model)
