"""Reads the trials of one or more workdirs. It needs no checkpoint and no accelerator."""

from __future__ import annotations

import contextlib
import gc
import math
import os
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from etils import epath

from atrpp_jax import storage
from atrpp_jax.analysis import naming
from atrpp_jax.analysis.stored_trial import StoredTrial
from atrpp_jax.errors import bad_value
from atrpp_jax.interventions.certificate.reading import Certificate
from atrpp_jax.interventions.diagnosis.reading import Diagnosis
from atrpp_jax.running.resolve.trials import stored_trial
from atrpp_jax.storage import DamageError, workdir


class Loaded(NamedTuple):
    """What some workdirs hold."""

    trials: list[StoredTrial]
    skipped: list[str]  # Each trial that was left out, and why.


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """The collector would scan the parsed lists again and again, for most of the time taken."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_without_collection()
def load_trials(workdirs: Iterable[str | os.PathLike[str]]) -> Loaded:
    """Finished or not. A damaged trial is named in a warning and skipped. A copy counts once."""
    trials, skipped = [], []
    for path in map(storage.absolute, workdirs):
        folders = workdir.trial_folders(path)
        if not folders:
            raise bad_value("workdir", str(path), "it holds no trials; name the --workdir of a run")
        for folder in sorted({*storage.list_folder(path / workdir.TRIALS_FOLDER)} - {*folders}):
            if _holds_work(folder):
                remedy = "restore it, or run again"
                skipped.append(f"skipping {folder}: its {workdir.TRIAL_FILE} is missing; {remedy}")
        for folder, loaded in zip(
            folders, storage.for_each(_trial_or_damage, folders), strict=True
        ):
            if isinstance(loaded, DamageError):
                skipped.append(f"skipping the damaged trial {folder.name}: {loaded}")
            else:
                trials.append(loaded)
    naming.make_fields_comparable(trials)

    found: dict[Any, StoredTrial] = {}
    for trial in trials:
        first = found.setdefault(trial.key, trial)
        if disagree(first, trial):
            skipped.append(
                f"skipping {trial.folder}: it repeats {first.folder}, with other results; run one "
                "again with a label to load both"
            )
        elif completeness(trial) > completeness(first):
            found[trial.key] = trial
    for note in skipped:
        warnings.warn(note, stacklevel=2)
    return Loaded(naming.named_and_sorted(list(found.values())), skipped)


def load_trial(folder: epath.Path) -> StoredTrial:
    """One trial, not yet named among any others. It raises a DamageError."""
    record = workdir.read_trial(folder)
    evaluation, signature, certificate, diagnosis = (
        workdir.read_analysis(folder, kind, record["files"][kind], record)
        if record["files"].get(kind)
        else {}
        for kind in ("evaluation", "signature", "certificate", "diagnosis")
    )
    if record["status"] == "complete" and not evaluation:
        raise DamageError(folder / workdir.TRIAL_FILE, "it names no evaluation")
    trial = stored_trial(folder, record)
    measured = evaluation, signature, Certificate(certificate), Diagnosis(diagnosis)
    return StoredTrial(folder, trial, record, *measured)


def disagree(first: StoredTrial, second: StoredTrial) -> bool:
    """Whether two runs of one trial have both been evaluated, with different results."""
    ours, theirs = (
        [
            (row["split"], row["accuracy"], row["log_loss"])
            for row in one.evaluation.get("splits", ())
        ]
        for one in (first, second)
    )
    return bool(ours and theirs) and ours != theirs


def completeness(trial: StoredTrial) -> tuple[int, ...]:
    """Of two copies of a trial, the one with the greater value has got further."""
    measurements = trial.signature.get("measurements", ())
    has_ended = trial.status != "running"
    analyses = (
        trial.evaluation,
        trial.certificate,
        not math.isnan(trial.score("test", "seen_share")),
        trial.record["files"].get("diagnosis"),
    )
    # A mixer that broke its contract has no results, whatever an earlier copy holds.
    is_void = trial.status == "failed" and trial.record.get("voids_results", False)
    return is_void, *map(bool, analyses), len(measurements), has_ended


def _trial_or_damage(folder: epath.Path) -> StoredTrial | DamageError:
    try:
        return load_trial(folder)
    except DamageError as error:
        return error


def _holds_work(folder: epath.Path) -> bool:
    """A trial that has only just started has its record by the time that it holds any."""
    names = [path.name for path in storage.list_folder(folder)]
    has_work = any(name.startswith(("evaluation-", workdir.CHECKPOINTS_FOLDER)) for name in names)
    return has_work and workdir.TRIAL_FILE not in names
