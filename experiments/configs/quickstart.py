"""A Transformer and a state-space model learn one hop. Do they learn it in the same way?

    python -m experiments.run --config=quickstart

Three seeds of each, on shuffled trees of 8 nodes, in 4 to 16 minutes on 2 CPU cores. Expect
nearly every seed above 95%, against a floor of 22.5%.
"""

from ml_collections import ConfigDict

from atrpp_jax import default_config
from experiments.configs._mixers import tuned


def get_config() -> ConfigDict:
    """A sweep over a Transformer and a tuned Mamba-2 on one hop, with three seeds."""
    config = default_config()
    config.seeds = (0, 1, 2)
    config.task.num_keys = 12
    config.model.mlp_ratio = 0
    config.train.stop_accuracy = 0.985
    config.sweep = [{"model.name": "transformer"}, {**tuned("mamba2"), "model.heads": 2}]
    return config
