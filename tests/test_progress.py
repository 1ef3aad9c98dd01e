import io
import re
import sys
import threading

import jax
import numpy as np
import pytest
import tqdm.std

from atrpp_jax import progress
from atrpp_jax.interventions.protocol import SignatureConfig
from atrpp_jax.interventions.signature import measurement
from atrpp_jax.interventions.signature.patching import patcher
from atrpp_jax.pace import Pace
from atrpp_jax.progress import progress_bar, waiting
from tests import builders


@pytest.fixture
def clock(monkeypatch):
    """The time that bars see. They tick only when a test says so."""
    now = [0.0]
    monkeypatch.setattr(tqdm.std, "time", lambda: now[0])
    monkeypatch.setattr(progress, "_TICK_SECONDS", threading.TIMEOUT_MAX)
    monkeypatch.setattr(progress, "_compilations", [])
    return now


def lines_of(clock, capsys, total, amounts, skipped=0):
    """What a log file gets, if each piece of the work takes 20 seconds."""
    with progress_bar("Patching", total, "pair") as advance:
        advance(skipped, skipped=True)
        for amount in amounts:
            clock[0] += 20
            advance(amount, "seed 3")
    return capsys.readouterr().err.splitlines()


def test_work_of_unknown_size_shows_its_count_and_no_share(clock, capsys):
    assert lines_of(clock, capsys, None, [16, 32]) == [
        "Patching: 16 pairs [00:20, seed 3]",
        "Patching: 48 pairs [00:40, seed 3]",
    ]


def test_a_bar_never_passes_its_total(clock, capsys):
    lines = lines_of(clock, capsys, 40, [16, 32])
    assert [re.findall(r"\d+%|\d+/\d+", line) for line in lines] == [
        ["40%", "16/40"],
        ["100%", "40/40"],
    ]


def test_work_done_before_a_resume_does_not_shorten_the_time_left(clock, capsys):
    lines = lines_of(clock, capsys, 1280, [20] * 12, skipped=800)
    assert "left" not in "".join(lines[:8])
    assert "1040/1280 pairs [04:00, about 4 min left, seed 3]" in lines[-1]


def test_a_bar_that_stands_still_says_when_jax_is_compiling(clock, capsys):
    with waiting("Preparing") as bar:

        def tick(x=None):
            clock[0] += 20
            bar.tick()
            return x

        jax.jit(tick)(1.0)
        tick()
    assert capsys.readouterr().err.splitlines() == [
        "Preparing [00:20, compiling]",
        "Preparing [00:40]",
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /dev/full")
def test_a_log_that_cannot_be_written_does_not_stop_a_bar(clock, monkeypatch):
    with open("/dev/full", "wb", buffering=0) as full, monkeypatch.context() as patch:
        patch.setattr("sys.stderr", io.TextIOWrapper(full, write_through=True))
        with waiting("Preparing") as bar:
            clock[0] += 20
            bar.tick()
    assert not progress._open_bars


@pytest.mark.parametrize("seed", range(20))
def test_an_estimate_is_within_a_factor_of_two_or_absent(seed):
    """Noisy steps of any length, after a compilation of any length, and a second one early on."""
    rng = np.random.default_rng(seed)
    seconds = rng.exponential(10 ** rng.uniform(-1.5, 0), 3000)
    seconds[0] += rng.uniform(0, 300)
    seconds[rng.integers(1, 5)] += rng.uniform(0, 30)
    times, pace, given = seconds.cumsum(), Pace(), 0
    for step, time in enumerate(times[:-200], 1):
        pace.record(time, 1)
        if estimate := pace.seconds_for(len(times) - step):
            given += 1
            assert 0.5 < estimate / (times[-1] - time) < 2
    assert given > 100


@pytest.mark.parametrize("split", ["test", "length"])
def test_patching_makes_as_many_swaps_as_its_bar_expects(split):
    task, model, params = builders.assembled({"max_nodes": 8, "hops": (1,)}, name="pointer_jumping")
    condition = measurement.Condition(split, task.document_corruptions[0], task.scored_hops[0])
    config, done = SignatureConfig(pairs=4), []
    measurement.measure(task, patcher(model, params, config, done.append), config, condition)
    assert sum(done) == pytest.approx(4 * measurement.swaps_per_pair(task, condition))
