"""Can a model look up keys that training never showed, and do more keys in training help?

    python -m experiments.run --config=heldout_keys

The models of `quickstart`, each with its 12 keys and with more. Seed 9000 showed that the
Transformer learns the task with 128 keys and that Mamba-2 does not, so that one gets 32.
The study takes about 20 minutes on one core.

The rule: only seeds that solve `test` count, and a variant needs three. It carries over to new
keys if the 95% interval of its accuracy on `heldout_keys` lies above 0.9, and does not if that lies
below 0.9. More keys help an architecture if Welch's one-sided test says so at 5%.
"""

from ml_collections import ConfigDict

from experiments.configs import quickstart


def get_config() -> ConfigDict:
    """A sweep over two models and two numbers of keys, with five seeds."""
    config = quickstart.get_config()
    config.seeds = (6001, 6002, 6003, 6004, 6005)
    config.task.heldout_keys = True
    config.signature.pairs = 0
    transformer, mamba2 = config.sweep
    config.sweep = [
        transformer,
        {**transformer, "task.num_keys": 128},
        mamba2,
        {**mamba2, "task.num_keys": 32},
    ]
    return config
