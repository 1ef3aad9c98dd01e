"""The one rule by which variants are ordered and chosen. It reads no split but `validation`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from atrpp_jax.analysis.naming import by_variant
from atrpp_jax.analysis.stored_trial import StoredTrial

CHOOSING_SPLIT = "validation"

_TIE_DIGITS = 12  # Means that differ only beyond this differ by rounding, and are tied.


def ranked_variants(trials: Iterable[StoredTrial]) -> list[list[StoredTrial]]:
    """The seeds of each variant, with the best variant first.

    The best has the highest mean validation accuracy, where a failed or unfinished seed scores 0.
    Ties go to the smaller share of such seeds, then the lower validation log-loss, then the name.
    On a ladder, the mean number of rungs that validation has passed comes before all of these.
    """
    return sorted(by_variant(trials).values(), key=_rank_key)


def is_scored(stored: StoredTrial) -> bool:
    """Whether the trial got as far as a validation accuracy."""
    return not math.isnan(stored.score(CHOOSING_SPLIT))


def _rank_key(seeds: Sequence[StoredTrial]) -> tuple[float, float, float, float, str]:
    scored = [stored for stored in seeds if is_scored(stored)]
    accuracy = math.fsum(stored.score(CHOOSING_SPLIT) for stored in scored) / len(seeds)
    unscored_share = 1 - len(scored) / len(seeds)
    log_loss = sum(stored.score(CHOOSING_SPLIT, "log_loss") for stored in scored) / len(seeds)
    if math.isnan(log_loss):  # A loss that overflowed is stored as null.
        log_loss = math.inf
    climbed = sum(rung["climbed"] for stored in seeds for rung in stored.rungs) / len(seeds)
    return (
        -climbed,
        -round(accuracy, _TIE_DIGITS),
        unscored_share,
        round(log_loss, _TIE_DIGITS),
        seeds[0].variant,
    )
