"""The compiled pieces of the fast path. Each handles one block, whatever its layer."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from atrpp_jax import devices
from atrpp_jax.interventions.interception import record, swap
from atrpp_jax.models.backbone import Backbone, Params
from atrpp_jax.models.block import Block
from atrpp_jax.models.layers import at_positions
from atrpp_jax.models.mixer import Carry

# These sites see every position, even in a block that gives its output at a few.
_BEFORE_SELECTION = ("block_input", "mixer_input")


class Trace(NamedTuple):
    """One block's part in a run."""

    inputs: Float[Array, "pairs time width"]
    sources: dict[str, Float[Array, "pairs time ..."]]  # By path.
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
    sources: dict[str, Float[Array, "pairs time ..."]]
    in_query: Bool[Array, "pairs time"]
    heads: Bool[Any, " heads"] | None
    layer: Int[Any, ""]


@partial(jax.jit, static_argnums=0)
def embed(model: Backbone, params: Params, tokens: Array) -> Any:
    def run(params: Params, tokens: Array) -> Any:
        return model.apply({"params": params}, tokens, method="embed")[:2]

    return devices.over_rows(run, params, tokens)


@partial(jax.jit, static_argnums=(0, 1, 2))
def trace_block(
    block: Block,
    paths: tuple[str, ...],
    starts: tuple[int, ...],
    params: Params,
    x: Array,
    in_query: Array,
) -> tuple[Array, Trace]:
    def run(params: Params, rows: tuple[Array, Array]) -> tuple[Array, Trace]:
        x, in_query = rows
        pieces, carries = [], [None]
        for start, end in itertools.pairwise((*starts, x.shape[1])):
            arguments = (x[:, start:end], carries[-1], None, in_query[:, start:end])
            piece: Any = partial(block.apply, {"params": params}, *arguments)
            (y, carry), seen = record(piece, paths)
            pieces.append((y, seen))
            carries.append(carry)
        y, sources = jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), *pieces)
        return y, Trace(x, sources, tuple(carries[:-1]))

    return devices.over_rows(run, params, (x, in_query))


@jax.jit
def first_inputs(activation: Array, rows: Rows) -> Array:
    return devices.over_rows(_suffixes, activation, rows)


@partial(jax.jit, static_argnums=(0, 1))
def run_block(
    block: Block, last: bool, params: Params, inputs: Inputs, x: Array, rows: Rows
) -> Array:
    return devices.over_rows(
        lambda shared, own: _run_block(block, last, *shared, *own), (params, inputs), (x, rows)
    )


@partial(jax.jit, static_argnums=0)
def score_rows(model: Backbone, params: Params, x: Any, answer: Array) -> Array:
    """The log-probability of each answer."""

    def run(params: Params, rows: Any) -> Array:
        logits: Any = model.apply({"params": params}, rows[0], method="logits")
        return jnp.take_along_axis(jax.nn.log_softmax(logits), rows[1][:, None], 1)[:, 0]

    return devices.over_rows(run, params, (x, answer))


def _suffixes(activation: Array, rows: Rows) -> Array:
    return activation[rows.pair, -rows.mask.shape[1] :]


def _run_block(
    block: Block, last: bool, params: Params, inputs: Inputs, x: Array, rows: Rows
) -> Array:
    """The last block still reads every position, but gives its output at the answer alone."""
    carry = jax.tree.map(lambda leaf: leaf[rows.pair], inputs.carry)
    positions, replacements = rows.position[:, None] if last else None, {}
    for path, source in inputs.sources.items():
        inside = path.startswith("mixer/") and not block.mixer.selects_outputs
        seen = None if inside or path in _BEFORE_SELECTION else positions
        mask = rows.mask & (rows.layer == inputs.layer)[:, None]
        replacements[path] = at_positions(mask, seen), at_positions(_suffixes(source, rows), seen)
    arguments = (x, carry, positions, _suffixes(inputs.in_query, rows))
    run: Any = partial(block.apply, {"params": params}, *arguments)
    y, _ = swap(run, replacements, inputs.heads)
    return y[:, 0] if last else y
