import dataclasses

import chex
import jax
import numpy as np
import pytest

from atrpp_jax.models.backbone import Backbone, Vocabulary
from atrpp_jax.training import devices
from atrpp_jax.training.config import CurriculumConfig, TrainConfig
from atrpp_jax.training.optimizer import decay_mask, learning_rate
from atrpp_jax.training.step import dispatcher, initial_state, training_batch
from tests import builders

CONFIG = TrainConfig(
    steps=8, batch_size=8, warmup_steps=0, curriculum=CurriculumConfig(gate=0, fade_steps=4)
)
TASK = builders.task()
MODEL = Backbone(
    builders.small_config("mamba2", layers=1), Vocabulary(TASK.token_parts, TASK.num_answers)
)


def advance(count, stops, data_seed=0):
    chosen = tuple(jax.devices()[:count])
    state = devices.replicate(jax.device_get(initial_state(MODEL, CONFIG, 0)), chosen)
    for stop in stops:
        state = dispatcher(TASK, MODEL, CONFIG, chosen)(state, data_seed, stop)
    return devices.to_host(state)


def test_one_step_on_one_device_equals_one_step_on_four():
    one, four = advance(1, [1]), advance(4, [1])
    chex.assert_trees_all_close(one, four, rtol=1e-4, atol=2e-5)
    start = initial_state(MODEL, CONFIG, 0).params
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: (a != b).any(), one.params, start)))


def test_the_loss_is_the_cross_entropy_of_the_batch():
    batch = jax.jit(training_batch, static_argnums=(0, 1))(TASK, CONFIG, 0, 0, 0, np.arange(8))
    params = initial_state(MODEL, CONFIG, 0).params
    logits = np.asarray(jax.jit(MODEL.apply)({"params": params}, batch.tokens), float)
    losses = [
        np.log(np.exp(logits[row, at]).sum()) - logits[row, at, target]
        for row in range(8)
        for at, target in zip(batch.positions[row], batch.targets[row], strict=True)
    ]
    assert advance(4, [1]).totals.loss == pytest.approx(np.mean(losses), rel=1e-5)


def test_the_steps_in_a_dispatch_change_nothing_but_the_data_seed_does():
    chex.assert_trees_all_equal(advance(1, [6]), advance(1, [1, 4, 6]))
    assert advance(1, [6]).totals.loss != advance(1, [6], data_seed=1).totals.loss


def test_the_curriculum_advances_while_the_gate_is_passed():
    assert [advance(1, [stop]).level for stop in (2, 6)] == [2, 4]


def test_the_rate_warms_up_holds_and_decays():
    config = dataclasses.replace(CONFIG, steps=100, warmup_steps=10, learning_rate=1.0)
    rates = [float(learning_rate(config, step)) for step in (0, 9, 80, 90, 99)]
    assert rates == pytest.approx([0.1, 1, 1, 0.5, 0.05])


def test_weight_decay_spares_embeddings_norms_and_the_ssms_rates():
    params = initial_state(MODEL, CONFIG, 0).params
    mask = jax.tree.leaves_with_path(decay_mask(params))
    assert {path[-1].key for path, decays in mask if decays} == {"kernel"}
    assert {"table", "scale", "log_rate", "step_bias", "skip"} <= {path[-1].key for path, _ in mask}
    steps = np.logaddexp(0, params["blocks_0"]["mixer"]["step_bias"])
    assert steps == pytest.approx([0.01, 0.1], rel=1e-3)
