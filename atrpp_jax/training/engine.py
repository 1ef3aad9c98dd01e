"""Runs a pack of trials on the devices: `pmap` over devices, `vmap` over trials, a loop over steps.

When a pack spans several hosts, process 0 makes every decision and the others only follow. So hosts
can never disagree about a checkpoint or a stop.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from atrpp_jax import devices
from atrpp_jax.errors import InterruptionError
from atrpp_jax.tasks.base import Example
from atrpp_jax.training.program import Numbers, Program, numbers
from atrpp_jax.training.step import TrainState, initial_state, train_step

# Gives a trial's batch from its data seed and its step.
StoredBatches = Callable[[int, int], Example]


@dataclasses.dataclass(frozen=True)
class Layout:
    # Which devices take a part of each batch: "none" (each has trials of its own), "devices" (those
    # of this process) or "hosts" (those of every process).
    shared_by: str = "none"
    per_device: int = 1  # Trials under one `vmap`.

    @property
    def shared(self) -> bool:
        return self.shared_by != "none"

    @property
    def spans_hosts(self) -> bool:
        return self.shared_by == "hosts"

    @property
    def slots(self) -> int:
        return self.per_device * (1 if self.shared else jax.local_device_count())

    @property
    def devices(self) -> list[Any]:
        return jax.devices() if self.spans_hosts else jax.local_devices()


class Work(NamedTuple):
    """One trial, and the step to take it to. It stops early at a step that goes wrong."""

    state: TrainState
    numbers: Numbers
    until: Any


@dataclasses.dataclass(frozen=True)
class Engine:
    program: Program
    layout: Layout
    should_stop: Callable[[], bool] = lambda: False
    stored: StoredBatches | None = None

    def advance(
        self, works: Sequence[Work], on_steps: Callable[[list[int]], object] = lambda steps: None
    ) -> tuple[list[TrainState], bool]:
        """The new states, on the host, and whether any host was asked to stop."""
        idle = [works[0]._replace(until=0)] * (self.layout.slots - len(works))
        pack = jax.tree.map(lambda *leaves: np.stack(leaves), *works, *idle)
        pack = self._announce(pack._replace(until=pack.until.astype(np.int32)))
        states, stopped = self._run(pack, lambda steps: on_steps(steps[: len(works)]))
        return [jax.tree.map(lambda x, i=i: x[i], states) for i in range(len(works))], stopped

    def follow(self) -> None:
        """What the others do while process 0 calls `advance`, until it calls `dismiss`."""
        while (pack := self._announce(self._empty())).until.any():
            if self._run(pack, lambda steps: None)[1]:
                raise InterruptionError

    def dismiss(self) -> None:
        if self.layout.spans_hosts:
            self._announce(self._empty())

    def _announce(self, pack: Work) -> Work:
        return multihost_utils.broadcast_one_to_all(pack) if self.layout.spans_hosts else pack

    def _empty(self) -> Work:
        state = initial_state.eval_shape(self.program, 0)
        work = Work(state, numbers(self.program.config, 0), np.int32(0))
        return jax.tree.map(lambda x: np.zeros((self.layout.slots, *x.shape), x.dtype), work)

    def _run(self, pack: Work, on_steps: Callable[[list[int]], object]) -> tuple[TrainState, bool]:
        dispatch, stride = (
            dispatcher(self.program, self.layout),
            self.program.config.steps_per_dispatch,
        )
        states, settings = self._to_devices((pack.state, pack.numbers))
        steps, until, stopped = np.asarray(pack.state.step), pack.until, False
        while (steps < until).any() and not stopped:
            goal = np.minimum(steps + stride, until)
            batches = self._batches(pack.numbers["data_seed"], steps, goal)
            states = dispatch(states, settings, self._to_devices(goal), batches)
            steps = self._to_host(states.step)
            until = np.where(steps < goal, steps, until)
            on_steps(steps.tolist())
            stopped = self.should_stop()
            if self.layout.spans_hosts:
                stopped = bool(multihost_utils.process_allgather(np.int32(stopped)).any())
        return self._to_host(states), stopped

    def _batches(self, seeds: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> Example | None:
        """Of shape [devices, trials, steps, batch, ...]."""
        if self.stored is None:
            return None
        config, read = self.program.config, lru_cache(None)(self.stored)
        batches = [
            read(int(seed), max(min(start + offset, end - 1), 0))._replace(hidden=None)
            for seed, start, end in zip(seeds, starts, ends, strict=True)
            for offset in range(config.steps_per_dispatch)
        ]

        def arrange(*leaves: np.ndarray) -> np.ndarray:
            x = np.stack(leaves).reshape(len(seeds), -1, *leaves[0].shape)
            if not self.layout.shared:
                return x.reshape(jax.local_device_count(), -1, *x.shape[1:])
            shares = dict(
                zip(sharers := self.layout.devices, np.split(x, len(sharers), 2), strict=True)
            )
            return np.stack([shares[each] for each in jax.local_devices()])

        return devices.split_rows(jax.tree.map(arrange, *batches))

    def _to_devices(self, tree: Any) -> Any:
        count = jax.local_device_count()

        def arrange(x: np.ndarray) -> np.ndarray:
            if self.layout.shared:
                return np.broadcast_to(x, (count, *x.shape))
            return x.reshape(count, -1, *x.shape[1:])

        return devices.split_rows(jax.tree.map(arrange, tree))

    def _to_host(self, tree: Any) -> Any:
        if self.layout.shared:
            return jax.tree.map(lambda x: np.asarray(x.addressable_shards[0].data)[0], tree)
        return jax.tree.map(lambda x: np.asarray(x).reshape(-1, *x.shape[2:]), tree)


@lru_cache(maxsize=8)
def dispatcher(program: Program, layout: Layout) -> Callable[..., TrainState]:
    axis = devices.AXIS if layout.shared else None

    def advance(start: TrainState, settings: Numbers, until: Any, batches: Any) -> TrainState:
        def step(state: TrainState) -> TrainState:
            batch = jax.tree.map(lambda x: x[state.step - start.step], batches)
            return train_step(program, settings, state, batch, axis)

        return jax.lax.while_loop(
            lambda state: (state.step < until) & state.finite & state.valid_data, step, start
        )

    def advance_all(*arguments: Any) -> TrainState:
        if layout.per_device > 1:
            return jax.vmap(advance)(*arguments)
        # Under `vmap` the loop would copy the state in every step.
        alone = jax.tree.map(lambda x: x[0], arguments)
        return jax.tree.map(lambda x: jnp.expand_dims(x, 0), advance(*alone))

    return jax.pmap(advance_all, devices.AXIS, devices=layout.devices)
