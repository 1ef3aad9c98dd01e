"""Mends signatures of format 1, which kept a pair if the corruption made the answer far likelier.

Such a pair has a negative denominator, and must be dropped. The stored arrays are enough to correct
the anchor score. The other components need the trial to be measured again.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from atrpp_jax.interventions.attribution import SMALLEST_GAP, attribution
from atrpp_jax.interventions.pairs import Patched
from atrpp_jax.interventions.signature.components import anchor_estimate
from atrpp_jax.interventions.verdict import main_measurements

Arrays = Mapping[str, np.ndarray]


def may_have_some(signature: Mapping[str, Any]) -> bool:
    """Whether a stored signature is of format 1, and so may have kept reversed pairs."""
    return bool(signature) and "arrays_checksum" not in signature


def count(arrays: Arrays) -> int:
    """How many pairs in a signature's stored arrays are reversed, and so were wrongly kept."""
    prefixes = [name.removesuffix("/clean") for name in arrays if name.endswith("/clean")]
    gaps = [arrays[f"{prefix}/clean"] - arrays[f"{prefix}/corrupted"] for prefix in prefixes]
    return sum(int((gap <= -SMALLEST_GAP["log_likelihood"]).sum()) for gap in gaps)


def correct_anchor(signature: dict[str, Any], arrays: Arrays) -> None:
    """Puts the anchor score, its interval and its count of pairs right, in place."""
    restorations = []
    for row in main_measurements(signature):
        prefix = "/".join(str(row[name]) for name in ("split", "corruption", "hops", "site"))
        runs = Patched(*(arrays[f"{prefix}/{name}"] for name in Patched._fields))
        restorations.append(attribution(runs))
        is_dropped = np.isnan(attribution(runs._replace(patched=runs.clean)))
        row["dropped_share"] = float(is_dropped.mean())
    estimate = anchor_estimate(np.concatenate(restorations))
    score, low, high = [None if np.isnan(value) else value for value in estimate]
    signature["components"]["anchor_score"] = score
    signature["anchor_interval"] = [low, high]
