"""The anchor score's verdict on a solved task, worked out from stored figures on reading."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from atrpp_jax.interventions.attribution import FEWEST_PAIRS
from atrpp_jax.interventions.protocol import (
    BIND_THEN_READ_FROM,
    DIRECT_RETRIEVAL_UP_TO,
)
from atrpp_jax.training.solved import Score, scores_of, why_unsolved

Row = Mapping[str, Any]


class PairCount(NamedTuple):
    """The pairs behind the anchor score."""

    kept: int
    drawn: int

    @property
    def needed(self) -> int:
        """For a signature to count as evidence."""
        return max(FEWEST_PAIRS, -(-self.drawn // 2))


class Verdict(NamedTuple):
    """What may be said of a model's mechanism."""

    mechanism: str  # Empty if none can be given.
    reason: str = ""  # Why it is `unsolved`, or empty.


def main_measurements(signature: Row) -> list[dict[str, Any]]:
    """Those behind the anchor score: the first corruption, on `test`, at the block inputs."""
    measurements = signature.get("measurements", ())
    return [
        row
        for row in measurements
        if (row["split"], row["site"]) == ("test", "block_input")
        and row["corruption"] == measurements[0]["corruption"]
    ]


def pair_count(signature: Row) -> PairCount:
    """Over all hop counts."""
    main = main_measurements(signature)
    kept = sum(round(row["pairs"] * (1 - row["dropped_share"])) for row in main)
    return PairCount(kept, sum(row["pairs"] for row in main))


def verdict(test: Sequence[Score], anchor_score: float | None, pairs: PairCount) -> Verdict:
    """The mechanism of a model on a task that has anchors."""
    if reason := why_unsolved(test):
        return Verdict("unsolved", reason)
    if pairs.kept < pairs.needed:
        remedy = "; raise signature.pairs" if pairs.drawn < FEWEST_PAIRS else ""
        kept = f"{pairs.kept} of {pairs.drawn} pairs were kept, and a verdict needs {pairs.needed}"
        return Verdict("", f"too few pairs: {kept}{remedy}")
    if anchor_score is None:
        return Verdict("", "no pair has an anchor")
    if anchor_score >= BIND_THEN_READ_FROM:
        return Verdict("bind_then_read")
    return Verdict("direct_retrieval" if anchor_score <= DIRECT_RETRIEVAL_UP_TO else "mixed")


def stored_verdict(evaluation: Row, signature: Row) -> Verdict:
    """From the contents of a trial's two analyses."""
    anchor_score = signature["components"].get("anchor_score")
    return verdict(scores_of(evaluation, "test"), anchor_score, pair_count(signature))
