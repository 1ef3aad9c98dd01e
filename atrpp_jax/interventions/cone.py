"""The fast path: recompute only what a patch can reach.

That is the rest of its block and the blocks above, from its position on. Earlier tokens enter
through the carries of the corrupted run. Start positions are rounded down to a few fixed ones, to
keep shapes static, and one block is compiled at a time, so depth adds nothing to compilation.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from atrpp_jax.interventions.interception import record, swap
from atrpp_jax.interventions.pairs import Masks, Pairs, Patched, check_range, checked, padded_chunks
from atrpp_jax.interventions.sites import check_site
from atrpp_jax.models.backbone import Backbone, Block, Params
from atrpp_jax.models.layers import at_positions
from atrpp_jax.models.mixer import Carry

_TOKENS_PER_START = 12
_MOST_STARTS = 8
_PAIRS_PER_GROUP = 32
_TOKENS_PER_CALL = 1024


class _Trace(NamedTuple):
    """One block's part in one run."""

    inputs: Float[Array, "pairs time width"]
    activation: Float[Array, "pairs time ..."]  # At the site.
    carries: tuple[Carry, ...]  # On reaching each start position.


class _Rows(NamedTuple):
    """Patches that share a layer and a start position."""

    pair: Int[Any, " rows"]
    mask: Bool[Any, "rows suffix"]
    position: Int[Any, " rows"]  # The answer's, counted from the start position.
    answer: Int[Any, " rows"]


def patch_layers(
    model: Backbone,
    params: Params,
    pairs: Pairs,
    site: str = "block_input",
    masks: Masks | None = None,
    on_pairs: Callable[[int], object] = lambda count: None,
) -> Patched:
    """Copies a site's clean activation into the corrupted run, for each layer and each mask.

    Args:
      model: A backbone. Its mixers must keep the carry contract.
      params: Its parameters.
      pairs: The clean and corrupted tokens.
      site: One of `sites.SITES`.
      masks: The positions that each patch covers. By default, each position alone.
      on_pairs: Told how many more pairs are done.

    Returns:
      Log-probabilities, with `patched` of shape `[pairs, layers, patches]`.
    """
    check_site(model.config, site)
    pairs, masks = checked(pairs, masks)
    check_range("answer", pairs.answer, model.vocabulary.answers)
    for field in ("clean", "corrupted"):
        check_range(field, getattr(pairs, field), len(model.vocabulary.parts))
    params, groups = jax.device_put(params), []
    with jax.default_matmul_precision("highest"):
        for rows in padded_chunks(len(masks), _PAIRS_PER_GROUP):
            real = int(rows[-1] - rows[0]) + 1
            wanted = masks[rows] & (np.arange(len(rows)) < real)[:, None, None]
            group = _patch_group(
                model, params, Pairs(*(field[rows] for field in pairs)), site, wanted
            )
            groups.append([field[:real] for field in group])
            on_pairs(real)
    return Patched(*map(np.concatenate, zip(*groups, strict=True)))


def _patch_group(model: Backbone, params: Params, pairs: Pairs, site: str, masks: Masks) -> Patched:
    time = masks.shape[-1]
    count = min(max(time // _TOKENS_PER_START, 1), _MOST_STARTS)
    starts = tuple(index * time // count for index in range(count))
    clean, clean_traces = _trace_run(model, params, pairs.clean, pairs, site, starts)
    corrupted, traces = _trace_run(model, params, pairs.corrupted, pairs, site, starts)

    edited = np.cumsum(pairs.clean != pairs.corrupted, -1) > 0
    reaches_answer = edited & (np.arange(time) <= pairs.position[:, None])
    patched = np.tile(corrupted[:, None, None], (1, len(traces), masks.shape[1]))
    pending = []
    for layer, (source, trace) in enumerate(zip(clean_traces, traces, strict=True)):
        # Copying an activation that is already equal changes nothing, so it costs nothing.
        differs = np.asarray(source.activation) != np.asarray(trace.activation)
        live = masks & (reaches_answer & differs.reshape(len(masks), time, -1).any(-1))[:, None]
        bucket = np.where(live.any(-1), np.searchsorted(starts, live.argmax(-1), "right") - 1, -1)
        for index, start in enumerate(starts):
            pair, patch = np.nonzero(bucket == index)
            for chunk in padded_chunks(len(pair), max(1, _TOKENS_PER_CALL // (time - start))):
                at = pair[chunk]
                rows = _Rows(
                    at, live[at, patch[chunk], start:], pairs.position[at] - start, pairs.answer[at]
                )
                result = _run_cone(
                    model, params, site, layer, index, source.activation, traces, rows
                )
                pending.append(((at, layer, patch[chunk]), result))
    for where, result in pending:
        patched[where] = result
    return Patched(clean, corrupted, patched)


def _trace_run(
    model: Backbone, params: Params, tokens: Any, pairs: Pairs, site: str, starts: tuple[int, ...]
) -> tuple[Float[np.ndarray, " pairs"], list[_Trace]]:
    x, traces = _embed(model, params, tokens), []
    for layer, block in enumerate(model.detached_blocks):
        y, activation, carries = _trace_block(block, site, starts, params[f"blocks_{layer}"], x)
        traces.append(_Trace(x, activation, carries))
        x = y
    at_answer = np.asarray(x)[np.arange(len(x)), pairs.position]
    return np.asarray(_log_probability(model, params, at_answer, pairs.answer)), traces


def _run_cone(
    model: Backbone,
    params: Params,
    site: str,
    layer: int,
    bucket: int,
    source: Array,
    traces: list[_Trace],
    rows: _Rows,
) -> Float[Array, " rows"]:
    blocks = model.detached_blocks
    x = _suffixes(traces[layer].inputs, rows)
    for above in range(layer, len(blocks)):
        last = above == len(blocks) - 1
        carry = traces[above].carries[bucket]
        x = _run_block(blocks[above], site, last, params[f"blocks_{above}"], x, carry, source, rows)
        rows = rows._replace(mask=np.zeros_like(rows.mask))
    return _log_probability(model, params, x, rows.answer)


@partial(jax.jit, static_argnums=0)
def _embed(model: Backbone, params: Params, tokens: Array) -> Any:
    return model.apply({"params": params}, tokens, method="embed")


@partial(jax.jit, static_argnums=0)
def _log_probability(model: Backbone, params: Params, x: Any, answer: Array) -> Array:
    logits: Any = model.apply({"params": params}, x, method="logits")
    return jax.nn.log_softmax(logits)[jnp.arange(len(x)), answer]


@partial(jax.jit, static_argnums=(0, 1, 2))
def _trace_block(
    block: Block, site: str, starts: tuple[int, ...], params: Params, x: Array
) -> tuple[Array, Array, tuple[Carry, ...]]:
    pieces, carries = [], [None]
    for start, end in itertools.pairwise((*starts, x.shape[1])):
        run: Any = partial(block.apply, {"params": params}, x[:, start:end], carries[-1])
        (y, carry), activation = record(run, site)
        pieces.append((y, activation))
        carries.append(carry)
    y, activation = (jnp.concatenate(part, 1) for part in zip(*pieces, strict=True))
    return y, activation, tuple(carries[:-1])


@jax.jit
def _suffixes(activation: Array, rows: _Rows) -> Array:
    return activation[rows.pair, -rows.mask.shape[1] :]


@partial(jax.jit, static_argnums=(0, 1, 2))
def _run_block(
    block: Block,
    site: str,
    last: bool,
    params: Params,
    x: Array,
    carry: Carry,
    source: Array,
    rows: _Rows,
) -> Array:
    """The last block still reads every position, but gives its output at the answer alone."""
    carry = jax.tree.map(lambda leaf: leaf[rows.pair], carry)
    mask, source = rows.mask, _suffixes(source, rows)
    positions = rows.position[:, None] if last else None
    if site != "block_input":
        mask, source = at_positions(mask, positions), at_positions(source, positions)
    run: Any = partial(block.apply, {"params": params}, x, carry, positions)
    y, _ = swap(run, site, mask, source)
    return y[:, 0] if last else y
