"""All that can be known to go wrong on a pod before there is one to pay for."""

from __future__ import annotations

import argparse
import dataclasses
import os
import shutil
import subprocess
from pathlib import Path

from atrpp_jax import storage
from atrpp_jax.errors import InputError, bad_value
from atrpp_jax.progress import say, say_lines
from atrpp_jax.running import plan
from launch import pod_scripts
from launch.accelerators import Accelerator, accelerator
from launch.gcloud import READ_SECONDS, GcloudError, Resource, call
from launch.job import Job
from launch.snapshot import Snapshot

_FLEX_START_HOURS = 7 * 24
_SSH_KEY = "~/.ssh/google_compute_engine"
# The settings that name a file, which travels in the snapshot, or a folder, which does not.
_FILE_FIELDS = ("eval.file",)
_FOLDER_FIELDS = ("train.init_from", "train.continue_from", "train.data_dir")


def check_flags(flags: argparse.Namespace) -> None:
    """Refuses flags that the service would refuse, or that undo each other."""
    generation = accelerator(flags.accelerator).generation
    if not flags.flex_start:
        return
    if flags.spot:
        raise bad_value("flex_start", True, "a TPU cannot be --spot too; use one of them")
    if not generation.has_flex_start:
        remedy = "--flex_start serves v5litepod, v5p and v6e; use one of those"
        raise bad_value("accelerator", flags.accelerator, remedy)
    if flags.max_hours > _FLEX_START_HOURS:
        remedy = f"--flex_start lasts at most {_FLEX_START_HOURS} hours; use fewer"
        raise bad_value("max_hours", flags.max_hours, remedy)


def preview(job: Job, flags: argparse.Namespace, pod: Accelerator) -> None:
    """For a dry run: prints the pod's plan, and warns of what would stop a real launch."""
    say_lines(_plan_on_pod(job, pod))
    if problem := obstacle(job, flags, job.take_snapshot()):
        say(f"warning: a real launch would be refused: {problem}")
    warn_of_wandb(job, flags)


def checked_snapshot(job: Job, flags: argparse.Namespace, pod: Accelerator) -> Snapshot:
    """For a real launch: refuses a job that the pod could not plan, fetch or load."""
    _plan_on_pod(job, pod)
    copy = job.take_snapshot()
    if problem := obstacle(job, flags, copy):
        raise problem
    copy.check(from_copied_folder=True)
    return copy


def _plan_on_pod(job: Job, pod: Accelerator) -> str:
    """The plan that the pod will make, in words. It refuses a batch that does not divide."""
    machine = plan.Machine.of_accelerators(
        pod.hosts, pod.devices_per_host, pod.generation.memory_gb
    )
    return plan.describe(plan.make_plan(job.trials, machine), machine)


def obstacle(job: Job, flags: argparse.Namespace, copy: Snapshot) -> InputError | None:
    """The error for something here that the workers could not get, if there is any."""
    return _unreachable_path(job, flags, copy) or _unreleased_library(job, flags, copy)


def _unreleased_library(job: Job, flags: argparse.Namespace, copy: Snapshot) -> InputError | None:
    """The error for a nightly or a build from source, which the default install cannot fetch."""
    if flags.setup:
        return None
    for requirement in pod_scripts.requirements(job, copy):
        if ".dev" in requirement.partition("==")[2]:
            problem = f"the pod cannot fetch {requirement}, which is no release"
            return bad_value("setup", None, f"{problem}; install a release here, or give --setup")
    return None


def _unreachable_path(job: Job, flags: argparse.Namespace, copy: Snapshot) -> InputError | None:
    """The error for a path that the workers would not see, if there is one."""
    if not storage.is_remote(job.workdir) and not flags.mounted:
        remedy = (
            "a worker's disk goes with the pod; use gs://, or --mounted for a shared file system"
        )
        return bad_value("workdir", str(job.workdir), remedy)
    for field, path in _paths_in(job):
        if storage.is_remote(path) or (flags.mounted and os.path.isabs(path)):
            continue
        travels = (
            not path.startswith(("/", "~")) and Path(os.path.abspath(path)) in copy.needs.files
        )
        if field in _FOLDER_FIELDS or not travels:
            remedy = "use gs://, or an absolute path with --mounted"
            remedy += "" if field in _FOLDER_FIELDS else ", or a relative one below this folder"
            return bad_value(field, path, f"the workers cannot see it; {remedy}")
    return None


def warn_of_wandb(job: Job, flags: argparse.Namespace) -> None:
    """The login to Weights & Biases stays on this machine."""
    if any(trial.wandb.project for trial in job.trials) and "wandb" not in (flags.setup or ""):
        remedy = "add `venv/bin/wandb login` to --setup, or read the curves in the workdir"
        say(f"warning: the pod is not logged in to Weights & Biases; {remedy}")


def check_cloud(resource: Resource, flags: argparse.Namespace) -> Resource:
    """Asks gcloud what costs nothing, and returns the resource with its zone and project known."""
    for program, remedy in (("gcloud", "the Google Cloud CLI"), ("ssh", "OpenSSH's client")):
        if not shutil.which(program):
            raise bad_value("backend", "tpu", f"{program} is not on the PATH; install {remedy}")
    resource = dataclasses.replace(
        resource,
        zone=resource.zone or _gclouds_own("zone", "compute/zone"),
        project=resource.project or _gclouds_own("project", "project"),
    )
    try:
        call(resource.offer(flags.accelerator, flags.flex_start or flags.iap), READ_SECONDS)
    except GcloudError as error:
        problem = f"it cannot be had in {resource.zone} of {resource.project}: {error}"
        remedy = "check the zone, that you are logged in, and that the Cloud TPU API is enabled"
        raise bad_value("accelerator", flags.accelerator, f"{problem}; {remedy}") from error
    if accelerator(flags.accelerator).hosts > 1:
        _check_ssh_agent()
    return resource


def _paths_in(job: Job) -> set[tuple[str, str]]:
    paths = set()
    for trial in job.trials:
        train = trial.train
        named = (
            trial.eval.file,
            train.init_from,
            train.continue_from,
            train.data and train.data_dir,
        )
        paths |= set(zip((*_FILE_FIELDS, *_FOLDER_FIELDS), named, strict=True))
    return {(field, path) for field, path in paths if path}


def _gclouds_own(flag: str, setting: str) -> str:
    if value := call(["gcloud", "config", "get", setting], READ_SECONDS).strip():
        return value
    raise bad_value(flag, None, f"gcloud has no default; give --{flag}")


def _check_ssh_agent() -> None:
    """gcloud refuses to copy to several workers if an agent holds keys, and not gcloud's own."""
    if not shutil.which("ssh-add"):
        return
    held = subprocess.run(["ssh-add", "-L"], capture_output=True, text=True)
    public_key = Path(f"{_SSH_KEY}.pub").expanduser()
    if held.returncode or (
        public_key.exists() and public_key.read_text().split()[1] in held.stdout
    ):
        return
    remedy = f"run `ssh-add {_SSH_KEY}`"
    if not public_key.exists():
        remedy = f"run `ssh-keygen -f {_SSH_KEY} && ssh-add {_SSH_KEY}`"
    raise bad_value("backend", "tpu", f"your ssh agent lacks gcloud's key; {remedy}")
