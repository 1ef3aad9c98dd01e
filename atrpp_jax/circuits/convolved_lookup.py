"""Attention that binds inside its mixer, alone or above a recurrent table.

A short convolution gathers each record's key and parent at its type token, just before attention
reads it. Only the query keeps the result, so the document's residual stream stays as embedded.
"""

from __future__ import annotations

from typing import Any, ClassVar

import flax.linen as nn
import numpy as np
from jaxtyping import Array, Float

from atrpp_jax.circuits.blueprint import Circuit, Language, Link
from atrpp_jax.circuits.pointer_jumping import SLOPE, BoundRecords
from atrpp_jax.circuits.records import check_task, kept_layers
from atrpp_jax.circuits.streaming_table import TUNED, TableRecords
from atrpp_jax.models.config import CircuitConfig
from atrpp_jax.models.layers import CausalConvolution, Linear, Site
from atrpp_jax.models.mixer import Carry, Mixer, NamedMixer
from atrpp_jax.models.mixers.attention import Attention
from atrpp_jax.models.mixers.mamba2 import Mamba2


class ConvolvedAttention(Mixer):
    """Softmax attention on a short convolution of its input, which only the query may use."""

    has_heads: ClassVar[bool] = True
    query_only: ClassVar[bool] = True
    scores_all_tokens: ClassVar[bool] = True

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch time width"], carry: Carry
    ) -> tuple[Float[Array, "batch time width"], Carry]:
        tail, cache = carry or (None, None)
        projected = Linear(x.shape[-1], name="input")(x)
        convolution = CausalConvolution(self.config.conv_width, name="convolution")
        mixed, tail = convolution(projected, tail)
        mixed = Site(name="convolution_output")(mixed)
        y, cache = Attention(self.config, name="attention")(mixed, cache)
        return y, (tail, cache)


_CONVOLVED = NamedMixer("convolved_attention", ConvolvedAttention)
_RECURRENT = NamedMixer("mamba2", Mamba2)


def convolved_lookup(language: Language, config: CircuitConfig) -> Circuit:
    """`pointer_jumping` with no layer to bind: one for each hop, and one to read the type."""
    check_task(language, "convolved_lookup", unfused=True)
    hop_layers = kept_layers(max(language.hop_counts), config)
    plan = _Gathered(language, lambda hops: [hops > step for step in range(hop_layers)])
    blocks = [*map(plan.hop, plan.steps), plan.read_type()]
    return plan.assembled(blocks, [_CONVOLVED] * len(blocks))


def split_memory(language: Language, config: CircuitConfig) -> Circuit:
    """A hybrid that takes its hops in the state of `streaming_table`, and the type from a cache."""
    check_task(language, "split_memory", unfused=True)
    most_hops = kept_layers(max(language.hop_counts), config)
    table = TableRecords(language, most_hops, rows=language.keys)
    plan = _Gathered(language, table.step_flags)
    table.take(plan.width - table.width)  # Both now describe one residual stream.
    # A query with fewer hops than the most finds its type in the table, so it must leave that out.
    recurrent = table.blocks(lookups=most_hops)
    for block in recurrent:
        block["mixer"]["output"]["kernel"][:, plan.answer_type] = 0
    pattern = [*[_RECURRENT] * len(recurrent), _CONVOLVED]
    blocks = [*recurrent, plan.read_type()]
    return plan.assembled(blocks, pattern, state_size=table.rows, mixers=TUNED)


class _Gathered(BoundRecords):
    """Builds blocks of `ConvolvedAttention`, whose attention sees each record bound."""

    def hop(self, step: Any) -> dict[str, Any]:
        """Replaces the query's key by its parent's, if the `step` flag is set."""
        copies: list[Link] = [(self.parent, self.current, 1.0), (self.key, self.current, -1.0)]
        return self._block(self.lookup([self.current], step), copies)

    def read_type(self) -> dict[str, Any]:
        """ROOT matches no record, so the query then attends to itself and answers NULL."""
        copies: list[Link] = [
            (self.type, self.answer_type, 1.0),
            (self.is_query, self.answer_null, 1.0),
        ]
        return self._block(self.lookup([self.current]), copies)

    def assembled(
        self, blocks: list[dict[str, Any]], pattern: list[NamedMixer], **settings: Any
    ) -> Circuit:
        """The circuit of these blocks, each with its mixer."""
        circuit = self.finish(
            {"table": self.embed(self.current)},
            blocks,
            name="+".join(mixer.name for mixer in pattern),
            positions="alibi",
            alibi_slope=SLOPE,
            conv_width=self.record_width,
            **settings,
        )
        return circuit._replace(pattern=tuple(pattern))

    def _block(self, scores: list[Link], copies: list[Link]) -> dict[str, Any]:
        # Each is a channel that attention sees, its source, and how many tokens back that lies.
        gathered = [
            (self.key, self.current, self.record_width - 1),
            (self.parent, self.parent, self.record_width - 2),
            (self.current, self.current, 0),
            (self.type, self.type, 0),
            (self.is_record, self.is_record, 0),
            (self.one, self.one, 0),
        ]
        if self.fused_queries:
            gathered += [(self.steps, self.steps, 0), (self.is_query, self.is_query, 0)]
        else:
            gathered += [(self.steps, self.announced, 1), (self.is_query, self.is_hop, 1)]
        taps = np.zeros((self.record_width, self.width), np.float32)
        for channels, _, back in gathered:
            taps[-1 - back, channels] = 1
        mixer = {
            "input": self.linear([(source, channels, 1.0) for channels, source, _ in gathered]),
            "convolution": {"taps": taps},
            "attention": self.attention(scores, copies)["mixer"],
        }
        return {"mixer": mixer}
