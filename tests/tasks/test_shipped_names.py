"""A shipped task is a user's task, and a user's task may take its name."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest

import atrpp_jax
from atrpp_jax import InputError, default_config, register_task
from atrpp_jax.running.resolve.overrides import with_overrides
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.tasks.base import HOOKS
from atrpp_jax.tasks.checks import check_examples
from atrpp_jax.tasks.registry import (
    SHIPPED_TASKS,
    TASKS,
    aids_of,
    make_task,
    parse_task,
    stored_task,
    traits_of,
)
from atrpp_jax.training.program import Program, hyperparameters_of
from atrpp_jax.training.step import initial_state, train_step
from tests import builders
from tests.builders import training_batch
from tests.tasks.own_tasks import Copy
from tests.tasks.test_released_rows import SETTINGS

BRIEF = {
    "model": {"name": "convolution", "layers": 1, "width": 8, "mlp_ratio": 0},
    "train": {"steps": 0, "warmup_steps": 0, "optimizer": "adamw", "validation_examples": 8},
    "eval": {"examples": 8},
    "signature": {"pairs": 0},
}
SMALL = {
    **SETTINGS,
    "atrpp": {"num_keys": 8, "num_types": 4},
    "pointer_chasing": {"num_keys": 6, "num_types": 4, "cut_share": 0.5},
}


def test_the_docs_name_every_hook():
    docs = Path(__file__).parents[2] / "docs"
    page = (docs / "task.md").read_text() + (docs / "reference/task_hooks.md").read_text()
    assert set(HOOKS) <= set(re.findall(r"`(\w+)", page))


@pytest.mark.slow
@pytest.mark.parametrize("name", SHIPPED_TASKS)
def test_a_shipped_class_passes_as_a_users_and_trains(name):
    """Under another name it gets every check, and the framework reaches it by the hooks alone."""
    register_task("borrowed", SHIPPED_TASKS[name])
    (trial,) = resolve({**BRIEF, "task": {**SMALL[name], "name": "borrowed"}})
    task, model, _ = trial.assembly
    assert len(trial.task.source) == 12
    task.floor("test")  # It refuses an exact floor that a guess beats.
    if name == "recall":  # It has `pair_batch` and `lookups`, and is quick.
        check_examples(task, seed=0, with_pairs=True)

    program = Program.of(task, model, trial.train)
    settings = hyperparameters_of(trial.train, 0, aids_of(trial.task))
    config = program.configured(settings)
    batch = training_batch(task, config, settings["aids"], 0, 0, config.batch_size)
    state = jax.jit(lambda: train_step(program, settings, initial_state(program, 0), batch))()
    assert state.valid_data and state.totals.gradient_norm > 0
    assert state.totals.loss == pytest.approx(np.log(task.num_answers), abs=0.5)


def test_sweeps_over_aids_share_a_program_and_are_ranked_together():
    sweep = [{"task.zero_hop_share": 0.1}, {"task.referent_first": 0.2}]
    first, second = resolve({**BRIEF, "sweep": sweep})
    assert first.identity != second.identity
    assert len({Program.of(*trial.assembly[:2], trial.train) for trial in (first, second)}) == 1
    training_only = traits_of(first.assembly.task).training_only
    assert first.task.evaluated_fields(training_only) == second.task.evaluated_fields(training_only)


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("mqar", {"pairs": 17}, "task.length=64: task.pairs=17 needs .* at least 68"),
        ("mqar", {"vocabulary_size": 64}, "task.vocabulary_size=64: use more than task.length=64"),
        ("in_context_recall", {"length": 9}, "task.length=9: .* use an even number"),
        ("noisy_recall", {"vocabulary_size": 16}, "task.vocabulary_size=16: .* at least 20"),
        ("fuzzy_recall", {"key_size": 8}, "task.vocabulary_size=16: .* at least 17"),
        ("fuzzy_recall", {"length": 20}, "task.length=20: .* at least 24"),
        ("selective_copying", {"copied": 128}, "task.length=256: .* at least 258"),
        ("depo", {"letters": 3}, "task.letters=3: these spell 12 words"),
        ("depo", {"max_nodes": 8}, "task.max_hops=8: .* less than task.max_nodes=8"),
        ("depo", {"min_word_size": 3}, "task.max_word_size=2: use at least"),
        ("parity", {"test_length": 40}, "task.test_length=40: use more than"),
        ("treecall", {"rules": "arora", "depth": 4}, "task.depth=4: task.rules=arora has its own"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(name, fields, message):
    with pytest.raises(InputError, match=message):
        builders.task(name, **fields)


@pytest.mark.parametrize("name", ["atrpp", "treecall", "mqar"])
def test_a_users_task_takes_the_name_and_stored_trials_keep_their_own_code(name):
    ours = builders.task(name).config
    register_task(name, Copy)
    (trial,) = resolve(with_overrides(default_config(name), {"task.length": 3}))
    theirs = stored_task(trial.task.as_dict())
    assert len(theirs.source) == 12 and type(make_task(theirs).definition) is Copy
    assert type(builders.task(name).definition) is Copy
    assert type(make_task(stored_task(ours.as_dict())).definition) is SHIPPED_TASKS[name]
    TASKS[name] = SHIPPED_TASKS[name]
    with pytest.raises(InputError, match="register a task of your own first"):
        make_task(theirs)


@pytest.mark.slow
def test_a_users_task_with_our_name_and_our_fields_is_never_pooled_with_ours(tmp_path):
    config = {**BRIEF, "task": {"name": "parity", "max_length": 4, "test_length": 5}}
    atrpp_jax.run(config, tmp_path / "ours")
    register_task("parity", type("Own", (SHIPPED_TASKS["parity"],), {}))
    (theirs,) = atrpp_jax.run(config, tmp_path / "theirs").folders.values()
    assert atrpp_jax.load_model(theirs).vocabulary == ["0", "1", "PAD"]
    TASKS["parity"] = SHIPPED_TASKS["parity"]
    table = atrpp_jax.load(tmp_path / "ours", tmp_path / "theirs").table
    assert table.variant.nunique() == table.task.nunique() == 2
    with pytest.raises(InputError, match="register a task of your own first"):
        atrpp_jax.load_model(theirs)


def test_a_config_has_every_field_so_two_kinds_of_treecall_can_be_told_apart():
    levels, arora = (parse_task({"name": "treecall", **x}) for x in ({}, {"rules": "arora"}))
    assert levels.as_dict() == {**arora.as_dict(), "rules": "levels"} != arora.as_dict()
