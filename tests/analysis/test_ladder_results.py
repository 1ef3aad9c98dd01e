"""A ladder is shown by how high it gets, and not by its easy base task."""

import json

import pytest

from atrpp_jax import load, plots, stats, storage
from atrpp_jax.storage.workdir import metrics_checksum
from tests.analysis.conftest import add_trial, edit
from tests.commands import results

LEVELS = (8, 16, 32)
CURVE = [(8, 0.5), (8, 0.96), (16, 0.3), (16, 0.4)]  # The level, and the accuracy on that rung.


def add_climber(workdir, seed, passed, own_records=8, status="complete"):
    """It is perfect on its task's own test split, and passes that many rungs."""
    fields = {"task.rung_records": LEVELS, "task.max_nodes": own_records}
    folder = add_trial(workdir, fields, seed, status, test=1.0, validation=1.0)
    base = {"hint_rate": 0, "validation_accuracy": 1.0, "validation_log_loss": 0.0}
    lines = [
        {"step": step, **base, "level": level, "tokens": step, "rung_accuracy": accuracy}
        for step, (level, accuracy) in enumerate(CURVE, 1)
    ]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    costs = [{"level": level, "flops_per_token": 1, "state_size": 1} for level in LEVELS]
    training = {"steps": 4, "metrics_checksum": metrics_checksum(lines)}
    ladder = {"unit": "records", "rungs": costs}
    edit(folder / "trial.json", lambda record: record.update(ladder=ladder, training=training))
    edit(folder / "trial.json", lambda record: record["files"].update(signature="", certificate=""))

    path = storage.absolute(next(folder.glob("evaluation-*")))
    test = next(row for row in storage.read_record(path)["splits"] if row["split"] == "test")
    rungs = [
        {**test, "level": level, "accuracy": 0.99 if rung < passed else 0.3, "answers": []}
        for rung, level in enumerate(LEVELS)
    ]
    edit(path, lambda evaluation: evaluation.update(rungs=rungs))


@pytest.fixture
def climbers(tmp_path):
    for seed, (passed, status) in enumerate([(1, "complete"), (2, "complete"), (3, "failed")]):
        add_climber(tmp_path, seed, passed, status=status)
    return tmp_path


def test_the_table_for_a_paper_has_the_frontier_and_not_the_base_task(climbers):
    latex = stats.best(load(climbers).select(status="complete")).to_latex()
    assert "8, 16 records & 1.5 &" in latex and "1.000" not in latex and "solved &" not in latex
    assert "8, 16, - records & 1.0 &" in stats.best(load(climbers)).to_latex()


def test_another_split_is_said_to_be_of_the_base_task(climbers):
    choice = stats.best(load(climbers), split="length")
    assert "base task" in choice.to_latex() and "base task" in choice.table["note"][0]


def test_a_ladder_that_ends_on_its_task_keeps_that_accuracy(tmp_path):
    add_climber(tmp_path, 0, passed=3, own_records=32)
    latex = stats.best(load(tmp_path)).to_latex()
    assert "32 records" in latex and "1.000" in latex and "base task" not in latex


def test_the_learning_curve_is_on_the_rung_in_training(climbers):
    (axes,) = plots.learning_curves(load(climbers).select(seed=0)).axes
    assert [list(line.get_ydata()) for line in axes.lines[:2]] == [[0.5, 0.96], [0.3, 0.4]]
    assert [text.get_text() for text in axes.texts] == ["ends on 16 records"]


def test_the_report_and_its_summary_lead_with_the_climb(climbers, report):
    page = report(climbers)
    assert "the hardest that it solves is, by seed: 8 records, 16 records, none (fail" in page
    row = results(climbers, "summary.csv")[0]
    assert row["rungs_passed"] == "1.0" and "base task" in row["note"]
    _, means, *_ = plots.ladder(load(climbers)).axes[0].lines
    assert means.get_ydata()[0] == pytest.approx((0.99 + 0.99 + 0.225) / 3)


def test_two_ladders_are_compared_by_their_rungs_and_not_their_base_task(tmp_path):
    for name, rungs in {"high": (3, 2, 3), "low": (1, 0, 1)}.items():
        for seed, passed in enumerate(rungs):
            add_climber(tmp_path / name, seed, passed)
    found = stats.compare(load(tmp_path / "high"), load(tmp_path / "low"))
    assert (found["measure"], found["difference"]) == ("rungs_passed", pytest.approx(2))
