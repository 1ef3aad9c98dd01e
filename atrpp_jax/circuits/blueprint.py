"""What a circuit is built from: named channels of the residual stream, and maps between them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from atrpp_jax.models.config import ModelConfig
from atrpp_jax.models.mixer import NamedMixer

Channels = Int[np.ndarray, " channels"]
# A link (source, target, weight) adds weight * source[i] to target[i]. A single channel on either
# side stands for all of the other's.
Link = tuple[Any, Any, float]

ANSWER_LOGIT = 12.0


@dataclasses.dataclass(frozen=True, eq=False)
class Language:
    """All that a circuit knows of a task."""

    tokens: tuple[str, ...]  # Names, as `experiments.data sample` prints them.
    answers: int
    length: int
    settings: Any  # The task's config.

    @cached_property
    def keys(self) -> int:
        """How many the vocabulary has. On a ladder, that is more than the task's own field says."""
        return sum(name.startswith("ID:") and "+" not in name for name in self.tokens)

    @property
    def hop_counts(self) -> list[int]:
        """Those that the task or any of its rungs asks for, in rising order."""
        return sorted({*self.settings.hops, *getattr(self.settings, "rung_hops", ())})


class Circuit(NamedTuple):
    """A model's config, and the hand-set weights that go with it."""

    config: ModelConfig
    params: dict[str, Any]
    pattern: tuple[NamedMixer, ...] = ()  # Given if one of its mixers is not a shipped one.


class Blueprint:
    """Hands out channels of the residual stream, and builds weights from links between them.

    Take all channels first: the matrices are as wide as the channels taken so far.
    """

    def __init__(self, language: Language) -> None:
        self.language = language
        self.width = 0
        self.one = self.take(1)  # Holds 1 at every position.
        self.answer = self.take(language.answers)

    def take(self, count: int) -> Channels:
        """Widens the residual stream by `count` channels, and returns their indices."""
        self.width += count
        return np.arange(self.width - count, self.width)

    def matrix(self, links: Iterable[Link], shape: tuple[int, int] | None = None) -> np.ndarray:
        """The matrix M for which `x @ M` applies the links. It is square unless given a shape."""
        matrix = np.zeros(shape or (self.width, self.width), np.float32)
        for source, target, weight in links:
            np.add.at(matrix, tuple(np.broadcast_arrays(source, target)), weight)
        return matrix

    def linear(self, links: Iterable[Link], shape: tuple[int, int] | None = None) -> dict[str, Any]:
        """The parameters of a dense layer that applies the links, with no bias."""
        return {"kernel": self.matrix(links, shape)}

    def attention(self, scores: Iterable[Link], copies: Iterable[Link]) -> dict[str, Any]:
        """The parameters of a block with one attention head.

        A link in `scores` adds weight * query[source] * key[target] to the attention logit. A link
        in `copies` carries a channel of the attended token to a channel of the attending one.
        """
        identity = {"kernel": np.eye(self.width, dtype=np.float32)}
        query = {"kernel": self.matrix(scores) * self.width**0.5}  # Attention divides by this.
        value = self.linear(copies)
        return {"mixer": {"query": query, "key": identity, "value": value, "output": identity}}

    def embeddings(self) -> Float[np.ndarray, "tokens width"]:
        """An embedding table to fill in, with nothing set but the channel `one`."""
        table = np.zeros((len(self.language.tokens), self.width), np.float32)
        table[:, self.one] = 1
        return table

    def finish(
        self, embedding: dict[str, Any], blocks: Sequence[dict[str, Any]], **settings: Any
    ) -> Circuit:
        """The circuit of these blocks, whose logits are read from the `answer` channels.

        `settings` are fields of `ModelConfig`. By default there is one head, no MLP and no norm.
        """
        defaults = {"heads": 1, "mlp_ratio": 0.0, "norm": False, "shared_embeddings": False}
        config = ModelConfig(layers=len(blocks), width=self.width, **{**defaults, **settings})
        params = {"embedding": embedding}
        for layer, block in enumerate(blocks):
            params[f"blocks_{layer}"] = block
        answers = len(self.answer)
        readout = [(self.answer, np.arange(answers), ANSWER_LOGIT)]
        params["readout"] = self.linear(readout, (self.width, answers))
        return Circuit(config, params)
