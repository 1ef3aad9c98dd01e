"""What to run next, given how a variant's seeds have ended."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

from etils import epath

from atrpp_jax import dotted, storage
from atrpp_jax.analysis.findings import kind_of_error
from atrpp_jax.analysis.inference import FEWEST_SEEDS
from atrpp_jax.analysis.stored_trial import StoredTrial
from atrpp_jax.interventions.diagnosis.reading import ONLY_STALE, Failure, kind_of
from atrpp_jax.models.config import ModelConfig
from atrpp_jax.storage.workdir import PROFILE_FILE
from atrpp_jax.training.trainer import DIVERGED

Trials = Sequence[StoredTrial]

_SEEDS_FOR_A_RATE = 10
_ADD = "Add this to your atrpp run command:"
_SET_BY_THE_PROFILE = ("name", "source", "layers", "looped_blocks", "width", "heads", "mlp_ratio")


class Step(NamedTuple):
    """A sentence, and the command or the flags that it leads to."""

    text: str
    command: str = ""


def next_step(seeds: Trials, everyone: Trials, here: epath.Path) -> Step | None:
    """The most pressing one. `here` is the folder that the report is written to."""
    first = seeds[0]
    if first.trial.is_circuit or first.is_outside or first.trained_on:
        return None
    if any(stored.status == "running" for stored in seeds):
        return Step("Some seeds are unfinished. If nothing is running, run the same command again.")
    if _is_in_a_profile(first):  # The protocol fixes what a flag would set.
        return Step(f"This is one axis of a profile, whose {PROFILE_FILE} says what to run.")
    sweep = _Sweep(first, everyone, here)
    if errors := {kind_of_error(stored) for stored in seeds if stored.status == "failed"}:
        if errors != {DIVERGED}:
            return Step("Mend the error, and run the same command again.")
        rate = float(f"{first.trial.train.learning_rate / 3:.2g}")
        return sweep.afresh("Lower the learning rate.", "slower", "train.learning_rate", rate)

    for stored in sorted(seeds, key=lambda stored: stored.solved):
        failure = next(iter(stored.diagnosis.failures), None)
        if failure and (failure.is_rung or not stored.solved):
            return _cure(stored, failure, sweep)
        if not stored.solved:  # More steps cannot mend a test set that training has met.
            return None if stored.score("test", "seen_share") > 0.5 else sweep.train_on(stored)
    return _more_seeds(seeds, sweep.trials) or _profile(first)


def _is_in_a_profile(stored: StoredTrial) -> bool:
    workdir = stored.folder.parent.parent
    return stored.trial.match == "recurrent_state" and storage.exists(workdir.parent / PROFILE_FILE)


class _Sweep:
    """The trained trials of one workdir. A flag acts on them all, so it must suit them all."""

    def __init__(self, member: StoredTrial, everyone: Trials, here: epath.Path) -> None:
        folder = member.folder.parent
        self.member = member
        self.trials = [x for x in everyone if x.folder.parent == folder and x.trial.train.steps]
        # Any other may be an archive that was unpacked. The start of a path may be private.
        is_here = folder.parent == here
        self.workdir = str(here).removeprefix(os.getcwd() + os.sep) if is_here else "WORKDIR"

    def afresh(self, text: str, suffix: str, field: str, value: Any) -> Step:
        """A new run with another value of one field."""
        if self._varies(field) or self.member.trial.train.init_from:
            return Step(f"{text} In your config, give this model {field}={value}.")
        fields = {field: value} | ({"train.continue_from": ""} if self.member.continues else {})
        return Step(f"{text} {_ADD}", _flags(fields, f"--workdir={self.workdir}-{suffix}"))

    def train_on(self, stored: StoredTrial) -> Step:
        """The same run for twice as long, with its earlier steps."""
        train, text = stored.trial.train, "Train for twice as long, from where it stopped."
        fields: dict[str, Any] = {"train.steps": 2 * train.steps}
        if train.token_budget:
            fields["train.token_budget"] = 2 * train.token_budget
        elif stored.record["training"]["steps"] < train.steps and train.stop_accuracy:
            fields["train.stop_accuracy"] = None
        if any(map(self._varies, fields)):
            return Step(f"{text} Raise its train.steps in your sweep, and set train.continue_from.")
        fields |= {"train.init_from": ""} if train.init_from else {}
        fields["train.continue_from"] = self.workdir
        return Step(f"{text} {_ADD}", _flags(fields, f"--workdir={self.workdir}-longer"))

    def _varies(self, field: str) -> bool:
        return len({stored.trial.recipe.get(field) for stored in self.trials}) > 1


def _cure(stored: StoredTrial, failure: Failure, sweep: _Sweep) -> Step | None:
    """None where the diagnosis names a cure that no one setting gives."""
    repair, model = failure.named, stored.trial.model
    is_early = failure.is_near_the_floor or failure.was_trained is False
    if not repair or is_early or kind_of(repair) == "still_learning":
        return sweep.train_on(stored)
    if kind_of(repair) == "hop":
        layers = model.layers + len(model.pattern) * (model.looped_blocks or 1)
        return sweep.afresh("Make it deeper.", "deeper", "model.layers", layers)
    is_resizable = all(other.trial.match == "none" for other in sweep.trials)
    if kind_of(repair) == "interference" and repair["setting"] != ONLY_STALE and is_resizable:
        return sweep.afresh("Make it wider.", "wider", "model.width", 2 * model.width)
    return None


def _more_seeds(seeds: Trials, sweep: Trials) -> Step | None:
    agree = len({tuple(stored.all_answers.values()) for stored in seeds}) == 1
    wanted = FEWEST_SEEDS if agree else _SEEDS_FOR_A_RATE
    if len(seeds) >= wanted or seeds[0].continues:  # A continued run has only the earlier seeds.
        return None
    taken = [stored.trial.seed for stored in seeds]
    unused = max(stored.trial.seed for stored in sweep) + 1
    numbers = [*taken, *range(unused, unused + wanted - len(taken))]
    why = "An interval needs more seeds." if agree else "The seeds differ, so train more of them."
    return Step(f"{why} {_ADD}", _flags({"seeds": ",".join(map(str, numbers))}))


def _profile(stored: StoredTrial) -> Step:
    defaults = dotted.result_fields(ModelConfig(), "model.")
    settings = {
        field: value
        for field, value in stored.trial.recipe.items()
        if field.startswith("model.") and field.removeprefix("model.") not in _SET_BY_THE_PROFILE
        if (field, value) not in defaults.items()
    }
    own_file = ["--config=YOUR_FILE.py"] if stored.trial.model.source else []
    flags = shlex.join([*own_file, f"--model={stored.trial.model.name}"])
    text = "See what its mixer is good at and what it gives up, beside the published layers:"
    return Step(text, f"atrpp frontier {flags} {_flags(settings)}".rstrip())


def _flags(fields: dict[str, Any], *others: str) -> str:
    return shlex.join([*(f"--config.{name}={value}" for name, value in fields.items()), *others])
