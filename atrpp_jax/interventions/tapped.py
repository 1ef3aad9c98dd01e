"""Runs a model on one row with some of its taps read or replaced, and maps that over many rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from atrpp_jax import devices
from atrpp_jax.interventions.cone.sizes import tokens_per_call
from atrpp_jax.interventions.model_outputs import logits_of
from atrpp_jax.interventions.pairs import Pairs, padded_chunks
from atrpp_jax.interventions.taps import Address, Tap, View, find_taps, intercept
from atrpp_jax.models import costs
from atrpp_jax.models.backbone import Backbone

_BYTES = 4


class Plan(NamedTuple):
    """What a compiled program can reach. Masks then choose among that, with no new compilation."""

    taps: tuple[Tap, ...]
    cut: int = 0  # If above 0, the row is fed in two pieces, and the first has this many tokens.
    carried: tuple[int, ...] = ()  # Arrays of the carry between them, by their index in its leaves.


class Values(NamedTuple):
    """What a run had at each place of a plan."""

    taps: list[list[View]]  # By piece, and then by tap.
    carried: list[Array]


class Chosen(NamedTuple):
    """Which of a plan's places are replaced."""

    taps: list[Bool[Any, "*rows time heads"]]
    carried: list[Bool[Any, "*rows"]]


class Rows(NamedTuple):
    """Runs to make, each with its own patch."""

    tokens: Int[Any, "*rows time"]
    source: Int[Any, "*rows time"]  # The tokens of the run that the patch is copied from.
    position: Int[Any, "*rows"]
    answer: Int[Any, "*rows"]
    chosen: Any  # `Chosen`, or what another function than `patched_score` needs.


# From the model, a plan, what all rows share and one row, to that row's result.
RowFunction = Callable[["Tapped", Plan, Any, Any], Any]


class Tapped:
    """A Linen model that maps tokens to logits. Compiled programs are kept with this object."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._taps: dict[int, list[Tap]] = {}

    def taps(self, variables: Any, time: int) -> list[Tap]:
        """All that the model has, on rows of this length."""
        if time not in self._taps:
            self._taps[time] = find_taps(partial(logits_of, self.module), variables, time)
        return self._taps[time]

    def run(
        self,
        variables: Any,
        tokens: Int[Array, " time"],
        plan: Plan,
        source: Values | None = None,
        chosen: Chosen | None = None,
    ) -> tuple[Float[Array, "time answers"], Values]:
        """The logits of one row, and its values. Those that are `chosen` come from `source`."""
        seen = Values([], [])

        def piece(apply: Callable[[], Any], end: int) -> Any:
            number = len(seen.taps)

            def replaced(index: int, view: View) -> View:
                if source is None or chosen is None:
                    return view
                mask = chosen.taps[index][end - len(view) : end]
                return jnp.where(mask[..., None], source.taps[number][index], view)

            output, views = with_taps(apply, plan.taps, replaced)
            seen.taps.append(views)
            return output

        if not plan.cut:
            logits = piece(lambda: logits_of(self.module, variables, tokens[None]), len(tokens))
            return logits[0], seen

        stream = partial(self.module.apply, variables, method="stream")
        first, carry = piece(lambda: stream(tokens[None, : plan.cut]), plan.cut)
        arrays, structure = jax.tree.flatten(carry)
        for index, leaf in enumerate(plan.carried):
            if source is not None and chosen is not None:
                copied = source.carried[index].astype(arrays[leaf].dtype)
                arrays[leaf] = jnp.where(chosen.carried[index], copied, arrays[leaf])
            seen.carried.append(arrays[leaf])
        carry = jax.tree.unflatten(structure, arrays)
        second, _ = piece(lambda: stream(tokens[None, plan.cut :], carry), len(tokens))
        return jnp.concatenate([first[0], second[0]]), seen

    def map_rows(
        self,
        function: RowFunction,
        plan: Plan,
        shared: Any,
        rows_at: Callable[[Int[np.ndarray, " rows"]], Any],
        count: int,
        size: int,
    ) -> Iterator[tuple[slice, Any]]:
        """The results of `count` rows, `size` at a time. `rows_at` makes them by number."""
        size = devices.shareable(min(size, 2 ** (count - 1).bit_length()))
        shared = devices.replicate(shared)
        for numbers in padded_chunks(count, size):
            rows = devices.split_rows(rows_at(numbers))
            with jax.default_matmul_precision("highest"):
                results = jax.device_get(_mapped(function, self, plan, shared, rows))
            used = numbers[-1] + 1 - numbers[0]
            yield slice(numbers[0], numbers[-1] + 1), _first_rows(results, used)

    def rows_per_call(self, plan: Plan, time: int, memory_gb: float, runs: int = 2) -> int:
        """As many as are fast, while `runs` passes of each stay within a third of the memory."""
        kept = sum(tap.heads * tap.channels for tap in plan.taps)
        if isinstance(self.module, Backbone):
            working = costs.activations_per_token(self.module, time)
            working += costs.state_size(self.module, time) / time if plan.cut else 0
        else:  # A guess: a few of its widest activations, and attention scores.
            widest = max(tap.heads * tap.channels for tap in self._taps[time])
            working = 8 * widest + 48 * time
        fitting = memory_gb * 2**30 / 3 / (_BYTES * time * runs * (kept + working))
        return max(1, int(min(fitting, jax.local_device_count() * tokens_per_call() / time)))


@lru_cache(maxsize=256)
def tapped(model: Backbone) -> Tapped:
    """One for each backbone, so that its seeds share their compiled programs."""
    return Tapped(model)


def with_taps(
    run: Callable[[], Any], taps: Sequence[Tap], change: Callable[[int, View], View]
) -> tuple[Any, list[View]]:
    """Calls `run` with each tap passed through `change(index, view)`, and gives those views too."""
    index_of = {tap.address: index for index, tap in enumerate(taps)}
    views = {}

    def change_array(address: Address, _: nn.Module, array: Array) -> Array:
        if (index := index_of.get(address)) is None:
            return array
        view = taps[index].view(array)
        views[index] = change(index, view)
        return array if views[index] is view else taps[index].restore(views[index], array)

    output = intercept(run, change_array)
    return output, [views[index] for index in range(len(taps))]


def answer_score(logits: Float[Array, "time answers"], row: Rows | Pairs) -> Float[Array, ""]:
    """The log-probability of the row's answer."""
    return jax.nn.log_softmax(logits[row.position].astype(jnp.float32))[row.answer]


def patched_score(model: Tapped, plan: Plan, variables: Any, row: Rows) -> Float[Array, ""]:
    """The row's score, with the chosen values copied from a run on its source."""
    _, source = model.run(variables, row.source, plan)
    logits, _ = model.run(variables, row.tokens, plan, source, row.chosen)
    return answer_score(logits, row)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _mapped(function: RowFunction, model: Tapped, plan: Plan, shared: Any, rows: Any) -> Any:
    def on_one_device(shared: Any, rows: Any) -> Any:
        return jax.vmap(partial(function, model, plan, shared))(rows)

    return devices.over_rows(on_one_device, shared, rows)


def _first_rows(results: Any, count: int) -> Any:
    return jax.tree.map(lambda array: array[:count], results)
