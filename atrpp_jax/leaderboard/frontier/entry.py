"""Makes an entry of the leaderboard of frontiers from stored trials."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from atrpp_jax import storage
from atrpp_jax.analysis.stored_trial import StoredTrial
from atrpp_jax.errors import InputError, bad_value
from atrpp_jax.leaderboard.frontier import parts, rate_search
from atrpp_jax.leaderboard.frontier.parts import Entry
from atrpp_jax.running.resolve.trials import trial_values
from atrpp_jax.training.solved import rungs_passed

FORMAT_VERSION = 2
SHIPPED_FOLDER = Path(__file__).parent / "entries"

_DIGITS = 4


def shipped_entries() -> list[Entry]:
    """Those of the architectures that come with the package."""
    return [json.loads(path.read_bytes()) for path in sorted(SHIPPED_FOLDER.glob("*.json"))]


def by_architecture(trials: Iterable[StoredTrial]) -> list[list[StoredTrial]]:
    """The trials of each entry: they have one label, and one model but for its size."""
    groups: dict[str, list[StoredTrial]] = {}
    for stored in trials:
        key = storage.fingerprint([stored.trial.label, parts.architecture_of(stored.trial)])
        groups.setdefault(key, []).append(stored)
    return list(groups.values())


def make_entry(trials: Sequence[StoredTrial]) -> Entry:
    """From all the trials of one architecture, failed ones too. It may have too few to be valid."""
    name = trials[0].trial.name
    if len(versions := {stored.fields["model.source"] for stored in trials}) > 1:
        problem = f"these trials of {name} come from different versions of its code"
        raise bad_value("model.source", sorted(versions), f"{problem}; enter those of one")
    by_part: dict[str, list[StoredTrial]] = {part: [] for part in parts.PARTS}
    for stored in trials:
        by_part[_checked_part(stored)].append(stored)
    for part, members in by_part.items():
        if not members:
            problem = f"{name} has no trial of the {part} part with the same settings and code"
            raise InputError(f"{problem}; name that workdir too")
        if len(widths := {stored.trial.model.width for stored in members}) > 1:
            raise bad_value("model.width", sorted(widths), f"the {part} part of {name} needs one")
    entry = {
        "format_version": FORMAT_VERSION,
        "name": name,
        "protocol": {"name": parts.NAME, "fingerprint": parts.FINGERPRINT},
        **{ladder: _ladder(by_part[ladder]) for ladder in parts.LADDERS},
        parts.EASY: _easy(by_part[parts.EASY]),
    }
    return json.loads(storage.to_json(entry))


def _checked_part(stored: StoredTrial) -> str:
    part = parts.part_of(stored.trial)
    if part is None or stored.is_outside:
        raise InputError(f"{stored.name} is of no part of {parts.NAME}; enter workdirs without it")
    if stored.status == "running":
        raise InputError(f"{stored.name} has not ended; run its command again")
    try:
        parts.check_follows(part, stored.trial, stored.record["model"]["parameters"])
    except InputError as error:
        raise InputError(f"{stored.name}: {error}") from None
    return part


def _heading(seeds: Sequence[StoredTrial]) -> dict[str, Any]:
    config = trial_values(seeds[0].trial)
    config["seeds"] = sorted(stored.trial.seed for stored in seeds)
    del config["wandb"], config["plan"]  # They are the entrant's own business.
    record = seeds[0].record
    return {
        "config": config,
        "parameters": record["model"]["parameters"],
        "versions": record["versions"],
    }


def _ladder(trials: Sequence[StoredTrial]) -> dict[str, Any]:
    """Its `config` has the chosen rate. Its `runs` are the search's, and all at that rate."""
    rate = rate_search.best_rate(trials)
    chosen = [stored for stored in trials if stored.trial.train.learning_rate == rate]
    if left_out := {s.trial.seed for s in trials} - {s.trial.seed for s in chosen}:
        problem = f"{trials[0].trial.name} lacks these at the rate {rate}, which validation chose"
        raise bad_value("seeds", sorted(left_out), f"{problem}; run them at it")
    runs = sorted(
        {*rate_search.search_trials(trials), *chosen},
        key=lambda stored: (stored.trial.train.learning_rate, stored.trial.seed),
    )
    return {
        **_heading(chosen),
        "state_sizes": [rung["state_size"] for rung in chosen[0].record["ladder"]["rungs"]],
        "runs": [_climb(stored) for stored in runs],
    }


def _climb(stored: StoredTrial) -> dict[str, Any]:
    return {
        "seed": stored.trial.seed,
        "learning_rate": stored.trial.train.learning_rate,
        "status": stored.status,
        "height": rate_search.height(stored),  # On validation.
        "passed": rungs_passed(stored.evaluation),  # On test.
        "accuracies": [round(rung["accuracy"], _DIGITS) for rung in stored.rungs],
        "flops": sum(rung["flops"] for rung in stored.rungs),
        "store": stored.answers["store"],
        "program": stored.answers["program"],
    }


def _easy(trials: Sequence[StoredTrial]) -> dict[str, Any]:
    runs = [
        {
            "seed": stored.trial.seed,
            "status": stored.status,
            "steps": stored.record.get("training", {}).get("steps"),
            "accuracy": round(stored.score("test"), _DIGITS),
            "solved": stored.solved,
            **stored.answers,
            "signature": {name: round(x, _DIGITS) for name, x in stored.components.items()},
        }
        for stored in sorted(trials, key=lambda stored: stored.trial.seed)
    ]
    return {**_heading(trials), "runs": runs}
