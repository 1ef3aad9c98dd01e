import copy
import json

import numpy as np
import pytest

from atrpp_jax import InputError, default_config, dotted, storage, sweep
from atrpp_jax.running.resolve.overrides import with_overrides
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.running.resolve.trials import parse_trials, trial_values
from atrpp_jax.tasks.registry import TASKS


def trials(overrides):
    return resolve(with_overrides(default_config(), overrides))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.name": "transformr"}, r"model.name='transformr'.*did you mean 'transformer'"),
        ({"train.stepz": 5}, r"train.stepz=5: unknown field.*did you mean 'steps'"),
        ({"trian.steps": 5}, r"trian=.*did you mean 'train'"),
        ({"train.steps.x": 5}, "steps has no fields"),
        ({"task": "flipflop"}, "set task.name"),
        ({"train": 5}, "group of fields"),
        ({"train.steps": -1}, "train.steps=-1: use at least 0"),
        ({"train.steps": 1.5}, "whole number"),
        ({"train.steps": True}, "whole number"),
        ({"train.learning_rate": float("nan")}, "finite number"),
        ({"task.num_keys": 6}, "task.num_keys=6.*at least 8"),
        ({"task.hops": (7,)}, r"task.hops=\(7,\).*raise task.max_nodes"),
        ({"task.hops": ()}, "at least one value"),
        ({"task.hops": (2,), "task.grammar": "S -> t* t t t t t t t : 1"}, "almost never grows"),
        ({"task.max_nodes": 10**6}, "past the limit"),
        ({"model.width": 16384}, "past the limit"),
        ({"model.heads": 5}, "model.heads=5.*divides"),
        ({"seeds": (1, 1)}, "each once"),
        ({"sweep": {"model.layers": 2}}, "give a list"),
        ({"sweep": [{"model.layer": 2}]}, "model.layer=2"),
        ({"task.name": "pointer_chasing", "task.hops": (16,)}, "fewer hops"),
    ],
)
def test_bad_input_is_one_line_with_a_remedy(overrides, message):
    with pytest.raises(InputError, match=message) as caught:
        trials(overrides)
    assert "\n" not in str(caught.value)


def test_a_sweep_runs_each_entry_once_for_each_seed():
    grid = sweep.product(sweep.values("model.layers", (1, 2)), sweep.values("label", ["a"]))
    found = trials({"seeds": (3, 4), "sweep": grid})
    assert [(trial.model.layers, trial.seed) for trial in found] == [(1, 3), (1, 4), (2, 3), (2, 4)]


def test_a_flag_wins_over_the_sweep():
    config = default_config()
    config.sweep = sweep.values("model.layers", (1, 2))
    (trial,) = resolve(with_overrides(config, {"model.layers": 5}))
    assert trial.model.layers == 5


def test_an_entry_keeps_what_it_does_not_name():
    entry = {"model": {"name": "lstm"}, "task.name": "recall"}
    (trial,) = trials({"sweep": [entry], "model.width": 32, "task.num_keys": 16})
    assert (trial.model.name, trial.model.width, trial.task.num_keys) == ("lstm", 32, 16)


def test_entries_that_give_one_trial_are_named():
    with pytest.warns(UserWarning, match="2 entries give only 1"):
        assert len(trials({"sweep": sweep.values("label", ("a", "b"))})) == 1


def changes(trial):
    """The trial with each field changed in turn."""
    for field in trial.task.options:
        yield f"task.{field}", dotted.replaced(trial, {f"task.options.{field}": "other"})
    settings = [name for name, _, _ in dotted.walk(trial) if not name.startswith("task.options")]
    for name in [*settings, "model.mixers.transformer.heads"]:
        yield name, dotted.replaced(trial, {name: "other"})


@pytest.mark.parametrize("task", TASKS)
def test_every_field_that_shapes_the_weights_changes_the_identity(task):
    (trial,) = resolve(default_config(task))
    same = {name for name, other in changes(trial) if other.identity == trial.identity}
    assert {
        name for name in same if not name.startswith(("eval.", "signature.", "plan.", "wandb."))
    } == {
        "label",
        "same_code",
        "match",  # These five act through model.width, train.data and train.origin.
        "match_target",
        "train.data_dir",
        "train.init_from",
        "train.continue_from",
        "task.analysis_source",
        "train.keep_every",
        "train.keep_log_spaced",
        "train.checkpoint_every",
        "train.steps_per_dispatch",
    }


def test_a_stored_trial_reads_back_equal():
    (trial,) = trials({"task.hops": [1, 2], "task.max_nodes": 12, "train.learning_rate": 1})
    assert parse_trials(json.loads(storage.to_json(trial_values(trial)))) == [trial]
    assert dotted.result_fields(trial.train)["learning_rate"] == 1.0


@pytest.mark.parametrize("by_sweep", [False, True])
def test_another_task_keeps_a_value_that_was_set_even_to_the_old_default(by_sweep):
    def keys(config):
        switch = {"sweep": [{"task.name": "recall"}]} if by_sweep else {"task.name": "recall"}
        return resolve(with_overrides(config, switch))[0].task.num_keys

    assigned, updated = default_config(), default_config()
    assigned.task.num_keys = 16
    updated.task.update(num_keys=16)
    assert keys(default_config()) == 32
    assert keys(assigned) == keys(copy.deepcopy(updated)) == keys({"task": {"num_keys": 16}}) == 16
    with pytest.warns(UserWarning, match="num_keys goes from 16 to 32"):
        assert keys(assigned.to_dict()) == 32


def test_numpy_values_give_the_trials_that_plain_ones_do():
    config, plain = default_config(), default_config()
    config.update(seeds=np.arange(2), label=np.str_("a"))
    config.task.hops, config.model.norm = np.array([1]), np.False_
    config.sweep = sweep.product(
        sweep.values("train.learning_rate", np.logspace(-2, -1, 2)),
        sweep.random({"model.layers": sweep.choice(np.array([2]))}, count=np.int64(1)),
    )
    plain.update(seeds=(0, 1), label="a", sweep=sweep.values("train.learning_rate", (0.01, 0.1)))
    plain.model.update(norm=False, layers=2)
    assert resolve(config) == resolve(plain)
