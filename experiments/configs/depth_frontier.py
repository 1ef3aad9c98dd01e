"""Does the hop frontier grow with a Transformer's depth in a line, or faster?

    python -m experiments.run --config=depth_frontier

Five depths at one width, on the hop ladder. Each has three rates and five seeds.
"""

from ml_collections import ConfigDict

from atrpp_jax import sweep
from experiments.configs import _ladders


def get_config() -> ConfigDict:
    """A sweep over the layers."""
    depths = sweep.values("model.layers", (2, 3, 4, 6, 8))
    transformer = _ladders.architecture("transformer")
    return _ladders.study("hop", sweep.product([transformer], depths, _ladders.RATES))
