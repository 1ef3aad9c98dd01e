import jax
import numpy as np
import pytest

from atrpp_jax import default_config
from atrpp_jax.models.registry import SHIPPED
from atrpp_jax.running.resolve.overrides import with_overrides
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.training.engine import Engine, Layout, Stretch
from atrpp_jax.training.program import Program, hyperparameters_of
from atrpp_jax.training.step import initial_state

WINDOW = 50  # Steps over which accuracy is taken.
VARIANTS = {
    # Published, it has neither a convolution nor a decay, and so cannot tell which write came last.
    "based": {"model.name": "based", "model.mixers.based.tuned": True},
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
@pytest.mark.parametrize("name", [*{**SHIPPED, **VARIANTS}])
def test_every_architecture_learns_to_recall_the_last_write(name):
    """No model without a mixer can pass 75% here."""
    fields = {
        "task.automaton": "flipflop",
        "task.length": 8,
        "model.layers": 1,
        "model.width": 16,
        "model.heads": 2,
        "train.steps": 600,
        "train.optimizer": "adamw",
        **VARIANTS.get(name, {"model.name": name}),
    }
    (trial,) = resolve(with_overrides(default_config("automata"), fields))
    program = Program.of(*trial.assembly[:2], trial.train)
    settings = hyperparameters_of(trial.train, trial.seed)

    engine, state = Engine(program, Layout()), jax.device_get(initial_state(program, 0))
    while state.step < trial.train.steps and state.totals.accuracy < 0.98 * WINDOW:
        state = state._replace(totals=jax.tree.map(np.zeros_like, state.totals))
        (state,), _ = engine.advance([Stretch(state, settings, state.step + WINDOW)])
    assert state.totals.accuracy / WINDOW > 0.95  # Each batch is scored before its own step.
