"""At equal FLOPs, is it a store that can be addressed which lets a model hold more records?

    python -m experiments.run --config=memory_controls

The ATR++ paper's three controls, beside a Transformer and a tuned Mamba-2, on the load ladder. Each
has the Transformer's training FLOPs for a token of a document of 32 records, and 4 million tokens.
It takes about 25 minutes on one core.
`memory_controls:rates` is the search that chose the rates of the table and the hybrid, on
validation and with a seed that is not scored.

The rule: a seed's score is the number of rungs that it passes. Four gaps are tested by Welch's
two-sided test, with Holm's correction at 5%: the Transformer, the table and the hybrid each against
Mamba-2, and the Transformer with memory tokens against the one without. The paper's account holds
if the Transformer and the hybrid are both above Mamba-2. It is refuted if either is below.
"""

from ml_collections import ConfigDict

from atrpp_jax import sweep
from atrpp_jax.errors import bad_value
from experiments.configs import _ladders
from experiments.configs._mixers import tuned


def get_config(part: str = "scores") -> ConfigDict:
    """A sweep over the five models, or with `rates` over the learning rates of two."""
    if part not in ("scores", "rates"):
        raise bad_value("config part", part, "write :rates after the study's name, or nothing")
    config = _ladders.study("load", [])
    config.task.num_keys = 32
    config.match = "flops"
    config.signature.pairs = 0
    config.eval.diagnose = False
    if part == "rates":
        config.seeds = (100,)
        rates = sweep.values("train.learning_rate", (0.01, 0.02, 0.04))
        config.sweep = sweep.product([tuned("table"), tuned(_ladders.HYBRID)], rates)
        return config
    transformer = _ladders.at_chosen_rate("transformer", "load")
    config.sweep = [
        transformer,
        {**transformer, "model.memory.tokens": 8},
        *(_ladders.at_chosen_rate(name, "load") for name in ("mamba2", "table", _ladders.HYBRID)),
    ]
    return config
