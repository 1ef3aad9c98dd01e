"""Reads flip-flop rows in the public data set's format: `w1i0r1`, one row on each line."""

from __future__ import annotations

import re

import numpy as np
from jaxtyping import Int

from atrpp_jax import storage
from atrpp_jax.errors import InputError, bad_value

INSTRUCTIONS = "wri"
WRITE, READ, IGNORE = range(3)

_PAIR = re.compile(r"([wri])\s*([0-9]{1,9})\s*")


def read_rows(
    path: str, values: int
) -> tuple[Int[np.ndarray, "rows pairs"], Int[np.ndarray, "rows pairs"], Int[np.ndarray, " rows"]]:
    """Instructions and values, padded with ignores, and the pairs in each row."""
    rows = []
    for number, line in enumerate(
        re.split(r"\r\n?|\n", storage.read_users_text("eval.file", path)), 1
    ):
        if text := line.strip().lower():
            try:
                rows.append(np.array(_parse(text, values), np.int16))
            except ValueError as problem:
                raise InputError(f"eval.file={path!r}, line {number}: {problem}") from None
    if not rows:
        raise bad_value("eval.file", path, "it has no rows; write one such as w1i0r1 on each line")
    padded = np.tile(np.array([IGNORE, 0], np.int16), (len(rows), max(map(len, rows)), 1))
    for row, pairs in zip(padded, rows, strict=True):
        row[: len(pairs)] = pairs
    return padded[..., 0], padded[..., 1], np.array([len(row) for row in rows], np.int32)


def _parse(text: str, values: int) -> list[tuple[int, int]]:
    pairs: list[tuple[int, int]] = []
    at, stored = 0, None
    while at < len(text):
        where, match = f"pair {len(pairs) + 1}", _PAIR.match(text, at)
        if not match:
            raise ValueError(f"{where} starts {text[at : at + 6]!r}; write w, r or i, then a value")
        instruction, value, at = INSTRUCTIONS.index(match[1]), int(match[2]), match.end()
        if value >= values or match[2] != str(value):
            raise ValueError(
                f"{where} has the value {match[2]}; use 0 to {values - 1}, or raise task.values"
            )
        if stored is None and instruction != WRITE:
            raise ValueError(f"the row starts with {match[1]!r}; start it with w")
        if instruction == READ and value != stored:
            raise ValueError(f"{where} reads {value}, but the last write was {stored}; repeat that")
        stored = value if instruction == WRITE else stored
        pairs.append((instruction, value))
    if pairs[-1][0] != READ:
        raise ValueError(f"the row ends with {INSTRUCTIONS[pairs[-1][0]]!r}; end it with a read")
    return pairs
