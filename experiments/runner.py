"""Runs the trials of an experiment, one after another."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax
from etils import epath

from atrpp_jax.config import Trial
from atrpp_jax.tasks.registry import make_task
from atrpp_jax.training import devices
from atrpp_jax.training.trainer import DivergedError
from experiments.placement import trial_folders
from experiments.trial import TrialRun


def run_trials(trials: Sequence[Trial], workdir: epath.Path, say: Callable[[str], None]) -> int:
    """Does whatever is left to do, and returns how many trials failed."""
    folders = trial_folders(trials, workdir)
    batch_sizes = {trial.train.batch_size for trial in trials}
    devices.use_cpu_cores(batch_sizes)
    for batch_size in batch_sizes:
        devices.check_batch_size(batch_size, jax.device_count())

    runs = [TrialRun(trial, folder) for trial, folder in zip(trials, folders, strict=True)]
    tasks = [make_task(config) for config in dict.fromkeys(trial.task for trial in trials)]
    for warning in dict.fromkeys(warning for task in tasks for warning in task.warnings):
        say(f"warning: {warning}")
    for split, reason in dict.fromkeys(
        item for task in tasks for item in task.missing_splits.items()
    ):
        say(f"note: there is no {split} split: {reason}")
    waiting = [run for run in runs if not run.is_complete]
    hardware = f"{jax.device_count()} {jax.default_backend()} device(s)"
    say(f"{len(waiting)} of {len(runs)} trials to run, on {hardware}")

    failures = 0
    for number, run in enumerate(waiting, 1):
        title = f"[{number}/{len(waiting)}] {run.trial.name} seed {run.trial.seed}"
        try:
            run.finish(title)
        except DivergedError as error:
            run.fail(str(error))
            say(f"error: trial {run.folder.name} stopped: {error}")
            failures += 1
    return failures
