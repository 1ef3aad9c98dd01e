"""Several processes on this machine, joined into one JAX job over the loopback address."""

from __future__ import annotations

import argparse
import contextlib
import os
import shlex
import socket
import sys
import time
from typing import Any

import psutil
from etils import epath

from atrpp_jax import devices, storage
from atrpp_jax.errors import STOPPED, bad_value
from atrpp_jax.progress import progress_bar, say
from atrpp_jax.storage import workdir as layout
from atrpp_jax.storage.processes import is_running, living_process
from experiments.command_line import whole_number
from launch.job import FOLDER, Job, Record, joined_logs, write_record

_GRACE_SECONDS = 45

FLAGS: dict[str, dict[str, Any]] = {
    "processes": {"type": whole_number(1, 256), "default": 2, "help": "how many to start"},
    "wait": {"action": "store_true", "default": True, "help": "it always does"},
}


def commands(job: Job, flags: argparse.Namespace) -> str:
    """The shell command of each process, one on a line, for a dry run to print."""
    lines = []
    for settings, command in _commands(job, flags.processes):
        assignments = [f"{name}={value}" for name, value in settings.items()]
        lines.append(" ".join([*assignments, shlex.join(command)]))
    return "\n".join(lines)


def start(job: Job, flags: argparse.Namespace) -> int:
    """Runs the processes to their end, prints a summary, and returns the launch's exit code."""
    if storage.is_remote(job.workdir):
        remedy = "the local back end keeps its logs there; use a local folder"
        raise bad_value("workdir", str(job.workdir), remedy)
    (job.workdir / FOLDER).mkdir(parents=True, exist_ok=True)
    processes = []
    try:
        for index, (settings, command) in enumerate(_commands(job, flags.processes)):
            with open(_log(job.workdir, index), "wb") as log:
                environment = {**os.environ, **settings}
                processes.append(psutil.Popen(command, env=environment, stdout=log, stderr=log))
        members = [[process.pid, process.create_time()] for process in processes]
        record = {"backend": "local", "host": socket.gethostname(), "processes": members}
        write_record(job.workdir, record)
        say(f"Started {len(processes)} processes; their logs are in {job.workdir / FOLDER}")
        _wait(job, processes)
    finally:
        _stop(processes)

    codes: list[Any] = [process.wait() for process in processes]
    for index, code in enumerate(codes):
        for line in _log(job.workdir, index).read_text().splitlines():
            if (code and line.startswith("error")) or _is_about_devices(line):
                say(f"process {index}: {line}")
    if set(codes) <= {0, 1} and layout.trial_folders(job.workdir):
        from atrpp_jax.analysis.loading import load_trials  # pandas is slow to import.
        from atrpp_jax.analysis.summary import summary_text

        print(summary_text(load_trials([job.workdir]).trials, job.workdir))
    elif any(codes):
        say(f"The processes ended with the codes {codes}; the same command again goes on")
    return max(codes) if set(codes) <= {0, 1, 2} else STOPPED


def is_live(record: Record) -> bool:
    """Whether any process of the launch is still running on this machine."""
    return any(_living(record))


def status(record: Record) -> str:
    """A line for each process, which says whether it is running or has ended."""
    states = ["running" if process else "ended" for process in _living(record)]
    return "\n".join(
        f"process {index} on {record['host']}: {state}" for index, state in enumerate(states)
    )


def logs(record: Record, workdir: epath.Path) -> str:
    """The logs of all the processes, as one text."""
    return joined_logs([_log(workdir, index) for index in range(len(record["processes"]))])


def cancel(record: Record, workdir: epath.Path) -> None:
    """Stops the launch's processes, after giving them time to save a checkpoint."""
    if record["host"] != socket.gethostname():
        remedy = f"it was launched on {record['host']}; cancel it there"
        raise bad_value("workdir", str(workdir), remedy)
    _stop([process for process in _living(record) if process])


def _commands(job: Job, count: int) -> list[tuple[dict[str, str], list[str]]]:
    """The environment variables and the command of each of `count` processes."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))  # The system picks a free port.
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    gpus = devices.visible_gpus()
    if gpus and len(gpus) % count:
        raise bad_value("processes", count, f"use a number that divides the {len(gpus)} GPUs")
    cores = max(1, devices.cpu_cores() // count)
    cpu_devices = 2 ** (cores.bit_length() - 1)  # A power of two is likeliest to divide a batch.
    listed = []
    for index in range(count):
        settings = {"JAX_NUM_CPU_DEVICES": os.environ.get("JAX_NUM_CPU_DEVICES", str(cpu_devices))}
        if gpus:
            settings["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[index::count])
        # Not `experiments.run`, which a folder of the user's could hide.
        command = [sys.executable, "-m", "atrpp_jax", "run", f"--config={job.config.source()}"]
        command += job.run_flags
        if count > 1:
            command.append(f"--hosts={address},{count},{index}")
        listed.append((settings, command))
    return listed


def _wait(job: Job, processes: list[psutil.Popen]) -> None:
    """Waits until all have ended, or one has ended in a way that would leave the others waiting."""
    log_files = [_log(job.workdir, index) for index in range(len(processes))]
    shown = 0
    with progress_bar("done", len(job.trials), "trial") as advance:
        while True:
            codes = {process.poll() for process in processes}  # None for one that still runs.
            if None not in codes or not codes <= {None, 0, 1}:
                return
            time.sleep(0.5)
            done = sum(log.read_bytes().count(b" is done\n") for log in log_files)
            advance(done - shown)
            shown = done


def _is_about_devices(line: str) -> bool:
    """Whether a line of a log names the devices in use, or says why they are not the expected."""
    return " trials to run here, on " in line or "Falling back to" in line


def _stop(processes: list[Any]) -> None:
    """Ends the processes. It asks before it kills, which lets them save a checkpoint."""
    for end in ("terminate", "kill"):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                getattr(process, end)()
        deadline = time.monotonic() + _GRACE_SECONDS
        while any(map(is_running, processes)) and time.monotonic() < deadline:
            time.sleep(0.1)


def _living(record: Record) -> list[psutil.Process | None]:
    """Each process of the launch, or None if it has ended or is on another host."""
    is_here = record["host"] == socket.gethostname()
    return [living_process(pid, born) if is_here else None for pid, born in record["processes"]]


def _log(workdir: epath.Path, index: int) -> epath.Path:
    return workdir / FOLDER / f"process-{index}.log"
