"""Examples that a trial's first weights trained on count as seen, and so does stored data."""

import shutil

import pytest

import atrpp_jax
from atrpp_jax import storage
from atrpp_jax.running.resolve.overrides import with_overrides
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.running.runner import run_trials
from atrpp_jax.storage import workdir as layout
from tests import commands
from tests.tasks.own_tasks import Copy
from tests.tasks.test_own_tasks import edited

pytestmark = pytest.mark.slow

CONFIG = {
    "task": {"name": "copy", "length": 4},  # It has 81 words.
    "model": {"name": "lstm", "layers": 1, "width": 8, "mlp_ratio": 0},
    "train": {"steps": 60, "warmup_steps": 1},
    "eval": {"examples": 128},
    "signature": {"pairs": 0},
}


def run(workdir, config=CONFIG, **overrides):
    assert run_trials(resolve(with_overrides(config, overrides)), storage.absolute(workdir)) == 0
    (stored,) = atrpp_jax.load(workdir)
    return stored


def test_the_examples_of_the_trial_that_it_starts_from_are_seen(tmp_path):
    atrpp_jax.register_task("copy", Copy)
    assert 0 < run(tmp_path / "alone", **{"train.steps": 1}).score("test", "seen_share") < 0.5
    start = {"train.steps": 1, "train.init_from": str(run(tmp_path / "first").folder)}
    tuned = run(tmp_path / "tuned", **start)
    assert tuned.score("test", "seen_share") == 1

    record = layout.read_trial(tuned.folder)
    del record["earlier_training"]  # As version 0.1.0 stored it.
    layout.write_trial(tuned.folder, record)
    assert run(tmp_path / "tuned", **start, **{"eval.seed": 1}).score("test", "seen_share") == 1

    def reversed_word(self, key, split):
        return self.encode(Copy.sample(self, key, split)[0][3::-1])

    atrpp_jax.register_task("copy", edited(sample=reversed_word))
    with pytest.warns(UserWarning, match="no split can count as solved.*has changed"):
        assert "may have trained on these" in run(tmp_path / "edited", **start).reason


def test_stored_data_is_compared_wherever_it_has_moved(tmp_path):
    flags = ["--config=flipflop", "--config.task.length=16", "--config.eval.examples=128"]
    commands.run("atrpp_jax", "data", "build", *flags, f"--data_dir={tmp_path}/a", "--count=256")
    config = {**CONFIG, "task": {"name": "flipflop", "length": 16}}
    first = run(tmp_path / "first", config, **{"train.data_dir": f"{tmp_path}/a"})
    assert first.score("train", "seen_share") == 1 and 0 < first.score("test", "seen_share") < 1

    shutil.move(tmp_path / "a", tmp_path / "b")
    longer = {"train.steps": 70, "train.continue_from": str(tmp_path / "first")}
    second = run(tmp_path / "second", config, **longer, **{"train.data_dir": f"{tmp_path}/b"})
    assert second.score("test", "seen_share") == first.score("test", "seen_share")


def test_an_evaluation_from_another_seed_or_without_its_checksum_is_damage(tmp_path):
    atrpp_jax.register_task("copy", Copy)
    trials = resolve({**CONFIG, "seeds": (0, 1)})
    run_trials(trials, storage.absolute(tmp_path))
    ours, theirs = sorted(tmp_path.glob("trials/*/evaluation-*"))
    original = storage.read_record(ours)
    for spoil in (lambda: shutil.copy(theirs, ours), lambda: storage.write_json(ours, original)):
        spoil()
        with pytest.warns(UserWarning, match="skipping the damaged trial"):
            assert len(atrpp_jax.load(tmp_path)) == 1
    with pytest.warns(UserWarning, match="computing it again"):
        run_trials(trials, storage.absolute(tmp_path))
    assert storage.read_record(ours) == original
