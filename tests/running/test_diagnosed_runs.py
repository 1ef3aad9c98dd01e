"""The diagnosis through a run, its tables and its report."""

import pytest

import atrpp_jax
from experiments.configs import diagnoses
from tests.commands import results

pytestmark = pytest.mark.slow


def test_a_run_cut_short_gains_its_diagnosis_with_no_more_training(tmp_path):
    config = atrpp_jax.default_config("capacity")
    config.task.update(keys=16, pairs=4, values=4)
    config.model.update(layers=1, width=16, heads=1, positions="none")
    config.train.update(steps=50, batch_size=16, learning_rate=0.005, warmup_steps=10)
    config.train.update(validate_every=5, steps_per_dispatch=5, decay_share=0.0)
    config.eval.update(examples=256, diagnose=False)
    assert set(atrpp_jax.run(config, tmp_path).table["failure"]) == {""}
    weights = {path: path.stat().st_mtime for path in tmp_path.glob("trials/*/checkpoints/*/*")}

    config.eval.diagnose = True
    assert "because it is still learning" in repr(atrpp_jax.run(config, tmp_path))
    assert weights and all(path.stat().st_mtime == time for path, time in weights.items())
    for row in results(tmp_path):
        assert (row["failure"], row["failure_on"]) == ("still_learning", "test")
        assert 0 < float(row["failure_low"]) <= float(row["failure_share"]) <= 1


def test_the_tables_and_the_report_have_each_failed_split_rung_and_tracks(tmp_path):
    config = diagnoses.get_config()
    config.eval.examples = 256
    ladder = {**diagnoses.CIRCUITS["hop 3"], "task.hops": (1,), "task.rung_hops": (1, 2)}
    ladder |= {"label": "ladder", "task.num_keys": 8, "task.num_types": 4, "task.active_types": 4}
    config.sweep = [{"label": "drifts", **diagnoses.CIRCUITS["drifts"]}, ladder]
    found = atrpp_jax.run(config, tmp_path)
    table = found.table.set_index(["variant", "split"])[["failure", "failure_on", "tracks"]]
    assert tuple(table.loc["ladder", "test"]) == ("hop 2", "2 hops", "")
    assert tuple(table.loc["drifts", "test"]) == ("", "", "drifts")
    assert tuple(table.loc["drifts", "length"]) == ("unexplained", "length", "drifts")
    assert {row["on"] for row in results(tmp_path, "diagnoses.csv")} == {"2 hops"}
    page = (tmp_path / "report.html").read_text()
    for text in ("It fails at 2 hops, with", "Why it fails", "The machine it learned"):
        assert text in page
