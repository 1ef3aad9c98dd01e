"""Which built data sets a trial reads, if it has a `train.data_dir`."""

from __future__ import annotations

import dataclasses
import warnings

from atrpp_jax.datasets.catalogue import Recipe, find_data_set, find_stages, stages_with_any_aids
from atrpp_jax.errors import bad_value
from atrpp_jax.running.resolve.trials import Trial
from atrpp_jax.tasks.config import TaskConfig
from atrpp_jax.tasks.curriculum import aids_in
from atrpp_jax.tasks.registry import aids_of, class_of, make_task, without_aids

_BUILD = "run `atrpp data build` with this config"


def data_set_of(trial: Trial) -> Recipe:
    """The one with the task's splits. Training reads it too, unless the trial `has_stages`."""
    task = make_task(trial.task)
    scored = [split for split in task.splits if split != "train"]
    counts = {split: task.evaluation_count(split, trial.eval) for split in scored}
    return find_data_set(trial.train.data_dir, task_of_splits(trial.task), trial.eval.seed, counts)


def task_of_splits(task: TaskConfig) -> TaskConfig:
    """Rungs that end on the task itself change no split, so it shares those of the plain task."""
    plain = task.without_ladder()
    is_a_climb = plain != task and plain.updated(make_task(plain).rungs_up_to_itself()) == task
    return plain if is_a_climb else task


def has_stages(trial: Trial) -> bool:
    """Whether it trains with hints, aids or rungs, and so not on plain rows of the task."""
    needs_other_rows = hint_rate_of(trial) or _lasting_aids(trial) or make_task(trial.task).ladder
    return bool(needs_other_rows) and not trial.is_circuit


def hint_rate_of(trial: Trial) -> float:
    """The first rate of hints, or 0 on a task that has none."""
    return trial.train.curriculum.hint_rate if make_task(trial.task).has_aids else 0.0


def stages_of(trial: Trial) -> Recipe | None:
    """The one with a split for each stage of its training. None if it has no stages."""
    if not has_stages(trial):
        return None
    if found := find_stages(trial.train.data_dir, _wanted_stages(trial)):
        return found
    wanted = ["its rungs"] if make_task(trial.task).ladder else []
    wanted += [f"task.{field}={value}" for field, value in aids_of(trial.task).items()]
    wanted += [f"train.curriculum.hint_rate={rate}"] if (rate := hint_rate_of(trial)) else []
    remedy = f"no data set there has this task, with {' and '.join(wanted)}; {_BUILD}"
    raise bad_value("train.data_dir", trial.train.data_dir, remedy)


def as_stored(asked: Trial, trial: Trial) -> Trial:
    """`trial` is the one that was `asked` for, with its rungs written out and its idle aids at 0.

    Plain rows are enough for a config without hints or a ladder of its own. It then has no aids and
    does not climb, and its record says so. But if the folder has its stages with other aids, the
    user has changed an aid since building, and `stages_of` will refuse that.
    """
    if not trial.train.data_dir or trial.is_circuit:
        return trial
    plain = dataclasses.replace(asked, task=without_aids(asked.task))
    if not has_stages(trial):
        return plain
    if has_stages(plain) or stages_with_any_aids(trial.train.data_dir, _wanted_stages(trial)):
        return trial
    data_set_of(plain)  # It refuses a folder without even those rows.
    lost = [f"task.{field}" for field in _lasting_aids(trial)]
    lost += ["train.climb"] if make_task(trial.task).ladder else []
    warnings.warn(
        f"train.data_dir={trial.train.data_dir!r} has only plain rows for this config, so it "
        f"trains without {' and '.join(lost)}; to have that, {_BUILD}",
        stacklevel=4,
    )
    return plain


def name_of_training_rows(trial: Trial) -> str:
    """The value of `train.data`."""
    if not trial.train.data_dir:
        return ""
    if trial.train.repeat_every:
        remedy = "stored data repeats when its rows run out; leave this or train.data_dir unset"
        raise bad_value("train.repeat_every", trial.train.repeat_every, remedy)
    stages, splits = stages_of(trial), data_set_of(trial)
    return (stages or splits).training_name


def _wanted_stages(trial: Trial) -> Recipe:
    """With no counts, since any will do."""
    return Recipe(trial.task, trial.eval.seed, (), hint_rate=hint_rate_of(trial))


def _lasting_aids(trial: Trial) -> list[str]:
    """Those that act without hints."""
    values, aids = aids_of(trial.task), aids_in(class_of(trial.task))
    return [aid.field for aid in aids if values.get(aid.field) and not aid.needs_hints]
