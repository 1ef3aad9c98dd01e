"""Study: are compound questions, graphs and tool calls solved as plain ATR++ is?

    python -m experiments.run --config=extensions:small

Small: a Transformer and the hand-set circuit on one hop in each form, in under an hour on one CPU
core. Full: a tuned Mamba-2 too, on one and two hops and up to 32 nodes.
"""

from ml_collections import ConfigDict

from atrpp_jax import sweep
from experiments.configs import _studies

# Two types in a document keep the trees small: each type must have two possible answers.
_COMPOUND = {"task.active_types": 2, "task.num_types": 4, "model.layers": 5, "model.mlp_ratio": 1}


def get_config(size: str = "small") -> ConfigDict:
    """A sweep over the four forms."""
    config = _studies.ancestry(size)
    config.model.canon = "A"  # Without it, a model of this size stalls on tool calls.
    models: sweep.Sweep = [{"model.name": "transformer"}, {"model.name": "pointer_jumping"}]
    if _studies.is_full(size):
        config.task.hops = (1, 2)
        models.append({**_studies.MAMBA2, "model.canon": ""})
    else:
        config.task.update(max_nodes=10, num_keys=12)
        config.train.steps = 3000
        config.signature.pairs = 32
    forms: _studies.Variants = {
        "tool calls": {"task.tool_calls": True},
        "graph": {"task.edges": 2},
        "pair": {"task.question": "pair", **_COMPOUND},
        "equal": {"task.question": "equal", **_COMPOUND},
    }
    config.sweep = [
        {"label": f"{form}, {model['model.name']}", **fields, **model}
        for form, fields in forms.items()
        for model in models
    ]
    return config
