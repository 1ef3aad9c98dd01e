"""Does a diagnosis predict its cure? Five small models that fail, each with two changes.

    python -m experiments.run --config=cures

About 5 CPU minutes. Each model was found with seed 9001, where neither change was tried.

The rule: a case counts if at least three of its five unchanged seeds get its diagnosis. It holds
if, on the split that they fail, the named cure has the higher mean accuracy, by Welch's one-sided
test at 5%. The failed split is `gap_x4` for `forgets`, and otherwise `test`.
"""

from typing import Any

from ml_collections import ConfigDict

from atrpp_jax import default_config

_DELTANET = {"task.name": "capacity", "task.keys": 256, "model.name": "deltanet"}
_POINTERS = {
    "task.name": "pointer_chasing",
    "task.record_form": "fused",
    "task.query_form": "token",
    "task.num_keys": 8,
    "task.num_types": 4,
    "task.hops": (1,),
    "task.zero_hop_share": 0.3,
}
_WINDOW = {"model.name": "window", "model.radius": 40, "model.positions": "none"}

# For each diagnosis: a model that gets it, the cure that it names, and one that it does not name.
_CASES: dict[str, tuple[dict[str, Any], ...]] = {
    "still_learning": (
        {**_DELTANET, "task.pairs": 8, "train.steps": 600, "train.validate_every": 25},
        {"train.steps": 1200},
        {"model.layers": 2},
    ),
    "interference": ({**_DELTANET, "model.width": 8}, {"model.width": 16}, {"train.steps": 6000}),
    "hop 1": (
        {**_POINTERS, "model.width": 32, "model.heads": 2, "train.steps": 1500},
        {"model.layers": 2},
        {"model.width": 64},
    ),
    "forgets": (
        {"task.name": "length", "task.keys": 256, **_WINDOW},
        {"model.radius": 320},
        {"model.width": 32},
    ),
    "misdirected": (
        {"task.name": "overwrite", "task.keys": 256, "model.positions": "alibi"},
        {"model.positions": "rope"},
        {"model.width": 32},
    ),
}


def get_config() -> ConfigDict:
    """A sweep over each case, as it is and with each cure, on five seeds."""
    config = default_config("capacity")
    config.seeds = (11, 12, 13, 14, 15)
    config.model.update(layers=1, width=16, heads=1, chunk_size=1)
    config.train.update(steps=3000, batch_size=16, learning_rate=0.01, momentum=0.95)
    config.train.update(weight_decay=0.03, warmup_steps=50, validation_examples=256)
    config.train.steps_per_dispatch = 100
    config.eval.examples = 512
    config.signature.pairs = 0
    config.sweep = [
        {"label": f"{value}, {arm}", **case, **change}
        for value, (case, named, other) in _CASES.items()
        for arm, change in (("unchanged", {}), ("named cure", named), ("other cure", other))
    ]
    return config
