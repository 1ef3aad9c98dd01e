"""Study: which training aids does a Transformer need, and do they change its Sig?

    python -m experiments.run --config=curriculum:small

Small: the quickstart task, in about 8 minutes on 2 CPU cores. Full: 40 trials at the size of
`atrpp`, about 1e17 FLOPs.
"""

from ml_collections import ConfigDict

from experiments.configs import _studies

_HINTS_ALONE = {"train.curriculum.early_exit_share": 0, "task.referent_first": 0}
_VARIANTS: _studies.Variants = {
    "every aid": {},
    "hints and 0-hop queries": _HINTS_ALONE,
    "0-hop queries alone": {"train.curriculum.hint_rate": 0},
    "no aid": {"train.curriculum.hint_rate": 0, "task.zero_hop_share": 0},
}


def get_config(size: str = "small") -> ConfigDict:
    """A sweep over the training aids, from all of them to none."""
    config = _studies.ancestry(size)
    config.seeds = tuple(range(10 if _studies.is_full(size) else 5))
    if not _studies.is_full(size):
        config.train.steps = 2500
        config.signature.pairs = 32
    config.sweep = _studies.labelled(_VARIANTS)
    return config
