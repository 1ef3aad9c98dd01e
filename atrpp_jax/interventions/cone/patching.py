"""The causal cone, the patcher's fast path: recompute only what a patch can reach.

That is the rest of its block and the blocks above, from its position on. Earlier tokens enter
through the carries of the corrupted run. Start positions are rounded down to a few fixed ones, to
keep shapes static, and one block is compiled at a time, so depth adds nothing to compilation.
"""

from __future__ import annotations

import collections
import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from atrpp_jax import ahead, devices
from atrpp_jax.interventions import general
from atrpp_jax.interventions.cone import steps
from atrpp_jax.interventions.cone.sizes import Sizes, sizes_for
from atrpp_jax.interventions.cone.steps import Rows, Trace
from atrpp_jax.interventions.cone.streaming import can_stream
from atrpp_jax.interventions.model_outputs import check_inputs
from atrpp_jax.interventions.pairs import Masks, Pairs, Patched, checked, padded_chunks
from atrpp_jax.interventions.protocol import SignatureConfig
from atrpp_jax.interventions.sites import SiteSwaps, Swap, find_swaps
from atrpp_jax.models import costs
from atrpp_jax.models.backbone import Backbone, Params
from atrpp_jax.models.contract import check_contracts

_CALLS_IN_FLIGHT = 6  # Dispatch runs ahead of the devices, and each waiting call holds memory.


def patch_layers(
    model: Backbone,
    params: Params,
    pairs: Pairs,
    site: str = "block_input",
    masks: Masks | None = None,
    memory_gb: float = SignatureConfig.memory_gb,
    on_progress: Callable[[float], object] = lambda pairs: None,
) -> Patched:
    """Copies a site's clean activation into the corrupted run, for each layer and each mask.

    Args:
      model: A backbone.
      params: Its parameters.
      pairs: The clean and corrupted tokens.
      site: Its name. One that cannot be fed in pieces goes to the general path.
      masks: The positions that each patch covers. By default, each position alone.
      memory_gb: What the activations and carries may take up.
      on_progress: Told how many more pairs are done, in fractions.

    Returns:
      Log-probabilities. `patched` is `[pairs, layers, patches]`, and NaN where there is no site.
    """
    pairs, masks = checked(pairs, masks)
    swaps = find_swaps(model, site, masks)
    check_inputs(model, {"params": params}, np.concatenate(pairs[:2]), pairs.answer)
    check_contracts(model, masks.shape[-1])
    sizes = sizes_for(model, swaps, masks.shape[-1], masks.shape[1], memory_gb)
    if not can_stream(model, swaps, sizes.starts, masks.shape[-1]):
        return general.patch_layers(model, params, pairs, site, masks, memory_gb, on_progress)
    cone = _Cone(model, devices.replicate(params), swaps, sizes, operator.call)
    groups = []
    with jax.default_matmul_precision("highest"):
        for rows in padded_chunks(len(masks), devices.shareable(sizes.pairs)):
            group = Pairs(*(field[rows] for field in pairs))
            groups.append(cone.patch(group, masks[rows[0] : rows[-1] + 1], on_progress))
    return Patched(*map(np.concatenate, zip(*groups, strict=True)))


def compile_ahead(model: Backbone, site: str, time: int, patches: int, memory_gb: float) -> None:
    """Starts to compile what `patch_layers` runs for that many masks on rows of that length."""
    swaps = find_swaps(model, site)
    sizes = sizes_for(model, swaps, time, patches, memory_gb)
    with jax.default_matmul_precision("highest"):
        for bucket in range(len(sizes.starts)):
            _compile_calls(model, swaps, sizes, time, bucket)


@lru_cache(maxsize=1024)
def _compile_calls(model: Backbone, site: SiteSwaps, sizes: Sizes, time: int, bucket: int) -> None:
    """It goes through the steps of a patch from one start position, with shapes for arrays."""
    params = devices.replicated_shapes(costs.parameter_shapes(model))
    cone = _Cone(model, params, site, sizes, ahead.compile_by_rows)
    pairs, suffix = devices.shareable(sizes.pairs), time - sizes.starts[bucket]

    def numbers(*shape: int, dtype: Any = np.int32) -> Any:
        return devices.split_shapes(np.empty(shape, dtype))

    x, traces, in_query = cone.run_plain(numbers(pairs, time))
    cone.call(
        steps.score_rows, model, params, numbers(pairs, x.shape[-1], dtype=x.dtype), numbers(pairs)
    )
    traces = [trace._replace(clean_carries=trace.carries) for trace in traces]
    each = numbers(sizes.rows(suffix))
    rows = Rows(each, each, numbers(len(each), suffix, dtype=bool), each, each)
    cone.run_patched(0, bucket, *devices.replicated_shapes((traces, in_query)), rows)


class _Call(NamedTuple):
    """Patches that share a start position, and so a compiled program."""

    bucket: int  # The index of that position.
    layer: Int[np.ndarray, " rows"]
    pair: Int[np.ndarray, " rows"]
    patch: Int[np.ndarray, " rows"]


def _results(run: Callable[[_Call], Array], calls: Sequence[_Call]) -> Iterator[Array]:
    """Of each call in turn, with the next few started already."""
    pending: collections.deque[Array] = collections.deque()
    for call in calls:
        pending.append(run(call))
        if len(pending) > _CALLS_IN_FLIGHT:
            yield pending.popleft()
    yield from pending


@dataclasses.dataclass(frozen=True)
class _Cone:
    model: Backbone
    params: Params
    site: SiteSwaps
    sizes: Sizes
    call: Callable[..., Any]  # Is given each compiled function, and its arguments.

    def patch(self, pairs: Pairs, masks: Masks, on_progress: Callable[[float], object]) -> Patched:
        """For one group of pairs. Those beyond the masks are padding."""
        count, layers, time = len(masks), self.model.config.layers, masks.shape[-1]
        edited = np.cumsum(pairs.clean != pairs.corrupted, -1) > 0
        reaches_answer = (edited & (np.arange(time) <= pairs.position[:, None]))[:count]
        for bucket in np.setdiff1d(self._buckets(masks, reaches_answer), [-1]).tolist():
            _compile_calls(self.model, self.site, self.sizes, time, bucket)

        clean, clean_traces, _ = self._trace(pairs.clean, pairs, self.site.is_state)
        corrupted, traces, in_query = self._trace(pairs.corrupted, pairs, True)
        traces = list(map(self._merged, self.site.by_layer, clean_traces, traces))
        del clean_traces
        in_query = devices.replicate(in_query)

        patched = np.tile(corrupted[:count, None, None], (1, layers, masks.shape[1]))
        patched[:, [not swaps for swaps in self.site.by_layer]] = np.nan
        live = np.stack([reaches_answer & trace.differs[:count] for trace in traces])
        calls = self._calls(masks, live)

        def run(call: _Call) -> Array:
            rows = devices.split_rows(self._rows(call, pairs, masks, live))
            return self.run_patched(int(call.layer[0]), call.bucket, traces, in_query, rows)

        for call, result in zip(calls, _results(run, calls), strict=True):
            patched[call.pair, call.layer, call.patch] = result
            on_progress(count / len(calls))
        return Patched(clean[:count], corrupted[:count], patched)

    def run_plain(self, tokens: Array) -> tuple[Array, list[Trace], Bool[Array, "pairs time"]]:
        """The last block's output, each block's trace, and which tokens are in the query."""
        x, in_query = self.call(steps.embed, self.model, self.params, tokens)
        traces, starts = [], self.sizes.starts
        for layer, block in enumerate(self.model.detached_blocks):
            swaps, params = self.site.by_layer[layer], self.model.block_params(self.params, layer)
            x, trace = self.call(steps.trace_block, block, swaps, starts, params, x, in_query)
            traces.append(trace)
        return x, traces, in_query

    def _trace(
        self, tokens: Any, pairs: Pairs, with_carries: bool
    ) -> tuple[Float[np.ndarray, " pairs"], list[Trace], Bool[Array, "pairs time"]]:
        x, traces, in_query = self.run_plain(devices.split_rows(tokens))
        if not with_carries:
            traces = [trace._replace(carries=()) for trace in traces]
        at_answer = np.asarray(x)[np.arange(len(x)), pairs.position]
        scores = steps.score_rows(
            self.model, self.params, *devices.split_rows((at_answer, pairs.answer))
        )
        return np.asarray(scores), traces, in_query

    def _merged(self, swaps: tuple[Swap, ...], clean: Trace, corrupted: Trace) -> Trace:
        """The corrupted run, with what a patch takes from the clean one."""
        taken = [swap.site.path for swap in swaps if swap.from_clean]
        # Copying an activation that is already equal changes nothing, so it need cost nothing.
        differs = np.zeros(clean.inputs.shape[:2], bool)
        for path in taken:
            unequal = np.asarray(clean.sources[path]) != np.asarray(corrupted.sources[path])
            differs |= unequal.reshape(*differs.shape, -1).any(-1)
        sources = {**corrupted.sources, **{path: clean.sources[path] for path in taken}}
        # Any device may take any pair's patches.
        merged = devices.replicate(corrupted._replace(sources=sources, clean_carries=clean.carries))
        return merged._replace(
            differs=np.cumsum(differs, -1) > 0 if self.site.is_state else differs
        )

    def _calls(self, masks: Masks, live: Bool[np.ndarray, "layers pairs time"]) -> list[_Call]:
        """Every patch that can change anything, in calls of fixed sizes.

        Rows come in the order of their layers, and those of the next layer fill a call up. They
        pass through the blocks below their own unpatched. A state patch starts from another carry,
        and so cannot share a call in that way.
        """
        starts, time = self.sizes.starts, masks.shape[-1]
        buckets = np.stack([self._buckets(masks, live_in_layer) for live_in_layer in live])
        calls = []
        for bucket, start in enumerate(starts):
            found = np.argwhere(buckets == bucket)
            ends: Any = np.flatnonzero(np.diff(found[:, 0])) + 1 if self.site.is_state else []
            for part in np.split(found, ends):
                calls += [
                    _Call(bucket, *part[chunk].T)
                    for chunk in padded_chunks(len(part), self.sizes.rows(time - start))
                ]
        return calls

    def _buckets(self, masks: Masks, live: Bool[np.ndarray, "pairs time"]) -> np.ndarray:
        """For each patch, the last start position at or before its first effect, or else -1."""
        acting = masks & live[:, None]
        latest = np.searchsorted(self.sizes.starts, acting.argmax(-1), "right") - 1
        return np.where(acting.any(-1), latest, -1)

    def _rows(
        self, call: _Call, pairs: Pairs, masks: Masks, live: Bool[np.ndarray, "layers pairs time"]
    ) -> Rows:
        bucket, layer, pair, patch = call
        start = self.sizes.starts[bucket]
        mask = self.site.covered(masks[pair, patch, start:] & live[layer, pair, start:])
        return Rows(pair, layer, mask, pairs.position[pair] - start, pairs.answer[pair])

    def run_patched(
        self, layer: int, bucket: int, traces: list[Trace], in_query: Array, rows: Rows
    ) -> Array:
        """The log-probability of each row's answer, from the input of that layer on."""
        blocks = self.model.detached_blocks
        head = np.int32(steps.ALL_HEADS if self.site.head is None else self.site.head)
        x = self.call(steps.first_inputs, traces[layer].inputs, rows)
        for above in range(layer, len(blocks)):
            trace = traces[above]
            carry = trace.carries[bucket]
            if above == layer and self.site.is_state and carry is not None:
                carry = carry._replace(mixer=trace.clean_carries[bucket].mixer)
            inputs = steps.Inputs(carry, trace.sources, in_query, head, np.int32(above))
            swaps, params = self.site.by_layer[above], self.model.block_params(self.params, above)
            is_last = above == len(blocks) - 1
            x = self.call(steps.run_block, blocks[above], swaps, is_last, params, inputs, x, rows)
        return self.call(steps.score_rows, self.model, self.params, x, rows.answer)
