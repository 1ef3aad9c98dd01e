"""Study: does a trained Transformer follow a walk between walls by finding the last wall?

    python -m experiments.run --config=gridworld:small
    python -m experiments.gridworld runs/gridworld-small

The second command asks by intervention. Small: Grid4 on 32 inputs. Full: Grid9 on 100.
"""

from ml_collections import ConfigDict

from atrpp_jax import sweep
from experiments.configs import _studies


def get_config(size: str = "small") -> ConfigDict:
    """Transformers and an LSTM, beside a circuit that detects walls and one that does not."""
    config = _studies.automata(size)
    if _studies.is_full(size):
        config.task.automaton = "Grid9"
    else:
        config.task.update(automaton="Grid4", length=32)
    config.sweep = [
        *sweep.values("model.layers", (2, 4)),
        {**_studies.LSTM, "model.layers": 2},
        *sweep.values("model.name", ("boundary_detector", "log_depth")),
    ]
    return config
