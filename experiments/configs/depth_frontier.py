"""Does the hop frontier grow with a Transformer's depth in a line, or faster?

    python -m experiments.run --config=depth_frontier

Four depths at one width, on the hop ladder. Each has five seeds, at the rate that validation
chose for a Transformer.
"""

from ml_collections import ConfigDict

from atrpp_jax import sweep
from experiments.configs import _ladders


def get_config() -> ConfigDict:
    """A sweep over the layers."""
    depths = sweep.values("model.layers", (2, 3, 4, 6))
    transformer = _ladders.at_chosen_rate("transformer", "hop")
    config = _ladders.study("hop", sweep.product([transformer], depths))
    # Under the ladder's own training, the budget ends before the layers do.
    config.train.token_budget = 10_000_000
    config.task.cut_share = 0.5
    return config
