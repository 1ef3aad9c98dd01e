"""Does local mixing move the load frontier, and only as far as it reaches?

    python -m experiments.run --config=local_frontier

Attention over a window of 2, 8 or 32 tokens, alone and ahead of a tuned Mamba-2 in each block,
beside that alone. Each has five seeds, at the rate that validation chose for its architecture.
"""

from ml_collections import ConfigDict

from experiments.configs import _ladders

_RADII = (2, 8, 32)


def get_config() -> ConfigDict:
    """A sweep over the window's radius."""
    window, mamba2 = (_ladders.at_chosen_rate(name, "load") for name in ("window", "mamba2"))
    alone = [{**window, "model.radius": radius} for radius in _RADII]
    mixed = [
        {**mamba2, "model.local.kind": "window", "model.local.radius": radius} for radius in _RADII
    ]
    return _ladders.study("load", [*alone, *mixed, mamba2])
