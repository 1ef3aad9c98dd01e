"""One measured figure of a certificate, as it is stored."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from atrpp_jax.interventions.attribution import binomial_interval, summarise

Score = dict[str, Any]
Subsets = Mapping[str, Bool[np.ndarray, " pairs"]]  # Some of the pairs, by name. "" names them all.

ALL_BLOCKS = -1
COLUMNS = (
    "measurement", "hypothesis", "hops", "block", "edit", "tokens", "score", "low", "high",
    "chance", "count", "drawn",
)  # fmt: skip


def restorations(
    values: Float[np.ndarray, " pairs"], subsets: Subsets, **labels: Any
) -> list[Score]:
    """A score for each subset that has any pairs."""
    return [
        {**labels, "subset": name, **restoration_score(values[members])}
        for name, members in subsets.items()
        if members.any()
    ]


def restoration_score(values: Float[np.ndarray, " pairs"]) -> Score:
    """The mean over the pairs that were kept, with a bootstrap interval."""
    summary = summarise(values)
    return {
        "score": float(summary["mean"]),
        "low": float(summary["low"]),
        "high": float(summary["high"]),
        "count": int((~np.isnan(values)).sum()),
        "drawn": len(values),
    }


def agreement_score(agrees: Bool[np.ndarray, " cases"]) -> Score:
    """The share of the cases that agree, with Clopper and Pearson's 95% interval."""
    hits, count = int(agrees.sum()), len(agrees)
    if not count:
        return {"score": np.nan, "low": np.nan, "high": np.nan, "count": 0, "drawn": 0}
    low, high = map(float, binomial_interval(hits, count))
    return {"score": hits / count, "low": low, "high": high, "count": count, "drawn": count}
