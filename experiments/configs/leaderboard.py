"""The profile's axis `atrpp`, for one model: `leaderboard:mamba2`, or a circuit's name.

    python -m experiments.run --config=leaderboard:deltanet

Three seeds on one hop of ATR++, with their certificates, in a few minutes on 2 CPU cores.
"""

from ml_collections import ConfigDict

from atrpp_jax.leaderboard.axes import axis_config


def get_config(model: str = "transformer") -> ConfigDict:
    """Three seeds of a mixer, a pattern such as `mamba2+transformer`, or a circuit."""
    config = axis_config("atrpp", model)
    config.seeds = (0, 1, 2)
    return config
