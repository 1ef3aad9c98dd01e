"""Draws clean and corrupted examples in pairs, and replaces those that have no corruption."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

from atrpp_jax.errors import bad_value, choose_from
from atrpp_jax.tasks import base
from atrpp_jax.tasks.base import PairBatch, Task

# The search for pairs ends after this many examples for each pair wanted.
_MAX_EXAMPLES_PER_PAIR = 50


def pair_pages(
    task: Task, split: str, corruption: str, hops: int, seed: int, count: int
) -> Iterator[tuple[PairBatch, float]]:
    """Up to `count` pairs in pages, each with the share of examples so far that had a pair."""
    task.check_split(split)
    if corruption not in task.corruptions:
        raise bad_value("corruption", corruption, choose_from(corruption, task.corruptions))
    if hops not in task.scored_hops:
        raise bad_value("hops", hops, f"choose from {task.scored_hops}")
    waiting: list[PairBatch] = []
    found = seen = given = 0
    while found < count and seen < _MAX_EXAMPLES_PER_PAIR * count:
        waiting.append(_draw(task, split, corruption, hops, seed, seen))
        found, seen = found + len(waiting[-1].stage), seen + base.DRAW_SIZE
        last = found >= count or seen >= _MAX_EXAMPLES_PER_PAIR * count
        while (ready := min(found, count) - given) >= (1 if last else base.DRAW_SIZE):
            pairs, size = base.concatenate(waiting), min(ready, base.DRAW_SIZE)
            waiting, given = [base.select(pairs, slice(size, None))], given + size
            yield base.select(pairs, slice(size)), found / seen


def draw_pairs(
    task: Task, split: str, corruption: str, hops: int, seed: int, count: int
) -> PairBatch:
    pages = [page for page, _ in pair_pages(task, split, corruption, hops, seed, count)]
    if not pages:
        raise bad_value("corruption", corruption, f"no {split} example has one; choose another")
    return base.concatenate(pages)


@lru_cache(maxsize=64)  # Every trial of a sweep meets the same pairs.
def _draw(task: Task, split: str, corruption: str, hops: int, seed: int, start: int) -> PairBatch:
    keys = base.keys_from(seed, f"pairs/{split}/{hops}", start)
    batch = task.pair_batch(keys, split, corruption, hops)
    return base.select(batch, batch.corrupted.valid)
