"""`.ci/slurm` starts the throw-away cluster that these use. They never touch any other."""

import json
import os
import subprocess

import pytest

from atrpp_jax.running import hosts
from tests.commands import FLIPFLOP, results, run, wait_until

needs_slurm = pytest.mark.skipif("ATRPP_TEST_SLURM" not in os.environ, reason="no test cluster")


def submit(workdir, *flags):
    run(
        "launch.submit",
        "--backend=slurm",
        f"--workdir={workdir}",
        "--cpus=1",
        "--jobs=2",
        *FLIPFLOP,
        *flags,
        devices=1,
    )
    return json.loads((workdir / "launch/launch.json").read_text())["jobs"]


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_a_dry_run_prints_the_script_and_each_shard(tmp_path):
    flags = ["--backend=slurm", "--config=quickstart", "--jobs=3", "--sbatch=qos=low", "--dry_run"]
    printed = run("launch.submit", *flags, cwd=tmp_path).stdout
    assert all(flag in printed for flag in ("--array=0-2", "--requeue", "--qos=low", "--shard=2/3"))
    assert "--platform" not in printed and not list(tmp_path.iterdir())


@pytest.mark.parametrize("asking", ["--gpus=1", "--sbatch=gres=gpu:a100:2"])
def test_a_job_that_asks_for_gpus_must_get_them(tmp_path, asking):
    flags = ["--backend=slurm", *FLIPFLOP, asking, "--dry_run"]
    assert "--platform=gpu" in run("launch.submit", *flags, cwd=tmp_path).stdout


def test_a_run_that_needs_a_gpu_and_has_none_stops_before_it_stores_anything(tmp_path):
    refused = run("experiments.run", *FLIPFLOP, "--platform=gpu", cwd=tmp_path, code=2)
    (line,) = refused.stderr.splitlines()
    assert "JAX runs on" in line and "unset JAX_PLATFORMS=cpu" in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("tasks", "node", "task", "visible", "more", "expected"),
    [
        ("1(x2)", 1, 0, "0,1,2,3", {}, [0, 1, 2, 3]),
        ("4(x2),2", 2, 1, "4,5,6,7", {}, [2, 3]),
        ("4(x2),2", 1, 3, "0,1,2,3", {}, [3]),
        ("2", 0, 1, "2,3", {"SLURM_GPUS_PER_TASK": "2"}, [0, 1]),
        ("4", 0, 3, "3", {}, [0]),
        ("1", 0, 0, "", {}, None),
        ("1", 0, 0, "0,1", {"JAX_LOCAL_DEVICE_IDS": "1"}, None),
    ],
)
def test_the_tasks_of_a_node_share_all_its_gpus(
    monkeypatch, tasks, node, task, visible, more, expected
):
    step = {"SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_NODEID": node, "SLURM_LOCALID": task}
    for name, value in {**step, "CUDA_VISIBLE_DEVICES": visible, **more}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("JAX_PLATFORMS")
    assert hosts.gpus_of_slurm_task() == expected


@pytest.mark.slow
@needs_slurm
def test_a_sweep_runs_as_an_array_through_a_requeue(tmp_path):
    workdir = tmp_path / "a run"
    jobs = submit(workdir, "--config.seeds=0,1,2,3", "--config.train.steps=200")
    wait_until(lambda: list(workdir.glob("trials/*seed0/checkpoints/*/complete")))
    slurm("scancel", "--signal=USR2", jobs[0])  # What Slurm sends before a timeout.
    wait_until(lambda: "Restarts=1" in slurm("scontrol", "show", "job", jobs[0]))
    wait_until(lambda: not slurm("squeue", "--noheader"), 600)
    assert [row["status"] for row in results(workdir)] == ["complete"] * 4 * 5
    assert "4 complete" in run("launch.submit", "status", f"--workdir={workdir}").stdout
    assert "stopped on request" in run("launch.submit", "logs", f"--workdir={workdir}").stdout


@pytest.mark.slow
@needs_slurm
def test_a_live_launch_is_not_submitted_twice_and_can_be_cancelled(tmp_path):
    submit(tmp_path, "--sbatch=hold")
    refused = run("launch.submit", "--backend=slurm", f"--workdir={tmp_path}", *FLIPFLOP, code=2)
    assert "a launch is running" in refused.stderr
    run("launch.submit", "cancel", f"--workdir={tmp_path}")
    assert wait_until(lambda: not slurm("squeue", "--noheader"))


CONFIG = """
import os
from pathlib import Path

import numbers_of_mine
from experiments.configs import flipflop


def get_config():
    config = flipflop.get_config()
    config.label = Path(__file__).with_name("label.txt").read_text()
    config.train.steps = numbers_of_mine.STEPS
    return config


def on_metrics(trial, metrics):
    import my_lab.greeting

    print(my_lab.greeting.TEXT, os.environ["FROM_SETUP"])
"""


@pytest.mark.slow
@needs_slurm
def test_a_queued_job_runs_what_was_submitted_after_its_setup(tmp_path):
    files = {
        "configs/mine.py": CONFIG,
        "configs/label.txt": "submitted",
        "configs/numbers_of_mine.py": "STEPS = 20",
        "my_lab/greeting.py": "TEXT = 'hello'",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    flags = ["--backend=slurm", "--cpus=1", "--sbatch=hold", "--setup=export FROM_SETUP='set up'"]
    flags += ["--config=configs/mine.py", *FLIPFLOP[1:], "--workdir=run"]
    run("launch.submit", *flags, cwd=tmp_path, devices=1)
    for name in files:
        (tmp_path / name).write_text("edited since")
    slurm("scontrol", "release", slurm("squeue", "--noheader", "--format=%i").strip())
    wait_until(lambda: not slurm("squeue", "--noheader"))
    logs = run("launch.submit", "logs", "--workdir=run", cwd=tmp_path).stdout
    assert "hello set up" in logs, logs
    outcomes = {(row["variant"], row["steps"], row["status"]) for row in results(tmp_path / "run")}
    assert outcomes == {("submitted", "20", "complete")}
