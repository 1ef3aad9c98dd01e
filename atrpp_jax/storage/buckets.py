"""Requests to Google Cloud Storage, through gcsfs.

`epath` would go through TensorFlow wherever that is installed, as on Colab, and its errors differ.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from etils import epath

from atrpp_jax.errors import InputError, bad_value

Answer = TypeVar("Answer")

_UPLOAD_TRIES = 5

_LOG_IN = (
    "run `gcloud auth application-default login`, or on Colab google.colab.auth.authenticate_user()"
)


class AccessError(InputError, PermissionError):
    """The bucket does not let this user in."""


class OutageError(OSError):
    """The bucket gave no answer, however often it was asked."""


@cache
def client() -> Any:
    """It remembers no listing, since other hosts write to the bucket too."""
    from gcsfs.core import GCSFileSystem  # Slow to import.

    credentials = {"token": "anon"} if _is_emulated() else {}
    return GCSFileSystem(use_listings_cache=False, **credentials)


def check_credentials(path: epath.Path) -> None:
    """Refuses a user who has none. gcsfs would go on without a word, as an anonymous one."""
    if not _is_emulated() and _is_anonymous():
        raise bad_value("workdir", str(path), f"no Google credentials were found; {_LOG_IN}")


def status(path: epath.Path) -> tuple[bool, int]:
    """Whether it is a folder, and its size. Raises a FileNotFoundError if there is nothing."""
    found = _request(path, client().info)
    return found["type"] == "directory", found["size"]


def names_in(folder: epath.Path) -> list[str]:
    """The names of the folder's entries, or none if there is no such folder."""
    try:
        keys = _request(folder, lambda name: client().ls(name, detail=False))
    except FileNotFoundError:
        return []
    # A file lists as itself, and so does the empty object that some tools make for a folder.
    itself = os.fspath(folder).removeprefix("gs://")
    return list({os.path.basename(key.rstrip("/")) for key in keys if key.rstrip("/") != itself})


def read(path: epath.Path) -> bytes:
    """The whole object."""
    return _request(path, client().cat_file)


def write(path: epath.Path, data: bytes) -> None:
    """An object appears whole, or not at all."""

    def upload(name: str) -> None:
        # `pipe_file` sends a multipart body, in which a last byte of CR can pass for a line end.
        with client().open(name, "wb") as file:
            file.write(data)

    # An upload whose answer was cut off has ended, and is then "not found", as a bucket can be.
    # gcsfs repeats requests within an upload, but never starts a new one.
    for _ in range(_UPLOAD_TRIES):
        with contextlib.suppress(FileNotFoundError):
            return _request(path, upload)
    bucket = os.fspath(path).removeprefix("gs://").partition("/")[0]
    try:
        status(epath.Path(f"gs://{bucket}"))
    except FileNotFoundError:
        raise bad_value("path", str(path), "there is no such bucket; check its name") from None
    raise OutageError(f"the storage failed at {path} (it lost {_UPLOAD_TRIES} uploads in a row)")


def remove(path: epath.Path) -> None:
    """Removes the object, unless it is gone already."""
    with contextlib.suppress(FileNotFoundError):
        _request(path, client().rm_file)


def remove_folder(folder: epath.Path) -> None:
    """Removes every object below the folder."""
    for key in _request(folder, client().find):
        remove(epath.Path(f"gs://{key}"))


def _request(path: epath.Path, call: Callable[[str], Answer]) -> Answer:
    """Raises a FileNotFoundError only if the bucket says so, and any other failure as one line.

    gcsfs has by then tried six times, over half a minute, after a lost connection or the statuses
    408, 429 and 500 to 504. Most of its errors are no OSError.
    """
    try:
        return call(os.fspath(path))
    except FileNotFoundError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        if getattr(error, "code", None) == 401 or str(error).startswith("Forbidden"):
            raise _refusal(path, cause) from error
        raise OutageError(f"the storage failed at {path} ({cause})") from error


def _refusal(path: epath.Path, cause: str) -> AccessError:
    if _is_anonymous():
        return AccessError(f"path={str(path)!r}: no Google credentials were found; {_LOG_IN}")
    remedy = "get the role Storage Object User on the bucket, or log in again"
    return AccessError(f"path={str(path)!r}: access was refused ({cause}); {remedy}")


def _is_anonymous() -> bool:
    return client().credentials.credentials is None


def _is_emulated() -> bool:
    return bool(os.environ.get("STORAGE_EMULATOR_HOST"))
