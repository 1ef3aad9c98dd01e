"""What to run next, given how a variant's seeds have ended."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

from atrpp_jax.analysis.findings import kind_of_error
from atrpp_jax.analysis.inference import FEWEST_SEEDS
from atrpp_jax.analysis.stored_trial import StoredTrial
from atrpp_jax.interventions.diagnosis.reading import ONLY_STALE, Failure, kind_of
from atrpp_jax.training.trainer import DIVERGED

Trials = Sequence[StoredTrial]

_SEEDS_FOR_A_RATE = 10
_ADD = "Add this to your command:"


class Step(NamedTuple):
    """A sentence, and the command or the flags that it leads to."""

    text: str
    command: str = ""


def next_step(seeds: Trials, everyone: Trials) -> Step | None:
    """The most pressing one. Flags act on a whole sweep, so they must suit `everyone`."""
    first = seeds[0]
    if first.trial.is_circuit or first.is_outside or first.trained_on:
        return None
    if any(stored.status == "running" for stored in seeds):
        return Step("Some seeds are unfinished. If nothing is running, run the same command again.")
    if errors := {kind_of_error(stored) for stored in seeds if stored.status == "failed"}:
        if errors != {DIVERGED}:
            return Step("Mend the error, and run the same command again.")
        rate = f"{first.trial.train.learning_rate / 3:.2g}"
        return _another_run(first, "Lower the rate.", "slower", "train.learning_rate", rate)

    for stored in sorted(seeds, key=lambda stored: stored.solved):
        failure = next(iter(stored.diagnosis.failures), None)
        if failure and (failure.is_rung or not stored.solved):
            return _cure(stored, failure, everyone)
        if not stored.solved:  # More steps cannot mend a test set that training has met.
            is_used_up = stored.score("test", "seen_share") > 0.5
            return None if is_used_up else _train_on(stored, everyone)
    return _more_seeds(seeds, everyone) or _profile(first)


def _cure(stored: StoredTrial, failure: Failure, everyone: Trials) -> Step | None:
    """None where the diagnosis names a cure that no one setting gives."""
    repair, model = failure.named, stored.trial.model
    is_early = failure.is_near_the_floor or failure.was_trained is False
    if not repair or is_early or kind_of(repair) == "still_learning":
        return _train_on(stored, everyone)
    if kind_of(repair) == "hop":
        layers = model.layers + len(model.pattern) * (model.looped_blocks or 1)
        return _another_run(stored, "Make it deeper.", "deeper", "model.layers", layers)
    is_resizable = all(other.trial.match == "none" for other in everyone)
    if kind_of(repair) == "interference" and repair["setting"] != ONLY_STALE and is_resizable:
        return _another_run(stored, "Make it wider.", "wider", "model.width", 2 * model.width)
    return None


def _train_on(stored: StoredTrial, everyone: Trials) -> Step:
    fields: dict[str, Any] = {"train.steps": 2 * max(one.trial.train.steps for one in everyone)}
    if budget := max(one.trial.train.token_budget or 0 for one in everyone):
        fields["train.token_budget"] = 2 * budget
    fields["train.continue_from"] = _workdir(stored)
    flags = _flags(fields, f"--workdir={_workdir(stored)}-longer")
    return Step(f"Train for twice as long, from where it stopped. {_ADD}", flags)


def _another_run(stored: StoredTrial, text: str, suffix: str, field: str, value: Any) -> Step:
    afresh = {"train.continue_from": ""} if stored.continues else {}
    flags = _flags({field: value, **afresh}, f"--workdir={_workdir(stored)}-{suffix}")
    return Step(f"{text} {_ADD}", flags)


def _more_seeds(seeds: Trials, everyone: Trials) -> Step | None:
    agree = len({tuple(stored.all_answers.values()) for stored in seeds}) == 1
    wanted = FEWEST_SEEDS if agree else _SEEDS_FOR_A_RATE
    if len(seeds) >= wanted or seeds[0].continues:  # A continued run has only the earlier seeds.
        return None
    taken = [stored.trial.seed for stored in seeds]
    unused = max(stored.trial.seed for stored in everyone) + 1
    numbers = [*taken, *range(unused, unused + wanted - len(taken))]
    why = "An interval needs more seeds." if agree else "The seeds differ, so train more of them."
    return Step(f"{why} {_ADD}", _flags({"seeds": ",".join(map(str, numbers))}))


def _profile(stored: StoredTrial) -> Step:
    options = {x: y for x, y in stored.trial.recipe.items() if x.startswith("model.mixers.")}
    own_file = ["--config=YOUR_FILE.py"] if stored.trial.model.source else []
    command = shlex.join(["atrpp", "frontier", *own_file, f"--model={stored.trial.model.name}"])
    text = "See what it is good at and what it gives up, beside the published layers:"
    return Step(text, f"{command} {_flags(options)}".rstrip())


def _flags(fields: dict[str, Any], *others: str) -> str:
    return shlex.join([*(f"--config.{name}={value}" for name, value in fields.items()), *others])


def _workdir(stored: StoredTrial) -> str:
    """Short where it can be, since a report is shared and a home folder's name is private."""
    return str(stored.folder.parent.parent).removeprefix(os.path.join(os.getcwd(), ""))
