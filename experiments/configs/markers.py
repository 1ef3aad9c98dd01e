"""Study: do the number of keys, the query's form or the ambiguity change the mechanism?

    python -m experiments.run --config=markers:small

Small: a Transformer on the quickstart task, in about 13 minutes on 2 CPU cores. Full: a tuned
SSM too, at the size of `atrpp`: 90 trials and about 3e17 FLOPs.
"""

from ml_collections import ConfigDict

from atrpp_jax import sweep
from experiments.configs import _studies


def get_config(size: str = "small") -> ConfigDict:
    """A sweep that changes one setting of the task at a time."""
    config = _studies.ancestry(size)
    if _studies.is_full(size):
        models: sweep.Sweep = [{"model.name": "transformer"}, _studies.MAMBA2]
        keys = [128, 256, 512]
        types = [2, 3]
        distractors = [1, 4]
    else:
        config.train.steps = 3000
        models = [{}]
        keys = [32]
        types = [2]
        distractors = [1]
    changes = [
        {},
        {"task.query_form": "token"},
        *sweep.values("task.num_keys", keys),
        *sweep.values("task.active_types", types),
        *sweep.values("task.distractors", distractors),
    ]
    config.sweep = sweep.product(models, changes)
    return config
