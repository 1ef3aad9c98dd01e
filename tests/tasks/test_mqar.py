import itertools

import numpy as np
import pytest

from atrpp_jax.tasks.examples import keys_from
from tests import builders
from tests.tasks.named_rows import checked_pairs, rows

SMALL = {"length": 16, "pairs": 3, "vocabulary_size": 18}


def solve(tokens, pairs=3):
    table = dict(zip(tokens[: 2 * pairs : 2], tokens[1 : 2 * pairs : 2], strict=True))
    return {at: table[name] for at, name in enumerate(tokens) if at >= 2 * pairs and name in table}


def test_the_published_size_follows_zoologys_rules():
    numbers = []
    for row in rows(builders.task("mqar"), count=256):
        document = row.tokens[:8]
        assert len(row.tokens) == 64 and len(set(document)) == 8
        assert [name[0] for name in document] == list("KV" * 4)
        assert row.scored == row.supervised == solve(row.tokens, 4)
        assert sorted(row.scored.values()) == sorted(document[1::2])
        assert row.tokens.count("PAD") == 64 - 12 and not any(at % 2 for at in row.scored)
        numbers.append([int(name[2:]) for name in document])
    keys, values = np.array(numbers)[:, ::2], np.array(numbers)[:, 1::2]
    assert 1 <= keys.min() < 40 and 4056 < keys.max() <= 4095
    assert 4096 <= values.min() < 4136 and 8152 < values.max() <= 8191


def test_queries_follow_the_power_law_and_the_floor_is_the_best_guess_by_position():
    weights = np.arange(1, 6) ** (0.01 - 1)
    exact = np.zeros((3, 5))  # The chance that each pair is asked in each slot.
    for slots in itertools.permutations(range(5), 3):
        drawn = weights[list(slots)]
        exact[range(3), slots] += np.prod(drawn / (weights.sum() - np.cumsum(drawn) + drawn))
    task = builders.task("mqar", **SMALL)
    examples = task.examples("test", 1, 8192)
    found = [np.bincount((column - 6) // 2) / 8192 for column in examples.positions.T]
    np.testing.assert_allclose(found, exact, atol=0.02)
    assert task.floor("test") == pytest.approx(exact.max(0).sum() / 3, abs=0.012)
    assert task.floor("test") > 1 / 3 + 0.05
    for column in examples.tokens[:, :6:2].T:  # Each of the 8 keys, at each place.
        np.testing.assert_allclose(np.bincount(column)[1:] / 8192, [1 / 8] * 8, atol=0.015)


@pytest.mark.parametrize(("filler", "collisions"), [("random", 3 / 18), ("random_without_keys", 0)])
def test_random_filler_repeats_a_key_only_if_asked_to(filler, collisions):
    found, seen = [], set()
    for row in rows(builders.task("mqar", **SMALL, filler=filler)):
        assert row.scored.items() <= solve(row.tokens).items() and len(row.scored) == 3
        found.append((len(solve(row.tokens)) - 3) / 7)
        seen |= set(row.tokens[7::2])
    assert np.mean(found) == pytest.approx(collisions, rel=0.15) and len(seen) == 18


@pytest.mark.parametrize(("corruption", "edits"), [("referent_document", 2), ("value", 1)])
def test_a_corruption_edits_the_document_alone(corruption, edits):
    for clean, edited in checked_pairs(builders.task("mqar", **SMALL), corruption, solve):
        assert np.not_equal(clean, edited).sum() == edits and clean[6:] == edited[6:]
        assert len(set(edited[:6])) == 6


def test_a_length_split_has_longer_rows_and_changes_no_other():
    plain = builders.task("mqar", **SMALL | {"vocabulary_size": 34})
    task = builders.task("mqar", **SMALL | {"vocabulary_size": 34}, test_length=32, test_pairs=5)
    assert "length" not in plain.splits
    for ours, theirs in zip(
        *(one.examples("test", 0, 8)[:5] for one in (task, plain)), strict=True
    ):
        np.testing.assert_array_equal(ours, theirs)
    for row in rows(task, "length"):
        assert len(row.tokens) == 32 and len(row.scored) == 5
        assert row.scored == solve(row.tokens, 5)
    clean, edited = task.pair_batch(keys_from(0, "pairs", 0), "length", "value", 0)[:2]
    for before, after, answer in zip(clean.tokens, edited.tokens, edited.targets, strict=True):
        assert (before != after).sum() == 1 and after[before != after] == answer
