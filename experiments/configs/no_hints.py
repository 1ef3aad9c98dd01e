"""Do the hints make the mechanism? The models of `quickstart`, trained with them and without.

    python -m experiments.run --config=no_hints

Without hints, every training example is a true instance with its true answer. A model then needs
an easier start: it climbs from trees of 6 nodes, which have few keys to spare, to those of 8.
"""

from ml_collections import ConfigDict

from experiments.configs import _studies, quickstart

WITHOUT_HINTS = {
    "train.curriculum.hint_rate": 0,
    "task.rung_records": (6, 8),
    # With hints, these two come by themselves: early exits, and a rate that falls as they fade.
    "train.curriculum.lasting_exit_share": 0.4,
    "train.learning_rate": 0.007,
}


def get_config() -> ConfigDict:
    """Both models under both recipes, with five seeds."""
    config = quickstart.get_config()
    config.seeds = (3001, 3002, 3003, 3004, 3005)
    config.train.optimizer = _studies.OPTIMIZER_AS_RUN
    config.signature.pairs = 64
    config.sweep = [
        {**model, **recipe, "label": f"{model['model.name']} {words}"}
        for model in config.sweep
        for words, recipe in (("without hints", WITHOUT_HINTS), ("with hints", {}))
    ]
    return config
