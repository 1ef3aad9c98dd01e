import json
import os
import shlex
import signal
import subprocess
import sys
import time

import pytest

from launch import pod_scripts, tpu_watch
from launch.accelerators import accelerator
from launch.gcloud import Resource
from tests.commands import FLIPFLOP, results, run, start, wait_until
from tests.launch import stand_in_gcloud

LABEL = """it's "$(touch hacked)" `x`; y"""


def setup_with(script):
    """A --setup whose Python is this shell script."""
    python = shlex.quote(f"#!/bin/sh\n{script}\n")
    return f"--setup=mkdir -p venv/bin && cd venv/bin && printf %s {python} > python && chmod +x *"


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    folder = tmp_path / "cloud"
    folder.mkdir()
    (folder / "gcloud").write_text(
        f'#!/bin/sh\nexec {shlex.join([sys.executable, "-IS", stand_in_gcloud.__file__])} "$@"\n'
    )
    (folder / "ssh").write_text("#!/bin/sh\nexit 1\n")  # Only gcloud would call it.
    for program in ("gcloud", "ssh"):
        (folder / program).chmod(0o755)
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    monkeypatch.setenv("STAND_IN_CLOUD", str(folder))
    yield folder
    stand_in_gcloud.wipe(folder)


def flags(workdir, *more):
    return [
        "--backend=tpu",
        f"--workdir={workdir}",
        "--mounted",
        "--poll_seconds=1",
        setup_with(f'exec {shlex.quote(sys.executable)} "$@"'),
        *FLIPFLOP,
        *more,
    ]


def calls(cloud, verb):
    return [
        arguments
        for name, arguments in map(json.loads, (cloud / "calls").read_text().splitlines())
        if name == verb
    ]


def test_a_dry_run_prints_commands_that_parse_and_runs_none(cloud):
    printed = run(
        "launch.submit",
        "--backend=tpu",
        "--config=smoke",
        "--workdir=gs://bucket/a b",
        "--spot",
        "--zone=z",
        "--dry_run",
    )
    words = shlex.split(printed.stdout)
    assert (
        words[:5] == ["gcloud", "compute", "tpus", "queued-resources", "create"]
        and "--spot" in words
    )
    assert "delete" in words and not (cloud / "calls").exists()


@pytest.mark.parametrize(
    ("more", "named"),
    [
        (["--accelerator=v5litepod-64"], "train.batch_size=32: 64 devices cannot share it"),
        (["--accelerator=tpu7x-8"], "use --backend=gke"),
        (["--flex_start", "--accelerator=v4-8"], "--flex_start serves v5litepod"),
        (["--partition=big"], "partition='big': it is for --backend=slurm"),
        (["--config.train.batch_size=32"], "a worker's disk goes with the pod; use gs://"),
    ],
)
def test_what_can_be_known_is_refused_before_gcloud_is_called(cloud, tmp_path, more, named):
    flags = ["--backend=tpu", "--config=smoke", f"--workdir={tmp_path}/run"]
    refused = run("launch.submit", *flags, "--config.train.batch_size=32", *more, code=2)
    (line,) = refused.stderr.splitlines()
    assert named in line and not (cloud / "calls").exists()


@pytest.mark.parametrize(
    ("name", "runtime", "hosts", "devices"),
    [
        ("v3-32", "tpu-ubuntu2204-base", 4, 8),
        ("v4-8", "tpu-ubuntu2204-base", 1, 4),
        ("v4-512", "tpu-ubuntu2204-base", 64, 4),
        ("v5litepod-8", "v2-alpha-tpuv5-lite", 1, 8),
        ("v5litepod-256", "v2-alpha-tpuv5-lite", 64, 4),
        ("v5p-16", "v2-alpha-tpuv5", 2, 4),
        ("v6e-4", "v2-alpha-tpuv6e", 1, 4),
    ],
)
def test_a_name_gives_the_runtime_and_the_shape(name, runtime, hosts, devices):
    pod = accelerator(name)
    assert (pod.generation.runtime, pod.hosts, pod.devices_per_host) == (runtime, hosts, devices)


@pytest.mark.slow
def test_a_missing_prerequisite_is_refused_before_a_pod_is_asked_for(cloud, tmp_path):
    (cloud / "outage").write_text("all")
    assert "logged in" in run("launch.submit", *flags(tmp_path / "run"), code=2).stderr
    (cloud / "outage").unlink()
    (cloud / "ssh-add").write_text("#!/bin/sh\necho ssh-ed25519 another\n")
    (cloud / "ssh-add").chmod(0o755)
    pod = flags(tmp_path / "run", "--accelerator=v4-16")
    assert "agent lacks" in run("launch.submit", *pod, env={"HOME": str(tmp_path)}, code=2).stderr
    (tmp_path / "rows.txt").write_text("w0i1i1i0i0i1i1r0\n")
    local_file = flags(tmp_path / "run", "--config.eval.file=~/rows.txt")
    refused = run("launch.submit", *local_file, env={"HOME": str(tmp_path)}, code=2)
    assert "the workers cannot see it" in refused.stderr and not calls(cloud, "create")


@pytest.mark.slow
def test_a_sweep_comes_back_after_preemption_and_the_pod_is_deleted(cloud, tmp_path):
    workdir, sweep = tmp_path / "it's a run", ["--config.seeds=0,1,2,3", "--config.train.steps=100"]
    launcher = start(
        "launch.submit",
        *flags(workdir, *sweep, "--spot", "--restarts=0", f"--config.label={LABEL}"),
        devices=1,
    )
    wait_until(lambda: list(workdir.glob("trials/*/checkpoints/*/complete")))
    stand_in_gcloud.preempt(cloud)
    _, said = launcher.communicate(timeout=600)
    assert launcher.returncode == 0, said
    assert ["--spot" in arguments for arguments in calls(cloud, "create")] == [True, True]
    assert not (cloud / "state").exists() and not list(tmp_path.rglob("hacked"))
    assert {(row["variant"], row["status"]) for row in results(workdir)} == {(LABEL, "complete")}
    assert "4 complete" in run("launch.submit", "status", f"--workdir={workdir}").stdout
    assert "is done" in run("launch.submit", "logs", f"--workdir={workdir}").stdout


@pytest.mark.slow
def test_the_pod_is_deleted_when_the_install_fails(cloud, tmp_path):
    run("launch.submit", *flags(tmp_path / "run"), "--setup=false", "--restarts=1", code=1)
    assert len(calls(cloud, "create")) == 1 and not (cloud / "state").exists()


@pytest.mark.slow
def test_cancelling_deletes_the_pod_for_good(cloud, tmp_path):
    launcher = start(
        "launch.submit", *flags(tmp_path / "run", "--config.train.steps=1000000"), devices=1
    )
    wait_until(lambda: list(cloud.glob("worker1/atrpp-job/pid")))
    assert "running, running" in run("launch.submit", "status", f"--workdir={tmp_path}/run").stdout
    other = run(
        "launch.submit",
        *flags(tmp_path / "run", "--config.train.steps=1000000", "--zone=z"),
        code=2,
    )
    assert "a launch is running" in other.stderr
    run("launch.submit", "cancel", f"--workdir={tmp_path}/run")
    launcher.communicate(timeout=120)
    assert (
        launcher.returncode and len(calls(cloud, "create")) == 1 and not (cloud / "state").exists()
    )


BUGGY = """
import jax

from atrpp_jax.running import runner
from experiments.configs.flipflop import get_config

if jax.distributed.is_initialized():  # Only on the pod. It is then our own code that raises.
    runner.make_plan = None
"""


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["a bug", "no accelerator"])
def test_a_fault_is_shown_and_not_tried_again(cloud, tmp_path, fault):
    (tmp_path / "buggy.py").write_text(BUGGY)
    env, code, shown = {}, 1, "TypeError: 'NoneType' object is not callable"
    if fault == "no accelerator":
        env, code, shown = {"ATRPP_PLATFORM": ""}, 2, "platform='tpu': JAX runs on 1 cpu device"
    command = flags(tmp_path / "run", f"--config={tmp_path}/buggy.py")
    launcher = start("launch.submit", *command, env=env, devices=1)
    _, said = launcher.communicate(timeout=300)
    assert launcher.returncode == code and shown in said, said
    assert said.count("starting on every worker") == len(calls(cloud, "scp")) == 1
    assert not (cloud / "state").exists()


@pytest.mark.slow
def test_a_crash_is_tried_again_without_a_new_install(cloud, tmp_path):
    crashing = setup_with('echo "$2 was out of memory"; kill -9 $$')
    more = [crashing, "--restarts=1", "--doctor", "--iap", "--flex_start", "--max_hours=2"]
    said = run("launch.submit", *flags(tmp_path / "run", *more), code=1).stderr
    assert said.count("crashed (137)") == 2 and "doctor was out of memory" in said
    (create,), (copy,) = calls(cloud, "create"), calls(cloud, "scp")
    assert 7100 < int(create["--max-run-duration"][:-1]) <= 7200 and "--internal-ips" in create
    assert "--tunnel-through-iap" in copy and not (cloud / "state").exists()


@pytest.mark.slow
def test_failed_reads_leave_a_pod_alone_and_a_closed_terminal_deletes_it(cloud, tmp_path):
    command = flags(tmp_path / "run", setup_with("sleep 600"))
    first = start("launch.submit", *command)
    wait_until(lambda: list(cloud.glob("worker1/atrpp-job/pid")))
    first.kill()
    first.communicate()

    (cloud / "outage").write_text("describe ssh ssh")
    second = start("launch.submit", *command, within=["env", "--default-signal=HUP"])
    wait_until(lambda: not (cloud / "outage").read_text())
    (cloud / "outage").write_text("describe " * 11)
    wait_until(lambda: not (cloud / "outage").read_text())
    assert "running, running" in run("launch.submit", "status", f"--workdir={tmp_path}/run").stdout
    assert len(calls(cloud, "scp")) == 1 and not calls(cloud, "delete")

    second.send_signal(signal.SIGHUP)
    second.communicate(timeout=60)
    assert not (cloud / "state").exists()


@pytest.mark.slow
def test_the_pod_deletes_itself_at_its_deadline_when_the_launcher_is_dead(cloud, tmp_path):
    more = [setup_with("sleep 600"), f"--max_hours={10 / 3600}"]
    launcher = start("launch.submit", *flags(tmp_path / "run", *more))
    wait_until(lambda: list(cloud.glob("worker1/guard")))
    launcher.kill()
    assert "the service sets no limit" in launcher.communicate()[1]
    wait_until(lambda: not (cloud / "state").exists(), 60)
    assert "--async" in calls(cloud, "delete")[0]


@pytest.mark.slow
def test_the_guard_waits_for_a_run_and_for_a_launcher_and_then_deletes(tmp_path):
    job, deleted = tmp_path / "atrpp-job", tmp_path / "deleted"
    job.mkdir()
    (job / "pid").write_text(str(os.getpid()))
    delete = ["sh", "-c", f"touch {deleted}"]
    script = pod_scripts.guard(delete, deadline=time.time() + 60, patience=3, pause=0.1)
    subprocess.run(["sh", "-c", script], env={**os.environ, "ATRPP_HOMES": str(tmp_path)})
    time.sleep(4)
    (job / "code").write_text("0")
    for _ in range(20):
        (job / "seen").touch()
        time.sleep(0.2)
    assert not deleted.exists()
    wait_until(deleted.exists, 30)


@pytest.mark.parametrize(
    ("workers", "code", "shown"),
    [
        (["1", "134"], 1, "1"),
        (["2", "2"], 2, "2"),
        (["137", "1"], None, "137"),
        (["143", "143"], None, "143"),
    ],
)
def test_a_bug_stops_a_launch_and_a_killed_worker_does_not(
    monkeypatch, capsys, workers, code, shown
):
    monkeypatch.setattr(tpu_watch, "standings", lambda resource: workers)
    monkeypatch.setattr(tpu_watch, "call", lambda *_: "")
    watch = tpu_watch.Watch(Resource("pod", "z", "p"), None, None, [], [], 0, 1, 1)
    assert [watch._look_at_workers(), watch._look_at_workers()] == [None, code]
    assert f"a worker that ended with {shown} " in capsys.readouterr().err
    assert watch.crashes == (code is None)
