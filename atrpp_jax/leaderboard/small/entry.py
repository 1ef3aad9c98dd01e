"""Makes a leaderboard entry from stored trials."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from atrpp_jax import storage
from atrpp_jax.analysis import tables
from atrpp_jax.analysis.naming import by_variant
from atrpp_jax.analysis.stored_trial import StoredTrial
from atrpp_jax.errors import InputError, bad_value
from atrpp_jax.leaderboard.protocols import LEADERBOARD
from atrpp_jax.leaderboard.small import scoring
from atrpp_jax.leaderboard.small.scoring import Entry, Seed, rounded
from atrpp_jax.leaderboard.small.validation import validate
from atrpp_jax.running.resolve.trials import trial_values
from atrpp_jax.training.solved import scores_of


def make_entry(trials: Sequence[StoredTrial]) -> Entry:
    """A validated entry, ready for JSON, from every seed of one variant, failed ones too."""
    for stored in trials:
        _check_ready(stored)
    if len(variants := by_variant(trials)) > 1:
        raise bad_value("trials", list(variants), "an entry is of one variant; select its seeds")
    first = trials[0]
    config = trial_values(first.trial)
    config["train"].update(data_dir="", init_from="")  # Paths say nothing on another machine.
    seeds = [_seed(stored) for stored in trials]
    version = min(stored.signature.get("protocol", LEADERBOARD["version"]) for stored in trials)
    entry = {
        "format_version": scoring.FORMAT_VERSION,
        "name": first.variant,
        "protocol": {**LEADERBOARD, "version": version, "fingerprint": scoring.FINGERPRINT},
        "config": {**config, "seeds": [stored.trial.seed for stored in trials]},
        "curriculum": tables.curriculum(first, with_end=False),
        "size": first.record["model"],
        "versions": first.record["versions"],
        "seeds": seeds,
        **scoring.summaries(seeds),
    }
    as_read = json.loads(storage.to_json(entry))
    validate(as_read, first.variant)
    return as_read


def _check_ready(stored: StoredTrial) -> None:
    if stored.is_outside:
        raise InputError(f"{stored.name} was only scored here; enter a workdir without it")
    if stored.status == "running" or (stored.status == "complete" and not stored.components):
        raise InputError(
            f"{stored.name} has no signature yet; finish the run, with signature.pairs set"
        )
    if stored.outdated_signature:
        raise InputError(f"{stored.name}: {stored.outdated_signature}")


def _seed(stored: StoredTrial) -> Seed:
    splits = {}
    for split, floor in stored.floors.items():
        scores = {name: rounded(stored.score(split, name)) for name in scoring.MEASURES}
        splits[split] = {"floor": floor, **scores}
    return {
        "seed": stored.trial.seed,
        "mechanism": stored.mechanism if stored.status == "complete" else "failed",
        "evidence": {
            "scores": [score._asdict() for score in scores_of(stored.evaluation, "test")],
            "pairs": stored.pairs,
        },
        "steps": stored.record.get("training", {}).get("steps"),
        "splits": splits,
        "signature": {name: rounded(value) for name, value in stored.grid_components.items()},
        "heatmaps": _heatmaps(stored),
    }


def _heatmaps(stored: StoredTrial) -> dict[str, Any]:
    """By corruption, restoration at the block inputs by layer and role."""
    heatmaps = {}
    for row in stored.signature.get("measurements", ()):
        if "by_role" in row and row["site"] == "block_input":
            restoration = [[rounded(value, 3) for value in layer] for layer in row["by_role"]]
            heatmaps[row["corruption"]] = {"roles": row["roles"], "restoration": restoration}
    return heatmaps
