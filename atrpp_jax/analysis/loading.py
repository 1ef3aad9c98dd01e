"""Reads the trials of one or more workdirs. It needs no checkpoint and no accelerator."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import math
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

from etils import epath

from atrpp_jax import schema, storage, workdir
from atrpp_jax.config import Trial, parse_trials
from atrpp_jax.errors import InputError, bad_value
from atrpp_jax.interventions.protocol import SOLVED_ACCURACY, comparison_key

Row = dict[str, Any]

_DAMAGE = (InputError, OSError, KeyError, TypeError, ValueError, AttributeError)
_REQUIRED = {
    "record": ("status", "error", "task", "model", "versions"),
    "evaluation": ("splits", "breakdown"),
    "signature": ("protocol", "components", "measurements"),
}


@dataclasses.dataclass(eq=False)
class StoredTrial:
    folder: epath.Path
    trial: Trial
    record: dict[str, Any]
    evaluation: dict[str, Any]  # Empty until the trial is complete.
    signature: dict[str, Any]
    variant: str = ""  # Names all that sets it apart from the others loaded, but for the seed.
    name: str = ""  # Its folder's, made unique among the others loaded.

    @cached_property
    def metrics(self) -> list[Row]:
        try:
            return workdir.read_metrics(self.folder)
        except InputError as error:
            warnings.warn(f"skipping a learning curve: {error}", stacklevel=2)
            return []

    @cached_property
    def fields(self) -> dict[str, Any]:
        """Every setting that its figures depend on, but for the seed."""
        signature = schema.result_fields(self.trial.signature, "signature.")
        del signature["signature.sites"]
        return {**self.trial.recipe, **schema.result_fields(self.trial.eval, "eval."), **signature}

    @cached_property
    def components(self) -> dict[str, float]:
        return {name: _number(x) for name, x in self.signature.get("components", {}).items()}

    @cached_property
    def protocol(self) -> str:
        """Signatures can be compared only if this is equal."""
        return comparison_key(self.trial.task, self.trial.signature, self.signature.get("protocol"))

    @property
    def anchor(self) -> tuple[float, ...]:
        """The anchor score, and the ends of its interval over pairs."""
        ends = self.signature.get("anchor_interval", (None, None))
        return (self.components.get("anchor_score", math.nan), *map(_number, ends))

    @property
    def status(self) -> str:
        return self.record["status"]

    @property
    def mechanism(self) -> str:
        return self.record.get("mechanism", "")

    @property
    def solved(self) -> bool:
        return self.score("test") >= SOLVED_ACCURACY

    @property
    def floors(self) -> dict[str, float]:
        scored = {row["split"]: row["floor"] for row in self.evaluation.get("splits", ())}
        return {**self.record["task"]["floors"], **scored}

    def score(self, split: str, measure: str = "accuracy") -> float:
        rows = self.evaluation.get("splits", ())
        return next((_number(row[measure]) for row in rows if row["split"] == split), math.nan)

    def breakdown(self, split: str, *groups: str) -> list[Row]:
        rows = self.evaluation.get("breakdown", ())
        return [row for row in rows if row["split"] == split and row["group"] in groups]

    def measurement(self, corruption: str, hops: int, site: str) -> Row | None:
        wanted = {"split": "test", "corruption": corruption, "hops": hops, "site": site}.items()
        return next(
            (each for each in self.signature.get("measurements", ()) if wanted <= each.items()),
            None,
        )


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
def load_trials(workdirs: Iterable[str | os.PathLike[str]]) -> list[StoredTrial]:
    """Finished or not. A damaged trial is named in a warning and skipped. A copy counts once."""
    found: dict[Any, StoredTrial] = {}
    for path in map(storage.absolute, workdirs):
        folders = workdir.trial_folders(path)
        if not folders:
            raise bad_value("workdir", str(path), "it holds no trials; name the --workdir of a run")
        for folder in folders:
            try:
                each = _load(folder)
            except workdir.NewerFormatError:
                raise
            except _DAMAGE as error:
                warnings.warn(f"skipping the damaged trial {folder}: {error}", stacklevel=2)
                continue
            key = (each.trial.label, each.trial.seed, *each.fields.items())
            first = found.setdefault(key, each)
            if (
                first.evaluation
                and each.evaluation
                and first.evaluation["splits"] != each.evaluation["splits"]
            ):
                remedy = "Give one a label to load both"
                warnings.warn(
                    f"skipping {folder}: it repeats {first.folder}, with other results. {remedy}",
                    stacklevel=2,
                )
            elif _completeness(each) > _completeness(first):
                found[key] = each
    trials = list(found.values())
    _name(trials)
    return sorted(trials, key=lambda each: (each.trial.name, _order(each), each.trial.seed))


def by_variant(trials: Iterable[StoredTrial]) -> dict[str, list[StoredTrial]]:
    groups: dict[str, list[StoredTrial]] = {}
    for each in trials:
        groups.setdefault(each.variant, []).append(each)
    return groups


def variant_name(each: StoredTrial, fields: Iterable[str]) -> str:
    settings = [
        f"{name.partition('.')[2]}={each.fields[name]}" for name in fields if name in each.fields
    ]
    return " ".join([each.trial.name, *settings])


def _completeness(each: StoredTrial) -> tuple[bool, int]:
    return bool(each.evaluation), len(each.signature.get("measurements", ()))


def _load(folder: epath.Path) -> StoredTrial:
    parts = {"record": (record := workdir.read_trial(folder))}
    for kind in ("evaluation", "signature"):
        if name := record["files"].get(kind):
            parts[kind] = storage.read_json(folder / name)
    for kind, part in parts.items():
        if missing := set(_REQUIRED[kind]) - part.keys():
            raise InputError(f"its {kind} lacks {min(missing)}")
    (trial,) = parse_trials(record["config"])
    return StoredTrial(
        folder, trial, record, parts.get("evaluation", {}), parts.get("signature", {})
    )


def _name(trials: Sequence[StoredTrial]) -> None:
    """The label or the model's name, then each field that varies among the trials that share it."""
    groups: dict[str, list[StoredTrial]] = {}
    taken: dict[str, int] = {}
    for each in trials:
        groups.setdefault(each.trial.name, []).append(each)
        taken[each.folder.name] = count = taken.get(each.folder.name, 0) + 1
        each.name = each.folder.name + f"-{count}" * (count > 1)
    for group in groups.values():
        varied = schema.varied([each.fields for each in group])
        for each in group:
            each.variant = variant_name(each, varied)


def _order(each: StoredTrial) -> list[tuple[str, float]]:
    """Sorts 4 layers before 16."""
    return [("", x) if isinstance(x, int | float) else (str(x), 0) for x in each.fields.values()]


def _number(value: float | None) -> float:
    return math.nan if value is None else value
