"""Which of the recent mixers learn one hop, and how?

    python -m experiments.run --config=mixers

Five seeds of seven mixers, four of them tuned, on the task of `quickstart`. `mixers:kda` runs one.
"""

from ml_collections import ConfigDict

from atrpp_jax.errors import bad_value, choose_from
from experiments.configs import _studies, quickstart
from experiments.configs._mixers import tuned

_HEADS = {
    "rwkv7": 2,
    "gla": 2,
    "gated_deltanet": 2,
    "forgetting_attention": 4,
    "mamba3": 2,
    "kda": 2,
    "deltaproduct": 2,
}


def get_config(mixer: str | None = None) -> ConfigDict:
    """A sweep over the mixers, with seeds that played no part in choosing how they start."""
    if mixer is not None and mixer not in _HEADS:
        raise bad_value("config mixer", mixer, choose_from(mixer, _HEADS))
    config = quickstart.get_config()
    config.seeds = (9101, 9102, 9103, 9104, 9105)
    config.train.optimizer = _studies.OPTIMIZER_AS_RUN
    config.eval.examples = 2048
    config.signature.pairs = 16
    names = [mixer] if mixer else _HEADS
    config.sweep = [{**tuned(name), "model.heads": _HEADS[name]} for name in names]
    if "mamba3" in names:  # It has nothing else that joins a token to those just before it.
        with_canon = {"model.name": "mamba3", "model.heads": 2, "model.canon": "A"}
        config.sweep = [*config.sweep, with_canon]
    return config
