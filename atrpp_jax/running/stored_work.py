"""The trials that a workdir holds, found by their settings and never by their names.

The hash in a folder's name is that of the settings as the release that made it wrote them. A later
release may have more fields, and then the same trial has another hash. So a name, once given, is
only a name: new seeds take it over, and a trial that starts from another refers to that one by it.
"""

from __future__ import annotations

import re

from etils import epath

from atrpp_jax import storage
from atrpp_jax.errors import bad_value
from atrpp_jax.running.resolve.trials import Trial, stored_trial
from atrpp_jax.storage import workdir

_SAME_ON_A_CPU = {"auto": "float32", "float32": "auto"}  # Values of `train.precision`.


def hash_in_name(folder: epath.Path, trial: Trial) -> str:
    """That of `MODEL-HASH-seedN`, or today's if someone has renamed the folder."""
    named = re.fullmatch(r".*-([0-9a-f]{12})-seed\d+", folder.name)
    return named[1] if named else trial.identity[0]


def check_is_not_evaluated(field: str, folder: epath.Path, record: workdir.Row) -> None:
    """Refuses a trial of `atrpp evaluate` where its weights are needed."""
    if "evaluated" in record:
        remedy = (
            f"it has only scores; name the trial with the weights, {record['evaluated']['trial']}"
        )
        raise bad_value(field, str(folder), remedy)


class StoredWork:
    """A *recipe* here is the first part of a trial's identity: all its settings but the seed.

    What `atrpp evaluate` stored is left out: it was never trained with the settings that it names.
    """

    def __init__(self, path: epath.Path) -> None:
        self._path = path
        folders = workdir.trial_folders(path) if storage.is_folder(path) else []
        records = dict(zip(folders, storage.for_each(workdir.read_trial, folders), strict=True))
        records = {
            folder: record for folder, record in records.items() if "evaluated" not in record
        }
        self.has_only_scores = bool(folders) and not records
        self.trials = {folder: stored_trial(folder, record) for folder, record in records.items()}
        self.folders = {trial.identity: folder for folder, trial in self.trials.items()}
        self.recipes: dict[str, str] = {}  # By the hash in a name.
        self.hashes: dict[str, str] = {}  # By recipe.
        for folder, trial in self.trials.items():
            self.recipes[hash_in_name(folder, trial)] = trial.identity[0]
            self.hashes.setdefault(trial.identity[0], hash_in_name(folder, trial))
        for folder, trial in self.trials.items():
            other = _SAME_ON_A_CPU.get(trial.train.precision)
            if other and workdir.ran_on_a_cpu(records[folder]):
                recipe = storage.fingerprint({**trial.recipe, "train.precision": other})
                self.folders.setdefault((recipe, trial.seed), folder)
                self.hashes.setdefault(recipe, hash_in_name(folder, trial))

    def folder_for(self, trial: Trial, model_name: str) -> epath.Path:
        """Where the trial is stored, or else where it is to be."""
        recipe, seed = trial.identity
        name = f"{model_name}-{self.hashes.get(recipe, recipe)}-seed{seed}"
        return self.folders.get(trial.identity) or self._path / workdir.TRIALS_FOLDER / name
