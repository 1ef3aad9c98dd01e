"""Checks that an entry follows the protocol, and that a run could have given its figures."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from atrpp_jax.errors import InputError, bad_value, choose_from
from atrpp_jax.interventions.certificate.reading import ANSWERS
from atrpp_jax.leaderboard import protocol as rules
from atrpp_jax.leaderboard.axes import AXES, SIZES
from atrpp_jax.leaderboard.entry import Entry, run_of
from atrpp_jax.leaderboard.measures import PARTS, WHOLE
from atrpp_jax.leaderboard.scoring import AxisScores

_REMAKE = "make it again with `atrpp frontier --full`"


def validated(contents: Any, source: str) -> Entry:
    """Raises an InputError that names `source`, unless this is a valid entry."""
    entry = Entry(contents)
    try:
        _check_heading(entry)
        for axis, runs in entry.runs.items():
            _check_model(f"axes.{axis}", entry.axes[axis], runs)
            _check_runs(f"axes.{axis}", entry.axes[axis], runs)
        for seed in entry.axes["atrpp"]["seeds"] if "atrpp" in entry.axes else ():
            _check_atrpp_seed("axes.atrpp.seeds", seed)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    except KeyError as error:
        raise InputError(f"{source} lacks the field {error}; {_REMAKE}") from None
    except (TypeError, AttributeError, IndexError, ValueError, OverflowError) as error:
        raise InputError(f"{source} is not a whole entry ({error!r}); {_REMAKE}") from None
    return entry


def _check_heading(entry: Entry) -> None:
    _check_equal("protocol.name", entry.contents["protocol"]["name"], rules.NAME)
    _check_equal("protocol.seeds", entry.seeds.scored, rules.ENTRY.scored)
    _check_equal("protocol.search_seed", entry.seeds.search, rules.ENTRY.search)
    _check_text("name", entry.name)
    _check_text("model.name", entry.contents["model"]["name"])
    if entry.size not in SIZES:
        raise bad_value("protocol.size", entry.size, choose_from(entry.size, SIZES))
    if not entry.axes or entry.contents["axes"].keys() - set(AXES):
        raise bad_value("axes", list(entry.contents["axes"]), f"give some of {', '.join(AXES)}")
    is_tuned = any(name.endswith(".tuned") and on for name, on in entry.contents["model"].items())
    if is_tuned and "(tuned)" not in entry.name:
        raise bad_value("name", entry.name, f"it must say that it is tuned; {_REMAKE}")


def _check_model(field: str, part: dict[str, Any], runs: AxisScores) -> None:
    _check_equal(f"{field}.longer", part["longer"], 1)
    _check_text(f"{field}.aids", part["aids"])
    _check_text(f"{field}.versions.devices", part["versions"]["devices"])
    for name in ("layers", "heads"):
        _check_number(f"{field}.{name}", part[name], 1)
    others = part["other_states"] if runs.protocol.axis == "capacity" else []
    for sized in (part, *others):
        for name in ("width", "parameters"):
            _check_number(f"{field}.{name}", sized[name], 1)
        if sized["state"] is not None:
            _check_number(f"{field}.state", sized["state"])
    for other in others:
        _check_number(f"{field}.other_states.score", other["score"], highest=runs.protocol.top)


def _check_runs(field: str, part: dict[str, Any], runs: AxisScores) -> None:
    """It must have the whole search, and each scored seed once at the rate that this chose."""
    axis = runs.protocol.axis
    for row in part["runs"]:
        parts = {"tracking": [row["group"]], "length": PARTS["length"]}
        wanted = parts.get(axis, (WHOLE, *PARTS.get(axis, ())))
        _check_equal(f"{field}.runs.scores", sorted(row["scores"]), sorted(wanted))
        for score in row["scores"].values():
            _check_number(f"{field}.runs.scores", score, highest=runs.protocol.top)
        _check_number(f"{field}.runs.test_accuracy", row["test_accuracy"], highest=1)
        for value, share in row.get("failures", {}).values():
            _check_text(f"{field}.runs.failures", value)
            _check_number(f"{field}.runs.failures", share or 0, lowest=-math.inf, highest=1)
        if row["status"] not in ("complete", "failed"):
            raise bad_value(f"{field}.runs.status", row["status"], f"it has not ended; {_REMAKE}")
    if missing := runs.missing():
        raise InputError(f"{field}.runs lacks {missing[0]}; {_REMAKE}")
    if sorted(map(run_of, part["runs"])) != sorted(runs.needed()):
        raise InputError(f"{field}.runs has more than the protocol asks for; {_REMAKE}")
    if axis == "atrpp":
        seeds = tuple(seed["seed"] for seed in part["seeds"])
        _check_equal(f"{field}.seeds", seeds, runs.protocol.seeds.scored)


def _check_atrpp_seed(field: str, seed: dict[str, Any]) -> None:
    """A loss is None if it overflowed, and a restoration or a component if it is undefined."""
    _check_equal(f"{field}.certificate", sorted(seed["certificate"]), sorted(ANSWERS))
    answers = "".join(seed["certificate"].values())
    if (seed["is_evidence"] or answers) and not seed["solved"]:
        raise bad_value(f"{field}.certificate", seed["certificate"], f"it is unsolved; {_REMAKE}")
    for split in ("test", *PARTS["atrpp"]):
        _check_number(f"{field}.calibrated_log_loss", seed["calibrated_log_loss"][split] or 0)
    for component in seed["signature"].values():
        _check_number(f"{field}.signature", component or 0, lowest=-math.inf)
    for heatmap in seed["heatmaps"].values():
        roles, shape = heatmap["roles"], np.array(heatmap["restoration"], float).shape
        if shape[1:] != (len(roles),) or any(role.count("/") != 1 for role in roles):
            raise bad_value(f"{field}.heatmaps.roles", roles, f"each needs a column; {_REMAKE}")


def _check_equal(field: str, value: Any, wanted: Any) -> None:
    if value != wanted:
        raise bad_value(field, value, f"an entry has {wanted!r}; {_REMAKE}")


def _check_text(field: str, value: Any) -> None:
    if not isinstance(value, str) or not value.strip():
        raise bad_value(field, value, "give it as text")


def _check_number(field: str, value: Any, lowest: float = 0, highest: float = math.inf) -> None:
    if type(value) not in (int, float) or not (math.isfinite(value) and lowest <= value <= highest):
        raise bad_value(field, value, f"it must be a number from {lowest} to {highest}; {_REMAKE}")
