"""What every back end is given, and the record by which a launch is found again."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from etils import epath

from atrpp_jax import storage
from atrpp_jax.errors import bad_value
from atrpp_jax.running.resolve.trials import Trial
from experiments.config_files import ConfigFile
from launch.snapshot import Snapshot

FOLDER = "launch"
_RECORD = "launch.json"

Record = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Job:
    """A config and a workdir, to run somewhere."""

    config: ConfigFile
    overrides: list[str]  # As flags.
    workdir: epath.Path
    trials: Sequence[Trial]
    identity: str  # Of the trials and all the flags.
    take_snapshot: Callable[[], Snapshot]  # For a back end whose jobs start later, or elsewhere.

    @property
    def run_flags(self) -> list[str]:
        """Those of `atrpp run`, but for `--config`."""
        return [f"--workdir={self.workdir}", *self.overrides]


class Backend(Protocol):
    """A module of `launch` that starts jobs in one kind of place."""

    # The flags that it obeys, each with its arguments for argparse. It is refused any other.
    FLAGS: dict[str, dict[str, Any]]

    def commands(self, job: Job, flags: argparse.Namespace) -> str:
        """What `start` would run, for a dry run."""

    def start(self, job: Job, flags: argparse.Namespace) -> int:
        """Launches the job, and returns the exit code."""

    def is_live(self, record: Record) -> bool:
        """Whether any of the launch is still running or waiting."""

    def status(self, record: Record) -> str:
        """The launch's state, in words."""

    def logs(self, record: Record, workdir: epath.Path) -> str:
        """What its processes have printed."""

    def cancel(self, record: Record, workdir: epath.Path) -> None:
        """Stops it."""


def write_record(workdir: epath.Path, record: Record) -> None:
    """Stores what it takes to find a launch again."""
    storage.write_record(workdir / FOLDER / _RECORD, record)


def find_record(workdir: epath.Path) -> Record | None:
    """That of the workdir's last launch, if there was one."""
    path = workdir / FOLDER / _RECORD
    return storage.read_record(path) if storage.exists(path) else None


def read_record(workdir: epath.Path) -> Record:
    """That of the workdir's last launch. It refuses a workdir with none."""
    if (record := find_record(workdir)) is None:
        raise bad_value(
            "workdir", str(workdir), "nothing was launched here; name a launch's --workdir"
        )
    return record


def joined_logs(paths: list[epath.Path]) -> str:
    """Each file's text, under its name."""
    texts = [
        (path.name, storage.read_bytes(path).decode(errors="replace"))
        for path in paths
        if storage.exists(path)
    ]
    return "\n".join(f"== {name} ==\n{text}" for name, text in texts if text) or "No logs yet."
