"""Study: does a solved model's mechanism predict its accuracy out of distribution?

    python -m experiments.run --config=sig_ood:small
    python -m experiments.forecast runs/sig_ood-small

Small: 240 trials of 18 architectures, on the task of `quickstart`. Full: the same architectures at
the size of `atrpp`, with five seeds.

The rule. Only models that solve `test` count, and each half of the architectures needs 100: until
both have them, every variant gets a further seed. A ridge regression is fitted on the first half,
and scored once on the second, by its mean squared error with equal weight for each architecture.
The baseline knows the accuracy and the log-loss on `test`, and the family. One rival also knows
Sig, and another Sig and the measures of `experiments/invariances.py`. Each takes up to five of
those, one at a time, while that lowers its error on left-out architectures of the first half.
A rival predicts a shifted split if the 95% interval of its error over the baseline's lies below 1.
The goal is a ratio of a half. Those measures were designed on 21 other models, and none of them
had an architecture of the second half.
"""

from typing import Any

from ml_collections import ConfigDict

from experiments.configs import _studies, no_hints
from experiments.configs._mixers import tuned


def _attention(name: str = "transformer", **fields: str) -> dict[str, Any]:
    return {"model.name": name, **{f"model.{field}": value for field, value in fields.items()}}


def _recurrent(name: str, **fields: str) -> dict[str, Any]:
    return {**_attention(name, **fields), **tuned(name), "model.heads": 2}


# Each architecture's label, with its family and its fields.
FIRST_HALF = {
    "transformer, RoPE": ("attention", _attention()),
    "transformer, learned positions": ("attention", _attention(positions="learned")),
    "transformer, no positions": ("attention", _attention(positions="none")),
    "transformer, Canon": ("attention", _attention(canon="A")),
    "mamba2": ("recurrent", _recurrent("mamba2")),
    "deltanet": ("recurrent", _recurrent("deltanet")),
    "gla": ("recurrent", _recurrent("gla")),
    "based": ("recurrent", _recurrent("based")),
    "mamba2+transformer": ("hybrid", tuned("mamba2+transformer")),
}
SECOND_HALF = {
    "transformer, ALiBi": ("attention", _attention(positions="alibi")),
    "transformer, sinusoids": ("attention", _attention(positions="sinusoidal")),
    "transformer, Canon, no positions": ("attention", _attention(canon="A", positions="none")),
    "forgetting_attention": ("attention", _attention("forgetting_attention")),
    "gated_deltanet": ("recurrent", _recurrent("gated_deltanet")),
    "deltaproduct": ("recurrent", _recurrent("deltaproduct")),
    "rwkv7": ("recurrent", _recurrent("rwkv7")),
    "mamba3, Canon": ("recurrent", _recurrent("mamba3", canon="A")),
    "mamba2+query_attention": ("hybrid", _recurrent("mamba2+query_attention")),
}
# Models that train without hints vary the most on `heldout_bindings`, but take far longer.
_ALSO_WITHOUT_HINTS = (
    *("transformer, RoPE", "transformer, learned positions", "mamba2"),
    *("transformer, ALiBi", "forgetting_attention", "mamba2+query_attention"),
)


def get_config(size: str = "small") -> ConfigDict:
    """A sweep over the architectures, and at the small size over two recipes for six of them."""
    config = _studies.ancestry(size)
    config.train.optimizer = "muon"
    config.eval.diagnose = False
    config.signature.pairs = 32
    fields = {label: chosen for label, (_, chosen) in (FIRST_HALF | SECOND_HALF).items()}
    config.sweep = _studies.labelled(fields)
    if not _studies.is_full(size):
        config.seeds = tuple(range(7001, 7011))
        unaided = {label: fields[label] | no_hints.WITHOUT_HINTS for label in _ALSO_WITHOUT_HINTS}
        config.sweep += _studies.labelled(unaided)
    return config
