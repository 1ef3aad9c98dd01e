"""How many records can a mixer hold in 400 numbers of state?

    python -m experiments.run --config=capacity:mamba2

About two minutes on one CPU core. breakdown.csv has the accuracy at each load.
"""

from ml_collections import ConfigDict

from atrpp_jax.leaderboard.axes import axis_config


def get_config(model: str = "gated_deltanet") -> ConfigDict:
    """One seed of a mixer, a pattern such as `mamba2+transformer`, or a circuit."""
    return axis_config("capacity", model)
