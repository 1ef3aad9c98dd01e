"""Runs a pack of trials on the devices: `pmap` over devices, `vmap` over trials, a loop over steps.

When a pack spans several hosts, process 0 makes every decision and the others only follow. So hosts
can never disagree about a checkpoint or a stop.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from atrpp_jax import ahead, devices
from atrpp_jax.errors import InterruptionError
from atrpp_jax.tasks.examples import select
from atrpp_jax.tasks.registry import aids_of
from atrpp_jax.training import padding
from atrpp_jax.training.feed import Fed, Feed, HostBatches, Place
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
    rung: Any = 0  # Of the task's ladder. All those of a pack have one padded shape.


@dataclasses.dataclass(frozen=True)
class Engine:
    """Advances trials of one program, in one layout."""

    program: Program
    layout: Layout
    should_stop: Callable[[], bool] = lambda: False
    stored: HostBatches | None = None
    _compiled: set[padding.Shape] = dataclasses.field(default_factory=set, init=False)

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

    def compile_ahead(self, rung: int = 0) -> None:
        """Starts to compile the first state, and what `advance` will run on that rung."""
        ahead.compile_soon(initial_state, self.program, 0)
        if self._feed.is_sampled:
            self._feed.sampler(rung).compile_ahead()
        pack, fed = self._empty(), self._feed.empty(padding.padded_shape(self.program, rung))
        arguments = *self._arranged((pack.state, pack.hyperparameters)), self._by_device(fed)
        ahead.compile_soon(
            dispatcher(self.program, self.layout),
            *devices.shapes_of_one_each(arguments, self.layout.devices),
        )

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
        dispatch, feed = dispatcher(self.program, self.layout), self._feed
        states, settings = self._to_devices((pack.state, pack.hyperparameters))
        places, stopped = self._places(pack), False
        while any(place.step < place.until for place in places) and not stopped:
            fed = self._placed(feed.batches(places))
            if self._has_compiled(dispatch, states, settings, fed):
                # The sampler returns at once. Other batches are made while the devices work.
                if feed.is_sampled:
                    feed.read_ahead(places)
                states = dispatch(states, settings, fed)
                if not feed.is_sampled:
                    feed.read_ahead(places)
                places = self._after(states, places)
                on_steps([place.step for place in places])
            stopped = self.should_stop()
            if self.layout.spans_hosts:
                stopped = bool(multihost_utils.process_allgather(np.int32(stopped)).any())
        return self._to_host(states), stopped

    def _has_compiled(self, dispatch: Any, states: TrainState, settings: Any, fed: Fed) -> bool:
        """False if a request to stop came first. Several hosts can stop only together."""
        shape = padding.shape_of(fed.batches)
        if shape not in self._compiled and not self.layout.spans_hosts:
            if not ahead.compile_unless(self.should_stop, dispatch, states, settings, fed):
                return False
            self._compiled.add(shape)
        return True

    def _places(self, pack: Stretch) -> list[Place]:
        places = []
        for slot in range(self.layout.slots):
            settings = select(pack.hyperparameters, slot)
            numbers = pack.rung, pack.state.step, pack.state.curriculum_step, pack.until
            config = self.program.configured(settings)
            places.append(Place(config, settings["aids"], *(int(x[slot]) for x in numbers)))
        return places

    def _after(self, states: TrainState, places: list[Place]) -> list[Place]:
        """It waits for the devices. A trial whose step has gone wrong goes no further."""
        numbers = self._to_host(
            (states.step, states.curriculum_step, states.finite, states.valid_data)
        )
        return [
            place._replace(
                step=step, curriculum_step=faded, until=place.until if finite and valid else step
            )
            for place, (step, faded, finite, valid) in zip(
                places, np.transpose(numbers).tolist(), strict=True
            )
        ]

    @cached_property
    def _feed(self) -> Feed:
        rows = np.arange(self.program.config.batch_size)
        if self.layout.shared:
            sharers = self.layout.devices
            shares = dict(zip(sharers, np.split(rows, len(sharers)), strict=True))
            rows = np.concatenate([shares[device] for device in jax.local_devices()])
        return Feed(self.program, self.layout.slots, rows.tolist(), self.stored)

    def _placed(self, fed: Fed) -> Fed:
        return devices.one_each(self._by_device(fed), self.layout.devices)

    def _by_device(self, fed: Fed) -> Fed:
        """From the shape [slots, room, rows, ...] to [devices, trials, room, rows, ...]."""
        if not self.layout.shared:
            return self._arranged(fed)
        count = jax.local_device_count()
        batches = jax.tree.map(lambda x: np.stack(np.split(x, count, 2)), fed.batches)
        _, *places = fed
        return Fed(batches, *self._arranged(places))

    def _to_devices(self, tree: Any) -> Any:
        return devices.one_each(self._arranged(tree), self.layout.devices)

    def _arranged(self, tree: Any) -> Any:
        """With a first axis over this process's devices."""
        count = jax.local_device_count()
        if self.layout.shared:
            return jax.tree.map(lambda x: np.broadcast_to(x, (count, *x.shape)), tree)
        return jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), tree)

    def _to_host(self, tree: Any) -> Any:
        if self.layout.shared:
            return jax.tree.map(lambda x: np.asarray(x.addressable_shards[0].data)[0], tree)
        return jax.tree.map(lambda x: np.asarray(x).reshape(-1, *x.shape[2:]), tree)


@lru_cache(maxsize=32)
def dispatcher(program: Program, layout: Layout) -> Any:
    """The compiled loop that steps each trial of a pack for as long as it has the right batch."""
    axis = devices.AXIS if layout.shared else None

    def advance(start: TrainState, settings: Hyperparameters, fed: Fed) -> TrainState:
        def is_right(state: TrainState) -> Any:
            faded = state.curriculum_step
            has_its_hints = (fed.first_curriculum_step <= faded) & (faded < fed.end_curriculum_step)
            return (fed.step == state.step) & has_its_hints

        def step(state: TrainState) -> TrainState:
            batch = select(fed.batches, is_right(state).argmax())
            return train_step(program, settings, state, batch, axis)

        def goes_on(state: TrainState) -> Any:
            return is_right(state).any() & state.finite & state.valid_data

        return jax.lax.while_loop(goes_on, step, start)

    def training_steps(*arguments: Any) -> TrainState:
        if layout.per_device > 1:
            return jax.vmap(advance)(*arguments)
        # Under `vmap` the loop would copy the state in every step.
        alone = jax.tree.map(lambda x: x[0], arguments)
        return jax.tree.map(lambda x: jnp.expand_dims(x, 0), advance(*alone))

    return devices.pmap(training_steps, layout.devices)
