"""Study: does a Transformer need a layer for each hop?

    python -m experiments.run --config=depth_hops:small

Small: one and two hops on 12 shuffled nodes, in about 15 minutes on 2 CPU cores. Full: up to 8
hops and 16 layers, with an SSM too: 160 trials and about 6e17 FLOPs.
"""

from ml_collections import ConfigDict

from atrpp_jax import sweep
from experiments.configs import _studies, atrpp


def get_config(size: str = "small") -> ConfigDict:
    """A sweep over depths, and at full size over hop counts and two models too."""
    config = _studies.ancestry(size)
    if _studies.is_full(size):
        config.task.update(grammar="deep", queries=32)
        config.sweep = sweep.product(
            [{"model.name": "transformer"}, _studies.MAMBA2],
            sweep.values("model.layers", (2, 4, 8, 16)),
            sweep.values("task.hops", [tuple(range(1, most + 1)) for most in (1, 2, 4, 8)]),
        )
        return config
    config.task.update(hops=(1, 2), min_nodes=12, max_nodes=12, num_keys=16, queries=24)
    config.train.update(steps=5000, batch_size=16, learning_rate=0.01)
    config.train.curriculum.update(atrpp.SEVERAL_HOPS)
    config.task.zero_hop_share = 0.34
    config.signature.pairs = 32
    config.sweep = sweep.values("model.layers", (2, 3, 4, 6))
    return config
