"""Reads the trials of one or more workdirs. It needs no checkpoint and no accelerator."""

from __future__ import annotations

import dataclasses
import math
import os
import warnings
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from etils import epath

from atrpp_jax import storage, workdir
from atrpp_jax.config import Trial, parse_trials, varied_fields
from atrpp_jax.errors import InputError, bad_value
from atrpp_jax.training.metrics import Row, read_metrics


@dataclasses.dataclass
class StoredTrial:
    folder: epath.Path
    trial: Trial
    record: dict[str, Any]
    evaluation: dict[str, Any]  # Empty until the trial is complete.
    signature: dict[str, Any]
    variant: str = ""  # Names all that sets it apart from the others loaded, but for the seed.

    @cached_property
    def metrics(self) -> list[Row]:
        return read_metrics(self.folder)

    @property
    def components(self) -> dict[str, float]:
        return {
            name: _number(value) for name, value in self.signature.get("components", {}).items()
        }

    @property
    def anchor(self) -> tuple[float, ...]:
        """The anchor score, and the ends of its interval over pairs."""
        ends = self.signature.get("anchor_interval", (None, None))
        return (self.components.get("anchor_score", math.nan), *map(_number, ends))

    def accuracy(self, split: str) -> float:
        rows = self.evaluation.get("splits", ())
        return next((_number(row["accuracy"]) for row in rows if row["split"] == split), math.nan)


def load_trials(workdirs: Iterable[str | os.PathLike[str]]) -> list[StoredTrial]:
    """Finished or not. A damaged trial is named in a warning and skipped."""
    trials = []
    for path in map(storage.absolute, workdirs):
        folders = workdir.trial_folders(path)
        if not folders:
            raise bad_value("workdir", str(path), "it holds no trials; name the --workdir of a run")
        for folder in folders:
            try:
                trials.append(_load(folder))
            except workdir.NewerFormatError:
                raise
            except (InputError, OSError, KeyError, TypeError) as error:
                warnings.warn(f"skipping the damaged trial {folder}: {error}", stacklevel=2)
    _name_variants(trials)
    return sorted(trials, key=lambda each: (each.variant, each.trial.seed))


def by_variant(trials: Iterable[StoredTrial]) -> dict[str, list[StoredTrial]]:
    groups: dict[str, list[StoredTrial]] = {}
    for each in trials:
        groups.setdefault(each.variant, []).append(each)
    return groups


def _load(folder: epath.Path) -> StoredTrial:
    record = workdir.read_trial(folder)
    evaluation, signature = (
        storage.read_json(folder / name) if (name := record["files"].get(kind)) else {}
        for kind in ("evaluation", "signature")
    )
    return StoredTrial(folder, parse_trials(record["config"])[0], record, evaluation, signature)


def _name_variants(trials: Sequence[StoredTrial]) -> None:
    """The label or the model's name, then each field that varies among the trials that share it."""
    groups: dict[str, list[StoredTrial]] = {}
    for each in trials:
        groups.setdefault(each.trial.name, []).append(each)
    for name, group in groups.items():
        varied = varied_fields([each.trial for each in group])
        for each in group:
            recipe = each.trial.recipe
            settings = [
                f"{field.partition('.')[2]}={recipe[field]}" for field in varied if field in recipe
            ]
            each.variant = " ".join([name, *settings])


def _number(value: float | None) -> float:
    return math.nan if value is None else value
