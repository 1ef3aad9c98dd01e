"""Does the load frontier grow with the state, and can a larger recurrent model match attention?

    python -m experiments.run --config=state_frontier

A tuned Mamba-2 with four sizes of state and at twice the width, and a Transformer, on the load
ladder. Each has five seeds, at the rate that validation chose for its architecture.
"""

from ml_collections import ConfigDict

from experiments.configs import _ladders


def get_config() -> ConfigDict:
    """A sweep over the size of Mamba-2's state, at one width."""
    mamba2 = _ladders.at_chosen_rate("mamba2", "load")
    states = [{**mamba2, "model.state_size": size} for size in (1, 4, 16, 64)]
    wide = {**mamba2, "model.state_size": 64, "model.width": 128}
    return _ladders.study("load", [*states, wide, _ladders.at_chosen_rate("transformer", "load")])
