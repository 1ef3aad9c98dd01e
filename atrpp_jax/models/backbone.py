"""The pre-norm residual network that every mixer sits in."""

from __future__ import annotations

import dataclasses
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from atrpp_jax.models.config import ModelConfig
from atrpp_jax.models.layers import Linear, Site, at_positions, output_projection
from atrpp_jax.models.mixer import Carry, Mixer
from atrpp_jax.models.registry import MIXERS

Params = dict[str, Any]
Positions = Int[Array, "batch outputs"] | None


@dataclasses.dataclass(frozen=True, eq=False)
class Vocabulary:
    """All that a model knows of a task."""

    parts: Int[np.ndarray, "tokens parts"]  # What each token is made of, padded with -1.
    answers: int  # The logits cover the first this many tokens.


class Embedding(nn.Module):
    config: ModelConfig
    vocabulary: Vocabulary

    @nn.compact
    def __call__(self, tokens: Int[Array, "batch time"]) -> Float[Array, "batch time width"]:
        parts = self.vocabulary.parts
        if not self.config.shared_embeddings:
            parts = np.arange(len(parts))[:, None]
        table = self.param(
            "table", nn.initializers.normal(1.0), (parts.max() + 1, self.config.width)
        )

        def add_up(rows: Array) -> Array:
            return (table[rows] * (rows >= 0)[..., None]).sum(-2)

        if len(parts) < tokens.size:
            return add_up(jnp.asarray(parts))[tokens]
        return add_up(jnp.asarray(parts)[tokens])


class Mlp(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        hidden = max(1, round(self.config.mlp_ratio * self.config.width))
        return output_projection(x.shape[-1])(
            nn.gelu(Linear(hidden, use_bias=True, name="input")(x))
        )


class Block(nn.Module):
    """A mixer, then an MLP. With `positions`, only the outputs there are computed."""

    config: ModelConfig
    mixer: type[Mixer]

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch time width"], carry: Carry = None, positions: Positions = None
    ) -> tuple[Float[Array, "batch outputs width"], Carry]:
        x = Site(name="block_input")(x)
        mixer, normed = self.mixer(self.config, name="mixer"), nn.RMSNorm(name="mixer_norm")(x)
        if mixer.selects_outputs:
            y, carry = mixer(normed, carry, positions)
        else:
            y, carry = mixer(normed, carry)
            y = at_positions(y, positions)
        x = at_positions(x, positions) + Site(name="mixer_output")(y)
        if self.config.mlp_ratio:
            y = Mlp(self.config, name="mlp")(nn.RMSNorm(name="mlp_norm")(x))
            x += Site(name="mlp_output")(y)
        return x, carry


class Backbone(nn.Module):
    """Tokens to logits. Its sites are at `blocks_<layer>/<site>`."""

    config: ModelConfig
    vocabulary: Vocabulary

    def setup(self) -> None:
        self.embedding = Embedding(self.config, self.vocabulary)
        self.blocks = [Block(self.config, mixer) for mixer in self.mixers]
        self.final_norm = nn.RMSNorm()
        self.readout = Linear(self.vocabulary.answers, scale=0.1)

    @property
    def mixers(self) -> tuple[type[Mixer], ...]:
        return (MIXERS[self.config.name],) * self.config.layers

    @property
    def detached_blocks(self) -> tuple[Block, ...]:
        """Blocks to apply alone, each to `params["blocks_<layer>"]`. Alike ones are equal."""
        return tuple(Block(self.config, mixer, parent=None) for mixer in self.mixers)

    def __call__(
        self, tokens: Int[Array, "batch time"], positions: Positions = None
    ) -> Float[Array, "batch outputs answers"]:
        """Logits at `positions`, or everywhere."""
        return self.stream(tokens, None, positions)[0]

    def stream(
        self, tokens: Int[Array, "batch time"], carry: Carry = None, positions: Positions = None
    ) -> tuple[Float[Array, "batch outputs answers"], Carry]:
        """Continues from the carry that earlier tokens left."""
        x, carries = self.embed(tokens), list(carry or [None] * len(self.blocks))
        for layer, block in enumerate(self.blocks):
            last = layer == len(self.blocks) - 1
            x, carries[layer] = block(x, carries[layer], positions if last else None)
        return self.logits(x), tuple(carries)

    def embed(self, tokens: Int[Array, "batch time"]) -> Float[Array, "batch time width"]:
        return self.embedding(tokens)

    def logits(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch answers"]:
        return self.readout(self.final_norm(x))
