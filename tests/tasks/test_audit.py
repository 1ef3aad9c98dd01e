import numpy as np
import pytest

from atrpp_jax.tasks.ancestry import audit
from tests import builders, solver


def leaks(task, hops=1):
    return {rule.name for rule in audit.audit(task.definition, "test", hops, 0, 2048).leaks}


@pytest.mark.slow
def test_shuffled_trees_pass_and_the_parents_first_order_leaks():
    assert not leaks(builders.task())
    assert "best offset from the referent" in leaks(builders.task(order="parents_first"))


def test_a_random_function_leaks_the_referents_own_type():
    task = builders.task("pointer_chasing", pointers="function", hops=(4,))
    assert "referent's own type" in leaks(task, 4)


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("first mention", lambda referent: 0 * referent),
        ("last mention", lambda referent: 0 * referent + 7),
        ("root's type", lambda referent: 0 * referent + 2),
        ("best fixed position", lambda referent: 0 * referent + 5),
        ("best query-blind guess", lambda referent: 0 * referent + 5),
        ("best offset from the referent", lambda referent: (referent + 3) % 8),
        ("referent's own type", lambda referent: referent),
        ("one hop too few", lambda referent: np.array([1, 2, 2, 2, 3, 4, 5, 6])[referent]),
    ],
)
def test_each_shortcut_finds_its_planted_leak(name, source):
    random = np.random.RandomState(0)
    types, referent = random.randint(4, size=(64, 8)), random.choice([0, 4, 5, 6, 7], (64, 32))
    parent = np.tile([1, 2, -1, 2, 3, 4, 5, 6], (64, 1))
    answer = np.take_along_axis(types, source(referent), 1)
    sample = audit.Sample(np.full((64, 1), 8), parent, types, referent, answer)
    assert {rule.name: rule.accuracy for rule in audit.score_shortcuts(sample, 2)}[name] == 1


def test_mutual_information_has_its_textbook_values():
    values = np.arange(64)
    assert audit.mutual_information(values % 4, values % 4) == pytest.approx(2)
    assert audit.mutual_information(values % 4, values // 16) == pytest.approx(0)


def test_avoiding_the_referents_type_scores_two_sevenths_on_a_cycle_of_eight():
    task = builders.task("pointer_chasing", num_keys=8)
    result = audit.audit(task.definition, "test", 1, 0, 512)
    (rule,) = (rule for rule in result.shortcuts if rule.name == "any type but the referent's own")
    assert rule.by_design == pytest.approx(2 / 7) and rule not in result.leaks
    assert rule.accuracy == pytest.approx(2 / 7, abs=2 * rule.margin)
    assert task.shortcut["accuracy"] == pytest.approx(2 / 7, abs=0.004)
    assert builders.task("pointer_chasing", num_keys=48).shortcut is None


def test_the_shortcut_beside_the_floor_equals_a_plain_count_on_trees_with_nulls():
    task = builders.task()
    hits = []
    for reading in solver.readings(task, task.examples("test", 1, 4096)):
        ((_, hops, key),) = reading.queries
        guesses = {f"T:{kind}" for kind in reading.type.values()} - {f"T:{reading.type[key]}"}
        hits.append((reading.answer(hops, key) in guesses) / len(guesses))
    assert task.shortcut["accuracy"] == pytest.approx(np.mean(hits), abs=0.008)


def test_a_document_whose_answers_never_have_the_referents_type_leaks():
    types, referent = np.tile(np.arange(16) % 4, (64, 1)), np.tile(np.arange(16), (64, 2))
    parent = np.tile((np.arange(16) + 1) % 16, (64, 1))
    sample = audit.Sample(np.full((64, 1), 16), parent, types, referent, (referent + 1) % 4)
    leaking = audit.Audit("test", 1, 0.25, audit.score_shortcuts(sample, 1), {}).leaks
    assert "any type but the referent's own" in {rule.name for rule in leaking}
