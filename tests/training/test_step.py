import dataclasses
from functools import cache

import chex
import jax
import numpy as np
import pytest

from atrpp_jax.models.parameters import decay_mask
from atrpp_jax.tasks.curriculum import CurriculumConfig
from atrpp_jax.tasks.registry import aids_of
from atrpp_jax.training import step
from atrpp_jax.training.config import SharpeningConfig, TrainConfig
from atrpp_jax.training.engine import Engine, Layout, Stretch
from atrpp_jax.training.loss import batch_sums, diffuseness, sharpening_weight
from atrpp_jax.training.optimizer import learning_rate
from atrpp_jax.training.program import Program, hyperparameters_of
from atrpp_jax.training.step import initial_state
from tests import builders

CONFIG = TrainConfig(
    steps=8, batch_size=8, warmup_steps=0, curriculum=CurriculumConfig(gate=0, fade_steps=4)
)
CYCLES = {"name": "pointer_chasing", "num_keys": 6, "num_types": 4, "hops": (1, 2), "queries": 4}
SMALL = {"layers": 2, "width": 12, "heads": 2, "state_size": 4, "mlp_ratio": 0}
TASK, MODEL, _ = builders.assembled(CYCLES, name="mamba2+transformer", **SMALL)
AIDS = {"zero_hop_share": 0.5, "referent_first": 0.9}
PROGRAM = Program.of(TASK, MODEL, CONFIG)
ALONE, SHARED, PACKED = Layout("none"), Layout("devices"), Layout("none", per_device=2)


def advance(layout, stops, trials=((CONFIG, 0),), program=PROGRAM):
    states = [jax.device_get(initial_state(program, seed)) for _, seed in trials]
    for stop in stops:
        works = [
            Stretch(state, hyperparameters_of(*trial, aids_of(program.task.config) and AIDS), stop)
            for state, trial in zip(states, trials, strict=True)
        ]
        states, _ = Engine(program, layout).advance(works)
    return states


@cache
def first_batch():
    config = dataclasses.replace(CONFIG, data_seed=0)
    return builders.training_batch(TASK, config, AIDS, 0, 0, rows=8)


@pytest.mark.slow
def test_one_step_on_one_device_equals_one_step_on_four():
    (one,), (four,) = advance(ALONE, [1]), advance(SHARED, [1])
    chex.assert_trees_all_close(one, four, rtol=1e-4, atol=2e-5)
    start = initial_state(PROGRAM, 0).params
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: (a != b).any(), one.params, start)))


@pytest.mark.slow
def test_taking_a_batch_in_parts_changes_nothing(monkeypatch):
    (whole,) = advance(ALONE, [1])
    monkeypatch.setattr(step, "_CPU_RESIDUAL_FLOATS", 1000)
    config = dataclasses.replace(CONFIG, steps_per_dispatch=3)  # So that it compiles anew.
    (in_parts,) = advance(ALONE, [1], program=Program.of(TASK, MODEL, config))
    chex.assert_trees_all_close(whole, in_parts, rtol=1e-4, atol=2e-5)


@pytest.mark.slow
def test_a_packed_trial_equals_one_alone_even_beside_one_that_diverges():
    trials = [
        (dataclasses.replace(CONFIG, learning_rate=rate, weight_decay=decay), seed)
        for rate, decay, seed in ((0.01, 0.1, 0), (1e30, 0.1, 0), (0.02, 0.0, 1))
    ]
    packed = advance(PACKED, [5], trials)
    assert [bool(state.finite) for state in packed] == [True, False, True]
    for index in (0, 2):
        (alone,) = advance(ALONE, [5], [trials[index]])
        chex.assert_trees_all_close(packed[index], alone, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_dropout_shifts_and_sharpening_do_not_depend_on_the_devices():
    noisy = {"positions": "sinusoidal", "shifted_positions": 5, "mlp_ratio": 1, "layers": 1}
    noisy["dropout"] = {"embedding": 0.1, "attention": 0.1, "mlp": 0.1}
    task, model, _ = builders.assembled({"name": "flipflop", "length": 12}, **SMALL | noisy)
    config = dataclasses.replace(CONFIG, optimizer="adamw", sharpening=SharpeningConfig("entropy"))
    program = Program.of(task, model, config)
    one, four = (advance(layout, [2], [(config, 0)], program)[0] for layout in (ALONE, SHARED))
    chex.assert_trees_all_close(one.totals, four.totals, rtol=1e-4)


def test_the_loss_is_the_cross_entropy_of_the_batch():
    batch, params = first_batch(), initial_state(PROGRAM, 0).params
    logits = np.asarray(jax.jit(MODEL.apply)({"params": params}, batch.tokens), float)
    losses = [
        np.log(np.exp(logits[row, at]).sum()) - logits[row, at, target]
        for row in range(8)
        for at, target in zip(batch.positions[row], batch.targets[row], strict=True)
    ]
    assert advance(SHARED, [1])[0].totals.loss == pytest.approx(np.mean(losses), rel=1e-5)


@pytest.mark.slow
def test_an_early_exit_is_the_model_cut_off_there_and_ends_with_the_hints():
    task, model, _ = builders.assembled(CYCLES, **SMALL | {"layers": 3})
    cut = builders.assembled(CYCLES, **SMALL)[1]
    program, batch = Program.of(task, model, CONFIG), first_batch()
    start = initial_state(program, 0)
    sums = jax.jit(batch_sums, static_argnums=(0, 1))
    kept = {name: x for name, x in start.params.items() if name != "blocks_2"}
    np.testing.assert_allclose(
        sums(model, CONFIG, start.params, batch, None).early_cross_entropy,
        sums(cut, CONFIG, kept, batch, None).cross_entropy,
        rtol=1e-5,
    )

    train, faded = jax.jit(step.train_step, static_argnums=0), CONFIG.curriculum.fade_steps

    def gradient_norm(curriculum_step, early=0.0, lasting=0.0):
        curriculum = dataclasses.replace(
            CONFIG.curriculum, early_exit_share=early, lasting_exit_share=lasting
        )
        settings = hyperparameters_of(dataclasses.replace(CONFIG, curriculum=curriculum), 0, AIDS)
        state = start._replace(curriculum_step=np.int32(curriculum_step))
        return train(program, settings, state, batch).totals.gradient_norm

    with_exits, without = gradient_norm(0, early=0.6), gradient_norm(0)
    assert with_exits != without == gradient_norm(faded, early=0.6)
    assert gradient_norm(faded, lasting=0.6) == with_exits
    assert gradient_norm(0, lasting=0.6) == without


@pytest.mark.slow
def test_the_rate_falls_with_the_hints_and_not_without_them():
    start = initial_state(PROGRAM, 0)._replace(
        curriculum_step=np.int32(CONFIG.curriculum.fade_steps)
    )

    def change(**curriculum):
        settings = {f"curriculum.{name}": np.float32(x) for name, x in curriculum.items()}
        stretch = Stretch(start, hyperparameters_of(CONFIG, 0, AIDS) | settings, until=1)
        (after,), _ = Engine(PROGRAM, ALONE).advance([stretch])
        return after.params["readout"]["kernel"] - start.params["readout"]["kernel"]

    whole = change(final_rate_share=1)
    assert abs(whole).max() > 1e-3
    np.testing.assert_allclose(change(final_rate_share=0.25), whole / 4, atol=1e-6)
    np.testing.assert_allclose(change(final_rate_share=0.25, hint_rate=0), whole, atol=1e-6)


def test_the_gate_watches_the_most_hops():
    task, batch = TASK, first_batch()
    asked = np.take_along_axis(np.asarray(batch.tokens), batch.positions - 1, 1)
    np.testing.assert_array_equal(batch.scored, np.array(task.token_names())[asked] == "HOP:2")
    assert batch.scored.any()


def test_bfloat16_comes_near_float32():
    params, batch = initial_state(PROGRAM, 0).params, first_batch()
    sums = jax.jit(batch_sums, static_argnums=(0, 1))
    wide, narrow = (
        sums(MODEL, dataclasses.replace(CONFIG, precision=name), params, batch, None).cross_entropy
        for name in ("float32", "bfloat16")
    )
    assert 0 < abs(narrow / wide - 1) < 1e-2


def test_the_steps_in_a_dispatch_change_nothing_but_the_data_seed_does():
    chex.assert_trees_all_equal(advance(ALONE, [6]), advance(ALONE, [1, 4, 6]))
    other = advance(ALONE, [6], [(dataclasses.replace(CONFIG, data_seed=1), 0)])
    assert advance(ALONE, [6])[0].totals.loss != other[0].totals.loss


def test_the_curriculum_advances_only_while_the_gate_is_passed():
    assert [advance(ALONE, [stop])[0].curriculum_step for stop in (2, 6)] == [2, 4]
    gated = dataclasses.replace(CONFIG, curriculum=CurriculumConfig(gate=1))
    assert advance(ALONE, [6], [(gated, 0)])[0].curriculum_step == 0


def test_the_rate_and_the_sharpening_follow_their_schedules():
    sharpening = SharpeningConfig("l2", 2.0, start_share=0.5, ramp_share=0.2)
    config = TrainConfig(steps=100, warmup_steps=10, learning_rate=1.0, sharpening=sharpening)
    rates = [float(learning_rate(config, at)) for at in (0, 9, 80, 90, 99)]
    assert rates == pytest.approx([0.1, 1, 1, 0.5, 0.05])
    weights = [float(sharpening_weight(config, at)) for at in (0, 49, 59, 69, 99)]
    assert weights == pytest.approx([0, 0, 1, 2, 2])


@pytest.mark.parametrize(
    ("kind", "values"), [("entropy", [np.log(4), 0]), ("l2", [-0.5, -1]), ("max", [-0.25, -1])]
)
def test_each_penalty_prefers_sharp_attention(kind, values):
    weights = np.array([[0.25] * 4, [0, 1, 0, 0]], np.float32)
    assert np.asarray(diffuseness(kind, weights)) == pytest.approx(values, abs=1e-6)


def test_weight_decay_spares_embeddings_norms_and_the_ssms_rates():
    params = initial_state(PROGRAM, 0).params
    mask = jax.tree.leaves_with_path(decay_mask(MODEL.mixers, params))
    assert {path[-1].key for path, decays in mask if decays} == {"kernel"}
    assert {"table", "scale", "log_rate", "step_bias", "skip"} <= {path[-1].key for path, _ in mask}
    steps = np.logaddexp(0, params["blocks_0"]["mixer"]["step_bias"])
    assert ((steps > 0.001) & (steps < 0.1)).all()  # The published range.


def test_batches_repeat_after_an_epoch_whose_batches_are_the_usual_ones():
    def batches(**fields):
        config = dataclasses.replace(CONFIG, data_seed=0, **fields)
        drawn = [builders.training_batch(TASK, config, AIDS, step, 0, 8) for step in range(7)]
        return np.stack([batch.tokens for batch in drawn])

    fresh = batches()
    assert len(np.unique(fresh, axis=0)) == 7
    np.testing.assert_array_equal(batches(repeat_every=3), fresh[[0, 1, 2, 0, 1, 2, 0]])
