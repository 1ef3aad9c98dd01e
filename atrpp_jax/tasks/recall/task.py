"""Associative recall: `K:3 V:5 K:1 V:2 EOS K:3` asks for `V:5`."""

from __future__ import annotations

from collections.abc import Iterator
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from atrpp_jax.errors import bad_value
from atrpp_jax.settings import option
from atrpp_jax.tasks import sampled
from atrpp_jax.tasks.algorithm import Needed
from atrpp_jax.tasks.base import MAIN_SPLITS, Details, Split, Task, Tokens
from atrpp_jax.tasks.examples import (
    Example,
    Lookups,
    PairBatch,
    Subset,
    doubling_ranges,
    host_random,
)
from atrpp_jax.tasks.pointers import gather, namespace
from atrpp_jax.tasks.rows import numbered

CORRUPTIONS = MappingProxyType(
    {
        "referent_document": "The queried key and a rival swap places",
        "referent_query": "The query names the rival",
        "value": "The answer changes",
    }
)


class Bindings(NamedTuple):
    """A document and its queries, before they become tokens."""

    keys: Int[Array, "*batch pairs"]
    values: Int[Array, "*batch pairs"]
    asked: Int[Array, "*batch queries"]  # Places in the document.


class Recall(Task):
    """A document of distinct keys, each followed by its value, and then keys to look up."""

    pairs: int = option(8, "Keys in a document, each with its value.", minimum=2, maximum=2048)
    num_keys: int = option(32, "Keys in the vocabulary.", minimum=2, maximum=65536)
    num_values: int = option(32, "Values in the vocabulary.", minimum=3, maximum=65536)
    queries: int = option(8, "Queries after each training document.", minimum=1, maximum=2048)

    corruptions = CORRUPTIONS
    training_only = ("queries",)
    query_start = "EOS"
    has_anchors = True

    def setup(self) -> None:
        """Checks the fields, and works out what follows from them."""
        for field, least in (("num_keys", self.pairs), ("num_values", self.pairs + 1)):
            if getattr(self, field) < least:
                remedy = f"task.pairs={self.pairs} needs at least {least}"
                raise bad_value(f"task.{field}", getattr(self, field), remedy)
        self._longest = min(2 * self.pairs, self.num_keys, self.num_values - 1)
        self.splits = {name: Split(size=self._pairs(name)) for name in (*MAIN_SPLITS, "length")}

    @property
    def vocabulary(self) -> Tokens:  # type: ignore[override]
        """The values, which are the answers, then the keys and EOS."""
        names = [*numbered("V", 0, self.num_values), *numbered("K", 0, self.num_keys), "EOS"]
        return Tokens(names, answers=self.num_values)

    def details(self) -> Details:
        """Training asks several queries of a document, and evaluation one."""
        can_be_longer = self._longest > self.pairs
        remedy = "raise task.num_keys and task.num_values"
        return Details(
            missing_splits={} if can_be_longer else {"length": remedy},
            independent_errors=True,
            shares_documents=True,
            query_corruptions=("referent_query",),
        )

    def sample(self, key: PRNGKeyArray, split: Split) -> Example:
        """A document with one query."""
        return self._example(key, split.size, 1)

    def training_example(self, key: PRNGKeyArray) -> Example:
        """A document with `queries` queries."""
        return self._example(key, self.pairs, self.queries)

    def sequence_length(self, split: str) -> int:
        """The pairs, EOS, and the queries: several in training, and otherwise one."""
        return 2 * self._pairs(split) + 1 + (self.queries if split == "train" else 1)

    def exact_floor(self, split: str) -> float:
        """A guess at one of the document's values."""
        return 1 / self._pairs(split)

    def subsets(self, examples: Example, split: str) -> Iterator[Subset]:
        """By the pairs from the queried one to the end."""
        pairs = self._pairs(split)
        yield Subset("pairs", str(pairs), np.asarray(examples.scored), self.exact_floor(split))
        for value, near in doubling_ranges(pairs - examples.hidden.asked, pairs + 1):
            places = len(np.unique(examples.hidden.asked[near]))
            yield Subset("distance", value, near, 1 / max(places, 1))

    def pair_batch(self, keys: PRNGKeyArray, split: str, corruption: str, hops: int) -> PairBatch:
        """The rival is another pair of the document, and a new value is one that it lacks."""
        clean = sampled.draw(self, keys, split)
        random = host_random(keys)
        bindings, place = clean.hidden, np.arange(self._pairs(split))
        referent = bindings.asked
        rival = (referent + random.randint(1, len(place), referent.shape)) % len(place)
        if corruption == "value":
            scores = random.rand(len(keys), self.num_values)
            np.put_along_axis(scores, bindings.values, -1, 1)
            unused, rival = scores.argmax(1)[:, None], np.full_like(rival, -1)
            edited = bindings._replace(values=np.where(place == referent, unused, bindings.values))
        else:
            edited = bindings._replace(asked=rival)
        if corruption == "referent_document":
            swapped = np.select([place == referent, place == rival], [rival, referent], place)
            edited = edited._replace(keys=gather(bindings.keys, swapped))
        # As in `role_names`: two roles for each kind of record, and then the query's two.
        kinds = np.select([place == referent, place == rival], [0, 1], 2)
        document_roles = np.repeat(2 * kinds, 2, 1) + np.arange(2 * len(place)) % 2
        roles = np.concatenate([document_roles, [[6, 7]] * len(keys)], 1)
        records = np.tile([*np.repeat(place, 2), -1, -1], (len(keys), 1))
        return PairBatch(clean, self._encode(edited), records, roles, 0 * rival[:, 0])

    def role_names(self, hops: int) -> tuple[str, ...]:
        """The key and the value of each kind of record, and then the query's tokens."""
        records = ("referent", "rival", "other")
        return (
            *(f"{record}/{field}" for record in records for field in "KV"),
            "query/EOS",
            "query/K",
        )

    def lookups(self, features: Bindings) -> Lookups:
        """No pair points at another."""
        keys, values, asked = features
        return Lookups(keys, jnp.full_like(keys, -1), values, asked[0])

    def needed_records(
        self, tokens: Int[np.ndarray, " time"], position: int, features: Bindings
    ) -> Needed:
        """The pair that has the queried key."""
        pair = np.arange(len(tokens)) // 2
        records = np.where(pair < len(features.keys), pair, -1)
        return Needed(records, features.asked[:1].tolist(), dict(enumerate(features.values)))

    def _pairs(self, split: str) -> int:
        return self._longest if split == "length" else self.pairs

    def _example(self, key: PRNGKeyArray, pairs: int, queries: int) -> Example:
        draws = jax.random.uniform(key, (self.num_keys + self.num_values + queries,))
        for_keys, for_values, asked = jnp.split(draws, np.cumsum([self.num_keys, self.num_values]))
        keys, values = (jax.lax.top_k(scores, pairs)[1] for scores in (for_keys, for_values))
        return self._encode(Bindings(keys, values, (asked * pairs).astype(jnp.int32)))

    def _encode(self, bindings: Any) -> Example:
        xp, batch = namespace(bindings.keys), bindings.keys.shape[:-1]
        keys = bindings.keys + self.num_values
        document = xp.stack([keys, bindings.values], -1).reshape(*batch, -1)
        end = xp.full((*batch, 1), self.num_values + self.num_keys)
        tokens = xp.concatenate([document, end, gather(keys, bindings.asked)], -1).astype(xp.int32)
        queries, yes = bindings.asked.shape[-1], xp.ones(bindings.asked.shape, bool)
        positions = yes * (document.shape[-1] + 1 + xp.arange(queries, dtype=xp.int32))
        targets = gather(bindings.values, bindings.asked).astype(xp.int32)
        length = xp.full(batch, tokens.shape[-1], xp.int32)
        return Example(tokens, length, positions, targets, yes, yes, yes[..., 0], bindings)
