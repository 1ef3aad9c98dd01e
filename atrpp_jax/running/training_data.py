"""All the examples behind a trial's weights: its own, and those of any trial that it started from.

A trial that starts from another copies that one's settings and steps into its record, as
`earlier_training`, so that the other's folder may be moved or deleted.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from etils import epath

from atrpp_jax import storage
from atrpp_jax.config.assembly import task_with_memory
from atrpp_jax.config.resolution import data_set_of
from atrpp_jax.config.trials import Trial, stored_trial, trial_values
from atrpp_jax.storage import workdir
from atrpp_jax.storage.workdir import Row
from atrpp_jax.tasks.base import Task
from atrpp_jax.tasks.examples import Example
from atrpp_jax.training import overlap


def training_so_far(trial: Trial, folder: epath.Path, record: Row) -> list[Row]:
    """For each run that has shaped the trial's weights, its `config` and its `stretches`."""
    if trial.is_circuit:
        return []
    earlier = record.get("earlier_training", [])
    continued = [run["stretches"] for run in earlier[-1:] if trial.train.continue_from]
    first_step = max((stretch[1] for run in continued for stretch in run), default=0)
    curve = workdir.read_metrics(folder, record.get("training"))
    stretches = overlap.stretches_of(_task_of(trial), trial.train, curve, first_step)
    return [*earlier, {"config": trial_values(trial), "stretches": stretches}]


def example_count(runs: Sequence[Row]) -> int:
    """How many examples those runs read, with any repeats."""
    return sum(
        (end - first) * run["config"]["train"]["batch_size"]
        for run in runs
        for first, end, *_ in run["stretches"]
    )


def training_batches(runs: Sequence[Row], folder: epath.Path) -> Iterator[Example]:
    """Every example that those runs trained on, at least once."""
    for run in runs:
        trial, stretches = (
            stored_trial(folder, run),
            [overlap.Stretch(*s) for s in run["stretches"]],
        )
        train, task = trial.train, _task_of(trial)
        seed = trial.seed if train.data_seed is None else train.data_seed
        if not train.data_dir:
            yield from overlap.sampled_batches(task, train, seed, stretches)
            continue
        data = stored_data(trial, task)
        steps = (step for stretch in stretches for step in range(*stretch[:2]))
        two_epochs = 2 * (data.counts["train"] // train.batch_size + 1)  # They hold a whole one.
        for step in itertools.islice(steps, two_epochs):
            yield data.training_batch(train.batch_size, seed, step)


def _task_of(trial: Trial) -> Task:
    """It needs none of the trial's mixers."""
    return task_with_memory(trial.task, trial.model.memory)


def stored_data(trial: Trial, task: Task) -> Any:
    """The built data set that the trial reads."""
    return _opened(storage.absolute(trial.train.data_dir) / data_set_of(trial).path, task)


@cache
def _opened(folder: epath.Path, task: Task) -> Any:
    from atrpp_jax.datasets.files import StoredData  # TFDS is slow to import.

    return StoredData(folder, task)
