"""Study: how do attention, Based and Mamba recall, and does Mamba need its convolution?

    python -m experiments.run --config=recall_convolution:small

Small: 8 pairs, in about 7 minutes on 2 CPU cores. Full: 32 pairs, over widths and learning rates:
600 trials and about 3e17 FLOPs.
"""

from ml_collections import ConfigDict

from atrpp_jax import sweep
from experiments.configs import _studies, recall
from experiments.configs._mixers import tuned


def get_config(size: str = "small") -> ConfigDict:
    """A sweep over tuned mixers, and the width of Mamba's convolution, on associative recall."""
    config = recall.get_config()
    config.seeds = tuple(range(5))
    config.train.optimizer = _studies.OPTIMIZER_AS_RUN
    widths = sweep.values("model.conv_width", (1, 2, 4))
    config.sweep = [
        {"model.name": "transformer"},
        *sweep.product([tuned("mamba")], widths),
        tuned("based"),
        {**tuned("convolution+based"), "model.radius": 2, "model.conv_width": 1},
    ]
    if _studies.is_full(size):
        config.task.update(pairs=32, num_keys=4096, num_values=4096, queries=32)
        config.model.expand = 2
        config.train.update(steps=50_000, optimizer="adamw", validate_every=500)
        config.sweep = sweep.product(
            config.sweep,
            sweep.values("model.width", (16, 32, 64, 128, 256)),
            sweep.values("train.learning_rate", (3e-4, 1e-3, 3e-3, 1e-2)),
        )
    return config
