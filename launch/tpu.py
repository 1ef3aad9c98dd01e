"""Cloud TPU: queues for a pod, runs on it, comes back after preemption, and then deletes it."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import math
import shlex
import tempfile
import time
from pathlib import Path
from typing import Any

from etils import epath

from atrpp_jax import storage
from atrpp_jax.progress import say
from experiments.command_line import whole_number
from launch import gcloud, pod_scripts, tpu_checks, tpu_watch
from launch.accelerators import accelerator
from launch.gcloud import GcloudError, Resource, call
from launch.job import FOLDER, Job, Record, joined_logs, write_record

_GUARD = "guard.sh"
_FIRST_READS = 3
_MOST_HOURS = 24 * 365


def hours(text: str) -> float:
    """The `type` of `--max_hours`."""
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= _MOST_HOURS:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r}: give a number above 0, and up to {_MOST_HOURS}")


def _switch(purpose: str) -> dict[str, Any]:
    return {"action": "store_true", "default": False, "help": purpose}


FLAGS: dict[str, dict[str, Any]] = {
    "zone": {"help": "default: gcloud's own"},
    "project": {"help": "default: gcloud's own"},
    "accelerator": {"default": "v5litepod-8", "help": "the TPU's generation and size"},
    "runtime": {"help": "default: that of the accelerator"},
    "spot": _switch("cheaper, and may be preempted"),
    "flex_start": _switch("the service itself ends the TPU after --max_hours"),
    "max_hours": {"type": hours, "default": 24, "help": "until the pod is deleted, done or not"},
    "internal_ips": _switch("no external addresses: launch from inside the network"),
    "iap": _switch("no external addresses: connect through Identity-Aware Proxy"),
    "create_flag": {"action": "append", "default": [], "help": "as in --create_flag=--network=x"},
    "setup": {"help": "a shell command that makes venv/bin/python (default: through uv)"},
    "doctor": _switch("run `atrpp doctor` on the pod first, and stop if it fails"),
    "mounted": _switch("every worker sees the workdir at this local path"),
    "restarts": {"type": whole_number(0, 10**6), "default": 2, "help": "after a crash"},
    "poll_seconds": {"type": whole_number(1, 3600), "default": 60, "help": "between looks"},
    "wait": {**_switch("it always does"), "default": True},
}


def commands(job: Job, flags: argparse.Namespace) -> str:
    """The gcloud commands of a launch, one on a line, for a dry run to print."""
    tpu_checks.check_flags(flags)
    tpu_checks.preview(job, flags, accelerator(flags.accelerator))
    say(_cost_bound(flags))
    resource = _resource(job, flags)
    watch = _watch(job, flags, resource, Path())
    steps = [
        watch.create(),
        resource.describe(),
        *watch.install,
        watch.launch,
        resource.ssh(pod_scripts.poll()),
        resource.ssh(pod_scripts.logs()),
        resource.delete(),
    ]
    return "\n".join(map(shlex.join, steps))


def start(job: Job, flags: argparse.Namespace) -> int:
    """Runs the job on a pod and returns its exit code. The pod is deleted however it ends."""
    tpu_checks.check_flags(flags)
    copy = tpu_checks.checked_snapshot(job, flags, accelerator(flags.accelerator))
    resource = tpu_checks.check_cloud(_resource(job, flags), flags)
    # A pod may be there from a launcher that was killed. Until that is known, nothing is deleted.
    is_new = _first_state(resource, flags.poll_seconds) == gcloud.ABSENT
    record = {"backend": "tpu", "resource": dataclasses.asdict(resource), "job": job.identity}
    write_record(job.workdir, record)
    tpu_checks.warn_of_wandb(job, flags)
    say(_cost_bound(flags))
    with tempfile.TemporaryDirectory() as scratch:
        watch = _watch(job, flags, resource, Path(scratch))
        pod_scripts.write_archive(job, copy, Path(scratch, pod_scripts.ARCHIVE))
        Path(scratch, _GUARD).write_text(_guard(watch))
        try:
            if is_new:
                call(watch.create())  # A first failure is a wrong flag, and not bad luck.
            return watch.until_the_end()
        finally:
            tpu_watch.delete(resource, job.workdir, flags.poll_seconds)


def is_live(record: Record) -> bool:
    """Whether the launch's queued resource still exists."""
    return Resource(**record["resource"]).state() != gcloud.ABSENT


def status(record: Record) -> str:
    """A line with the resource's state and, if it is active, that of each worker."""
    resource = Resource(**record["resource"])
    state = resource.state()
    if state != gcloud.ACTIVE:
        return f"{resource.name}: {state}"
    return f"{resource.name}: {state}; workers: {', '.join(tpu_watch.standings(resource))}"


def logs(record: Record, workdir: epath.Path) -> str:
    """The workers' logs: from the pod while it is active, and else the copy in the workdir."""
    resource = Resource(**record["resource"])
    if resource.state() == gcloud.ACTIVE:
        return call(resource.ssh(pod_scripts.logs()))
    return joined_logs([workdir / FOLDER / tpu_watch.LOG])


def cancel(record: Record, workdir: epath.Path) -> None:
    """Marks the launch as cancelled, and deletes its pod."""
    write_record(workdir, {**record, "cancelled": True})  # Or the launcher may make a new one.
    tpu_watch.delete(Resource(**record["resource"]), workdir, pause=10)


def _resource(job: Job, flags: argparse.Namespace) -> Resource:
    route = ""
    if flags.iap:
        route = "--tunnel-through-iap"
    elif flags.internal_ips or "--internal-ips" in flags.create_flag:
        route = "--internal-ip"
    name = f"atrpp-{storage.fingerprint(str(job.workdir))}"
    return Resource(name, flags.zone, flags.project, route)


def _watch(
    job: Job, flags: argparse.Namespace, resource: Resource, scratch: Path
) -> tpu_watch.Watch:
    """`scratch` is where the archive and the guard's script are."""
    deadline = time.time() + 3600 * flags.max_hours

    def create() -> list[str]:
        seconds_left = max(1, math.ceil(deadline - time.time()))
        options = _create_flags(flags, seconds_left, scratch / _GUARD)
        return resource.create(options, alpha=flags.flex_start)

    install = [
        resource.copy(str(scratch / pod_scripts.ARCHIVE), pod_scripts.ARCHIVE),
        resource.ssh(pod_scripts.install(flags.setup or pod_scripts.default_setup())),
    ]
    launch = resource.ssh(pod_scripts.launch(job, flags.doctor))
    return tpu_watch.Watch(
        resource, job.workdir, create, install, launch, deadline, flags.restarts, flags.poll_seconds
    )


def _create_flags(flags: argparse.Namespace, seconds_left: int, guard: Path) -> list[str]:
    runtime = flags.runtime or accelerator(flags.accelerator).generation.runtime
    options = [f"--accelerator-type={flags.accelerator}", f"--runtime-version={runtime}"]
    if not any(flag.startswith("--valid-until") for flag in flags.create_flag):
        options.append(f"--valid-until-duration={seconds_left}s")  # It leaves the queue by then.
    if _has_guard(flags):
        options.append(f"--metadata-from-file=startup-script={guard}")
    if flags.spot:
        options.append("--spot")
    if flags.flex_start:
        options += ["--provisioning-model=flex-start", f"--max-run-duration={seconds_left}s"]
    if flags.internal_ips or flags.iap:
        options.append("--internal-ips")
    return [option for option in options if option not in flags.create_flag] + flags.create_flag


def _guard(watch: tpu_watch.Watch) -> str:
    """Its patience outlasts an install, the longest that a launcher leaves an idle pod alone."""
    patience = gcloud.COMMAND_SECONDS + watch.poll_seconds
    pause = min(watch.poll_seconds, 60)
    return pod_scripts.guard(watch.resource.delete(), watch.deadline, patience, pause)


def _has_guard(flags: argparse.Namespace) -> bool:
    """A pod has one startup script, and the user's own takes its place."""
    own = ("startup-script", "--metadata-from-file")
    return not any(word in flag for flag in flags.create_flag for word in own)


def _cost_bound(flags: argparse.Namespace) -> str:
    hours = f"--max_hours={flags.max_hours:g}"
    if flags.flex_start:
        return f"note: the service ends this TPU once it has run for {hours}"
    no_limit = "the service sets no limit on how long this TPU runs (see --flex_start)"
    if not _has_guard(flags):
        no_guard = "your --create_flag displaces the pod's guard"
        return f"warning: {no_limit}, and {no_guard}; only this launcher keeps to {hours}"
    guard = "so does the pod itself, if its service account may"
    return f"note: {no_limit}; this launcher deletes it within {hours}, and {guard}"


def _first_state(resource: Resource, pause: float) -> str:
    for _ in range(_FIRST_READS - 1):
        try:
            return resource.state()
        except GcloudError as error:
            say(f"warning: {error}")
            time.sleep(pause)
    return resource.state()
