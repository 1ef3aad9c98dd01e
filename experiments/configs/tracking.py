"""Can a mixer follow the state of C2, S3, A5 and S5 past the length that it trained on?

    python -m experiments.run --config=tracking:mamba2

About two minutes on one CPU core. The split `length` has words four times as long.
"""

from ml_collections import ConfigDict

from atrpp_jax import sweep
from atrpp_jax.leaderboard.axes import axis_config
from atrpp_jax.tasks.abilities.tracking import GROUPS


def get_config(model: str = "gated_deltanet") -> ConfigDict:
    """One seed of a mixer, a pattern such as `mamba2+transformer`, or a circuit."""
    config = axis_config("tracking", model)
    config.sweep = sweep.values("task.group", GROUPS)
    return config
