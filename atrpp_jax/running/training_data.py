"""All the examples behind a trial's weights: its own, and those of any trial that it started from.

A trial that starts from another copies that one's settings and steps into its record, as
`earlier_training`, so that the other's folder may be moved or deleted.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any

from etils import epath

from atrpp_jax import dotted, storage
from atrpp_jax.errors import InputError
from atrpp_jax.progress import progress_bar
from atrpp_jax.running import task_code
from atrpp_jax.running.memory_tokens import WithMemory
from atrpp_jax.running.resolve.assembly import task_with_memory
from atrpp_jax.running.resolve.stored_rows import data_set_of, stages_of
from atrpp_jax.running.resolve.trials import Trial, stored_trial, trial_values
from atrpp_jax.storage import workdir
from atrpp_jax.storage.workdir import Row
from atrpp_jax.tasks.built import BuiltTask
from atrpp_jax.tasks.curriculum import CurriculumConfig
from atrpp_jax.tasks.examples import Example
from atrpp_jax.tasks.registry import aids_of, parse_task
from atrpp_jax.tasks.stages import Stage, hint_level
from atrpp_jax.training import overlap
from atrpp_jax.training.evaluation import Seen, evaluated_examples


def training_so_far(trial: Trial, folder: epath.Path, record: Row) -> list[Row] | None:
    """For each run that has shaped the trial's weights, its `config` and its `stretches`.

    None if it started from a trial of which nothing is known any more.
    """
    if trial.is_circuit:
        return []
    earlier = record.get("earlier_training") or earlier_training(trial, record.get("continues"))
    if earlier is None:
        return None
    continued = [run["stretches"] for run in earlier[-1:] if trial.train.continue_from]
    first_step = max((stretch[1] for run in continued for stretch in run), default=0)
    curve = workdir.read_metrics(folder, record.get("training"))
    stretches = overlap.stretches_of(_task_of(trial), trial.train, curve, first_step)
    return [*earlier, {"config": trial_values(trial), "stretches": stretches}]


def earlier_training(trial: Trial, continues: str | None = None) -> list[Row] | None:
    """That of any trial that it starts from. `continues` is the folder of a continued one."""
    if not trial.train.origin:
        return []
    folder = storage.absolute(continues or trial.train.init_from or trial.train.continue_from)
    if not workdir.is_trial(folder):
        return None
    record = workdir.read_trial(folder)
    try:
        return training_so_far(stored_trial(folder, record), folder, record)
    except InputError:  # Its task is not registered, or its learning curve is damaged.
        return None


def why_not_at_hand(runs: Sequence[Row] | None, trial: Trial, folder: epath.Path) -> str:
    """Empty if the examples of these runs can be had again, for the trial that they led to."""
    if runs is None:
        return "the trial that it starts from is gone or damaged, or its task is not registered"
    for earlier in _trials_of(runs, trial, folder):
        try:
            if earlier.train.data_dir:
                stored_data(earlier, _task_of(earlier))
            elif earlier.task.source not in ("", trial.task.source):
                present = task_code.versioned(parse_task(earlier.task.as_dict())).source
                change = task_code.change_between(earlier.task.source, present)
                if present != earlier.task.source and change not in trial.same_code:
                    remedy = f"if it samples what it did, add --config.same_code={change}"
                    return f"the task {earlier.task.name} has changed since that run ({remedy})"
        except InputError as error:
            return str(error)
    return ""


def _trials_of(runs: Sequence[Row], trial: Trial, folder: epath.Path) -> Iterator[Trial]:
    """A run that read the trial's own data set finds it where that trial does."""
    for run in runs:
        earlier = stored_trial(folder, run)
        ours, theirs = ((t.task.name, t.task.options, t.train.data) for t in (trial, earlier))
        if earlier.train.data and ours == theirs:
            earlier = dataclasses.replace(trial, train=earlier.train, seed=earlier.seed)
            earlier = dotted.replaced(earlier, {"train.data_dir": trial.train.data_dir})
        yield earlier


def _example_count(runs: Sequence[Row]) -> int:
    """How many examples those runs read, with any repeats."""
    return sum(
        (end - first) * run["config"]["train"]["batch_size"]
        for run in runs
        for first, end, *_ in run["stretches"]
    )


def _training_batches(runs: Sequence[Row], last: Trial, folder: epath.Path) -> Iterator[Example]:
    """Every example that those runs trained on, at least once. They led to the trial `last`."""
    for run, trial in zip(runs, _trials_of(runs, last, folder), strict=True):
        stretches = [overlap.StepRange(*stretch) for stretch in run["stretches"]]
        train, task = trial.train, _task_of(trial)
        seed = trial.seed if train.data_seed is None else train.data_seed
        if not train.data_dir:
            yield from overlap.sampled_batches(task, train, aids_of(trial.task), seed, stretches)
            continue
        data = stored_data(trial, task)
        for stage, steps in _steps_by_stage(train.curriculum, stretches).items():
            yield from data.rows_read(train.batch_size, seed, steps, stage)


def _steps_by_stage(
    curriculum: CurriculumConfig, stretches: Sequence[overlap.StepRange]
) -> dict[Stage, list[range]]:
    """The curve has the hints only at its lines. Steps between two count for each level there."""
    steps = collections.defaultdict(list)
    for first_step, end_step, rung, *faded in stretches:
        most, fewest = (hint_level(curriculum, curriculum_step) for curriculum_step in faded)
        for level in range(fewest, most + 1):
            steps[Stage(rung, level)].append(range(first_step, end_step))
    return steps


def seen_examples(
    trial: Trial, folder: epath.Path, record: Row, check_stop: Callable[[], None] = lambda: None
) -> Seen | None:
    """Which of the trial's evaluation examples training has met. None if that cannot be known."""
    task = _task_of(trial)
    stored = stored_data(trial, task).batches if trial.train.data else None
    evaluated = evaluated_examples(task, trial.eval, stored)
    return seen_among(evaluated, trial, folder, record, check_stop)


def seen_among(
    evaluated: Iterable[Example],
    trial: Trial,
    folder: epath.Path,
    record: Row,
    check_stop: Callable[[], None] = lambda: None,
) -> Seen | None:
    """Which of these examples the trial's training has met. None if that cannot be known."""
    runs, task = training_so_far(trial, folder, record), _task_of(trial)
    if runs is None or why_not_at_hand(runs, trial, folder):
        return None
    title = f"{trial.name} seed {trial.seed}, compare with training"
    with progress_bar(title, _example_count(runs), "example", check_stop) as advance:

        def trained() -> Iterator[Example]:
            for batch in _training_batches(runs, trial, folder):
                advance(len(batch.tokens))
                yield batch

        return overlap.find_seen(task, evaluated, trained())


def _task_of(trial: Trial) -> BuiltTask:
    """It needs none of the trial's mixers."""
    return task_with_memory(trial.task, trial.model.memory)


def stored_data(trial: Trial, task: BuiltTask) -> Any:
    """The built data that the trial reads."""
    data_dir, stages = storage.absolute(trial.train.data_dir), stages_of(trial)
    splits = _opened(data_dir / data_set_of(trial).path, task)
    return splits.with_stages(_opened(data_dir / stages.path, task)) if stages else splits


@cache
def _opened(folder: epath.Path, task: BuiltTask) -> Any:
    from atrpp_jax.datasets.files import StoredData  # TFDS is slow to import.

    if isinstance(task, WithMemory):
        return StoredData(folder, task.task, task.extended)
    return StoredData(folder, task)
