"""What a TensorBoard that keeps running shows of a trial that stops and starts."""

import time

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from atrpp_jax import storage
from atrpp_jax.training.metrics import MetricsLog


def train(log, steps, accuracy):
    for step in steps:
        scores = {"validation_accuracy": accuracy, "validation_log_loss": 1.0}
        log.add({"step": step, "hint_rate": 0, **scores})


def shown(board):
    points = board.Reload().Tensors("validation_accuracy")
    return [(point.step, point.tensor_proto.float_val[0]) for point in points]


def test_it_follows_every_resume_and_forgets_the_steps_that_were_lost(tmp_path):
    folder = storage.absolute(tmp_path)
    train(MetricsLog(folder, 0), [1, 2], 0)
    board = EventAccumulator(str(tmp_path / "tensorboard"))
    assert shown(board) == [(1, 0), (2, 0)]
    for checkpoint in range(1, 13):  # Each run gets one step past its last checkpoint.
        train(MetricsLog(folder, checkpoint), [checkpoint + 1, checkpoint + 2], checkpoint)
        expected = [(step, min(step - 1, checkpoint)) for step in range(1, checkpoint + 3)]
        assert shown(board) == expected
    assert shown(EventAccumulator(str(tmp_path / "tensorboard"))) == expected
    last = board.Tensors("validation_accuracy")[-1]
    assert last.wall_time == pytest.approx(time.time(), abs=3600)


def test_a_continued_trial_shows_the_earlier_curve_once(tmp_path):
    short, long = storage.absolute(tmp_path / "short"), storage.absolute(tmp_path / "long")
    train(MetricsLog(short, 0), [1, 2], 0)
    for _ in range(2):  # It was killed before its own first checkpoint.
        train(MetricsLog(long, 2, earlier=short), [3], 1)
    assert shown(EventAccumulator(str(long / "tensorboard"))) == [(1, 0), (2, 0), (3, 1)]
