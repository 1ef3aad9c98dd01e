"""Does an architecture get the same certificate from every seed?

    python -m experiments.run --config=stability

Ten seeds of six architectures on the task of `quickstart`, in about 65 CPU minutes.
"""

from ml_collections import ConfigDict

from experiments.configs import _studies, quickstart
from experiments.configs._mixers import tuned

_RECURRENT = ("mamba2", "deltanet", "based")
_WITH_ATTENTION = ("transformer", "mamba2+transformer", "mamba2+query_attention")


def get_config() -> ConfigDict:
    """A sweep over three tuned recurrent models, a Transformer and two tuned hybrids."""
    config = quickstart.get_config()
    config.seeds = tuple(range(10))
    config.train.optimizer = _studies.OPTIMIZER_AS_RUN
    config.sweep = [
        {**tuned(name), "model.heads": 4 if "transformer" in name else 2}
        for name in (*_WITH_ATTENTION, *_RECURRENT)
    ]
    return config
