"""A config's groups of settings, and the trial that one choice of them describes."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from etils import epath

from atrpp_jax import dotted, storage
from atrpp_jax.circuits.registry import is_circuit
from atrpp_jax.errors import InputError, bad_value, choose_from
from atrpp_jax.interventions.protocol import SignatureConfig
from atrpp_jax.models.config import ModelConfig
from atrpp_jax.running.resolve.assembly import Assembly, assemble
from atrpp_jax.settings import (
    LARGEST_SEED,
    UnknownFieldError,
    check_distinct,
    field_types,
    parse,
    setting,
)
from atrpp_jax.storage import fingerprint, workdir
from atrpp_jax.tasks.config import EvalConfig, TaskConfig
from atrpp_jax.tasks.registry import parse_task, stored_task
from atrpp_jax.training.config import PlanConfig, TrainConfig, WandbConfig

# A run works these out, from the user's code and from stored work.
FILLED_IN = ("model.source", "task.source", "train.data", "train.origin")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """A config but for its task, its seeds and its sweep."""

    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    signature: SignatureConfig = SignatureConfig()
    plan: PlanConfig = PlanConfig()
    wandb: WandbConfig = WandbConfig()
    match: str = setting(
        "none",
        "Size each model of the sweep to the config's own, or to match_target.",
        choices=("none", "parameters", "flops", "state", "recurrent_state"),
    )
    match_target: int | None = setting(
        None, "The parameters, FLOPs a token or numbers of state to match.", minimum=1
    )
    label: str = setting("", "A name for tables and plots.")
    same_code: str = setting(
        "", "Vouches for changes to your code, by the hashes that the workdir's refusal gives."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class SeededSettings(Settings):
    """A config but for its task and its sweep."""

    seeds: tuple[int, ...] = setting(
        (0,), "Each runs every entry of the sweep.", minimum=0, maximum=LARGEST_SEED
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trial(Settings):
    """One model, trained on one task from one seed."""

    task: TaskConfig
    seed: int

    @property
    def name(self) -> str:
        """What tables and plots call it."""
        return self.model.shown_as(self.label)

    @property
    def is_circuit(self) -> bool:
        """Whether its weights are set by hand, and not trained."""
        return is_circuit(self.model)

    @cached_property
    def recipe(self) -> dict[str, Any]:
        """All that shapes the trained weights, but for the seed."""
        return {
            **dotted.flattened(self.task.training_fields, "task."),
            **dotted.result_fields(self.model, "model."),
            **dotted.result_fields(self.train, "train."),
        }

    @cached_property
    def identity(self) -> tuple[str, int]:
        """Equal for trials that train the same weights."""
        return fingerprint(self.recipe), self.seed

    @cached_property
    def assembly(self) -> Assembly:
        """Its task and its model. Only this needs the code of a user's mixer or task."""
        return assemble(self.task, self.model)


def parse_trials(values: Mapping[str, Any]) -> list[Trial]:
    """One trial for each seed, with types and ranges checked."""
    task = parse_task(values.get("task", {}))
    try:
        return _trials(values, task)
    except UnknownFieldError as error:
        # The field may be a right one in the wrong group.
        known = dotted.flattened({"task": task.options, **dotted.as_dict(SeededSettings())})
        if places := [path for path in known if path.endswith(f".{error.name}")]:
            remedy = f"unknown field; set {' or '.join(places)}"
            raise bad_value(error.path, error.value, remedy) from None
        raise


def stored_trial(folder: epath.Path, record: Mapping[str, Any]) -> Trial:
    """The trial that a folder's record describes. It needs none of the user's code."""
    try:
        (trial,) = _trials(record["config"], stored_task(record["config"]["task"]))
    except (InputError, KeyError, TypeError, ValueError) as error:
        remedy = "upgrade atrpp-jax if a newer one wrote it, or else restore it"
        raise storage.DamageError(folder / workdir.TRIAL_FILE, str(error)[:120], remedy) from error
    return trial


def trial_values(trial: Trial) -> dict[str, Any]:
    """A whole config for this trial alone, as `parse_trials` reads it."""
    values = dotted.as_dict(trial)
    del values["task"], values["seed"]
    return {"task": trial.task.as_dict(), **values, "seeds": (trial.seed,)}


def _trials(values: Mapping[str, Any], task: TaskConfig) -> list[Trial]:
    rest = {name: value for name, value in values.items() if name != "task"}
    known = [*field_types(SeededSettings), "task", "sweep"]
    for name, value in rest.items():
        if name not in known:
            raise UnknownFieldError(name, value, choose_from(name, known))
    settings = dict(vars(parse(SeededSettings, rest, "")))
    seeds = settings.pop("seeds")
    check_distinct("seeds", seeds)
    return [Trial(task=task, seed=seed, **settings) for seed in seeds]
