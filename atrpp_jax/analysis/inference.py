"""Statistical methods on plain arrays."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import special

FEWEST_SEEDS = 3
FEWEST_ARCHITECTURES = 4

_RESAMPLES = 4000
_RIDGE = 1.0
_SMALLEST_SPREAD = 0.02  # A component that varies less is rounding, and is not blown up.


class Estimate(NamedTuple):
    """A mean, its standard error, and the ends of its 95% interval."""

    mean: float
    standard_error: float
    low: float
    high: float


def estimate(values: Any) -> Estimate:
    """A mean with a 95% bootstrap interval. NaNs are left out, and too few values give no interval.

    A plain percentile interval is far too narrow for a few seeds. This one is widened by the ratio
    of Student's quantile to the normal one, and for the bootstrap's biased variance.
    """
    values = np.asarray(values, float)
    values = values[~np.isnan(values)]
    count = len(values)
    mean = float(values.mean()) if count else math.nan
    standard_error = float(values.std(ddof=1) / count**0.5) if count > 1 else math.nan
    if count < FEWEST_SEEDS:
        return Estimate(mean, standard_error, math.nan, math.nan)

    percentiles = np.percentile(values[_resamples(count)].mean(axis=1), [2.5, 97.5])
    student_over_normal = special.stdtrit(count - 1, 0.975) / special.ndtri(0.975)
    bias_correction = (count / (count - 1)) ** 0.5
    low, high = mean + student_over_normal * bias_correction * (percentiles - mean)
    return Estimate(mean, standard_error, float(low), float(high))


@lru_cache(maxsize=8)
def _resamples(count: int) -> Int[np.ndarray, "resamples count"]:
    """Draws with replacement. They are always the same, so an interval is too."""
    return np.random.default_rng(0).integers(count, size=(_RESAMPLES, count))


class Gap(NamedTuple):
    """One mean less another, the ends of its 95% interval, and its two-sided p-value."""

    difference: float
    low: float
    high: float
    p_value: float


def welch_test(first: Sequence[float], second: Sequence[float]) -> Gap:
    """Student's t-test for two groups of 2 or more, whose variances may differ.

    If neither group varies at all, the p-value is 1 for equal means and otherwise 0.
    """
    difference = float(np.mean(first) - np.mean(second))
    sizes = np.array([len(first), len(second)])
    variances = np.array([np.var(first, ddof=1), np.var(second, ddof=1)]) / sizes
    if not variances.any():
        return Gap(difference, difference, difference, float(difference == 0))
    standard_error = math.sqrt(variances.sum())
    degrees = variances.sum() ** 2 / (variances**2 / (sizes - 1)).sum()
    reach = float(special.stdtrit(degrees, 0.975)) * standard_error
    p_value = float(2 * special.stdtr(degrees, -abs(difference) / standard_error))
    return Gap(difference, difference - reach, difference + reach, p_value)


def shared_components(
    first: Float[np.ndarray, "m components"], second: Float[np.ndarray, "n components"]
) -> Int[np.ndarray, "m n"]:
    """For each row of `first` and each of `second`, how many components are NaN in neither."""
    first_defined, second_defined = ~np.isnan(first), ~np.isnan(second)
    return first_defined.astype(int) @ second_defined.T


def cosines(
    first: Float[np.ndarray, "m components"], second: Float[np.ndarray, "n components"]
) -> Float[np.ndarray, "m n"]:
    """The cosine between each row of `first` and each of `second`.

    It is over the components that both rows define, and NaN if those are fewer than half.
    """
    first_defined, second_defined = ~np.isnan(first), ~np.isnan(second)
    first_filled, second_filled = np.nan_to_num(first), np.nan_to_num(second)
    # A row's length depends on its partner, since it counts only what the partner defines too.
    first_squares = first_filled**2 @ second_defined.T
    second_squares = first_defined @ (second_filled**2).T
    lengths = np.sqrt(first_squares * second_squares)
    share_half = 2 * shared_components(first, second) >= first.shape[1]
    return first_filled @ second_filled.T / np.where(share_half & (lengths > 0), lengths, np.nan)


def gaussian_similarities(
    first: Float[np.ndarray, "m components"], second: Float[np.ndarray, "n components"]
) -> Float[np.ndarray, "m n"]:
    """exp(-|u - v|^2 / 2) between each row of `first` and each of `second`.

    It is over the components that both rows define, and NaN if those are fewer than half.
    """
    squares = np.array([np.nansum((row - second) ** 2, axis=1) for row in first])
    share_half = 2 * shared_components(first, second) >= first.shape[1]
    return np.where(share_half, np.exp(-squares.reshape(share_half.shape) / 2), np.nan)


def permutation_p_value(
    first: Float[np.ndarray, "m components"], second: Float[np.ndarray, "n components"]
) -> tuple[float, float, float]:
    """The distance between two groups' means, its p-value, and the least p that their sizes allow.

    Components that any row lacks are left out.
    """
    pooled = np.concatenate([first, second])
    pooled = pooled[:, ~np.isnan(pooled).any(axis=0)]
    regroupings = _regroupings(len(pooled), len(first))

    # Each row of weights takes one group's mean less the other's.
    weights = np.full((len(regroupings), len(pooled)), -1 / len(second))
    np.put_along_axis(weights, regroupings, 1 / len(first), axis=1)
    distances = np.linalg.norm(weights @ pooled, axis=1)
    observed = distances[0]
    p_value = np.mean(distances >= observed - 1e-12)

    # Groups of equal size can swap, which gives the observed distance a second time.
    always_as_far = 2 if len(first) == len(second) else 1
    least = max(always_as_far / math.comb(len(pooled), len(first)), 1 / _RESAMPLES)
    return float(observed), float(p_value), least


def ridge_forecast(
    known: Float[np.ndarray, "known features"],
    targets: Float[np.ndarray, " known"],
    unknown: Float[np.ndarray, "unknown features"],
) -> Float[np.ndarray, " unknown"]:
    """Fits a ridge regression to the known rows, and predicts the others.

    Features are standardised by the known rows alone. An undefined one takes their mean.
    """
    is_usable = ~np.isnan(known).all(axis=0)
    mean = np.nanmean(known[:, is_usable], axis=0)
    known, unknown = (np.nan_to_num(rows[:, is_usable] - mean) for rows in (known, unknown))
    spread = np.maximum(known.std(axis=0), _SMALLEST_SPREAD)
    known, unknown = known / spread, unknown / spread

    gram = known.T @ known + _RIDGE * np.eye(known.shape[1])
    weights = np.linalg.solve(gram, known.T @ (targets - targets.mean()))
    return targets.mean() + unknown @ weights


def held_out_errors(
    features: Float[np.ndarray, "trials features"],
    targets: Float[np.ndarray, " trials"],
    groups: np.ndarray,
) -> Float[np.ndarray, " groups"]:
    """The mean squared error of a ridge regression on each group, when fitted on all the others."""
    errors = []
    for group in dict.fromkeys(groups):
        held_out = groups == group
        predictions = ridge_forecast(features[~held_out], targets[~held_out], features[held_out])
        errors.append(np.mean((predictions - targets[held_out]) ** 2))
    return np.array(errors)


def compare_predictors(
    signatures: Float[np.ndarray, "trials components"],
    accuracy: Float[np.ndarray, " trials"],
    targets: Float[np.ndarray, " trials"],
    groups: np.ndarray,
) -> dict[str, Any]:
    """Predicts each group's targets from signatures, from accuracy and from a constant.

    Sig wins if the interval of its gain over accuracy is above 0, and it beats the constant too.
    """
    count = len(set(groups))
    if count < FEWEST_ARCHITECTURES:
        return {
            "architectures": count,
            "conclusion": f"too few architectures; give {FEWEST_ARCHITECTURES} or more",
        }
    predictors = {
        "signature": signatures,
        "accuracy": accuracy.reshape(-1, 1),
        "constant": np.empty((len(targets), 0)),
    }
    errors = {
        name: held_out_errors(features, targets, groups) for name, features in predictors.items()
    }
    gain = estimate(errors["accuracy"] - errors["signature"])
    wins = gain.low > 0 and errors["signature"].mean() < errors["constant"].mean()
    return {
        "architectures": count,
        **{f"{name}_rmse": float(squares.mean() ** 0.5) for name, squares in errors.items()},
        "gain": gain.mean,
        "gain_low": gain.low,
        "gain_high": gain.high,
        "conclusion": "Sig predicts better" if wins else "no evidence that Sig predicts better",
    }


@lru_cache(maxsize=8)
def _regroupings(total: int, size: int) -> Int[np.ndarray, "regroupings size"]:
    """All ways to pick `size` of `total` rows, or a sample. The first is the observed one."""
    if math.comb(total, size) <= _RESAMPLES:
        return np.array(list(itertools.combinations(range(total), size)))
    shuffles = np.random.default_rng(0).random((_RESAMPLES - 1, total)).argsort(axis=1)
    return np.vstack([np.arange(size), shuffles[:, :size]])
