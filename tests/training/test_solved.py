"""Models that are known not to solve a task, though their mean accuracy is high."""

import dataclasses
from functools import partial

import numpy as np
import pytest

from atrpp_jax.tasks.config import EvalConfig
from atrpp_jax.tasks.curriculum import NO_CURRICULUM, CurriculumConfig
from atrpp_jax.training import evaluation, overlap
from atrpp_jax.training.config import TrainConfig
from atrpp_jax.training.solved import rungs_passed, scores_of, why_unsolved
from tests import builders

SCORED_ON = EvalConfig(examples=1024)
TRAIN = TrainConfig(batch_size=8, data_seed=3, curriculum=NO_CURRICULUM)


def parity_model(is_wrong):
    """The parity so far, flipped where `is_wrong(bits)`."""

    def predict(tokens, positions):
        bits = tokens - 2
        return 9 * np.eye(2)[(bits.cumsum(1) + is_wrong(bits)) % 2]

    return predict


def reason_for(scores):
    return why_unsolved(scores_of(scores, "test"))


def failing_at(position, share):
    def is_wrong(bits):
        by_chance = np.random.RandomState(0).rand(len(bits), 1) < share
        return by_chance & (np.arange(bits.shape[1]) == position)

    return parity_model(is_wrong)


@pytest.mark.parametrize(
    ("position", "share", "reason"),
    [(11, 0.16, "at position 12 is 0.8"), (5, 0.3, "at position 6 is 0."), (11, 0.05, "")],
)
def test_a_mean_does_not_hide_a_position_that_fails(position, share, reason):
    task = builders.task("automata", length=12)
    scores = evaluation.evaluate(task, failing_at(position, share), SCORED_ON)
    assert scores_of(scores, "test")[0].accuracy > 0.97
    assert reason in reason_for(scores) and bool(reason) == bool(reason_for(scores))


def test_the_worst_of_many_positions_may_be_low_by_luck():
    noise = parity_model(lambda bits: np.random.RandomState(0).rand(*bits.shape) < 0.07)
    scores = evaluation.evaluate(builders.task("automata"), noise, EvalConfig(examples=128))
    assert scores_of(scores, "test")[-1].accuracy < 0.9 and not reason_for(scores)


def test_a_mean_does_not_hide_the_most_hops():
    def row(accuracy, count, **labels):
        return {"split": "test", "accuracy": accuracy, "floor": 0.2, "count": count, **labels}

    by_hops = [row(1.0 if n < 4 else 0.7, 500, group="hops", value=str(n)) for n in (1, 2, 3, 4)]
    scores = {"splits": [row(0.925, 2000)], "breakdown": by_hops}
    assert "accuracy at 4 hops is 0.700" in reason_for(scores)


@pytest.mark.parametrize(
    ("unseen", "passed"),
    [
        (
            [(1.0, 0), (1.0, 900), (0.3, 900)],
            2,
        ),  # The first rung is used up, and the second counts.
        ([(1.0, 0), (0.3, 900)], 0),
        ([(0.3, 500), (1.0, 900)], 0),  # It fails the first rung's new examples.
    ],
)
def test_a_rung_that_training_used_up_is_no_frontier_and_no_failure(unseen, passed):
    def rung(accuracy, count):
        row = {"split": "test", "floor": 0.25, "answers": [], "parts": []}
        rest = {**row, "accuracy": accuracy, "count": count}
        return {**row, "accuracy": 0.95, "count": 9000, "seen_share": 0.9, "unseen": rest}

    assert rungs_passed({"rungs": [rung(*figures) for figures in unseen]}) == passed


def trained_words(task, config, steps):
    draw = partial(builders.training_batch, task, config, {})
    return [draw(step, 0, rows=8).tokens.tolist() for step in range(steps)]


def seen_in(task, config, steps):
    stretches = [overlap.StepRange(0, steps, 0, 0, 0)]
    trained = overlap.sampled_batches(task, config, {}, config.data_seed, stretches)
    return overlap.find_seen(task, evaluation.evaluated_examples(task, SCORED_ON), trained)


@pytest.mark.parametrize(("steps", "repeat_every"), [(1500, None), (1500, 100)])
def test_a_table_of_the_training_words_solves_nothing(steps, repeat_every):
    task = builders.task("automata", length=12)
    config = dataclasses.replace(TRAIN, repeat_every=repeat_every)
    table = {tuple(row) for batch in trained_words(task, config, steps) for row in batch}
    recites = parity_model(lambda bits: np.array([[tuple(row + 2) not in table] for row in bits]))
    seen = seen_in(task, config, steps)

    scores = evaluation.evaluate(task, recites, SCORED_ON, seen=seen)
    test = next(row for row in scores["splits"] if row["split"] == "test")
    share = np.mean([tuple(row) in table for row in task.examples("test", 0, 1024).tokens])
    assert test["seen_share"] == pytest.approx(share) == test["accuracy"]
    assert (share > 0.9) == (repeat_every is None)
    assert test["unseen"]["accuracy"] == 0 and "never trained on is 0.000" in reason_for(scores)

    computes = parity_model(lambda bits: 0)
    assert not reason_for(evaluation.evaluate(task, computes, SCORED_ON, seen=seen))


def test_a_document_is_seen_whichever_queries_training_asked_of_it():
    task = builders.task("recall", pairs=2, num_keys=4, num_values=5)
    documents = {tuple(row[:4]) for batch in trained_words(task, TRAIN, 20) for row in batch}
    test = task.examples("test", 0, 1024)
    expected = [tuple(row[:4]) in documents for row in test.tokens]
    assert seen_in(task, TRAIN, 20)(test).tolist() == expected and 0.2 < np.mean(expected) < 0.8


def test_the_start_of_a_longer_training_word_is_seen():
    short, long = (builders.task("automata", length=length) for length in (8, 12))
    starts = {tuple(row[:8]) for batch in trained_words(long, TRAIN, 20) for row in batch}
    test, stretches = short.examples("test", 0, 1024), [overlap.StepRange(0, 20, 0, 0, 0)]
    seen = overlap.find_seen(short, [test], overlap.sampled_batches(long, TRAIN, {}, 3, stretches))
    assert seen(test).tolist() == [tuple(row) in starts for row in test.tokens]
    assert 0.2 < seen(test).mean() < 0.8


def test_a_task_whose_every_example_was_trained_on_is_not_solved():
    task = builders.task("automata", length=4)
    seen = seen_in(task, TRAIN, 100)
    scores = evaluation.evaluate(task, parity_model(lambda bits: 0), SCORED_ON, seen=seen)
    assert "trained on every example" in reason_for(scores)


def test_the_curve_says_on_which_rung_and_hints_each_step_trained():
    task = builders.task(rung_records=(6, 8), num_keys=12)
    config = TrainConfig(curriculum=CurriculumConfig(hint_rate=0.5, fade_steps=10))
    lines = [(100, 0.5, 6), (200, 0.5, 6), (300, 0.1, 6), (400, 0, 6), (450, 0, 8)]
    curve = [dict(zip(("step", "hint_rate", "level"), line, strict=True)) for line in lines]
    assert overlap.stretches_of(task, config, curve, first_step=0) == [
        (0, 200, 0, 0, 0),
        (200, 300, 0, 0, 8),
        (300, 400, 0, 8, 10),
        (400, 450, 1, 10, 10),
    ]
    assert overlap.stretches_of(task, config, curve, first_step=400) == [(400, 450, 1, 10, 10)]
