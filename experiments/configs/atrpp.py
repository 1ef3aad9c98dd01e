"""ATR++ at full size: trees of 16 to 32 nodes, 1 to 4 hops, and a length split of up to 64.

    python -m experiments.run --config=atrpp

The model is the paper's pointer-jumping one, but learned: a convolution joins each record's tokens,
and one block of attention, which only the query may use, runs six times. It climbs to the task on
true instances, with no hints. docs/results.md has its time and its scores.
"""

from ml_collections import ConfigDict

from atrpp_jax import default_config

# For a Transformer with hints. If they fade sooner it keeps a route that answers only some queries.
SEVERAL_HOPS = {"gate": 0.9, "early_exit_share": 0.6}


def get_config() -> ConfigDict:
    """The config of one looped block of attention on ATR++ at full size."""
    config = default_config()
    config.task.update(max_nodes=32, num_keys=64, hops=(1, 2, 3, 4), queries=16)

    # With `transformer`, records look up their earlier parents, which answers only some queries.
    config.model.update(name="query_attention", canon="A", mlp_ratio=1)
    config.model.update(layers=6, looped_blocks=1, width=64, heads=2)

    config.train.update(steps=7_000, decay_share=0.5, learning_rate=0.007, validate_every=250)
    config.train.update(climb=True, climb_accuracy=0.9, stop_accuracy=0.99)
    # With 0-hop queries, most seeds learn 3 and 4 hops soon after 2.
    config.task.zero_hop_share = 0.3
    # Early exits keep each hop in an early loop, which leaves the later loops for more hops.
    config.train.curriculum.update(hint_rate=0, lasting_exit_share=0.6)

    config.eval.examples = 8192
    config.signature.pairs = 64
    return config
