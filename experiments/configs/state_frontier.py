"""Does the load frontier grow with the state, and can a larger recurrent model match attention?

    python -m experiments.run --config=state_frontier

Mamba-2 with five sizes of state, Mamba-2 at twice the width, and a Transformer, on the load ladder.
Each has three rates and five seeds.
"""

from ml_collections import ConfigDict

from experiments.configs import _ladders


def get_config() -> ConfigDict:
    """A sweep over the size of Mamba-2's state, at one width."""
    mamba2 = _ladders.architecture("mamba2")
    states = [{**mamba2, "model.state_size": size} for size in (1, 2, 4, 16, 64)]
    wide = {**mamba2, "model.state_size": 64, "model.width": 128}
    return _ladders.study("load", [*states, wide, _ladders.architecture("transformer")])
