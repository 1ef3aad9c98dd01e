"""The rungs of a ladder, read from their tokens alone."""

import collections
from functools import partial

import jax
import numpy as np
import pytest

from atrpp_jax import InputError
from atrpp_jax.running.resolve.cautions import cautions
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.tasks.registry import traits_of
from tests import builders, solver

pytestmark = pytest.mark.slow

CYCLES = {"name": "pointer_chasing", "num_keys": 6, "num_types": 4, "queries": 4}
BOTH = {"rung_records": (6, 6, 9, 14), "rung_hops": (1, 2, 2, 3)}
TREES = {"max_nodes": 16, "num_keys": 32, "rung_records": (8, 16), "rung_hops": (1, 3)}


def training_rows(task, count):
    for batch in task.plain_batches("train", 0, count):
        for tokens, targets in solver.rows(task, batch):
            reading = solver.read(tokens)
            assert reading.answers == targets
            yield reading


def test_each_rung_is_tested_at_its_own_size_and_hops_with_the_ladders_vocabulary():
    task = builders.task(**CYCLES, **BOTH)
    for rung, records, hops in zip(task.rung_tasks, *BOTH.values(), strict=True):
        assert rung.token_names() == task.token_names()
        for tokens, targets in solver.rows(task, rung.examples("test", 0, 32)):
            reading = solver.read(tokens)
            assert reading.answers == targets and reading.queries[0][1] == hops
            assert sorted(map(int, reading.type)) == list(range(records))


@pytest.mark.parametrize("fields", [CYCLES | BOTH, TREES], ids=["cycles", "trees"])
def test_a_ladder_changes_no_pair_of_the_task_itself(fields):
    def pairs(task):
        keys = jax.random.split(jax.random.key(0), 16)
        batch, names = task.pair_batch(keys, "test", "pointer", 1), np.array(task.token_names())
        return [names[rows.tokens].tolist() for rows in (batch.clean, batch.corrupted)]

    plain = {name: value for name, value in fields.items() if not name.startswith("rung_")}
    assert pairs(builders.task(**fields)) == pairs(builders.task(**plain))


def test_training_mixes_the_rungs_below_and_gives_the_newest_half():
    readings = list(training_rows(builders.task(**CYCLES, **BOTH).rung_tasks[-1], 2048))
    hops_by_size = collections.defaultdict(list)
    for reading in readings:
        size = len(reading.type)
        assert sorted(map(int, reading.type)) == list(range(size))
        assert len(set(reading.path(size, "0"))) == size, "they form one cycle"
        hops_by_size[size].append([hops for _, hops, _ in reading.queries])
    sizes = {size: len(rows) / 2048 for size, rows in hops_by_size.items()}
    assert sizes == pytest.approx({6: 0.25, 9: 0.25, 14: 0.5}, abs=0.035)
    wanted = {6: [0, 0.5, 0.5], 9: [0, 0.5, 0.5], 14: [0, 0.25, 0.25, 0.5]}
    for size, rows in hops_by_size.items():
        shares = np.bincount(np.ravel(rows)) / np.size(rows)
        assert shares == pytest.approx(wanted[size], abs=0.025)


@partial(jax.jit, static_argnums=0)
def cut_batch(task, share):
    keys = jax.random.split(jax.random.key(0), 1024)
    return jax.vmap(lambda key: task.training_example(key, 0.0, {"cut_share": share}))(keys)


@pytest.mark.parametrize(
    ("share", "types", "expected"), [(0.0, 4, 0.0), (0.4, 4, 0.4), (0.4, 9, 0.2)]
)
def test_some_training_cycles_are_cut_open_and_have_true_answers(share, types, expected):
    # A chain of 9 records has only 8 parents, so with 9 types that half of the documents is whole.
    fields = {**CYCLES, "num_keys": 9, "num_types": types, "active_types": types}
    task = builders.task(**fields, rung_records=(9, 14)).rung_tasks[-1]
    answers = {0: [], 1: []}  # By the number of roots.
    for tokens, targets in solver.rows(task, jax.device_get(cut_batch(task, share))):
        reading = solver.read(tokens)
        assert reading.answers == targets
        assert len(set(reading.parent.values())) == len(reading.type), "no two share a parent"
        answers[list(reading.parent.values()).count("ROOT")].append(list(targets.values()))
    assert len(answers[1]) / 1024 == pytest.approx(expected, abs=0.04 if share else 0)
    assert "NULL" not in np.ravel(answers[0])
    if share:
        assert np.mean(np.ravel(answers[1]) == "NULL") == pytest.approx(0.2, abs=0.03)


def test_the_cut_is_an_aid_for_cycles_alone():
    def aids(task):
        (trial,) = resolve({"task": {**task, "cut_share": 0.5}})
        return trial.train.curriculum.in_words(trial.task, traits_of(trial.assembly.task), 1)

    assert "50% cut cycles" in aids(CYCLES)
    with pytest.warns(UserWarning, match="cut_share=0.5 changes nothing with task.pointers"):
        assert "50% cut cycles" not in aids({**CYCLES, "pointers": "function"})


def test_a_lower_rung_of_trees_keeps_its_sizes_keys_and_floor_inside_a_higher_one():
    lower, upper = builders.task(**TREES).rung_tasks
    alone = {len(reading.type) for reading in training_rows(lower, 256)}
    readings = list(training_rows(upper, 1024))
    assert all(reading.is_tree for reading in readings)
    small = [reading for reading in readings if len(reading.type) <= 8]
    assert {len(reading.type) for reading in small} == alone
    assert {int(key) for reading in small for key in reading.type} == set(range(11))
    assert {hops for reading in small for _, hops, _ in reading.queries} == {1}
    assert {int(key) for reading in readings for key in reading.type} == set(range(32))
    for reading in small:
        answers = {reading.answer(1, key) for key in reading.type}
        assert len(answers - {"NULL"}) == 4, "every active type can be the answer"


def test_memory_tokens_are_on_every_rung():
    task = builders.assembled({**CYCLES, **BOTH}, memory={"tokens": 2}).task
    for rung in task.rung_tasks:
        tokens = jax.device_get(rung.examples("test", 0, 1).tokens)[0]
        assert [task.token_name(token) for token in tokens[:2]] == ["MEM:0", "MEM:1"]


@pytest.mark.parametrize(
    ("fields", "unit", "levels"),
    [
        ({"rung_records": (6, 12)}, "records", [6, 12]),
        ({"rung_records": 12}, "records", [12]),
        ({"rung_hops": (1, 3)}, "hops", [1, 3]),
        ({"rung_records": (9, 9), "rung_hops": (1, 3)}, "hops", [1, 3]),
        ({"rung_records": (6, 9), "rung_hops": (1, 3)}, "hops", [1, 3]),
        (BOTH, "rungs", [1, 2, 3, 4]),
    ],
)
def test_a_ladder_is_measured_in_whatever_rises(fields, unit, levels):
    ladder = builders.task(**CYCLES, **fields).ladder
    assert (ladder.unit, [rung.level for rung in ladder.rungs]) == (unit, levels)


@pytest.mark.parametrize(
    ("fields", "train", "message"),
    [
        ({"rung_records": (12, 6)}, {}, "task.rung_records=.*rising order"),
        ({"rung_hops": (1, 1)}, {}, "task.rung_hops=.*no rung twice"),
        ({"rung_records": (6, 9), "rung_hops": (2, 1)}, {}, "task.rung_hops=.*rising order"),
        ({"rung_records": (6, 9), "rung_hops": 1}, {}, "a count for each"),
        ({"rung_hops": (1, 6)}, {}, "no rung can have 6 records and 6 hops"),
        ({"rung_records": range(6, 60)}, {}, "at most 32 rungs"),
        ({"rung_hops": (2, 3)}, {}, r"task.hops=.*train only \[2, 3\]"),
        ({"hops": (1, 2), "rung_records": (6, 9)}, {}, r"task.hops=.*train only \[2\]"),
        ({"rung_records": (4, 5)}, {}, "up to 6 records; add a rung"),
        ({"rung_hops": 1}, {"data_dir": "data"}, "has this task, with its rungs"),
        ({"rung_hops": 1}, {"token_budget": 100}, "one step reads 992 tokens"),
    ],
)
def test_a_ladder_that_cannot_be_climbed_is_refused(fields, train, message):
    with pytest.raises(InputError, match=message):
        resolve({"task": {**CYCLES, **fields}, "train": train})


def climbing(**fields):
    (trial,) = resolve({"task": fields, "train": {"climb": True}})
    return trial


def test_a_climb_is_the_same_trial_as_its_rungs_written_out():
    fields = {"max_nodes": 32, "num_keys": 40, "hops": (1, 2, 3, 4)}
    rungs = {"rung_records": (7, 9, 11, 13, 16, 19, 22, 27, 32), "rung_hops": (1, 2, 3, *[4] * 6)}
    assert climbing(**fields) == resolve({"task": fields | rungs})[0]
    assert climbing(**CYCLES, **BOTH) == resolve({"task": CYCLES | BOTH})[0]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"max_nodes": 128, "num_keys": 128, "hops": tuple(range(1, 9))},
        {"max_nodes": 24, "num_keys": 24, "hops": (0, 3), "min_distance": 8},
        {"max_nodes": 20, "min_nodes": 20, "num_keys": 30, "grammar": "deep", "active_types": 2},
        {**CYCLES, "hops": (2, 5)},
        {**CYCLES, "num_keys": 12, "active_types": 2},
        {**CYCLES, "num_keys": 1024, "hops": tuple(range(1, 21))},
    ],
)
def test_a_climb_ends_on_the_task_itself(fields):
    task, top = builders.task(**fields), climbing(**fields).assembly.task.rung_tasks[-1]
    assert top.token_names() == task.token_names()
    task, top = task.definition, top.definition
    assert (top.capacity("train"), top.num_keys) == (task.capacity("train"), task.num_keys)
    assert top.hops == (max(task.hops),)


@pytest.mark.parametrize("fields", [{"name": "flipflop"}, {"tool_calls": True}])
def test_a_task_without_rungs_trains_as_it_is_and_says_so(fields):
    trial = climbing(**fields)
    assert not trial.assembly.task.ladder
    assert "train.climb=True does nothing" in cautions([trial])[trial][0]
