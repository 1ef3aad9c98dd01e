"""JSON records and NumPy arrays, with checksums."""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath

from atrpp_jax.errors import InputError
from atrpp_jax.storage import files

# Far more than any of our files has, and far less than Python's limit on recursion.
_DEEPEST_JSON = 100


class DamageError(InputError):
    """A stored file is not what was written."""

    def __init__(
        self, path: epath.Path, problem: str, remedy: str = "restore it, or remove it and run again"
    ) -> None:
        self.finding = f"{path} is damaged ({problem})"
        self._parts = path, problem, remedy
        super().__init__(f"{self.finding}; {remedy}")

    def __reduce__(self) -> tuple[Any, ...]:
        """Lets pickle rebuild the error, so that it can come back from a pool of processes."""
        return type(self), self._parts


def checksum(data: bytes) -> str:
    """The first 16 hexadecimal digits of the data's SHA-256."""
    return hashlib.sha256(data).hexdigest()[:16]


def fingerprint(values: Any) -> str:
    """A short hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]


def to_json(value: Any) -> str:
    """The value as strict JSON, which has no NaN: an undefined number is null."""
    return json.dumps(_plain(value), allow_nan=False)


def parse_json(text: str | bytes) -> Any:
    """As `json.loads`, but JSON that is nested too deeply is a `json.JSONDecodeError` too."""
    with contextlib.suppress(RecursionError):
        value = json.loads(text)
        if not _is_too_deep(value):
            return value
    raise json.JSONDecodeError(f"Nested over {_DEEPEST_JSON} deep", doc="", pos=0)


def write_json(path: epath.Path, value: Any) -> None:
    """Writes a value as JSON with no checksum, for files that people may edit."""
    files.write_text(path, to_json(value) + "\n")


def write_record(path: epath.Path, record: Mapping[str, Any]) -> None:
    """Writes a mapping as a JSON object, which gains the key `checksum`."""
    values = _plain(record)
    write_json(path, {**values, "checksum": checksum_of_values(values)})


def read_record(path: epath.Path) -> dict[str, Any]:
    """The record in a JSON file, less its checksum. Raises a `DamageError` if they disagree."""
    return parse_record(path, files.read_bytes(path))


def parse_record(path: epath.Path, data: bytes, checked: bool = False) -> dict[str, Any]:
    """The record in a file's data. With `checked`, one without a checksum is damaged."""
    try:
        record = parse_json(data)
    except ValueError as error:
        raise DamageError(path, f"it is not JSON: {error}") from error
    if not isinstance(record, dict):
        raise DamageError(path, "it is not a JSON object")
    if checked or "checksum" in record:
        stored_checksum = record.pop("checksum", None)
        if stored_checksum != checksum_of_values(record):
            raise DamageError(path, "it does not match its checksum")
    return record


def write_arrays(path: epath.Path, arrays: Mapping[str, Any]) -> str:
    """Writes an npz file, and returns its checksum."""
    buffer = io.BytesIO()
    # Before NumPy 2.2, an option such as `allow_pickle` would be stored as one more array.
    np.savez_compressed(buffer, **arrays)
    files.write_bytes(path, buffer.getvalue())
    return checksum(buffer.getvalue())


def read_arrays(path: epath.Path, expected: str | None, prefix: str = "") -> dict[str, np.ndarray]:
    """The arrays whose names start with `prefix`. `expected` is the file's checksum, if known."""
    try:
        data = files.read_bytes(path)
    except FileNotFoundError as error:
        raise DamageError(path, "it is missing", "restore it, or run again") from error
    if expected and checksum(data) != expected:
        raise DamageError(path, "it does not match its checksum")
    try:
        archive = np.load(io.BytesIO(data), allow_pickle=False)
        return {name: archive[name] for name in archive if name.startswith(prefix)}
    except Exception as error:  # zipfile, zlib and NumPy each have their own.
        raise DamageError(path, f"it is no npz file: {type(error).__name__}") from error


def _is_too_deep(value: Any) -> bool:
    """Whether it has more than `_DEEPEST_JSON` lists and objects, one inside the other."""
    level = [value]
    for _ in range(_DEEPEST_JSON + 1):
        containers = [item for item in level if type(item) in (list, dict)]
        if not containers:
            return False
        level = []
        for container in containers:
            level += container.values() if type(container) is dict else container
    return True


def checksum_of_values(values: Mapping[str, Any]) -> str:
    """A checksum that does not depend on the file's layout, which an editor or git may change."""
    return checksum(json.dumps(values, sort_keys=True).encode())


def _plain(value: Any) -> Any:
    """The value in the types that JSON has, with None for NaN and infinity."""
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
