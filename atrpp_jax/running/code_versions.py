"""Decides whether stored trials of a user's mixer or task were made by the code that is here now.

`model.source` and `task.source` name a version of that code, and are part of a trial's identity.
Code that traces to another program is another version. A new JAX or a tidying of the code can do
that too, and no test on random inputs can tell those from an edit, so only the user can vouch for
it. They do so by putting a *change* in `same_code`: a hash of the old programs and the new ones,
which therefore covers no later edit.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from atrpp_jax import dotted, storage
from atrpp_jax.errors import InputError
from atrpp_jax.models import behaviour, modes
from atrpp_jax.models.checks import checked_model
from atrpp_jax.running import task_code
from atrpp_jax.running.description import describe_code
from atrpp_jax.running.resolve.trials import Trial
from atrpp_jax.running.trial import TrialRun
from atrpp_jax.tasks.registry import make_task

_SURELY_EDITED = "edited"  # A change for which nobody can vouch.


class CodeVersions:
    """The versions of users' code in some stored trials."""

    def __init__(self, stored: Mapping[epath.Path, Trial]) -> None:
        self._stored = stored
        # By a model's name and version, and then by its settings and task.
        self._folders: Any = collections.defaultdict(lambda: collections.defaultdict(list))
        for folder, trial in stored.items():
            if trial.model.source:
                self._folders[trial.model.name, trial.model.source][_settings(trial)].append(folder)
        self._task_sources: Any = collections.defaultdict(dict)  # By a task's name and fields.
        for task in (trial.task for trial in stored.values() if trial.task.source):
            self._task_sources[task.name, task.options][task.source] = None
        self._changes: dict[Any, str] = {}
        self._unvouched: dict[str, None] = {}

    def named(self, trial: Trial) -> Trial:
        """The trial, with the `source` of stored ones wherever its code is theirs."""
        if trial.task.source:
            trial = dotted.replaced(trial, {"task.source": self._task_source(trial)})
        if trial.model.source:
            trial = dotted.replaced(trial, {"model.source": self._model_source(trial)})
        return trial

    def has_code_of(self, trial: Trial, other: Trial) -> bool:
        """Whether the trial's mixers are still those of a stored one."""
        return self._is_kept(trial, other.model.source, _settings(other))

    @property
    def how_to_vouch(self) -> str:
        """The end of a remedy, for the changes that have been met so far."""
        if not self._unvouched:
            return ""
        flag = f"--config.same_code={','.join(self._unvouched)}"
        return f", or if the code computes what it did, keep its trials with {flag}"

    def _task_source(self, trial: Trial) -> str:
        task = trial.task
        alike = self._task_sources[task.name, task.options]
        if task.source in alike:
            return task.source
        changes = {source: task_code.change_between(source, task.source) for source in alike}
        return next((old for old in changes if self._is_vouched(trial, changes[old])), task.source)

    def _model_source(self, trial: Trial) -> str:
        name, settings = trial.model.name, _settings(trial)
        versions = [source for other_name, source in self._folders if other_name == name]
        for source in versions:
            if settings in self._folders[name, source] and self._is_kept(trial, source, settings):
                return source
        # New settings join a stored version only if all its models are unchanged, in use or not.
        for source in versions:
            if all(self._is_kept(trial, source, other) for other in self._folders[name, source]):
                return source
        # An edit that the default settings never reach leaves the name as it was.
        numbered = (f"{trial.model.source}.{number}" for number in itertools.count(2))
        names = itertools.chain([trial.model.source], numbered)
        return next(source for source in names if source not in versions)

    def _is_kept(self, trial: Trial, source: str, settings: Any) -> bool:
        version = trial.model.name, source
        change = self._change(version, settings)
        if change in ("", _SURELY_EDITED):
            return not change
        changes = {self._change(version, other) for other in self._folders[version]}
        return self._is_vouched(trial, storage.fingerprint(sorted(changes - {""})))

    def _is_vouched(self, trial: Trial, change: str) -> bool:
        if change not in trial.same_code:
            self._unvouched[change] = None
        return change in trial.same_code

    def _change(self, version: tuple[str, str], settings: Any) -> str:
        if (version, settings) not in self._changes:
            self._changes[version, settings] = self._change_since(self._folders[version][settings])
        return self._changes[version, settings]

    def _change_since(self, folders: Sequence[epath.Path]) -> str:
        """How the code of one model has changed since these trials of it. Empty if it has not."""
        try:
            make_task(self._stored[folders[0]].task)
            checked_model(self._stored[folders[0]].model)
        except InputError:  # Its settings no longer fit the code.
            return _SURELY_EDITED
        changes = set()
        for run in map(TrialRun.open, folders):
            present, stored = describe_code(run.trial), run.record.get("code")
            if stored and not behaviour.differences(stored, present):
                continue
            if not present or (not stored and _has_surely_changed(run)):
                return _SURELY_EDITED
            changes.add(storage.fingerprint([run.trial.model.source, present]))
        return storage.fingerprint(sorted(changes)) if changes else ""


def _has_surely_changed(run: TrialRun) -> bool:
    """Without a record of the code there is only its loss to go by, which no dropout shows in."""
    has_dropout = any(map(modes.has_own_dropout, run.model.own_mixers.values()))
    return has_dropout or run.weights_give_stored_loss() is False


def _settings(trial: Trial) -> Any:
    return *trial.task.training_fields.items(), dataclasses.replace(trial.model, source="")
