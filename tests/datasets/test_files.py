import json
import subprocess
import sys

import jax
import numpy as np
import pytest

from atrpp_jax import InputError, default_config, storage
from atrpp_jax.datasets import files
from atrpp_jax.datasets.builders import BUILDERS
from atrpp_jax.datasets.catalogue import Recipe
from atrpp_jax.running.resolve.overrides import with_overrides
from atrpp_jax.running.resolve.resolution import data_set_of, resolve
from tests import builders
from tests.commands import TINY, contents, results, run
from tests.running.test_damage import flips

NO_AIDS = {"train.curriculum.hint_rate": 0}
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
        {},
        {"name": "flipflop", "length": 32},
        {"name": "automata", "automaton": "S4", "length": 12, "reveal": 0.5},
        pytest.param({"name": "pointer_chasing", "distractors": 1}, marks=pytest.mark.slow),
        pytest.param(
            {
                "question": "pair",
                "edges": 2,
                "tool_calls": True,
                "active_types": 2,
                "max_nodes": 12,
            },
            marks=pytest.mark.slow,
        ),
        pytest.param({"name": "recall"}, marks=pytest.mark.slow),
        pytest.param({"name": "treecall"}, marks=pytest.mark.slow),
    ],
    ids=str,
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
    assert row["tree_parent"] == expected.hidden.document.parent[3].tolist()
    assert row["query_referent"] == expected.hidden.queries.referent[3].tolist()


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


@pytest.mark.slow
def test_a_run_trains_on_built_data_and_scores_it_as_the_sampler_does(tmp_path):
    flags = [*TINY, *(f"--config.{name}={value}" for name, value in NO_AIDS.items())]
    run("experiments.data", "build", *flags, f"--data_dir={tmp_path}/data", "--count=300")
    flags += [f"--config.train.data_dir={tmp_path}/data", "--config.train.steps=30"]
    for count in (1, 2):
        run("experiments.run", *flags, f"--workdir={tmp_path}/{count}", devices=count)
    (trial,) = (tmp_path / "1/trials").iterdir()
    sampled = [*TINY, f"--config.train.init_from={trial}", "--config.train.steps=0"]
    run("experiments.run", *sampled, f"--workdir={tmp_path}/sampled", devices=1)
    one, two, again = (
        [float(row["log_loss"]) for row in results(tmp_path / name)]
        for name in ("1", "2", "sampled")
    )
    assert one == pytest.approx(two, rel=1e-3) and one[1:] == pytest.approx(again[1:], rel=1e-6)
