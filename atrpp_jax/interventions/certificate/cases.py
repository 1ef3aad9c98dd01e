"""The pairs that a certificate is measured on. Their documents all have one length.

A carry can be taken only where a whole batch is cut, and each cut is a compilation of its own.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
from jaxtyping import Int

from atrpp_jax.interventions.certificate.scores import Subsets
from atrpp_jax.tasks.built import BuiltTask
from atrpp_jax.tasks.examples import DRAW_SIZE, PairBatch, concatenate, select
from atrpp_jax.tasks.pairs import pair_attempts


@lru_cache(maxsize=64)
def document_length(task: BuiltTask, seed: int) -> int:
    """The commonest among the longer half of the test documents. 0 if there are no pairs."""
    for corruption in task.document_corruptions:
        lengths = np.empty(0, int)
        for batch in pair_attempts(task, "test", corruption, task.scored_hops[-1], seed, DRAW_SIZE):
            found = _lengths(batch)
            lengths = np.concatenate([lengths, found[found > 0]])
            if len(lengths) >= DRAW_SIZE:
                break
        if len(lengths):
            counts = np.bincount(lengths[lengths >= np.median(lengths)])
            return int(np.flatnonzero(counts == counts.max())[-1])
    return 0


@lru_cache(maxsize=64)  # Every trial of a sweep meets the same pairs.
def draw(task: BuiltTask, corruption: str, hops: int, seed: int, count: int) -> PairBatch | None:
    """Up to `count` test pairs of that length, without the padding after their last answer."""
    kept = []
    for batch in pair_attempts(task, "test", corruption, hops, seed, count):
        kept.append(select(batch, _lengths(batch) == document_length(task, seed)))
        if sum(len(part.stage) for part in kept) >= count:
            break
    pairs = select(concatenate(kept), slice(count))
    if not len(pairs.stage):
        return None
    end = pairs.clean.positions.max() + 1
    return PairBatch(
        pairs.clean._replace(tokens=pairs.clean.tokens[:, :end]),
        pairs.corrupted._replace(tokens=pairs.corrupted.tokens[:, :end]),
        pairs.records[:, :end],
        pairs.roles[:, :end],
        pairs.stage,
    )


def subsets(task: BuiltTask, batch: PairBatch) -> Subsets:
    """All the pairs, and the subsets in which the task says that the algorithm may differ."""
    groups, count = task.details.certified_by, len(batch.stage)
    named: dict[str, Any] = {
        subset.value if subset.value[0].isalpha() else f"{subset.group} {subset.value}": members
        for subset in (task.subsets(batch.clean, "test") if groups else ())
        if subset.group in groups
        and (members := np.reshape(subset.members, (count, -1)).any(-1)).any()
    }
    return {"": np.ones(count, bool), **(named if len(named) > 1 else {})}


def _lengths(batch: PairBatch) -> Int[np.ndarray, " pairs"]:
    """Each document's tokens, or 0 if the edit reaches into the query."""
    lengths = (batch.records < 0).argmax(-1)
    position = np.arange(batch.records.shape[1])
    in_query = (position >= lengths[:, None]) & (position <= batch.clean.positions)
    edited = batch.clean.tokens != batch.corrupted.tokens
    return np.where(in_query.any(-1) & ~(edited & in_query).any(-1), lengths, 0)
