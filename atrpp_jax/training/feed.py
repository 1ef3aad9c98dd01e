"""Gathers the batches for each call of the training loop: sampled, generated or stored ones.

A batch's hints depend on the curriculum, which moves on the devices in each step whose accuracy
passes the gate. So each batch comes with the step and the curriculum steps that it is right for,
and a call ends when it holds none for where the trial stands. The rows that a step reads never
depend on where a call began.
"""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from atrpp_jax.tasks.curriculum import Aids
from atrpp_jax.tasks.examples import Example, select
from atrpp_jax.tasks.stages import Stage, end_of_level, hint_level
from atrpp_jax.training import padding
from atrpp_jax.training.config import TrainConfig
from atrpp_jax.training.program import Program
from atrpp_jax.training.sampling import Sampler, order_of

# Gives a trial's batch from its data seed, its step and its stage.
HostBatches = Callable[[int, int, Stage], Example]

_CALLS_KEPT = 4  # Twice as many trials as there are slots take turns, and each is read ahead.
_MOST_TOKENS = 2**22  # In the batches of one call.
_NEVER = 2**31 - 1


class Place(NamedTuple):
    """Where a trial stands, and the step at which it must stop."""

    config: TrainConfig
    aids: Aids
    rung: int
    step: int
    curriculum_step: int
    until: int


class Fed(NamedTuple):
    """The batches of one call, and when each is the right one."""

    batches: Example
    step: Int[Any, "*slots room"]  # -1 where there is no batch.
    first_curriculum_step: Int[Any, "*slots room"]
    end_curriculum_step: Int[Any, "*slots room"]


class _Wanted(NamedTuple):
    rung: int
    name: Any  # Of the batch: an `Order`, or the arguments of `HostBatches`.
    when: tuple[int, int, int]  # As in `Fed`.


class Feed:
    """For `slots` trials at a time, of whose batches this process needs these `rows`."""

    def __init__(
        self, program: Program, slots: int, rows: Sequence[int], stored: HostBatches | None
    ) -> None:
        self._program, self._slots, self._rows, self._stored = program, slots, tuple(rows), stored
        self.is_sampled = not (stored or program.task.is_generated)
        tokens = slots * len(rows) * program.on_rung(-1).task.sequence_length("train")
        self.room = min(program.config.steps_per_dispatch, max(1, _MOST_TOKENS // tokens))
        self._kept: collections.OrderedDict[Hashable, Callable[[], Example]]
        self._kept = collections.OrderedDict()

    def reach(self, places: Sequence[Place]) -> int:
        """How many steps one call can take.

        While hints fade, step n of a call needs a batch for each of n curriculum steps.
        """
        if not any(self._is_fading(place) for place in places if place.step < place.until):
            return self.room
        return (math.isqrt(8 * self.room + 1) - 1) // 2  # 1 + 2 + ... + n fit in the room.

    def batches(self, places: Sequence[Place]) -> Fed:
        """What the next call reads, for each slot."""
        reach = self.reach(places)
        wanted = [self._wanted(place, reach) for place in places]
        self._start(wanted)
        batches = [[self._kept[one.rung, one.name]() for one in some] for some in wanted]

        first = next(batch for some in batches for batch in some)
        has_ladder = self._program.task.ladder
        rung = places[0].rung
        fed = self.empty(
            padding.padded_shape(self._program, rung) if has_ladder else padding.shape_of(first)
        )
        for slot, some in enumerate(wanted):
            for index, (one, batch) in enumerate(zip(some, batches[slot], strict=True)):
                padding.copy_into(fed.batches, (slot, index), batch)
                for array, number in zip(fed[1:], one.when, strict=True):
                    array[slot, index] = number
        return fed

    def read_ahead(self, places: Sequence[Place]) -> None:
        """Starts on the batches of the call after this one, where they can be foreseen."""
        reach = self.reach(places)
        later = [
            place._replace(step=min(place.step + reach, place.until), until=int(place.config.steps))
            for place in places
            if place.step < place.until and not self._is_fading(place)
        ]
        # Training may stop before it needs them. If it does need them, the error comes again.
        with contextlib.suppress(Exception):
            self._start([self._wanted(place, reach) for place in later])

    def empty(self, shape: padding.Shape) -> Fed:
        """With room for batches of that shape, and none in it."""
        size = self._slots, self.room
        when = (np.full(size, -1, np.int32) for _ in Fed._fields[1:])
        return Fed(padding.blank((*size, len(self._rows)), shape), *when)

    def sampler(self, rung: int) -> Sampler:
        """It draws this process's rows on that rung."""
        return Sampler(self._program.on_rung(rung).task, self._rows)

    def _is_fading(self, place: Place) -> bool:
        """Whether each step that passes the gate changes the next batch, and one has passed."""
        has_hints = place.config.curriculum.hints_last(place.curriculum_step)
        return bool(self.is_sampled and has_hints and place.curriculum_step)

    def _wanted(self, place: Place, reach: int) -> list[_Wanted]:
        config, curriculum, now = place.config, place.config.curriculum, place.curriculum_step
        steps = range(place.step, min(place.step + reach, place.until))
        if not self.is_sampled:
            stage = Stage(place.rung, hint_level(curriculum, now))
            end = end_of_level(curriculum, stage.hint_level)
            names = {step: (int(config.data_seed or 0), step, stage) for step in steps}
            return [_Wanted(place.rung, name, (step, 0, end)) for step, name in names.items()]

        wanted, spreads = [], self._is_fading(place)
        task = self._program.on_rung(place.rung).task
        for step in steps:
            for faded in range(now, now + spreads * (step - place.step) + 1):
                order = order_of(task, config, place.aids, step, faded)
                end = faded + 1 if curriculum.hints_last(faded) else _NEVER
                wanted.append(_Wanted(place.rung, order, (step, faded, end)))
                if end == _NEVER:
                    break
        return wanted

    def _start(self, wanted: Sequence[Sequence[_Wanted]]) -> None:
        """Makes sure that each batch is kept, or under way."""
        missing = collections.defaultdict(list)
        for key in dict.fromkeys((one.rung, one.name) for some in wanted for one in some):
            if key in self._kept:
                self._kept.move_to_end(key)
            else:
                missing[key[0]].append(key[1])
        for rung, names in missing.items():
            started = self.sampler(rung).start(names) if self.is_sampled else map(self._read, names)
            for name, finish in zip(names, started, strict=True):
                self._kept[rung, name] = finish
        while len(self._kept) > _CALLS_KEPT * self._slots * self.room:
            self._kept.popitem(last=False)

    def _read(self, name: tuple[int, int, Stage]) -> Callable[[], Example]:
        seed, step, stage = name
        config = self._program.config
        if self._stored:
            batch = self._stored(seed, step, stage)
        else:
            place = step % config.repeat_every if config.repeat_every else step
            task = self._program.on_rung(stage.rung).task
            batch = task.generated_batch(config.batch_size, seed, place)
        own_rows = select(batch._replace(hidden=None), np.array(self._rows))
        return lambda: own_rows
