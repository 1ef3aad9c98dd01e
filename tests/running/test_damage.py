"""Flipped bits, and a storage service that fails for a while."""

import json
import pwd
import random
import shutil
import warnings

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import atrpp_jax
from atrpp_jax import InputError, storage
from atrpp_jax.analysis.loading import load_trial
from atrpp_jax.analysis.report import write_report
from atrpp_jax.storage import workdir
from atrpp_jax.training.engine import Engine
from atrpp_jax.training.metrics import MetricsLog
from tests.commands import ROOT, contents
from tests.running.test_runner import losses, run


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    run(folder, signature__pairs=4)
    return folder


@pytest.fixture
def trial(whole, tmp_path):
    return next(shutil.copytree(whole, tmp_path / "run").glob("trials/*"))


def flips(paths, count):
    """Each file in turn has one bit flipped, and is then put back."""
    draws = random.Random(0)
    for path in (sorted(paths) * count)[:count]:
        original = path.read_bytes()
        data = bytearray(original)
        data[draws.randrange(len(data))] ^= 1 << draws.randrange(8)
        path.write_bytes(data)
        yield path
        path.write_bytes(original)


def test_every_flipped_bit_in_a_checkpoint_is_refused_by_the_files_name(trial):
    for path in flips(contents(trial / "checkpoints/20"), 30):
        with pytest.raises(InputError, match=f"{path.name} is damaged"):
            atrpp_jax.load_model(trial)


def test_weights_of_format_1_must_still_give_their_stored_loss(trial):
    """They have no checksums. Here the weights of an earlier step stand for flipped ones."""
    (trial / "checkpoints/20/complete").write_text("")
    atrpp_jax.load_model(trial)
    shutil.rmtree(trial / "checkpoints/20/state")
    shutil.copytree(trial / "checkpoints/15/state", trial / "checkpoints/20/state")
    with pytest.raises(InputError, match="no longer give their stored loss"):
        atrpp_jax.load_model(trial)


@pytest.mark.parametrize(
    "pattern",
    ["trial.json", "evaluation-*", "signature-*.json", "signature-*.npz", "metrics.jsonl"],
)
def test_a_flipped_bit_in_a_result_is_named_or_changes_nothing(trial, pattern):
    def stored():
        results = atrpp_jax.load(trial.parents[1])
        values = [(x.record, x.evaluation, x.signature, x.metrics) for x in results]
        return values, results.notes_on_files()

    expected, named = stored()[0], 0
    for path in flips(trial.glob(pattern), 40):
        with warnings.catch_warnings(action="ignore"):
            values, notes = stored()
        is_named = any(f"{path.name} is damaged" in note for note in notes)
        assert is_named or values == expected  # As when 1e-05 becomes 1E-05.
        named += is_named
    assert named > 35


def test_another_layout_of_a_record_is_no_damage(trial):
    path = trial / "trial.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()), indent=2, sort_keys=True), newline="\r\n"
    )
    assert workdir.read_trial(trial)["status"] == "complete"


def test_damaged_arrays_are_named_in_the_report_and_measured_again(trial):
    (path,) = trial.glob("*.npz")
    arrays = dict(np.load(path))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.warns(UserWarning, match=path.name):
        write_report(atrpp_jax.load(trial.parents[1]), storage.absolute(trial.parents[1]))
    assert f"This cannot be drawn: {path}" in (trial.parents[1] / "report.html").read_text()
    with pytest.warns(UserWarning, match="computing it again"):
        run(trial.parents[1], signature__pairs=4)
    np.testing.assert_equal(dict(np.load(path)), arrays)


def test_arrays_of_format_1_never_give_a_traceback(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/format-1", tmp_path / "old")
    stored = next(iter(atrpp_jax.load(folder)))
    expected, refused = workdir.read_arrays(stored.folder, stored.signature), 0
    for _ in flips(folder.glob("trials/mamba2*/*.npz"), 40):
        signature = load_trial(stored.folder).signature
        try:
            np.testing.assert_equal(workdir.read_arrays(stored.folder, signature), expected)
        except InputError as error:
            refused += 1
            assert "npz is damaged" in str(error) and "damaged arrays" in signature["outdated"]
    assert refused


@pytest.mark.parametrize(
    ("kind", "place"), [("rb", "10/state"), ("info", "10/complete"), ("list", "")]
)
def test_an_outage_stops_a_run_and_deletes_nothing(whole, bucket, monkeypatch, kind, place):
    def advance(engine, works, report):
        if works[0].until > 10:
            raise KeyboardInterrupt
        return real(engine, works, report)

    def fail(rule):
        monkeypatch.setattr(bucket, "failing", staticmethod(rule))

    real, remote = Engine.advance, "gs://bucket/run"
    with monkeypatch.context() as stopping, pytest.raises(KeyboardInterrupt):
        stopping.setattr(Engine, "advance", advance)
        run(remote)
    before = dict(bucket.objects)
    fail(lambda request, path: request == kind and f"checkpoints/{place}".rstrip("/") in path)
    with pytest.raises(OSError, match="503"):
        run(remote)
    assert bucket.objects == before

    fail(lambda *_: False)
    assert run(remote) == 0 and losses(remote) == losses(whole)


def row(step):
    return {"step": step, "hint_rate": 0, "validation_accuracy": 0.5, "validation_log_loss": 0.1}


def test_metrics_cost_a_few_times_their_size_on_an_object_store(bucket, tmp_path):
    folder = storage.absolute("gs://bucket/trial")
    log = MetricsLog(folder, 0)
    for step in range(1, 301):
        log.add(row(step))
    assert workdir.read_metrics(folder) == [row(step) for step in range(1, 301)]
    uploaded = sum(bucket.written)
    log = MetricsLog(folder, 280)  # As after a kill.
    for step in (281, 282):
        log.add(row(step) | {"hint_rate": 1})
    assert [line["hint_rate"] for line in workdir.read_metrics(folder)] == [0] * 280 + [1, 1]
    log.finish()
    assert sum("metrics" in name for name in bucket.objects) == 1
    assert uploaded < 3.5 * sum(map(len, bucket.objects.values()))
    storage.write_folder(storage.absolute(tmp_path), storage.read_folder(folder))
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("hint_rate")
    assert [event.step for event in events] == list(range(1, 283))


def test_metrics_are_appended_on_a_disk_and_a_torn_line_is_dropped(tmp_path):
    folder, path = storage.absolute(tmp_path), tmp_path / "metrics.jsonl"
    log = MetricsLog(folder, 0)
    log.add(row(1))
    with path.open("rb") as following:  # As `tail -f` does. A rewrite would make another file.
        log.add(row(2))
        assert len(following.readlines()) == 2
    path.write_bytes(path.read_bytes() + b'{"step": 3, "hi')
    MetricsLog(folder, 2, log.checksum).add(row(3))
    assert workdir.read_metrics(folder) == [row(1), row(2), row(3)]


def test_a_missing_record_is_named_and_running_again_keeps_every_analysis(trial, whole):
    kept = {path: data for path, data in contents(trial).items() if path.name != "trial.json"}
    shutil.copytree(next(whole.glob("trials/*")), trial.parent / "copy")
    (trial / "trial.json").unlink()
    with pytest.warns(UserWarning, match=f"{trial.name}: its trial.json is missing"):
        atrpp_jax.load(trial.parents[1])
    shutil.rmtree(trial.parent / "copy")
    run(trial.parents[1])
    assert kept.items() <= contents(trial).items() and losses(trial.parents[1]) == losses(whole)


def test_files_open_whoever_owns_them(whole, monkeypatch):
    """In a container, a file's owner often has no name."""
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert len(atrpp_jax.load(whole)) == 1
