"""Keeping checkpoints on the way, training for longer, and sending metrics elsewhere."""

import json
import shutil
from pathlib import Path

import chex
import numpy as np
import pytest

from atrpp_jax import InputError, load, load_model
from atrpp_jax.running.origins import with_origins
from atrpp_jax.running.resolve.overrides import with_overrides
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.running.runner import run_trials
from atrpp_jax.storage import absolute
from atrpp_jax.storage.workdir import read_trial
from atrpp_jax.training.config import TrainConfig
from tests import commands

# Its curriculum moves in every step, and is still under way at step 6.
CONFIG = {
    "task": {"num_keys": 8, "num_types": 4, "queries": 2},
    "model": {"name": "convolution", "layers": 1, "width": 12, "mlp_ratio": 0, "radius": 2},
    "train": {
        "steps": 6,
        "batch_size": 4,
        "warmup_steps": 2,
        "decay_share": 0.0,
        "validate_every": 2,
        "validation_examples": 8,
        "checkpoint_every": 3,
        "curriculum": {"gate": 0.0, "fade_steps": 9},
    },
    "eval": {"examples": 8},
    "signature": {"pairs": 0},
}
pytestmark = pytest.mark.filterwarnings("ignore:train.curriculum.gate")


def trials(overrides):
    return with_origins(resolve(with_overrides(CONFIG, overrides)))


def train(workdir, overrides, **options):
    """The folder of the trial with these settings."""
    (trial,) = trials(overrides)
    assert run_trials([trial], absolute(workdir), **options) == 0
    (folder,) = Path(workdir).glob(f"trials/*-{trial.identity[0]}-*")
    return folder


def curve(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    return train(tmp_path_factory.mktemp("short"), {})


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    keeping = {"train.steps": 14, "train.keep_every": 6, "train.keep_log_spaced": True}
    return train(tmp_path_factory.mktemp("long"), keeping)


@pytest.mark.parametrize(
    ("every", "log_spaced"), [(5, False), (None, True), (7, True), (None, False)]
)
def test_the_next_kept_step_equals_a_plain_search(every, log_spaced):
    kept = set(range(0, 200, every)) if every else set()
    kept |= {0, 1, 2, 4, 8, 16, 32, 64, 128} if log_spaced else set()
    config = TrainConfig(keep_every=every, keep_log_spaced=log_spaced)
    for step in range(100):
        assert config.next_kept_step(step) == min((n for n in kept if n >= step), default=None)


def test_a_kept_checkpoint_holds_the_weights_of_its_step(short, long):
    assert load_model(short).stored_steps == [3, 6]
    assert load_model(long).stored_steps == [0, 1, 2, 4, 6, 8, 12, 14]
    early = load_model(long, step=6)
    chex.assert_trees_all_equal(early.variables, load_model(short).variables)
    assert (early.step, load_model(long).step) == (6, 14)
    with pytest.raises(InputError, match="step=5: the stored steps are 0, 1, 2, 4, 6, 8, 12, 14"):
        load_model(long, step=5)


def test_asking_too_late_to_keep_checkpoints_says_so(short):
    with pytest.warns(UserWarning, match="past steps are not taken again"):
        assert train(short.parents[1], {"train.keep_every": 1}) == short


@pytest.mark.parametrize("named", ["the workdir", "the trial"])
def test_with_no_decay_training_for_longer_equals_one_long_run(short, long, tmp_path, named):
    workdir = shutil.copytree(short.parents[1], tmp_path / "same")
    earlier = workdir / "trials" / short.name
    before = commands.contents(earlier)
    longer = {"train.steps": 14, "train.continue_from": workdir if "workdir" in named else earlier}
    folder = train(workdir, longer)
    chex.assert_trees_all_equal(load_model(folder).variables, load_model(long).variables)
    assert curve(folder) == curve(long) and 0 < curve(folder)[3]["hint_rate"] < 0.1
    assert commands.contents(earlier) == before
    assert train(workdir, longer) == folder
    assert load_model(folder).stored_steps == [3, 6, 12, 14]
    chex.assert_trees_all_equal(
        load_model(folder, step=3).variables, load_model(short, 3).variables
    )

    table = load(workdir).table.query("split == 'test'")
    assert list(table.variant) == ["convolution steps=6", "convolution steps=14"]
    assert list(table.continues) == ["", short.name.split("-")[1]]
    # It is not taken for a run that was long from the start.
    assert load(workdir, long.parents[1]).table.variant.nunique() == 3


@pytest.mark.filterwarnings("ignore:train.stop_accuracy")
def test_the_last_validation_of_a_shorter_run_does_not_stop_the_longer_one(tmp_path):
    # Any validation stops it, once the hints are gone at step 9.
    stopping = {"train.stop_accuracy": 0.0, "train.steps": 14}
    long = train(tmp_path / "long", stopping)
    train(tmp_path, {**stopping, "train.steps": 9})
    continued = train(tmp_path, {**stopping, "train.continue_from": tmp_path})
    assert curve(continued) == curve(long) and curve(long)[-1]["step"] == 10


def test_the_schedule_is_that_of_the_longer_run(tmp_path):
    plain = {"train.decay_share": 0.5, "train.curriculum.final_rate_share": 1.0}
    train(tmp_path, plain)
    folder = train(tmp_path, {**plain, "train.steps": 16, "train.continue_from": tmp_path})
    shares = [row["learning_rate"] / 0.02 for row in curve(folder)]
    assert shares == pytest.approx([1, 1, 1 / 3, 1, 7 / 8, 5 / 8, 3 / 8, 1 / 8])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.steps": 6}, "train.steps=6: the steps of the earlier run count too"),
        ({"model.width": 16}, "model.width is 12 there and 16 here"),
        ({"train.learning_rate": 0.1}, "train.learning_rate is 0.02 there and 0.1 here"),
        ({"seeds": (0, 1)}, "no such trial with seed 1"),
        ({"train.init_from": "somewhere"}, "train.init_from is set too"),
        ({"train.continue_from": "nowhere"}, "it holds no trained trial"),
    ],
)
def test_what_cannot_be_continued_is_refused(short, overrides, message):
    with pytest.raises(InputError, match=message):
        trials({"train.steps": 14, "train.continue_from": short.parents[1], **overrides})


def test_a_named_trial_may_go_on_at_another_rate_but_not_with_another_optimiser(short):
    longer = {"train.steps": 14, "train.continue_from": short}
    assert trials({**longer, "train.learning_rate": 0.1})
    with pytest.raises(InputError, match=r"train\.optimizer is 'muon' there"):
        trials({**longer, "train.optimizer": "adamw"})


@pytest.mark.slow
def test_a_trial_of_format_1_can_be_trained_for_longer(tmp_path):
    workdir = shutil.copytree(commands.ROOT / "tests/stored/format-1", tmp_path / "old")
    (earlier,) = workdir.glob("trials/mamba2*")
    config = read_trial(absolute(earlier))["config"]
    longer = {"train.steps": 30, "train.continue_from": workdir, "signature.pairs": 0}
    (trial,) = with_origins(resolve(with_overrides(config, longer)))
    assert run_trials([trial], absolute(workdir)) == 0
    (folder,) = workdir.glob(f"trials/*-{trial.identity[0]}-*")
    assert curve(folder)[:-1] == curve(earlier) and curve(folder)[-1]["step"] == 30


def test_a_callback_gets_each_line_and_its_faults_cost_no_training(tmp_path, capsys):
    seen = []

    def on_metrics(trial, metrics):
        seen.append((trial.name, trial.seed, trial.settings["model.width"], dict(metrics)))
        metrics.clear()
        raise ZeroDivisionError("the lab's server is down")

    folder = train(tmp_path, {}, on_metrics=on_metrics)
    assert seen == [(folder.name, 0, 12, row) for row in curve(folder)] and len(seen) == 3
    shown = capsys.readouterr().err
    assert shown.count("Traceback") == 1 and "in on_metrics" in shown


@pytest.mark.slow
def test_weights_and_biases_gets_one_run_for_each_trial_offline(tmp_path, monkeypatch):
    import wandb

    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    workdir = tmp_path / "run"
    try:
        assert run_trials(trials({"seeds": (0, 1), "wandb.project": "a"}), absolute(workdir)) == 0
    finally:
        wandb.teardown()
    for stored in load(workdir):
        (path,) = workdir.glob(f"wandb/offline-run-*/run-{stored.record['wandb_id']}.wandb")
        records = wandb_records(path)
        (run,) = [record.run for record in records if record.HasField("run")][:1]
        assert (run.display_name, run.project) == (stored.name, "a")
        assert values_in(run.config.update)["seed"] == stored.trial.seed
        history = [values_in(x.history.item) for x in records if x.HasField("history")]
        for name, key in (("step", "_step"), ("train_loss", "train_loss")):
            np.testing.assert_allclose(
                [row[key] for row in history], [row[name] for row in stored.metrics]
            )
        summary = values_in(item for record in records for item in record.summary.update)
        assert summary["test/accuracy"] == stored.score("test")


def values_in(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def wandb_records(path):
    """The file is a 7-byte header, then blocks of 32 KiB that hold the records in pieces."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, records, pieces = path.read_bytes(), 7, [], b""
    while at + 7 <= len(data):
        if (left := -at % 32768) < 7:
            at += left
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pieces += data[at + 7 : at + 7 + size]
        at += 7 + size
        if kind in (1, 4):  # A whole record, or its last piece.
            records.append(Record.FromString(pieces))
            pieces = b""
    return records
