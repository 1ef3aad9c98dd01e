"""Study: does Sig predict accuracy out of distribution better than test accuracy does?

    python -m experiments.run --config=sig_ood:small

Small: six architectures on the task of `quickstart`, in about 10 minutes on 2 CPU cores.
Full: ten at three depths and the size of `atrpp`, 150 trials and about 6e17 FLOPs.
"""

from ml_collections import ConfigDict

from atrpp_jax import sweep
from experiments.configs import _studies
from experiments.configs._mixers import tuned

_ATTENDING = ("transformer", "mamba2+transformer")
_RECURRENT = ("mamba2", "deltanet", "based", "mamba2+query_attention")


def get_config(size: str = "small") -> ConfigDict:
    """A sweep over attending and tuned recurrent models, and at full size over depths too."""
    config = _studies.ancestry(size)
    config.train.optimizer = "muon"
    config.sweep = [
        *map(tuned, _ATTENDING),
        *({**tuned(name), "model.heads": 2} for name in _RECURRENT),
    ]
    if _studies.is_full(size):
        config.sweep += [tuned(name) for name in ("window", "mamba", "lstm", "table")]
        config.sweep = sweep.product(config.sweep, sweep.values("model.layers", (4, 8, 16)))
    return config
