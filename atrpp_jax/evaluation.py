"""Scores trained trials on another setting of their task, and then writes a report."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from atrpp_jax import dotted, storage
from atrpp_jax.analysis.results import Results, load
from atrpp_jax.analysis.stored_trial import StoredTrial
from atrpp_jax.errors import InputError, bad_value, choose_from
from atrpp_jax.experiment import report_on
from atrpp_jax.progress import say
from atrpp_jax.running import compiled_programs
from atrpp_jax.running.evaluated_trials import EvaluatedTrial
from atrpp_jax.running.placement import check_is_workdir
from atrpp_jax.running.preparation import prepare_jax
from atrpp_jax.running.resolve.overrides import with_overrides
from atrpp_jax.running.stored_work import StoredWork
from atrpp_jax.storage import workdir as layout


def evaluate(
    trained: str | os.PathLike[str] | Results,
    workdir: str | os.PathLike[str],
    overrides: Mapping[str, Any],
    *,
    same_code: bool = False,
) -> Results:
    """Does what `atrpp evaluate` does: scores stored weights on another setting of their task.

    It trains nothing, and writes only into `workdir`. Each trial there has a label that says what
    it was trained on. Register any mixer or task of your own first.

    Args:
      trained: A workdir, a trial's folder, or some trials, as `Results.select` gives them.
      workdir: The folder for the scores and their report. Several settings can share one.
      overrides: Fields of `task`, and any of `eval`, such as `{"task.length": 256}`.
      same_code: Vouches that your mixer and task compute what they did, though they are other
        programs now.

    Returns:
      Every trial in `workdir`.
    """
    sources = list(trained if isinstance(trained, Results) else trials_at([trained]))
    task_fields, eval_fields = _split_by_group(overrides)
    root = storage.absolute(workdir)
    _check_workdir(root, sources)
    sources = _with_any_of(task_fields, _with_weights(sources))
    prepare_jax([stored.trial for stored in sources])

    trials = []
    for stored in sources:
        own = {name: x for name, x in task_fields.items() if name in stored.trial.task.options}
        trials.append(EvaluatedTrial(stored.folder, root, own, eval_fields, same_code))
    for caution in dict.fromkeys(caution for trial in trials for caution in trial.cautions):
        warnings.warn(caution, stacklevel=2)

    left = [trial for trial in trials if not trial.is_stored]
    say(f"{len(left)} of {len(trials)} trials to score")
    for number, trial in enumerate(left):
        if number and trial.trial.model != left[number - 1].trial.model:
            compiled_programs.release_if_many()
        say(f"[{number + 1}/{len(left)}] {trial.source.folder.name} {trial.score()}")
    return report_on(root)


def trials_at(paths: Sequence[str | os.PathLike[str]]) -> Results:
    """Those of each path, which is a workdir or the folder of one trial."""
    folders = [storage.absolute(path) for path in paths]
    workdirs = [path.parent.parent if layout.is_trial(path) else path for path in folders]
    results = load(*dict.fromkeys(workdirs))
    unnamed = set(workdirs) - set(folders)  # Of these, only some trials were named.
    return Results(
        [
            stored
            for stored in results
            if stored.folder in folders or stored.folder.parent.parent not in unnamed
        ]
    )


def _split_by_group(overrides: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    if not isinstance(overrides, Mapping):
        raise bad_value("overrides", overrides, "give a dictionary such as {'task.length': 256}")
    groups: dict[str, dict[str, Any]] = {"task": {}, "eval": {}}
    for path, value in dotted.flattened(overrides).items():
        group, _, name = path.partition(".")
        if path == "task.name":
            raise bad_value(
                path, value, "another task has other tokens; set fields of the same one"
            )
        if path == "eval.file":
            raise bad_value(path, value, "only atrpp run reads one; leave it out")
        if group not in groups or not name:
            raise bad_value(path, value, "nothing is trained here; set only task.* and eval.*")
        groups[group][name] = with_overrides({}, {path: value})[group][name]  # NumPy's, as plain.
    if not groups["task"]:
        raise InputError("no field of the task is set; set one, such as task.length")
    return groups["task"], groups["eval"]


def _check_workdir(root: epath.Path, sources: Sequence[StoredTrial]) -> None:
    storage.check_credentials(root)
    check_is_workdir(root)
    inside = os.path.realpath(root) + os.sep  # One may be a link to the other.
    for source in {stored.folder.parent.parent for stored in sources}:
        if inside.startswith(os.path.realpath(source) + os.sep):
            remedy = f"{source} is to stay as it is; name a folder outside it"
            raise bad_value("workdir", str(root), remedy)
    if StoredWork(root).trials:
        raise bad_value("workdir", str(root), "it holds another experiment; name a new folder")


def _with_weights(sources: Sequence[StoredTrial]) -> list[StoredTrial]:
    kept = [stored for stored in sources if not stored.is_outside]
    if not kept:
        raise InputError("no trial here has weights; name a workdir of `atrpp run`")
    for name in dict.fromkeys(stored.trial.name for stored in sources if stored.is_outside):
        warnings.warn(
            f"skipping {name}: it was trained elsewhere, and has no weights", stacklevel=3
        )
    return kept


def _with_any_of(fields: Mapping[str, Any], sources: Sequence[StoredTrial]) -> list[StoredTrial]:
    """A sweep may have several tasks. Each takes the fields that it has."""
    known = dict.fromkeys(name for stored in sources for name in stored.trial.task.options)
    for name, value in fields.items():
        if name not in known:
            raise bad_value(f"task.{name}", value, f"unknown field; {choose_from(name, known)}")
    kept = [stored for stored in sources if fields.keys() & stored.trial.task.options.keys()]
    for name in dict.fromkeys(stored.trial.task.name for stored in sources if stored not in kept):
        warnings.warn(f"skipping the task {name}: it has none of these fields", stacklevel=3)
    return kept
