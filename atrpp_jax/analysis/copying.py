"""Copies all that analysis reads, and no checkpoint."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Iterable

from etils import epath

from atrpp_jax import storage
from atrpp_jax.analysis.loading import completeness, disagree, load_trial
from atrpp_jax.analysis.naming import grouped, unused_name
from atrpp_jax.analysis.stored_trial import StoredTrial
from atrpp_jax.progress import say
from atrpp_jax.storage import DamageError, workdir


def copy_trials(trials: Iterable[StoredTrial], target: epath.Path) -> None:
    """Copies trials, without their checkpoints, into the workdir `target`.

    Nothing there is lost. A trial replaces an earlier copy of itself only if it has got at least as
    far. If that copy has other results, the two stand side by side.
    """
    folders = target / workdir.TRIALS_FOLDER
    taken = {folder.name for folder in storage.list_folder(folders)}
    copies = grouped(_readable_trials(target), _identity)
    for stored in trials:
        alike = (copy for copy in copies.get(_identity(stored), ()) if not disagree(copy, stored))
        earlier = next(alike, None)
        if earlier and storage.exists(earlier.folder / workdir.CHECKPOINTS_FOLDER):
            warnings.warn(f"keeping {earlier.folder}, which is no copy", stacklevel=2)
        elif earlier and _progress(earlier) > _progress(stored):
            say(f"Keeping {earlier.folder}, which holds more than {stored.folder}")
        else:
            name = earlier.folder.name if earlier else unused_name(stored.folder.name, taken)
            taken.add(name)
            storage.write_folder(folders / name, _files(stored))


def _readable_trials(target: epath.Path) -> list[StoredTrial]:
    """The trials that are there already. A damaged one stays, and is named when it is opened."""
    found = []
    for folder in workdir.trial_folders(target):
        with contextlib.suppress(DamageError):
            found.append(load_trial(folder))
    return found


def _identity(stored: StoredTrial) -> str:
    """Text that is equal for copies of one trial, whichever other trials were loaded."""
    # Loading adjusts `fields` to those other trials. A new object has them as they were stored.
    fields = dataclasses.replace(stored, signature={}).fields
    label, seed, code = stored.trial.label, stored.trial.seed, stored.record.get("code")
    return storage.to_json([label, seed, code, fields])


def _progress(stored: StoredTrial) -> tuple[int, ...]:
    """Of two copies of a trial, the one with the greater value holds more."""
    stored.check_files()
    is_sound = not stored.faults and not stored.outdated_signature
    return *completeness(stored), is_sound, len(stored.metrics)


def _files(stored: StoredTrial) -> dict[str, bytes]:
    """The contents to copy, by name. The record is last, since it makes a folder a trial."""
    stored.check_files()
    files = {
        path.name: storage.read_bytes(path)
        for path in storage.list_folder(stored.folder)
        if path.suffix in (".json", ".npz")
    }
    if stored.metrics:
        files[workdir.METRICS_FILE] = storage.read_growing(stored.folder / workdir.METRICS_FILE)
    files[workdir.TRIAL_FILE] = files.pop(workdir.TRIAL_FILE)
    return files
