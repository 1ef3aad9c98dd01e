import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import atrpp_jax
from atrpp_jax import InputError, default_config, storage
from atrpp_jax.datasets import files
from atrpp_jax.datasets.builders import BUILDERS
from atrpp_jax.datasets.catalogue import Recipe
from atrpp_jax.running.resolve.overrides import with_overrides
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.running.resolve.stored_rows import data_set_of
from atrpp_jax.running.training_data import stored_data
from atrpp_jax.tasks.registry import aids_of, parse_task
from tests import builders
from tests.commands import contents
from tests.running.test_damage import flips
from tests.tasks.test_released_rows import SETTINGS

NO_AIDS = {"train.curriculum.hint_rate": 0, "task.zero_hop_share": 0}
CYCLES = {"name": "pointer_chasing", "num_keys": 6, "num_types": 4, "queries": 2}
READER = """
import json, sys
import tensorflow_datasets as tfds
source = tfds.builder_from_directory(sys.argv[1]).as_data_source("length")
assert not {"atrpp_jax", "tensorflow"} & {name for name, module in sys.modules.items() if module}
row = {name: x.tolist() for name, x in source[3].items() if hasattr(x, "tolist")}
print(json.dumps([len(source), row]))
"""


def build(task, folder, train=150, seed=0):
    counts = tuple((split, train if split == "train" else 20) for split in task.splits)
    return files.build(Recipe(task.config, seed, counts), task, storage.absolute(folder))


@pytest.fixture(scope="module")
def trees(tmp_path_factory):
    return build(builders.task(), tmp_path_factory.mktemp("data"))


@pytest.mark.parametrize(
    "fields",
    [
        SETTINGS["flipflop"],
        *(
            pytest.param(SETTINGS[name], marks=pytest.mark.slow, id=name)
            for name in ("atrpp", "automata", "extended", "recall", "treecall", "mqar")
        ),
        pytest.param({"heldout_keys": True}, marks=pytest.mark.slow, id="heldout_keys"),
    ],
)
def test_built_data_equals_the_samplers_output(tmp_path, fields):
    task = builders.task(**fields)
    data = files.StoredData(build(task, tmp_path, seed=3), task)
    for split, count in data.counts.items():
        stored, sampled = (
            list(data.batches(split, 3, 10**6)),
            list(task.plain_batches(split, 3, count)),
        )
        assert sum(len(batch.tokens) for batch in stored) == (150 if split == "train" else 20)
        jax.tree.map(np.testing.assert_array_equal, stored, sampled)


def test_a_process_without_this_project_reads_the_tree_and_the_query(trees, tmp_path):
    printed = subprocess.run(
        [sys.executable, "-c", READER, trees], cwd=tmp_path, capture_output=True, check=True
    )
    count, row = json.loads(printed.stdout)
    expected = builders.task().examples("length", 0, 20)
    assert count == 20 and row["tokens"] == expected.tokens[3].tolist()
    assert row["tree_parent"] == expected.hidden.tree.parent[3].tolist()
    assert row["query_referent"] == expected.hidden.query.referent[3].tolist()


def test_an_epoch_has_each_example_once_and_depends_on_the_step_alone(trees):
    data = files.StoredData(trees, builders.task())
    epochs = np.concatenate([data.training_batch(50, 7, step).tokens for step in range(6)]).reshape(
        2, 150, -1
    )
    assert (
        len(np.unique(epochs[0], axis=0)) == len(np.unique(epochs.reshape(300, -1), axis=0)) == 150
    )
    assert not np.array_equal(*epochs)
    assert np.array_equal(data.training_batch(50, 7, 4).tokens, epochs[1, 50:100])


@pytest.mark.parametrize(
    "change", [{"task.null_rate": 0.2}, {"eval.seed": 1}, {"eval.examples": 21}]
)
def test_changed_parameters_never_reuse_old_data(trees, change):
    reading = {"train.data_dir": str(trees.parents[2]), "eval.examples": 20, **NO_AIDS}
    (trial,) = resolve(with_overrides(default_config(), reading))
    assert str(trees).endswith(data_set_of(trial).path)
    with pytest.raises(InputError, match="no data set there"):
        resolve(with_overrides(default_config(), reading | change))


def test_plain_rows_train_without_aids_and_rungs_and_say_so_but_hints_are_refused(trees):
    reading = {"train.data_dir": str(trees.parents[2]), "eval.examples": 20}
    with pytest.raises(InputError, match=r"hint_rate=0.45; run `atrpp data build`"):
        resolve(with_overrides(default_config(), reading))
    config = default_config()
    config.train.climb, config.train.curriculum.hint_rate = True, 0
    with pytest.warns(UserWarning, match="trains without task.zero_hop_share and train.climb"):
        (trial,) = resolve(with_overrides(config, reading))
    assert trial.train.data == "1.0.0/seed0/150" and not trial.assembly.task.ladder
    assert not any(aids_of(trial.task).values())


def test_stored_data_takes_no_second_kind_of_epoch(trees):
    reading = {"train.data_dir": str(trees.parents[2]), "eval.examples": 20, **NO_AIDS}
    with pytest.raises(InputError, match="repeat_every=5"):
        resolve(with_overrides(default_config(), reading | {"train.repeat_every": 5}))


def test_an_interrupted_build_leaves_nothing(tmp_path, monkeypatch):
    written = []

    def write_then_stop(path, data):
        written.append(path)
        if len(written) == 5:
            raise KeyboardInterrupt
        write(path, data)

    write = storage.write_bytes
    monkeypatch.setattr(storage.files, "write_bytes", write_then_stop)
    with pytest.raises(KeyboardInterrupt):
        build(builders.task("flipflop", length=32), tmp_path)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_flipped_bit_in_a_data_set_is_named(tmp_path):
    task = builders.task("flipflop", length=32)
    folder = build(task, tmp_path)
    for path in flips(contents(folder), 12):
        with pytest.raises(InputError, match=f"{path.name} is damaged"):
            files.StoredData(folder, task)


def test_every_builder_config_describes_itself(tmp_path):
    assert len(BUILDERS["automata"].BUILDER_CONFIGS) == 19
    for kind in BUILDERS.values():
        for config in kind.BUILDER_CONFIGS[:3]:
            builder = kind(data_dir=str(tmp_path), config=config.name)
            assert str(builder.version) == "1.0.0" and "tokens" in builder.info.features


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Data sets that version 0.1.0 built."""
    folder = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(Path(__file__).parents[1] / "stored/data-sets-0.1.0.zip", folder)
    return folder


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*has only plain rows")
@pytest.mark.parametrize("fields", [CYCLES, SETTINGS["extended"], SETTINGS["treecall"]])
def test_a_released_data_set_is_found_whatever_the_aids_and_has_the_samplers_rows(released, fields):
    reading = {"train": {"data_dir": str(released), "curriculum": {"hint_rate": 0}}}
    (trial,) = resolve({"task": fields, "eval": {"examples": 4}, **reading})
    assert trial.train.data == "1.0.0/seed0/8" and not any(aids_of(trial.task).values())
    task = trial.assembly.task
    data = stored_data(trial, task)
    for split in ("train", "test"):
        sampled = list(task.plain_batches(split, 0, data.counts[split]))
        jax.tree.map(np.testing.assert_array_equal, list(data.batches(split, 0, 8)), sampled)

    recipe = data_set_of(trial)
    anew = Recipe(parse_task(fields), 0, recipe.counts)
    assert files.build(anew, task, storage.absolute(released)) == released / recipe.path


def test_aids_are_no_part_of_a_data_sets_name():
    names = {Recipe(parse_task({"zero_hop_share": share}), 0, ()).name for share in (0.0, 0.3)}
    assert len(names) == 1 and Recipe(parse_task({"queries": 3}), 0, ()).name not in names


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*has only plain rows")
def test_a_run_trains_on_stored_rows_with_memory_tokens_on_one_device_or_on_several(
    released, tmp_path
):
    config = {
        "task": CYCLES,
        "model": {"layers": 1, "width": 8, "heads": 1, "mlp_ratio": 0, "memory": {"tokens": 1}},
        "train": {"steps": 30, "warmup_steps": 0, "optimizer": "adamw", "validation_examples": 8},
        "eval": {"examples": 4},
        "signature": {"pairs": 0},
    }
    config["train"] |= {"data_dir": str(released), "curriculum": {"hint_rate": 0}}
    one, several = (
        atrpp_jax.run({**config, "plan": {"layout": layout}}, tmp_path / layout)
        for layout in ("spread", "shared")
    )
    assert list(one.table.log_loss) == pytest.approx(list(several.table.log_loss), rel=1e-3)
    assert one.table.set_index("split").accuracy["train"] > 0.5  # It has met each row 120 times.

    (folder,) = one.folders.values()
    config["train"] |= {"data_dir": "", "init_from": str(folder), "steps": 0}
    sampled = atrpp_jax.run(config, tmp_path / "sampled").table
    assert list(one.table.log_loss[1:]) == pytest.approx(list(sampled.log_loss[1:]), rel=1e-6)
