import collections

import jax
import numpy as np
import pytest

from atrpp_jax import InputError
from atrpp_jax.tasks import sampled
from atrpp_jax.tasks.ancestry import audit
from atrpp_jax.tasks.examples import keys_from
from atrpp_jax.tasks.pairs import draw_pairs
from tests import builders
from tests.solver import rows
from tests.tasks.extended_solver import read

pytestmark = pytest.mark.slow

SIZES = {"max_nodes": 14, "num_keys": 14, "hops": (1, 2), "active_types": 2, "num_types": 4}
FORMS = {
    "pair": {"question": "pair", "active_types": 3},
    "equal": {"question": "equal"},
    "graph": {"edges": 2, "min_nodes": 14, "grammar": "deep"},
    "calls": {"tool_calls": True, "active_types": 4},
    "stack": {"tool_calls": True, "order": "parents_first"},
    "all": {"question": "equal", "edges": 3, "tool_calls": True, "hops": (1,)},
}


def task_of(form):
    return builders.task(**{**SIZES, **FORMS[form]})


def asked_often(task, hops, queries):
    """Four test documents."""
    asked = task.definition.asking("test", hops, queries=queries)
    return sampled.draw(task.definition, keys_from(0, "floor", 0)[:4], asked)


def last_question(tokens):
    reading = read(tokens)
    return reading, reading.questions[len(tokens) - 1]


@pytest.mark.parametrize("form", FORMS)
def test_a_solver_that_reads_only_tokens_gives_every_label(form):
    task = task_of(form)
    for split in {"test", "heldout_structures"} & {*task.splits}:
        for tokens, targets in rows(task, task.examples(split, 0, 128)):
            reading = read(tokens)
            assert targets == {len(tokens) - 1: reading.answers[len(tokens) - 1]}
            assert reading.is_a_call_stack or form != "stack"


def test_held_out_keys_are_in_their_split_alone_and_its_answers_are_right():
    task = builders.task(**SIZES | FORMS["all"], heldout_keys=True)
    keys = collections.defaultdict(set)
    for split in ("train", "heldout_keys"):
        for tokens, targets in rows(task, task.examples(split, 0, 128)):
            assert targets.items() <= read(tokens).answers.items()
            keys[split] |= read(tokens).edges.keys()
    assert len(keys["train"]) == len(keys["heldout_keys"]) == SIZES["num_keys"]
    assert not keys["train"] & keys["heldout_keys"]


def test_the_parts_of_a_compound_question_are_taught_only_while_hints_last():
    task, keys = task_of("pair"), keys_from(0, "parts", 0)
    draw = jax.jit(
        jax.vmap(
            lambda key, rate: task.training_example(key, rate, {"zero_hop_share": 0.5}), (0, None)
        )
    )
    hinted, plain = (jax.device_get(draw(keys, rate)) for rate in (0.4, 0.0))
    for tokens, targets in rows(task, hinted):
        assert targets == read(tokens).answers
    is_compound = plain.targets > task.config.num_types
    assert hinted.supervised.all() and (plain.supervised == is_compound).all()
    assert not (plain.scored & ~is_compound).any() and plain.scored.any()


@pytest.mark.parametrize("form", ["pair", "equal", "graph", "all"])
def test_in_each_document_every_answer_is_as_likely_as_the_floor_says(form):
    task = task_of(form)
    hops, count = task.scored_hops[-1:], 2048
    batch = asked_often(task, hops, count)
    share = task.floor("test") / (1 - task.definition.null_share)
    for targets in batch.targets:
        counts = np.array(list(collections.Counter(targets.tolist()).values()))
        assert len(counts) == round(1 / share)
        assert abs(counts / count - share).max() < 4 * (share * (1 - share) / count) ** 0.5


def test_neither_part_alone_says_whether_the_types_are_equal():
    task = task_of("equal")
    batch = asked_often(task, (2,), 2048)
    for tokens, targets in rows(task, batch):
        reading, by_part = read(tokens), collections.defaultdict(list)
        for position, answer in targets.items():
            _, parts = reading.questions[position]
            assert len({reading.path(*part)[-1] for part in parts}) == 2
            for number, (_, key) in enumerate(parts):
                by_part[number, key].append(answer == "SAME")
        for answers in by_part.values():
            assert abs(np.mean(answers) - 0.5) < 4 * 0.5 / len(answers) ** 0.5


def test_a_route_always_matters():
    task = task_of("graph")
    seen = set()
    for tokens, targets in rows(task, task.examples("test", 0, 256)):
        reading, (_, [(route, key)]) = last_question(tokens)
        seen.add(tuple(route))
        if any(route) and "NULL" not in targets.values():
            assert reading.path(route, key)[-1] != reading.path([0] * len(route), key)[-1]
    assert seen == {(0,), (1,), (0, 0), (0, 1), (1, 0), (1, 1)}


def test_the_shortcut_of_a_graph_is_what_ignoring_the_route_scores():
    task, hits = task_of("graph"), []
    for tokens, targets in rows(task, task.examples("test", 0, 1024)):
        reading, (kind, [(route, key)]) = last_question(tokens)
        hits.append(reading.answer(kind, [([0] * len(route), key)]) in targets.values())
    assert task.shortcut["accuracy"] == pytest.approx(np.mean(hits), abs=1e-4)


def test_a_pair_has_no_split_whose_answers_training_never_gives():
    assert "heldout_bindings" not in builders.task(**{**SIZES, "question": "pair"}).splits
    assert "heldout_bindings" in task_of("equal").splits


@pytest.mark.parametrize("form", FORMS)
def test_each_corruption_is_small_well_formed_and_labelled_by_role(form):
    task = task_of(form)
    hops, key_field = task.scored_hops[-1], "CALL" if task.config.tool_calls else "ID"
    edits = {"referent_document": 4 if task.config.tool_calls else 2}
    names = task.role_names(hops)
    assert ("pointer" in task.corruptions) == (form != "stack")
    for corruption in task.corruptions:
        pairs = draw_pairs(task, "test", corruption, hops, 0, 32)
        both = zip(rows(task, pairs.clean), rows(task, pairs.corrupted), pairs.roles, strict=True)
        for (clean, answer), (corrupted, new_answer), roles in both:
            (reading, (_, parts)), (after, question) = map(last_question, (clean, corrupted))
            assert answer != new_answer and [after.answer(*question)] == [*new_answer.values()]
            assert sum(map(str.__ne__, clean, corrupted)) == edits.get(corruption, 1)
            assert after.is_a_call_stack or form != "stack"

            labelled = zip(clean, roles.tolist(), strict=False)
            role_of = {token: names[role] for token, role in reversed(list(labelled))}
            path = reading.path(*parts[0])
            assert role_of[f"{key_field}:{path[0]}"] == f"referent/{key_field}"
            assert role_of[f"{key_field}:{path[-1]}"] == f"answer/{key_field}"
            for key in [key for part in parts for key in reading.path(*part)]:
                assert not role_of[f"{key_field}:{key}"].startswith("other")
            assert (
                names[roles[len(clean) - 1]].startswith("query/")
                and (roles[len(clean) :] < 0).all()
            )


@pytest.mark.parametrize("form", FORMS)
def test_the_audit_passes_but_on_a_call_stack(form):
    task = task_of(form)
    leaks = {rule.name for rule in audit.audit(task.definition, "test", 1, 0, 1024).leaks}
    if form == "stack":
        assert {f"best offset from the referent, in {x}" for x in ("calls", "returns")} <= leaks
    else:
        assert not leaks


@pytest.mark.parametrize("question", ["pair", "equal"])
def test_the_audit_finds_a_leak_planted_in_a_compound_question(question):
    random = np.random.RandomState(0)
    types, referent = random.randint(2, size=(64, 8)), random.randint(8, size=(64, 32))
    answer = np.take_along_axis(types, (referent + 3) % 8, 1)
    parent = np.tile(np.arange(8) - 1, (64, 1))
    sample = audit.Sample(np.full((64, 1), 8), parent, types, referent, answer, question)
    scores = {rule.name: rule.accuracy for rule in audit.score_shortcuts(sample, 1)}
    assert scores["best offset from the referent"] == 1 and scores["referent's own type"] < 0.7


@pytest.mark.parametrize("form", FORMS)
def test_pointer_jumping_is_exact_and_needs_every_layer(form):
    fields, task = {**SIZES, **FORMS[form]}, task_of(form)
    batches = [task.examples("test", 0, 128)]
    if form in ("all", "pair"):  # With many questions, of which earlier ones must not distract.
        batches.append(next(task.plain_batches("train", 0, 32)))

    def accuracy(batch, **circuit):
        _, model, params = builders.assembled(fields, name="pointer_jumping", circuit=circuit)
        logits = jax.jit(model.apply)({"params": params}, batch.tokens)
        given = np.take_along_axis(np.asarray(logits.argmax(-1)), batch.positions, 1)
        return (given == batch.targets)[batch.supervised].mean()

    assert all(accuracy(batch) == 1 for batch in batches)
    assert accuracy(batches[0], missing_layers=1) < 0.9


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"edges": 2, "record_form": "fused"}, "task.record_form.*task.edges=2 rules it out"),
        ({"tool_calls": True, "rung_hops": (1,)}, "task.rung_hops"),
        ({"edges": 2, "order": "parents_first"}, "task.order"),
        ({"edges": 4, "hops": (4,)}, "past 128 routes"),
        ({"question": "pair", "num_types": 100}, "task.num_types"),
        ({"question": "equal"}, "at least 9 nodes"),
        ({"edges": 3, "hops": (3,), "max_nodes": 9}, "answer on every route"),
    ],
)
def test_what_does_not_fit_is_refused(fields, message):
    with pytest.raises(InputError, match=message):
        builders.task(**fields)


def test_the_other_circuits_refuse_an_extended_form():
    with pytest.raises(InputError, match="use pointer_jumping"):
        builders.assembled({"tool_calls": True}, name="streaming_table")
