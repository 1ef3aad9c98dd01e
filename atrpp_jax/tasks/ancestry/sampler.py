"""Draws ancestor queries: pointers by rejection, and then the types, keys and queries on them."""

from __future__ import annotations

import abc
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from atrpp_jax.devices import COMPILE_SAMPLER
from atrpp_jax.settings import option
from atrpp_jax.tasks.ancestry import documents
from atrpp_jax.tasks.ancestry.documents import Document, Graph, Instance
from atrpp_jax.tasks.ancestry.rejection import first_accepted
from atrpp_jax.tasks.base import Task
from atrpp_jax.tasks.examples import Example
from atrpp_jax.tasks.pointers import ancestors, anywhere_on_path, namespace

MAX_NODES = 1024
TREE_DRAWS = 6  # The uniform draws that `propose` takes for each node.

# A config is accepted if about 1 attempt in 100 succeeds.
_PROBE_BATCH, _PROBE_BATCHES, _PROBE_SUCCESSES = 32, 32, 10


class Conditions(NamedTuple):
    """What sets a split apart. These are traced, so splits of one size share a compilation."""

    min_nodes: int
    one_row: bool = False
    held_out_path: bool = False
    grammar: Any = None
    is_cut: Any = False  # Whether a cycle lacks one of its pointers.
    # On a ladder these make room for a lower rung's document. None: as the task's fields say.
    max_nodes: Any = None
    num_keys: Any = None
    hops: Any = None  # The hop counts at which every active type must be a possible answer.


class Hints(NamedTuple):
    """What makes a document easier while hints last."""

    hint_rate: Any = 0.0
    referent_first: Any = 0.0


class DocumentSampler(Task):
    """The half of `AncestryTask` that draws examples."""

    hops: tuple[int, ...] = option((1,), "Hop counts, drawn uniformly.", minimum=0, maximum=64)
    num_keys: int = option(16, "Keys that can name a record.", minimum=2, maximum=MAX_NODES)
    num_types: int = option(16, "Types in the vocabulary.", minimum=2, maximum=1024)
    active_types: int = option(4, "Types in one document.", minimum=2)
    queries: int = option(16, "Queries after each training document.", minimum=1, maximum=256)
    record_form: str = option(
        "tokens", "Three tokens for each record, or one.", choices=("tokens", "fused")
    )
    query_form: str = option(
        "tuple", "Two tokens for each query, or one.", choices=("tuple", "token")
    )
    distractors: int = option(0, "Inert markers in each record.", minimum=0, maximum=16)
    min_distance: int = option(0, "Least records from a referent to its answer.", minimum=0)

    draws_per_node = TREE_DRAWS

    @property
    def answering_records_needed(self) -> int:
        """How many records of a document must be possible answers at every hop count."""
        return self.active_types

    @property
    @abc.abstractmethod
    def encoding(self) -> Any:
        """What turns a document and its queries into tokens."""

    @abc.abstractmethod
    def capacity(self, split: str) -> int:
        """The most records that a document of the split has."""

    @abc.abstractmethod
    def conditions(self, split: str) -> Conditions:
        """What a document of the split must meet."""

    @abc.abstractmethod
    def propose(self, draws: Float[Any, "*batch nodes 6"], conditions: Conditions) -> Graph:
        """Turns uniform draws, NumPy's or JAX's, into pointers that may yet be rejected."""

    def hop_chances(self, hops: tuple[int, ...]) -> Float[np.ndarray, " hops+1"]:
        """Equal chances for these hop counts, in a vector over all from 0 to the most."""
        return np.isin(np.arange(max(self.hops) + 1), hops) / len(hops)

    def graph(self, size: Any, parent: Any, held_out_rule: Any, conditions: Conditions) -> Graph:
        """Works out which queries the split allows on these pointers."""
        xp = namespace(parent)
        lineage = ancestors(parent, max(self.hops))
        records = xp.arange(parent.shape[-1])
        allowed = (abs(lineage - records) >= self.min_distance) & (
            anywhere_on_path(held_out_rule, lineage) | xp.logical_not(conditions.held_out_path)
        )
        zero_hops = xp.arange(lineage.shape[-2])[:, None] == 0
        askable = (lineage >= 0) & (records < size[..., None, None]) & (allowed | zero_hops)
        return Graph(size, parent, held_out_rule, lineage, askable)

    def can_supply(self, split: str, **changes: Any) -> bool:
        """Whether enough proposals pass, with any changes to the split's conditions.

        This runs in NumPy, so it compiles nothing.
        """
        random, conditions = np.random.RandomState(0), self.conditions(split)._replace(**changes)
        successes = 0
        for _ in range(_PROBE_BATCHES):
            shape = _PROBE_BATCH, self.capacity(split), self.draws_per_node
            draws = random.rand(*shape).astype(np.float32)
            successes += self._accepts(self.propose(draws, conditions), conditions).sum()
            if successes >= _PROBE_SUCCESSES:
                return True
        return False

    def _hops_under(self, conditions: Conditions) -> Any:
        return self.scored_hops if conditions.hops is None else conditions.hops

    def _accepts(self, graph: Graph, conditions: Conditions) -> Bool[Any, "*batch"]:
        answers = documents.answering_records(graph, self._hops_under(conditions)).sum(-1)
        return (graph.size >= conditions.min_nodes) & (answers >= self.answering_records_needed)

    def _accepted_graph(
        self, key: PRNGKeyArray, conditions: Conditions, capacity: int
    ) -> tuple[Graph, Bool[Array, ""]]:
        def attempt(number: Any) -> tuple[Graph, Bool[Array, ""]]:
            shape = capacity, self.draws_per_node
            draws = jax.random.uniform(jax.random.fold_in(key, number), shape)
            graph = self.propose(draws, conditions)
            return graph, self._accepts(graph, conditions)

        return first_accepted(attempt)

    def _example(
        self,
        key: PRNGKeyArray,
        conditions: Conditions,
        hop_chances: Any,
        null_rate: Any,
        aids: Hints,
        capacity: int,
        queries: int,
    ) -> Example:
        active = self.active_types
        graph_key, key = jax.random.split(key)
        graph, valid = self._accepted_graph(graph_key, conditions, capacity)

        # One call to the generator compiles and runs faster than one for each use.
        sizes = [capacity, self.num_types + active, 2 * self.num_keys, 2 * queries]
        draws = jax.random.uniform(key, (sum(sizes) + capacity * self.distractors,))
        for_slots, for_types, for_keys, for_queries, noise = jnp.split(draws, np.cumsum(sizes))

        slots = documents.deal_slots(for_slots, graph, self._hops_under(conditions), active)
        types = documents.draw_active_types(for_types, active, conditions.one_row)[slots]
        for_keys, keys_in_use = for_keys.reshape(2, -1), self.num_keys
        if conditions.num_keys is not None:  # Keys are taken by their draws, the lowest first.
            keys_in_use = conditions.num_keys
            for_keys = for_keys.at[0].add(2 * (jnp.arange(self.num_keys) >= keys_in_use))
        keys = documents.draw_keys(for_keys, types, graph.size, active, aids.hint_rate)
        distractors = (noise * keys_in_use).astype(jnp.int32).reshape(capacity, self.distractors)
        document = Document(graph.size, graph.parent, keys, types, distractors, graph.held_out_rule)
        chances = documents.referent_chances(graph, slots, active, null_rate)
        chances = documents.favour_referent_first(chances, graph, aids.referent_first)
        asked = documents.draw_queries(for_queries.reshape(2, -1), chances, hop_chances)
        return self.encoding.encode(Instance(document, asked), valid)

    @partial(
        jax.jit, static_argnames=("self", "capacity", "queries"), compiler_options=COMPILE_SAMPLER
    )
    def _batch(
        self,
        keys: PRNGKeyArray,
        conditions: Conditions,
        hop_chances: Any,
        null_rate: Any,
        capacity: int,
        queries: int,
    ) -> Example:
        return jax.vmap(
            lambda key: self._example(
                key, conditions, hop_chances, null_rate, Hints(), capacity, queries
            )
        )(keys)
