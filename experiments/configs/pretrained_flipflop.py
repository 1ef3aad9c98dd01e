"""Does a pretrained language model keep track of a light, as the story grows longer?

    python -m experiments.pretrained --model=distilbert/distilgpt2 --config=pretrained_flipflop \\
        --form=words --shots=2

Liu et al. (2023) find that none does. docs/reference/outside.md describes the command.
"""

from ml_collections import ConfigDict

from atrpp_jax import sweep
from experiments.configs import flipflop


def get_config() -> ConfigDict:
    """Flip-flop at four lengths, with their chance of 0.2 for a write and for a read."""
    config = flipflop.get_config()
    config.task.p_ignore = 0.6
    config.sweep = sweep.values("task.length", (8, 16, 32, 64))
    return config
