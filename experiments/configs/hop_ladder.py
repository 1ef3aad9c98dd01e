"""How many hops can a model follow? `hop_ladder:mamba2`, or a circuit's name.

    python -m experiments.run --config=hop_ladder:transformer

One seed climbs from one hop, in about 5 minutes on 2 CPU cores. `frontier` in results.csv is the
most that it masters. docs/reference/ladders.md has the rules.
"""

from ml_collections import ConfigDict

from experiments.configs import _ladders


def get_config(model: str = "transformer") -> ConfigDict:
    """The hop ladder for a mixer, a pattern such as `mamba2+transformer`, or a circuit."""
    return _ladders.ladder("hop", model)
