"""What is compiled before it is called, and on which device examples are drawn."""

import collections
import threading

import jax
import numpy as np
import pytest

from atrpp_jax import ahead, devices
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.running.runner import run_trials
from atrpp_jax.storage import absolute
from atrpp_jax.training import prediction
from tests import builders


@pytest.fixture
def compiled():
    """The name of each program that is compiled, by whether the main thread waited for it."""
    names = collections.defaultdict(list)

    def on_event(event, duration_secs, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            is_main = threading.current_thread() is threading.main_thread()
            names["on call" if is_main else "ahead"].append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(on_event)
    yield names
    jax.monitoring.unregister_event_duration_listener(on_event)


@pytest.mark.slow
def test_a_trial_calls_the_very_programs_that_were_compiled_for_it(tmp_path, compiled, monkeypatch):
    start = ahead._start

    def start_and_wait(*arguments):  # Or else a call might overtake the threads.
        compiling = start(*arguments)
        compiling.result()
        return compiling

    monkeypatch.setattr(ahead, "_start", start_and_wait)
    config = {
        "seeds": (0, 1),
        "task": {"name": "flipflop", "length": 16},
        "model": {"layers": 2, "width": 14, "heads": 1, "mlp_ratio": 0},
        "train": {"steps": 2, "batch_size": 8, "validation_examples": 8},
        "eval": {"examples": 8, "sparse_examples": 8},
        "signature": {"pairs": 4},
    }
    assert run_trials(resolve(config), absolute(tmp_path)) == 0
    for name in ("initial_state", "training_steps", "_logits", "trace_block", "run_block"):
        assert f"jit({name})" in compiled["ahead"]
        assert f"jit({name})" not in compiled["on call"]
    assert compiled["ahead"].count("jit(training_steps)") == 1


def test_a_request_to_stop_does_not_wait_for_the_compiler():
    may_finish = threading.Event()

    class Endless:
        def lower(self):
            return self

        def compile(self):
            may_finish.wait()

    try:
        assert not ahead.compile_unless(lambda: True, Endless())
        assert ahead.is_compiling()
        for _ in range(ahead._MOST_COMPILERS):
            ahead._start(ahead._compilers, Endless())
        looks = iter(range(100))  # A program that is needed now does not wait behind those.
        assert ahead.compile_unless(lambda: next(looks) == 99, jax.jit(lambda: 1))
    finally:
        may_finish.set()
    assert ahead.compile_unless(lambda: False, Endless())


def test_examples_are_drawn_on_the_host_when_that_is_not_the_default_device(monkeypatch):
    """Another of the CPU's devices stands in for it."""
    host = jax.local_devices()[-1]
    monkeypatch.setattr(devices, "host_devices", lambda: [host])
    assert devices.host_jit(lambda x: x + 1)(np.ones(2)).devices() == {host}


def test_on_an_accelerator_one_padded_program_predicts_at_every_length(compiled, monkeypatch):
    monkeypatch.setattr(devices, "padding_is_free", lambda floats: True)
    monkeypatch.setattr(prediction, "_TOKENS_PER_PADDED_CALL", 256)
    model, params = builders.random_model(builders.small_config("transformer", layers=1, width=20))
    predict, plain = prediction.predictor(model, params), jax.jit(model.apply)
    whole = builders.random_tokens(11, 9)
    expected = plain({"params": params}, whole)
    for time in (5, 9):
        positions = np.tile([time - 1, 2], (11, 1)).astype(np.int32)
        found = predict(whole[:, :time], positions)
        np.testing.assert_allclose(found, expected[:, [time - 1, 2]], atol=1e-5)
    assert compiled["on call"].count("jit(_logits)") == 1
