import collections
import itertools
from functools import partial

import jax
import numpy as np
import pytest

from atrpp_jax.tasks.ancestry.corruptions import DESCRIPTIONS as CORRUPTIONS
from atrpp_jax.tasks.ancestry.task import SPLITS
from atrpp_jax.tasks.pairs import draw_pairs
from atrpp_jax.tasks.registry import aids_of
from tests import builders, solver

TREES = {"max_nodes": 16, "num_keys": 24, "hops": (1, 2, 3)}
VARIANTS = {
    "trees": TREES,
    "parents first": {**TREES, "order": "parents_first", "grammar": "deep", "distractors": 2},
    "fused": {
        **TREES,
        "order": "yield",
        "grammar": "random:3",
        "record_form": "fused",
        "query_form": "token",
        "min_distance": 2,
    },
    "cycle": {"name": "pointer_chasing", "num_keys": 8, "hops": (1, 4)},
    "function": {"name": "pointer_chasing", "pointers": "function", "hops": (2,)},
}


def trees():
    return builders.task(**TREES)


@partial(jax.jit, static_argnums=0)
def training_batch(task, hint_rate, aids):
    keys = jax.random.split(jax.random.key(0), 512)
    return jax.vmap(lambda key: task.training_example(key, hint_rate, aids))(keys)


def trained_on(hint_rate, zero_hop_share, referent_first):
    aids = {"zero_hop_share": zero_hop_share, "referent_first": referent_first}
    return jax.device_get(training_batch(trees(), hint_rate, aids))


@pytest.fixture(scope="module")
def training():
    return {rate: trained_on(rate, 0.5, 0.0) for rate in (0.0, 1.0)}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_solver_that_reads_only_tokens_agrees_on_every_split(variant):
    task = builders.task(**VARIANTS[variant])
    for split in task.splits:
        if split == "length" and variant != "trees":  # Its sampler is one more compilation.
            continue
        for tokens, targets in solver.rows(task, task.examples(split, 0, 256)):
            reading = solver.read(tokens)
            assert reading.answers == targets
            assert reading.is_tree or not task.definition.is_acyclic


def test_the_solver_agrees_with_training_examples(training):
    for examples in training.values():
        for tokens, targets in solver.rows(trees(), examples):
            assert len(targets) == trees().config.queries
            assert solver.read(tokens).answers == targets
        assert np.array_equal(examples.scored, examples.hidden.query.hops == 3)
        assert (examples.hidden.query.hops == 0).mean() == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_corruptions_are_minimal_well_formed_and_change_the_answer(variant, corruption):
    task = builders.task(**VARIANTS[variant])
    splits = task.splits if variant == "trees" else ["test"]
    for split, hops in itertools.product(splits, task.scored_hops):
        pairs = draw_pairs(task, split, corruption, hops, 0, 48)
        assert len(pairs.stage) == 48
        for (clean, answer), (edited, changed) in zip(
            solver.rows(task, pairs.clean), solver.rows(task, pairs.corrupted), strict=True
        ):
            reading = solver.read(edited)
            assert solver.read(clean).answers == answer != changed == reading.answers
            assert "NULL" not in [*answer.values(), *changed.values()]
            edits = [
                (position > clean.index("EOS"), old.partition(":")[0])
                for position, pair in enumerate(zip(clean, edited, strict=True))
                for old, new in zip(*(token.split("+") for token in pair), strict=True)
                if old != new
            ]
            assert edits == EDITS[corruption]
            assert reading.is_tree or not task.definition.is_acyclic
            assert parents_come_first(reading) or not task.definition.parents_first


EDITS = {
    "referent_query": [(True, "ID")],
    "referent_document": [(False, "ID"), (False, "ID")],
    "pointer": [(False, "PAR")],
    "head_type": [(False, "T")],
}


def parents_come_first(reading):
    order = ["ROOT", *reading.parent]
    return all(order.index(parent) < order.index(key) for key, parent in reading.parent.items())


def test_roles_name_the_records_that_the_solver_visits():
    pairs = draw_pairs(trees(), "test", "pointer", 2, 0, 48)
    for (tokens, _), roles in zip(solver.rows(trees(), pairs.clean), pairs.roles, strict=True):
        reading = solver.read(tokens)
        named = {
            trees().role_names(2)[role]: token for token, role in zip(tokens, roles, strict=False)
        }
        path = [f"ID:{key}" for key in reading.path(*reading.queries[0][1:])]
        assert [named["referent/ID"], named["hop 1/ID"], named["answer/ID"]] == path
        assert (named["query/EOS"], named["query/ID"]) == ("EOS", path[0])


def test_held_out_bindings_are_in_every_test_document_and_no_training_one(training):
    def edges(reading):
        pairs = [(key, parent) for key, parent in reading.parent.items() if parent != "ROOT"]
        return {(reading.type[key], reading.type[parent]) for key, parent in pairs}

    trained = [
        reading for batch in training.values() for reading in solver.readings(trees(), batch)
    ]
    seen = set().union(*map(edges, trained))
    assert len({child for child, _ in seen}) == trees().config.num_types
    for reading in solver.readings(trees(), trees().examples("heldout_bindings", 0, 256)):
        distinct = {edge for edge in edges(reading) if edge[0] != edge[1]}
        assert distinct and not distinct & seen


def test_held_out_structures_are_on_the_queried_path_and_in_no_training_tree(training):
    def held_out(reading, key):
        return reading.is_only_child(key) and reading.is_only_child(reading.parent[key])

    for batch in training.values():
        for reading in solver.readings(trees(), batch):
            assert not any(held_out(reading, key) for key in reading.parent)
    for reading in solver.readings(trees(), trees().examples("heldout_structures", 0, 256)):
        path = reading.path(*reading.queries[0][1:])
        assert path[-1] == "ROOT" or any(held_out(reading, key) for key in path[:-1])


@pytest.mark.parametrize(
    "fields",
    [
        {"num_keys": 12},
        {"name": "pointer_chasing", "num_keys": 6, "record_form": "fused", "rung_records": (6, 9)},
    ],
    ids=["trees", "a ladder of cycles"],
)
def test_held_out_keys_are_in_their_split_alone_and_its_answers_are_right(fields):
    task = builders.task(**fields, heldout_keys=True)

    def keys_in(examples):
        return {key for reading in solver.readings(task, examples) for key in reading.type}

    top = task.rung_tasks[-1] if task.rung_tasks else task
    aids = dict.fromkeys(aids_of(task.config), 0.5)
    trained = keys_in(jax.device_get(training_batch(top, 0.5, aids)))
    examples = task.examples("heldout_keys", 0, 256)
    assert len(keys_in(examples)) == fields["num_keys"] and not keys_in(examples) & trained
    for tokens, targets in solver.rows(task, examples):
        assert solver.read(tokens).answers == targets
    assert "heldout_keys" not in builders.task(**fields).splits


def test_the_length_split_is_longer_and_uses_trained_keys(training):
    trained = solver.readings(trees(), training[0.0])
    long = solver.readings(trees(), trees().examples("length", 0, 256))
    assert (
        max(len(reading.type) for reading in trained)
        == 16
        < min(len(reading.type) for reading in long)
    )
    assert set().union(*(reading.type for reading in long)) <= set().union(
        *(e.type for e in trained)
    )


@pytest.mark.parametrize("split", SPLITS)
def test_types_are_ambiguous_and_null_comes_at_its_rate(split):
    readings = solver.readings(trees(), trees().examples(split, 0, 1024))
    for reading in readings:
        counts = collections.Counter(reading.type.values()).values()
        assert len(counts) == 4 and max(counts) - min(counts) <= 1
    nulls = [list(reading.answers.values()) == ["NULL"] for reading in readings]
    assert np.mean(nulls) == pytest.approx(0.1, abs=0.03)


def test_hints_change_the_keys_and_nothing_else(training):
    plain, hinted = (training[rate].hidden.tree for rate in (0.0, 1.0))
    real = np.arange(16) < plain.size[:, None]
    assert (hinted.key % 4 == hinted.type % 4)[real].all()
    assert (plain.key % 4 == plain.type % 4)[real].mean() == pytest.approx(0.25, abs=0.02)
    assert np.array_equal(plain.parent, hinted.parent)
    assert np.array_equal(training[0.0].targets, training[1.0].targets)


@pytest.mark.parametrize(("hint_rate", "least", "most"), [(0.1, 0.05, 0.25), (0.0, 0.4, 0.6)])
def test_while_hints_last_an_aid_makes_queries_with_the_ancestor_first_rarer(
    hint_rate, least, most
):
    ancestor_first = []
    for reading in solver.readings(trees(), trained_on(hint_rate, 0.0, 0.9)):
        order = list(reading.parent)
        paths = [reading.path(hops, key) for _, hops, key in reading.queries]
        ancestor_first += [order.index(p[-1]) < order.index(p[0]) for p in paths if p[-1] != "ROOT"]
    assert least < np.mean(ancestor_first) < most


def test_the_yield_order_keeps_each_subtree_together_and_the_distance():
    task = builders.task(**VARIANTS["fused"])
    for reading in solver.readings(task, task.examples("test", 0, 128)):
        order = list(reading.parent)
        for key in order:
            span = [at for at, other in enumerate(order) if key in reading.path(99, other)]
            assert span == list(range(span[0], span[-1] + 1))
        path = reading.path(*reading.queries[0][1:])
        assert path[-1] == "ROOT" or abs(order.index(path[0]) - order.index(path[-1])) >= 2


def test_pointer_chasing_is_one_cycle_through_every_key():
    task = builders.task(**VARIANTS["cycle"])
    for reading in solver.readings(task, task.examples("test", 0, 128)):
        assert len(set(reading.path(7, "0"))) == 8 and reading.path(8, "0")[-1] == "0"


def test_an_example_depends_on_its_seed_split_and_index_alone():
    many = trees().examples("test", 5, 200).tokens
    assert np.array_equal(trees().examples("test", 5, 3).tokens, many[:3])
    others = [trees().examples(*stream, 200).tokens for stream in (("test", 6), ("validation", 5))]
    assert len(np.unique(np.concatenate([many, *others]), axis=0)) == 600


def test_each_subset_floor_is_what_the_best_blind_guess_scores():
    examples = trees().examples("test", 0, 1024)
    subsets = {subset[:2]: subset for subset in trees().subsets(examples, "test")}
    first, readings = subsets["direction", "ancestor first"], solver.readings(trees(), examples)
    hits = []
    for reading, member, chances in zip(
        readings, first.members[:, 0], examples.hidden.query.chances[:, 0], strict=True
    ):
        order, (position, hops, referent) = list(reading.parent), reading.queries[0]
        ends = {key: reading.path(hops, key)[-1] for key in order}
        inside = [key for key in order if ends[key] in order[: order.index(key)]]
        assert member == (referent in inside)
        votes = collections.Counter()
        for key in inside:
            votes[reading.answer(hops, key)] += chances[order.index(key)]
        if member:
            hits.append(votes.most_common(1)[0][0] == reading.answers[position])
    assert 0.3 < first.floor == pytest.approx(np.mean(hits), abs=0.06)
