"""Is the diagnosis right where the fault is known? Hand-set circuits, with no training.

    python -m experiments.run --config=diagnoses

About 30 CPU seconds. Each label names the `failure` or the `tracks` that its circuit was
built to get.
"""

from ml_collections import ConfigDict

from atrpp_jax import default_config

_POINTERS = {
    "task.name": "pointer_chasing",
    "task.record_form": "fused",
    "task.query_form": "token",
    "task.num_keys": 24,
    "task.num_types": 64,
    "task.active_types": 8,
    "task.hops": (1,),
}
_CAPACITY = {"task.name": "capacity", "task.keys": 64}
_OVERWRITE = {"task.name": "overwrite", "task.keys": 64}
_AUTOMATON = {"task.name": "automata", "task.automaton": "C3", "task.length": 32}

CIRCUITS = {
    "forgets, by a window": {**_POINTERS, "model.name": "short_sighted"},
    "forgets, by dropping rows": {
        **_CAPACITY,
        "model.name": "streaming_table",
        "model.circuit.table_size": 8,
    },
    "interference": {**_POINTERS, "model.name": "streaming_table", "model.circuit.table_size": 16},
    "hop 3": {
        **_POINTERS,
        "task.hops": (1, 2, 3),
        "model.name": "pointer_jumping",
        "model.circuit.missing_layers": 1,
    },
    "dilution": {**_OVERWRITE, "task.length": 128, "model.name": "soft_attention"},
    "misdirected": {**_OVERWRITE, "model.name": "wrong_argmax"},
    "state": {**_AUTOMATON, "model.name": "finite_machine"},
    "drifts": {**_AUTOMATON, "model.name": "fading_machine"},
    "shortcut": {**_AUTOMATON, "model.name": "mod_counter"},
}


def get_config() -> ConfigDict:
    """A sweep over the circuits, each on a task that shows its fault."""
    config = default_config()
    config.eval.examples = 512
    config.signature.pairs = 0
    config.sweep = [{"label": label, **fields} for label, fields in CIRCUITS.items()]
    return config
