"""Batches that the host makes for the devices: a generator's, or those of stored data.

JAX returns from a call while the devices are still at work. The host reads the next call's batches
in that time, so it needs no thread, and a generator never runs beside other Python code.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

from atrpp_jax.tasks.examples import Example
from atrpp_jax.tasks.stages import Stage
from atrpp_jax.training.program import Program

# Gives a trial's batch from its data seed, its step and its stage.
HostBatches = Callable[[int, int, Stage], Example]

_CALLS_KEPT = 4  # Twice as many trials as there are slots take turns, and each is read ahead.


class Feed:
    """Reads batches for `slots` trials at a time, and keeps those that it has read ahead."""

    def __init__(self, program: Program, slots: int, stored: HostBatches | None) -> None:
        self._stride = program.config.steps_per_dispatch
        read = stored or partial(_generated, program)
        self._read = lru_cache(_CALLS_KEPT * slots * self._stride)(read)

    def batches(self, seed: int, start: int, end: int, stage: Stage) -> Sequence[Example]:
        """One for each step that a call can take. After `end`, the last is repeated."""
        steps = (max(min(start + offset, end - 1), 0) for offset in range(self._stride))
        return [self._read(seed, step, stage)._replace(hidden=None) for step in steps]

    def read_ahead(self, seed: int, start: int, last_step: int, stage: Stage) -> None:
        """Reads the batches of the call that will begin at `start`."""
        # Training may stop before it needs them. If it does need them, the error comes again.
        with contextlib.suppress(Exception):
            for step in range(start, min(start + self._stride, last_step)):
                self._read(seed, step, stage)


def _generated(program: Program, seed: int, step: int, stage: Stage) -> Example:
    config = program.config
    place = step % config.repeat_every if config.repeat_every else step
    return program.on_rung(stage.rung).task.generated_batch(config.batch_size, seed, place)
