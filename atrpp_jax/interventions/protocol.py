"""The settings of a signature, and the thresholds of the verdict."""

from __future__ import annotations

import dataclasses
import math

from atrpp_jax.interventions.sites import SITES
from atrpp_jax.schema import LARGEST_SEED, setting

# Raise this with any change to a component, a threshold or the way that pairs are drawn.
PROTOCOL_VERSION = 1

SOLVED_ACCURACY = 0.9
BIND_THEN_READ_FROM = 0.7
DIRECT_RETRIEVAL_UP_TO = 0.4


@dataclasses.dataclass(frozen=True)
class SignatureConfig:
    pairs: int = setting(
        128, "Pairs for each corruption and hop count. 0: no signature.", minimum=0, maximum=10**6
    )
    seed: int = setting(0, "Every trial meets the same pairs.", minimum=0, maximum=LARGEST_SEED)
    sites: tuple[str, ...] = setting(
        ("block_input",), "Sites to draw heatmaps of. Sig always uses block_input.", choices=SITES
    )
    path: str = setting(
        "cone",
        "The patcher. Both give one answer.",
        choices=("cone", "general"),
        affects_results=False,
    )
    memory_gb: float = setting(
        2.0, "What patching may hold at once.", minimum=0.001, affects_results=False
    )


def verdict(accuracy: float, anchor_score: float) -> str:
    """The mechanism, from `test` accuracy and the anchor score alone. Empty without a score."""
    if not accuracy >= SOLVED_ACCURACY:
        return "unsolved"
    if math.isnan(anchor_score):
        return ""
    if anchor_score >= BIND_THEN_READ_FROM:
        return "bind_then_read"
    return "direct_retrieval" if anchor_score <= DIRECT_RETRIEVAL_UP_TO else "mixed"
