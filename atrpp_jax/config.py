"""An experiment's config, and the checked trials that it resolves to."""

from __future__ import annotations

import copy
import dataclasses
import hashlib
import json
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from atrpp_jax import schema
from atrpp_jax.errors import bad_value, choose_from
from atrpp_jax.interventions.protocol import SignatureConfig
from atrpp_jax.interventions.sites import check_site
from atrpp_jax.models.config import ModelConfig
from atrpp_jax.models.registry import check_model
from atrpp_jax.tasks.base import TaskConfig
from atrpp_jax.tasks.registry import TASKS, make_task
from atrpp_jax.training.config import EvalConfig, TrainConfig

MAX_SEQUENCE_LENGTH = 16384
MAX_BLOCK_WEIGHTS = 2**28  # Of layers * width**2: about three billion parameters.


@dataclasses.dataclass(frozen=True)
class _Sections:
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    signature: SignatureConfig = SignatureConfig()
    label: str = schema.setting("", "A name for tables and plots.", affects_results=False)
    seeds: tuple[int, ...] = schema.setting(
        (0,), "Each runs every entry of the sweep.", minimum=0, maximum=schema.LARGEST_SEED
    )


@dataclasses.dataclass(frozen=True)
class Trial:
    """One model, trained on one task from one seed."""

    task: TaskConfig
    model: ModelConfig
    train: TrainConfig
    eval: EvalConfig
    signature: SignatureConfig
    label: str
    seed: int

    @property
    def name(self) -> str:
        return self.label or self.model.name

    @property
    def recipe(self) -> dict[str, Any]:
        """All that shapes the trained weights, but for the seed."""
        sections = {"task": self.task, "model": self.model, "train": self.train}
        return {
            field: value
            for name, section in sections.items()
            for field, value in schema.result_fields(section, f"{name}.").items()
        }

    @property
    def identity(self) -> tuple[str, int]:
        return fingerprint(self.recipe), self.seed


def default_config(task: str = "atrpp") -> ConfigDict:
    """Every field at its default, for a config file to change.

    >>> config = default_config("pointer_chasing")
    >>> config.model.layers = 6
    """
    values = {"task": dataclasses.asdict(_task_kind(task)()), **dataclasses.asdict(_Sections())}
    return ConfigDict({**values, "sweep": []}, type_safe=False)


def fingerprint(values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]


def with_overrides(
    config: Mapping[str, Any] | ConfigDict, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """The config as plain dictionaries. An override also wins over every entry of the sweep."""
    values = _overridden(config.to_dict() if isinstance(config, ConfigDict) else config, overrides)
    sweep = values.get("sweep", [])
    if not isinstance(sweep, list | tuple) or not all(
        isinstance(entry, Mapping) for entry in sweep
    ):
        raise bad_value(
            "sweep", sweep, "give a list such as [{'model.layers': 2}, {'model.layers': 4}]"
        )
    values["sweep"] = [
        {path: value for path, value in entry.items() if path not in overrides} for entry in sweep
    ]
    return values


def resolve(config: Mapping[str, Any] | ConfigDict) -> list[Trial]:
    """Checks a config and lists its trials, each once. It compiles nothing."""
    values = with_overrides(config, {})
    trials: dict[tuple[str, int], Trial] = {}
    for entry in values.pop("sweep") or [{}]:
        variant = parse_trials(_overridden(values, entry))
        _check(variant[0])
        for trial in variant:
            first = trials.setdefault(trial.identity, trial)
            if (first.eval, first.signature) != (trial.eval, trial.signature):
                remedy = (
                    "eval and signature fields alone make no new trial; run again with them set"
                )
                raise bad_value("sweep", entry, remedy)
    return list(trials.values())


def parse_trials(values: Mapping[str, Any]) -> list[Trial]:
    """One trial for each seed, with types and ranges checked."""
    rest = dict(values)
    task = rest.pop("task", {})
    name = task.get("name", "atrpp") if isinstance(task, Mapping) else "atrpp"
    if unknown := rest.keys() - set(known := [*schema.field_types(_Sections), "task", "sweep"]):
        field = min(unknown)
        raise bad_value(field, rest[field], f"unknown field; {choose_from(field, known)}")
    task_config, sections = (
        schema.parse(_task_kind(name), task, "task"),
        schema.parse(_Sections, rest, ""),
    )
    schema.check_distinct("seeds", sections.seeds)
    return [
        Trial(
            task_config,
            sections.model,
            sections.train,
            sections.eval,
            sections.signature,
            sections.label,
            seed,
        )
        for seed in sections.seeds
    ]


def trial_values(trial: Trial) -> dict[str, Any]:
    """A whole config for this trial alone, as `parse_trials` reads it."""
    values = dataclasses.asdict(trial)
    values["seeds"] = (values.pop("seed"),)
    return values


def _task_kind(name: Any) -> Any:
    if not isinstance(name, str) or name not in TASKS:
        raise bad_value("task.name", name, f"unknown; {choose_from(name, TASKS)}")
    return TASKS[name][0]


def _overridden(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    result = {
        name: value if name == "sweep" else copy.deepcopy(value) for name, value in values.items()
    }
    if "task.name" in overrides:  # Fields of the other task would now be unknown.
        fields = schema.field_types(_task_kind(overrides["task.name"]))
        result["task"] = {
            name: value for name, value in result.get("task", {}).items() if name in fields
        }
    for path, value in overrides.items():
        *groups, name = str(path).split(".")
        group = result
        for step in groups:
            group = group.setdefault(step, {})
            if not isinstance(group, dict):
                raise bad_value(
                    path, value, f"unknown field; {step} has no fields, so set it whole"
                )
        group[name] = value
    return result


def _check(trial: Trial) -> None:
    """The checks that involve more than one field."""
    model = trial.model
    check_model(model)
    if model.layers * model.width**2 > MAX_BLOCK_WEIGHTS:
        remedy = (
            f"layers * width**2 is past the limit of {MAX_BLOCK_WEIGHTS:,}; use a smaller model"
        )
        raise bad_value("model.width", model.width, remedy)
    for site in trial.signature.sites:
        check_site(model, site, "signature.sites")
    task = make_task(trial.task)
    for split in task.splits:
        if (length := task.sequence_length(split)) > MAX_SEQUENCE_LENGTH:
            remedy = f"the {split} split is past the limit of {MAX_SEQUENCE_LENGTH}; shorten it"
            raise bad_value("task.sequence_length", length, remedy)
