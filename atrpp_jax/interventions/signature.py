"""Sig: a vector of named components, of one length for every depth and architecture.

A component that is undefined is NaN. docs/signature.md says what each one means.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from atrpp_jax.interventions.attribution import defined, interval, resampled_means
from atrpp_jax.interventions.measurement import POOLS, Measurement
from atrpp_jax.interventions.protocol import DOCUMENT_CORRUPTIONS
from atrpp_jax.interventions.sites import CLASSES

SHIFTED_SPLITS = ("heldout_bindings", "heldout_structures", "length")

_RESTORATIVE = 0.25  # A single site counts as restorative from here.
_ARRIVED = 0.5  # The edit has reached the query once that restores this much.
_NEAR_PEAK = 0.9
_FEWEST_RESTORATIVE = 0.1  # A statistic of restorative sites needs this share of the pairs.
_TOP_SHARE = 0.05


class Measurements:
    """The residual-stream measurements of one model, to select from and pool."""

    def __init__(self, measurements: Sequence[Measurement]) -> None:
        self._all = [each for each in measurements if each.condition.site == "block_input"]
        self.layers = self._all[0].result.patched.shape[1]
        self.hop_counts = sorted({each.condition.hops for each in self._all})

    def select(
        self, corruption: str, split: str = "test", hops: int | None = None
    ) -> list[Measurement]:
        return [
            each
            for each in self._all
            if each.condition[:2] == (split, corruption) and hops in (None, each.condition.hops)
        ]

    def by_pool(
        self, corruption: str, split: str = "test", hops: int | None = None
    ) -> Float[np.ndarray, "pairs layers pools"]:
        chosen = [each.by_pool() for each in self.select(corruption, split, hops)]
        return np.concatenate(chosen) if chosen else np.full((1, self.layers, len(POOLS)), np.nan)

    def profile(
        self, corruption: str, split: str = "test", hops: int | None = None
    ) -> Float[np.ndarray, "layers pools"]:
        return defined(np.nanmean, self.by_pool(corruption, split, hops), 0)

    def within(self, *pools: str) -> Float[np.ndarray, "pairs layers time"]:
        chosen = [each.within(*pools) for each in self.select("referent_document")]
        return np.concatenate(chosen) if chosen else np.full((1, self.layers, 1), np.nan)


def signature(measurements: Sequence[Measurement]) -> dict[str, float]:
    found = Measurements(measurements)
    components = {
        **_concentration(found),
        **_depths(found),
        "hop_sensitivity": _hop_sensitivity(found),
        "hop_alignment": _hop_alignment(found),
        "hop_delay": _hop_delay(found),
        **{
            f"shift_{split}": _distance(found, ("test", None), (split, None))
            for split in SHIFTED_SPLITS
        },
        **{
            f"control_{name}": _best(abs(found.profile(name)), "control")
            for name in DOCUMENT_CORRUPTIONS
        },
    }
    return {name: float(value) for name, value in components.items()}


def anchor_interval(measurements: Sequence[Measurement]) -> Float[np.ndarray, " 2"]:
    """A 95% interval over pairs. Each resample chooses its own best layer, as the score does."""
    means = resampled_means(Measurements(measurements).by_pool("referent_document"))
    return interval(_best(means, "anchor"))


def _best(profile: Float[np.ndarray, "... layers pools"], pool: str) -> Any:
    return defined(np.nanmax, profile[..., POOLS.index(pool)], -1)


def _mean(values: Any) -> float:
    return float(defined(np.nanmean, np.asarray(values, float)))


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole > 0 else np.nan


def _concentration(found: Measurements) -> dict[str, float]:
    profile = found.profile("referent_document")

    def mass(*pools: str) -> float:
        values = found.within(*pools)
        return np.nan if np.isnan(values).all() else float(np.nansum(np.maximum(values, 0)))

    def peak(pool: str) -> float:
        return _mean(defined(np.nanmax, found.within(pool), (1, 2)))

    return {
        **{
            f"{pool}_score": _best(profile, pool)
            for pool in ("anchor", "query", "edited", "document")
        },
        "pointer_anchor_score": _best(found.profile("pointer"), "anchor"),
        "head_type_anchor_score": _best(found.profile("head_type"), "anchor"),
        "anchor_peak": peak("anchor"),
        "query_peak": peak("query"),
        "anchor_mass": _ratio(mass("anchor"), mass(*CLASSES)),
        "query_mass": _ratio(mass("query"), mass(*CLASSES)),
        "anchor_against_query": _ratio(mass("anchor"), mass("anchor", "query")),
        "top_mass": _mean([_top_mass(sites) for sites in found.within(*CLASSES)]),
    }


def _top_mass(sites: Float[np.ndarray, "layers time"]) -> float:
    masses = np.sort(np.maximum(sites[~np.isnan(sites)], 0))[::-1]
    return _ratio(masses[: int(np.ceil(_TOP_SHARE * len(masses)))].sum(), masses.sum())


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
    by_layer = defined(np.nanmax, found.within("anchor"), -1)
    peaks = by_layer.max(-1)
    # A written key stays for several layers, so the peak alone would be chosen by rounding.
    written = (by_layer >= _NEAR_PEAK * peaks[:, None]).argmax(-1) / found.layers
    return {
        "write_depth": _over_restorative(np.mean, written, peaks),
        "write_spread": _over_restorative(np.std, written, peaks),
        "read_depth": _mean(_arrival(found.by_pool("referent_document"))) / found.layers,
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
        [
            abs(shares(name, *first) - shares(name, *second)).sum() / 2
            for name in DOCUMENT_CORRUPTIONS
        ]
    )


def _hop_sensitivity(found: Measurements) -> float:
    neighbours = itertools.pairwise(found.hop_counts)
    return _mean([_distance(found, ("test", fewer), ("test", more)) for fewer, more in neighbours])


def _path_edits(found: Measurements) -> list[Measurement]:
    return found.select("pointer") + found.select("head_type")


def _hop_alignment(found: Measurements) -> float:
    """How often the most restorative document site lies in the record that the edited hop reads."""
    aligned, peaks = [np.empty(0)], [np.empty(0)]
    for each in _path_edits(found):
        in_record = defined(np.nanmax, each.within("edited", "anchor"), (1, 2))
        elsewhere = defined(np.nanmax, each.within("document"), (1, 2))
        aligned.append(in_record > elsewhere)
        peaks.append(np.fmax(in_record, elsewhere))
    return _over_restorative(np.mean, np.concatenate(aligned), np.concatenate(peaks))


def _hop_delay(found: Measurements) -> float:
    """How many blocks later an edit reaches the query, for each step further along the path."""
    slopes = []
    for hops in found.hop_counts:
        edits = [each for each in _path_edits(found) if each.condition.hops == hops]
        stage = np.concatenate([np.empty(0), *(each.labelled.stage for each in edits)])
        arrival = np.concatenate([np.empty(0), *(_arrival(each.by_pool()) for each in edits)])
        kept = ~np.isnan(arrival)
        if len(set(stage[kept])) > 1:
            slopes.append(np.polyfit(stage[kept], arrival[kept], 1)[0])
    return _mean(slopes)
