"""The one rule by which variants are ordered and chosen. It reads no split but `validation`."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Sequence

from atrpp_jax.analysis.naming import by_variant
from atrpp_jax.analysis.stored_trial import StoredTrial

CHOOSING_SPLIT = "validation"

_HEIGHT_DIGITS = 4
_TIE_DIGITS = 12  # Means that differ only beyond this differ by rounding, and are tied.


def ranked_variants(trials: Iterable[StoredTrial]) -> list[list[StoredTrial]]:
    """The seeds of each variant, with the best variant first.

    The best has the highest mean validation accuracy, where a failed or unfinished seed scores 0.
    Ties go to the smaller share of such seeds, then the lower validation log-loss, then the name.
    On a ladder two things come before all of these: the mean `height` of the seeds that every
    variant has, since one seed may search for the others, and then the lower learning rate.
    """
    variants = list(by_variant(trials).values())
    seed_sets = [{stored.trial.seed for stored in seeds} for seeds in variants]
    shared = set.intersection(*seed_sets) if variants else set()
    return sorted(variants, key=lambda seeds: (*_climb_key(seeds, shared), *_rank_key(seeds)))


def height(stored: StoredTrial) -> float:
    """The rungs below the last that it trained on, plus its validation accuracy there.

    It is 0 for a trial that failed or is unfinished. Without a curve, whole rungs alone count.
    """
    if not (stored.rungs and stored.metrics):
        return float(sum(rung["climbed"] for rung in stored.rungs))
    last_line = stored.metrics[-1]
    rungs_below = [rung["level"] for rung in stored.rungs].index(last_line["level"])
    return round(rungs_below + last_line["rung_accuracy"], _HEIGHT_DIGITS)


def is_scored(stored: StoredTrial) -> bool:
    """Whether the trial got as far as a validation accuracy."""
    return not math.isnan(stored.score(CHOOSING_SPLIT))


def _climb_key(seeds: Sequence[StoredTrial], shared: set[int]) -> tuple[float, float]:
    if not seeds[0].ladder_unit:
        return 0.0, 0.0
    compared = [stored for stored in seeds if stored.trial.seed in shared] or seeds
    return -statistics.fmean(map(height, compared)), seeds[0].trial.train.learning_rate


def _rank_key(seeds: Sequence[StoredTrial]) -> tuple[float, float, float, str]:
    scored = [stored for stored in seeds if is_scored(stored)]
    accuracy = math.fsum(stored.score(CHOOSING_SPLIT) for stored in scored) / len(seeds)
    unscored_share = 1 - len(scored) / len(seeds)
    log_loss = sum(stored.score(CHOOSING_SPLIT, "log_loss") for stored in scored) / len(seeds)
    if math.isnan(log_loss):  # A loss that overflowed is stored as null.
        log_loss = math.inf
    return (
        -round(accuracy, _TIE_DIGITS),
        unscored_share,
        round(log_loss, _TIE_DIGITS),
        seeds[0].variant,
    )
