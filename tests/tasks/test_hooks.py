"""Rungs, lookups, roles and aids, on the task that docs/reference/task_hooks.md shows."""

import dataclasses
import re
from functools import cache
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import atrpp_jax
from atrpp_jax import InputError, Ladder, Machine, Variable, aid
from atrpp_jax.circuits.blueprint import Language
from atrpp_jax.circuits.registry import CIRCUITS
from atrpp_jax.interventions.certificate.measuring import measure_certificate
from atrpp_jax.interventions.certificate.reading import Certificate
from atrpp_jax.interventions.protocol import SignatureConfig
from atrpp_jax.models.backbone import Backbone
from atrpp_jax.models.config import CircuitConfig
from atrpp_jax.models.embedding import Vocabulary
from atrpp_jax.running.trial import TrialRun
from atrpp_jax.storage import absolute
from atrpp_jax.tasks import sampled
from atrpp_jax.tasks.checks import check_examples
from atrpp_jax.tasks.examples import Example
from atrpp_jax.tasks.pairs import draw_pairs
from atrpp_jax.tasks.registry import SHIPPED_TASKS, aids_of, parse_task, traits_of
from tests import solver
from tests.tasks.own_tasks import Copy, FullCopy
from tests.tasks.test_own_tasks import edited, task_of, trial_of

pytestmark = pytest.mark.slow


@cache
def example():
    """What the page's `chain.py` defines."""
    page = (Path(__file__).parents[2] / "docs/reference/task_hooks.md").read_text()
    blocks = [x for x in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "Chain" in x]
    exec("\n".join(blocks), names := {"__name__": __name__})
    return names


def chain(**members):
    return edited(example()["Chain"], **members)


def supervised_rows(task, batch):
    """Each row's tokens, and by position the answers that count towards the loss."""
    names = np.array(task.token_names())
    for tokens, length, positions, targets, counts in zip(*batch[:5], strict=True):
        answers = zip(positions[counts].tolist(), names[targets[counts]], strict=True)
        yield names[tokens[:length]].tolist(), dict(answers)


def training_batch(task, hint_rate=0.0, aids=None):
    keys = jax.random.split(jax.random.key(0), 1024)
    draw = jax.vmap(lambda key: task.training_example(key, hint_rate, aids or {}))
    return jax.device_get(jax.jit(draw)(keys))


def test_the_task_in_the_docs_climbs_its_ladder(tmp_path):
    atrpp_jax.register_task("chain", example()["Chain"])
    config = example()["get_config"]()
    config.train.steps, config.eval.examples, config.signature.pairs = 350, 256, 0
    config.train.update(validate_every=50, validation_examples=256, warmup_steps=20, batch_size=32)
    config.plan.layout = "spread"
    (trial,) = results = atrpp_jax.run(config, tmp_path)
    assert list(results.curves.level.unique()) == [1, 2]
    assert trial.frontier >= 1 and trial.ladder_unit == "lookups"


@pytest.mark.parametrize(
    ("circuit", "program"),
    [
        ("pointer_jumping", "key0 key1 key2 answer"),
        ("position_lookup", "key0 place0 key1 place1 key2 place2 answer"),
    ],
)
def test_a_users_task_gets_the_program_that_a_circuit_was_built_with(circuit, program):
    task = task_of(chain(), **{"task.hops": 2})
    like = parse_task({"name": "pointer_chasing", "num_keys": 8, "num_types": 4, "hops": (2,)})
    answers, length = 5, 15  # A circuit has a logit for each type, and one for NULL.
    language = Language(tuple(task.token_names()), answers, length, like)
    built = CIRCUITS[circuit](language, CircuitConfig())
    vocabulary = Vocabulary(task.token_parts, answers, length, task.query_marker)
    model = Backbone(built.config, vocabulary, built.pattern)
    measured = measure_certificate(task, model, built.params, SignatureConfig())
    assert Certificate(measured).program.value == program


def test_a_rung_trains_half_on_itself_and_half_on_those_below():
    top = task_of(chain(), **{"task.hops": 2}).rung_tasks[-1]
    hops = []
    for tokens, targets in supervised_rows(top, training_batch(top)):
        reading = solver.read(tokens)
        assert reading.answers == targets
        hops.append(reading.queries[0][1])
    assert np.bincount(hops) / len(hops) == pytest.approx([0.25, 0.25, 0.5], abs=0.05)


@pytest.mark.parametrize("name", ["copy", "parity"])
def test_rungs_of_other_lengths_are_padded_with_nothing_asked(name):
    """`Copy` has a target for each token, and parity names its one position."""
    kind, field = (Copy, "length") if name == "copy" else (SHIPPED_TASKS[name], "max_length")

    def ladder(self):
        return Ladder("tokens", {n: dataclasses.replace(self, **{field: n}) for n in (4, 7)})

    top = task_of(edited(kind, ladder=ladder)).rung_tasks[-1]
    batch = training_batch(top)
    assert batch.tokens.shape[1] == top.sequence_length("train") == batch.length.max()
    assert len(set(batch.length)) == 2
    for tokens, targets in supervised_rows(top, batch):
        if name == "copy":
            middle = tokens.index("SEP")
            assert targets == dict(enumerate(tokens[:middle], middle))
        else:
            assert targets == {len(tokens) - tokens.count("PAD") - 1: str(tokens.count("1") % 2)}


def test_pairs_have_the_tasks_own_roles_and_the_hops_that_are_asked_for():
    def sample(self, key, split):
        forms = [dataclasses.replace(self, hops=hops) for hops in (1, 2)]
        one, two = (example()["Chain"].sample(form, key, split) for form in forms)
        is_one = jax.random.bernoulli(jax.random.fold_in(key, 9))
        tokens, targets, features = jax.tree.map(lambda a, b: jnp.where(is_one, a, b), one, two)
        return tokens, targets, {**features, "hops": 2 - is_one}

    def lookups(self, features):
        return atrpp_jax.Lookups(*(features[name] for name in ("key", "parent", "value", "start")))

    task = task_of(chain(sample=sample, lookups=lookups, scored_hops=(1, 2), ladder=lambda _: None))
    for hops in (1, 2):
        pairs = draw_pairs(task, "test", "value", hops, 0, 32)
        for (tokens, targets), roles in zip(
            solver.rows(task, pairs.clean), pairs.roles, strict=True
        ):
            role_of = dict(zip(tokens, np.array(task.role_names(hops))[roles], strict=True))
            assert tokens[-2] == f"HOP:{hops}" and role_of[targets[14]] == "answer/T"


def wrong_start(self, features):
    return atrpp_jax.Lookups(**features | {"start": 0})


def past_the_vocabulary(self, key):
    plain = sampled.example(self, key, "train")
    return plain._replace(tokens=plain.tokens + 1)


def without_roles(self, *arguments):
    return example()["Chain"].corrupt(self, *arguments)[:2]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"lookups": wrong_start}, "following its lookups for 1 hops does not give the answer"),
        ({"lookups": lambda self, features: features}, "its lookups gives a dict"),
        ({"training_example": past_the_vocabulary}, "its training_example gave a token outside"),
        ({"scored_hops": (1, 2)}, "several scored_hops; return {'hops'"),
        ({"corrupt": without_roles}, "it has role_names; return {'roles'"),
        ({"role_names": lambda self, hops: ("a/b",)}, "a role that role_names lacks"),
        ({"role_names": lambda self, hops: ("answer",)}, "give each as 'record/field'"),
        ({"ladder": lambda self: Ladder("x", {2: self, 1: self})}, r"the levels \[2, 1\]"),
        ({"ladder": lambda self: Ladder("x", {1: Copy()})}, "rung 1 .* another vocabulary"),
        ({"ladder": lambda self: Ladder("x", [self])}, "a dictionary from each level"),
    ],
)
def test_hooks_that_do_not_fit_the_examples_are_refused_before_training(members, message):
    with pytest.raises(InputError, match=message):
        check_examples(task_of(chain(**{"ladder": lambda _: None, **members})), 0, True)


def explained(**members):
    return edited(example()["ExplainedChain"], ladder=lambda _: None, **members)


def with_needed(**fields):
    usual = example()["ExplainedChain"].needed_records
    return {"needed_records": lambda *given: usual(*given)._replace(**fields)}


def naming(**variables):
    return {"causal_variables": lambda self: variables}


def test_the_docs_account_of_the_algorithm_fits_and_an_edit_to_it_is_a_new_analysis():
    check_examples(task_of(explained()), 0, True)
    usual, other = (trial_of(explained(**x)).task for x in ({}, with_needed(decoys={})))
    assert usual.source == other.source and usual.analysis_source != other.analysis_source


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (lambda: with_needed(path=[7]), r"the path \[7\]; list records that end before"),
        (lambda: with_needed(records=[0]), "give 15 integers"),
        (lambda: with_needed(ask=lambda *_: np.zeros(15)), "an ask that does not give the row"),
        (lambda: naming(answer=Variable(len, len)), "name 'answer'; use letters"),
        (lambda: naming(x=len), "give a Variable or a Machine"),
        (lambda: naming(x=Variable(lambda f: f["start"], lambda x, f: x)), "with its own value"),
        (lambda: naming(x=Machine([[0]], [0], [0])), "its Machine does not give the answers"),
        (lambda: naming(x=Machine([[1]], [0], [0])), "give a state from 0 to 0"),
    ],
)
def test_an_account_of_the_algorithm_that_does_not_fit_is_refused(members, message):
    with pytest.raises(InputError, match=message):
        check_examples(trial_of(explained(**members())).assembly.task, 0, True)


def test_an_edit_to_a_rung_makes_a_new_trial_and_one_to_lookups_or_roles_a_new_analysis():
    def skipping(self):
        return Ladder("lookups", {2: self})

    edits = [{}, {"lookups": wrong_start}, {"role_names": lambda *_: ("a/b",) * 5}]
    *same, other = (trial_of(chain(**members)).task for members in (*edits, {"ladder": skipping}))
    assert len({task.source for task in same}) == 1 and other.source != same[0].source
    assert len({task.analysis_source for task in same}) == len(same)


def test_an_edit_to_a_hook_in_numpy_makes_a_new_analysis():
    recall = SHIPPED_TASKS["recall"]

    def pair_batch(self, keys, split, corruption, hops):
        return recall.pair_batch(self, keys, split, "value", hops)

    edits = [{}, {"pair_batch": pair_batch}, {"subsets": lambda *_: iter(())}]
    tasks = [trial_of(edited(recall, **members), **{"task.num_keys": 8}).task for members in edits]
    assert len({task.source for task in tasks}) == 1
    assert len({task.analysis_source for task in tasks}) == len(edits)


class Aided(FullCopy):
    plain_share: float = aid(0.5, "Words that are all `a`.", words="{:.0%} plain words")

    def sample_with_hints(self, key, hint_rate):
        is_plain = jax.random.bernoulli(jax.random.fold_in(key, 1), self.plain_share)
        return self.encode(jax.random.randint(key, (self.length,), 1, 3) * ~is_plain)


def test_an_aid_outlasts_the_hints_and_tables_declare_it():
    trial = trial_of(Aided, **{"task.plain_share": 0.25})
    task = trial.assembly.task
    batch = training_batch(task, aids=aids_of(trial.task))
    assert (batch.tokens[:, 0] == 0).mean() == pytest.approx(0.25, abs=0.04)
    words = trial.train.curriculum.in_words(trial.task, traits_of(task), layers=2)
    assert words == ["25% plain words", "hints from 0.45"]
    assert trial_of(Aided).assembly.task is task
    with pytest.raises(InputError, match="only sample_with_hints can read"):
        trial_of(edited(__annotations__={"share": float}, share=aid(0.1, "", words="")))


class Previous(atrpp_jax.Task):
    vocabulary = ("a", "b", "c")

    def sample(self, key, split):
        tokens = jax.random.randint(key, (6,), 0, 3)
        return tokens, jnp.roll(tokens, 1).at[0].set(-1)

    def read_file(self, path):
        *tokens, answer = np.loadtxt(path, np.int32)
        yes, last = np.ones((1, 1), bool), np.array([[len(tokens) - 1]])
        rows = np.array([tokens]), last[0] + 1, last, np.array([[answer]])
        return Example(*rows, yes, yes, yes[0], None)


def test_the_rows_of_a_users_file_are_checked_and_their_answers_name_its_evaluation(tmp_path):
    def evaluation_file(text):
        (tmp_path / "rows").write_text(text)
        trial = trial_of(Previous, **{"eval.file": str(tmp_path / "rows")})
        return TrialRun(trial, absolute(tmp_path / "trial"))._files["evaluation"]

    assert evaluation_file("0 1 2 1") == evaluation_file("0  1 2 1\n") != evaluation_file("0 1 2 0")
    with pytest.raises(InputError, match="read_file"):
        evaluation_file("0 7 2 1")


def test_an_aid_that_training_does_not_follow_is_refused():
    class Bound(Previous):
        easy: float = aid(0.9, "Rows of one letter.", words="{:.0%} easy")

        def setup(self):
            self.draw = self.draw  # Bound to the task whose aid is 0.

        def draw(self, key):
            tokens, targets = self.sample(key, "train")
            return tokens * (jax.random.uniform(key) >= self.easy), targets

        def sample_with_hints(self, key, hint_rate):
            return self.draw(key)

    with pytest.raises(InputError, match="ignore the aid easy"):
        trial_of(Bound)
    assert trial_of(edited(Bound, setup=lambda self: None))


def test_accuracy_is_broken_down_by_hops_wherever_there_are_several_counts():
    def sample(self, key, split):
        return *Previous.sample(self, key, split), {"hops": jax.random.randint(key, (), 1, 3)}

    task = task_of(edited(Previous, sample=sample, scored_hops=(1, 2)))
    rows = task.subsets(task.examples("test", 0, 64), "test")
    assert [row[:2] for row in rows] == [("hops", "1"), ("hops", "2")]


def test_the_lookups_of_a_rung_with_more_hops_are_checked_too():
    def ladder(self):
        return Ladder("lookups", {h + 1: dataclasses.replace(self, hops=h) for h in range(2)})

    def lookups(self, features):
        return atrpp_jax.Lookups(**{**features, "parent": jnp.argsort(features["parent"])})

    task = task_of(chain(ladder=ladder, lookups=lookups), **{"task.hops": 0})
    with pytest.raises(InputError, match="following its lookups for 1 hops"):
        check_examples(task, 0, with_pairs=True)
