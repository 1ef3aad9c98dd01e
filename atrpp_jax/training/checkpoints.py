"""Orbax checkpoints of host arrays, so that any number of devices and hosts can resume them.

Orbax does not notice a flipped bit, so each of its files gets a checksum. They are read through
`storage` before Orbax sees them, which tells a failed read from damage.
"""

from __future__ import annotations

import contextlib
import errno
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from atrpp_jax import storage
from atrpp_jax.models.backbone import Params
from atrpp_jax.models.parameters import path_text
from atrpp_jax.storage import DamageError
from atrpp_jax.storage.workdir import CHECKPOINTS_FOLDER
from atrpp_jax.training.step import Totals, TrainState

_NEWEST_KEPT = 2  # The older one stands in if the newest is damaged.
# Written last, since an object store cannot rename a folder into place. It holds the checksums.
_WHOLE = "complete"
_CURRICULUM_STEP = "level"  # Its name in the files.
_REMEDY = "restore it, or remove the trial's folder to train again"


class Restored(NamedTuple):
    """What a checkpoint held."""

    state: TrainState
    metrics_checksum: int | None  # Of the learning curve up to its step.


class Checkpoints:
    """Saving is synchronous: when `save` returns, the checkpoint is whole."""

    def __init__(self, trial_folder: epath.Path) -> None:
        self._folder = trial_folder / CHECKPOINTS_FOLDER
        numbered = [path for path in storage.list_folder(self._folder) if path.name.isdecimal()]
        self._found = {int(path.name) for path in numbered}  # Whole or not.
        self._kept: set[int] = set()  # Those that are known to have been saved to keep.
        self.steps = sorted(int(path.name) for path in numbered if storage.exists(path / _WHOLE))

    @property
    def latest_step(self) -> int | None:
        """That of the newest whole checkpoint."""
        return self.steps[-1] if self.steps else None

    def save(self, state: TrainState, metrics_checksum: int, keep: bool = False) -> None:
        """Only this ever deletes a checkpoint: never one of a later step, nor one saved to keep."""
        step = int(state.step)
        if step == self.latest_step:
            return
        if step in self._found:  # It was damaged or unfinished.
            self._remove(step)
        folder = self._folder / str(step)
        files = self._write(folder / "state", _stored(state))
        checksums = {name: storage.checksum(data) for name, data in files.items()}
        manifest = {"files": checksums, "metrics": metrics_checksum, "kept": keep}
        storage.write_record(folder / _WHOLE, manifest)
        self._found.add(step)
        self.steps.append(step)
        for old in sorted(self._found - set(self.steps[-_NEWEST_KEPT:]) - self._kept):
            if old in self.steps and self._was_saved_to_keep(old):
                self._kept.add(old)
            elif old < step:
                self._remove(old)

    def restore(self, like: TrainState) -> Restored | None:
        """The newest checkpoint that is not damaged, or None if there are none at all."""
        while self.steps:
            try:
                return self.state(self.steps[-1], like)
            except DamageError as error:
                if len(self.steps) == 1:
                    raise
                self.steps.pop()
                warnings.warn(f"skipping a damaged checkpoint: {error.finding}", stacklevel=2)
        return None

    def state(self, step: int, like: TrainState) -> Restored:
        """The whole state of that step, or a DamageError."""
        stored, manifest = self._read(step, _stored(like))
        optimizer = jax.tree.unflatten(jax.tree.structure(like.optimizer), stored.pop("optimizer"))
        totals, curriculum_step = Totals(**stored.pop("totals")), stored.pop(_CURRICULUM_STEP)
        state = TrainState(
            **stored, optimizer=optimizer, totals=totals, curriculum_step=curriculum_step
        )
        return Restored(state, manifest.get("metrics"))

    def params(self, step: int, like: Params) -> Params:
        """The weights of that step, or a DamageError."""
        return self._read(step, {"params": like})[0]["params"]

    def has_checksums(self, step: int) -> bool:
        """Whether damage to that checkpoint's files would show."""
        return bool(self._manifest(step))

    def _was_saved_to_keep(self, step: int) -> bool:
        try:
            return self._manifest(step).get("kept", False)
        except DamageError:  # It may have been, and its files may yet be mended.
            return True

    def _manifest(self, step: int) -> dict[str, Any]:
        path = self._folder / str(step) / _WHOLE
        data = storage.read_bytes(path)
        try:
            return storage.parse_record(path, data, checked=True) if data else {}
        except DamageError as error:
            raise DamageError(path, "it does not match its checksum", _REMEDY) from error

    def _read(self, step: int, like: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        if step not in self.steps:
            raise DamageError(self._folder, f"it has no checkpoint of step {step}", _REMEDY)
        folder, manifest = self._folder / str(step) / "state", self._manifest(step)
        files = storage.read_folder(folder)
        for name, expected in manifest.get("files", {}).items():
            if name not in files:
                raise DamageError(folder / name, "it is missing", _REMEDY)
            if storage.checksum(files[name]) != expected:
                raise DamageError(folder / name, "it does not match its checksum", _REMEDY)
        with _on_disk(folder, files) as local:
            try:
                return _restored(local, like), manifest
            except MemoryError:
                raise
            except Exception as error:  # Orbax and TensorStore raise many kinds.
                cause = f"{type(error).__name__}: {' '.join(str(error).split())[:120]}"
                if manifest:
                    raise OSError(f"{folder} is whole, but cannot be loaded ({cause})") from error
                raise DamageError(folder, cause, _REMEDY) from error

    def _write(self, folder: epath.Path, tree: dict[str, Any]) -> dict[str, bytes]:
        """Returns the files that it wrote."""
        with _on_disk(folder, {}) as local:
            try:
                with _checkpointer() as checkpointer:
                    checkpointer.save(local, jax.tree.map(np.asarray, tree))
            except ValueError as error:  # How TensorStore reports a full disk.
                raise OSError(
                    errno.EIO, "cannot write a checkpoint; is the disk full?", str(local)
                ) from error
            if jax.process_index() and not self.steps:  # Orbax's own handler would write nothing.
                _restored(local, tree)
            files = storage.read_folder(local)
        if storage.is_remote(folder):
            storage.write_folder(folder, files)
        return files

    def _remove(self, step: int) -> None:
        storage.remove_file(self._folder / str(step) / _WHOLE)
        storage.remove_folder(self._folder / str(step))
        self._found.remove(step)
        if step in self.steps:
            self.steps.remove(step)


def _restored(local: epath.Path, like: dict[str, Any]) -> dict[str, Any]:
    with _checkpointer() as checkpointer:
        whole = checkpointer.restore(local)
    # Orbax gives dictionaries and lists, whatever classes held the arrays, so they go by name.
    arrays = {path_text(path): array for path, array in jax.tree.leaves_with_path(whole)}
    stored = jax.tree.map_with_path(
        lambda path, shape: np.asarray(arrays.pop(path_text(path)), shape.dtype), like
    )
    if unused := [name for name in arrays if name.partition("/")[0] in like]:
        raise ValueError(f"the model has no place for its {unused[0]}")
    if jax.tree.map(np.shape, stored) != jax.tree.map(lambda x: x.shape, like):
        raise ValueError("its arrays have other shapes")
    return stored


@contextlib.contextmanager
def _on_disk(folder: epath.Path, files: dict[str, bytes]) -> Iterator[epath.Path]:
    """The folder itself, or if it is on an object store a scratch folder with its files."""
    if not storage.is_remote(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        local = epath.Path(scratch) / "state"
        storage.write_folder(local, files)
        yield local


def _checkpointer() -> Any:
    # Orbax is slow to import, and config errors must come at once.
    from atrpp_jax.training.own_process import checkpointer

    return checkpointer()


def _stored(state: TrainState) -> dict[str, Any]:
    """Dictionaries and lists alone, so that reading needs none of this project's classes."""
    stored = state._asdict()
    stored["optimizer"] = jax.tree.leaves(state.optimizer)
    stored["totals"] = state.totals._asdict()
    stored[_CURRICULUM_STEP] = stored.pop("curriculum_step")
    return stored
