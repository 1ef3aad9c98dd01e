"""Training on batches that the host makes."""

import dataclasses

import chex
import jax
import numpy as np
import pytest

from atrpp_jax import devices, register_task
from atrpp_jax.tasks.curriculum import NO_CURRICULUM, CurriculumConfig
from atrpp_jax.training import overlap
from atrpp_jax.training.config import TrainConfig
from atrpp_jax.training.engine import Engine, Layout, Stretch
from atrpp_jax.training.padding import padded_shape
from atrpp_jax.training.program import Program, hyperparameters_of
from atrpp_jax.training.sampling import row_keys
from atrpp_jax.training.step import initial_state, train_step
from tests import builders
from tests.tasks.test_generators import Previous

CONFIG = TrainConfig(
    steps=9,
    batch_size=8,
    warmup_steps=0,
    optimizer="adamw",
    steps_per_dispatch=4,
    curriculum=NO_CURRICULUM,
)
TINY = {"name": "convolution", "layers": 1, "width": 8, "mlp_ratio": 0, "memory": {"tokens": 1}}
CYCLES = {"name": "pointer_chasing", "num_keys": 6, "num_types": 4, "hops": (1,), "queries": 4}
PACKED = Layout("none", per_device=2)


@pytest.fixture(scope="module")
def program():
    register_task("previous", Previous)
    task, model, _ = builders.assembled({"name": "previous"}, **TINY)
    return Program.of(task, model, CONFIG)


def advance(program, layout, stops, seeds, config=CONFIG, stored=None):
    states = [jax.device_get(initial_state(program, seed)) for seed in seeds]
    for stop in stops:  # A new engine each time, as after resuming.
        pack = [
            Stretch(state, hyperparameters_of(config, seed), stop)
            for state, seed in zip(states, seeds, strict=True)
        ]
        states, _ = Engine(program, layout, stored=stored).advance(pack)
    return states


step_alone = jax.jit(train_step, static_argnums=0)


def plain_loop(program, seed, batch_for, config=CONFIG):
    state = initial_state(program, seed)
    for _ in range(config.steps):
        state = step_alone(program, hyperparameters_of(config, seed), state, batch_for(state))
    return state


@pytest.mark.parametrize(
    "layout", [PACKED, pytest.param(Layout("devices", 3), marks=pytest.mark.slow)], ids=str
)
def test_a_pack_equals_a_plain_loop_and_resumes_exactly(program, layout):
    whole = advance(program, layout, [9], seeds=(0, 1, 2))
    chex.assert_trees_all_equal(whole, advance(program, layout, [1, 6, 9], seeds=(0, 1, 2)))
    for seed, state in enumerate(whole):

        def batch_for(state, seed=seed):
            return program.task.generated_batch(8, seed, int(state.step))

        chex.assert_trees_all_close(state, plain_loop(program, seed, batch_for), atol=1e-4)


def test_each_step_reads_rows_with_the_hints_of_its_own_moment(program):
    """With a gate of 0 each step passes, so 7 steps take the hints through 5 levels."""
    config = dataclasses.replace(CONFIG, curriculum=CurriculumConfig(gate=0, fade_steps=7))
    levels = [5, 5, 4, 3, 3, 2, 1, 0, 0]

    def stored(seed, step, stage):
        return program.task.generated_batch(8, 100 + stage.hint_level, step)

    def batch_for(state):
        return program.task.generated_batch(8, 100 + levels[state.step], int(state.step))

    (state,) = advance(program, PACKED, [9], [0], config, stored)
    chex.assert_trees_all_close(state, plain_loop(program, 0, batch_for, config), atol=1e-4)


@pytest.mark.parametrize(
    "layout", [PACKED, pytest.param(Layout("devices", 3), marks=pytest.mark.slow)], ids=str
)
def test_each_sampled_batch_has_the_hints_that_the_steps_before_it_have_left(layout):
    """At chance, a gate at the floor lets some steps pass and others not."""
    task, model, _ = builders.assembled(CYCLES, **TINY)
    curriculum = CurriculumConfig(hint_rate=1, gate=0.2, fade_steps=12)
    config = dataclasses.replace(CONFIG, steps=40, steps_per_dispatch=10, curriculum=curriculum)
    program = Program.of(task, model, config)
    whole = advance(program, layout, [40], (0, 1, 2), config)
    chex.assert_trees_all_equal(whole, advance(program, layout, [3, 17, 40], (0, 1, 2), config))

    @jax.jit
    def drawn(seed, state):
        keys = row_keys(seed, "training", state.step, np.arange(8))
        rate = curriculum.hint_rate_at(state.curriculum_step)
        return jax.vmap(lambda key: task.training_example(key, rate, {}))(keys)

    for seed, state in enumerate(whole):
        passes = []

        def batch_for(state, seed=seed, passes=passes):
            passes.append(int(state.curriculum_step))
            return drawn(seed, state)

        chex.assert_trees_all_close(state, plain_loop(program, seed, batch_for, config), atol=1e-3)
        while_fading = np.diff([count for count in passes if 0 < count < 12])
        assert set(while_fading) == {0, 1} and passes[-1] == 12


def test_rungs_that_are_padded_share_a_pack_and_a_step_and_learn_what_they_would_alone(monkeypatch):
    task, model, _ = builders.assembled({**CYCLES, "num_keys": 8, "rung_records": (6, 8)}, **TINY)
    program = Program.of(task, model, CONFIG)
    start, settings = jax.device_get(initial_state(program, 0)), hyperparameters_of(CONFIG, 0)
    assert padded_shape(program, 0).time < padded_shape(program, 1).time

    monkeypatch.setattr(devices, "padding_is_free", lambda _: True)
    padded_shape.cache_clear()
    assert padded_shape(program, 0) == padded_shape(program, 1)
    packed, _ = Engine(program, PACKED).advance([Stretch(start, settings, 9, r) for r in (0, 1)])
    padded_shape.cache_clear()
    for rung, state in zip(task.rung_tasks, packed, strict=True):

        def batch_for(state, rung=rung):
            config = program.configured(settings)
            return builders.training_batch(rung, config, {}, int(state.step), 0, rows=8)

        chex.assert_trees_all_close(state, plain_loop(program, 0, batch_for), atol=1e-4)


def test_the_next_batches_are_read_before_the_host_waits_and_none_past_the_end(
    program, monkeypatch
):
    events, to_host = [], Engine._to_host
    monkeypatch.setattr(Engine, "_to_host", lambda *given: events.append("wait") or to_host(*given))

    def stored(seed, step, stage):
        events.append(step)
        return program.task.generated_batch(8, seed, step)

    advance(program, PACKED, [9], [0], stored=stored)
    assert events == [*range(8), "wait", 8, "wait", "wait", "wait"]


def test_the_examples_that_training_met_are_those_that_it_read(program):
    task, config = program.task, dataclasses.replace(CONFIG, repeat_every=3)
    met = overlap.sampled_batches(task, config, {}, 4, [overlap.StepRange(0, 9, 0, 0, 0)])
    read = [task.generated_batch(8, 4, step).tokens for step in (2, 1, 0)]
    np.testing.assert_array_equal(np.concatenate([batch.tokens for batch in met]), np.vstack(read))
