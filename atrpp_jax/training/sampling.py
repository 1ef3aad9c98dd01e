"""Draws training batches on the host's CPU, by one compiled program for all models.

A batch depends on its `Order` alone, so devices, packs and restarts cannot change the data.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, ArrayLike, Bool, Int

from atrpp_jax import ahead, devices
from atrpp_jax.tasks.built import BuiltTask
from atrpp_jax.tasks.curriculum import Aids, CurriculumConfig, aids_in
from atrpp_jax.tasks.examples import Example, example_keys, stream_key
from atrpp_jax.training.config import TrainConfig

_TOKENS_PER_DEVICE = 2**16  # In one call.
_MOST_PER_DEVICE = 32
_BY_DEVICE = PartitionSpec(None, devices.AXIS)


class Order(NamedTuple):
    """Which batch is wanted."""

    data_seed: int
    place: int  # The step, or with `train.repeat_every` the step within the epoch.
    hint_rate: float
    aids: tuple[float, ...]  # In the order in which the task declares them.


def order_of(
    task: BuiltTask, config: TrainConfig, aids: Aids, step: int, curriculum_step: int
) -> Order:
    """The batch that a trial reads at that step, if its curriculum stands there."""
    assert config.data_seed is not None, "`hyperparameters_of` fills it in"
    return Order(
        data_seed=int(config.data_seed),
        place=step % config.repeat_every if config.repeat_every else step,
        hint_rate=_hint_rate(config.curriculum, curriculum_step),
        aids=tuple(float(aids.get(name, 0)) for name in _aid_names(task)),
    )


def row_keys(data_seed: Any, purpose: str, step: ArrayLike, rows: Int[Any, " rows"]) -> Array:
    """A key for each of those rows of a step's batch."""
    return example_keys(jax.random.fold_in(stream_key(data_seed, purpose), step), rows)


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Draws some `rows` of each of a task's batches."""

    task: BuiltTask
    rows: tuple[int, ...]

    @property
    def orders_per_call(self) -> int:
        """The batches that the compiled program has room for."""
        tokens = len(self.rows) * self.task.sequence_length("train")
        each = min(max(_TOKENS_PER_DEVICE // tokens, 1), _MOST_PER_DEVICE)
        return each * len(devices.host_devices())

    def draw(self, orders: Sequence[Order]) -> list[Example]:
        """A NumPy batch for each order."""
        return [finish() for finish in self.start(orders)]

    def start(self, orders: Sequence[Order]) -> list[Callable[[], Example]]:
        """Returns while the CPU is at work. For each order, a function waits for its batch."""
        size = self.orders_per_call
        finishers: list[Callable[[], Example]] = []
        for first in range(0, len(orders), size):
            some = orders[first : first + size]
            fetch = cache(partial(jax.device_get, _program(self)(*self._arguments(some))))
            finishers += [partial(_one_batch, fetch, number) for number in range(len(some))]
        return finishers

    def shapes(self) -> Example:
        """A batch, with a shape and a type in place of each array."""
        shapes = _program(self).eval_shape(*self._arguments([]))
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[2:], x.dtype), shapes)

    def compile_ahead(self) -> None:
        """Starts to compile it."""
        ahead.compile_soon(_program(self), *self._arguments([]))

    def _arguments(self, orders: Sequence[Order]) -> tuple[Order, Bool[np.ndarray, "turns cpus"]]:
        """Arrays in which the orders are dealt out to the CPU's devices in turn."""
        size = self.orders_per_call
        blank = Order(0, 0, 0.0, (0.0,) * len(_aid_names(self.task)))
        seeds, places, rates, aids = zip(*orders, *[blank] * (size - len(orders)), strict=True)

        def dealt(values: Any, dtype: Any) -> Any:
            array = np.asarray(values, dtype)
            return array.reshape(-1, len(devices.host_devices()))

        arrays = Order(
            dealt(seeds, np.int32),
            dealt(places, np.int32),
            dealt(rates, np.float32),
            tuple(dealt(values, np.float32) for values in zip(*aids, strict=True)),
        )
        is_wanted = dealt(np.arange(size) < len(orders), bool)
        return devices.placed((arrays, is_wanted), devices.host_devices(), _BY_DEVICE)


@lru_cache(maxsize=256)
def _program(sampler: Sampler) -> Any:
    @jax.jit  # So that it is traced once, and not again for its shapes.
    def batch(order: Order) -> Example:
        keys = row_keys(order.data_seed, "training", order.place, np.array(sampler.rows))
        aids = dict(zip(_aid_names(sampler.task), order.aids, strict=True))
        draw = partial(sampler.task.training_example, hint_rate=order.hint_rate, aids=aids)
        return jax.vmap(draw)(keys)._replace(hidden=None)

    def one_turn(turn: tuple[Order, Array]) -> Example:
        order, is_wanted = jax.tree.map(lambda x: x[0], turn)
        blank = jax.tree.map(jnp.zeros_like, batch.eval_shape(order))
        drawn = jax.lax.cond(is_wanted, batch, lambda _: blank, order)
        return jax.tree.map(lambda x: x[None], drawn)

    def training_batches(orders: Order, is_wanted: Array) -> Example:
        return jax.lax.map(one_turn, (orders, is_wanted))

    return devices.mapped(
        training_batches, devices.host_devices(), _BY_DEVICE, devices.COMPILE_SAMPLER
    )


@lru_cache(maxsize=256)
def _aid_names(task: BuiltTask) -> list[str]:
    return [aid.field for aid in aids_in(type(task.definition))]


def _one_batch(fetch: Callable[[], Example], number: int) -> Example:
    *arrays, hidden = fetch()
    at = divmod(number, arrays[0].shape[1])
    return Example._make([*(array[at] for array in arrays), hidden])


def _hint_rate(curriculum: CurriculumConfig, curriculum_step: int) -> float:
    """In float32, as compiled code would round it."""
    if not curriculum.hints_last(curriculum_step):
        return 0.0
    faded = np.float32(curriculum_step) / np.float32(curriculum.fade_steps)
    return float(np.float32(curriculum.hint_rate) * (1 - faded))
