"""Does a mixer's latest write to a key replace the earlier ones?

    python -m experiments.run --config=overwrite:mamba2

Under a minute on one CPU core. `dense` and `sparse` have fewer and more tokens to ignore.
"""

from ml_collections import ConfigDict

from atrpp_jax.leaderboard.axes import axis_config


def get_config(model: str = "gated_deltanet") -> ConfigDict:
    """One seed of a mixer, a pattern such as `mamba2+transformer`, or a circuit."""
    return axis_config("overwrite", model)
