"""The figures of one variant, averaged over its seeds."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from atrpp_jax.analysis import inference
from atrpp_jax.analysis.base_task import has_easy_base
from atrpp_jax.analysis.stored_trial import StoredTrial
from atrpp_jax.interventions.attribution import binomial_interval
from atrpp_jax.training.solved import rungs_passed

HAND_SET = "hand-set"
ON_BASE_TASK = "its accuracy is on the ladder's base task, and not on the rungs"
_TOO_FEW = f"too few seeds for an interval; run {inference.FEWEST_SEEDS} or more"


def counted_accuracy(stored: StoredTrial, split: str) -> float:
    """What a seed adds to a mean: the floor if it failed, and NaN if it has not ended.

    To leave a failed seed out would flatter the settings under which training is least stable.
    """
    if stored.status == "failed":
        return stored.floors.get(split, math.nan)
    return stored.score(split)


def split_summary(
    seeds: Sequence[StoredTrial], split: str, measure: str = "accuracy"
) -> dict[str, Any]:
    """A variant's row of `stats.summary`: its counts of seeds, mean score and solved share."""
    statuses = collections.Counter(stored.status for stored in seeds)
    ended = len(seeds) - statuses["running"]
    solved = sum(stored.solves(split) for stored in seeds)
    solved_share = solved_low = solved_high = math.nan
    if tried := ended - sum(stored.skipped(split) for stored in seeds):
        solved_share = solved / tried
        solved_low, solved_high = binomial_interval(solved, tried)

    floors = [stored.floors[split] for stored in seeds if split in stored.floors]
    return {
        "seeds": ended,
        "failed": statuses["failed"],
        "running": statuses["running"],
        **_mean_score(seeds, split, measure),
        "floor": floors[0] if floors else math.nan,
        "solved": solved,
        "solved_share": solved_share,
        "solved_low": float(solved_low),
        "solved_high": float(solved_high),
        "task": seeds[0].task_name,
    }


def rungs_summary(seeds: Sequence[StoredTrial]) -> dict[str, float]:
    """The mean number of rungs passed on `test`, with its 95% interval. A failed seed has none.

    All are NaN if there is no ladder.
    """
    ended = [stored for stored in seeds if stored.ladder_unit and stored.status != "running"]
    passed = [rungs_passed(stored.evaluation) for stored in ended]
    top = len(ended[0].record["ladder"]["rungs"]) if ended else 0
    found = mean_with_interval(seeds, passed, lowest=0, highest=top)
    return {"rungs_passed": found["mean"], "rungs_low": found["low"], "rungs_high": found["high"]}


def mean_with_interval(
    seeds: Sequence[StoredTrial],
    values: Sequence[float],
    lowest: float = -math.inf,
    highest: float = math.inf,
) -> dict[str, Any]:
    """The mean of one value for each seed, its 95% interval, and a note on why there is none.

    The interval is cut to the range from `lowest` to `highest`, which the values cannot leave.
    """
    estimate = inference.estimate(values)
    note = ""
    if seeds[0].trial.is_circuit:
        note = HAND_SET
    elif math.isnan(estimate.low) and not math.isnan(estimate.mean):
        note = _TOO_FEW
    low, high = np.clip([estimate.low, estimate.high], lowest, highest)
    return {**estimate._asdict(), "low": low, "high": high, "note": note}


def _mean_score(seeds: Sequence[StoredTrial], split: str, measure: str) -> dict[str, Any]:
    """Over all the seeds that have ended, or NaN if none of them finished."""
    ended = [stored for stored in seeds if stored.status != "running" and split in stored.floors]
    failed = sum(stored.status == "failed" for stored in ended)
    notes = []
    if measure == "accuracy":
        scores = [counted_accuracy(stored, split) for stored in ended]
        if failed == len(ended):
            scores = []
        elif failed:
            notes.append(f"{failed} of {len(ended)} seeds failed, and score the floor")
    else:
        scores = [stored.score(split, measure) for stored in ended]
        if lacking := sum(map(math.isnan, scores)):
            scores = []
            notes.append(
                f"{lacking} of {len(ended)} seeds have no finite loss, so there is no mean"
            )

    highest = 1 if measure == "accuracy" else math.inf
    found = mean_with_interval(seeds, scores, lowest=0, highest=highest)
    if has_easy_base(seeds[0]):
        notes.append(ON_BASE_TASK)
    return {**found, "note": "; ".join(filter(None, [found["note"], *notes]))}
