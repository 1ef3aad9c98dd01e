"""Does a mixer keep its records over a longer gap than any in training?

    python -m experiments.run --config=length:mamba2

Under a minute on one CPU core. Read the splits `gap_x4` and `gap_x16`.
"""

from ml_collections import ConfigDict

from atrpp_jax.leaderboard.axes import axis_config


def get_config(model: str = "gated_deltanet") -> ConfigDict:
    """One seed of a mixer, a pattern such as `mamba2+transformer`, or a circuit."""
    return axis_config("length", model)
