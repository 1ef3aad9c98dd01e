"""Published: attention recalls by writing to the value, Mamba by its convolution (Arora et al.).

    python -m experiments.run --config=published_recall

It trains as they did, for up to 50,016 steps. The nine trials take 3 to 6 hours on one core.
With `:full`, it tries each of their seven learning rates. docs/results.md says what differs.
"""

from ml_collections import ConfigDict

from atrpp_jax import default_config, sweep
from experiments.configs import _published, _studies

STEPS_IN_EPOCH = 3126  # 100,032 examples, in batches of 32.


def get_config(budget: str = "cpu") -> ConfigDict:
    """Two layers of width 64, on 16 pairs from 4,096 keys and 4,096 values."""
    config = default_config("recall")
    config.seeds = (0, 1, 2)
    config.task.update(pairs=16, num_keys=4096, num_values=4096, queries=1)
    config.model.update(layers=2, width=64, heads=1, embedding_scale=0.02, tied_readout=True)
    config.train.update(steps=16 * STEPS_IN_EPOCH, repeat_every=STEPS_IN_EPOCH, batch_size=32)
    config.train.update(validate_every=200, validation_examples=320)
    config.train.update(optimizer="adamw", learning_rate=3e-3, momentum=0.9, weight_decay=0)
    config.train.update(warmup_steps=5001, decay_share=0.9, clip_norm=0)
    config.eval.examples = 1024
    config.signature.pairs = 32
    attention = {"model.positions": "learned", "model.mlp_ratio": 4, "model.weight_scale": 0.02}
    if not _published.is_full(budget):
        attention["train.learning_rate"] = 1e-3
        config.train.stop_accuracy = 0.99
    mamba = {
        "model.name": "mamba",
        "model.mixers.mamba.spaced_steps": True,  # As the runs in the docs started.
        "model.expand": 2,
        "model.mlp_ratio": 0,
    }
    config.sweep = _studies.labelled(
        {
            "attention": attention,
            "mamba": mamba,
            "mamba without convolution": {**mamba, "model.conv_width": 1},
        }
    )
    if _published.is_full(budget):
        rates = sweep.values("train.learning_rate", (3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2))
        config.sweep = sweep.product(config.sweep, rates)
    return config
