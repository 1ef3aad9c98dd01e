"""Finds the evaluation examples that a model has trained on.

A training batch depends only on its seed, its step and the curriculum. So the batches are drawn
again, without the model, and each row is compared with the evaluation examples by a 64-bit hash.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int, UInt64

from atrpp_jax.tasks.built import BuiltTask
from atrpp_jax.tasks.curriculum import Aids
from atrpp_jax.tasks.examples import Example, concatenate
from atrpp_jax.tasks.pointers import gather
from atrpp_jax.training.config import TrainConfig
from atrpp_jax.training.evaluation import Seen
from atrpp_jax.training.metrics import Row
from atrpp_jax.training.sampling import Sampler, order_of

_TOKENS_PER_DRAW = 2**16


class StepRange(NamedTuple):
    """Consecutive steps on one rung, and where the curriculum stood before and after them."""

    first_step: int
    end_step: int
    rung: int
    first_curriculum_step: int
    end_curriculum_step: int


def stretches_of(
    task: BuiltTask, config: TrainConfig, curve: Sequence[Row], first_step: int
) -> list[StepRange]:
    """From a learning curve, whose lines each say on what the steps since the last one trained."""
    levels: list[Any] = [rung.level for rung in task.ladder.rungs] if task.ladder else [None]
    stretches: list[StepRange] = []
    curriculum, step, faded = config.curriculum, 0, 0
    for row in curve:
        share_left = row["hint_rate"] / curriculum.hint_rate if curriculum.hint_rate else 1
        end_faded = round(curriculum.fade_steps * (1 - share_left))
        if row["step"] > first_step:
            stretch = StepRange(step, row["step"], levels.index(row.get("level")), faded, end_faded)
            if stretches and stretches[-1][2:] == stretch[2:]:
                stretch = stretch._replace(first_step=stretches.pop().first_step)
            stretches.append(stretch)
        step, faded = row["step"], end_faded
    return stretches


def sampled_batches(
    task: BuiltTask, config: TrainConfig, aids: Aids, data_seed: int, stretches: Sequence[StepRange]
) -> Iterator[Example]:
    """What those steps drew, several steps to a batch.

    While hints fade, the curve gives their rate only at its lines. It is interpolated between them.
    """
    for rung, on_rung in itertools.groupby(stretches, lambda stretch: stretch.rung):
        drawn_from = task.rung_tasks[rung] if task.ladder else task
        steps = np.concatenate([_steps_in(stretch) for stretch in on_rung])
        if config.repeat_every:  # Each epoch is the same, so long as the hints are.
            steps = np.unique(np.c_[steps[:, 0] % config.repeat_every, steps[:, 1]], axis=0)
        if task.is_generated:
            # From the last step back, since the task still holds its latest batches.
            read = partial(drawn_from.generated_batch, config.batch_size, data_seed)
            places = steps[::-1, 0].tolist()
            tokens = config.batch_size * drawn_from.sequence_length("train")
            for some in _in_groups(places, max(1, _TOKENS_PER_DRAW // tokens)):
                yield concatenate([read(place) for place in some])
            continue
        sampler = Sampler(drawn_from, tuple(range(config.batch_size)))
        seeded = dataclasses.replace(config, data_seed=data_seed)
        orders = [order_of(drawn_from, seeded, aids, *step) for step in steps.tolist()]
        for some in _in_groups(orders, sampler.orders_per_call):
            yield concatenate(sampler.draw(some))


def find_seen(task: BuiltTask, evaluated: Iterable[Example], trained: Iterable[Example]) -> Seen:
    """An example is seen if a training row has its tokens up to its last answer, and asks there.

    Where training asks several queries of a document, the same document is enough. Only the hashes
    of the evaluated examples are held, however long training was.
    """
    ends, hashes = zip(*(_examples_hashed(task, batch) for batch in evaluated), strict=True)
    wanted_ends, wanted = np.unique(np.concatenate(ends)), np.unique(np.concatenate(hashes))
    is_seen = np.zeros(len(wanted), bool)
    for batch in trained:
        places = _possible_ends(task, batch)
        met = gather(_prefix_hashes(batch), places)[np.isin(places, wanted_ends)]
        nearest = np.searchsorted(wanted, met).clip(max=len(wanted) - 1)
        is_seen[nearest[wanted[nearest] == met]] = True
    return lambda examples: is_seen[np.searchsorted(wanted, _examples_hashed(task, examples)[1])]


def _examples_hashed(task: BuiltTask, examples: Example) -> tuple[np.ndarray, np.ndarray]:
    """Where each example ends, and the hash of its tokens up to there."""
    ends = _possible_ends(task, examples).max(-1, keepdims=True)
    return ends[:, 0], gather(_prefix_hashes(examples), ends)[:, 0]


def _possible_ends(task: BuiltTask, examples: Example) -> Int[np.ndarray, "rows ends"]:
    """The position of each answer, or -1. With shared documents, that of the document's end."""
    if task.shares_documents:
        return (np.asarray(examples.tokens) == task.query_marker).argmax(-1, keepdims=True)
    return np.where(examples.targets >= 0, examples.positions, -1)


def _prefix_hashes(examples: Example) -> UInt64[np.ndarray, "rows time"]:
    """At each position, the sum so far of each token times a random number, modulo 2**64."""
    tokens = np.asarray(examples.tokens, np.uint64)
    return np.cumsum((tokens + 1) * _multipliers(tokens.shape[1]), -1)


@cache
def _multipliers(length: int) -> UInt64[np.ndarray, " length"]:
    """Those of a shorter row are the first of a longer row's, so padding changes no hash."""
    return np.random.RandomState(0).randint(2**64, size=length, dtype=np.uint64)


def _steps_in(stretch: StepRange) -> Int[np.ndarray, "steps 2"]:
    """Each step, with its step of the curriculum."""
    steps = np.arange(stretch.first_step, stretch.end_step)
    faded = np.interp(steps, stretch[:2], stretch[3:])
    return np.c_[steps, faded.round()].astype(np.int32)


def _in_groups(items: list[Any], size: int) -> Iterator[list[Any]]:
    return (items[start : start + size] for start in range(0, len(items), size))
