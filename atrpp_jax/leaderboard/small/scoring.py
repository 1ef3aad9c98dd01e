"""What the leaderboard's protocol scores, and how an entry's figures follow from its seeds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from atrpp_jax import storage
from atrpp_jax.analysis import inference
from atrpp_jax.leaderboard.protocols import LEADERBOARD

FORMAT_VERSION = 2
FINGERPRINT = storage.fingerprint(LEADERBOARD)

MEASURES = ("accuracy", "calibrated_log_loss")
MAIN_CORRUPTION = LEADERBOARD["corruptions"][0]
SHIFTED_SPLITS = tuple(
    split for split in LEADERBOARD["splits"] if split not in ("train", "validation", "test")
)

Entry = dict[str, Any]
Seed = dict[str, Any]  # An item of an entry's `seeds`.


def summaries(seeds: Sequence[Seed]) -> dict[str, Any]:
    """An entry's `splits` and `signature`, as means with intervals. Sig needs a verdict.

    A failed seed scores the floor. It has no loss, so the entry then has no mean loss.
    """
    splits: dict[str, Any] = {}
    for split in seeds[0]["splits"]:
        scores = [seed["splits"][split] for seed in seeds]
        losses = [rounded(score["calibrated_log_loss"]) for score in scores]
        splits[split] = {
            "accuracy": _estimate([_counted_accuracy(score) for score in scores]),
            "calibrated_log_loss": _estimate([] if any(map(math.isnan, losses)) else losses),
        }

    with_verdict = [seed for seed in seeds if seed["mechanism"] not in ("unsolved", "failed", "")]
    components = with_verdict[0]["signature"] if with_verdict else ()
    signature = {
        name: _estimate([seed["signature"][name] for seed in with_verdict]) for name in components
    }
    return {"splits": splits, "signature": signature}


def shifted_accuracy(seeds: Sequence[Seed]) -> dict[str, float]:
    """The mean accuracy over the shifted splits and over seeds, with its interval over seeds.

    A failed seed scores the floor.
    """
    means: list[float | None] = []
    for seed in seeds:
        accuracies = [_counted_accuracy(seed["splits"][split]) for split in SHIFTED_SPLITS]
        means.append(sum(accuracies) / len(accuracies))
    return _estimate(means)


def rounded(value: float | None, digits: int = 6) -> float:
    """The value as an entry keeps it, with NaN for None."""
    return math.nan if value is None else round(value, digits)


def _counted_accuracy(score: dict[str, Any]) -> float:
    accuracy = rounded(score["accuracy"])
    return score["floor"] if math.isnan(accuracy) else accuracy


def _estimate(values: Sequence[float | None]) -> dict[str, float]:
    return {name: rounded(value) for name, value in inference.estimate(values)._asdict().items()}
