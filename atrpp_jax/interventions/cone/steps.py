"""The compiled pieces of the fast path. Each handles one block, whatever its layer."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from atrpp_jax import devices
from atrpp_jax.interventions.patcher import swapped
from atrpp_jax.interventions.sites import Swap
from atrpp_jax.interventions.taps import View, with_taps
from atrpp_jax.models.backbone import Backbone, Params
from atrpp_jax.models.block import Block
from atrpp_jax.models.layers import at_positions
from atrpp_jax.models.mixer import Carry

ALL_HEADS = -1


class Trace(NamedTuple):
    """One block's part in a run."""

    inputs: Float[Array, "pairs time width"]
    sources: dict[str, Float[Array, "pairs time heads channels"]]  # By path.
    carries: tuple[Carry, ...]  # On reaching each start position.
    clean_carries: tuple[Carry, ...] = ()
    differs: Any = None  # Where a patch can change anything.


class Rows(NamedTuple):
    """Patches that share a start position."""

    pair: Int[Any, " rows"]
    layer: Int[Any, " rows"]
    mask: Bool[Any, "rows suffix"]
    position: Int[Any, " rows"]  # The answer's, counted from the start position.
    answer: Int[Any, " rows"]


class Inputs(NamedTuple):
    """What the rows draw on, for each pair."""

    carry: Carry
    sources: dict[str, Float[Array, "pairs time heads channels"]]
    in_query: Bool[Array, "pairs time"]
    head: Int[Any, ""]
    layer: Int[Any, ""]


@partial(jax.jit, static_argnums=0, compiler_options=devices.COMPILE_MODEL)
def embed(model: Backbone, params: Params, tokens: Array) -> Any:
    """The first block's input, and which tokens belong to the query."""

    def run(params: Params, tokens: Array) -> Any:
        return model.apply({"params": params}, tokens, method="embed")[:2]

    return devices.over_rows(run, params, tokens)


@partial(jax.jit, static_argnums=(0, 1, 2), compiler_options=devices.COMPILE_MODEL)
def trace_block(
    block: Block,
    swaps: tuple[Swap, ...],
    starts: tuple[int, ...],
    params: Params,
    x: Array,
    in_query: Array,
) -> tuple[Array, Trace]:
    """The block's output, fed in pieces so that the trace has a carry at each start position."""
    sites = [site for site, _ in swaps]

    def run(params: Params, rows: tuple[Array, Array]) -> tuple[Array, Trace]:
        x, in_query = rows
        pieces, carries = [], [None]
        for start, end in itertools.pairwise((*starts, x.shape[1])):
            arguments = (x[:, start:end], carries[-1], None, in_query[:, start:end])
            piece: Any = partial(block.apply, {"params": params}, *arguments)
            (y, carry), views = with_taps(piece, sites, lambda _, view: view)
            pieces.append((y, {site.path: view for site, view in zip(sites, views, strict=True)}))
            carries.append(carry)
        y, sources = jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), *pieces)
        return y, Trace(x, sources, tuple(carries[:-1]))

    return devices.over_rows(run, params, (x, in_query))


@jax.jit
def first_inputs(activation: Array, rows: Rows) -> Array:
    """Each row's part of its pair's activation, from the start position on."""
    return devices.over_rows(_suffixes, activation, rows)


@partial(jax.jit, static_argnums=(0, 1, 2), compiler_options=devices.COMPILE_MODEL)
def run_block(
    block: Block,
    swaps: tuple[Swap, ...],
    is_last: bool,
    params: Params,
    inputs: Inputs,
    x: Array,
    rows: Rows,
) -> Array:
    """The block's output for each row, with the swaps made in the rows that patch this layer.

    The last block still reads every position, but gives its output at the answer alone.
    """

    def run(shared: tuple[Params, Inputs], own: tuple[Array, Rows]) -> Array:
        params, inputs = shared
        x, rows = own
        carry = jax.tree.map(lambda leaf: leaf[rows.pair], inputs.carry)
        positions = rows.position[:, None] if is_last else None
        mask = rows.mask & (rows.layer == inputs.layer)[:, None]

        def replace(index: int, view: View) -> View:
            site = swaps[index].site
            # A site that feeds the keys, the values or the state still has every position.
            seen = None if view.shape[1] == x.shape[1] else positions
            source = at_positions(_suffixes(inputs.sources[site.path], rows), seen)
            heads = (jnp.arange(site.heads) == inputs.head) | (inputs.head == ALL_HEADS)
            return swapped(site, view, source, at_positions(mask, seen)[..., None] & heads)

        arguments = (x, carry, positions, _suffixes(inputs.in_query, rows))
        apply: Any = partial(block.apply, {"params": params}, *arguments)
        (y, _), _ = with_taps(apply, [site for site, _ in swaps], replace)
        return y[:, 0] if is_last else y

    return devices.over_rows(run, (params, inputs), (x, rows))


@partial(jax.jit, static_argnums=0, compiler_options=devices.COMPILE_MODEL)
def score_rows(model: Backbone, params: Params, x: Any, answer: Array) -> Array:
    """The log-probability of each answer."""

    def run(params: Params, rows: Any) -> Array:
        logits: Any = model.apply({"params": params}, rows[0], method="logits")
        return jnp.take_along_axis(jax.nn.log_softmax(logits), rows[1][:, None], 1)[:, 0]

    return devices.over_rows(run, params, (x, answer))


def _suffixes(activation: Array, rows: Rows) -> Array:
    return activation[rows.pair, -rows.mask.shape[1] :]
