"""The shipped tasks that use the public seam alone, and whose names a user may take."""

import json
import zlib

import pytest

import atrpp_jax
from atrpp_jax import InputError, default_config, register_task
from atrpp_jax.running.resolve.overrides import with_overrides
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.tasks.registry import SHIPPED_TASKS, TASKS, make_task, stored_task
from tests import builders
from tests.datasets.test_files import build
from tests.tasks.own_tasks import Copy

# Small settings of each, and a CRC of its first test rows there. Stored trials rely on these rows.
SMALL = {
    "mqar": ({"length": 16, "pairs": 3, "vocabulary_size": 18}, 4127082352),
    "in_context_recall": ({}, 1836509106),
    "noisy_recall": ({}, 462767587),
    "fuzzy_recall": ({"length": 48}, 2428839264),
    "selective_copying": ({}, 2275426639),
    "depo": ({"max_nodes": 12, "max_hops": 6, "queries": 4, "letters": 4}, 1168947799),
    "parity": ({}, 1973393434),
}
ARORA = ({"rules": "arora"}, 3053049499)
BRIEF = {
    "model": {"layers": 1, "width": 8, "heads": 1, "mlp_ratio": 0},
    "train": {"steps": 0, "warmup_steps": 0, "optimizer": "adamw", "validation_examples": 8},
    "eval": {"examples": 8},
    "signature": {"pairs": 0},
}


@pytest.mark.parametrize("name", [*SMALL, "treecall"])
def test_its_rows_stay_as_released(name):
    fields, crc = SMALL.get(name, ARORA)
    rows = builders.task(name, **fields).examples("test", 0, 8)
    listed = json.dumps([rows.tokens.tolist(), rows.targets.tolist(), rows.scored.tolist()])
    assert zlib.crc32(listed.encode()) == crc


@pytest.mark.parametrize("name", SMALL)
def test_it_needs_no_private_door(name):
    register_task("borrowed", SHIPPED_TASKS[name])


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


@pytest.mark.parametrize("name", SMALL)
def test_a_users_task_takes_the_name_and_stored_trials_keep_their_own_code(name):
    ours = builders.task(name).config
    register_task(name, Copy)
    (trial,) = resolve(with_overrides(default_config(name), {"task.length": 3}))
    theirs = stored_task(trial.task.as_dict())
    assert len(theirs.source) == 12 and type(make_task(theirs)) is Copy
    assert type(builders.task(name)) is Copy
    assert type(make_task(stored_task(ours.as_dict()))) is SHIPPED_TASKS[name]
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


@pytest.mark.slow
def test_the_two_kinds_of_treecall_are_two_tasks(tmp_path):
    sweep = [{"task.rules": "levels"}, {"task.rules": "arora"}]
    table = atrpp_jax.run({**BRIEF, "task": {"name": "treecall"}, "sweep": sweep}, tmp_path).table
    assert set(table.task) == {"treecall rules=levels", "treecall rules=arora"}
    assert table.variant.nunique() == 2


@pytest.mark.slow
def test_answers_at_a_few_positions_go_through_a_data_set_training_and_patching(tmp_path):
    fields = {"length": 8, "pairs": 2, "vocabulary_size": 10}
    build(builders.task("mqar", **fields), tmp_path / "data", train=2048)
    config = {
        "task": {"name": "mqar", **fields},
        "model": {"layers": 2, "width": 32, "heads": 1, "mlp_ratio": 0},
        "train": {"steps": 600, "stop_accuracy": 1.0, "data_dir": str(tmp_path / "data")},
        "eval": {"examples": 20},
        "signature": {"pairs": 16},
    }
    results = atrpp_jax.run(config, tmp_path / "run")
    test = results.table.set_index("split").loc["test"]
    assert test["count"] == 40 and test.accuracy > 0.95
    by_role = results.attributions().isel(trial=0, layer=0)
    assert by_role.sel(role="edited/anchor") == 0 < by_role.sel(role="edited/token")
