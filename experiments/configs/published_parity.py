"""Published: DeltaNet needs negative eigenvalues to keep parity (Grazzi et al., 2025).

    python -m experiments.run --config=published_parity

About 8 minutes on one CPU core. With `:full`, it trains as they did: 100,000 batches of 1,024, at
four learning rates. docs/results.md has our figures beside theirs, and what differs.
"""

from ml_collections import ConfigDict

from atrpp_jax import default_config, sweep
from experiments.configs import _published


def get_config(budget: str = "cpu") -> ConfigDict:
    """Two layers of width 128 with 4 heads, trained on 3 to 40 tokens and tested on 40 to 256."""
    config = default_config("parity")
    config.seeds = (0, 1, 2)
    config.model.update(name="deltanet", layers=2, width=128, heads=4, mlp_ratio=4, chunk_size=16)
    config.train.update(steps=1000, warmup_steps=100, decay_share=0.9, batch_size=32, clip_norm=0)
    config.train.update(optimizer="adamw", learning_rate=1e-3, momentum=0.9, weight_decay=0.1)
    config.eval.examples = 2048
    config.signature.pairs = 0
    config.sweep = sweep.values("model.negative_eigenvalues", (False, True))
    if _published.is_full(budget):
        config.train.update(steps=100_000, warmup_steps=10_000, batch_size=1024)
        config.eval.examples = 8192
        rates = sweep.values("train.learning_rate", (1e-4, 5e-4, 1e-3, 1e-2))
        config.sweep = sweep.product(config.sweep, rates)
    return config
