"""Sig: a vector of named components, of one length for every depth and architecture.

A component that is undefined is NaN. docs/reference/signature.md says what each one means.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from atrpp_jax import dotted
from atrpp_jax.interventions.attribution import defined, interval, resampled_means
from atrpp_jax.interventions.protocol import (
    BIND_THEN_READ_FROM,
    DIRECT_RETRIEVAL_UP_TO,
    PROTOCOL_VERSION,
    SignatureConfig,
)
from atrpp_jax.interventions.signature import screening
from atrpp_jax.interventions.signature.measurement import (
    POOLS,
    Condition,
    LayerPatcher,
    Measurement,
    measure,
)
from atrpp_jax.interventions.signature.positions import CLASSES
from atrpp_jax.tasks.built import BuiltTask

_RESTORATIVE = 0.25  # A single site counts as restorative from here.
_ARRIVED = 0.5  # The edit has reached the query once that restores this much.
_NEAR_PEAK = 0.9
_FEWEST_RESTORATIVE = 0.1  # A statistic of restorative sites needs this share of the pairs.
_NEED_EVERY_POSITION = ("anchor_mass", "query_mass", "top_mass")


class Measurements:
    """The residual-stream measurements of one model, to select from and pool."""

    def __init__(self, task: BuiltTask, measurements: Sequence[Measurement]) -> None:
        self.corruptions = task.document_corruptions
        self.main = self.corruptions[0]
        self._all = [
            measured for measured in measurements if measured.condition.site == "block_input"
        ]
        self.layers = self._all[0].by_pool().shape[1]
        self.hop_counts = sorted({measured.condition.hops for measured in self._all})

    def select(
        self, corruption: str, split: str = "test", hops: int | None = None
    ) -> list[Measurement]:
        """Those of one corruption and split, at one hop count or at all."""
        return [
            measured
            for measured in self._all
            if measured.condition[:2] == (split, corruption)
            and hops in (None, measured.condition.hops)
        ]

    def by_pool(
        self, corruption: str, split: str = "test", hops: int | None = None
    ) -> Float[np.ndarray, "pairs layers pools"]:
        """The restoration from each pool, for every pair that `select` covers."""
        chosen = [measured.by_pool() for measured in self.select(corruption, split, hops)]
        return np.concatenate(chosen) if chosen else np.full((1, self.layers, len(POOLS)), np.nan)

    def profile(
        self, corruption: str, split: str = "test", hops: int | None = None
    ) -> Float[np.ndarray, "layers pools"]:
        """The mean of `by_pool` over pairs."""
        return defined(np.nanmean, self.by_pool(corruption, split, hops), 0)

    def sites(self, statistic: str, *pools: str) -> Float[np.ndarray, "pairs layers"]:
        """The `peak` or the `mass` of the single sites in some pools, under the main corruption."""
        chosen = [measured.sites(statistic, *pools) for measured in self.select(self.main)]
        return np.concatenate(chosen) if chosen else np.full((1, self.layers), np.nan)


def measure_signature(
    task: BuiltTask, patcher: LayerPatcher, config: SignatureConfig, conditions: Sequence[Condition]
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The patching grids' summaries and components, and their arrays, as their files hold them."""
    used = config
    if config.screening:
        used = dataclasses.replace(config, pairs=_pairs_that_decide(task, patcher, config))
    attempts = [measure(task, patcher, used, condition) for condition in conditions]
    measured = [attempt for attempt in attempts if attempt]
    components = signature(task, measured) if measured else {}
    if config.screening and components:
        components |= dict.fromkeys(_NEED_EVERY_POSITION, np.nan)
    summary = {
        "settings": dotted.result_fields(config),
        "protocol": PROTOCOL_VERSION,
        "components": components,
        "anchor_interval": anchor_interval(task, measured) if measured else [None] * 2,
        "measurements": [part.summary() for part in measured],
    }
    return summary, {name: array for part in measured for name, array in part.arrays().items()}


def _pairs_that_decide(task: BuiltTask, patcher: LayerPatcher, config: SignatureConfig) -> int:
    """Enough for the anchor score's interval to cover neither threshold of the verdict."""

    def interval_on(pairs: int) -> tuple[float, float]:
        fewer = dataclasses.replace(config, pairs=pairs)
        main = [Condition("test", task.document_corruptions[0], hops) for hops in task.scored_hops]
        attempts = [measure(task, patcher, fewer, condition, pools_only=True) for condition in main]
        measured = [attempt for attempt in attempts if attempt]
        return anchor_interval(task, measured) if measured else (np.nan, np.nan)

    def decides(ends: tuple[float, float]) -> bool:
        low, high = ends
        thresholds = DIRECT_RETRIEVAL_UP_TO, BIND_THEN_READ_FROM
        return all(high < threshold or low > threshold for threshold in thresholds)

    if not task.has_anchors:
        return min(screening.FIRST_PAIRS, config.pairs)
    return screening.until_decided(interval_on, decides, screening.FIRST_PAIRS, config.pairs)[0]


def signature(task: BuiltTask, measurements: Sequence[Measurement]) -> dict[str, float]:
    """Every component of Sig, by name."""
    found = Measurements(task, measurements)
    components = {
        **_concentration(found),
        **_depths(found),
        "hop_sensitivity": _hop_sensitivity(found),
        "hop_alignment": _hop_alignment(found),
        "hop_delay": _hop_delay(found),
        **{
            f"shift_{split}": _distance(found, ("test", None), (split, None))
            for split in task.shifted_splits
        },
        **{
            f"control_{name}": _best(abs(found.profile(name)), "control")
            for name in found.corruptions
        },
    }
    return {name: float(value) for name, value in components.items()}


def anchor_interval(task: BuiltTask, measurements: Sequence[Measurement]) -> tuple[float, float]:
    """A 95% interval over pairs."""
    found = Measurements(task, measurements)
    return anchor_estimate(found.by_pool(found.main))[1:]


def anchor_estimate(by_pool: Float[np.ndarray, "pairs layers pools"]) -> tuple[float, float, float]:
    """The anchor score and its interval. Each resample chooses its own best layer, as it does."""
    low, high = interval(_best(resampled_means(by_pool), "anchor"))
    return float(_best(defined(np.nanmean, by_pool, 0), "anchor")), float(low), float(high)


def _best(profile: Float[np.ndarray, "... layers pools"], pool: str) -> Any:
    return defined(np.nanmax, profile[..., POOLS.index(pool)], -1)


def _mean(values: Any) -> float:
    return float(defined(np.nanmean, np.asarray(values, float)))


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole > 0 else np.nan


def _concentration(found: Measurements) -> dict[str, float]:
    profile = found.profile(found.main)

    def mass(*pools: str) -> float:
        values = found.sites("mass", *pools)
        return np.nan if np.isnan(values).all() else float(np.nansum(values))

    def peak(pool: str) -> float:
        return _mean(defined(np.nanmax, found.sites("peak", pool), 1))

    return {
        **{
            f"{pool}_score": _best(profile, pool)
            for pool in ("anchor", "query", "edited", "document")
        },
        **{
            f"{name}_anchor_score": _best(found.profile(name), "anchor")
            for name in found.corruptions[1:]
        },
        "anchor_peak": peak("anchor"),
        "query_peak": peak("query"),
        "anchor_mass": _ratio(mass("anchor"), mass(*CLASSES)),
        "query_mass": _ratio(mass("query"), mass(*CLASSES)),
        "anchor_against_query": _ratio(mass("anchor"), mass("anchor", "query")),
        "top_mass": _mean(
            [share for measured in found.select(found.main) for share in measured.top_mass]
        ),
    }


def _over_restorative(reduce: Callable[[Any], Any], values: np.ndarray, peaks: np.ndarray) -> float:
    """A statistic of the pairs with a restorative site. The best of mere noise says nothing."""
    restorative = peaks >= _RESTORATIVE
    enough = restorative.sum() >= max(1, _FEWEST_RESTORATIVE * (~np.isnan(peaks)).sum())
    return float(reduce(values[restorative])) if enough else np.nan


def _arrival(by_pool: Float[np.ndarray, "pairs layers pools"]) -> Float[np.ndarray, " pairs"]:
    """How many blocks an edit takes to reach the query. After the last one it always has."""
    query = by_pool[..., POOLS.index("query")]
    arrived = np.pad(query >= _ARRIVED, ((0, 0), (0, 1)), constant_values=True)
    return np.where(np.isnan(query[:, 0]), np.nan, arrived.argmax(-1))


def _depths(found: Measurements) -> dict[str, float]:
    by_layer = found.sites("peak", "anchor")
    peaks = by_layer.max(-1)
    # A written key stays for several layers, so the peak alone would be chosen by rounding.
    written = (by_layer >= _NEAR_PEAK * peaks[:, None]).argmax(-1) / found.layers
    return {
        "write_depth": _over_restorative(np.mean, written, peaks),
        "write_spread": _over_restorative(np.std, written, peaks),
        "read_depth": _mean(_arrival(found.by_pool(found.main))) / found.layers,
    }


def _distance(
    found: Measurements, first: tuple[str, int | None], second: tuple[str, int | None]
) -> float:
    """The total variation between two layer-by-class profiles, averaged over corruptions."""

    def shares(corruption: str, split: str, hops: int | None) -> np.ndarray:
        mass = np.nan_to_num(
            np.maximum(found.profile(corruption, split, hops)[:, : len(CLASSES)], 0)
        )
        return mass * _ratio(1, mass.sum())

    return _mean(
        [abs(shares(name, *first) - shares(name, *second)).sum() / 2 for name in found.corruptions]
    )


def _hop_sensitivity(found: Measurements) -> float:
    neighbours = itertools.pairwise(found.hop_counts)
    return _mean([_distance(found, ("test", fewer), ("test", more)) for fewer, more in neighbours])


def _path_edits(found: Measurements) -> list[Measurement]:
    return [measured for name in found.corruptions[1:] for measured in found.select(name)]


def _hop_alignment(found: Measurements) -> float:
    """How often the most restorative document site lies in the record that the edited hop reads."""
    aligned, peaks = [np.empty(0)], [np.empty(0)]
    for measured in _path_edits(found):
        in_record = defined(np.nanmax, measured.sites("peak", "edited", "anchor"), 1)
        elsewhere = defined(np.nanmax, measured.sites("peak", "document"), 1)
        aligned.append(in_record > elsewhere)
        peaks.append(np.fmax(in_record, elsewhere))
    return _over_restorative(np.mean, np.concatenate(aligned), np.concatenate(peaks))


def _hop_delay(found: Measurements) -> float:
    """How much later an edit reaches the query for each step along the path, over the depth."""
    slopes = []
    for hops in found.hop_counts:
        edits = [measured for measured in _path_edits(found) if measured.condition.hops == hops]
        stage = np.concatenate([np.empty(0), *(measured.stage for measured in edits)])
        arrival = np.concatenate(
            [np.empty(0), *(_arrival(measured.by_pool()) for measured in edits)]
        )
        kept = ~np.isnan(arrival)
        if len(set(stage[kept])) > 1:
            slopes.append(np.polyfit(stage[kept], arrival[kept], 1)[0])
    return _mean(slopes) / found.layers
