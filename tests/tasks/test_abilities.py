"""The tasks of the profile, against solvers that read token names, and against their circuits."""

import collections
import itertools
import re

import jax
import numpy as np
import pytest
from scipy import stats

from atrpp_jax import InputError
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.tasks.abilities.memory import commonest_share
from atrpp_jax.training.prediction import predictor
from tests import builders
from tests.tasks.named_rows import named, rows

MEMORY_TASKS = ("capacity", "overwrite", "length")

# Where each input moves the items from, as Liu et al. (2023) define the groups.
MOVES = {
    "C2": [(0, 1), (1, 0)],
    "S3": [(0, 1, 2), (1, 2, 0), (1, 0, 2)],
    "A5": [(0, 1, 2, 3, 4), (1, 2, 0, 3, 4), (1, 3, 2, 0, 4), (1, 4, 2, 3, 0)],
    "S5": [(0, 1, 2, 3, 4), (1, 2, 3, 4, 0), (1, 0, 2, 3, 4)],
}


def reads(tokens):
    """For each read: its position, its key, and what every key holds then."""
    held = {}
    for position, name in enumerate(tokens):
        if name.endswith("?"):
            yield position, name.removesuffix("?"), dict(held)
        elif "=" in name:
            key, value = name.split("=")
            held[key] = value


def solve_memory(tokens):
    return {position: held[key] for position, key, held in reads(tokens)}


def solve_word(group, tokens):
    start = MOVES[group][0]
    orders = list(itertools.permutations(start))
    if group == "A5":
        orders = [order for order in orders if np.linalg.det(np.eye(5)[list(order)]) > 0]
    rank = {order: str(number) for number, order in enumerate(orders)}
    moves = [MOVES[group][int(name.removeprefix("IN:"))] for name in tokens]
    states = itertools.accumulate(moves, lambda at, move: tuple(at[i] for i in move), initial=start)
    return dict(enumerate(rank[state] for state in list(states)[1:]))


def trained_rows(task, hint_rate=0.0, count=512):
    keys = jax.random.split(jax.random.key(0), count)
    return list(named(task, jax.device_get(task.training_examples(keys, hint_rate, {}))))


@pytest.mark.parametrize("name", MEMORY_TASKS)
def test_every_read_asks_for_the_latest_write_and_a_blind_guess_gets_the_floor(name):
    task = builders.task(name)
    for split in task.splits[2:]:
        right, asked = [], []
        for row in rows(task, split):
            assert row.supervised == solve_memory(row.tokens) and row.scored
            scored = [held for position, _, held in reads(row.tokens) if position in row.scored]
            counts = [collections.Counter(held.values()) for held in scored]
            right.append(sum(max(count.values()) / count.total() for count in counts))
            asked.append(len(scored))
        assert sum(right) / sum(asked) == pytest.approx(task.floor(split), abs=0.015)


@pytest.mark.parametrize(("records", "values"), [(7, 2), (6, 3), (4, 5)])
def test_the_floor_is_the_mean_over_every_row_of_values(records, values):
    expected = [
        np.mean(
            [max(map(row.count, row)) / n for row in itertools.product(range(values), repeat=n)]
        )
        for n in range(1, records + 1)
    ]
    assert commonest_share(records, values) == pytest.approx(expected, abs=1e-12)


def test_the_floor_of_the_largest_task_is_that_of_a_binomial():
    heads = np.arange(513)
    expected = stats.binom.pmf(heads, 512, 0.5) @ np.maximum(heads, 512 - heads) / 512
    assert commonest_share(512, 2)[[0, -1]] == pytest.approx([1, expected], abs=1e-9)


def test_keys_are_drawn_uniformly_without_replacement():
    task = builders.task("capacity", keys=5, pairs=3).definition
    drawn = jax.vmap(lambda key: task.distinct_keys(key, 3))(
        jax.random.split(jax.random.key(0), 6000)
    )
    counts = collections.Counter(map(tuple, np.asarray(drawn).tolist()))
    assert set(counts) == set(itertools.permutations(range(5), 3))
    assert stats.chisquare(list(counts.values())).pvalue > 0.001


def test_capacity_has_every_load_and_reads_old_and_new_records_alike():
    task = builders.task("capacity")
    places = []
    for row in rows(task):
        found = list(reads(row.tokens))
        assert [len(held) for _, _, held in found] == list(range(1, 33))
        places.append(list(found[-1][2]).index(found[-1][1]))
    assert stats.chisquare(np.bincount(places, minlength=32)).pvalue > 0.001
    examples = task.examples("test", 0, 4)
    loads = {
        part.value: examples.positions[part.members] for part in task.subsets(examples, "test")
    }
    assert loads["1"].tolist() == [1] * 4 and loads["32"].tolist() == [63] * 4


@pytest.mark.parametrize(("split", "share"), [("test", 0.4), ("dense", 0), ("sparse", 0.9)])
def test_the_tails_of_overwrite_differ_in_what_they_ignore(split, share):
    found = rows(builders.task("overwrite"), split)
    middle = [name for row in found for name in row.tokens[16:-1]]
    shares = [np.mean([bool(re.search(kind, name)) for name in middle]) for kind in ("^V", "=")]
    assert shares == pytest.approx([share, (1 - share) / 2], abs=0.015)
    assert {len(list(reads(row.tokens))[-1][2]) for row in found} == {8}
    assert min(min(row.scored) for row in found) == 16


@pytest.mark.parametrize(
    ("split", "gaps"), [("test", set(range(17))), ("gap_x4", {64}), ("gap_x16", {256})]
)
def test_the_gaps_of_length(split, gaps):
    found = rows(builders.task("length"), split)
    assert {min(row.scored) - 16 for row in found} == gaps
    assert all(name.startswith("V") for row in found for name in row.tokens[16 : min(row.scored)])


@pytest.mark.parametrize("group", MOVES)
def test_a_word_asks_for_its_products_and_the_longer_one_is_scored_on_its_last_quarter(group):
    task = builders.task("tracking", group=group)
    for row in rows(task, "length", 16):
        assert row.supervised == solve_word(group, row.tokens)
        assert list(row.scored) == list(range(96, 128))
    states = len(task.definition.machine.table)
    assert task.floor("length") == pytest.approx(1 / states, rel=0.01)


def test_the_floor_of_a_short_word_is_that_of_every_word():
    words = itertools.product(["IN:0", "IN:1", "IN:2"], repeat=4)
    by_position = zip(*(solve_word("S5", word).values() for word in words), strict=True)
    expected = np.mean([max(map(states.count, states)) / 81 for states in by_position])
    assert builders.task("tracking", group="S5", length=4).floor("test") == pytest.approx(expected)


@pytest.mark.parametrize(("hint_rate", "kept"), [(1.0, 1 / 16), (0.5, 1 / 4), (0.0, 1)])
def test_hints_thin_a_word_and_keep_its_answers_right(hint_rate, kept):
    found = trained_rows(builders.task("tracking", group="S3"), hint_rate)
    assert all(row.scored == solve_word("S3", row.tokens) for row in found)
    moving = np.mean([name != "IN:0" for row in found for name in row.tokens])
    assert moving == pytest.approx(kept * 2 / 3, rel=0.1)


@pytest.mark.parametrize("name", MEMORY_TASKS)
def test_training_and_test_share_no_row_nor_even_its_first_three_records(name):
    def first_records(found):
        return {tuple([token for token in row.tokens if "=" in token][:3]) for row in found}

    task = builders.task(name)
    tested = first_records(rows(task))
    assert len(tested) == 512 and not tested & first_records(trained_rows(task))


def test_every_group_has_one_vocabulary_and_one_shape():
    tasks = [builders.task("tracking", group=group) for group in MOVES]
    forms = {
        (*task.token_names(), task.num_answers, task.sequence_length("train")) for task in tasks
    }
    assert len(forms) == 1


@pytest.mark.parametrize(
    ("circuit", "fields"),
    [
        *(("latest_write", {"name": name}) for name in MEMORY_TASKS),
        ("streaming_table", {"name": "capacity"}),
        *(("finite_machine", {"name": "tracking", "group": group}) for group in MOVES),
    ],
)
def test_a_circuit_makes_no_error(circuit, fields):
    task, model, params = builders.assembled(fields, name=circuit)
    for split in task.shifted_splits or ["test"]:
        examples = task.examples(split, 0, 32)
        logits = predictor(model, params, False)(examples.tokens, examples.positions)
        assert (logits.argmax(-1) == examples.targets)[examples.supervised].all()


@pytest.mark.parametrize(
    ("task", "model", "message"),
    [
        ({"name": "capacity", "keys": 8}, {}, "task.keys=8: use at least task.pairs=32"),
        ({"name": "capacity", "keys": 8192}, {}, "task.keys=8192: .* at most 7709"),
        ({"name": "overwrite", "length": 4}, {}, "task.length=4: .* twice task.registers=8"),
        ({"name": "length", "keys": 4}, {}, "task.keys=4: use at least task.values=8"),
        ({"name": "tracking", "group": "S4"}, {}, "task.group='S4'"),
        ({"name": "tracking"}, {"name": "latest_write"}, "needs task.name=capacity or"),
        ({"name": "length"}, {"name": "finite_machine"}, "needs task.name=tracking"),
        (
            {"name": "length"},
            {"name": "latest_write", "circuit": {"missing_layers": 1}},
            "none to leave out",
        ),
    ],
)
def test_what_does_not_fit_is_refused(task, model, message):
    with pytest.raises(InputError, match=message):
        resolve({"task": task, "model": model})
