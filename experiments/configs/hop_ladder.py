"""How many hops can a model follow? `hop_ladder:mamba2`, or a circuit's name.

    python -m experiments.run --config=hop_ladder:transformer

One seed climbs from one hop, in about 5 minutes on 2 CPU cores. `frontier` in results.csv is the
most that it masters. docs/ladders.md has the rules.
"""

from ml_collections import ConfigDict

from experiments.configs import _ladders


def get_config(model: str = "transformer") -> ConfigDict:
    """The hop ladder for a mixer, a pattern such as `mamba2+transformer`, or a circuit."""
    config = _ladders.ladder(model, layers=6)
    hops = (1, 2, 3, 4, 5, 6)
    # On a cycle of 2k + 2 records, the way back to the answer is longer than the k hops forward.
    config.task.update(num_keys=4, rung_hops=hops, rung_records=tuple(2 * k + 2 for k in hops))
    config.train.curriculum.early_exit_share = 0.6  # Early lookups leave layers for later ones.
    return config
