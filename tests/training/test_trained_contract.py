"""Faults that the first weights hide, behind a gate that training can open."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest

import atrpp_jax
from atrpp_jax import storage
from atrpp_jax.analysis.loading import completeness, load_trial
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.running.runner import run_trials
from atrpp_jax.training.trained_contract import BreachError, check_trained
from tests import builders
from tests.analysis.conftest import add_trial


def gated(fault):
    class Gated(atrpp_jax.Mixer):
        @nn.compact
        def __call__(self, x, carry):
            total = jnp.cumsum(x, 1) + (0 if carry is None else carry[:, None])
            gate = self.param("gate", nn.initializers.zeros, (1,))
            hidden = nn.Dense(x.shape[-1], kernel_init=nn.initializers.normal(1e-3))(fault(x))
            return nn.Dense(x.shape[-1])(jnp.tanh(total)) + gate * hidden / 20, total[:, -1]

    atrpp_jax.register_mixer("gated", Gated)


def next_token(x):
    return jnp.roll(x, -1, 1)


@pytest.mark.parametrize(
    ("fault", "task", "message"),
    [
        (next_token, {"name": "flipflop", "length": 16}, "not causal"),
        (next_token, {"name": "recall", "pairs": 3}, "not causal"),  # Its one answer is last.
        (
            lambda x: next_token(x) if x.shape[1] == 16 else x,  # In the length split alone.
            {"name": "automata", "length": 8},
            "not causal",
        ),
        (lambda x: x + x.mean(0), {"name": "flipflop", "length": 16}, "mixes the rows"),
        (lambda x: jnp.cumsum(x, 1), {"name": "flipflop", "length": 16}, "carry contract"),
    ],
)
def test_the_contract_holds_while_the_gate_is_shut_and_not_once_it_is_open(fault, task, message):
    gated(fault)
    task, model, _ = builders.assembled(task, name="gated", layers=1, width=8, heads=1)
    _, params = builders.random_model(model.config, model.vocabulary)
    params["blocks_0"]["mixer"]["gate"] = np.zeros(1, np.float32)
    check_trained(task, model, params)
    params["blocks_0"]["mixer"]["gate"] = np.ones(1, np.float32)
    with pytest.raises(BreachError, match=message):
        check_trained(task, model, params)


@pytest.mark.slow
def test_a_mixer_that_learns_to_see_the_future_fails_and_has_no_result(tmp_path):
    gated(next_token)
    config = {
        "task": {"name": "flipflop", "length": 16},
        "model": {"name": "gated", "layers": 1, "width": 16, "mlp_ratio": 0},
        "train": {"steps": 200, "warmup_steps": 10},
        "signature": {"pairs": 0},
    }
    assert run_trials(resolve(config), storage.absolute(tmp_path)) == 1
    (stored,) = atrpp_jax.load(tmp_path)
    assert stored.status == "failed" and "not causal" in stored.record["error"]
    assert not stored.solved and not list(tmp_path.glob("trials/*/evaluation-*"))
    # A copy from before the check was made must not bring a result back.
    copy = add_trial(tmp_path / "copy")
    assert completeness(stored) > completeness(load_trial(storage.absolute(copy)))
    model = atrpp_jax.load_model(stored.folder)
    with pytest.raises(BreachError):
        model.patch(model.pairs(count=1))
