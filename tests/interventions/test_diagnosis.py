"""The diagnosis of circuits whose fault is known."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict
from hypothesis import given
from hypothesis import strategies as st

import atrpp_jax
from atrpp_jax.analysis.diagnosis_text import sentence
from atrpp_jax.interventions.diagnosis import edits, shares
from atrpp_jax.interventions.diagnosis.cases import Cases, draw_cases
from atrpp_jax.interventions.diagnosis.curve import Curve, still_learning
from atrpp_jax.interventions.diagnosis.edited_model import EditedModel, Rows
from atrpp_jax.interventions.diagnosis.measuring import measure_diagnosis
from atrpp_jax.interventions.diagnosis.reading import Diagnosis, Failure
from atrpp_jax.interventions.diagnosis.repairs import try_repairs
from atrpp_jax.interventions.diagnosis.softmaxes import softmaxes
from atrpp_jax.models.backbone import Backbone
from atrpp_jax.models.mixer import NamedMixer
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.tasks.algorithm import run_machine
from atrpp_jax.tasks.config import EvalConfig
from atrpp_jax.training.evaluation import evaluate
from atrpp_jax.training.prediction import predictor
from atrpp_jax.training.solved import first_failed_rung, scores_of, why_unsolved
from experiments.configs import diagnoses
from tests import builders, solver

EXAMPLES = EvalConfig(examples=256)
POINTERS = {"name": "pointer_chasing", "record_form": "fused", "query_form": "token"}
POINTERS |= {"num_keys": 24, "num_types": 64, "active_types": 8}


def diagnosed(task, model, params):
    """The diagnosis, and its `tracks`."""
    evaluation = evaluate(task, predictor(model, params), EXAMPLES)
    found = Diagnosis(measure_diagnosis(task, model, params, evaluation, EXAMPLES, 2.0))
    return found, found.tracks(lambda split: not why_unsolved(scores_of(evaluation, split))).value


def circuit(label):
    (trial,) = resolve({"sweep": [diagnoses.CIRCUITS[label]]})
    return trial.assembly


def guessing(task):
    """A `predict` that always gives the answer 0."""
    return lambda tokens, positions: np.zeros((*positions.shape, task.num_answers))


@pytest.mark.parametrize("label", list(diagnoses.CIRCUITS)[:6])
def test_a_broken_circuit_gets_its_fault_and_the_control_mends_nothing(label):
    failure, *_ = diagnosed(*circuit(label))[0].failures
    assert failure.value == label.split(",")[0]
    assert failure.named["share"] > 0.75 and failure.named["control"] < 0.15
    assert failure.named["low"] <= failure.named["share"] <= failure.named["high"] <= 1


def test_a_circuit_with_two_faults_has_the_share_of_each():
    """It sees the last 8 of 12 records, and lacks its second hop. A plain loop sorts its errors."""
    fields = {**POINTERS, "num_keys": 12, "queries": 24, "hops": (1, 2)}
    weakened = {"name": "short_sighted", "circuit": {"missing_layers": 1}}
    task, model, params = builders.assembled(fields, **weakened)
    cases = draw_cases(task, "test", predictor(model, params), EvalConfig(examples=1024))
    found = {x["repair"]: x for x in try_repairs(EditedModel(model, params, 2.0), cases, bool)}

    paths = [case.needed.path for case in cases.each[: cases.is_wrong.sum()]]
    too_far = np.mean([len(path) == 2 for path in paths])
    lacks_only_the_hop = np.mean([len(path) == 3 and min(path[1:]) >= 4 for path in paths])
    assert model.config.radius == 9 and min(too_far, lacks_only_the_hop) > 0.2
    assert found["forgets"]["share"] == pytest.approx(too_far, abs=0.06)
    assert found["hop 2"]["share"] == pytest.approx(lacks_only_the_hop, abs=0.06)
    assert abs(found["interference"]["share"]) < 0.02


def test_an_untrained_model_is_unexplained():
    task, model, _ = builders.assembled(POINTERS, name="transformer", layers=1, width=16)
    params = jax.jit(model.init)(jax.random.key(0), np.zeros((1, 2), np.int32))["params"]
    (failure,) = diagnosed(task, model, params)[0].failures
    assert failure.value == "unexplained" and "no repair clearly mends half" in sentence(failure)
    assert len(failure.repairs) == 5 and all(x["share"] < 0.1 for x in failure.repairs)


@pytest.mark.parametrize("rule", ["the last record", "any record that is left"])
def test_a_guess_that_ignores_the_query_is_not_mended(rule):
    """Each repair makes the right record stand out, so without a decoy both would score 1."""
    task, random = builders.task("recall", pairs=12), np.random.RandomState(0)

    def answers(tokens, is_blank):
        left = ~is_blank[:, 1:-2:2] * (
            np.arange(1, 13) if "last" in rule else random.rand(len(tokens), 12)
        )
        return tokens[np.arange(len(tokens)), 1 + 2 * left.argmax(-1)]

    def predict(tokens, positions):
        return np.eye(task.num_answers)[answers(tokens, np.zeros(tokens.shape, bool))][:, None]

    cases = draw_cases(task, "test", predict, EvalConfig())
    moved = np.stack([edits.moved(case, n % 2 == 0) for n, case in enumerate(cases.each)])
    blanks = np.stack([edits.blanks(case, 0) for case in cases.each])
    tokens = np.stack([case.tokens for case in cases.each])
    repaired = answers(moved, 0 * blanks > 0) if "last" in rule else answers(tokens, blanks)
    assert shares.fall_in_errors(cases, repaired) > 0.35
    low, high = shares.share_interval(cases, repaired)
    assert low < 0 < high < 0.2


@given(st.floats(0, 1), st.floats(0, 0.1), st.integers(1, 9))
def test_the_share_is_the_net_fall_in_all_the_splits_errors(mends, breaks, right_per_wrong):
    wrong, right = np.arange(200) < 100, np.zeros(200, int)
    weight = np.where(wrong, 1.0, right_per_wrong)
    cases = Cases([], right, wrong.astype(int), np.full(200, -2), weight)
    after = np.r_[np.arange(100) >= 100 * mends, np.arange(100) < 100 * breaks].astype(int)
    expected = 1 - (after[:100].sum() + right_per_wrong * after[100:].sum()) / 100
    low, high = shares.share_interval(cases, after)
    assert shares.share(cases, after) == pytest.approx(expected) and low < high
    assert low - 1e-9 <= expected <= high + 1e-9


@pytest.mark.parametrize(
    "fields",
    [
        {"name": "atrpp", "grammar": "deep", "hops": (1, 2), "distractors": 1},
        {"name": "atrpp", "memory": {"tokens": 2, "where": "between"}},
    ],
    ids=["plain", "memory tokens"],
)
def test_a_moved_or_handed_on_row_has_the_same_answer_for_a_token_only_solver(fields):
    fields = dict(fields)
    task = builders.assembled(fields, memory=fields.pop("memory", {})).task
    cases = draw_cases(task, "test", guessing(task), EvalConfig(examples=64))
    changed = 0
    for case, right in zip(cases.each, cases.right, strict=True):
        for tokens in (edits.moved(case, True), edits.handed_on(case, 0), edits.handed_on(case, 1)):
            names = [task.token_name(token) for token in tokens[: case.position + 1]]
            (answer,) = solver.read([x for x in names if "MEM" not in x]).answers.values()
            assert answer == task.token_name(right)
            changed += (tokens != case.tokens).any()
    assert changed > len(cases.each)


@pytest.mark.parametrize(
    "fields",
    [
        {"name": "overwrite", "keys": 16},
        {"name": "length", "keys": 16},
        {"name": "flipflop", "length": 32},
        {"name": "recall"},
        {"name": "mqar", "vocabulary_size": 80},
    ],
    ids=lambda fields: fields["name"],
)
def test_the_needed_record_holds_the_answer_and_moves_past_every_other(fields):
    task = builders.task(**fields)
    cases = draw_cases(task, "test", guessing(task), EvalConfig(examples=64))
    for case, right, decoy in zip(cases.each, cases.right, cases.decoy, strict=True):
        last = np.flatnonzero(case.needed.records >= 0)[-1]
        needed = case.tokens[edits.token_to_read(case, right)]
        assert task.token_name(needed).endswith(task.token_name(right))
        assert edits.moved(case, decoy_is_last=False)[last] == needed and last < case.position
        if case.decoy is not None:
            in_its_place = task.token_name(edits.moved(case, decoy_is_last=True)[last])
            assert decoy != right and in_its_place.endswith(task.token_name(decoy))
        assert not edits.blanks(case, 1)[np.isin(case.needed.records, case.needed.path)].any()


class Written(atrpp_jax.Mixer):
    """Attention as a user might write it, after a softmax over as many channels as tokens."""

    scale: float = 1.0

    @nn.compact
    def __call__(self, x, carry):
        queries, keys, values = jnp.split(nn.Dense(3 * x.shape[-1])(x + jax.nn.softmax(x)), 3, -1)
        scores = jnp.where(np.tri(x.shape[1], dtype=bool), self.scale / 8 * queries @ keys.mT, -1e9)
        return jax.jit(jax.nn.softmax)(scores) @ values, carry


def test_a_users_attention_is_found_and_sharpening_it_equals_scaling_its_scores():
    config, tokens = builders.small_config("transformer"), builders.random_tokens(64, 12)
    plain, sharp = (
        Backbone(config, builders.VOCABULARY, (NamedMixer("written", kind),))
        for kind in (
            Written,
            type("Sharp", (Written,), {"__annotations__": {"scale": float}, "scale": 8.0}),
        )
    )
    params = builders._drawn(jax.eval_shape(plain.init, jax.random.key(0), tokens)["params"])
    edited = EditedModel(plain, params, 2.0)
    usual, sharpened = (edited.answers(Rows(tokens, 10, sharpness=x)) for x in (1, 8))
    assert edited.attention_layers == 2 and (usual != sharpened).sum() > 5
    for model, answers in ((plain, usual), (sharp, sharpened)):
        logits = jax.jit(model.apply)({"params": params}, tokens)
        assert (logits[:, 10].argmax(-1) == answers).all()


STEPS = np.arange(100, 2001, 100)


@pytest.mark.parametrize(
    ("accuracies", "is_learning"),
    [
        (0.2 + 0.5 * STEPS / 2000, True),
        (0.6 + 0.01 * np.random.RandomState(0).randn(20), False),
        (np.where(STEPS < 1200, 0.2, 0.7), False),
        (0.5 + 0.2 * np.maximum(STEPS - 1600, 0) / 400, False),
    ],
    ids=["cut short", "flat", "a jump that is over", "only the falling rate"],
)
def test_only_a_curve_that_is_still_rising_is_still_learning(accuracies, is_learning):
    failure = failure_of(*still_learning(Curve(STEPS, accuracies, 2048, decay_start=1600)))
    assert (failure.value == "still_learning") == is_learning


def failure_of(*repairs, **facts):
    stored = {"on": "test", "is_rung": False, "was_trained": True, "errors": 99, "accuracy": 0.5}
    return Failure({**stored, "floor": 0.25, "repairs": repairs, **facts})


def repair(name, share, low=0.1, control=0.0):
    return {
        "repair": name,
        "setting": "",
        "share": share,
        "low": low,
        "high": 1,
        "control": control,
    }


@pytest.mark.parametrize(
    ("repairs", "value"),
    [
        ([repair("forgets", 0.6), repair("interference", 0.9)], "interference"),
        ([repair("interference", 1), repair("hop 1", 1), repair("hop 2", 0.95)], "hop 2"),
        (
            [repair("interference", 1), repair("dilution", 0.3), repair("misdirected", 0.7)],
            "misdirected",
        ),
        ([repair("forgets", 0.49)], "unexplained"),
        ([repair("forgets", 0.9, low=-0.1)], "unexplained"),
        ([repair("forgets", 0.9, control=0.8)], "unexplained"),
    ],
)
def test_the_rule_that_names_a_failure(repairs, value):
    assert failure_of(*repairs).value == value


def test_pointing_is_not_named_for_a_model_that_shows_no_lookup():
    pointing, moving = repair("misdirected", 1), repair("forgets", 0.9)
    assert failure_of(pointing, accuracy=0.26).value == "unexplained"
    assert failure_of(pointing, moving, accuracy=0.26).value == "misdirected"


def test_a_memory_that_never_erases_is_not_told_to_grow():
    (failure,) = diagnosed(*circuit("dilution"))[0].failures
    (blanking,) = [x for x in failure.repairs if x["repair"] == "interference"]
    assert "Try a write that erases" in sentence(failure_of(blanking))


def test_the_rung_that_is_diagnosed_is_the_first_that_fails():
    def rung(accuracy, **more):
        return {
            "split": "test",
            "accuracy": accuracy,
            "floor": 0.25,
            "count": 512,
            "answers": [],
            **more,
        }

    used_up = rung(1.0, seen_share=1.0, unseen={**rung(None), "count": 0, "parts": []})
    assert first_failed_rung({"rungs": [used_up, rung(0.4), rung(0.2)]}) == 1
    assert first_failed_rung({"rungs": [used_up, rung(1.0)]}) is None


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x: jax.nn.softmax(x, where=np.tri(5, dtype=bool)), 1),
        (lambda x: jnp.exp(jax.nn.log_softmax(x)), 1),
        (lambda x: jax.nn.logsumexp(x, -1), 0),
        (lambda x: jnp.exp(x - x.max(-1, keepdims=True)) * x, 0),
    ],
)
def test_other_ways_to_write_a_softmax_are_found_and_other_powers_are_not(function, count):
    assert len(list(softmaxes(jax.make_jaxpr(function)(np.ones((5, 5))).jaxpr))) == count


def test_the_sentences():
    found = repair("interference", 0.94), repair("forgets", 0.03)
    assert sentence(failure_of(*found, on="48 records", is_rung=True)) == (
        "it fails at 48 records, because its records interfere. Blanking "
        "the other records mends 94% of its errors; moving the needed record next to the query "
        "mends 3%. Try a larger state."
    )
    assert "before you rank it" in sentence(failure_of(*found, accuracy=0.3))
    assert "never reached this rung" in sentence(failure_of(*found, was_trained=False))


FLIPFLOP = {"name": "flipflop", "length": 128}
GRID = {"name": "automata", "automaton": "Grid4", "length": 16}
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("fields", "name", "tracks"),
    [
        ({"name": "tracking", "group": "S3"}, "finite_machine", "state"),
        (FLIPFLOP, "fading_machine", "drifts"),
        pytest.param(FLIPFLOP, "finite_machine", "state", marks=slow),
        pytest.param(FLIPFLOP, "flipflop_solver", "shortcut", marks=slow),
        pytest.param(GRID, "boundary_detector", "shortcut", marks=slow),
    ],
)
def test_each_circuit_tracks_as_it_was_built_to(fields, name, tracks):
    diagnosis, found = diagnosed(*builders.assembled(fields, name=name))
    assert found == tracks and diagnosis.tracking["control"] < 0.05
    if tracks == "state":
        machine = diagnosis.tracking["machine"]
        state_of = machine["state_of"]
        mapped = {(state_of[a], number, state_of[b]) for a, number, b in machine["edges"]}
        assert mapped == set(machine["task_edges"])


@slow
def test_a_copy_of_the_state_in_a_convolution_does_not_make_a_shortcut_a_machine():
    task, model, params = builders.assembled({**GRID, "automaton": "S3"}, name="log_depth")
    model = Backbone(dataclasses.replace(model.config, canon="D"), model.vocabulary)
    shapes = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 2), np.int32))["params"]
    zeros = {path: np.zeros(x.shape, x.dtype) for path, x in flatten_dict(shapes).items()}
    assert diagnosed(task, model, unflatten_dict(zeros | flatten_dict(params)))[1] == "shortcut"


class Turning(atrpp_jax.Mixer):
    """It carries the sum of the ones, with a `period` as an angle, and a sign it never reads."""

    period: int = 0

    @nn.compact
    def __call__(self, x, carry):
        total = jnp.cumsum(x[..., 0], 1)
        if self.period:
            total += jnp.arctan2(*carry[0].T)[:, None] * self.period / (2 * np.pi) if carry else 0
            angle = 2 * np.pi * total[:, -1] / self.period
            kept = jnp.stack([jnp.sin(angle), jnp.cos(angle)], -1)
        else:
            total += carry[0] if carry else 0
            kept = total[:, -1:]
        sign = jnp.cos(np.pi * total)
        return jnp.stack([0 * sign, sign], -1), (kept, 100 * sign[:, -1:])


@pytest.mark.parametrize(("period", "tracks", "carries"), [(4, "state", 4), (0, "shortcut", None)])
def test_a_larger_machine_is_a_state_and_a_recurrent_count_is_not(period, tracks, carries):
    """With a period of 4, each parity has two opposite carries, whose mean is 0."""
    task, model, _ = builders.assembled({"name": "automata", "length": 32}, name="lstm")
    config = dataclasses.replace(
        model.config, layers=1, width=2, mlp_ratio=0, norm=False, positions="none"
    )
    kind = type("Turning", (Turning,), {"__annotations__": {"period": int}, "period": period})
    model = Backbone(config, model.vocabulary, (NamedMixer("turning", kind),))
    table, readout = np.float32([[0, 0]] * 3 + [[1, 0]]), np.float32([[0, 0], [9, -9]])
    diagnosis, found = diagnosed(
        task, model, {"embedding": {"table": table}, "readout": {"kernel": readout}}
    )
    assert found == tracks and not diagnosis.failures
    assert carries in (None, diagnosis.tracking["carries"])


@pytest.mark.parametrize(
    "fields",
    [
        FLIPFLOP | {"values": 3, "mode": "generative"},
        {"name": "automata", "automaton": "S3", "length": 8},
    ],
    ids=["flipflop", "automata"],
)
def test_a_tasks_machine_gives_its_answers(fields):
    task = builders.task(**fields)
    examples = task.examples("test", 0, 32)
    states = np.take_along_axis(run_machine(task.machine, examples.tokens), examples.positions, 1)
    assert (task.machine.answers[states] == examples.targets)[examples.scored].all()
