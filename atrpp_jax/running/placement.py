"""Gives each trial its folder, and refuses a workdir that belongs to another experiment."""

from __future__ import annotations

import re
from collections.abc import Sequence

from etils import epath

from atrpp_jax import workdir as layout
from atrpp_jax.config import Trial, parse_trials
from atrpp_jax.errors import InputError, bad_value


def trial_folders(trials: Sequence[Trial], workdir: epath.Path) -> list[epath.Path]:
    """Only reads. A workdir may gain seeds and settings, if it shares a recipe with the config.

    Stored trials are matched by their configs, never by their names, so a release that adds a
    field still finds them.
    """
    if workdir.exists() and not workdir.is_dir():
        raise bad_value("workdir", str(workdir), "this is a file; name a folder")
    stored = {
        folder: parse_trials(layout.read_trial(folder)["config"])[0]
        for folder in layout.trial_folders(workdir)
    }
    known = {trial.identity: folder for folder, trial in stored.items()}
    if not stored:
        for name in (layout.REPORT_FILE, layout.RESULTS_FILE):
            if (workdir / name).exists():
                raise bad_value(
                    "workdir",
                    str(workdir),
                    f"it holds another experiment's {name}; choose another --workdir",
                )
    elif {recipe for recipe, _ in known}.isdisjoint(trial.identity[0] for trial in trials):
        raise _another_experiment(trials[0], list(stored.values()), workdir)
    return [
        known.get(trial.identity) or workdir / layout.TRIALS_FOLDER / _name(trial)
        for trial in trials
    ]


def _name(trial: Trial) -> str:
    model = re.sub(r"[^A-Za-z0-9_]+", "_", trial.model.name)[:40]
    return f"{model}-{trial.identity[0]}-seed{trial.seed}"


def _another_experiment(trial: Trial, stored: list[Trial], workdir: epath.Path) -> InputError:
    def differences(other: Trial) -> list[str]:
        theirs = other.recipe
        return [
            f"{field} is {theirs.get(field)!r} there and {value!r} here"
            for field, value in trial.recipe.items()
            if theirs.get(field) != value
        ]

    nearest = min(map(differences, stored), key=len)
    more = f", and {len(nearest) - 1} more fields differ" * (len(nearest) > 1)
    remedy = f"it holds another experiment ({nearest[0]}{more}); choose another --workdir"
    return bad_value("workdir", str(workdir), remedy)
