"""Runs a model in two steps: a document into a carry, and then a query from that carry.

A query has few tokens, so many patches of it cost less than one pass over the document.
"""

from __future__ import annotations

import dataclasses
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from atrpp_jax import devices
from atrpp_jax.interventions.pairs import padded_chunks
from atrpp_jax.interventions.patcher import Patcher, Replacement, Taps, Values, empty_masks
from atrpp_jax.interventions.sites import residual_site
from atrpp_jax.models import costs
from atrpp_jax.models.backbone import Backbone
from atrpp_jax.models.mixer import Carry

_MOST_ROWS = 32
_CARRIES_HELD = 4  # Of both runs, and the copies that a query extends.
_BYTES = 4


class Answers(NamedTuple):
    """What the model did with each row's query."""

    log_probabilities: Float[np.ndarray, "rows answers"]
    values: Values  # Each block's input.
    position: Int[np.ndarray, " rows"]  # The answer's, within the query.

    @property
    def block_inputs(self) -> Float[np.ndarray, "rows blocks width"]:
        """At the place where the answer is asked for."""
        rows = np.arange(len(self.position))
        return np.stack([np.asarray(x)[rows, self.position, 0] for x in self.values], 1)


@dataclasses.dataclass(frozen=True)
class Reader:
    """A model, and rows whose first `cut` tokens are the document."""

    model: Backbone
    patcher: Patcher
    cut: int

    def chunks(self, count: int, time: int) -> list[Int[np.ndarray, " rows"]]:
        """Row numbers, in batches whose carries fit in a third of the memory."""
        numbers = _CARRIES_HELD * costs.carry_size(self.model, time)
        numbers += int(time * costs.activations_per_token(self.model, time))
        fitting = int(self.patcher.memory_gb * 2**30 / 3 / (_BYTES * numbers))
        return padded_chunks(count, devices.shareable(min(fitting, _MOST_ROWS)))

    def read(self, tokens: Int[np.ndarray, "rows time"], length: int | None = None) -> Carry:
        """The carry at the end of the document, or after `length` tokens."""
        return self.patcher.read((), tokens[:, : length or self.cut]).output

    def answer(
        self,
        carry: Carry,
        tokens: Int[np.ndarray, "rows time"],
        position: Int[np.ndarray, " rows"],
        block: int | None = None,
        block_input: Float[np.ndarray, "rows width"] | None = None,
    ) -> Answers:
        """Goes on with the query. With a `block`, its input at `position` is replaced."""
        query, position, taps = tokens[:, self.cut :], position - self.cut, self.block_inputs
        masks = empty_masks(taps, *query.shape)
        copied = np.zeros((*query.shape, 1, self.model.config.width), np.float32)
        if block is not None:
            rows = np.arange(len(query))
            masks[rows, block, position] = True
            copied[rows, position, 0] = block_input
        replacement = Replacement([copied] * len(taps), masks)
        output, values = self.patcher.run(taps, query, position, replacement, carry)
        return Answers(np.asarray(output), values, position)

    @cached_property
    def block_inputs(self) -> Taps:
        """The residual stream before each block."""
        layers, width = self.model.config.layers, self.model.config.width
        return tuple(residual_site(f"blocks_{layer}/block_input", width) for layer in range(layers))
