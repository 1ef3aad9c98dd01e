"""Reads the rows of `atrpp data sample`, to which an outside model has added its answers."""

from __future__ import annotations

import dataclasses
import io
import math
import re
from typing import Any

from atrpp_jax import storage
from atrpp_jax.errors import bad_value

Answers = tuple[str | None, ...]

_FORM = 'give one JSON object a line, with "tokens" and "predictions"'


@dataclasses.dataclass(frozen=True)
class Line:
    """One row of a file. Each tuple has an entry for each token.

    Its `repr` names a trial, so it leaves out the fields that change no score.
    """

    tokens: tuple[str, ...]
    predictions: Answers
    targets: Answers | None = dataclasses.field(repr=False)  # None if the file has dropped them.
    count: int | None = dataclasses.field(repr=False)  # How many rows `data sample` printed.
    place: str = dataclasses.field(repr=False)  # Its file and line, for messages.


def read_lines(path: str) -> list[Line]:
    """JSON Lines, each with `tokens` and `predictions`."""
    # `str.splitlines` would also break at characters that JSON allows inside a string.
    texts = io.StringIO(storage.read_users_text("predictions", path), newline=None)
    lines = [
        _parsed(text, f"{path}, line {number}")
        for number, text in enumerate(texts, 1)
        if text.strip()
    ]
    if not lines:
        raise bad_value("predictions", path, "it is empty; add predictions to rows of data sample")
    return lines


def _parsed(text: str, place: str) -> Line:
    try:
        row = storage.parse_json(text)
    except ValueError as error:
        cause = getattr(error, "msg", "a number is too long")
        raise bad_value(
            "predictions", place, f"that line alone is not JSON ({cause}); {_FORM}"
        ) from None
    if not isinstance(row, dict) or not {"tokens", "predictions"} <= row.keys():
        raise bad_value("predictions", place, _FORM)
    count = _name(row.get("sample_size")) or ""
    return Line(
        tokens=tuple(map(str, _names(row, "tokens", place))),
        predictions=_names(row, "predictions", place),
        targets=None if row.get("targets") is None else _names(row, "targets", place),
        count=int(count) if re.fullmatch("[0-9]{1,12}", count) else None,
        place=place,
    )


def _names(row: dict[str, Any], field: str, place: str) -> Answers:
    values = row[field]
    is_flat = isinstance(values, list) and not any(isinstance(x, list | dict) for x in values)
    if not is_flat or len(values) != len(row["tokens"]):
        remedy = f'"{field}" must be a list with a name or null for each token, as in data sample'
        raise bad_value("predictions", place, remedy)
    return tuple(map(_name, values))


def _name(value: Any) -> str | None:
    if isinstance(value, float) and math.isnan(value):  # pandas makes NaN of a gap,
        return None
    if isinstance(value, float) and value.is_integer():  # and 1.0 of a 1 beside it.
        value = int(value)
    return None if value is None else str(value).strip()
