"""Calls a task's `generate`, and works out how far its rows must be padded."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from atrpp_jax.progress import progress_bar
from atrpp_jax.storage import checksum
from atrpp_jax.tasks import parameters
from atrpp_jax.tasks.base import Task, split_named, tokens_of
from atrpp_jax.tasks.examples import DRAW_SIZE
from atrpp_jax.tasks.generated_rows import Row, Shape, as_row, examples_in
from atrpp_jax.tasks.host_seeds import seeded
from atrpp_jax.tasks.sampled import fault

SURVEY_BATCHES = 16
SURVEY_ROWS = SURVEY_BATCHES * DRAW_SIZE

_SURVEY_STREAM = 0x5EED_0001
_TAIL = 16
_MOST_EMPTY_CALLS = 1000
_MANY_ANSWERS = 256  # From this many, logits at every token would cost more than the model does.


class Survey(NamedTuple):
    """What `SURVEY_ROWS` rows of a split show. They have a stream of their own."""

    shape: Shape
    longest: int
    checksums: tuple[str, ...]  # One for each batch.


def seeded_for(
    task: Task, entropy: Sequence[int]
) -> contextlib.AbstractContextManager[np.random.Generator]:
    """Also seeds the generators that the task keeps: in itself, its classes or its module."""
    module = getattr(task.generate, "__globals__", {})
    return seeded(entropy, [module, *map(vars, reversed(type(task).__mro__)), vars(task)])


def one_call(task: Task, rng: np.random.Generator, split: str) -> list[Sequence[Any]]:
    """The examples that one call of `generate` gives, as it gives them."""
    names = _parameters_of(type(task))
    arguments = parameters.field_values(task, names)
    if parameters.SEED in names:
        arguments[parameters.SEED] = int(rng.integers(2**31))
    return examples_in(task, task.generate(rng, split_named(task, split), **arguments))


def draw(
    task: Task, entropy: Sequence[int], split: str, count: int, originals: list[Any] | None = None
) -> list[Row]:
    """Rows that follow from the arguments alone. A copy of each, as given, goes to `originals`."""
    rows: list[Row] = []
    with seeded_for(task, entropy) as rng:
        examples = _endless(task, rng, split)
        while len(rows) < count:
            example, row = next(examples)
            rows.append(row)
            if originals is not None:
                originals.append(copy.deepcopy(example))
    return rows


def check_fit(task: Task, rows: Sequence[Row], split: str, length: int) -> None:
    """Refuses a row that is longer than its split's rows are padded to. None is ever cut."""
    if (longest := max(len(row.tokens) for row in rows)) <= length:
        return
    problem = f"its generate gave a {split} row of {longest} tokens"
    if task.sequence_length(split) is not None:
        raise fault(task, f"{problem}, where its sequence_length is {length}; raise that")
    remedy = "define sequence_length(self, split), with the most that a row can have"
    raise fault(task, f"{problem}, and its first rows led us to expect {length}; {remedy}")


@lru_cache(maxsize=1024)
def survey(task: Task, split: str) -> Survey:
    """Draws rows of the split, to learn their sizes and to know them again."""
    declared = task.sequence_length(split)
    if declared is not None and not (isinstance(declared, int | np.integer) and declared > 0):
        raise fault(task, f"its sequence_length is {declared!r} on {split}; give a whole number")
    lengths, answers, checksums = [], [], []
    with progress_bar(f"{type(task).__name__}, first rows", SURVEY_ROWS, "row") as advance:
        for number in range(SURVEY_BATCHES):
            rows = survey_rows(task, split, number)
            if declared:
                check_fit(task, rows, split, declared)
            lengths += [len(row.tokens) for row in rows]
            answers += [len(row.targets) - row.targets.count(-1) for row in rows]
            checksums.append(checksum_of(rows))
            advance(len(rows))
    length = int(declared or upper_bound(lengths))
    places = max(1, upper_bound(answers) + max(answers) - min(answers))
    is_sparse = tokens_of(task).answers >= _MANY_ANSWERS and 2 * places <= length
    return Survey(Shape(length, places if is_sparse else length), max(lengths), tuple(checksums))


def check_repeats(task: Task, split: str, earlier: Survey) -> None:
    """Draws two batches of a survey again, in the other order, and refuses any difference."""
    for number in (SURVEY_BATCHES - 1, 0):
        if checksum_of(survey_rows(task, split, number)) != earlier.checksums[number]:
            problem = f"its generate gives other {split} rows when it is given the same `rng`"
            remedy = "draw from `rng`, make no unseeded generator, and keep nothing from a call"
            raise fault(task, f"{problem}, so no run could be repeated; {remedy}")


def survey_rows(task: Task, split: str, number: int) -> list[Row]:
    """One batch of the survey. Splits that `generate` treats alike get equal rows."""
    return draw(task, [_SURVEY_STREAM, number], split, DRAW_SIZE)


def checksum_of(rows: Sequence[Row]) -> str:
    """Of all that the rows hold."""
    return checksum(repr(rows).encode())


def upper_bound(sizes: Sequence[int]) -> int:
    """A size that later draws are most unlikely to pass.

    The 16 largest sizes exceed the next one by s on average. If the tail is exponential, each
    further s makes a size e times rarer, so this allows 16 s beyond the largest. Where sizes have a
    limit that is often reached, s is 0.

    >>> upper_bound([4, 6, 8] * 100), upper_bound([4, 6, 8] * 100 + [9, 11])
    (8, 15)
    """
    top = np.sort(sizes)[-_TAIL - 1 :]
    return int(top[-1]) + math.ceil(16 * (top[1:] - top[0]).mean())


_parameters_of: Any = lru_cache(maxsize=256)(parameters.of_generate)


def _endless(task: Task, rng: np.random.Generator, split: str) -> Iterator[tuple[Any, Row]]:
    """Each example beside its row. One without tokens asks for nothing, and is left out."""
    empty_calls = 0
    while empty_calls < _MOST_EMPTY_CALLS:
        examples = one_call(task, rng, split)
        if len(examples) > 1:  # A batch may be sorted, say by label, and only a part of it is used.
            examples = [examples[index] for index in rng.permutation(len(examples))]
        empty_calls += 1
        for example in examples:
            if (row := as_row(task, "generate", example)).tokens:
                empty_calls = 0
                yield example, row
    raise fault(task, f"its generate gives no tokens on {split}; return (tokens, targets)")
