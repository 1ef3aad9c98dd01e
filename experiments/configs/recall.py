"""Associative recall, or with `recall:treecall` its hierarchical form: attention against Mamba.

    python -m experiments.run --config=recall

Two layers of each, in about a minute on 2 CPU cores. Arora et al. (2025) found that attention
writes the key onto the value, and that Mamba retrieves directly.
"""

from ml_collections import ConfigDict

from atrpp_jax import InputError, default_config
from experiments.configs._mixers import tuned


def get_config(form: str = "pairs") -> ConfigDict:
    """A sweep over a Transformer and Mamba. The task's `form` is `pairs` or `treecall`."""
    if form not in ("pairs", "treecall"):
        raise InputError(f"config='recall:{form}': choose from recall:pairs, recall:treecall")
    config = default_config("recall" if form == "pairs" else form)
    config.model.update(layers=2, heads=1, mlp_ratio=0)
    config.train.update(steps=3000, learning_rate=0.01, stop_accuracy=0.995)
    # The published Mamba learns the pairs in most seeds. On trees, only the tuned one has been run.
    mamba = {"model.name": "mamba"} if form == "pairs" else tuned("mamba")
    config.sweep = [{"model.name": "transformer"}, mamba]
    return config
