"""Turns what a generator's `corrupt` returns into pairs."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from atrpp_jax.tasks import generating, sampled_pairs
from atrpp_jax.tasks.base import Task, defines, tokens_of
from atrpp_jax.tasks.examples import Example, PairBatch
from atrpp_jax.tasks.generated_rows import Row, Shape, as_batch, as_row, padded
from atrpp_jax.tasks.sampled import fault


def pair_batch(
    task: Any, entropy: list[int], count: int, split: str, corruption: str, hops: int
) -> PairBatch:
    """`corrupt` and `records` get each example as `generate` gave it, without padding."""
    originals: list[Any] = []
    clean = generating.draw(task, entropy, split, count, originals)
    length = generating.survey(task, split).shape.length
    generating.check_fit(task, clean, split, length)

    corrupted, records = [], []
    with generating.seeded_for(task, [*entropy, 1]) as rng:
        for row, (tokens, targets, *_) in zip(clean, originals, strict=True):
            records.append(_records(task, row, copy.deepcopy(tokens)))
            corrupted.append(_corrupted(task, row, task.corrupt(rng, tokens, targets, corruption)))
    batches = (_scored_alone(task, rows, length) for rows in (clean, corrupted))
    return sampled_pairs.paired(
        task, next(batches), next(batches), padded(records, length, -1), hops
    )


def _corrupted(task: Task, clean: Row, returned: Any) -> Row:
    """None stands for an example that has no such edit. It stays as it is, and makes no pair."""
    time = len(clean.tokens)
    if returned is None:
        return clean._replace(features={"roles": [-1] * time})
    row = as_row(task, "corrupt", returned)
    if len(row.tokens) != time:
        problem = f"its corrupt turns {time} tokens into {len(row.tokens)}"
        raise fault(task, f"{problem}; patching swaps position for position, so keep the length")
    if not defines(task, "role_names"):
        return row._replace(features={"roles": [-1] * time})
    if np.shape(row.features.get("roles", 0)) != (time,):
        remedy = "return {'roles': ...} third from corrupt, with an index for each token"
        raise fault(task, f"it has role_names; {remedy}")
    return row._replace(features={"roles": row.features["roles"]})


def _records(task: Task, row: Row, tokens: Any) -> list[int]:
    time = len(row.tokens)
    if not defines(task, "records"):  # As `Task.records` has it, without a call to JAX.
        marker = tokens_of(task).number_of(task.query_start)
        query = row.tokens.index(marker) if marker is not None and marker in row.tokens else time
        return [*range(query), *[-1] * (time - query)]
    records = np.asarray(task.records(tokens))
    if records.shape != (time,) or records.dtype.kind not in "iu":
        problem = f"its records gives {records.dtype} of shape {records.shape}"
        raise fault(task, f"{problem}; give {time} integers")
    return records.tolist()


def _scored_alone(task: Task, rows: Sequence[Row], length: int) -> Example:
    """The batch with a target for each token, and only those that are scored."""
    batch: Any = as_batch(task, rows, Shape(length, length))
    return batch._replace(
        targets=np.where(batch.scored, batch.targets, -1), supervised=batch.scored
    )
