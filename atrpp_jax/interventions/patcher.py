"""The patcher: runs any Linen model on a batch of rows, with some of its taps replaced.

A run takes values and masks, copies the values into the taps where the masks are set, and gives
back what the taps then held. A plain run is one whose masks are empty, so one compiled program both
records and patches. The values may come from anywhere: another run, a mean, or a formula.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import lru_cache, partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, Shaped

from atrpp_jax import ahead, devices
from atrpp_jax.errors import bad_value
from atrpp_jax.interventions.model_outputs import logits_of
from atrpp_jax.interventions.protocol import SignatureConfig
from atrpp_jax.interventions.taps import Tap, View, find_taps, with_taps
from atrpp_jax.models import costs
from atrpp_jax.models.backbone import Backbone
from atrpp_jax.models.mixer import Carry

Taps = tuple[Tap, ...]
Tokens = Int[np.ndarray, "rows time"]
Values = list[Shaped[Any, "rows time heads channels"]]  # One for each tap.
TapMasks = Bool[Any, "rows taps time heads"]

_BYTES = 4


class Replacement(NamedTuple):
    """What a run copies into its taps, and where."""

    source: Values | None  # None, with empty masks, for a plain run.
    masks: TapMasks  # They end where the run's tokens do, and may start before them.


class Run(NamedTuple):
    """What a pass of the model gives."""

    output: Any
    values: Values  # With the replacements in them.


def swapped(tap: Tap, view: View, source: View, mask: Bool[Array, "batch time heads"]) -> View:
    """The swap itself, which the fast path shares."""
    if source.shape != view.shape:
        remedy = f"it gives {view.shape} where {source.shape} was expected; keep one form"
        raise bad_value("site", tap.path, remedy)
    return jnp.where(mask[..., None], source, view)


def empty_masks(taps: Taps, rows: int, time: int) -> TapMasks:
    """Masks that replace nothing, with room for the most heads."""
    return np.zeros((rows, len(taps), time, max((tap.heads for tap in taps), default=1)), bool)


def with_arrays_of(source: Carry, carry: Carry, chosen: Collection[int]) -> Carry:
    """The carry with some arrays taken from the source, by their index in `jax.tree.leaves`."""
    own, structure = jax.tree.flatten(carry)
    others = jax.tree.leaves(source)
    arrays = [others[index] if index in chosen else array for index, array in enumerate(own)]
    return jax.tree.unflatten(structure, arrays)


def tokens_per_call() -> int:
    """For each device. A CPU is fastest while a call fits its cache; an accelerator needs more."""
    return 768 if jax.default_backend() == "cpu" else 32768


class Tapped:
    """A Linen model that maps tokens to logits. Its taps and compiled programs are kept here."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.taps_by_length: dict[int, list[Tap]] = {}
        self.forward = jax.jit(
            partial(_forward, module), static_argnums=0, compiler_options=devices.COMPILE_MODEL
        )


@lru_cache(maxsize=256)
def tapped(model: Backbone) -> Tapped:
    """One for each backbone, so that its seeds share their compiled programs."""
    return Tapped(model)


class Patcher:
    """A model with its weights. The rows of a call must be as many as `devices.shareable` gives."""

    def __init__(
        self, model: Tapped, variables: Any, memory_gb: float = SignatureConfig.memory_gb
    ) -> None:
        self.model, self.module, self.memory_gb = model, model.module, memory_gb
        self.variables = devices.replicate(variables)
        self._zeros: dict[Any, Values] = {}

    def taps(self, time: int) -> list[Tap]:
        """All that the model has, on rows of this length."""
        known = self.model.taps_by_length
        if time not in known:
            row = jax.ShapeDtypeStruct((1, time), jnp.int32)
            known[time] = find_taps(partial(logits_of, self.module), self.variables, row)
        return known[time]

    def run(
        self,
        taps: Taps,
        tokens: Tokens,
        position: Int[np.ndarray, " rows"] | None,
        replacement: Replacement | None = None,
        carry: Carry = None,
    ) -> Run:
        """The log-probabilities `[rows, answers]` at each row's position, or with None all logits.

        Args:
          taps: What can be read and replaced. Each new set is a compilation.
          tokens: The rows.
          position: Where the answer is predicted, counted within `tokens`.
          replacement: What is copied in, and where.
          carry: From `read`, for a backbone that goes on from earlier tokens.
        """
        return self._call(_Plan(taps), tokens, position, replacement, carry)

    def read(
        self,
        taps: Taps,
        tokens: Tokens,
        replacement: Replacement | None = None,
        carry: Carry = None,
    ) -> Run:
        """Like `run`, but its output is the carry that a backbone has after these tokens."""
        return self._call(_Plan(taps, gives_carry=True), tokens, None, replacement, carry)

    def rows_per_call(self, taps: Taps, time: int, runs: int = 3, with_carry: bool = False) -> int:
        """As many as are fast, while `runs` passes of each stay within a third of the memory."""
        kept = sum(tap.heads * tap.channels for tap in taps)
        if isinstance(self.module, Backbone):
            working = costs.activations_per_token(self.module, time)
            working += costs.carry_size(self.module, time) / time if with_carry else 0
        else:  # A guess: a few of its widest activations, and attention scores.
            by_token = [tap for tap in self.taps(time) if tap.token_axis is not None]
            widest = max((tap.heads * tap.channels for tap in by_token), default=0)
            working = 8 * widest + 48 * time
        fitting = self.memory_gb * 2**30 / 3 / (_BYTES * time * runs * (kept + working))
        return max(1, int(min(fitting, jax.local_device_count() * tokens_per_call() / time)))

    def _call(
        self,
        plan: _Plan,
        tokens: Tokens,
        position: Any,
        replacement: Replacement | None,
        carry: Carry,
    ) -> Run:
        source, masks = replacement or (None, empty_masks(plan.taps, *tokens.shape))
        rows = _Rows(tokens, position, masks, source, carry)
        if source is None:
            rows = rows._replace(source=self._blank_source(plan, rows))
        with jax.default_matmul_precision("highest"):
            return self._forward(plan, rows)

    def _forward(self, plan: _Plan, rows: _Rows) -> Run:
        return self.model.forward(plan, self.variables, rows)

    def _blank_source(self, plan: _Plan, rows: _Rows) -> Values:
        """Zeros for a run that copies nothing, so that it needs no program of its own."""
        taps, (count, time) = plan.taps, rows.tokens.shape
        key = plan, rows.masks.shape, time
        if key not in self._zeros:
            if taps and plan.feeds_a_piece(rows):  # There a tap may hold the earlier tokens too.
                run = self.model.forward.eval_shape(plan, self.variables, rows)
                shapes = [value.shape for value in run.values]
            else:
                shapes = [
                    (count, 1 if tap.token_axis is None else time, tap.heads, tap.channels)
                    for tap in taps
                ]
            zeros = [np.zeros(shape, tap.dtype) for shape, tap in zip(shapes, taps, strict=True)]
            self._zeros[key] = devices.split_rows(zeros)
        return self._zeros[key]


class Rehearsal(Patcher):
    """It runs nothing and gives zeros, but starts to compile what a `Patcher` would run."""

    def __init__(self, model: Backbone, memory_gb: float) -> None:
        super().__init__(tapped(model), {}, memory_gb)
        self.variables = devices.replicated_shapes({"params": costs.parameter_shapes(model)})

    def _forward(self, plan: _Plan, rows: _Rows) -> Run:
        shapes = ahead.compile_soon(self.model.forward, plan, self.variables, rows)
        return devices.split_rows(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes))


class _Plan(NamedTuple):
    """What a compiled program does."""

    taps: Taps
    gives_carry: bool = False

    def feeds_a_piece(self, rows: _Rows) -> bool:
        """Whether the tokens are only the start or the rest of their rows."""
        return self.gives_carry or rows.carry is not None


class _Rows(NamedTuple):
    tokens: Any
    position: Any
    masks: Any
    source: Any
    carry: Any


def _forward(module: nn.Module, plan: _Plan, variables: Any, rows: _Rows) -> Run:
    run = partial(_run_rows, module, plan)

    def row_by_row(variables: Any, rows: _Rows) -> Run:
        """Slower, but right for any model: each row is a batch of its own."""
        in_batches_of_one = jax.tree.map(lambda array: array[:, None], rows)
        results = jax.vmap(partial(run, variables))(in_batches_of_one)
        return jax.tree.map(lambda array: array[:, 0], results)

    takes_batches = _has_batch_axes(module, plan.taps, variables, time=rows.masks.shape[2])
    return devices.over_rows(run if takes_batches else row_by_row, variables, rows)


def _has_batch_axes(module: nn.Module, taps: Taps, variables: Any, time: int) -> bool:
    """Whether the model keeps rows apart, and each of these taps has an axis over them."""
    if not isinstance(module, Backbone):
        return False
    if not taps or not module.own_mixers:  # Tests hold the shipped mixers to it.
        return True

    def views(variables: Any, tokens: Array) -> list[View]:
        return with_taps(partial(module.apply, variables, tokens), taps, lambda _, view: view)[1]

    two_rows = jax.ShapeDtypeStruct((2, time), jnp.int32)
    return all(len(view) == 2 for view in jax.eval_shape(views, variables, two_rows))


def _run_rows(module: nn.Module, plan: _Plan, variables: Any, rows: _Rows) -> Run:
    def apply() -> Any:
        if plan.feeds_a_piece(rows):
            return module.apply(variables, rows.tokens, rows.carry, method="stream")
        return logits_of(module, variables, rows.tokens), None

    def replace(index: int, view: View) -> View:
        if rows.source is None:
            return view
        _, time, heads, _ = view.shape
        mask = rows.masks[:, index, -time:, :heads]
        return swapped(plan.taps[index], view, rows.source[index], mask)

    (logits, carry), values = with_taps(apply, plan.taps, replace)
    if plan.gives_carry:
        return Run(carry, values)
    if rows.position is None:
        return Run(logits, values)
    at_answer = logits[jnp.arange(len(logits)), rows.position]
    return Run(jax.nn.log_softmax(at_answer.astype(jnp.float32)), values)
