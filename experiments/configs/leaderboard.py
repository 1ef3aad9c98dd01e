"""The leaderboard's protocol, for one model: `leaderboard:mamba2`, or a circuit's name.

    python -m experiments.run --config=leaderboard:deltanet

Three seeds, in a few minutes on 2 CPU cores. Change any `model` or `train` field, and nothing else.
"""

from ml_collections import ConfigDict

from atrpp_jax import default_config
from atrpp_jax.leaderboard.protocols import LEADERBOARD, OPTIMIZER
from atrpp_jax.running.resolve.named_model import usual_heads


def get_config(model: str = "transformer") -> ConfigDict:
    """The config of the named model under the leaderboard's task, evaluation and signature."""
    config = default_config()
    for section in ("task", "eval", "signature"):
        config[section].update(LEADERBOARD[section])
    config.seeds = (0, 1, 2)
    config.model.update(name=model, mlp_ratio=0, heads=usual_heads(model))
    config.train.update(optimizer=OPTIMIZER, stop_accuracy=0.985)
    return config
