"""Every architecture of the leaderboard on one easy rung: can its frontier be foreseen from there?

    python -m experiments.run --config=easy_rung

One hop on 8 records for 1,500 steps, with five seeds. No model meets a harder rung.
"""

from ml_collections import ConfigDict

from experiments.configs import _ladders


def get_config() -> ConfigDict:
    """The load ladder's own task without its rungs, and each architecture at a width of 64."""
    config = _ladders.ladder("load")
    config.task.rung_records = ()
    config.train.update(steps=1500, decay_share=0.2)
    config.update(match="none", seeds=_ladders.SEEDS)
    config.sweep = [_ladders.architecture(model) for model in _ladders.ENTRANTS]
    return config
