"""What ATR++ and pointer chasing share: records that point at parents, and k-hop queries."""

from __future__ import annotations

import abc
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from atrpp_jax.errors import InputError, bad_value
from atrpp_jax.settings import check_distinct, option
from atrpp_jax.tasks.ancestry import corruptions, documents, roles, rung_tasks, rungs
from atrpp_jax.tasks.ancestry.breakdown import ancestry_subsets
from atrpp_jax.tasks.ancestry.encoding import Encoding
from atrpp_jax.tasks.ancestry.reading import diagram_of
from atrpp_jax.tasks.ancestry.sampler import MAX_NODES, Conditions, DocumentSampler, Hints
from atrpp_jax.tasks.curriculum import Aids, aid
from atrpp_jax.tasks.examples import (
    Diagram,
    Example,
    Lookups,
    PairBatch,
    Subset,
)
from atrpp_jax.tasks.ladder import Ladder
from atrpp_jax.tasks.pointers import ancestors, gather

MAX_VOCABULARY = 2**21

OTHER_TYPE = "any type but the referent's own"
SHORTCUT_EXAMPLES = 1024
_SHORTCUT_SHOWN_FROM = 0.01  # Above the floor.


class AncestryTask(DocumentSampler):
    """Documents of records that each name a parent, and queries for an ancestor's type."""

    rung_records: tuple[int, ...] = option(
        (), "Climb a ladder: the most records on each rung.", minimum=3, maximum=MAX_NODES
    )
    rung_hops: tuple[int, ...] = option(
        (), "Climb a ladder: the hops on each rung.", minimum=1, maximum=64
    )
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

    shifted_splits = ("heldout_bindings", "heldout_structures", "length")
    corruptions = corruptions.DESCRIPTIONS
    has_aids = True
    is_tree = False
    query_corruptions = ("referent_query",)
    training_only = ("queries",)
    shares_documents = True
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
        self.rungs_so_far: Sequence[Self] = ()  # A rung's task has those up to its own.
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

    @cached_property
    def encoding(self) -> Any:
        """It has the keys and hops of the highest rung, so all rungs share one vocabulary."""
        sizes = [self.own_size, *self._rung_sizes]
        most_records = max(size.records for size in sizes)
        most_keys = rungs.keys_for(most_records, self.own_size.records, self.num_keys)
        return self.make_encoding(most_keys, max(size.hops for size in sizes))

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
    def size_fields(self, records: int) -> dict[str, Any]:
        """The fields, other than the keys, that give training documents that many records."""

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

    def training_example(self, key: PRNGKeyArray, hint_rate: Any, aids: Aids) -> Example:
        """A document with `queries` queries, of which the aids turn some into 0-hop ones."""
        conditions = self.conditions("train")
        asked: Any = self.hop_chances(self.hops)
        if len(self.rungs_so_far) > 1:
            key, rung_key = jax.random.split(key)
            conditions, asked = rung_tasks.draw_rung(self.rungs_so_far, rung_key)
        conditions, null_share = self.eased(conditions, key, aids)
        zero_hops = self.hop_chances((0,))
        share = aids.get("zero_hop_share", 0.0)
        hop_chances = (1 - share) * asked + share * zero_hops
        hints = Hints(hint_rate, (hint_rate > 0) * aids.get("referent_first", 0.0))
        capacity = self.capacity("train")
        return self._example(
            key, conditions, hop_chances, null_share, hints, capacity, self.queries
        )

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
