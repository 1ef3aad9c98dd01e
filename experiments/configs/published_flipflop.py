"""Published: a one-layer LSTM makes no error on flip-flop's tails (Liu et al., 2023).

    python -m experiments.run --config=published_flipflop

About 7 minutes on one CPU core. With `:full`, it scores as many rows as their data set holds.
docs/results.md has our figures beside theirs, and what differs.
"""

from ml_collections import ConfigDict

from atrpp_jax import default_config
from experiments.configs import _published


def get_config(budget: str = "cpu") -> ConfigDict:
    """Their LSTM of 128 units and their training, on rows of 512 tokens."""
    config = default_config("flipflop")
    config.seeds = (0, 1, 2)
    config.model.update(name="lstm", layers=1, width=128, mlp_ratio=0)
    config.train.update(steps=500, batch_size=16, validation_examples=128)
    config.train.update(optimizer="adamw", learning_rate=3e-4, momentum=0.9, weight_decay=0.1)
    config.train.update(warmup_steps=50, decay_share=1.0, clip_norm=0)
    config.eval.update(examples=1000, sparse_examples=10_000)
    if _published.is_full(budget):
        config.eval.update(examples=16_000, sparse_examples=160_000)
    config.signature.pairs = 0
    return config
