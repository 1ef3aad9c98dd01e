"""A backbone and its weights as the one function that evaluation needs."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from atrpp_jax import devices
from atrpp_jax.models.backbone import Backbone, Params
from atrpp_jax.models.decoding import decode
from atrpp_jax.models.layers import at_positions
from atrpp_jax.training.evaluation import Logits, Predict

_TOKENS_PER_CALL = 2048  # For each device.
_ROWS_DECODED = 64


def predictor(model: Backbone, params: Params, feeds_back: bool = False) -> Predict:
    """With `feeds_back`, the model decodes its own answers, and never sees the true ones."""
    params = devices.replicate(params)

    def predict(tokens: Int[Any, "batch time"], positions: Int[Any, "batch outputs"]) -> Logits:
        count, time = tokens.shape
        per_device = _ROWS_DECODED if feeds_back else max(1, _TOKENS_PER_CALL // time)
        size = per_device * jax.local_device_count()
        batches: list[Array] = []
        for start in range(0, count, size):
            rows = np.minimum(np.arange(start, start + size), count - 1)
            inputs = devices.split_rows((tokens[rows], positions[rows]))
            jax.block_until_ready(batches[-2:-1])  # Each call that waits holds memory.
            batches.append(_logits(model, feeds_back, params, inputs))
        return np.concatenate(batches)[:count].astype(np.float64)

    return predict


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
