"""A backbone and its weights as the one function that evaluation needs."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from atrpp_jax import ahead, devices
from atrpp_jax.models import costs
from atrpp_jax.models.backbone import Backbone, Params
from atrpp_jax.models.decoding import decode
from atrpp_jax.models.layers import at_positions
from atrpp_jax.training.evaluation import Logits, Predict

_TOKENS_PER_CALL = 2048  # For each device.
_TOKENS_PER_PADDED_CALL = 2**14
_LONGEST_PADDED = 1024
_ROWS_DECODED = 64


class _Call(NamedTuple):
    """The shape that the compiled function takes."""

    rows: int
    time: int
    outputs: int


def predictor(model: Backbone, params: Params, feeds_back: bool = False) -> Predict:
    """With `feeds_back`, the model decodes its own answers, and never sees the true ones."""
    params = devices.replicate(params)

    def predict(tokens: Int[Any, "batch time"], positions: Int[Any, "batch outputs"]) -> Logits:
        (count, time), outputs = tokens.shape, positions.shape[1]
        call = _call_for(model, feeds_back, time, outputs)
        tokens = np.pad(tokens, [(0, 0), (0, call.time - time)])
        positions = np.pad(positions, [(0, 0), (0, call.outputs - outputs)])
        batches: list[Array] = []
        for start in range(0, count, call.rows):
            rows = np.minimum(np.arange(start, start + call.rows), count - 1)
            inputs = devices.split_rows((tokens[rows], positions[rows]))
            jax.block_until_ready(batches[-2:-1])  # Each call that waits holds memory.
            batches.append(_logits(model, feeds_back, params, inputs))
        return np.concatenate(batches)[:count, :outputs].astype(np.float64)

    return predict


def compile_ahead(model: Backbone, feeds_back: bool, time: int, outputs: int) -> None:
    """Starts to compile what a `predictor` runs on rows of that many tokens and answers."""
    call = _call_for(model, feeds_back, time, outputs)
    rows = tuple(np.zeros((call.rows, size), np.int32) for size in (call.time, call.outputs))
    params = devices.replicated_shapes(costs.parameter_shapes(model))
    ahead.compile_soon(_logits, model, feeds_back, params, devices.split_shapes(rows))


def _call_for(model: Backbone, feeds_back: bool, time: int, outputs: int) -> _Call:
    """On an accelerator, a small model pads all splits and rungs to one length and one program."""
    count, config, longest = jax.local_device_count(), model.config, model.vocabulary.length
    if feeds_back:
        return _Call(count * _ROWS_DECODED, time, outputs)
    is_free = devices.padding_is_free(_TOKENS_PER_PADDED_CALL * config.width * config.layers)
    if is_free and outputs <= time <= longest <= _LONGEST_PADDED:
        rows = count * (_TOKENS_PER_PADDED_CALL // longest)
        return _Call(rows, longest, longest if outputs == time else outputs)
    return _Call(count * max(1, _TOKENS_PER_CALL // time), time, outputs)


@partial(jax.jit, static_argnums=(0, 1), compiler_options=devices.COMPILE_MODEL)
def _logits(model: Backbone, feeds_back: bool, params: Params, rows: tuple[Array, Array]) -> Any:
    def run(params: Params, rows: tuple[Array, Array]) -> Any:
        tokens, positions = rows
        if not feeds_back:
            dense = positions.shape == tokens.shape
            return model.apply({"params": params}, tokens, None if dense else positions)
        generated = (jnp.arange(tokens.shape[1])[:, None] == positions[:, None] + 1).any(-1)
        return at_positions(decode(model, params, tokens, generated), positions)

    with jax.default_matmul_precision("highest"):
        return devices.over_rows(run, params, rows)
