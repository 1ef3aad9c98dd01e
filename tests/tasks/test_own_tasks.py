import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from atrpp_jax import InputError, Task, default_config, register_task
from atrpp_jax.running.preflight import check_trials
from atrpp_jax.running.resolve.overrides import with_overrides
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.tasks.curriculum import NO_CURRICULUM
from atrpp_jax.tasks.examples import keys_from
from atrpp_jax.tasks.pairs import draw_pairs
from atrpp_jax.tasks.registry import traits_of
from tests.tasks.own_tasks import SEP, Copy, FullCopy

SETTINGS = {"highest": 3}
NUMPY = np.random.RandomState(0)


def trial_of(kind, **overrides):
    register_task("own", kind)
    (trial,) = resolve(with_overrides(default_config("own"), overrides))
    return trial


def task_of(kind, **overrides):
    return trial_of(kind, **overrides).assembly.task


def edited(base=Copy, **members):
    return type("Edited", (base,), members)


def sampling(function):
    return edited(sample=lambda self, key, split: function(key))


def letters(key):
    return jax.random.randint(key, (4,), 0, 3)


def test_examples_are_what_sample_gives():
    task = task_of(Copy, **{"task.length": 3})
    examples = task.examples("test", 0, 200)
    for tokens, targets, scored in zip(
        examples.tokens, examples.targets, examples.scored, strict=True
    ):
        names = [task.token_name(token) for token in tokens]
        assert names[3] == "SEP" and scored.tolist() == [False] * 3 + [True] * 3
        assert [task.token_name(target) for target in targets[scored]] == names[:3]
    assert len(np.unique(examples.tokens, axis=0)) == 27
    assert (examples.tokens != task.examples("validation", 0, 200).tokens).any()


@pytest.mark.parametrize(
    ("answer", "floor"),
    [
        (lambda key: letters(key), 1 / 3),
        (lambda key: jnp.arange(4) % 3, 1),  # The position tells it.
        (lambda key: jax.random.bernoulli(key, 0.8, (4,)).astype(int), 0.8),
    ],
)
def test_a_floor_that_is_not_given_is_measured_and_labelled(answer, floor):
    task = task_of(sampling(lambda key: (letters(key), answer(jax.random.fold_in(key, 1)))))
    assert task.floor("test") == pytest.approx(floor, abs=0.01)
    assert (task.floor_kind, task_of(FullCopy).floor_kind) == ("measured", "exact")


def test_a_large_vocabulary_does_not_raise_the_measured_floor_by_luck():
    def sample(self, key, split):
        return tuple(jax.random.randint(key, (2, 8), 0, 2000))

    task = task_of(edited(vocabulary=range(2000), sample=sample))
    assert task.floor("test") == pytest.approx(1 / 2000, abs=3e-4)


def test_the_breakdown_follows_a_feature():
    task = task_of(FullCopy)
    subsets = list(task.subsets(task.examples("long", 0, 16), "long"))
    assert [(subset.group, subset.value) for subset in subsets] == [
        ("place", str(n)) for n in range(8)
    ]
    for place, subset in enumerate(subsets):
        assert np.flatnonzero(subset.members.any(0)).tolist() == [8 + place]
        assert subset.floor == pytest.approx(1 / 3, abs=0.02)


@pytest.mark.parametrize("memory", [0, 2])
def test_pairs_follow_the_last_answer_that_changes(memory):
    task = task_of(FullCopy, **{"model.memory": {"tokens": memory, "where": "between"}})
    pairs = draw_pairs(task, "test", "last_letter", 0, 0, 40)
    assert (pairs.clean.positions == 7 + memory).all()
    np.testing.assert_array_equal(pairs.clean.targets[:, 0], pairs.clean.tokens[:, 3])
    np.testing.assert_array_equal(pairs.corrupted.targets[:, 0], pairs.corrupted.tokens[:, 3])
    assert (pairs.clean.targets != pairs.corrupted.targets).all()
    assert [task.role_names(0)[role] for role in pairs.roles[0]] == [
        *["before the edit/token"] * 3,
        "edited/token",
        *["memory/MEM"] * memory,
        *["query/earlier token"] * 3,
        "query/last token",
    ]


def test_memory_between_leaves_an_earlier_answer_where_it_is():
    def sample(self, key, split):
        return letters(key).at[2].set(SEP), jnp.array([0, -1, -1, 1])

    kind = edited(sample=sample, query_start="SEP")
    examples = task_of(kind, **{"model.memory": {"tokens": 2, "where": "between"}}).examples(
        "test", 0, 1
    )
    assert examples.positions[examples.scored].tolist() == [0, 5]


def test_hints_act_while_they_last_and_then_training_is_the_task_itself():
    trial, keys = trial_of(FullCopy), keys_from(0, "test", 0)
    task = trial.assembly.task

    def tokens(rate):
        return task.training_examples(keys, rate, {}).tokens

    assert not tokens(1.0)[:, :4].any()
    np.testing.assert_array_equal(tokens(0.0), task.evaluation_batch(keys, "train").tokens)
    assert trial.train.curriculum.in_words(trial.task, traits_of(task), 2) == ["hints from 0.45"]
    assert trial_of(Copy).train.curriculum == NO_CURRICULUM


def test_any_edit_to_what_training_meets_makes_a_new_trial(monkeypatch):
    def from_settings(self, key, split):
        return self.encode(jax.random.randint(key, (4,), 0, SETTINGS["highest"]))

    def rarely_other(self, key, split):
        tokens, targets = Copy.sample(self, key, split)
        return tokens, jnp.where(jax.random.bernoulli(key, 1e-9), 0, targets)

    reads_settings = edited(sample=from_settings)
    same = [Copy, edited(helper=1), reads_settings]
    assert len({trial_of(kind).identity for kind in same}) == 1
    monkeypatch.setitem(SETTINGS, "highest", 2)
    others = [Copy, reads_settings, edited(sample=rarely_other), edited(length=5)]
    others += [edited(vocabulary=("a", "b", "c", "END")), edited(query_start="SEP")]
    assert len({trial_of(kind).identity for kind in others}) == len(others)


def test_any_name_but_a_hooks_is_the_users_own():
    members = dict.fromkeys(("rungs", "roles", "hints", "aids", "config", "examples"), (1, 2))
    assert trial_of(edited(**members)).task == trial_of(Copy).task


def test_an_edit_to_the_analysis_alone_keeps_the_weights_and_not_the_results():
    def other_edit(self, key, tokens, targets, corruption):
        word = tokens[: len(tokens) // 2]
        return self.encode(word.at[-1].set((word[-1] + 1) % 3))

    edits = [{}, {"corrupt": other_edit}, {"exact_floor": lambda *_: 0.4}, {"breakdown": ()}]
    edits += [{"records": lambda self, tokens: jnp.arange(len(tokens)) // 2}]
    trials = [trial_of(edited(FullCopy, **members)) for members in edits]
    assert len({trial.identity for trial in trials}) == 1
    assert len({trial.task.analysis_source for trial in trials}) == len(edits)


def test_a_config_follows_a_default_that_is_edited_unless_it_sets_the_field():
    register_task("own", Copy)
    untouched, assigned = default_config("own"), default_config("own")
    assigned.task.length = 4
    register_task("own", edited(length=6))
    assert [resolve(config)[0].task.length for config in (untouched, assigned)] == [6, 4]


@dataclasses.dataclass
class Decorated(Copy):
    pass


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (type("Empty", (Task,), {"vocabulary": "ab"}), "it has no sample"),
        (Decorated, "remove @dataclass"),
        (edited(floor=lambda *_: 0.5), "define exact_floor"),
        (edited(ladder=("low", "high")), "Task uses the name ladder"),
        (edited(__annotations__={"lookups": int}, lookups=2), "Task uses the name lookups"),
        (edited(facts=lambda self, key: {}), r"define it as facts\(self\), or rename yours"),
        (edited(setup=lambda self: setattr(self, "subsets", [1])), "rename your self.subsets"),
        (edited(ladder=lambda self: [4, 8]), "its ladder gives a list; .* rename it"),
        (edited(details=lambda self: "Copying"), "its details gives a str"),
        (edited(scored_hops=2), "its scored_hops are 2"),
        (edited(sequence_length=lambda self, split: 7), "is 7 on train, where rows have 8"),
        (edited(vocabulary={"a", "b"}), "its vocabulary is a set"),
        (edited(vocabulary="abca"), "repeats a name"),
        (edited(query_start="SEPP"), "did you mean 'SEP'"),
        (edited(splits=("train", "test")), "list train, validation and test"),
        (edited(breakdown="place"), "list names"),
        (edited(breakdown=("place",)), "its breakdown names 'place'"),
        (edited(corruptions={"swap": "?"}), "only one of corruptions and corrupt"),
        (edited(exact_floor=lambda *_: 33), "from 0 to 1"),
        (edited(setup=lambda self: setattr(self, "length", NUMPY.randint(2, 999))), "from NumPy"),
        (sampling(letters), r"must return \(tokens, targets\)"),
        (sampling(lambda key: (letters(key), letters(key)[1:])), r"both of shape \[time\]"),
        (sampling(lambda key: (letters(key), letters(key) / 1)), "targets of float32"),
        (sampling(lambda key: (np.arange(4), np.arange(4))), "do not depend on `key`"),
        (
            sampling(lambda key: (letters(key), letters(key) + NUMPY.randint(99))),
            "draws from NumPy",
        ),
        (
            sampling(
                lambda key: (
                    (jax.pure_callback(np.sort, jax.typeof(letters(key)), letters(key)),) * 2
                )
            ),
            "calls back into Python",
        ),
    ],
)
def test_a_task_that_would_mislead_is_refused_before_anything_compiles(kind, message):
    with pytest.raises(InputError, match=message) as caught:
        trial_of(kind)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (sampling(lambda key: (letters(key) + 2, letters(key))), "a token outside 0 to 3"),
        (sampling(lambda key: (letters(key), letters(key) - 100)), "a target outside -1 to 3"),
        (sampling(lambda key: (letters(key), jnp.full(4, -1))), "every target of its train split"),
        (edited(FullCopy, corrupt=lambda self, key, x, y, _: (x, y)), "never changes an answer"),
        (
            edited(FullCopy, corrupt=lambda self, key, x, y, _: (x + 9, y)),
            "its corrupt gave a token",
        ),
    ],
)
def test_faults_in_the_values_are_found_before_training(kind, message):
    with pytest.raises(InputError, match=message):
        check_trials([trial_of(kind)])


def add_in_a_circle(total, letter):
    return ((total + letter) % SETTINGS["highest"],) * 2


def test_a_constant_that_a_scans_body_reads_is_seen_in_a_live_process(monkeypatch):
    kind = sampling(lambda key: (letters(key), jax.lax.scan(add_in_a_circle, 0, letters(key))[1]))
    before = trial_of(kind)
    assert before.assembly.task.examples("test", 0, 64).targets.max() == 2
    monkeypatch.setitem(SETTINGS, "highest", 2)
    after = trial_of(kind)
    assert after.identity != before.identity
    assert after.assembly.task.examples("test", 0, 64).targets.max() == 1


def test_a_whole_number_as_the_default_of_a_float_makes_no_second_trial():
    kind = edited(__annotations__={"noise": float}, noise=0)
    assert trial_of(kind).identity == trial_of(kind, **{"task.noise": 0.0}).identity


def test_fields_of_training_alone_leave_the_analysis_as_it_is():
    class Shorter(Copy):
        trained: int = 2
        training_only = ("trained",)

        def sample(self, key, split):
            return self.encode(letters(key)[: self.trained if split == "train" else 4])

        def exact_floor(self, split):
            return 1 / self.trained if split == "train" else 1 / 3

    first, second = (trial_of(Shorter, **{"task.trained": n}).task for n in (2, 3))
    assert first.source != second.source
    assert first.evaluated_fields(["trained"]) == second.evaluated_fields(["trained"])


def with_parts(**changes):
    """Two answers among four tokens, and a third that is padding. The first is not scored."""

    def sample(self, key, split):
        tokens = letters(key)
        parts = {
            "answers": jnp.array([tokens[1], tokens[0], -1]),
            "positions": jnp.array([3, 2, 2]),
            "scored": jnp.array([False, True, True]),
            "guesses": jnp.array([0, tokens[0] % 2, 0]),
        }
        return tokens, parts | changes

    return edited(sample=sample)


def test_targets_in_parts_are_scored_where_they_say_and_their_guesses_give_the_floor():
    task = task_of(with_parts())
    examples = task.examples("test", 0, 8)
    assert examples.supervised[0].tolist() == [True, True, False]
    assert examples.scored[0].tolist() == [False, True, False]
    assert task.floor("test") == pytest.approx(2 / 3, abs=0.015)
    other_guesses = task_of(with_parts(guesses=np.array([3, 3, 3])))
    assert other_guesses.floor("test") == pytest.approx(1 / 3, abs=0.015)  # By position.
    assert other_guesses.config.source == task.config.source
    assert other_guesses.config.analysis_source != task.config.analysis_source


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"places": np.arange(3)}, "targets with the keys"),
        ({"scored": np.arange(3)}, "give booleans, one for each answer"),
        ({"positions": np.arange(2)}, "give integers, one for each answer"),
        ({"positions": np.array([4, 2, 0])}, "distinct places in the row"),
        ({"positions": np.array([2, 2, 0])}, "distinct places in the row"),
        ({"answers": np.array([4, 0, 0])}, "a target outside -1 to 3"),
    ],
)
def test_targets_in_parts_that_do_not_fit_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        task_of(with_parts(**changes)).examples("test", 0, 8)
