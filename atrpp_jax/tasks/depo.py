"""Depo: k hops along a cycle of words (Allen-Zhu, 2025, Physics of Language Models 4.1)."""

from __future__ import annotations

import itertools
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from atrpp_jax.errors import bad_value
from atrpp_jax.settings import option
from atrpp_jax.tasks.base import Task
from atrpp_jax.tasks.rows import joined, likeliest_continuations, numbered

_FEWEST_NODES = 3
_MOST_WORDS = 2**16


class Depo(Task):
    """`BOS b c a b c a HOP:2 a ANS c`: the edges of a cycle in random order, and then queries.

    Each node is a word of letters `L:i` that ends in a last letter `E:i`. A query gives a number of
    hops k and a word, and its answer is that word's k-th successor. With N = `max_nodes` and
    K = `max_hops`, `train` draws k uniformly from 1 to K, and the size n from 3 to N with

        p(n) proportional to 1 / (n + sqrt(N)).

    The other splits have n = N, and k is a power of two or K. The loss is on ANS and the answer's
    tokens, and accuracy is on the answer's tokens. The defaults are the author's smallest Depo1.
    """

    max_nodes: int = option(225, "The most words on the cycle.", minimum=3, maximum=4096)
    max_hops: int = option(8, "The most hops in a query.", minimum=1, maximum=256)
    queries: int = option(10, "The most queries, each of another word.", minimum=1, maximum=256)
    letters: int = option(50, "Letters that a word can have at a place.", minimum=2, maximum=2**15)
    min_word_size: int = option(1, "The fewest tokens in a word.", minimum=1, maximum=16)
    max_word_size: int = option(2, "The most tokens in a word.", minimum=1, maximum=16)

    breakdown = ("hops",)

    def setup(self) -> None:
        """Checks that there are enough words, and few enough to list."""
        self._word_sizes = range(self.min_word_size, self.max_word_size + 1)
        if not self._word_sizes:
            remedy = f"use at least task.min_word_size={self.min_word_size}"
            raise bad_value("task.max_word_size", self.max_word_size, remedy)
        words = sum(self.letters**size for size in self._word_sizes)
        if not self.max_nodes <= words <= _MOST_WORDS:
            remedy = (
                f"these spell {words:,} words; change them or the word sizes, to get from "
                f"task.max_nodes={self.max_nodes} to {_MOST_WORDS:,}"
            )
            raise bad_value("task.letters", self.letters, remedy)
        if self.max_hops >= self.max_nodes:
            remedy = (
                f"that goes round the whole cycle; use less than task.max_nodes={self.max_nodes}"
            )
            raise bad_value("task.max_hops", self.max_hops, remedy)
        self._pad, self._start, self._answer, self._one_hop = 2 * self.letters + np.arange(4)
        self._queries = min(self.queries, self.max_nodes)

    @property
    def vocabulary(self) -> list[str]:  # type: ignore[override]
        """The letters, the last letters, and the markers."""
        letters = [*numbered("L", 0, self.letters), *numbered("E", 0, self.letters)]
        return [*letters, "PAD", "BOS", "ANS", *numbered("HOP", 1, self.max_hops + 1)]

    def sample(self, key: PRNGKeyArray, split: str) -> tuple[Any, ...]:
        """One row, padded on the right to the length of the longest."""
        for_size, for_words, for_edges, for_starts, for_hops = jax.random.split(key, 5)
        size = self._cycle_size(for_size, split)
        words = self._cycle(for_words, size)

        sources = self._shuffled_nodes(for_edges, size)
        edges = jnp.concatenate([words[sources], words[(sources + 1) % size]], 1)
        edges = jnp.where((sources < size)[:, None], edges, -1)

        starts = self._shuffled_nodes(for_starts, size)[: self._queries]
        hops = jax.random.choice(for_hops, self._hop_counts(split), (self._queries,))
        ends = words[(starts + hops) % size]
        hop_tokens, markers = self._one_hop + hops - 1, jnp.full(self._queries, self._answer)
        queries = jnp.column_stack([hop_tokens, words[starts], markers, ends])
        queries = jnp.where((starts < size)[:, None], queries, -1)

        pieces = jnp.concatenate([jnp.array([self._start]), edges.ravel(), queries.ravel()])
        row, positions = joined(pieces[None], len(pieces))
        positions = positions[0, -queries.size :].reshape(queries.shape)

        # ANS and the answer's tokens are each asked one position before their own.
        reply = slice(1 + self.max_word_size, None)
        answers = queries[:, reply].ravel()
        guess = jax.vmap(likeliest_continuations, (0, None, None, None))
        guesses = guess(ends, words, jnp.arange(self.max_nodes) < size, 2 * self.letters)
        targets = {
            "answers": answers,
            "positions": positions[:, reply].ravel() - 1,
            "scored": answers != self._answer,
            "guesses": jnp.column_stack([markers, guesses]).ravel(),
        }
        features = {"hops": jnp.repeat(hops, 1 + self.max_word_size), "nodes": size}
        return jnp.where(row < 0, self._pad, row), targets, features

    def _cycle_size(self, key: PRNGKeyArray, split: str) -> Int[Array, ""]:
        if split != "train":
            return jnp.asarray(self.max_nodes)
        sizes = np.arange(_FEWEST_NODES, self.max_nodes + 1)
        weights = 1 / (sizes + np.sqrt(self.max_nodes))
        return jax.random.choice(key, sizes, p=weights / weights.sum())

    def _hop_counts(self, split: str) -> Int[np.ndarray, " counts"]:
        if split == "train":
            return np.arange(1, self.max_hops + 1)
        return np.union1d(2 ** np.arange(self.max_hops.bit_length()), [self.max_hops])

    def _cycle(self, key: PRNGKeyArray, size: Array) -> Int[Array, "max_nodes max_word_size"]:
        """Distinct words, of which the first `size` are the cycle, in its order.

        The author draws a size and then the letters, until enough words differ. That is a draw
        without replacement, in which a word of s tokens has the weight 1 / letters^s.
        """
        for_choice, for_order = jax.random.split(key)
        weights = float(self.letters) ** -(self._all_words >= 0).sum(1)
        chosen = jax.random.choice(
            for_choice, self._all_words, (self.max_nodes,), replace=False, p=weights / weights.sum()
        )
        return chosen[self._shuffled_nodes(for_order, size)]  # Short words tend to be drawn first.

    def _shuffled_nodes(self, key: PRNGKeyArray, size: Array) -> Int[Array, " max_nodes"]:
        """The numbers below `size` in random order, and then the rest."""
        is_unused = jnp.arange(self.max_nodes) >= size
        return jnp.argsort(jax.random.uniform(key, (self.max_nodes,)) + 2 * is_unused)

    @cached_property
    def _all_words(self) -> Int[np.ndarray, "words max_word_size"]:
        """Each is padded with -1."""
        words = []
        for size in self._word_sizes:
            for *letters, last in itertools.product(range(self.letters), repeat=size):
                words.append([*letters, self.letters + last] + [-1] * (self.max_word_size - size))
        return np.array(words, np.int32)
