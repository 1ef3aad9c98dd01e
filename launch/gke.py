"""TPUs on Google Kubernetes Engine, through Google's `xpk`.

The launcher returns once the workload is made. The cluster queues it, and restarts it whenever a
worker's exit code is above 126, which includes ours for a preemption or a lost host.
"""

from __future__ import annotations

import argparse
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from typing import Any

from etils import epath

from atrpp_jax import storage
from atrpp_jax.errors import bad_value
from atrpp_jax.progress import say
from experiments.command_line import whole_number
from launch import pod_scripts, tpu, tpu_checks
from launch.accelerators import accelerator
from launch.job import Job, Record, write_record

_SCRIPT = "run.sh"
_GRACE_SECONDS = 120  # From SIGTERM to SIGKILL, in which a run writes its checkpoints.
_PLACE = ("cluster", "zone", "project", "namespace")

FLAGS: dict[str, dict[str, Any]] = {
    **{name: tpu.FLAGS[name] for name in ("zone", "project", "accelerator", "setup", "doctor")},
    "cluster": {"help": "one that `xpk cluster create` made"},
    "namespace": {"help": "default: xpk's own"},
    "image": {"help": "the base image (default: Docker Hub's for your Python)"},
    "max_hours": {"type": tpu.hours, "default": 24, "help": "until the run stops, done or not"},
    "restarts": {"type": whole_number(0, 10**6), "default": 20, "help": "preemptions included"},
    "mounted": tpu.FLAGS["mounted"],
    "xpk_flag": {"action": "append", "default": [], "help": "as in --xpk_flag=--priority=low"},
}


def commands(job: Job, flags: argparse.Namespace) -> str:
    """The xpk command and the workers' script, for a dry run to print."""
    create = _create(_record(job, flags), flags, "FOLDER")
    tpu_checks.preview(job, flags, accelerator(flags.accelerator, on_gke=True))
    comment = f"# FOLDER holds the snapshot, requirements.txt and this {_SCRIPT}:"
    return "\n".join([shlex.join(create), comment, _script(job, flags)])


def start(job: Job, flags: argparse.Namespace) -> int:
    """Has xpk build an image with the snapshot, and queue a workload that runs it."""
    record = _record(job, flags)
    copy = tpu_checks.checked_snapshot(job, flags, accelerator(flags.accelerator, on_gke=True))
    if not shutil.which("xpk"):
        raise bad_value("backend", "gke", "xpk is not on the PATH; run `pipx install xpk`")
    tpu_checks.warn_of_wandb(job, flags)
    # This also shows a wrong cluster or a missing login, before a record names that cluster.
    if is_live(record):
        raise bad_value("workdir", str(job.workdir), "a launch is running in it; cancel that")
    write_record(job.workdir, record)
    with tempfile.TemporaryDirectory() as folder:
        files = pod_scripts.files(job, copy) | {_SCRIPT: _script(job, flags).encode()}
        storage.write_folder(epath.Path(folder), files)
        # Uploading the image takes a while, so xpk's own progress is shown.
        created = subprocess.run(_create(record, flags, folder), stdout=sys.stderr)
    if created.returncode:
        raise OSError("xpk made no workload, for the reason above")
    say(f"Submitted {record['workload']}; see it with status, logs or cancel")
    return 0


def is_live(record: Record) -> bool:
    """Whether the workload is waiting or running."""
    row = _listed(record)
    return bool(row) and row["Status"] != "Finished"


def status(record: Record) -> str:
    """A line with the workload's state, as the cluster's queue gives it."""
    row = _listed(record)
    state = f"{row['Status']} ({row['Status Message']})" if row else "not on the cluster"
    return f"{record['workload']}: {state}"


def logs(record: Record, workdir: epath.Path) -> str:
    """Each worker's last 500 lines, for as long as the cluster keeps its pods."""
    if not _listed(record):  # It also points kubectl at the cluster.
        return f"{record['workload']} is not on the cluster. Its logs are in Cloud Logging."
    selector = f"--selector=xpk.google.com/workload={record['workload']}"
    namespace = f"--namespace={record['namespace'] or 'default'}"
    return _output(["kubectl", "logs", selector, namespace, "--prefix", "--tail=500"])


def cancel(record: Record, workdir: epath.Path) -> None:
    """Deletes the workload. The cluster and its TPUs stay."""
    if _listed(record):
        _output(_xpk("delete", record, f"--workload={record['workload']}"))


def _record(job: Job, flags: argparse.Namespace) -> Record:
    if not flags.cluster:
        raise bad_value("cluster", None, "name one that `xpk cluster create` made, with --cluster")
    workload = f"atrpp-{storage.fingerprint(str(job.workdir))}"
    return {"backend": "gke", "workload": workload, **{name: vars(flags)[name] for name in _PLACE}}


def _script(job: Job, flags: argparse.Namespace) -> str:
    """What each worker runs, from the start again after every restart.

    The run takes the shell's place, so that it gets the SIGTERM of a preemption. At the deadline
    the exit code is 124, after which xpk does not restart.
    """
    *first_steps, run = pod_scripts.run_steps(job, flags.doctor)
    left = f"$(({round(time.time() + 3600 * flags.max_hours)} - $(date +%s)))"
    lines = [
        "set -e",
        "job=$PWD",
        f"( {flags.setup or pod_scripts.default_setup()}\n) || exit 1",
        *first_steps,
        f"seconds={left}",
        '[ "$seconds" -gt 0 ] || { echo "error: --max_hours has passed"; exit 124; }',
        f'exec timeout --foreground --kill-after={_GRACE_SECONDS} "$seconds" {run}',
    ]
    return "\n".join(lines)


def _create(record: Record, flags: argparse.Namespace, folder: str) -> list[str]:
    image = flags.image or f"python:{sys.version_info.major}.{sys.version_info.minor}"
    return _xpk(
        "create",
        record,
        f"--workload={record['workload']}",
        f"--tpu-type={flags.accelerator}",
        f"--base-docker-image={image}",
        f"--script-dir={folder}",
        f"--command=exec sh {_SCRIPT}",
        f"--max-restarts={flags.restarts}",
        f"--termination-grace-period-seconds={_GRACE_SECONDS}",
        *flags.xpk_flag,
    )


def _xpk(verb: str, record: Record, *options: str) -> list[str]:
    """With `--quiet` it asks no questions, and replaces a finished workload of the same name."""
    place = [f"--{name}={record[name]}" for name in _PLACE if record[name]]
    return ["xpk", "workload", verb, *place, "--quiet", *options]


def _listed(record: Record) -> dict[str, str]:
    """The workload's row of xpk's table, by column. It is empty if there is none."""
    printed = _output(_xpk("list", record, f"--filter-by-job={record['workload']}"))
    rows = [re.split(" {3,}", line.strip()) for line in printed.splitlines()]
    cells = {row[0]: row for row in rows}
    if "Jobset Name" not in cells:
        raise OSError("xpk listed its workloads in a form that is unknown here; use xpk 1.16")
    return dict(zip(cells["Jobset Name"], cells.get(record["workload"], ()), strict=False))


def _output(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        complaint = " ".join((done.stdout + done.stderr).split())  # xpk prints errors to stdout.
        raise OSError(f"{shlex.join(command[:3])} failed ({complaint[-600:]})")
    return done.stdout
