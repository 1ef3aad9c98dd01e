"""Draws ancestor queries: pointers by rejection, and then the types, keys and queries on them."""

from __future__ import annotations

import abc
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from atrpp_jax.settings import option
from atrpp_jax.tasks.ancestry import documents, tool_calls
from atrpp_jax.tasks.ancestry.documents import Document, Graph, Instance, Queries
from atrpp_jax.tasks.ancestry.encoding import Encoding
from atrpp_jax.tasks.ancestry.rejection import first_accepted
from atrpp_jax.tasks.ancestry.routes import Routes
from atrpp_jax.tasks.base import Split, Task
from atrpp_jax.tasks.curriculum import aid
from atrpp_jax.tasks.pointers import namespace

MAX_NODES = 1024
TREE_DRAWS = 6  # The uniform draws that a tree takes for each node.

# A config is accepted if about 1 attempt in 100 succeeds.
_PROBE_BATCH, _PROBE_BATCHES, _PROBE_SUCCESSES = 32, 32, 10


class Conditions(NamedTuple):
    """What a document must meet."""

    min_nodes: int
    one_row: bool = False
    held_out_path: bool = False
    held_out_keys: bool = False
    grammar: Any = None
    is_cut: Any = False  # Whether a cycle lacks one of its pointers.
    # On a ladder these make room for a lower rung's document. None: as the task's fields say.
    max_nodes: Any = None
    num_keys: Any = None
    hops: Any = None  # The hop counts at which every active type must be a possible answer.


class Asking(NamedTuple):
    """What sets a split apart. These are traced, so splits of one size share a compilation."""

    conditions: Conditions
    route_chances: Any
    null_rate: Any


class Draws(NamedTuple):
    """The uniform draws of one example, but for those of its pointers."""

    slots: Float[Array, " nodes"]
    types: Float[Array, " types+active_types"]
    keys: Float[Array, "2 keys"]
    queries: Float[Array, "2 queries"]
    distractors: Float[Array, "nodes distractors"]
    turns: Any = None  # For tool calls.
    second_parts: Any = None  # For compound questions.


class DocumentSampler(Task):
    """The half of `AncestryTask` that draws examples."""

    hops: tuple[int, ...] = option((1,), "Hop counts, drawn uniformly.", minimum=0, maximum=64)
    num_keys: int = option(16, "Keys that can name a record.", minimum=2, maximum=MAX_NODES)
    heldout_keys: bool = option(False, "Add as many keys again, for the split of that name alone.")
    num_types: int = option(16, "Types in the vocabulary.", minimum=2, maximum=1024)
    active_types: int = option(4, "Types in one document.", minimum=2)
    queries: int = option(16, "Queries after each training document.", minimum=1, maximum=256)
    record_form: str = option(
        "tokens",
        "Three tokens for each record, or one.",
        choices=("tokens", "fused"),
        defines_tokens=True,
    )
    query_form: str = option(
        "tuple",
        "Two tokens for each query, or one.",
        choices=("tuple", "token"),
        defines_tokens=True,
    )
    distractors: int = option(0, "Inert markers in each record.", minimum=0, maximum=16)
    min_distance: int = option(0, "Least records from a referent to its answer.", minimum=0)
    zero_hop_share: float = aid(
        0.5,
        "Training queries that ask for a node's own type.",
        words="{:.0%} 0-hop queries",
        maximum=0.95,
    )
    referent_first: float = aid(
        0.9,
        "While hints last, how much rarer a query is if its ancestor comes first.",
        words="referent-first queries",
        maximum=0.99,
        needs_hints=True,
    )

    @property
    @abc.abstractmethod
    def encoding(self) -> Encoding:
        """What turns a document and its queries into tokens."""

    @abc.abstractmethod
    def capacity(self, split: str) -> int:
        """The most records that a document of the split has."""

    @abc.abstractmethod
    def conditions(self, split: str) -> Conditions:
        """What a document of the split must meet."""

    @abc.abstractmethod
    def propose(self, draws: Float[Any, "*batch nodes draws"], conditions: Conditions) -> Graph:
        """Turns uniform draws, NumPy's or JAX's, into pointers that may yet be rejected."""

    @property
    def parents_first(self) -> bool:
        """Whether each record comes after its parent's."""
        return False

    @property
    def answering_records_needed(self) -> int:
        """How many must be possible answers on every route: one of each type, for each part."""
        return self.active_types * self.encoding.question_parts

    @cached_property
    def routes(self) -> Routes:
        """Those up to the task's most hops. On a ladder, the encoding may have more."""
        return Routes(self.encoding.edges, max(self.hops))

    def route_chances(self, hops: tuple[int, ...]) -> Float[np.ndarray, " routes"]:
        """Equal chances for these hop counts, each shared equally among its routes."""
        lengths = self.routes.hops
        return np.isin(lengths, hops) / len(hops) / self.routes.edges**lengths

    def asking(
        self, split: str, hops: tuple[int, ...], null_rate: float = 0.0, queries: int = 1
    ) -> Split:
        """The split's documents, asked at some of the task's hop counts."""
        conditions = self.conditions(split)._replace(held_out_keys=split == "heldout_keys")
        numbers = Asking(conditions, self.route_chances(hops), null_rate)
        return Split(numbers, size=(self.capacity(split), queries))

    def graph(self, size: Any, links: Any, held_out_rule: Any, conditions: Conditions) -> Graph:
        """Works out which queries the split allows on these pointers."""
        xp, routes = namespace(links), self.routes
        reached = routes.destinations(links)
        records = xp.arange(links.shape[-2])
        allowed = routes.leave_marked_record(held_out_rule, reached)
        allowed = allowed | xp.logical_not(conditions.held_out_path)
        allowed = allowed & (abs(reached - records) >= self.min_distance)
        if routes.edges > 1:  # The route must matter.
            allowed = allowed & (reached != reached[..., routes.rivals, :])
        zero_hops = (routes.hops == 0)[:, None]
        askable = (reached >= 0) & (records < size[..., None, None]) & (allowed | zero_hops)
        return Graph(size, links[..., 0], held_out_rule, reached, askable)

    def can_supply(self, split: str, **changes: Any) -> bool:
        """Whether enough proposals pass, with any changes to the split's conditions.

        This runs in NumPy, so it compiles nothing.
        """
        random, conditions = np.random.RandomState(0), self.conditions(split)._replace(**changes)
        successes = 0
        for _ in range(_PROBE_BATCHES):
            shape = _PROBE_BATCH, self.capacity(split), self._draws_per_node
            draws = random.rand(*shape).astype(np.float32)
            successes += self._accepts(self.propose(draws, conditions), conditions).sum()
            if successes >= _PROBE_SUCCESSES:
                return True
        return False

    def instance(
        self, key: PRNGKeyArray, split: Split, hint_rate: ArrayLike = 0.0
    ) -> tuple[Instance, Bool[Array, ""]]:
        """A document and its questions, and whether any proposal was accepted."""
        conditions, route_chances, null_rate = split.numbers
        capacity, questions = split.size
        graph_key, draws = self._draws(key, capacity, questions)
        graph, valid = self._accepted_graph(graph_key, conditions, capacity)

        active = self.active_types
        slots = documents.deal_slots(draws.slots, graph, self._routes_under(conditions), active)
        types = documents.draw_active_types(draws.types, active, conditions.one_row)[slots]
        document = self._document(draws, graph, types, conditions, hint_rate)

        chances = documents.referent_chances(graph, slots, active, null_rate)
        chances = documents.favour_referent_first(chances, graph, self.referent_first)
        return Instance(document, self._queries(draws, graph, types, chances, route_chances)), valid

    @property
    def _draws_per_node(self) -> int:
        return TREE_DRAWS + (self.encoding.edges if self.encoding.is_extended else 0)

    def _draws(self, key: PRNGKeyArray, capacity: int, questions: int) -> tuple[Array, Draws]:
        """A key for the pointers, and all other draws.

        The plain and the extended forms each have their own stream, which stored rows rest on.
        """
        shapes = [(capacity,), (self.num_types + self.active_types,), (2, self.num_keys)]
        if self.encoding.is_extended:
            graph_key, *keys = jax.random.split(key, 7)
            shapes += [(capacity, 2), (questions * self.encoding.question_parts, 2), (2, questions)]
            *first, turns, queries, second_parts = map(jax.random.uniform, keys, shapes)
            rest = queries.T, jnp.zeros((capacity, 0)), turns, second_parts
            return graph_key, Draws._make([*first, *rest])

        # One call to the generator compiles and runs faster than one for each use.
        graph_key, key = jax.random.split(key)
        shapes += [(2, questions), (capacity, self.distractors)]
        ends = np.cumsum([np.prod(shape) for shape in shapes])
        pieces = jnp.split(jax.random.uniform(key, (ends[-1],)), ends[:-1])
        return graph_key, Draws(*map(jnp.reshape, pieces, shapes))

    def _routes_under(self, conditions: Conditions) -> Any:
        """The numbers of the routes on which every active type must be a possible answer."""
        if conditions.hops is not None:
            return conditions.hops
        return np.flatnonzero(np.isin(self.routes.hops, self.scored_hops))

    def _accepts(self, graph: Graph, conditions: Conditions) -> Bool[Any, "*batch"]:
        answers = documents.answering_records(graph, self._routes_under(conditions)).sum(-1)
        return (graph.size >= conditions.min_nodes) & (answers >= self.answering_records_needed)

    def _accepted_graph(
        self, key: PRNGKeyArray, conditions: Conditions, capacity: int
    ) -> tuple[Graph, Bool[Array, ""]]:
        def attempt(number: Any) -> tuple[Graph, Bool[Array, ""]]:
            shape = capacity, self._draws_per_node
            draws = jax.random.uniform(jax.random.fold_in(key, number), shape)
            graph = self.propose(draws, conditions)
            return graph, self._accepts(graph, conditions)

        return first_accepted(attempt)

    def _document(
        self,
        draws: Draws,
        graph: Graph,
        types: Int[Array, " nodes"],
        conditions: Conditions,
        hint_rate: ArrayLike,
    ) -> Document:
        for_keys, keys_in_use = draws.keys, self.num_keys
        if conditions.num_keys is not None:  # Keys are taken by their draws, the lowest first.
            keys_in_use = conditions.num_keys
            for_keys = for_keys.at[0].add(2 * (jnp.arange(self.num_keys) >= keys_in_use))
        keys = documents.draw_keys(for_keys, types, graph.size, self.active_types, hint_rate)
        keys += conditions.held_out_keys * (self.encoding.num_keys // 2)  # The upper half.
        distractors = (draws.distractors * keys_in_use).astype(jnp.int32)
        document = Document(graph.size, graph.parent, keys, types, distractors)

        if not self.encoding.is_extended:
            return document._replace(held_out_rule=graph.held_out_rule)
        document = document.with_links(graph.lineage[self.routes.hops == 1].T)
        if not self.encoding.tool_calls:
            return document
        if self.parents_first:
            return document._replace(turns=tool_calls.nested_turns(graph.parent, graph.size))
        return document._replace(turns=tool_calls.shuffled_turns(draws.turns, graph.size))

    def _queries(
        self,
        draws: Draws,
        graph: Graph,
        types: Int[Array, " nodes"],
        chances: Float[Array, "routes nodes"],
        route_chances: Any,
    ) -> Queries:
        route, referent = documents.draw_queries(draws.queries, chances, route_chances)
        if not self.encoding.is_extended:
            return Queries(referent, route, chances[route])

        if self.encoding.question_parts == 2:
            for_odds, for_referents = draws.second_parts
            same_share = 1 / 2 if self.encoding.question == "equal" else 1 / self.active_types
            first_answer = graph.lineage[route[0::2], referent[0::2]]
            seconds = documents.second_referents(
                for_referents,
                for_odds < same_share,
                first_answer,
                route[1::2],
                graph,
                chances,
                types,
            )
            referent = referent.at[1::2].set(seconds)
        hops = jnp.asarray(self.routes.hops)[route]
        return Queries(referent, hops, route=route if self.routes.edges > 1 else None)
