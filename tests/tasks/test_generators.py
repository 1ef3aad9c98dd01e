"""Tasks that have `generate`: the forms that it may give, its padding, its seeds and its hash."""

import dataclasses
import itertools
import random

import numpy as np
import pytest

from atrpp_jax import InputError, Ladder, Task, register_task
from atrpp_jax.running import task_code
from atrpp_jax.tasks import generated, generating
from atrpp_jax.tasks.pairs import draw_pairs
from atrpp_jax.tasks.registry import make_task, parse_task
from atrpp_jax.tracebacks import traceback_text
from tests.tasks.own_tasks import Copy

NAMES = ("a", "b", "c", "yes", "no")
MODULE_RNG = np.random.default_rng()


class Previous(Task):
    """Each letter but the first asks for the one before it."""

    vocabulary = NAMES
    corruptions = {"second_last": "That letter changes"}  # noqa: RUF012

    def generate(self, rng, split, longest=9):
        word = [random.choice("abc") for _ in range(rng.integers(3, longest + 1))]
        return word, [None, *word[:-1]]

    def corrupt(self, rng, tokens, targets, corruption):
        if tokens[0] == "c":
            return None
        tokens[-2] = "a" if tokens[-2] != "a" else "b"
        return tokens, [None, *tokens[:-1]]


def task_of(kind, **options):
    register_task("own", kind)
    return make_task(task_code.versioned(parse_task({"name": "own", **options})))


def unchecked(kind):
    register_task("own", kind)
    return make_task(parse_task({"name": "own"}))


def generating_with(function, **members):
    members = {"vocabulary": NAMES, **members}
    return type("Own", (Task,), {"generate": lambda self, rng, split: function(rng), **members})


@pytest.fixture(autouse=True)
def short_survey(monkeypatch):
    monkeypatch.setattr(generating, "SURVEY_BATCHES", 3)


@pytest.mark.parametrize(
    "given",
    [
        ([0, 1, 2], [-1, -1, 3]),
        (["a", "b", "c"], [None, None, "yes"]),
        ("abc", "yes"),
        ("a b c", 3),
        (np.arange(3), np.array([-100, -100, 3])),
        (np.arange(3.0), np.int64(3)),
        (np.array(list("abc")), ["yes"]),
        ([np.array(0), np.int8(1), "c"], (None, -100, np.array(3))),
        (np.array([[0, 1, 2]] * 5), np.array([3] * 5)),
        ([[0, 1, 2]] * 2, [[-100, -100, 3]] * 2),
        ("abc", {"answers": [None, None, "yes"]}),
    ],
)
def test_each_way_to_write_an_example_gives_the_same_row(given):
    batch = unchecked(generating_with(lambda rng: given)).examples("test", 0, 3)
    assert batch.tokens.tolist() == [[0, 1, 2]] * 3 and batch.targets.tolist() == [[-1, -1, 3]] * 3


def test_padding_is_not_scored_nor_counted_in_the_floor():
    task = task_of(Previous)
    batch = task.examples("test", 0, 256)
    assert set(batch.length) == set(range(3, 10)) and batch.tokens.shape == (256, 9)
    for tokens, length, _, targets, supervised, scored in zip(*batch[:6], strict=True):
        assert targets[scored].tolist() == tokens[: length - 1].tolist()
        assert np.flatnonzero(supervised).tolist() == list(range(1, length))
    assert task.floor("test") == pytest.approx(1 / 3, abs=0.01) and not task.warnings


def test_pairs_end_at_each_rows_own_last_answer():
    pairs = draw_pairs(task_of(Previous), "test", "second_last", 0, seed=0, count=64)
    clean, corrupted = pairs.clean, pairs.corrupted
    assert len(set(clean.length)) > 3 and 2 not in clean.tokens[:, 0]
    for row, length in enumerate(clean.length):
        assert np.flatnonzero(clean.tokens[row] != corrupted.tokens[row]).tolist() == [length - 2]
        assert clean.positions[row, 0] == length - 1
        assert corrupted.targets[row, 0] == corrupted.tokens[row, length - 2]
        assert (pairs.roles[row] >= 0).sum() == length and (pairs.records[row, length:] < 0).all()


def test_a_long_tail_gets_room_and_a_longer_row_is_refused_and_never_cut():
    task = task_of(generating_with(lambda rng: ([0] * rng.geometric(0.3), "yes")))
    assert "padded to" in task.warnings[0]
    assert (1 - 0.3) ** task.sequence_length("train") < 1e-7  # The chance of a longer row.

    lengths = [4]
    task = task_of(generating_with(lambda rng: (rng.integers(3, size=lengths[-1]), "yes")))
    assert task.sequence_length("train") == 4
    lengths.append(5)
    with pytest.raises(InputError, match=r"row of 5 tokens.*expect 4; define sequence_length"):
        task.generated_batch(32, 0, 0)


def test_a_generator_that_changes_only_after_many_calls_is_stopped():
    letters = [2]
    task = task_of(generating_with(lambda rng: (rng.integers(letters[-1], size=4), "yes")))
    task.generated_batch(2, 0, 499)
    letters.append(3)
    with pytest.raises(InputError, match="given the same `rng`"):
        task.generated_batch(2, 0, 999)


def test_a_large_vocabulary_has_logits_only_where_a_row_asks():
    def recall(rng):
        tokens, targets = rng.integers(1000, size=12), np.full(12, -100)
        at = rng.choice(np.arange(1, 12), 2, replace=False)
        targets[at] = tokens[at - 1]
        return tokens, targets, {"place": np.arange(12)}

    kind = generating_with(recall, vocabulary=range(1000), breakdown=("place",))
    batch = task_of(kind).examples("test", 0, 16)
    assert batch.targets.shape == (16, 2) and batch.scored.all()
    assert (np.take_along_axis(batch.tokens, batch.positions - 1, 1) == batch.targets).all()
    assert (batch.hidden["feature"]["place"] == batch.positions).all()


def test_a_sorted_batch_is_shuffled_before_a_part_of_it_is_used():
    def sorted_by_label(rng):
        return rng.integers(3, size=(256, 4)), np.repeat([3, 4], 128)

    batch = unchecked(generating_with(sorted_by_label)).generated_batch(64, 0, 0)
    assert 16 < (batch.targets[:, -1] == 3).sum() < 48


class Published(Task):
    """It keeps generators of its own, and draws a table as it starts."""

    def __init__(self, length=6, seed=0):
        self.vocabulary = range(10)
        self.size, self.rng = length, np.random.RandomState(seed)
        self.table = np.random.permutation(10)

    def generate(self, rng, split, seed, repeats=1):
        sources = [
            self.rng.randint(10, size=self.size),
            MODULE_RNG.integers(10, size=self.size),
            np.random.randint(10, size=self.size),
            [random.randrange(10) for _ in range(self.size)],
            np.random.RandomState(seed).randint(10, size=self.size),
        ]
        tokens = np.tile(np.concatenate(sources), repeats)
        return tokens, self.table[np.roll(tokens, 1)]


def test_every_source_of_chance_follows_the_seed_and_the_step_alone():
    task = task_of(Published, length=8, repeats=2)
    assert dict(task.config.options) == {"length": 8, "repeats": 2, "seed": 0}
    first = task.generated_batch(16, 0, 5)
    assert first.tokens.shape == (16, 80)

    np.random.seed(1), random.seed(1)
    anew = type(task)(Published(length=8, repeats=2), task.config)
    other_step, other_seed = anew.generated_batch(16, 0, 6), anew.generated_batch(16, 1, 5)
    np.testing.assert_array_equal(anew.generated_batch(16, 0, 5).targets, first.targets)
    assert np.random.rand() == np.random.RandomState(1).rand()
    assert random.random() == random.Random(1).random()

    batches = np.concatenate([batch.tokens[:, :40] for batch in (first, other_step, other_seed)])
    assert len(np.unique(batches.reshape(-1, 8), axis=0)) == 3 * 16 * 5


def test_batches_that_are_no_longer_kept_are_drawn_again(monkeypatch):
    monkeypatch.setattr(generated, "_BYTES_KEPT", 5000)
    monkeypatch.setattr(generated, "_recent", generated._Recent())
    task = unchecked(Previous)
    first, again = ([task.generated_batch(8, 0, step).tokens for step in range(9)] for _ in "12")
    np.testing.assert_array_equal(first, again)
    assert len(generated._recent.batches) < 9


def test_training_on_a_ladder_mixes_the_rungs_so_far():
    class Growing(Task):
        vocabulary = NAMES

        def generate(self, rng, split, length=8):
            return rng.integers(3, size=length), "yes"

        def ladder(self):
            return Ladder("tokens", {n: dataclasses.replace(self, length=n) for n in (2, 4, 8)})

    rungs = task_of(Growing).rung_tasks
    assert rungs[0].generated_batch(8, 0, 0).tokens.shape == (8, 2)
    lengths = rungs[2].generated_batch(2000, 0, 0).length
    assert np.bincount(lengths)[[2, 4, 8]] / 2000 == pytest.approx([0.25, 0.25, 0.5], abs=0.04)


def seeding_itself(rng):
    np.random.seed(0)
    return np.random.randint(3, size=(4, 6)), [3, 4, 3, 4]


CALLS = itertools.count()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda rng: (np.random.default_rng().integers(3, size=9), 3), "given the same `rng`"),
        (lambda rng: ([next(CALLS) % 5, rng.integers(3)], 3), "given the same `rng`"),
        (seeding_itself, "the same train tokens in every call"),
        (lambda rng: ("abd", "yes"), "gave the token 'd'; add it to the vocabulary"),
        (lambda rng: ([0, 5], 3), "gave the token 5;.* from 0 to 4"),
        (lambda rng: ([0, -1], 3), "gave the token -1"),
        (lambda rng: ([0, 1.5], 3), "gave the token 1.5"),
        (lambda rng: ([0, 1], [0, -2]), "gave the target -2"),
        (lambda rng: ("abc", "ab"), "3 tokens and 2 targets"),
        (lambda rng: (np.eye(3), np.eye(3)), "one-hot"),
        (lambda rng: ([[0, 1]] * 3, [3, 4]), "3 rows of tokens"),
        (lambda rng: ("", []), "gives no tokens"),
        (lambda rng: {"input": "abc"}, r"return \(tokens, targets\)"),
        (lambda rng: ("abc", 3, {"kind": "easy"}), "feature kind='easy'"),
    ],
)
def test_a_generator_that_would_mislead_is_refused(function, message):
    with pytest.raises(InputError, match=message):
        task_of(generating_with(function))


@pytest.mark.parametrize(
    ("base", "members", "message"),
    [
        (Task, {"generate": lambda self, rng: None}, r"generate\(self, rng, split\)"),
        (Task, {"generate": lambda self, rng, split, n: None}, "parameter n of its generate"),
        (Previous, {"__init__": lambda self, n: None}, "parameter n of its __init__"),
        (Previous, {"sample_with_hints": lambda self, key, rate: None}, "goes with sample"),
        (Previous, {"sequence_length": lambda self, split: 8}, "9 tokens, where its sequence_le"),
        (Previous, {"corrupt": lambda *_: ("ab", "ab")}, "keep the length"),
        (Copy, {"generate": lambda self, rng, split: None}, "its generate would not run"),
    ],
)
def test_a_class_that_would_mislead_is_refused(base, members, message):
    with pytest.raises(InputError, match=message):
        task_of(type("Own", (base,), {"vocabulary": NAMES, **members}))


def test_beside_sample_the_name_generate_is_the_authors():
    members = {"sample": Copy.sample, "__annotations__": {"generate": bool}, "generate": True}
    task = unchecked(type("Own", (Copy,), members))
    assert task.config.generate is True and not task.is_generated


@pytest.mark.slow
def test_the_order_of_a_set_of_strings_is_refused_and_a_sorted_one_is_not():
    def drawing(order):
        return generating_with(lambda rng: (rng.choice(order(set(NAMES)), 6), "yes"))

    with pytest.raises(InputError, match="other rows in another process"):
        task_of(drawing(list))
    task_of(drawing(sorted))


def test_an_error_shows_the_users_line_alone():
    with pytest.raises(ValueError, match="low >= high") as raised:
        task_of(generating_with(lambda rng: rng.integers(3, 2)))
    text = traceback_text(raised.value)
    assert "rng.integers(3, 2)" in text and "generating.py" not in text and "pyx" not in text


SOURCE = '''
RARE = 1e-9
LETTERS = ["a", "b"]

def letter(rng):
    """A helper."""
    if rng.random() < RARE:
        return "c"
    return LETTERS[rng.integers(2)]

class Own(Task):
    vocabulary = ("a", "b", "c")
    corruptions = {"first": "The first letter changes"}

    def generate(self, rng, split):
        word = [letter(rng) for _ in range(6)]
        return word, word[0]

    def corrupt(self, rng, tokens, targets, corruption):
        return ["c", *tokens[1:]], "c"
'''


@pytest.mark.parametrize(
    ("old", "new", "is_kept"),
    [
        ('"""A helper."""', "# No docstring.\n", (True, True)),
        ("word", "letters", (True, True)),
        ("[letter(rng) for", "[\n letter(rng)\n for", (True, True)),
        ('["c", *tokens[1:]]', '["c", "c", *tokens[2:]]', (True, False)),
        ("1e-9", "2e-9", (False, False)),
        ("< RARE", "<= RARE", (False, False)),
        ('        return "c"', '        return "a"', (False, False)),
        ('["a", "b"]', '["b", "a"]', (False, False)),
    ],
)
def test_an_edit_is_noticed_even_in_a_branch_that_never_ran(old, new, is_kept):
    def hashes(source):
        scope = {"Task": Task, "__name__": __name__}
        exec(compile(source, "/home/someone/own.py", "exec"), scope)
        config = task_of(scope["Own"]).config
        return config.source, config.analysis_source

    assert old in SOURCE
    pairs = zip(hashes(SOURCE), hashes(SOURCE.replace(old, new)), strict=True)
    assert tuple(before == after for before, after in pairs) == is_kept
