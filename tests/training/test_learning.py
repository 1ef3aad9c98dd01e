import pytest

from atrpp_jax import default_config, load, storage
from atrpp_jax.models.registry import SHIPPED
from atrpp_jax.running.resolve.overrides import with_overrides
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.running.runner import run_trials

HYBRIDS = {
    "local convolution": {
        "model.name": "mamba2",
        "model.local.radius": 4,
        "model.local.where": "both",
    },
    "local window": {"model.name": "lstm", "model.local.radius": 4, "model.local.kind": "window"},
    "pattern": {"model.name": "lstm+query_attention", "model.layers": 2},
    "looped canon": {"model.layers": 2, "model.looped_blocks": 1, "model.canon": "ABCD"},
    "memory tokens": {"model.memory.tokens": 2},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*SHIPPED, *HYBRIDS])
def test_every_architecture_learns_to_recall_the_last_write(tmp_path, name):
    """No model without a mixer can pass 75% here."""
    fields = {
        "task.automaton": "flipflop",
        "task.length": 8,
        "model.layers": 1,
        "model.width": 16,
        "model.heads": 2,
        "train.steps": 600,
        "train.optimizer": "adamw",
        "train.stop_accuracy": 0.98,
        "train.validate_every": 50,
        "eval.examples": 256,
        "signature.pairs": 0,
        "plan.layout": "spread",
        **HYBRIDS.get(name, {"model.name": name}),
    }
    run_trials(
        resolve(with_overrides(default_config("automata"), fields)), storage.absolute(tmp_path)
    )
    (trial,) = load(tmp_path)
    assert trial.score("test") > 0.95
