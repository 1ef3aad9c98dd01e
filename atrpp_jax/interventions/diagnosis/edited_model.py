"""Runs a model with some tokens blanked, and its attention sharpened or pointed.

One compiled program serves every repair, since the edits are its inputs.
"""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from atrpp_jax import devices
from atrpp_jax.interventions.diagnosis import softmaxes
from atrpp_jax.interventions.interception import intercept
from atrpp_jax.interventions.pairs import padded_chunks
from atrpp_jax.interventions.patcher import tokens_per_call
from atrpp_jax.interventions.replay import replay
from atrpp_jax.models import costs
from atrpp_jax.models.backbone import Backbone, Params
from atrpp_jax.models.layers import MAPS

_BYTES = 4
_COPIES_OF_SCORES = 4


class Rows(NamedTuple):
    """What is run. A field with a default may have one value for all rows."""

    tokens: Any  # [rows, time]
    position: Any  # Where the answer is asked for.
    is_blank: Any = False  # By token, whether every mixer gets zeros in its place.
    sharpness: Any = 1.0  # It multiplies all attention scores.
    layer: Any = -1  # The attention layer in which `position` is pointed.
    target: Any = -1  # The token that it is pointed at.


class EditedModel:
    """A backbone with its weights, and what a call of it may hold."""

    def __init__(self, model: Backbone, params: Params, memory_gb: float) -> None:
        self._model, self._params = model, devices.replicate(params)
        self._memory = memory_gb * 2**30
        self.attention_layers = 0  # Those that can be edited. It is known after the first run.

    def answers(self, rows: Rows) -> Int[np.ndarray, " rows"]:
        """The likeliest answer to each row, or -1 if the logits are not finite."""
        count, time = rows.tokens.shape
        arrays = Rows(
            rows.tokens.astype(np.int32),
            np.full(count, rows.position, np.int32),
            np.full((count, time), rows.is_blank),
            np.full(count, rows.sharpness, np.float32),
            np.full(count, rows.layer, np.int32),
            np.full(count, rows.target, np.int32),
        )

        # A long window is computed in blocks, unless it is asked for its whole attention map.
        working = _BYTES * time * costs.activations_per_token(self._model, time)
        whole_maps = _BYTES * _COPIES_OF_SCORES * self._model.config.heads * time**2
        has_room = working + whole_maps <= self._memory / 2
        fitting = self._memory / 2 / (working + has_room * whole_maps)
        fast = jax.local_device_count() * tokens_per_call() / time
        given = np.empty(count, int)
        for some in padded_chunks(count, devices.shareable(int(min(fitting, fast)))):
            batch = devices.split_rows(Rows(*(array[some] for array in arrays)))
            given[some], layers = jax.device_get(_run(self._model, has_room, self._params, batch))
        self.attention_layers = int(layers[0])
        return given


@partial(jax.jit, static_argnums=(0, 1), compiler_options=devices.COMPILE_MODEL)
def _run(model: Backbone, with_maps: bool, params: Params, rows: Rows) -> tuple[Array, Array]:
    """Each row runs as a batch of its own, so any axis before a softmax's last two is a head."""
    each_row = jax.vmap(partial(_run_row, model, with_maps), (None, 0))
    with jax.default_matmul_precision("highest"):
        return devices.over_rows(each_row, params, rows)


def _run_row(model: Backbone, with_maps: bool, params: Params, row: Rows) -> tuple[Array, Array]:
    mixer_inputs = {f"blocks_{layer}/mixer_input" for layer in range(model.config.layers)}

    def blanked(_path: str, _place: str, x: Array) -> Array:
        return jnp.where(row.is_blank[: x.shape[1], None], 0, x)

    def logits_of(tokens: Array) -> Array:
        inputs = {"params": params}, tokens[None], row.position[None, None]
        run = partial(model.apply, *inputs, mutable=[MAPS] if with_maps else [])
        return intercept(run, mixer_inputs, blanked)[0][0, 0]

    time, program = len(row.tokens), jax.make_jaxpr(logits_of)(row.tokens)
    found = list(softmaxes.softmaxes(program.jaxpr))
    attention = [x for x in found if softmaxes.shape_of(x)[-2:] in ((time, time), (1, time))]
    if attention and model.own_mixers:  # A softmax over channels may have that size by chance.
        shorter = softmaxes.softmaxes(jax.make_jaxpr(logits_of)(row.tokens[:-1]).jaxpr)
        both = zip(found, shorter, strict=False)
        fixed = {id(ours) for ours, other in both if softmaxes.shape_of(other)[-1] == time}
        attention = [equation for equation in attention if id(equation) not in fixed]

    layers, edited = itertools.count(), set(map(id, attention))

    def edit(z: Array) -> Array:
        target = jnp.where(row.layer == next(layers), row.target, -1)
        return softmaxes.pointed(z, row.position, target) * jnp.asarray(row.sharpness, z.dtype)

    (logits,) = replay(program, [row.tokens], lambda x: edit if id(x) in edited else None)
    return jnp.where(jnp.isfinite(logits).all(), logits.argmax(), -1), jnp.int32(len(attention))
