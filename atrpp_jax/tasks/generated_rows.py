"""Turns what a task's `generate` returns into rows of numbers, and pads those into a batch."""

from __future__ import annotations

import itertools
import reprlib
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from atrpp_jax.tasks.base import Task, tokens_of
from atrpp_jax.tasks.examples import Example
from atrpp_jax.tasks.sampled import FEATURES, fault

_UNASKED = {None: -1, -1: -1, -100: -1}  # PyTorch's cross-entropy ignores -100.
_TARGET_PARTS = ("answers", "scored", "guesses")
_MOST_ROWS_A_CALL = 4096


class Row(NamedTuple):
    """One example without padding. The lists have an item for each token."""

    tokens: list[int]
    targets: list[int]
    scored: list[bool] | None  # None: every target is.
    guesses: list[int] | None
    features: Mapping[str, Any]


class Shape(NamedTuple):
    """What rows are padded to."""

    length: int
    answers: int  # If this is less than `length`, logits are computed only where a row asks.


def examples_in(task: Task, returned: Any) -> list[Sequence[Any]]:
    """What one call of `generate` gave, as a list of examples: it may give a batch of them."""
    _check_is_a_pair(task, "generate", returned)
    tokens = returned[0]
    if not (_is_a_sequence(tokens) and len(tokens) and _is_a_sequence(tokens[0])):
        return [returned]
    count = len(tokens)
    if count > _MOST_ROWS_A_CALL:
        problem = f"its generate gives {count:,} rows a call, and is called anew for each step"
        raise fault(task, f"{problem}; give about as many as train.batch_size")
    if "float" in str(getattr(tokens, "dtype", "")) and np.isin(tokens, (0, 1)).all():
        raise fault(task, "its generate gives tokens that seem one-hot; give their argmax(-1)")

    def by_row(value: Any) -> Sequence[Any]:
        if isinstance(value, Mapping):
            parts = {name: by_row(part) for name, part in value.items()}
            return [{name: part[row] for name, part in parts.items()} for row in range(count)]
        if not _is_a_sequence(value) or len(value) != count:
            problem = f"its generate gives {count} rows of tokens, beside {reprlib.repr(value)}"
            raise fault(task, f"{problem}; give one example, or as many of everything")
        return value

    return list(zip(*map(by_row, returned), strict=True))


def as_row(task: Task, hook: str, example: Any) -> Row:
    """From the tokens, the targets and any features of one example."""
    _check_is_a_pair(task, hook, example)
    token_numbers, target_numbers = _numbers_of(task)
    tokens = _numbered(task, hook, "token", example[0], token_numbers)
    parts = example[1] if isinstance(example[1], dict) else {"answers": example[1]}
    if "answers" not in parts or not all(name in _TARGET_PARTS for name in parts):
        remedy = "give answers, and any of scored and guesses, each with an item for each token"
        raise fault(task, f"its {hook} gives targets with the keys {list(parts)}; {remedy}")

    def by_token(name: str, numbers: Mapping[Any, Any]) -> Any:
        if name not in parts:
            return None
        values = _numbered(task, hook, "target", parts[name], numbers)
        if len(values) == 1 and name != "scored":  # A label for the whole row.
            return ([numbers[None]] * len(tokens) + values)[1:]
        if len(values) != len(tokens):
            remedy = "give one for each token, with None where nothing is asked, or one in all"
            counts = f"{len(tokens)} tokens and {len(values)} targets"
            raise fault(task, f"its {hook} gives {counts}; {remedy}")
        return values

    features = _features(task, hook, example[2]) if len(example) == 3 else {}
    scored = by_token("scored", {True: True, False: False, None: False})
    targets, guesses = by_token("answers", target_numbers), by_token("guesses", target_numbers)
    return Row(tokens, targets, scored, guesses, features)


def as_batch(task: Task, rows: Sequence[Row], shape: Shape) -> Example:
    """Pads each row at its end, where a causal model cannot see it. Nothing there is asked."""
    lengths = np.array([len(row.tokens) for row in rows], np.int32)
    tokens = padded([row.tokens for row in rows], shape.length, 0)
    targets = padded([row.targets for row in rows], shape.length, -1)
    positions = np.broadcast_to(np.arange(shape.length, dtype=np.int32), tokens.shape)
    scored = targets >= 0
    if any(row.scored is not None for row in rows):
        chosen = [row.scored or [True] * len(row.tokens) for row in rows]
        scored &= padded(chosen, shape.length, 0) > 0
    hidden: dict[str, Any] = {FEATURES: _stacked_features(task, rows, shape.length)}
    if any(row.guesses is not None for row in rows):
        hidden["guesses"] = padded([row.guesses or () for row in rows], shape.length, -1)
    valid = np.ones(len(rows), bool)
    batch = Example(tokens, lengths, positions, targets, targets >= 0, scored, valid, hidden)  # type: ignore[arg-type]
    return batch if shape.answers == shape.length else _answers_alone(task, batch, shape.answers)


def padded(rows: Sequence[Sequence[int]], length: int, fill: int) -> Int[np.ndarray, "rows length"]:
    """The rows one below the other. None may be longer than `length`.

    >>> padded([[1, 2], [3]], 3, -1).tolist()
    [[1, 2, -1], [3, -1, -1]]
    """
    array = np.full((len(rows), length), fill, np.int32)
    is_real = np.arange(length) < np.array([len(row) for row in rows])[:, None]
    array[is_real] = np.fromiter(itertools.chain.from_iterable(rows), np.int32)
    return array


def _answers_alone(task: Task, batch: Any, count: int) -> Example:
    """With `count` places for answers, and not one for each token. Those that ask come first."""
    if (most := batch.supervised.sum(-1).max()) > count:
        problem = f"its generate gave a row with {most} targets, where there is room for {count}"
        raise fault(task, f"{problem}; make the number of targets vary less between rows")
    order = np.argsort(~batch.supervised, -1, kind="stable")[:, :count].astype(np.int32)

    def chosen(array: np.ndarray) -> np.ndarray:
        return np.take_along_axis(array, order, -1)

    features = {
        name: chosen(value) if name in task.breakdown and value.ndim == 2 else value
        for name, value in batch.hidden[FEATURES].items()
    }
    guesses = {"guesses": chosen(batch.hidden["guesses"])} if "guesses" in batch.hidden else {}
    return batch._replace(
        positions=order * chosen(batch.supervised),
        targets=chosen(batch.targets),
        supervised=chosen(batch.supervised),
        scored=chosen(batch.scored),
        hidden={FEATURES: features, **guesses},
    )


def _check_is_a_pair(task: Task, hook: str, returned: Any) -> None:
    if not isinstance(returned, tuple | list) or len(returned) not in (2, 3):
        raise fault(task, f"its {hook} gives {reprlib.repr(returned)}; return (tokens, targets)")


def _is_a_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


@lru_cache(maxsize=64)
def _numbers_of(task: Task) -> tuple[dict[Any, int], dict[Any, int]]:
    """The number for each way to write a token, and for each way to write a target."""
    vocabulary = tokens_of(task)
    names = list(vocabulary.names)

    def table(count: int) -> dict[Any, int]:
        return {key: number for number, name in enumerate(names[:count]) for key in (name, number)}

    return table(len(names)), table(vocabulary.answers) | _UNASKED


def _numbered(task: Task, hook: str, kind: str, given: Any, numbers: Mapping[Any, Any]) -> Any:
    items = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(items, str) and items not in numbers:
        items = items.split() if " " in items and " " not in numbers else list(items)
    elif not isinstance(items, list | tuple | range):
        items = [items]
    try:
        return list(map(numbers.__getitem__, items))
    except (KeyError, TypeError):
        return [_number(task, hook, kind, item, numbers) for item in items]


def _number(task: Task, hook: str, kind: str, item: Any, numbers: Mapping[Any, Any]) -> Any:
    item = item.tolist() if hasattr(item, "tolist") else item  # An array of one number.
    if isinstance(item, str | int | float | None) and item in numbers:
        return numbers[item]
    last = max(numbers.values())
    remedy = f"add it to the vocabulary, or give a name from there or a number from 0 to {last}"
    unasked = ", or None where nothing is asked" if None in numbers else ""
    raise fault(task, f"its {hook} gave the {kind} {reprlib.repr(item)}; {remedy}{unasked}")


def _features(task: Task, hook: str, given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping) or not all(str(name).isidentifier() for name in given):
        raise fault(task, f"a third value from its {hook} must be a dictionary of named integers")
    arrays = {name: np.asarray(value) for name, value in given.items()}
    for name, array in arrays.items():
        if array.ndim > 1 or (array.size and array.dtype.kind not in "biu"):
            problem = f"its {hook} gives the feature {name}={reprlib.repr(given[name])}"
            raise fault(task, f"{problem}; give an integer, or a list of them")
    return {name: array.tolist() for name, array in arrays.items()}


def _stacked_features(task: Task, rows: Sequence[Row], length: int) -> dict[str, np.ndarray]:
    """A list is padded with -1 to the length of the tokens."""
    stacked = {}
    for name in dict.fromkeys(name for row in rows for name in row.features):
        values: Any = [row.features.get(name) for row in rows]
        if all(isinstance(value, int) for value in values):
            stacked[name] = np.array(values, np.int32)
            continue
        for row, value in zip(rows, values, strict=True):
            fewest = len(row.tokens) if name in task.breakdown else 0
            if not isinstance(value, list) or not fewest <= len(value) <= len(row.tokens):
                remedy = "give every example one integer, or every example one for each token"
                raise fault(task, f"its feature {name} is {reprlib.repr(value)}; {remedy}")
        stacked[name] = padded(values, length, -1)
    return stacked
