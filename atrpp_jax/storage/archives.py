"""Workdirs in a zip or tar archive, as people upload them or download them from Drive."""

from __future__ import annotations

import atexit
import lzma
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from pathlib import Path

from etils import epath

from atrpp_jax.errors import bad_value
from atrpp_jax.storage import files, workdir

_ENDINGS = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_ZIP_ENCRYPTED_FLAG = 0x1
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, zlib.error, EOFError)


class _UnreadableError(Exception):
    """An archive cannot be read. The message gives the cause and the remedy."""


def is_archive(path: epath.Path) -> bool:
    """Whether the path names a file with an archive's ending."""
    return path.name.lower().endswith(_ENDINGS) and not files.is_folder(path)


def workdirs_at(path: epath.Path) -> list[epath.Path]:
    """The path itself, or if it is an archive the workdirs at any depth in it.

    Those are unpacked into a temporary folder, which lasts as long as this process.
    """
    if not is_archive(path):
        return [path]
    if not files.exists(path):
        raise bad_value("workdir", str(path), "no such file; check the path")
    scratch = Path(tempfile.mkdtemp(prefix="atrpp-"))
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    archive, unpacked = Path(path), scratch / "unpacked"
    if files.is_remote(path):
        archive = scratch / path.name
        archive.write_bytes(files.read_bytes(path))
    unpack = _unzip if archive.suffix.lower() == ".zip" else _untar
    try:
        unpack(archive, unpacked)
    except _UnreadableError as error:
        raise bad_value("workdir", str(path), str(error)) from error
    except (*_DAMAGE, OSError) as error:
        if getattr(error, "errno", None):  # The disk failed. gzip and bz2 give no such number.
            raise
        remedy = "it is damaged or cut short; let any upload end, or make the archive again"
        raise bad_value("workdir", str(path), remedy) from error

    records = unpacked.rglob(f"{workdir.TRIALS_FOLDER}/*/{workdir.TRIAL_FILE}")
    found = {record.parents[2] for record in records}
    references = {folder / workdir.REFERENCES_FOLDER for folder in found}
    if not found:
        remedy = f"it holds no workdir; pack a folder that has {workdir.TRIALS_FOLDER}/ in it"
        raise bad_value("workdir", str(path), remedy)
    return [epath.Path(folder) for folder in sorted(found - references)]


def _unzip(archive: Path, folder: Path) -> None:
    """It writes nothing outside the folder, whatever the names in the archive are."""
    try:
        with zipfile.ZipFile(archive) as zipped:
            if any(member.flag_bits & _ZIP_ENCRYPTED_FLAG for member in zipped.infolist()):
                raise _UnreadableError("it needs a password; unpack it, and name that folder")
            zipped.extractall(folder)
    except NotImplementedError as error:  # Such as Deflate64, which Windows uses for large files.
        problem = f"Python cannot unpack it ({error})"
        raise _UnreadableError(f"{problem}; unpack it, and name that folder") from error


def _untar(archive: Path, folder: Path) -> None:
    """It writes nothing outside the folder, whatever the names in the archive are."""
    with tarfile.open(archive) as tarred:
        try:
            tarred.extractall(folder, filter="data")
        except tarfile.FilterError as error:
            problem = f"{error.tarinfo.name!r} in it is a device, or leads out of the archive"
            remedy = "pack it with `tar --dereference`, or unpack it and name that folder"
            raise _UnreadableError(f"{problem}; {remedy}") from error
        # tarfile takes a cut or damaged header for the end. The true end is a block of zeros.
        # Reading to the last byte also has a compressed archive checked against its checksum.
        tarred.fileobj.seek(tarred.offset)
        ending = tarred.fileobj.read(-1)
        if len(ending) < tarfile.BLOCKSIZE or any(ending):
            raise tarfile.ReadError("it does not end after its last member")
