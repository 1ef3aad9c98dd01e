"""The shell scripts that run on each worker of a pod, and the archive that they unpack.

A worker's folder holds the `snapshot`, the `venv` and the `log`. A run leaves its `pid`, the `boot`
of the machine that it started in and, at its end, its exit `code`. Every script touches `seen`.
"""

from __future__ import annotations

import importlib.metadata
import io
import re
import shlex
import sys
import tarfile
from collections.abc import Sequence
from pathlib import Path

from launch import snapshot
from launch.job import Job

ARCHIVE = "atrpp-job.tar.gz"
LOG_END_LINES = 30

_PINNED = ("flax", "optax", "orbax-checkpoint", "numpy")
_ENTER = "mkdir -p ~/atrpp-job && cd ~/atrpp-job && touch seen"
_BOOT = "/proc/sys/kernel/random/boot_id"
# Sets $s to how the run stands.
_STANDING = (
    "if [ ! -e pid ]; then s=idle;"
    " elif [ -s code ]; then s=$(cat code);"
    f' elif [ -e boot ] && [ "$(cat boot)" != "$(cat {_BOOT})" ]; then s=rebooted;'
    " elif kill -0 $(cat pid) 2> /dev/null; then s=running;"
    " else s=$(cat code 2> /dev/null); s=${s:-lost}; fi"
)

_GUARD = """\
#!/bin/sh
# Deletes this pod at its deadline, or once neither a run nor a launcher has shown life for a while.
PATH=$PATH:/snap/bin
alive=$(date +%s)
while sleep {pause}; do
    now=$(date +%s)
    for job in ${{ATRPP_HOMES:-/home/*}}/atrpp-job; do
        [ -e "$job/seen" ] && rm "$job/seen" && alive=$now
        [ -s "$job/pid" ] && [ ! -s "$job/code" ] && kill -0 "$(cat "$job/pid")" && alive=$now
    done
    if [ "$now" -ge {deadline} ] || [ $((now - alive)) -ge {patience} ]; then
        {delete} --async && exit
    fi
done > /dev/null 2>&1 < /dev/null &
"""


def guard(delete: Sequence[str], deadline: float, patience: float, pause: float) -> str:
    """The workers' startup script, which bounds the cost even if the launcher is gone."""
    seconds = {"deadline": round(deadline), "patience": round(patience), "pause": pause}
    return _GUARD.format(delete=shlex.join(delete), **seconds)


def default_setup() -> str:
    """Makes the `venv` with this machine's version of Python, which uv fetches if need be.

    The requirements are pinned to the versions here, and those may exist for no other Python.
    """
    major, minor = sys.version_info[:2]
    return (
        "python3 -m pip install --quiet --upgrade --target tools uv"
        f" && tools/bin/uv venv --quiet --clear --python {major}.{minor} venv"
        " && tools/bin/uv pip install --quiet --python venv/bin/python -r requirements.txt"
    )


def install(setup: str) -> str:
    """Unpacks the archive, and runs the command `setup`."""
    return f"{_ENTER} && rm -rf snapshot && tar -xzf ~/{ARCHIVE} && {{ {setup}\n}}"


def launch(job: Job, with_doctor: bool) -> str:
    """Starts the run, detached so that it outlives the connection."""
    run = f'job=$PWD; {" && ".join(run_steps(job, with_doctor))}; echo $? > "$job/code"'
    detached = f"setsid nohup sh -c {shlex.quote(run)} >> log 2>&1 < /dev/null & echo $! > pid"
    return f"{_ENTER} && rm -f code && cat {_BOOT} > boot && {{ {detached}; }}"


def run_steps(job: Job, with_doctor: bool) -> list[str]:
    """The commands of a run, which is the last. `$job` is the folder with the snapshot and `venv`.

    ATRPP_HOSTS and ATRPP_PLATFORM let a test run it on something other than a pod.
    """
    atrpp = '"$job/venv/bin/python" "$job/snapshot"'
    machine = '--hosts="${ATRPP_HOSTS:-auto}" --platform="${ATRPP_PLATFORM:-tpu}"'
    folder = shlex.quote(f"snapshot/{snapshot.place_of(Path.cwd())}")  # For relative paths.
    steps = [f"mkdir -p {folder}", f"cd {folder}"]
    if with_doctor:
        steps.append(f"{atrpp} doctor {shlex.quote(f'--workdir={job.workdir}')} {machine}")
    config = f'--config="$job/snapshot/{snapshot.CONFIG}"'
    return [*steps, f"{atrpp} run {config} {shlex.join(job.run_flags)} {machine}"]


def poll() -> str:
    """Prints the run's exit code, or `running`, `lost`, `rebooted` or `idle`."""
    return f'{_ENTER} && {_STANDING}; echo "<atrpp $s>"'


def standings(printed: str) -> list[str]:
    """Each worker's answer to `poll`."""
    return re.findall(r"<atrpp (\w+)>", printed)


def halt() -> str:
    """Kills the run, unless it has ended."""
    return f'{_ENTER} && {_STANDING}; [ "$s" != running ] || kill -9 -$(cat pid); true'


def logs() -> str:
    """Prints the last 500 lines of the log."""
    return f'{_ENTER} && printf "%s\\n" "== $(hostname) ==" "$(tail -n 500 log 2> /dev/null)"'


def log_end(standing: str) -> str:
    """Prints the last few lines of the log, on those workers alone whose run stands like this."""
    end = f'"$(tail -n {LOG_END_LINES} log)"'
    return f'{_ENTER} && {_STANDING}; [ "$s" != {shlex.quote(standing)} ] || printf "%s\\n" {end}'


def files(job: Job, copy: snapshot.Snapshot) -> dict[str, bytes]:
    """The snapshot and the versions here, so that the pod computes what this machine would."""
    contents = {f"snapshot/{name}": data for name, data in copy.contents.items()}
    return contents | {"requirements.txt": "\n".join(requirements(job, copy)).encode()}


def write_archive(job: Job, copy: snapshot.Snapshot, path: Path) -> None:
    """Packs those files."""
    with tarfile.open(path, "w:gz") as archive:
        for name, data in files(job, copy).items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))


def requirements(job: Job, copy: snapshot.Snapshot) -> list[str]:
    """Our dependencies and the config's, with those that shape results at their versions here."""

    def version(name: str) -> str:
        return importlib.metadata.version(name).partition("+")[0]  # No index has a local build.

    declared = importlib.metadata.requires("atrpp-jax") or []
    needed = [requirement for requirement in declared if "extra ==" not in requirement]
    needed.append(f"jax[tpu]=={version('jax')}")
    needed += [f"{name}=={version(name)}" for name in _PINNED]
    if any(trial.wandb.project for trial in job.trials):
        needed.append(f"wandb=={version('wandb')}")
    return list(dict.fromkeys([*needed, *sorted(copy.needs.libraries)]))
