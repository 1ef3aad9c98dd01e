import json

import pytest

from experiments import data
from tests import solver
from tests.commands import run


@pytest.mark.parametrize("split", ["train", "length"])
def test_sample_prints_the_task_itself_as_json_lines(split):
    printed = run("experiments.data", "sample", "--config=atrpp", f"--split={split}", "--count=40")
    rows = [json.loads(line) for line in printed.stdout.splitlines()]
    assert len(rows) == 40
    for row in rows:
        answers = solver.read(row["tokens"]).answers
        assert row["targets"] == [answers.get(at) for at in range(len(row["tokens"]))]
        assert "HOP:0" not in row["tokens"]


def test_an_unknown_split_lists_the_valid_ones():
    refused = run("experiments.data", "sample", "--config=atrpp", "--split=dev", code=2)
    assert "heldout_bindings" in refused.stderr and not refused.stdout


@pytest.mark.slow
@pytest.mark.parametrize("config", ["atrpp", "pointer_chasing"])
def test_the_audit_passes_on_every_split(config):
    flags = [f"--config={config}", "--count=2048"]
    printed = run("experiments.data", "audit", *flags, env={"XLA_FLAGS": ""}).stdout
    assert "PASS" in printed and "heldout_bindings, 4 hop" in printed


@pytest.mark.slow
def test_the_audit_fails_on_the_parents_first_order():
    flags = ["--config=atrpp", "--config.task.order=parents_first", "--split=test", "--count=2048"]
    assert "LEAK" in run("experiments.data", "audit", *flags, code=1).stdout


def test_data_is_of_the_task_itself_though_training_would_climb():
    flags = data.parser().parse_args(["sample", "--config=quickstart"])
    flags.overrides = {"train.climb": "True"}
    assert not any(task.ladder for task in data._tasks(flags))
