"""How many records can a model look one hop up in? `load_ladder:mamba2`, or a circuit's name.

    python -m experiments.run --config=load_ladder:transformer

One seed climbs from 4 records, in about 5 minutes on 2 CPU cores. `frontier` in results.csv is the
most that it masters. docs/reference/ladders.md has the rules.
"""

from ml_collections import ConfigDict

from experiments.configs import _ladders


def get_config(model: str = "transformer") -> ConfigDict:
    """The load ladder for a mixer, a pattern such as `mamba2+transformer`, or a circuit."""
    return _ladders.ladder("load", model)
