"""The shape to which training batches are padded. Each shape is a compiled step of its own.

On an accelerator, padding a small batch costs almost nothing and a compilation costs many seconds,
so the rungs of a ladder share one shape. On a CPU they do if all are about as long. The shape
depends on the trial's own rung, and never on the other trials of its pack, so that a trial which
resumes rounds as it did.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from atrpp_jax import devices
from atrpp_jax.tasks.examples import Example
from atrpp_jax.training.program import Program
from atrpp_jax.training.sampling import Sampler

_NEARLY_ALIKE = 1.2  # The most tokens on the top rung, over those on the first.


class Shape(NamedTuple):
    """Of a row. With as many answers as tokens, they are in the tokens' order."""

    time: int
    answers: int

    def holds(self, other: Shape) -> bool:
        """Whether a row of the other shape means the same when it is padded to this one."""
        fits = other.time <= self.time and other.answers <= self.answers
        return fits and (self.time == self.answers) == (other.time == other.answers)


def shape_of(batch: Example) -> Shape:
    """That of its rows."""
    return Shape(batch.tokens.shape[-1], batch.targets.shape[-1])


@lru_cache(maxsize=1024)
def padded_shape(program: Program, rung: int) -> Shape:
    """That of the highest rung which holds this one's rows at no cost, or else their own."""
    own = _own_shape(program, rung)
    # The mean of a mixer's own loss may take in the padding.
    if program.model.sown_losses:
        return own
    config = program.model.config
    first, top = (program.on_rung(end).tokens_per_step for end in (0, -1))
    for higher in reversed(range(rung + 1, len(program.task.rung_tasks))):
        tokens = program.on_rung(higher).tokens_per_step
        is_free = devices.padding_is_free(tokens * config.width * config.layers)
        if is_free or top <= _NEARLY_ALIKE * first:
            shape = _own_shape(program, higher)
            if shape.holds(own):
                return shape
    return own


def blank(batch_shape: Sequence[int], shape: Shape) -> Example:
    """Rows of nothing but padding, which a causal model cannot see, and which asks nothing."""
    answers = (*batch_shape, shape.answers)
    zeros: Any = np.zeros  # An `Example` is typed for JAX's arrays, and these are written to.
    return Example(
        tokens=zeros((*batch_shape, shape.time), np.int32),
        length=zeros(batch_shape, np.int32),
        positions=zeros(answers, np.int32),
        targets=zeros(answers, np.int32),
        supervised=zeros(answers, bool),
        scored=zeros(answers, bool),
        valid=zeros(batch_shape, bool),
        hidden=None,
    )


def copy_into(blanks: Example, at: tuple[int, ...], batch: Example) -> None:
    """Writes the batch over the start of the blank rows `at` that index."""
    assert shape_of(blanks).holds(shape_of(batch)), "all batches of a rung have one shape"
    for room, array in zip(blanks[:-1], batch[:-1], strict=True):
        room[(*at, *map(slice, array.shape))] = array


def _own_shape(program: Program, rung: int) -> Shape:
    task, size = program.on_rung(rung).task, program.config.batch_size
    if task.is_generated:
        return shape_of(task.generated_batch(size, 0, 0))
    return shape_of(Sampler(task, tuple(range(size))).shapes())
