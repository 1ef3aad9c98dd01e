import contextlib
import dataclasses
import json
import math
import os
import time
from functools import partial
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import psutil
import pytest

from atrpp_jax.training.sampling import Sampler
from experiments import benchmark
from experiments.benchmarks import cases, peers, rounds, rule, timing, training, workloads
from experiments.benchmarks.timing import Setting, Work, race, speed_up
from tests.experiments import benchmark_cases

TINY = dataclasses.replace(workloads.TRANSFORMER, layers=1, width=8, heads=1)


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs it in this process, whose JAX and environment stay as they are."""
    monkeypatch.setattr(timing, "matmul_peak", lambda: 1e9)
    monkeypatch.setattr(workloads, "prepare_jax", lambda: None)

    def run(*flags):
        arguments = benchmark.parser().parse_args([f"--output={tmp_path}/out.json", *flags])
        return benchmark.main(arguments), json.loads((tmp_path / "out.json").read_text())

    with mock.patch.dict(os.environ):
        yield run


def test_rivals_take_turns_after_their_warm_up():
    calls = []
    works = {
        "a": Work(lambda: calls.append("a"), steps=4),
        "b": Work(lambda: calls.append("b"), warm_up=False),
    }
    times = race(works, 2, Setting(2, wait_for_turn=lambda: calls.append("|")))
    assert calls == list("a|abab") and times["b"]["compile_seconds"] is None
    assert times["a"]["step_seconds"] == times["a"]["median_seconds"] / 4
    assert speed_up({"a": {"step_seconds": 2}, "b": {"step_seconds": 6}}, "a", "b") == 3


@pytest.mark.parametrize("good_calls", [0, 2])
def test_a_peer_that_fails_is_left_out_and_our_own_failure_is_raised(good_calls):
    failing = mock.Mock(side_effect=[None] * good_calls + [ValueError("no kernel")] * 2)
    works = {"a": Work(failing, is_peer=True), "ours": Work(list), "b": Work(list, is_peer=True)}
    setting = Setting(3)
    times = race(works, 3, setting)
    assert speed_up(times, "ours", "a") is None and len(times["b"]["seconds"]) == 3
    assert setting.notes == ["a is left out: ValueError: no kernel"]
    with pytest.raises(ValueError, match="no kernel"):
        race({"ours": Work(failing)}, 1, setting)


def test_a_case_that_fails_costs_no_other_its_figures(command, monkeypatch):
    def sweep(setting):
        raise ValueError("no room")

    def start_up(setting):
        return {"ratios": {"start_up": 2}}

    monkeypatch.setattr(benchmark, "CPU_CASES", (sweep, start_up))
    code, report = command()
    assert code == 1 and report["ratios"] == {"start_up": 2}
    assert report["cases"]["sweep"]["error"] == "ValueError: no room"


def test_a_gpu_keeps_each_result_and_times_us_alone_where_a_case_crashed(
    command, monkeypatch, tmp_path
):
    seen = []

    def run_round(named, setting, deadline, cores_each=None):
        if named:
            seen.append((list(named), deadline - time.monotonic()))
        for name in named:
            if name in ("long_kda", "load_ladder") and setting.with_peers:
                yield name, {"error": "crashed"}
            else:
                works = {"ours": Work(list), "fla": Work(list, is_peer=True)}
                yield name, {"times": race(works, 1, setting)}
            assert name in json.loads((tmp_path / "out.json").read_text())["cases"]

    monkeypatch.setattr(timing, "on_gpu", lambda: True)
    monkeypatch.setattr(benchmark.devices, "visible_gpus", lambda: ["2", "3"])
    monkeypatch.setattr(rounds, "run_round", run_round)
    code, report = command()
    kda, gla = (report["cases"][name] for name in ("long_kda", "long_gla"))
    assert code == 1 and kda["error"] == "crashed" and seen[-1][0] == ["long_kda"]
    assert set(kda["times"]) == {"ours"} and set(gla["times"]) == {"ours", "fla"}
    assert len(report["cases"]) == 10 and all(left < 8 * 60 for _, left in seen)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "2"
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
    seen.clear()
    assert command("--only=sweep,long_gla,delta_rule")[0] == 0
    assert seen == [(["long_gla", "delta_rule"], math.inf), (["sweep"], math.inf)]


@pytest.mark.slow
def test_a_round_times_one_case_at_a_time_and_outlives_a_crash_and_a_hang(tmp_path, monkeypatch):
    log, pid_file, wait = tmp_path / "log", tmp_path / "pid", rounds.wait
    ended = {}

    def wait_until_only_the_hang_is_left(connections, timeout):
        while not (answered := wait(connections, 0.05)):
            is_prepared = log.exists() and len(log.read_text()) == 2 and "crash" in ended
            if is_prepared and len(connections) == 1 and "hang" not in ended and pid_file.exists():
                break
        return answered

    monkeypatch.setattr(rounds, "wait", wait_until_only_the_hang_is_left)
    named = {name: partial(benchmark_cases.logged, log, name) for name in "ab"}
    named |= {"crash": benchmark_cases.crashing, "hang": partial(benchmark_cases.endless, pid_file)}
    for name, figures in rounds.run_round(named, Setting(3)):
        ended[name] = figures
    assert log.read_text() in ("abaaabbb", "abbbbaaa", "baaaabbb", "babbbaaa")
    assert len(ended["a"]["times"]["ours"]["seconds"]) == 3
    assert "code 7" in ended["crash"]["error"] and "--only=hang" in ended["hang"]["error"]
    with contextlib.suppress(psutil.NoSuchProcess):
        assert psutil.Process(int(pid_file.read_text())).status() == psutil.STATUS_ZOMBIE


def test_cases_get_cores_of_their_own_only_if_there_are_enough(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1, 2, 5, 6, 7}, raising=False)
    assert rounds._cores(2, 2) == [[1, 2], [5, 6]]
    assert rounds._cores(2, 3) == rounds._cores(2, None) == [[1, 2, 5, 6, 7]] * 2


def plain_rule(query, key, value, log_decay, strength):
    def step(state, token):
        q, k, v, g, beta = (x.astype(np.float32) for x in token)
        state *= jax.numpy.exp(g)[..., None, None]
        change = beta[..., None] * (v - (k[..., None] * state).sum(-2))
        state += k[..., None] * change[..., None, :]
        return state, (q[..., None] * state).sum(-2)

    empty = jax.numpy.zeros((*value[:, 0].shape, value.shape[-1]))
    tokens = [x.swapaxes(0, 1) for x in (query, key, value, log_decay, strength)]
    return jax.lax.scan(step, empty, tokens)[1].swapaxes(0, 1).astype(value.dtype)


def test_a_rule_gets_a_ratio_only_if_its_gradients_agree_with_ours(monkeypatch):
    def without_one_gradient(*inputs):
        return plain_rule(*inputs[:4], jax.lax.stop_gradient(inputs[4]))

    def wrong(inputs, *_, **__):
        return rule.JaxRule(without_one_gradient, inputs)

    monkeypatch.setattr(rule, "SHAPE", (1, 12, 2, 8))
    monkeypatch.setattr(peers, "load", lambda _: SimpleNamespace(rule=plain_rule, Rule=wrong))
    figures = timing.run_case(rule.delta_rule, Setting(1))
    assert figures["ratios"]["delta_rule_jla"] > 0 and figures["ratios"]["delta_rule"] is None
    assert "differs from ours by 1 in `strength`" in figures["notes"][0]


@pytest.mark.slow
def test_without_the_peers_it_writes_our_times_and_null_ratios(command, tmp_path, monkeypatch):
    monkeypatch.setattr(cases, "TRANSFORMER", TINY)
    monkeypatch.setattr(cases, "BATCH", 1)
    monkeypatch.setattr(workloads, "TRANSFORMER", TINY)
    monkeypatch.setattr(training, "PACK", 2)
    monkeypatch.setattr(peers, "CLONE", tmp_path)  # As if the package came from a wheel.
    code, report = command("--only=patch_warm,train_pack", "--repeats=1")
    assert code == 0
    assert report["ratios"] == {"patch_warm": None, "patch_tuned_peer": None, "train_pack": None}
    for figures in report["cases"].values():
        assert figures["times"]["ours"]["median_seconds"] > 0
        assert "only a clone has the peers" in figures["notes"][0]


@pytest.mark.slow
def test_each_timed_call_samples_its_own_batches_and_no_others(monkeypatch):
    ours, start, drawn = workloads.Training(workloads.Workload(TINY), 3), Sampler.start, []
    monkeypatch.setattr(Sampler, "start", lambda *call: drawn.extend(call[1]) or start(*call))
    for calls in (1, 2):
        ours.run()
        assert len(set(drawn)) == len(drawn) == 3 * calls
