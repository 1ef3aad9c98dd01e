"""Losses that a mixer sows."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from atrpp_jax import InputError, Mixer, register_mixer
from atrpp_jax.models.auxiliary_losses import names_a_loss, total
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.training.program import Program, hyperparameters_of
from atrpp_jax.training.step import initial_state, train_step
from tests.builders import training_batch


def trial_with(collection, name, weight=1.0, **model):
    class Penalised(Mixer):
        @nn.compact
        def __call__(self, x):
            unused = self.param("unused", nn.ones, ())
            self.sow(collection, name, weight * (unused - 4) ** 2)
            return x

    register_mixer("penalised", Penalised)
    config = {
        "task": {"name": "flipflop", "length": 8},
        "model": {"name": "penalised", "layers": 2, "width": 8, "mlp_ratio": 0, **model},
        "train": {"batch_size": 4, "optimizer": "adamw", "warmup_steps": 0},
    }
    return resolve(config)[0]


@pytest.mark.parametrize("looped_blocks", [0, 1])
def test_a_step_descends_the_sum_over_layers_of_the_mean_over_rows(looped_blocks):
    trial = trial_with("intermediates", "aux_loss", weight=100.0, looped_blocks=looped_blocks)
    program = Program.of(*trial.assembly[:2], trial.train)
    step = jax.jit(train_step, static_argnums=0)
    settings = hyperparameters_of(trial.train, 0)
    batch = training_batch(program.task, program.configured(settings), {}, 0, 0, rows=4)
    after = step(program, settings, initial_state(program, 0), batch)
    # Each layer adds 100 * 2 * (1 - 4) to the gradient. The task's own is small beside that.
    expected = 1200 if looped_blocks else 600 * 2**0.5
    assert after.totals.gradient_norm == pytest.approx(expected, rel=1e-3)
    assert after.params["blocks_0"]["mixer"]["unused"] > 1
    assert after.totals.loss < 3  # The curve shows the cross-entropy alone.


def test_its_weight_is_part_of_the_code_and_a_value_that_is_only_logged_is_not():
    def source(*arguments):
        return trial_with(*arguments).model.source

    assert source("losses", "balance", 1.0) != source("losses", "balance", 2.0)
    assert source("intermediates", "size", 1.0) == source("intermediates", "size", 2.0)


def test_a_loss_that_a_scan_would_drop_is_refused():
    class Cell(nn.Module):
        @nn.compact
        def __call__(self, total, x):
            self.sow("losses", "size", jnp.square(total).mean())
            return total + x, total + x

    def resolve_with(variable_axes):
        class Scanning(Mixer):
            @nn.compact
            def __call__(self, x):
                scanned = nn.scan(Cell, variable_axes=variable_axes, in_axes=1, out_axes=1)
                return scanned()(jnp.zeros_like(x[:, 0]), x)[1]

        register_mixer("scanning", Scanning)
        return resolve({"task": {"name": "flipflop"}, "model": {"name": "scanning"}})[0]

    assert resolve_with({"losses": 0}).assembly.model.sown_losses == [("losses", "size")]
    with pytest.raises(InputError, match=r"sows size inside an nn\.scan"):
        resolve_with({})


def test_a_loss_is_known_by_the_word():
    assert all(map(names_a_loss, ["losses", "aux_loss", "loss_z", "AuxLoss"]))
    assert not any(map(names_a_loss, ["lossless", "gloss", "intermediates"]))


def test_a_loss_for_each_token_leaves_the_padding_out():
    sown = {"losses": {"mixer": {"each": (jnp.array([[1.0, 3.0, 99.0]]),), "one": (0.5,)}}}
    assert total(sown, np.array([[True, True, False]])) == 2.5
