"""Runs a pack of trials on the devices: `pmap` over devices, `vmap` over trials, a loop over steps.

When a pack spans several hosts, process 0 makes every decision and the others only follow. So hosts
can never disagree about a checkpoint or a stop.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from atrpp_jax import devices
from atrpp_jax.errors import InterruptionError
from atrpp_jax.tasks.curriculum import CurriculumConfig
from atrpp_jax.tasks.examples import Example
from atrpp_jax.tasks.registry import aids_of
from atrpp_jax.tasks.stages import Stage, end_of_level, hint_level
from atrpp_jax.training.feed import Feed, HostBatches
from atrpp_jax.training.program import Hyperparameters, Program, hyperparameters_of
from atrpp_jax.training.step import TrainState, initial_state, train_step


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a pack of trials is spread over the devices."""

    # Which devices take a part of each batch: "none" (each has trials of its own), "devices" (those
    # of this process) or "hosts" (those of every process).
    shared_by: str = "none"
    per_device: int = 1  # Trials under one `vmap`.

    @property
    def shared(self) -> bool:
        """Whether several devices share each batch."""
        return self.shared_by != "none"

    @property
    def spans_hosts(self) -> bool:
        """Whether several processes do."""
        return self.shared_by == "hosts"

    @property
    def slots(self) -> int:
        """How many trials train at once."""
        return self.per_device * (1 if self.shared else jax.local_device_count())

    @property
    def devices(self) -> list[Any]:
        """Those that the pack runs on."""
        return jax.devices() if self.spans_hosts else jax.local_devices()


class Stretch(NamedTuple):
    """One trial, and the step to take it to. It stops early at a step that goes wrong."""

    state: TrainState
    hyperparameters: Hyperparameters
    until: Any
    rung: Any = 0  # Of the task's ladder. All trials of a pack are on the same one.


class Fed(NamedTuple):
    """What the host gives one call, for a trial that does not sample on its device."""

    batches: Example  # One for each step.
    # The step of the curriculum at which they have too many hints. The call ends there, so the
    # rows that a step reads never depend on where a call began.
    good_until: Any


@dataclasses.dataclass(frozen=True)
class Engine:
    """Advances trials of one program, in one layout."""

    program: Program
    layout: Layout
    should_stop: Callable[[], bool] = lambda: False
    stored: HostBatches | None = None

    def advance(
        self,
        stretches: Sequence[Stretch],
        on_steps: Callable[[list[int]], object] = lambda steps: None,
    ) -> tuple[list[TrainState], bool]:
        """The new states, on the host, and whether any host was asked to stop."""
        idle = [stretches[0]._replace(until=0)] * (self.layout.slots - len(stretches))
        pack = jax.tree.map(lambda *leaves: np.stack(leaves), *stretches, *idle)
        pack = self._announce(
            pack._replace(until=pack.until.astype(np.int32), rung=pack.rung.astype(np.int32))
        )
        states, stopped = self._run(pack, lambda steps: on_steps(steps[: len(stretches)]))
        return [jax.tree.map(lambda x, i=i: x[i], states) for i in range(len(stretches))], stopped

    def follow(self) -> None:
        """What the others do while process 0 calls `advance`, until it calls `dismiss`."""
        while (pack := self._announce(self._empty())).until.any():
            if self._run(pack, lambda steps: None)[1]:
                raise InterruptionError

    def dismiss(self) -> None:
        """Tells the other hosts that the pack has ended."""
        if self.layout.spans_hosts:
            self._announce(self._empty())

    def _announce(self, pack: Stretch) -> Stretch:
        return multihost_utils.broadcast_one_to_all(pack) if self.layout.spans_hosts else pack

    def _empty(self) -> Stretch:
        state = initial_state.eval_shape(self.program, 0)
        settings = hyperparameters_of(self.program.config, 0, aids_of(self.program.task.config))
        stretch = Stretch(state, settings, until=np.int32(0), rung=np.int32(0))
        return jax.tree.map(lambda x: np.zeros((self.layout.slots, *x.shape), x.dtype), stretch)

    def _run(
        self, pack: Stretch, on_steps: Callable[[list[int]], object]
    ) -> tuple[TrainState, bool]:
        dispatch = dispatcher(self.program.on_rung(int(pack.rung[0])), self.layout)
        stride = self.program.config.steps_per_dispatch
        states, settings = self._to_devices((pack.state, pack.hyperparameters))
        steps, until, stopped = np.asarray(pack.state.step), pack.until, False
        faded = np.asarray(pack.state.curriculum_step)
        while (steps < until).any() and not stopped:
            goal = np.minimum(steps + stride, until)
            call = partial(dispatch, states, settings, self._to_devices(goal))
            states = self._fed(call, pack, steps, goal, faded) if self._feed else call(None)
            steps, faded, finite, valid = self._to_host(
                (states.step, states.curriculum_step, states.finite, states.valid_data)
            )
            until = np.where(finite & valid, until, steps)
            on_steps(steps.tolist())
            stopped = self.should_stop()
            if self.layout.spans_hosts:
                stopped = bool(multihost_utils.process_allgather(np.int32(stopped)).any())
        return self._to_host(states), stopped

    @cached_property
    def _feed(self) -> Feed | None:
        """None if the devices sample for themselves."""
        is_fed = self.stored or self.program.task.is_generated
        return Feed(self.program, self.layout.slots, self.stored) if is_fed else None

    def _fed(
        self, call: Callable[[Fed], TrainState], pack: Stretch, starts: Any, ends: Any, faded: Any
    ) -> TrainState:
        """Starts the call on the host's batches, and reads the next ones while it runs."""
        assert self._feed
        settings = pack.hyperparameters
        batches: list[Example] = []
        good_until, ahead = [], []
        for slot, seed in enumerate(settings["data_seed"].tolist()):
            curriculum = CurriculumConfig(
                hint_rate=settings["curriculum.hint_rate"][slot],
                fade_steps=settings["curriculum.fade_steps"][slot],
            )
            stage = Stage(int(pack.rung[slot]), hint_level(curriculum, faded[slot]))
            start, end = int(starts[slot]), int(ends[slot])
            batches += self._feed.batches(seed, start, end, stage)
            good_until.append(end_of_level(curriculum, stage.hint_level))
            if start < end:
                ahead.append((seed, end, int(settings["steps"][slot]), stage))
        states = call(Fed(self._placed(batches), self._to_devices(np.array(good_until, np.int32))))
        for next_call in ahead:
            self._feed.read_ahead(*next_call)
        return states

    def _placed(self, batches: Sequence[Example]) -> Example:
        """From each trial's steps in turn, to the shape [devices, trials, steps, rows, ...]."""

        def arrange(*leaves: np.ndarray) -> np.ndarray:
            x = np.stack(leaves).reshape(self.layout.slots, -1, *leaves[0].shape)
            if not self.layout.shared:
                return x.reshape(jax.local_device_count(), -1, *x.shape[1:])
            sharers = self.layout.devices
            shares = dict(zip(sharers, np.split(x, len(sharers), 2), strict=True))
            return np.stack([shares[device] for device in jax.local_devices()])

        return devices.one_each(jax.tree.map(arrange, *batches), self.layout.devices)

    def _to_devices(self, tree: Any) -> Any:
        count = jax.local_device_count()

        def arrange(x: np.ndarray) -> np.ndarray:
            if self.layout.shared:
                return np.broadcast_to(x, (count, *x.shape))
            return x.reshape(count, -1, *x.shape[1:])

        return devices.one_each(jax.tree.map(arrange, tree), self.layout.devices)

    def _to_host(self, tree: Any) -> Any:
        if self.layout.shared:
            return jax.tree.map(lambda x: np.asarray(x.addressable_shards[0].data)[0], tree)
        return jax.tree.map(lambda x: np.asarray(x).reshape(-1, *x.shape[2:]), tree)


@lru_cache(maxsize=32)
def dispatcher(program: Program, layout: Layout) -> Callable[..., TrainState]:
    """The compiled loop that takes each trial of a pack up to a step."""
    axis = devices.AXIS if layout.shared else None

    def advance(
        start: TrainState, settings: Hyperparameters, until: Any, fed: Fed | None
    ) -> TrainState:
        def step(state: TrainState) -> TrainState:
            batch = fed and jax.tree.map(lambda x: x[state.step - start.step], fed.batches)
            return train_step(program, settings, state, batch, axis)

        def goes_on(state: TrainState) -> Any:
            is_due = (state.step < until) & state.finite & state.valid_data
            return is_due & (state.curriculum_step < fed.good_until) if fed else is_due

        return jax.lax.while_loop(goes_on, step, start)

    def advance_all(*arguments: Any) -> TrainState:
        if layout.per_device > 1:
            return jax.vmap(advance)(*arguments)
        # Under `vmap` the loop would copy the state in every step.
        alone = jax.tree.map(lambda x: x[0], arguments)
        return jax.tree.map(lambda x: jnp.expand_dims(x, 0), advance(*alone))

    return devices.pmap(advance_all, layout.devices)
