"""The real xpk, in its own dry run. The container of the manifest that it writes then runs here."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys

import pytest
import yaml

from launch import gke
from launch.accelerators import accelerator
from tests.commands import FLIPFLOP, results, run, wait_until
from tests.launch.test_tpu import setup_with

XPK = os.environ.get("ATRPP_TEST_XPK")
needs_xpk = pytest.mark.skipif(not XPK, reason="ATRPP_TEST_XPK names no environment with xpk")
PLACE = ["--backend=gke", "--cluster=pods", "--zone=us-central1-a", "--project=p", "--mounted"]
RECORD = {
    "workload": "atrpp-1",
    "cluster": "pods",
    "zone": None,
    "project": None,
    "namespace": None,
}

# It keeps what would go into the image, since the launcher deletes that folder.
DRY_XPK = """#!/bin/sh
for word; do case $word in --script-dir=*)
    cp -r "${{word#*=}}" {folder}/app
    set -- "$@" --output-manifest-file={folder}/manifest.yaml
esac; done
HOME={folder} TELEMETRY_ENABLED=false exec {environment}/bin/xpk "$@" --dry-run
"""


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Submits, and returns the JobSet."""
    (tmp_path / "xpk").write_text(DRY_XPK.format(folder=tmp_path, environment=XPK))
    (tmp_path / "xpk").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def submit(*flags):
        shutil.rmtree(tmp_path / "app", ignore_errors=True)
        run("launch.submit", *PLACE, *FLIPFLOP, f"--workdir={tmp_path / 'a run'}", *flags)
        return yaml.safe_load((tmp_path / "manifest.yaml").read_text())["spec"]

    return submit


def job_of(jobset):
    return jobset["replicatedJobs"][0]["template"]["spec"]


def container(jobset, folder):
    """xpk's own script looks for the end every 5 seconds, and here more often."""
    (described,) = job_of(jobset)["template"]["spec"]["containers"]
    command = [word.replace("sleep 5", "sleep 0.1") for word in described["command"]]
    return subprocess.Popen(command, cwd=folder / "app", env=os.environ | {"ATRPP_PLATFORM": "cpu"})


def restarts_after(jobset, code):
    (rule,) = job_of(jobset)["podFailurePolicy"]["rules"]
    assert (rule["action"], rule["onExitCodes"]["operator"]) == ("FailJob", "NotIn")
    return code in rule["onExitCodes"]["values"]


@pytest.mark.slow
@needs_xpk
def test_a_preempted_run_is_restarted_and_finishes(launch, tmp_path):
    # JAX finds no pod here, so the worker is told that it is alone.
    alone = """for word; do shift; [ "$word" = --hosts=auto ] || set -- "$@" "$word"; done"""
    setup = setup_with(f'{alone}\nexec {shlex.quote(sys.executable)} "$@"')
    jobset = launch("--accelerator=tpu7x-16", "--restarts=7", "--config.train.steps=400", setup)
    assert jobset["failurePolicy"]["maxRestarts"] == 7
    assert job_of(jobset)["parallelism"] == accelerator("tpu7x-16", on_gke=True).hosts == 2

    worker = container(jobset, tmp_path)
    wait_until(lambda: list(tmp_path.glob("a run/trials/*/checkpoints/*")) or worker.poll())
    worker.send_signal(signal.SIGTERM)
    assert restarts_after(jobset, worker.wait(300))
    assert container(jobset, tmp_path).wait(300) == 0
    assert {row["status"] for row in results(tmp_path / "a run")} == {"complete"}


@pytest.mark.slow
@needs_xpk
def test_a_failed_install_and_the_deadline_end_it_for_good(launch, tmp_path):
    jobset = launch("--setup=no_such_program")  # The shell's own code for that would restart it.
    assert job_of(jobset)["parallelism"] == accelerator("v5litepod-8", on_gke=True).hosts == 2
    assert (code := container(jobset, tmp_path).wait(60)) and not restarts_after(jobset, code)

    jobset = launch("--max_hours=0.002", setup_with("exec sleep 600"))
    assert container(jobset, tmp_path).wait(60) == 124 and not restarts_after(jobset, 124)


@pytest.mark.slow
@needs_xpk
def test_the_state_is_read_from_the_table_that_xpk_draws(monkeypatch):
    def workload(name, state):
        condition = {"type": state, "message": "It is so", "lastTransitionTime": "2027"}
        return {
            "metadata": {"ownerReferences": [{"name": name}]},
            "status": {"conditions": [condition]},
        }

    listed = [workload("atrpp-12", "Admitted"), workload("atrpp-1", "Finished")]
    draw = (
        "import json, sys; from xpk.core import workload as w;"
        "print(w._render_workloads(map(w._parse_workload_item, json.load(sys.stdin))))"
    )
    table = subprocess.check_output(
        [f"{XPK}/bin/python", "-c", draw], input=json.dumps(listed), text=True
    )
    monkeypatch.setattr(gke, "_output", lambda command: table)
    assert gke.status(RECORD) == "atrpp-1: Finished (It is so)"
    live = [gke.is_live(RECORD | {"workload": name}) for name in ("atrpp-1", "atrpp-12", "atrpp-3")]
    assert live == [False, True, False]


def test_an_answer_with_no_table_is_not_taken_for_an_empty_queue(monkeypatch):
    monkeypatch.setattr(gke, "_output", lambda command: "[XPK] Starting workload list")
    with pytest.raises(OSError, match="in a form that is unknown"):
        gke.is_live(RECORD)
