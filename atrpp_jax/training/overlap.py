"""Finds the evaluation examples that a model has trained on.

A training batch depends only on its seed, its step and the curriculum. So the batches are drawn
again, without the model, and each row is compared with the evaluation examples by a 64-bit hash.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, UInt64

from atrpp_jax.devices import COMPILE_SAMPLER
from atrpp_jax.tasks.base import Task
from atrpp_jax.tasks.curriculum import CurriculumConfig
from atrpp_jax.tasks.examples import Example
from atrpp_jax.training.config import TrainConfig
from atrpp_jax.training.evaluation import Seen
from atrpp_jax.training.metrics import Row
from atrpp_jax.training.step import training_batch

_TOKENS_PER_DRAW = 2**16


class Stretch(NamedTuple):
    """Consecutive steps on one rung, and where the curriculum stood before and after them."""

    first_step: int
    end_step: int
    rung: int
    first_curriculum_step: int
    end_curriculum_step: int


def stretches_of(
    task: Task, config: TrainConfig, curve: Sequence[Row], first_step: int
) -> list[Stretch]:
    """From a learning curve, whose lines each say on what the steps since the last one trained."""
    levels: list[Any] = [rung.level for rung in task.ladder.rungs] if task.ladder else [None]
    stretches: list[Stretch] = []
    curriculum, step, faded = config.curriculum, 0, 0
    for row in curve:
        share_left = row["hint_rate"] / curriculum.hint_rate if curriculum.hint_rate else 1
        end_faded = round(curriculum.fade_steps * (1 - share_left))
        if row["step"] > first_step:
            stretch = Stretch(step, row["step"], levels.index(row.get("level")), faded, end_faded)
            if stretches and stretches[-1][2:] == stretch[2:]:
                stretch = stretch._replace(first_step=stretches.pop().first_step)
            stretches.append(stretch)
        step, faded = row["step"], end_faded
    return stretches


def sampled_batches(
    task: Task, config: TrainConfig, data_seed: int, stretches: Sequence[Stretch]
) -> Iterator[Example]:
    """What those steps drew, several steps to a batch.

    While hints fade, the curve gives their rate only at its lines. It is interpolated between them.
    """
    for rung, on_rung in itertools.groupby(stretches, lambda stretch: stretch.rung):
        drawn_from = task.rung_tasks[rung] if task.ladder else task
        steps = np.concatenate([_steps_in(stretch) for stretch in on_rung])
        if config.repeat_every:  # Each epoch is the same, so long as the hints are.
            steps = np.unique(np.c_[steps[:, 0] % config.repeat_every, steps[:, 1]], axis=0)
        size = max(1, _TOKENS_PER_DRAW // (config.batch_size * drawn_from.sequence_length("train")))
        for start in range(0, len(steps), size):
            some = steps[np.minimum(np.arange(start, start + size), len(steps) - 1)]
            yield jax.device_get(
                _drawn(drawn_from, config.batch_size, config.curriculum, data_seed, some)
            )


def find_seen(task: Task, evaluated: Iterable[Example], trained: Iterable[Example]) -> Seen:
    """It holds the hashes of the evaluated examples alone, however long training was."""
    wanted = np.unique(np.concatenate([_hashes(task, batch) for batch in evaluated]))
    is_seen = np.zeros(len(wanted), bool)
    for batch in trained:
        hashes = _hashes(task, batch)
        places = np.searchsorted(wanted, hashes).clip(max=len(wanted) - 1)
        is_seen[places[wanted[places] == hashes]] = True
    return lambda examples: is_seen[np.searchsorted(wanted, _hashes(task, examples))]


def _hashes(task: Task, examples: Example) -> UInt64[np.ndarray, " rows"]:
    """Of the tokens up to the last answer. Where training asks several queries, of the document."""
    tokens = np.asarray(examples.tokens)
    if task.shares_documents:
        last = (tokens == task.query_marker).argmax(-1)
    else:
        last = np.where(examples.targets >= 0, examples.positions, 0).max(-1)
    counts = np.arange(tokens.shape[1]) <= last[:, None]
    return ((tokens + 1) * counts).astype(np.uint64) @ _multipliers(tokens.shape[1])


@cache
def _multipliers(length: int) -> UInt64[np.ndarray, " length"]:
    """Those of a shorter row are the first of a longer row's, so padding changes no hash."""
    return np.random.RandomState(0).randint(2**64, size=length, dtype=np.uint64)


def _steps_in(stretch: Stretch) -> Int[np.ndarray, "steps 2"]:
    """Each step, with its step of the curriculum."""
    steps = np.arange(stretch.first_step, stretch.end_step)
    faded = np.interp(steps, stretch[:2], stretch[3:])
    return np.c_[steps, faded.round()].astype(np.int32)


@partial(jax.jit, static_argnums=(0, 1, 2), compiler_options=COMPILE_SAMPLER)
def _drawn(
    task: Task,
    rows: int,
    curriculum: CurriculumConfig,
    data_seed: Any,
    steps: Int[Array, "steps 2"],
) -> Example:
    config = TrainConfig(curriculum=curriculum, data_seed=data_seed)
    draw = partial(training_batch, task, config, indices=jnp.arange(rows))
    batches = jax.vmap(draw)(steps[:, 0], steps[:, 1])
    return jax.tree.map(jnp.concatenate, batches._replace(hidden=None))
