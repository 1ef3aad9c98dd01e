"""Gives each trial its folder, and refuses a workdir that belongs to another experiment."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from typing import Any

from etils import epath

from atrpp_jax import storage
from atrpp_jax.errors import InputError, bad_value
from atrpp_jax.running.code_versions import CodeVersions
from atrpp_jax.running.origins import CONTINUES
from atrpp_jax.running.resolve.trials import Trial, stored_trial
from atrpp_jax.storage import workdir as layout


def place(trials: Sequence[Trial], workdir: epath.Path) -> dict[Trial, epath.Path]:
    """Only reads. A workdir may gain seeds and settings, if it shares a recipe with the config.

    Stored trials are matched by their configs, never by their names, so a release that adds a
    field still finds them. One of a user's mixer or task may come back with another `source`.
    """
    folders = stored_folders(workdir)
    records = zip(folders, storage.for_each(layout.read_trial, folders), strict=True)
    stored = {folder: stored_trial(folder, record) for folder, record in records}
    versions = CodeVersions(stored)
    if any(trial.task.source or trial.model.source for trial in stored.values()):
        trials = list(map(versions.named, trials))
    known = {trial.identity: folder for folder, trial in stored.items()}
    if stored and {recipe for recipe, _ in known}.isdisjoint(_recipes_in_use(trials)):
        raise _another_experiment(trials[0], list(stored.values()), workdir, versions)
    _warn_of_earlier_code(trials, list(stored.values()), versions)
    return {
        trial: known.get(trial.identity) or workdir / layout.TRIALS_FOLDER / _name(trial)
        for trial in trials
    }


def stored_folders(workdir: epath.Path) -> list[epath.Path]:
    """The workdir's trials. It refuses a file, and a folder whose report would be overwritten."""
    if storage.exists(workdir) and not storage.is_folder(workdir):
        raise bad_value("workdir", str(workdir), "this is a file; name a folder")
    folders = layout.trial_folders(workdir)
    if not folders:
        for name in (layout.REPORT_FILE, layout.RESULTS_FILE):
            if storage.exists(workdir / name):
                remedy = f"it holds another experiment's {name}; choose another --workdir"
                raise bad_value("workdir", str(workdir), remedy)
    return folders


def _recipes_in_use(trials: Sequence[Trial]) -> set[str]:
    """Those of the trials, and of the trials that they continue."""
    continued = {trial.train.origin.removeprefix(CONTINUES) for trial in trials}
    return continued | {trial.identity[0] for trial in trials}


def _warn_of_earlier_code(
    trials: Sequence[Trial], stored: Sequence[Trial], versions: CodeVersions
) -> None:
    present = {version for trial in trials for version in _code_versions(trial)}
    earlier = {version for trial in stored for version in _code_versions(trial)} - present
    in_use = {(name, settings) for name, settings, _ in present}
    changed = {(name, source) for name, settings, source in earlier if (name, settings) in in_use}
    for name, source in sorted(changed):
        warnings.warn(
            f"the code of {name} has changed; the trials of its earlier code stay, as a "
            f"variant with source={source}. Leave them so{versions.how_to_vouch}",
            stacklevel=2,
        )


def _code_versions(trial: Trial) -> list[tuple[str, Any, str]]:
    """For its model and its task: a name, the settings that also move `source`, and `source`."""
    task = trial.task
    return [(trial.model.name, None, trial.model.source), (task.name, task.options, task.source)]


def _name(trial: Trial) -> str:
    model = re.sub(r"[^A-Za-z0-9_]+", "_", trial.model.name)[:40]
    return f"{model}-{trial.identity[0]}-seed{trial.seed}"


def _another_experiment(
    trial: Trial, stored: list[Trial], workdir: epath.Path, versions: CodeVersions
) -> InputError:
    def differences(other: Trial) -> list[str]:
        ours, theirs = trial.recipe, other.recipe
        fields = [field for field in {**ours, **theirs} if ours.get(field) != theirs.get(field)]
        # A task's fields move its source too, which then says nothing more.
        if any(field.startswith("task.") and field != "task.source" for field in fields):
            fields = [field for field in fields if field != "task.source"]
        return fields

    nearest = min(stored, key=lambda other: len(differences(other)))
    fields = differences(nearest)
    theirs, ours = (repr(one.recipe.get(fields[0], "unset")) for one in (nearest, trial))
    finding = f"{fields[0]} is {theirs} there and {ours} here"
    remedy = "choose another --workdir"
    if set(fields) <= {"model.source", "task.source"}:
        name = trial.model.name if fields[0] == "model.source" else f"the task {trial.task.name}"
        problem = f"the code of {name} has changed since it ran there ({finding})"
        remedy += versions.how_to_vouch
        if fields[0] == "task.source":
            problem += ", in its vocabulary, query_start, longest length or training examples"
    else:
        more = f", and {len(fields) - 1} more fields differ" if len(fields) > 1 else ""
        problem = f"it holds another experiment ({finding}{more})"
    if fields == ["train.steps"] and nearest.train.steps < trial.train.steps:
        remedy += ", or set train.continue_from to this one to train its trials for longer"
    return bad_value("workdir", str(workdir), f"{problem}; {remedy}")
