import json

import pytest

from experiments.benchmarks.timing import Work, race, speed_up
from tests.commands import run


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
def test_the_benchmark_writes_its_figures_with_or_without_the_peers(tmp_path):
    run(
        "experiments.benchmark",
        f"--output={tmp_path}/out.json",
        "--only=patch_warm",
        "--repeats=1",
        env={"XLA_FLAGS": ""},
    )
    figures = json.loads((tmp_path / "out.json").read_text())
    assert figures["ratios"].keys() == {"patch_warm", "patch_tuned_peer"}
    assert figures["cases"]["patch_warm"]["times"]["ours"]["median_seconds"] > 0
