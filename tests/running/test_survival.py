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
    flags = [*FLIPFLOP, "--config.train.steps=30", "--config.signature.pairs=8"]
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
    flags = [*FLIPFLOP, f"--config.sweep={rates}", "--config.seeds=0,1,2,3,4,5,6,7"]
    flags += ["--config.train.steps=60", "--config.plan.trials_per_device=2"]
    whole, broken, moments = tmp_path / "whole", tmp_path / "broken", random.Random(0)
    run("launch.submit", *flags, f"--workdir={whole}", devices=1)

    for blow in ("term", "kill all", "kill one"):
        known = set(broken.glob("trials/*/checkpoints/*/complete"))
        launcher = start("launch.submit", *flags, f"--workdir={broken}", devices=1)
        wait_until(lambda: set(broken.glob("trials/*/checkpoints/*/complete")) - known)  # noqa: B023
        time.sleep(moments.uniform(0, 1))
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
    assert results(broken) == results(whole) and len(list((broken / "trials").iterdir())) == 24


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

import jax

from atrpp_jax.running.trial import TrialRun
from experiments.configs.flipflop import get_config

analyse = TrialRun.analyse


def slow_on_the_second_host(run, check_stop):
    if jax.process_index() == 1:
        while not list(run.folder.parent.glob("*/evaluation-*")):
            time.sleep(0.1)
        time.sleep(315)  # JAX lets a host that has ended wait for 300 seconds.
    analyse(run, check_stop)


TrialRun.analyse = slow_on_the_second_host
"""


@pytest.fixture(scope="module", autouse=True)
def uneven_sweep(tmp_path_factory):
    """It mostly sleeps, so it starts ahead of the other tests here and runs beside them."""
    folder = tmp_path_factory.mktemp("uneven")
    (folder / "late.py").write_text(LATE_HOST)
    flags = [f"--config={folder}/late.py", *FLIPFLOP[1:], "--config.train.steps=30"]
    flags += ["--config.seeds=0,1", f"--workdir={folder}/run"]
    launcher = start("launch.submit", *flags, devices=1)
    yield launcher, folder / "run"
    launcher.terminate()
    launcher.communicate(timeout=180)


def test_a_host_that_ends_long_before_another_waits_for_it(uneven_sweep):
    launcher, workdir = uneven_sweep
    _, errors = launcher.communicate(timeout=1200)
    assert launcher.returncode == 0, errors
    outcomes = {(row["seed"], row["status"]) for row in results(workdir)}
    assert outcomes == {("0", "complete"), ("1", "complete")}
