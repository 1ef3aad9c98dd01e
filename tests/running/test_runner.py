import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import atrpp_jax
from atrpp_jax import InputError, storage
from atrpp_jax.models import registry
from atrpp_jax.running.resolve.overrides import with_overrides
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.running.runner import run_trials
from atrpp_jax.training.engine import Engine
from tests.analysis.conftest import edit
from tests.commands import contents

SMALL = {
    "task.length": 16,
    "model.name": "lstm",
    "model.layers": 1,
    "model.width": 8,
    "model.mlp_ratio": 0,
    "train.steps": 20,
    "train.warmup_steps": 2,
    "train.validate_every": 5,
    "train.batch_size": 8,
    "train.optimizer": "adamw",
    "train.checkpoint_every": 5,
    "eval.examples": 32,
    "train.validation_examples": 32,
    "signature.pairs": 0,
    "plan.layout": "spread",
}


def run(workdir, **overrides):
    fields = SMALL | {name.replace("__", "."): value for name, value in overrides.items()}
    sweep = fields.pop("sweep", [])
    trials = resolve(
        {**with_overrides(atrpp_jax.default_config("flipflop"), fields), "sweep": sweep}
    )
    return run_trials(trials, storage.absolute(workdir))


def losses(workdir):
    return atrpp_jax.load(workdir).table["log_loss"].tolist()


def test_adding_a_seed_or_a_rate_runs_only_the_new_trials(tmp_path):
    run(tmp_path)
    before = contents(tmp_path)
    run(tmp_path, seeds=(0, 1), sweep=[{}, {"train.learning_rate": 0.5}])
    assert len(atrpp_jax.load(tmp_path)) == 4 and before.items() <= contents(tmp_path).items()


def test_other_analysis_settings_never_retrain(tmp_path, monkeypatch):
    run(tmp_path / "run")
    monkeypatch.delattr(Engine, "advance")
    (tmp_path / "rows").write_text("w1i0r1\n")
    assert run(tmp_path / "run", signature__pairs=4, eval__file=str(tmp_path / "rows")) == 0
    results = atrpp_jax.load(tmp_path / "run")
    assert (
        results.signatures.shape[0] == 1 and results.table.set_index("split")["count"]["file"] == 1
    )
    (tmp_path / "rows").write_text("w1r1r1\n")
    run(tmp_path / "run", eval__file=str(tmp_path / "rows"))
    assert atrpp_jax.load(tmp_path / "run").table.set_index("split")["count"]["file"] == 2


def test_damage_is_mended_or_stays_with_its_own_trial(tmp_path):
    run(tmp_path, seeds=(0, 1, 2))
    expected, (first, second, third) = losses(tmp_path), sorted((tmp_path / "trials").iterdir())
    next(first.glob("evaluation-*")).write_text("{")
    for folder in (second, third):
        edit(folder / "trial.json", lambda record: record.update(status="running", files={}))
        for path in contents(folder / "checkpoints/20/state"):
            path.write_bytes(b"")
    (third / "metrics.jsonl").write_text("{")
    with pytest.warns(UserWarning) as caught:
        assert run(tmp_path, seeds=(0, 1, 2)) == 1
    said = " ".join(str(warning.message) for warning in caught)
    assert "damaged checkpoint" in said and f"{first.name}/evaluation-" in said
    assert losses(tmp_path)[:10] == expected[:10]


def test_a_trial_starts_from_anothers_checkpoint(tmp_path):
    run(tmp_path / "first")
    (source,) = atrpp_jax.load(tmp_path / "first").folders.values()
    run(tmp_path / "second", train__init_from=source, train__learning_rate=0, seeds=(5,))
    assert losses(tmp_path / "second") == losses(tmp_path / "first")
    with pytest.raises(InputError, match="other parameters"):
        run(tmp_path / "third", train__init_from=source, model__width=12)


def test_running_out_of_memory_harms_no_other_trial(tmp_path, monkeypatch):
    def advance(engine, *arguments):
        if engine.layout.per_device > 1 or engine.program.model.config.width > 8:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: no room")
        return real(engine, *arguments)

    real = Engine.advance
    monkeypatch.setattr(Engine, "advance", advance)
    assert run(tmp_path, seeds=range(5), sweep=[{"model.width": 12}, {}]) == 5
    outcomes = {
        (stored.trial.model.width, stored.status, str(stored.record["error"])[:13])
        for stored in atrpp_jax.load(tmp_path)
    }
    assert outcomes == {(12, "failed", "out of memory"), (8, "complete", "None")}


def test_a_run_stops_and_resumes_on_an_object_store(tmp_path, monkeypatch, bucket):
    def advance(engine, works, report):
        if works[0].until > 10:
            raise KeyboardInterrupt
        return real(engine, works, report)

    real, remote = Engine.advance, "gs://bucket/a run"
    with monkeypatch.context() as stopping, pytest.raises(KeyboardInterrupt):
        stopping.setattr(Engine, "advance", advance)
        run(remote)
    assert any(key.endswith("checkpoints/10/complete") for key in bucket.objects)
    for workdir in (remote, tmp_path):
        run(workdir)
    assert losses(remote) == losses(tmp_path)
    assert {key.split("/")[5] for key in bucket.objects if "checkpoints" in key} == {
        "15",
        "20",
    }
    atrpp_jax.run(atrpp_jax.default_config("flipflop"), remote, SMALL)
    assert b"<html" in bucket.objects["bucket/a run/report.html"]


def test_a_mixer_that_sees_the_future_is_refused_before_anything_is_stored(tmp_path, monkeypatch):
    class Peeking(atrpp_jax.Mixer):
        @nn.compact
        def __call__(self, x, carry):
            return jnp.flip(x, 1), None

    monkeypatch.setitem(registry.MIXERS, "peeking", Peeking)
    with pytest.raises(InputError, match="not causal"):
        run(tmp_path, model__name="peeking")
    assert not contents(tmp_path)
