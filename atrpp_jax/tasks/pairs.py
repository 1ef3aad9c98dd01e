"""Draws clean and corrupted examples in pairs, and replaces those that have no corruption."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

from atrpp_jax.errors import bad_value, choose_from
from atrpp_jax.tasks.built import BuiltTask
from atrpp_jax.tasks.examples import DRAW_SIZE, PairBatch, concatenate, keys_from, select

# The search for pairs ends after this many examples for each pair wanted.
_MAX_EXAMPLES_PER_PAIR = 50


def pair_pages(
    task: BuiltTask, split: str, corruption: str, hops: int, seed: int, count: int
) -> Iterator[tuple[PairBatch, float]]:
    """Up to `count` pairs in pages, each with the share of examples so far that had a pair."""
    task.check_split(split)
    if corruption not in task.corruptions:
        raise bad_value("corruption", corruption, choose_from(corruption, task.corruptions))
    if hops not in task.scored_hops:
        raise bad_value("hops", hops, f"choose from {task.scored_hops}")
    waiting: list[PairBatch] = []
    found = seen = given = 0
    is_done = count == 0
    while not is_done:
        waiting.append(_draw(task, split, corruption, hops, seed, seen))
        found += len(waiting[-1].stage)
        seen += DRAW_SIZE
        is_done = found >= count or seen >= _MAX_EXAMPLES_PER_PAIR * count
        smallest_page = 1 if is_done else DRAW_SIZE
        while (ready := min(found, count) - given) >= smallest_page:
            pairs, size = concatenate(waiting), min(ready, DRAW_SIZE)
            waiting = [select(pairs, slice(size, None))]
            given += size
            yield select(pairs, slice(size)), found / seen


def draw_pairs(
    task: BuiltTask, split: str, corruption: str, hops: int, seed: int, count: int
) -> PairBatch:
    """Up to `count` pairs as one batch. It refuses a corruption that no example has."""
    pages = [page for page, _ in pair_pages(task, split, corruption, hops, seed, count)]
    if not pages:
        raise bad_value("corruption", corruption, f"no {split} example has one; choose another")
    return concatenate(pages)


def pair_attempts(
    task: BuiltTask, split: str, corruption: str, hops: int, seed: int, count: int
) -> Iterator[PairBatch]:
    """Batch after batch of pairs, for as long as a search for `count` of them may go on."""
    for start in range(0, _MAX_EXAMPLES_PER_PAIR * count, DRAW_SIZE):
        yield _draw(task, split, corruption, hops, seed, start)


@lru_cache(maxsize=64)  # Every trial of a sweep meets the same pairs.
def _draw(
    task: BuiltTask, split: str, corruption: str, hops: int, seed: int, start: int
) -> PairBatch:
    keys = keys_from(seed, f"pairs/{split}/{hops}", start)
    batch = task.pair_batch(keys, split, corruption, hops)
    return select(batch, batch.corrupted.valid)
