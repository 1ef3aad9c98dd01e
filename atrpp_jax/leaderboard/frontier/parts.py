"""The three parts of the protocol, and what each leaves to an entrant."""

from __future__ import annotations

from functools import cache
from typing import Any

from atrpp_jax import dotted
from atrpp_jax.errors import bad_value
from atrpp_jax.leaderboard.protocols import FRONTIER
from atrpp_jax.models.matching import TOLERANCE
from atrpp_jax.running.resolve.trials import Trial, parse_trials

NAME = FRONTIER["name"]
FINGERPRINT = FRONTIER["fingerprint"]
RATES = FRONTIER["learning_rates"]
LADDERS = ("load", "hop")
EASY = "easy"
FLOOR = 1 / FRONTIER["parts"]["load"]["task"]["active_types"]  # On every rung of both ladders.
PARTS = (*LADDERS, EASY)

# The protocol sets these fields of `model`. All its others are the entrant's to choose.
SIZE_FIELDS = ("layers", "width", "mlp_ratio")

Entry = dict[str, Any]  # As its JSON file holds it.


@cache
def standard(part: str) -> Trial:
    """The part's trial of a Transformer."""
    return parse_trials(FRONTIER["parts"][part])[0]


def levels(ladder: str) -> tuple[int, ...]:
    """The records or hops on each rung."""
    task = FRONTIER["parts"][ladder]["task"]
    return task.get("rung_hops") or task["rung_records"]


def part_of(trial: Trial) -> str | None:
    """The part whose task it has."""
    return next((part for part in PARTS if trial.task == standard(part).task), None)


def architecture_of(trial: Trial) -> dict[str, Any]:
    """The fields of its model that are the same in all three parts, with its code's version."""
    fields = dotted.result_fields(trial.model)
    return {name: value for name, value in fields.items() if name not in SIZE_FIELDS}


def check_follows(part: str, trial: Trial, parameters: int) -> None:
    """Raises an InputError unless a trial of that many parameters keeps to the part's rules."""
    rule = f"the {part} part of {NAME}"
    if trial.is_circuit:
        raise bad_value("model.name", trial.model.name, f"{rule} takes trained models alone")
    found, wanted = _fixed_fields(part, trial), _fixed_fields(part, standard(part))
    for field in {**wanted, **found}:
        if found.get(field) != wanted.get(field):
            remedy = f"use {wanted[field]!r}" if field in wanted else "leave it unset"
            raise bad_value(field, found.get(field), f"{rule} fixes this; {remedy}")
    if part == EASY:
        return
    if trial.train.learning_rate not in RATES:
        remedy = f"{rule} tries {RATES}; use those alone"
        raise bad_value("train.learning_rate", trial.train.learning_rate, remedy)
    target = FRONTIER["parameters"][part]
    if abs(parameters / target - 1) > TOLERANCE:
        remedy = f"{rule} allows {target:,}, give or take {TOLERANCE:.0%}; set match='parameters'"
        raise bad_value("parameters", parameters, remedy)


def _fixed_fields(part: str, trial: Trial) -> dict[str, Any]:
    fields = {
        **dotted.flattened(trial.task.as_dict(), "task."),
        **{f"model.{name}": getattr(trial.model, name) for name in SIZE_FIELDS},
        **dotted.result_fields(trial.train, "train."),
        **dotted.result_fields(trial.eval, "eval."),
        **dotted.result_fields(trial.signature, "signature."),
    }
    del fields["signature.sites"]
    if trial.train.precision != "bfloat16":  # The others differ by rounding, as devices do.
        del fields["train.precision"]
    if part in LADDERS:
        del fields["model.width"], fields["train.learning_rate"]
    return fields
