"""Stored data for recipes that have hints, aids or rungs."""

import argparse
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import atrpp_jax
from atrpp_jax import InputError, Ladder, Task, aid, register_task
from atrpp_jax.datasets.files import StoredData
from atrpp_jax.running import training_data
from atrpp_jax.running.resolve.overrides import with_overrides
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.running.resolve.stored_rows import data_set_of
from atrpp_jax.tasks.registry import aids_of
from atrpp_jax.tasks.stages import Stage, hint_level
from experiments import data as command
from tests import solver
from tests.builders import training_batch
from tests.tasks.named_rows import assert_same_mean
from tests.tasks.test_generators import Previous


class Telling(Task):
    """Its rows show their hints, their aid and their rung: 100 r, 100 a and the length."""

    size: int = 3
    ease: float = aid(0.25, "It shows in the second token.", words="{:.0%} ease")
    vocabulary = range(101)

    def sample(self, key, split):
        return self.sample_with_hints(key, 0.0)

    def sample_with_hints(self, key, hint_rate):
        shown = jnp.round(100 * jnp.array([hint_rate, self.ease])).astype(int)
        tokens = jnp.append(shown, jax.random.randint(key, (self.size,), 0, 100))
        return tokens, jnp.full(len(tokens), -1).at[-1].set(tokens[-2])

    def ladder(self):
        return Ladder("tokens", {size: dataclasses.replace(self, size=size) for size in (2, 3)})


CONFIG = {
    "task": {"name": "telling"},
    "model": {"name": "convolution", "layers": 1, "width": 8, "mlp_ratio": 0},
    "train": {"curriculum": {"hint_rate": 0.5}, "optimizer": "adamw", "warmup_steps": 0},
    "eval": {"examples": 4},
    "signature": {"pairs": 0},
}


def build(config, folder, count=64):
    """As `atrpp data build` does."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(command, "chosen_config", lambda flags: (None, config))
        command.build(argparse.Namespace(data_dir=str(folder), count=count, seed=None))
    return with_overrides(config, {"train.data_dir": str(folder)})


@pytest.fixture(autouse=True)
def registered():
    register_task("telling", Telling)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    register_task("telling", Telling)
    return build(CONFIG, tmp_path_factory.mktemp("stages"))


def data_of(config):
    (trial,) = resolve(config)
    return training_data.stored_data(trial, trial.assembly.task)


def test_each_stage_holds_rows_with_its_own_hints_aids_and_rungs(config):
    data = data_of(config)
    for level, rate in enumerate([0, 10, 20, 30, 40, 50]):
        batch = data.training_batch(16, 0, 0, Stage(0, level))
        assert batch.tokens.shape == (16, 4) and (batch.tokens[:, :2] == [rate, 25]).all()
        assert (batch.targets[:, -1] == batch.tokens[:, -2]).all()
    top = data.training_batch(64, 0, 0, Stage(1, 0))
    assert set(top.length) == {4, 5} and len(np.unique(top.tokens, axis=0)) == 64
    assert not next(data.batches("test", 0, 4)).tokens[:, :2].any()


def test_the_rows_that_count_as_seen_are_those_that_were_read(config):
    data, stage = data_of(config), Stage(0, 5)
    read = [data.training_batch(8, 3, step, stage).tokens for step in (2, 7, 8)]
    (counted,) = data.rows_read(8, 3, [range(2, 3), range(7, 9)], stage)
    np.testing.assert_array_equal(
        *(np.unique(x, axis=0) for x in (np.vstack(read), counted.tokens))
    )


@pytest.mark.parametrize(
    ("field", "value"), [("train.curriculum.hint_rate", 0.4), ("task.ease", 0.5)]
)
def test_other_hints_or_aids_never_reuse_old_rows(config, field, value):
    with pytest.raises(InputError, match=f"no data set there has this task, with.*{field}={value}"):
        resolve(with_overrides(config, {field: value}))


CLIMB = {
    "task": {"hops": (1, 2), "max_nodes": 9, "num_keys": 18, "queries": 9, "zero_hop_share": 0.3},
    "train": {"climb": True},
    "eval": {"examples": 4},
}


def readings_of(task, examples):
    """For each row, what its tokens show of its rung, its aid and its hints."""
    for tokens, targets in solver.rows(task, examples):
        reading = solver.read(tokens)
        assert reading.answers == targets
        hops = np.array([hops for _, hops, _ in reading.queries])
        is_hinted = [int(key) % 4 == int(kind) % 4 for key, kind in reading.type.items()]
        yield len(reading.type), np.mean(hops == 0), np.mean(hops == 2), np.mean(is_hinted)


@pytest.mark.slow
def test_stored_trees_have_the_hints_aids_and_rungs_of_those_that_training_would_sample(tmp_path):
    config = build(CLIMB, tmp_path, count=512)
    (trial,) = resolve(config)
    task, data, aids = trial.assembly.task, data_of(config), aids_of(trial.task)
    assert trial.task.rung_hops == (1, 2) and aids["zero_hop_share"] == 0.3

    train = dataclasses.replace(trial.train, data_seed=0)
    means = []
    for rung, faded in [(0, 0), (0, 150), (0, 250), (1, 250)]:
        stage = Stage(rung, hint_level(train.curriculum, faded))
        stored = list(readings_of(task, data.training_batch(128, 0, 0, stage)))
        drawn = training_batch(task.rung_tasks[rung], train, aids, 0, faded, 128)
        assert_same_mean(stored, list(readings_of(task, jax.device_get(drawn))))
        means.append(np.mean(stored, 0))
    records, zero_hops, two_hops, hinted = np.transpose(means)
    assert hinted[0] > hinted[1] + 0.05 > hinted[2] + 0.1 and hinted[2] < 0.3
    assert records[3] > records[2] + 0.5 and two_hops[3] > two_hops[2] == 0 and all(zero_hops > 0.2)

    # The climb is scored on the plain task's data set, which has the climbing task's own rows.
    plain = {"train.climb": False, "train.curriculum.hint_rate": 0, "task.zero_hop_share": 0}
    assert data_set_of(resolve(with_overrides(config, plain))[0]).path == data_set_of(trial).path
    stored, drawn = next(data.batches("length", 0, 4)), task.examples("length", 0, 4)
    jax.tree.map(np.testing.assert_array_equal, stored, drawn)


def test_a_changed_aid_is_refused_and_does_not_fall_back_on_plain_rows(tmp_path):
    class Flat(Telling):
        ladder = Task.ladder

    register_task("telling", Flat)
    config = build(with_overrides(CONFIG, {"train.curriculum.hint_rate": 0}), tmp_path, count=4)
    with pytest.raises(InputError, match=r"with task.ease=0.5; run `atrpp data build`"):
        resolve(with_overrides(config, {"task.ease": 0.5}))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:train.curriculum.gate")
def test_a_run_fades_its_hints_and_climbs_on_stored_rows(config, tmp_path, monkeypatch):
    def noting(data, size, seed, step, stage):
        read.add((step, stage))
        return stored_batch(data, size, seed, step, stage)

    read, stored_batch = set(), StoredData.training_batch
    monkeypatch.setattr(StoredData, "training_batch", noting)
    schedule = {"steps": 30, "validate_every": 10, "climb_accuracy": 0, "validation_examples": 8}
    schedule |= {"curriculum.gate": 0, "curriculum.fade_steps": 13}
    config = with_overrides(config, {f"train.{name}": value for name, value in schedule.items()})
    results = atrpp_jax.run(config, tmp_path)
    assert list(results.curves.level) == [2, 2, 3] and list(results.curves.hint_rate > 0) == [
        1,
        0,
        0,
    ]
    # Hints of 13 steps have 5 levels. Each step reads the split of its own moment.
    levels = [5, 5, 5, 4, 4, 4, 3, 3, 2, 2, 2, 1, 1, *[0] * 17]
    assert {(step, Stage(step // 20, level)) for step, level in enumerate(levels)} <= read
    assert "25% ease" in results.table.curriculum.iloc[0]


def test_a_generators_rows_are_stored_with_their_lengths(tmp_path):
    register_task("previous", Previous)
    config = build({**CONFIG, "task": {"name": "previous"}, "train": {}}, tmp_path, count=200)
    (trial,) = resolve(config)
    stored = list(data_of(config).batches("train", 0, 200))
    drawn = list(trial.assembly.task.batches("train", 0, 200))
    jax.tree.map(np.testing.assert_array_equal, stored, drawn)
    assert len(set(stored[0].length)) > 1 and len(list(tmp_path.iterdir())) == 1
