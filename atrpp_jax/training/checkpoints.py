"""Orbax checkpoints of host arrays, so that any number of devices can resume them."""

from __future__ import annotations

import warnings
from typing import Any

import jax
import numpy as np
from etils import epath

from atrpp_jax.errors import InputError
from atrpp_jax.training.step import TrainState

_KEPT = 2  # The older one stands in if the newest is damaged.


class Checkpoints:
    """A context manager. Saving is synchronous: when `save` returns, the checkpoint is whole."""

    def __init__(self, folder: epath.Path) -> None:
        import orbax.checkpoint as ocp  # Slow to import, and config errors must come at once.

        self._folder, self._args = folder, ocp.args
        options = ocp.CheckpointManagerOptions(
            max_to_keep=_KEPT, enable_async_checkpointing=False, cleanup_tmp_directories=True
        )
        self._manager = ocp.CheckpointManager(folder, options=options)

    def __enter__(self) -> Checkpoints:
        return self

    def __exit__(self, *_: object) -> None:
        self._manager.close()

    @property
    def latest_step(self) -> int | None:
        return self._manager.latest_step()

    def save(self, state: TrainState) -> None:
        if int(state.step) != self.latest_step:
            self._manager.save(
                int(state.step), args=self._args.StandardSave(_stored(state)), force=True
            )

    def restore(self, like: TrainState) -> TrainState | None:
        """The newest checkpoint that can be read, or None if there are none at all."""
        steps = sorted(self._manager.all_steps(), reverse=True)
        for index, step in enumerate(steps):
            try:
                state = self._read(step, like)
            except Exception as error:  # Orbax and TensorStore raise many kinds for a damaged file.
                warnings.warn(
                    f"skipping the damaged checkpoint {self._folder / str(step)} "
                    f"({type(error).__name__})",
                    stacklevel=2,
                )
                continue
            for damaged in steps[:index]:
                self._manager.delete(damaged)
            return state
        if steps:
            raise InputError(
                f"no checkpoint in {self._folder} can be read; remove it to train again"
            )
        return None

    def _read(self, step: int, like: TrainState) -> TrainState:
        template = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), _stored(like))
        stored: Any = self._manager.restore(step, args=self._args.StandardRestore(template))
        if jax.tree.map(np.shape, stored) != jax.tree.map(np.shape, template):
            raise ValueError("the checkpoint holds arrays of other shapes")
        optimizer = jax.tree.unflatten(jax.tree.structure(like.optimizer), stored["optimizer"])
        return TrainState(
            **{**stored, "optimizer": optimizer, "totals": type(like.totals)(**stored["totals"])}
        )


def _stored(state: TrainState) -> dict[str, Any]:
    """Dictionaries and lists alone, so that reading needs none of this project's classes."""
    return {
        **state._asdict(),
        "optimizer": jax.tree.leaves(state.optimizer),
        "totals": state.totals._asdict(),
    }
