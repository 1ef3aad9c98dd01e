"""Attrib: how much of the lost answer a patch restores.

    (log p(y | patched) - log p(y | corrupted)) / (log p(y | clean) - log p(y | corrupted))

0 means that the patch changed nothing, and 1 that it brought back the clean run's confidence.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from jaxtyping import Float

from atrpp_jax.errors import bad_value, choose_from
from atrpp_jax.interventions.pairs import Patched

# Pairs whose denominator is smaller than this are dropped: their ratios are mostly noise. If it is
# negative, the corruption made the answer likelier, and there is nothing to restore.
SMALLEST_GAP = {"log_likelihood": 0.5, "probability": 0.05}
FEWEST_PAIRS = 8  # For an interval or a verdict. A bootstrap of fewer is far too narrow.
_RESAMPLES = 1000


def attribution(result: Patched, metric: str = "log_likelihood") -> Float[np.ndarray, "pairs ..."]:
    """The restoration of each patch, and NaN for each pair that is dropped.

    `metric="probability"` gives the same ratio of probabilities, as Arora et al. (2025) use.
    """
    if metric not in SMALLEST_GAP:
        raise bad_value("metric", metric, f"unknown; {choose_from(metric, SMALLEST_GAP)}")

    def in_metric(log_probability: np.ndarray) -> np.ndarray:
        if metric == "probability":
            return np.exp(log_probability, dtype=np.float64)
        return log_probability.astype(np.float64)

    clean, corrupted, patched = map(in_metric, result)
    gap = clean - corrupted
    gap = np.where(gap >= SMALLEST_GAP[metric], gap, np.nan)
    return ((patched.T - corrupted) / gap).T  # Transposed, the pairs are last and so broadcast.


def defined(reduce: Callable[..., Any], values: Any, axis: Any = None) -> Any:
    """Applies a NaN-skipping reduction such as `np.nanmean`. If all is NaN, it gives no warning."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        return reduce(values, axis=axis)


def resampled_means(values: Float[np.ndarray, "pairs ..."]) -> Float[np.ndarray, "resamples ..."]:
    """The mean under each bootstrap resample of the pairs, or NaN where too few are defined.

    The resamples are always the same.
    """
    weights = _times_drawn(len(values))
    is_defined = ~np.isnan(values)
    with np.errstate(invalid="ignore"):
        totals = np.tensordot(weights, np.nan_to_num(values), 1)
        means = totals / np.tensordot(weights, is_defined, 1)
    return np.where(is_defined.sum(0) >= FEWEST_PAIRS, means, np.nan)


@lru_cache(maxsize=4)
def _times_drawn(pairs: int) -> Float[np.ndarray, "resamples pairs"]:
    random = np.random.RandomState(0)
    return random.multinomial(pairs, np.full(pairs, 1 / pairs), _RESAMPLES).astype(float)


def interval(resamples: Float[np.ndarray, "resamples ..."]) -> Float[np.ndarray, "2 ..."]:
    """The low and high ends of the central 95% of the resamples."""
    return defined(lambda values, axis: np.nanpercentile(values, [2.5, 97.5], axis), resamples, 0)


def binomial_interval(events: Any, count: Any) -> tuple[Any, Any]:
    """Clopper and Pearson's exact 95% interval for a rate, which holds even for no events."""
    from scipy.special import betaincinv  # Slow to import.

    events, count = np.asarray(events, float), np.asarray(count, float)
    low = np.where(events == 0, 0, betaincinv(events, count - events + 1, 0.025))
    high = np.where(events == count, 1, betaincinv(events + 1, count - events, 0.975))
    return low, high


def summarise(values: Float[np.ndarray, "pairs ..."]) -> dict[str, Any]:
    """The `mean` and `median` over pairs, and the mean's 95% interval from `low` to `high`."""
    low, high = interval(resampled_means(values))
    return {
        "mean": defined(np.nanmean, values, 0),
        "median": defined(np.nanmedian, values, 0),
        "low": low,
        "high": high,
    }
