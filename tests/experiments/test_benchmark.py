import dataclasses
import json

import jax
import pytest

from experiments import benchmark
from experiments.benchmarks import cases, timing, workloads
from experiments.benchmarks.timing import Work, race, speed_up


def test_rivals_take_turns_after_their_warm_up():
    calls = []
    works = {
        "a": Work(lambda: calls.append("a")),
        "b": Work(lambda: calls.append("b"), warm_up=False),
    }
    times = race(works, 2)
    assert calls == list("aabab") and times["b"]["compile_seconds"] is None
    assert speed_up({"a": {"median_seconds": 2}, "b": {"median_seconds": 6}}, "a", "b") == 3


@pytest.mark.slow
def test_without_the_peers_it_writes_our_times_and_null_ratios(tmp_path, monkeypatch, capsys):
    tiny = dataclasses.replace(workloads.TRANSFORMER, layers=1, width=8, heads=1)
    monkeypatch.setattr(cases, "TRANSFORMER", tiny)
    monkeypatch.setattr(cases, "BATCH", 1)
    monkeypatch.setattr(timing, "matmul_peak", lambda: 1e9)
    monkeypatch.setattr(benchmark, "_PEERS", ())  # As if their libraries were installed,
    monkeypatch.setattr(workloads, "CLONE", tmp_path)  # and the package came from a wheel.
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    arguments = [f"--output={tmp_path}/out.json", "--only=patch_warm", "--repeats=1"]
    assert benchmark.main(benchmark.parser().parse_args(arguments)) == 0
    assert "only a clone has the peers" in capsys.readouterr().err
    figures = json.loads((tmp_path / "out.json").read_text())
    assert figures["ratios"] == {"patch_warm": None, "patch_tuned_peer": None}
    assert figures["cases"]["patch_warm"]["times"]["ours"]["median_seconds"] > 0
