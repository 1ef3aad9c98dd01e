"""Real processes, really killed."""

import json
import random
import signal
import time

import psutil
import pytest

from tests.commands import FLIPFLOP, contents, results, run, start, wait_until

pytestmark = pytest.mark.slow


def losses(workdir, seed="0"):
    return [float(row["log_loss"]) for row in results(workdir) if row["seed"] == seed]


def test_a_trial_gives_one_result_on_every_topology_and_resumes_on_another(tmp_path):
    flags = [*FLIPFLOP, "--config.train.steps=30"]
    run("experiments.run", *flags, f"--workdir={tmp_path}/alone", devices=1)
    run("experiments.run", *flags, f"--workdir={tmp_path}/four", devices=4)
    run(
        "experiments.run", *flags, "--config.seeds=0,1,2", f"--workdir={tmp_path}/packed", devices=1
    )
    run("launch.submit", *flags, "--processes=2", f"--workdir={tmp_path}/hosts", devices=2)
    (trial,) = (tmp_path / "hosts/trials").iterdir()
    assert json.loads((trial / "trial.json").read_text())["versions"]["devices"].startswith("4 x")
    for name in ("four", "packed", "hosts"):
        assert losses(tmp_path / name) == pytest.approx(losses(tmp_path / "alone"), rel=1e-4)

    # Undo the end of the run on two hosts, and let one device finish it.
    (trial / "checkpoints/30/complete").unlink()
    for path in [
        trial / "trial.json",
        *trial.glob("evaluation-*"),
        *(tmp_path / "hosts").glob("*.*"),
    ]:
        path.unlink()
    run("experiments.run", *flags, f"--workdir={tmp_path}/hosts", devices=1)
    assert losses(tmp_path / "hosts") == pytest.approx(losses(tmp_path / "alone"), rel=1e-4)


def test_a_sweep_survives_sigterm_sigkill_and_the_loss_of_one_process(tmp_path):
    rates = [{"train.learning_rate": rate} for rate in (0.001, 0.003, 0.01)]
    flags = [*FLIPFLOP, f"--config.sweep={rates}", "--config.seeds=0,1,2,3"]
    flags += ["--config.train.steps=60", "--config.plan.trials_per_device=2"]
    whole, broken, moments = tmp_path / "whole", tmp_path / "broken", random.Random(0)
    run("experiments.run", *flags, f"--workdir={whole}", devices=1)

    for blow in ("term", "kill all", "kill one"):
        known = set(broken.glob("trials/*/checkpoints/*/complete"))
        launcher = start("launch.submit", *flags, f"--workdir={broken}", devices=1)
        wait_until(lambda: set(broken.glob("trials/*/checkpoints/*/complete")) - known)  # noqa: B023
        time.sleep(moments.uniform(0, 0.3))
        workers = psutil.Process(launcher.pid).children()
        victims = {
            "term": workers,
            "kill all": [launcher, *workers],
            "kill one": [moments.choice(workers)],
        }
        for process in victims[blow]:
            process.send_signal(signal.SIGTERM if blow == "term" else signal.SIGKILL)
        launcher.communicate(timeout=180)
        assert launcher.returncode != 0

    run("launch.submit", *flags, f"--workdir={broken}", devices=1)
    assert results(broken) == results(whole) and len(list((broken / "trials").iterdir())) == 12


def test_a_second_launch_is_refused_and_a_full_disk_loses_nothing(tmp_path):
    flags = [*FLIPFLOP, "--config.train.steps=1000000", f"--workdir={tmp_path}"]
    first = start("experiments.run", *flags)
    try:
        wait_until(lambda: list(tmp_path.glob("trials/*/checkpoints/*/complete")))
        assert "is working in it" in run("experiments.run", *flags, code=2).stderr
    finally:
        first.terminate()
        first.communicate(timeout=120)
    assert first.returncode == 143
    stored = {
        path: data for path, data in contents(tmp_path).items() if "checkpoints" in path.parts
    }

    # Writes past this size fail, as on a full disk. The trial's record fits, and a checkpoint not.
    full_disk = ["bash", "-c", 'ulimit -f 8 && exec "$@"', "bash"]
    flags += ["--config.train.checkpoint_every=1"]
    failed = run("experiments.run", *flags, code=1, within=full_disk)
    assert "run the same command again" in failed.stderr
    assert stored and stored.items() <= contents(tmp_path).items()


LATE_HOST = """
import time
from pathlib import Path

import jax
from orbax.checkpoint import multihost

from atrpp_jax.running import hosts
from atrpp_jax.running.trial import TrialRun
from experiments.configs.flipflop import get_config

analyse, wait_for_all = TrialRun.analyse, hosts.wait_for_all
shutdown, get_barrier = jax.distributed.shutdown, multihost.get_barrier_sync_fn


def note(event):
    with open("events", "a") as events:
        print(event, file=events)


def late_on_the_second_host(run, check_stop):
    if jax.process_index() == 1:
        while "host 0 is done" not in Path("events").read_text():
            time.sleep(0.1)
        time.sleep(1)
    analyse(run, check_stop)


def noting(event, function):
    return lambda: (note(f"host {jax.process_index()} {event}"), function())


def noting_impatience(**options):
    def barrier(key, timeout_ms):
        if key == "end" and timeout_ms < 24 * 3600 * 1000:
            note("a host would give up within a day")
        get_barrier(**options)(key=key, timeout_ms=timeout_ms)

    return barrier


TrialRun.analyse = late_on_the_second_host
hosts.wait_for_all = noting("is done", wait_for_all)
jax.distributed.shutdown = noting("shuts down", shutdown)
multihost.get_barrier_sync_fn = noting_impatience
"""


def test_a_host_that_ends_before_another_waits_for_it_and_only_then_shuts_down(tmp_path):
    """In `shutdown`, JAX would wait for 300 seconds and then abort the job."""
    (tmp_path / "late.py").write_text(LATE_HOST)
    (tmp_path / "events").touch()
    flags = ["--config=late.py", *FLIPFLOP[1:], "--config.train.steps=30", "--config.seeds=0,1"]
    run("launch.submit", *flags, "--workdir=run", cwd=tmp_path, devices=1)
    events = (tmp_path / "events").read_text().splitlines()
    assert events[:2] == ["host 0 is done", "host 1 is done"]
    assert sorted(events[2:]) == ["host 0 shuts down", "host 1 shuts down"]
    outcomes = {(row["seed"], row["status"]) for row in results(tmp_path / "run")}
    assert outcomes == {("0", "complete"), ("1", "complete")}
