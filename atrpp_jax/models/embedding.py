"""From tokens to the first block's input."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from atrpp_jax.errors import bad_value
from atrpp_jax.models.block import LocalMixing
from atrpp_jax.models.config import ModelConfig
from atrpp_jax.models.layers import TRAINING, dropout
from atrpp_jax.models.lookup import look_up
from atrpp_jax.models.mixer import Carry
from atrpp_jax.models.positions import sinusoids


@dataclasses.dataclass(frozen=True, eq=False)
class Vocabulary:
    """All that a model knows of a task."""

    parts: Int[np.ndarray, "tokens parts"]  # What each token is made of, padded with -1.
    answers: int  # The logits cover the first this many tokens.
    length: int  # The longest sequence of any split.
    query_marker: int | None = None  # Starts the query. None: every token is in the query.


class EmbeddingCarry(NamedTuple):
    """What the embedding keeps of earlier tokens."""

    seen: Int[Array, " batch"]
    in_query: Bool[Array, " batch"]
    local: Carry


class Embedded(NamedTuple):
    """The first block's input, and which tokens belong to the query."""

    x: Float[Array, "batch time width"]
    in_query: Bool[Array, "batch time"]
    carry: EmbeddingCarry


class Embedding(nn.Module):
    """Adds up a learned vector for each part of a token, and any absolute position encoding."""

    config: ModelConfig
    vocabulary: Vocabulary

    @nn.compact
    def __call__(self, tokens: Int[Array, "batch time"], carry: EmbeddingCarry | None) -> Embedded:
        config, marker = self.config, self.vocabulary.query_marker
        batch, time = tokens.shape
        seen, in_query, local = carry or (
            jnp.zeros(batch, jnp.int32),
            jnp.full(batch, marker is None),
            None,
        )
        x = self._tokens(tokens)
        if config.positions in ("learned", "sinusoidal"):
            x += self._positions(seen[:, None] + jnp.arange(time)).astype(x.dtype)
        x = dropout(self, x, config.dropout.embedding)
        if config.local.applies_to("embeddings"):
            x, local = LocalMixing(config, name="local")(x, local)
        is_marker = tokens == (-1 if marker is None else marker)
        flags = in_query[:, None] | (jnp.cumsum(is_marker, 1) > 0)
        return Embedded(x, flags, EmbeddingCarry(seen + time, flags[:, -1], local))

    def answer_vectors(self) -> Float[Array, "answers width"]:
        """The embedding of each token that can be an answer."""
        table = jnp.asarray(self.variables["params"]["table"])
        return _add_up(table, self._parts[: self.vocabulary.answers])

    @property
    def _parts(self) -> Int[np.ndarray, "tokens parts"]:
        """The rows of the table that make up each token."""
        parts = self.vocabulary.parts
        return parts if self.config.shared_embeddings else np.arange(len(parts))[:, None]

    def _tokens(self, tokens: Int[Array, "batch time"]) -> Float[Array, "batch time width"]:
        parts = self._parts
        table = self._table("table", parts.max() + 1)
        if len(parts) < tokens.size:
            return look_up(_add_up(table, jnp.asarray(parts)), tokens)
        return _add_up(table, jnp.asarray(parts)[tokens])

    def _positions(self, at: Int[Array, "batch time"]) -> Float[Array, "batch time width"]:
        config, length = self.config, self.vocabulary.length
        if config.shifted_positions and self.has_rng(TRAINING):
            key = self.make_rng(TRAINING)
            at += jax.random.randint(key, (len(at), 1), 0, config.shifted_positions + 1)
        if config.positions == "sinusoidal":
            return sinusoids(at, config.width)
        if at.shape[1] > length:
            remedy = f"this model has {length} learned positions; use a shorter sequence"
            raise bad_value("tokens.length", at.shape[1], remedy)
        # A stream that runs past the table gets NaN, where indexing would repeat the last row.
        table = self._table("positions", length + config.shifted_positions)
        return jnp.where(at[..., None] < len(table), look_up(table, at), jnp.nan)

    def _table(self, name: str, rows: Any) -> Array:
        initial = nn.initializers.normal(self.config.embedding_scale)
        return jnp.asarray(self.param(name, initial, (rows, self.config.width)))


def _add_up(table: Array, rows: Int[Any, "*batch parts"]) -> Float[Array, "*batch width"]:
    return (look_up(table, jnp.maximum(rows, 0)) * (rows >= 0)[..., None]).sum(-2)
