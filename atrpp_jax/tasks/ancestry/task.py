"""What ATR++ and pointer chasing share: records that point at parents, and k-hop queries."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from atrpp_jax.config.options import option
from atrpp_jax.config.schema import check_distinct, setting
from atrpp_jax.errors import InputError, bad_value
from atrpp_jax.tasks.ancestry import corruptions, documents, roles, rung_tasks, rungs
from atrpp_jax.tasks.ancestry.breakdown import ancestry_subsets
from atrpp_jax.tasks.ancestry.documents import Document, Graph, Instance
from atrpp_jax.tasks.ancestry.encoding import Encoding
from atrpp_jax.tasks.ancestry.reading import diagram_of
from atrpp_jax.tasks.ancestry.rejection import first_accepted
from atrpp_jax.tasks.base import Task
from atrpp_jax.tasks.curriculum import Aids, CurriculumConfig
from atrpp_jax.tasks.examples import (
    Diagram,
    Example,
    Lookups,
    PairBatch,
    Subset,
)
from atrpp_jax.tasks.ladder import Ladder
from atrpp_jax.tasks.pointers import ancestors, anywhere_on_path, gather, namespace

MAX_NODES = 1024
MAX_VOCABULARY = 2**21
TREE_DRAWS = 6  # The uniform draws that `propose` takes for each node.

OTHER_TYPE = "any type but the referent's own"
SHORTCUT_EXAMPLES = 1024
_SHORTCUT_SHOWN_FROM = 0.01  # Above the floor.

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


class AncestryTask(Task):
    """Documents of records that each name a parent, and queries for an ancestor's type."""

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
    rung_records: tuple[int, ...] = setting(
        (),
        "Climb a ladder: the most records on each rung.",
        minimum=3,
        maximum=MAX_NODES,
        counts_at_default=False,
    )
    rung_hops: tuple[int, ...] = setting(
        (), "Climb a ladder: the hops on each rung.", minimum=1, maximum=64, counts_at_default=False
    )

    shifted_splits = ("heldout_bindings", "heldout_structures", "length")
    corruptions = corruptions.DESCRIPTIONS
    has_aids = True
    is_tree = False
    draws_per_node = TREE_DRAWS
    query_corruptions = ("referent_query",)
    training_only = ("queries",)
    independent_errors = True
    hint_name = "key hints"
    feature_names = MappingProxyType({"document": "tree", "queries": "query"})
    data_set_family = "atrpp"

    @property
    def null_share(self) -> float:
        """How often the answer is NULL."""
        return 0.0

    @property
    def parents_first(self) -> bool:
        """Whether each record comes after its parent's."""
        return False

    @property
    def answering_records_needed(self) -> int:
        """How many records of a document must be possible answers at every hop count."""
        return self.active_types

    def setup(self) -> None:
        """Checks the fields, and works out what follows from them."""
        check_distinct("task.hops", self.hops)
        if max(self.hops) == 0:
            raise bad_value("task.hops", self.hops, "add a hop count of 1 or more")
        if self.active_types > self.num_types:
            remedy = f"use at most task.num_types={self.num_types}, or raise that"
            raise bad_value("task.active_types", self.active_types, remedy)
        self.own_size = own_size = rungs.Size(self.capacity("train"), max(self.hops))
        self._rung_sizes = rungs.rung_sizes(self.rung_records, self.rung_hops, own_size)
        self.rungs_so_far: Sequence[AncestryTask] = ()  # A rung's task has those up to its own.
        sizes = [own_size, *self._rung_sizes]
        most_records = max(size.records for size in sizes)
        most_keys = rungs.keys_for(most_records, own_size.records, self.num_keys)
        self.encoding = self.make_encoding(most_keys, max(size.hops for size in sizes))
        self.scored_hops = tuple(sorted(hops for hops in self.hops if hops))
        rungs.check_task_is_trained(self._rung_sizes, own_size.records, self.scored_hops)
        self.has_anchors = self.record_form != "fused"
        self.query_marker = self.encoding.token("EOS")
        self.missing_splits: dict[str, str] = {}
        if not documents.has_type_grid(self.num_types, self.active_types):
            self.missing_splits["heldout_bindings"] = (
                f"holding out pairs of {self.active_types} active types needs "
                f"task.num_types of at least {self.active_types**2}"
            )

    def make_encoding(self, num_keys: int, max_hops: int) -> Any:
        """Its tokens, for that many keys and hops."""
        encoding = Encoding(
            self.num_types,
            num_keys,
            max_hops,
            fused_records=self.record_form == "fused",
            fused_queries=self.query_form == "token",
            distractors=self.distractors,
        )
        if encoding.size > MAX_VOCABULARY:
            remedy = f"{encoding.size:,} tokens are past the limit of {MAX_VOCABULARY:,}"
            raise bad_value("task.record_form", "fused", f"{remedy}; use fewer keys or types")
        return encoding

    @abc.abstractmethod
    def capacity(self, split: str) -> int:
        """The most records that a document of the split has."""

    @abc.abstractmethod
    def size_fields(self, records: int) -> dict[str, Any]:
        """The fields, other than the keys, that give training documents that many records."""

    @abc.abstractmethod
    def conditions(self, split: str) -> Conditions:
        """What a document of the split must meet."""

    @abc.abstractmethod
    def propose(self, draws: Float[Any, "*batch nodes 6"], conditions: Conditions) -> Graph:
        """Turns uniform draws, NumPy's or JAX's, into pointers that may yet be rejected."""

    @cached_property
    def token_parts(self) -> Int[np.ndarray, "vocabulary parts"]:
        """`ID:7` and `PAR:7` share a part for the key, and each has one for its role."""
        return self.encoding.parts

    @cached_property
    def num_answers(self) -> int:
        """The types, and NULL."""
        return self.num_types + 1

    @cached_property
    def ladder(self) -> Ladder | None:
        """A task for each rung, if the task has any."""
        return rung_tasks.ladder_of(self, self._rung_sizes) if self._rung_sizes else None

    def rungs_up_to_itself(self) -> dict[str, Any]:
        """Each hop count on a small document, and then the most hops on ever larger ones."""
        is_possible = partial(rung_tasks.is_possible, self)
        sizes = rungs.sizes_up_to(self.own_size, self.scored_hops, self.active_types, is_possible)
        records, hops = zip(*sizes, strict=True)
        return {"rung_records": records, "rung_hops": hops}

    def exact_floor(self, split: str) -> float:
        """A guess at one of the document's types, or at NULL if that is likelier."""
        return max((1 - self.null_share) / self.active_types, self.null_share)

    @cached_property
    def shortcut(self) -> dict[str, Any] | None:
        """Types are equally frequent, so in a small document the answer seldom has the referent's.

        The score is a mean over test documents, and exact over the referents of each.
        """
        document, queries = self.examples("test", 0, SHORTCUT_EXAMPLES).hidden
        rows = np.arange(len(document.size))
        answer = ancestors(document.parent, max(self.hops))[rows, queries.hops[:, 0]]
        differs = (answer >= 0) & (gather(document.type, answer) != document.type)
        chances = queries.chances[:, 0] / queries.chances[:, 0].sum(-1, keepdims=True)
        is_scored = queries.hops[:, 0] > 0
        accuracy = float((chances * differs).sum(-1)[is_scored].mean() / (self.active_types - 1))
        if accuracy < self.floor("test") + _SHORTCUT_SHOWN_FROM:
            return None
        return {"name": OTHER_TYPE, "accuracy": round(accuracy, 4)}

    def token_name(self, token: int) -> str:
        """Such as `ID:7`, `PAR:3`, `T:5` or `HOP:1`."""
        return self.encoding.name(token)

    def sequence_length(self, split: str) -> int:
        """The largest document, and the queries: several in training, and otherwise one."""
        queries = self.queries if split == "train" else 1
        return self.encoding.length(self.capacity(split), queries)

    def training_example(self, key: PRNGKeyArray, aids: Aids) -> Example:
        """A document with `queries` queries, of which the aids turn some into 0-hop ones."""
        conditions = self.conditions("train")
        asked: Any = self.hop_chances(self.hops)
        if len(self.rungs_so_far) > 1:
            key, rung_key = jax.random.split(key)
            conditions, asked = rung_tasks.draw_rung(self.rungs_so_far, rung_key)
        conditions, null_share = self.eased(conditions, key, aids)
        zero_hops = self.hop_chances((0,))
        hop_chances = (1 - aids.zero_hop_share) * asked + aids.zero_hop_share * zero_hops
        capacity = self.capacity("train")
        return self._example(key, conditions, hop_chances, null_share, aids, capacity, self.queries)

    def curriculum(self, wanted: CurriculumConfig) -> CurriculumConfig:
        """Every aid applies but the one for cycles."""
        return dataclasses.replace(wanted, cut_share=0.0)

    def eased(
        self, conditions: Conditions, key: PRNGKeyArray, aids: Aids
    ) -> tuple[Conditions, float]:
        """The conditions of one training document under the aids, and its share of NULL answers."""
        return conditions, self.null_share

    def check_valid(self, valid: bool) -> None:
        """An example is not valid if no proposal was accepted."""
        if not valid:
            raise InputError(
                "the sampler ran out of retries: ask for fewer task.hops or task.active_types, "
                "or for more nodes"
            )

    def hardest(self, examples: Example) -> Bool[Array, "*batch answers"]:
        """The queries with the most hops."""
        return examples.hidden.queries.hops == self.scored_hops[-1]

    def evaluation_batch(self, keys: PRNGKeyArray, split: str) -> Example:
        """Documents with one query each."""
        return self.query_batch(keys, split, self.hops, self.null_share)

    def query_batch(
        self,
        keys: PRNGKeyArray,
        split: str,
        hops: tuple[int, ...],
        null_rate: float = 0.0,
        queries: int = 1,
    ) -> Example:
        """The split's documents, asked at some of the task's hop counts."""
        conditions, chances = self.conditions(split), self.hop_chances(hops)
        return self._batch(keys, conditions, chances, null_rate, self.capacity(split), queries)

    def subsets(self, examples: Example, split: str) -> Iterator[Subset]:
        """By hop count, size, kind of answer, direction and distance."""
        grid = split == "heldout_bindings"
        return ancestry_subsets(examples.hidden, self.floor(split), self.active_types, grid)

    def pair_batch(self, keys: PRNGKeyArray, split: str, corruption: str, hops: int) -> PairBatch:
        """Queries of that many hops whose answer is not NULL, each with its corruption."""
        clean = self.query_batch(keys, split, (hops,))
        shape = corruptions.Shape(self.encoding, self.is_tree, self.parents_first)
        corrupted, stage = jax.device_get(
            corruptions.corrupt(shape, corruption, keys, clean.hidden)
        )
        clean = self.fetch(clean, len(keys))
        labels = roles.label_tokens(self.encoding, clean, corrupted, hops)
        return PairBatch(clean, corrupted, *labels, stage)

    def role_names(self, hops: int) -> tuple[str, ...]:
        """Each field of the records on the clean path, on the corrupted one, and on neither."""
        return roles.role_names(self.encoding, hops)

    def lookups(self, examples: Example) -> Lookups | None:
        """A record's value is its type."""
        document, queries = examples.hidden
        is_record = np.arange(document.key.shape[1]) < document.size[:, None]
        fields = document.key, document.parent, self.encoding.token("T", document.type)
        key, parent, value = (np.where(is_record, field, -1) for field in fields)
        return Lookups(key, parent, value, queries.referent[:, 0])

    def diagram(self, tokens: Sequence[str]) -> Diagram | None:
        """The records as nodes that point at their parents, with the queried path."""
        return diagram_of(tokens)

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
        aids: Aids,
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

    @partial(jax.jit, static_argnames=("self", "capacity", "queries"))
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
                key, conditions, hop_chances, null_rate, Aids(), capacity, queries
            )
        )(keys)
