"""The pre-norm residual network that every mixer sits in."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
from jaxtyping import Array, Float, Int

from atrpp_jax.models import auxiliary_losses, modes
from atrpp_jax.models.block import Block
from atrpp_jax.models.config import ModelConfig
from atrpp_jax.models.embedding import Embedded, Embedding, Vocabulary
from atrpp_jax.models.layers import Linear, Positions, at_positions
from atrpp_jax.models.mixer import Carry, Mixer, NamedMixer
from atrpp_jax.models.registry import is_own, named_mixers

Params = dict[str, Any]


class Backbone(nn.Module):
    """Tokens to logits. Its sites are at `blocks_<layer>/<site>`."""

    config: ModelConfig
    vocabulary: Vocabulary
    # The mixers of `config.pattern`, as they were registered when the model was built.
    pattern: tuple[NamedMixer, ...] = ()

    def __post_init__(self) -> None:
        if not self.pattern:
            self.pattern = named_mixers(self.config)
        super().__post_init__()

    def setup(self) -> None:
        """Makes the embedding, the blocks and the readout."""
        self.embedding = Embedding(self.config, self.vocabulary)
        self.blocks = [Block(self.config, mixer) for mixer in self._layers]
        self.final_norm = nn.RMSNorm()
        self.readout = Linear(self.vocabulary.answers, scale=0.1)

    @property
    def _layers(self) -> tuple[NamedMixer, ...]:
        return tuple(itertools.islice(itertools.cycle(self.pattern), self.config.layers))

    @property
    def detached_blocks(self) -> tuple[Block, ...]:
        """Blocks to apply alone, each to its `block_params`. Alike ones are equal."""
        return tuple(Block(self.config, mixer, parent=None) for mixer in self._layers)

    @nn.nowrap
    def block_params(self, params: Params, layer: int) -> Params:
        """The weights that a layer uses. Past the first loop, they are an earlier layer's."""
        return params[f"blocks_{layer % (self.config.looped_blocks or self.config.layers)}"]

    @property
    def mixers(self) -> tuple[Mixer, ...]:
        """Each layer's mixer, with its options, to apply alone."""
        return tuple(mixer.build(self.config, parent=None) for mixer in self._layers)

    @property
    def own_mixers(self) -> dict[str, Mixer]:
        """Those that the user registered, by name, to apply alone."""
        return {
            mixer.name: mixer.build(self.config, parent=None)
            for mixer in self.pattern
            if is_own(mixer)
        }

    @property
    def sown_losses(self) -> list[tuple[str, str]]:
        """The collection and the name of each loss that its mixers add to the task's."""
        found = map(auxiliary_losses.sown_by, self.own_mixers.values())
        return sorted(set(itertools.chain(*found)))

    @property
    def differs_in_training(self) -> bool:
        """Whether training must give it streams of random numbers."""
        # The shared fields tell for a shipped mixer, unless it has options of its own.
        to_trace = [
            mixer.build(self.config, parent=None)
            for mixer in self.pattern
            if is_own(mixer) or mixer.name in self.config.mixers
        ]
        return self.config.differs_in_training or any(map(modes.has_own_dropout, to_trace))

    def __call__(
        self, tokens: Int[Array, "batch time"], positions: Positions = None
    ) -> Float[Array, "batch outputs answers"]:
        """Logits at `positions`, or everywhere."""
        return self.stream(tokens, None, positions)[0]

    def stream(
        self, tokens: Int[Array, "batch time"], carry: Carry = None, positions: Positions = None
    ) -> tuple[Float[Array, "batch outputs answers"], Carry]:
        """Continues from the carry that earlier tokens left."""
        outputs, carry = self._block_outputs(tokens, carry, positions)
        return self.logits(outputs[-1]), carry

    def exits(
        self, tokens: Int[Array, "batch time"], positions: Positions = None
    ) -> list[Float[Array, "batch outputs answers"]]:
        """For each block, the logits that the model would give if it ended there."""
        return [self.logits(x) for x in self._block_outputs(tokens, None, positions)[0]]

    def embed(self, tokens: Int[Array, "batch time"]) -> Embedded:
        """The first block's input."""
        return self.embedding(tokens, None)

    def logits(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch answers"]:
        """Reads the answer off a residual stream."""
        if self.config.norm:
            x = self.final_norm(x)
        if self.config.tied_readout:
            return x @ self.embedding.answer_vectors().T
        return self.readout(x)

    def _block_outputs(
        self, tokens: Int[Array, "batch time"], carry: Carry, positions: Positions
    ) -> tuple[list[Float[Array, "batch outputs width"]], Carry]:
        embedding_carry, *carries = carry or [None] * (1 + len(self.blocks))
        x, in_query, embedding_carry = self.embedding(tokens, embedding_carry)
        outputs = []
        for layer in range(len(self.blocks)):
            is_last = layer == len(self.blocks) - 1
            block = self._with_its_weights(layer)
            x, carries[layer] = block(x, carries[layer], positions if is_last else None, in_query)
            outputs.append(x if is_last else at_positions(x, positions))
        return outputs, (embedding_carry, *carries)

    def _with_its_weights(self, layer: int) -> Callable[..., Any]:
        """A looped block keeps a path and a carry of its own, so that it can be patched alone."""
        if not 0 < self.config.looped_blocks <= layer:
            return self.blocks[layer]
        borrowed = {"params": self.block_params(dict(self.variables["params"]), layer)}
        call = nn.map_variables(lambda block, *args: block(*args), "params", lambda _: borrowed)
        return partial(call, self.blocks[layer])
