"""Published: two layers of attention solve MQAR at width 64 (Arora, Eyuboglu et al., 2023).

    python -m experiments.run --config=published_mqar

About 5 minutes on one CPU core. With `:full`, it trains as they did: up to 64 epochs in batches of
512, at four learning rates. docs/results.md has our figures beside theirs, and what differs.
"""

from ml_collections import ConfigDict

from atrpp_jax import default_config, sweep
from experiments.configs import _published


def get_config(budget: str = "cpu") -> ConfigDict:
    """The smallest setting of their Figure 2: 64 tokens, 4 pairs, and a vocabulary of 8,192."""
    config = default_config("mqar")
    config.seeds = (0, 1, 2)
    config.model.update(layers=2, width=64, heads=1, mlp_ratio=0, positions="learned")
    config.model.update(embedding_scale=0.02, weight_scale=0.02, tied_readout=True)
    config.train.update(optimizer="adamw", learning_rate=2.15e-3, momentum=0.9, weight_decay=0.1)
    config.train.update(warmup_steps=0, decay_share=1.0, clip_norm=0, stop_accuracy=0.99)
    config.train.steps = 12_544  # 64 epochs of 100,000 examples, in their batches of 512.
    config.eval.examples = 3000
    config.signature.pairs = 32
    if _published.is_full(budget):
        config.model.dropout.update(embedding=0.1, attention=0.1)
        config.train.update(batch_size=512, repeat_every=196, validate_every=196)
        config.sweep = sweep.values("train.learning_rate", (1e-4, 4.64e-4, 2.15e-3, 1e-2))
    else:
        config.train.update(batch_size=64, repeat_every=1563)
    return config
