"""Atomic reads and writes, on a local disk or an object store."""

from __future__ import annotations

import codecs
import contextlib
import io
import json
import math
import os
import tempfile
import uuid
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from atrpp_jax.errors import InputError, bad_value


def absolute(path: str | os.PathLike[str]) -> epath.Path:
    text = os.fspath(path)
    if not is_remote(text):
        return epath.Path(os.path.abspath(os.path.expanduser(text)))
    if not text.startswith("gs://"):
        raise bad_value("path", text, "use a local path, or one that starts with gs://")
    import fsspec.config

    # Other hosts write here too, so a remembered listing would be stale.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    return epath.Path(text)


def is_remote(path: str | os.PathLike[str]) -> bool:
    return "://" in os.fspath(path)


def write_bytes(path: epath.Path, data: bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    if is_remote(path):  # An object appears whole, or not at all.
        path.write_bytes(data)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = _beside(path)
    try:
        with open(temporary, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: epath.Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: epath.Path, value: Any) -> None:
    write_text(path, to_json(value) + "\n")


def read_json(path: epath.Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}); restore it, or remove it") from error


def write_arrays(path: epath.Path, arrays: Mapping[str, Any]) -> None:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, allow_pickle=False, **arrays)
    write_bytes(path, buffer.getvalue())


def read_arrays(path: epath.Path) -> Mapping[str, np.ndarray]:
    try:
        return np.load(io.BytesIO(path.read_bytes()), allow_pickle=False)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} cannot be read ({error}); restore it") from error


def read_users_text(field: str, path: str) -> str:
    """UTF-8 or UTF-16, with or without a byte order mark."""
    file = absolute(path)
    if not file.exists() or file.is_dir():
        raise bad_value(field, path, "no such file; check the path")
    data = file.read_bytes()
    wide = data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return data.decode("utf-16" if wide else "utf-8-sig", errors="replace")


def remove_folder(folder: epath.Path) -> None:
    folder.rmtree(missing_ok=True)


def copy_folder(source: epath.Path, target: epath.Path, last: Sequence[str] = ()) -> None:
    """File by file, and those named in `last` at the end."""
    for path in sorted(
        source.iterdir(), key=lambda path: [path.name == name for name in last][::-1]
    ):
        if path.is_dir():
            copy_folder(path, target / path.name)
        else:
            write_bytes(target / path.name, path.read_bytes())


def publish_folder(source: epath.Path, target: epath.Path, last: Sequence[str]) -> None:
    """On a disk the folder appears at once. On an object store, the files in `last` come last."""
    if is_remote(target):
        copy_folder(source, target, last)
        return
    temporary = _beside(target)
    try:
        copy_folder(source, temporary, last)
        remove_folder(target)
        os.rename(temporary, target)
    finally:
        remove_folder(temporary)


@contextlib.contextmanager
def staged(folder: epath.Path, reading: bool) -> Iterator[epath.Path]:
    """The folder itself if it is local. Otherwise a local copy, fetched before or sent after."""
    if not is_remote(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        local = epath.Path(scratch) / folder.name
        if reading:
            copy_folder(folder, local)
        yield local
        if not reading:
            copy_folder(local, folder)


def _beside(path: epath.Path) -> epath.Path:
    return path.parent / f".{path.name}.{uuid.uuid4().hex[:8]}.partial"


def to_json(value: Any) -> str:
    """Strict JSON, which has no NaN: an undefined number is null."""
    return json.dumps(_plain(value), allow_nan=False)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
