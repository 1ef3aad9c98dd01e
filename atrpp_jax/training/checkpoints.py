"""Orbax checkpoints of host arrays, so that any number of devices and hosts can resume them."""

from __future__ import annotations

import contextlib
import errno
import sys
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
from etils import epath

from atrpp_jax import storage
from atrpp_jax.errors import InputError
from atrpp_jax.models.backbone import Params
from atrpp_jax.training.step import TrainState

FOLDER = "checkpoints"

_KEPT = 2  # The older one stands in if the newest is damaged.
_WHOLE = "complete"  # Written last. An object store cannot rename a folder into place.


class Checkpoints:
    """Saving is synchronous: when `save` returns, the checkpoint is whole."""

    def __init__(self, trial_folder: epath.Path) -> None:
        self._folder = trial_folder / FOLDER
        found = list(self._folder.iterdir()) if self._folder.exists() else []
        whole = [path for path in found if path.name.isdigit() and (path / _WHOLE).exists()]
        self._steps = sorted(int(path.name) for path in whole)
        self._unfinished = [path for path in found if path not in whole and path.is_dir()]

    @property
    def latest_step(self) -> int | None:
        return self._steps[-1] if self._steps else None

    def save(self, state: TrainState) -> None:
        step = int(state.step)
        if step == self.latest_step:
            return
        while self._unfinished:
            storage.remove_folder(self._unfinished.pop())
        with _orbax(self._folder / str(step) / "state") as (checkpointer, path):
            try:
                checkpointer.save(path, jax.tree.map(np.asarray, _stored(state)))
            except ValueError as error:  # How TensorStore reports a full disk.
                raise OSError(
                    errno.EIO, "cannot write a checkpoint; is the disk full?", str(path)
                ) from error
        if jax.process_index() and not self._steps:  # See `_orbax`. This proves that it works.
            self._read(step, _stored(state))
        storage.write_text(self._folder / str(step) / _WHOLE, "")
        self._steps.append(step)
        while len(self._steps) > _KEPT:
            self._remove(self._steps.pop(0))

    def restore(self, like: TrainState) -> TrainState | None:
        """The newest checkpoint that can be read, or None if there are none at all."""
        for step in reversed(self._steps):
            try:
                stored = self._read(step, _stored(like))
            except InputError as error:
                warnings.warn(f"skipping it: {error}", stacklevel=2)
                continue
            while self._steps[-1] > step:
                self._remove(self._steps.pop())
            stored["optimizer"] = jax.tree.unflatten(
                jax.tree.structure(like.optimizer), stored["optimizer"]
            )
            return TrainState(**{**stored, "totals": type(like.totals)(**stored["totals"])})
        if self._steps:
            raise InputError(
                f"no checkpoint in {self._folder} can be read; remove it to train again"
            )
        return None

    def params(self, step: int, like: Params) -> Params:
        if step not in self._steps:
            raise InputError(f"{self._folder} has no checkpoint of step {step}; restore it")
        return self._read(step, {"params": like})["params"]

    def _read(self, step: int, like: dict[str, Any]) -> dict[str, Any]:
        try:
            with _orbax(self._folder / str(step) / "state", reading=True) as (checkpointer, path):
                whole = checkpointer.restore(path)
            stored = jax.tree.map(
                lambda want, x: np.asarray(x, want.dtype),
                like,
                {name: whole[name] for name in like},
            )
            if jax.tree.map(np.shape, stored) != jax.tree.map(lambda x: x.shape, like):
                raise ValueError("its arrays have other shapes")
        except (PermissionError, ConnectionError, TimeoutError):  # The checkpoint may be whole.
            raise
        except Exception as error:  # Orbax and TensorStore raise many kinds for a damaged file.
            name = type(error).__name__
            raise InputError(
                f"{self._folder / str(step)} is a damaged checkpoint ({name})"
            ) from error
        return stored

    def _remove(self, step: int) -> None:
        (self._folder / str(step) / _WHOLE).unlink()
        storage.remove_folder(self._folder / str(step))


@contextlib.contextmanager
def _orbax(path: epath.Path, reading: bool = False) -> Iterator[tuple[Any, epath.Path]]:
    """Orbax works on a local folder, so an object store needs nothing but reads and writes.

    It writes NumPy arrays only in process 0, and elsewhere saves an empty checkpoint in silence.
    Here each process has trials of its own, so each is shown to Orbax as a process 0 on its own.
    """
    import orbax.checkpoint as ocp  # Slow to import, and config errors must come at once.

    hosts = sys.modules[ocp.multihost.process_index.__module__]
    with (
        mock.patch.object(hosts, "process_index", lambda: 0),
        storage.staged(path, reading) as local,
    ):
        alone = ocp.options.MultiprocessingOptions(primary_host=0, active_processes={0})
        handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
        yield ocp.Checkpointer(handler, multiprocessing_options=alone), local


def _stored(state: TrainState) -> dict[str, Any]:
    """Dictionaries and lists alone, so that reading needs none of this project's classes."""
    optimizer, totals = jax.tree.leaves(state.optimizer), state.totals._asdict()
    return {**state._asdict(), "optimizer": optimizer, "totals": totals}
