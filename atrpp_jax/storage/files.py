"""Whole files and folders. A write is atomic, and a failed request is never taken for an answer."""

from __future__ import annotations

import os
import stat
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from etils import epath

from atrpp_jax.errors import bad_value
from atrpp_jax.storage import buckets

Answer = TypeVar("Answer")

MAX_USERS_FILE_BYTES = 2**28
_REQUESTS_AT_ONCE = 32
_ENCODINGS = ["utf-8", "windows-1252", "latin-1"]  # The last fits any bytes, so none is guessed.


class _Status(NamedTuple):
    is_directory: bool
    length: int


def absolute(path: str | os.PathLike[str]) -> epath.Path:
    """The path in a form that does not depend on the current folder. It is local or `gs://`."""
    text = os.fspath(path)
    if not is_remote(text):
        return epath.Path(os.path.abspath(os.path.expanduser(text)))
    if not text.startswith("gs://"):
        raise bad_value("path", text, "use a local path, or one that starts with gs://")
    return epath.Path(text)


def is_remote(path: str | os.PathLike[str]) -> bool:
    """Whether the path is on an object store, which can neither rename nor append."""
    return "://" in os.fspath(path)


def exists(path: epath.Path) -> bool:
    """Whether a file or folder is there. Unlike `Path.exists`, it raises if the storage fails."""
    return _status(path) is not None


def is_folder(path: epath.Path) -> bool:
    """Whether the path is a folder. Unlike `Path.is_dir`, it raises if the storage fails."""
    status = _status(path)
    return status is not None and status.is_directory


def list_folder(folder: epath.Path) -> list[epath.Path]:
    """The folder's entries in order, or none if there is no such folder."""
    if is_remote(folder):
        return sorted(folder / name for name in buckets.names_in(folder))
    return sorted(folder.iterdir()) if is_folder(folder) else []


def for_each(read: Callable[[epath.Path], Answer], paths: Sequence[epath.Path]) -> list[Answer]:
    """`read(path)` for each path. An object store is slow to answer, so it gets many at once."""
    if not any(map(is_remote, paths)):
        return [read(path) for path in paths]
    pool = ThreadPoolExecutor(_REQUESTS_AT_ONCE)
    try:
        return list(pool.map(read, paths))
    finally:
        pool.shutdown(cancel_futures=True)


def check_credentials(workdir: epath.Path) -> None:
    """Refuses a bucket to a user who is not logged in. It asks the bucket nothing."""
    if is_remote(workdir):
        buckets.check_credentials(workdir)


def read_bytes(path: epath.Path) -> bytes:
    """The contents of the whole file."""
    return buckets.read(path) if is_remote(path) else path.read_bytes()


def write_bytes(path: epath.Path, data: bytes) -> None:
    """Writes a file atomically: readers see the old file or the new one, never a part."""
    if is_remote(path):
        buckets.write(path, data)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = _temporary_beside(path)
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
    """Writes a text file as UTF-8, atomically."""
    write_bytes(path, text.encode())


def read_users_text(field: str, path: str) -> str:
    """The text of a file that the setting `field` names, as Excel, an editor or a shell saved it.

    It is in the encoding that its byte order mark names, or the first of `_ENCODINGS` that fits.
    """
    from bs4 import UnicodeDammit  # Slow to import.

    file = absolute(path)
    status = _status(file)
    if status is None or status.is_directory:
        raise bad_value(field, path, "no such file; check the path")
    if status.length > MAX_USERS_FILE_BYTES:
        remedy = f"it is past the limit of {MAX_USERS_FILE_BYTES >> 20} MB; give a part of it"
        raise bad_value(field, path, remedy)
    text = UnicodeDammit(read_bytes(file), user_encodings=_ENCODINGS).unicode_markup
    if text is None or "\0" in text:
        problem = "it is a workbook, an archive or damaged UTF-16; save it as UTF-8 text or CSV"
        raise bad_value(field, path, problem)
    return text


def remove_file(path: epath.Path) -> None:
    """Removes a file. Does nothing if it is gone already."""
    if is_remote(path):
        buckets.remove(path)
    else:
        path.unlink(missing_ok=True)


def remove_folder(folder: epath.Path) -> None:
    """Removes a folder with all that it holds. Does nothing if it is gone already."""
    if is_remote(folder):
        buckets.remove_folder(folder)
    else:
        folder.rmtree(missing_ok=True)


def read_folder(folder: epath.Path) -> dict[str, bytes]:
    """The contents of every file below the folder, by its path from there."""
    files: dict[str, bytes] = {}
    for path in list_folder(folder):
        if is_folder(path):
            files |= {f"{path.name}/{name}": data for name, data in read_folder(path).items()}
        else:
            files[path.name] = read_bytes(path)
    return files


def write_folder(folder: epath.Path, files: Mapping[str, bytes]) -> None:
    """Writes files below the folder in the order given, each at its path from there."""
    for name, data in files.items():
        write_bytes(folder / name, data)


def publish_folder(source: epath.Path, target: epath.Path, last: Sequence[str]) -> None:
    """Copies a folder so that a reader can tell when it is whole.

    On a disk the folder appears at once. On an object store, the files in `last` come last.
    """
    if is_remote(target):
        _copy_folder(source, target, last)
        return
    temporary = _temporary_beside(target)
    try:
        _copy_folder(source, temporary, last)
        remove_folder(target)
        os.rename(temporary, target)
    finally:
        remove_folder(temporary)


def _copy_folder(source: epath.Path, target: epath.Path, last: Sequence[str] = ()) -> None:
    paths = [path for path in list_folder(source) if path.name not in last]
    paths += [source / name for name in last]
    for path in paths:
        if is_folder(path):
            _copy_folder(path, target / path.name)
        else:
            write_bytes(target / path.name, read_bytes(path))


def _status(path: epath.Path) -> _Status | None:
    try:
        if is_remote(path):
            return _Status(*buckets.status(path))
        local = os.stat(path)  # That of epath fails if the file's owner has no name here.
        return _Status(stat.S_ISDIR(local.st_mode), local.st_size)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _temporary_beside(path: epath.Path) -> epath.Path:
    return path.parent / f".{path.name}.{uuid.uuid4().hex[:8]}.partial"
