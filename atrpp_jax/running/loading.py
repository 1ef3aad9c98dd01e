"""Opens a stored trial's model, if the code that is registered now still fits its weights."""

from __future__ import annotations

import dataclasses
import numbers
import os
import warnings
from typing import Any

from etils import epath

from atrpp_jax import storage
from atrpp_jax.errors import bad_value
from atrpp_jax.models import behaviour
from atrpp_jax.models.backbone import Params
from atrpp_jax.models.checks import present_source
from atrpp_jax.running import task_code
from atrpp_jax.running.description import describe_code, versions
from atrpp_jax.running.resolve.resolution import forget_traced_code
from atrpp_jax.running.resolve.trials import Trial, stored_trial
from atrpp_jax.running.stored_work import check_is_not_evaluated
from atrpp_jax.running.trained import TrainedModel
from atrpp_jax.running.trial import TrialRun
from atrpp_jax.storage import workdir
from atrpp_jax.tasks.registry import make_task, parse_task
from atrpp_jax.training.checkpoints import Checkpoints

_MOST_STEPS_LISTED = 24


def load_model(
    folder: str | os.PathLike[str], step: int | None = None, *, same_code: bool = False
) -> TrainedModel:
    """A trial's model, to inspect and to patch. Register any mixer or task of your own first.

    Args:
      folder: The trial's folder, `WORKDIR/trials/NAME`, as `Results.folders` gives it.
      step: That of a stored checkpoint, even of an unfinished trial. `train.keep_every` and
        `train.keep_log_spaced` say which are kept. None: the end of training.
      same_code: Vouches that your mixer computes what it did, though it is another program now.
    """
    opened = OpenedTrial(folder)
    run = opened.run
    if step is not None:
        opened.check_step(step)
    elif run.needs_training:
        remedy = "this trial has not finished training; run it first"
        raise bad_value("folder", str(run.folder), remedy)
    if not same_code:
        opened.check_code()
    params = run.params if step is None else opened.params_at(int(step))
    last = run.record.get("training", {}).get("steps", 0)
    return TrainedModel(
        run.task, run.model, params, last if step is None else int(step), opened.steps
    )


class OpenedTrial:
    """A stored trial, with the mixers and the task that are registered now."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        path = storage.absolute(folder)
        if not workdir.is_trial(path):
            raise bad_value("folder", str(path), "name a trial's folder: WORKDIR/trials/NAME")
        record = workdir.read_trial(path)
        if "outside" in record:
            remedy = "its model was only scored here, so it has no weights; name a trained trial"
            raise bad_value("folder", str(path), remedy)
        check_is_not_evaluated("folder", path, record)
        stored = stored_trial(path, record)
        forget_traced_code([stored])
        trial = _with_present_task(stored, record)
        self._source = "" if trial.is_circuit else present_source(trial.model)
        self.run = TrialRun(trial, path)
        self._holders = _checkpoint_holders(path)
        self.steps = sorted(self._holders)

    def check_step(self, step: Any) -> None:
        """Refuses a step that has no checkpoint."""
        if isinstance(step, numbers.Integral) and not isinstance(step, bool) and step in self.steps:
            return
        listed = list(map(str, self.steps)) or ["none"]
        if len(listed) > _MOST_STEPS_LISTED:
            listed[_MOST_STEPS_LISTED // 2 : -_MOST_STEPS_LISTED // 2] = ["..."]
        remedy = "to keep more, train with train.keep_every or train.keep_log_spaced"
        raise bad_value("step", step, f"the stored steps are {', '.join(listed)}; {remedy}")

    def check_code(self) -> None:
        """Refuses a user's mixer that no longer computes what it did in training."""
        if self._source and not _computes_as_in_training(self.run):
            remedy = (
                "its code has changed since training; register the code that it had then, or if "
                "it computes the same pass same_code=True (--same_code to atrpp evaluate)"
            )
            raise bad_value("model.name", self.run.trial.model.name, remedy)

    def params_at(self, step: int) -> Params:
        """The weights in the checkpoint of that step."""
        return TrialRun(self.run.trial, self._holders[step]).params_at(step)


def _checkpoint_holders(folder: epath.Path) -> dict[int, epath.Path]:
    """By step, the trial with that checkpoint: this one, or one whose training it continues."""
    holders = dict.fromkeys(Checkpoints(folder).steps, folder)
    if not (recorded := workdir.read_trial(folder).get("continues")):
        return holders
    earlier = storage.absolute(recorded)
    for place in (folder.parent / earlier.name, earlier):  # The workdir may have moved since.
        if workdir.is_trial(place):
            return _checkpoint_holders(place) | holders
    return holders


def _with_present_task(trial: Trial, record: workdir.Row) -> Trial:
    """A user's task may have changed. The weights still mean the same if its tokens do."""
    if not trial.task.source:
        return trial
    present = dataclasses.replace(trial, task=task_code.versioned(parse_task(trial.task.as_dict())))
    task, stored = make_task(present.task), record["task"]
    memory_tokens = trial.model.memory.tokens
    if task.token_names() != stored["vocabulary"][: len(stored["vocabulary"]) - memory_tokens]:
        remedy = "its vocabulary has changed since training; register the code that it had then"
        raise bad_value("task.name", trial.task.name, remedy)
    if present.task.source != trial.task.source:
        warnings.warn(
            f"the task {trial.task.name} is another program than in training, and examples and "
            "pairs come from its present code",
            stacklevel=4,
        )
    return present


def _computes_as_in_training(run: TrialRun) -> bool:
    """Its initialisers and gradients no longer matter."""
    if stored := run.record.get("code"):
        changed = behaviour.differences(stored, describe_code(run.trial))
        if not any(name.startswith(behaviour.OUTPUTS) for name in changed):
            return True
        if all(run.record["versions"][name] == versions()[name] for name in ("jax", "flax")):
            return False
    # There are no programs to compare, or other libraries traced them.
    return bool(run.weights_give_stored_loss())
