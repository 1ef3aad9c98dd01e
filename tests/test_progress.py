import re

import pytest
import tqdm.std

from atrpp_jax.interventions.protocol import SignatureConfig
from atrpp_jax.interventions.signature import measurement
from atrpp_jax.interventions.signature.patching import patcher
from atrpp_jax.progress import progress_bar
from tests import builders


def lines_of(monkeypatch, capsys, total, amounts):
    """What a log file gets, if each piece of the work takes 20 seconds."""
    clock = [0.0]
    monkeypatch.setattr(tqdm.std, "time", lambda: clock[0])
    with progress_bar("Patching", total, "pair") as advance:
        for amount in amounts:
            clock[0] += 20
            advance(amount, "seed 3")
    return capsys.readouterr().err.splitlines()


def test_work_of_unknown_size_shows_its_count_and_no_share(monkeypatch, capsys):
    assert lines_of(monkeypatch, capsys, None, [16, 32]) == [
        "Patching: 16 pairs [00:20, seed 3]",
        "Patching: 48 pairs [00:40, seed 3]",
    ]


def test_a_bar_never_passes_its_total(monkeypatch, capsys):
    lines = lines_of(monkeypatch, capsys, 40, [16, 32])
    assert [re.findall(r"\d+%|\d+/\d+", line) for line in lines] == [
        ["40%", "16/40"],
        ["100%", "40/40"],
    ]


def test_work_done_before_a_resume_does_not_shorten_the_time_left(monkeypatch, capsys):
    clock = [0.0]
    monkeypatch.setattr(tqdm.std, "time", lambda: clock[0])
    with progress_bar("Training", 1000, "step") as advance:
        advance(800, skipped=True)
        clock[0] += 20
        advance(20)
    assert "820/1000 steps [00:20<03:00]" in capsys.readouterr().err


@pytest.mark.parametrize("split", ["test", "length"])
def test_patching_makes_as_many_swaps_as_its_bar_expects(split):
    task, model, params = builders.assembled({"max_nodes": 8, "hops": (1,)}, name="pointer_jumping")
    condition = measurement.Condition(split, task.document_corruptions[0], task.scored_hops[0])
    config, done = SignatureConfig(pairs=4), []
    measurement.measure(task, patcher(model, params, config, done.append), config, condition)
    assert sum(done) == pytest.approx(4 * measurement.swaps_per_pair(task, condition))
