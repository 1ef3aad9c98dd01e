"""What ATR++ and pointer chasing share: records that point at parents, and k-hop queries."""

from __future__ import annotations

import abc
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from atrpp_jax.errors import bad_value
from atrpp_jax.settings import check_distinct, option
from atrpp_jax.tasks import sampled
from atrpp_jax.tasks.algorithm import Needed
from atrpp_jax.tasks.ancestry import corruptions, documents, roles, rung_tasks, rungs, shortcuts
from atrpp_jax.tasks.ancestry.breakdown import ancestry_subsets
from atrpp_jax.tasks.ancestry.documents import Instance
from atrpp_jax.tasks.ancestry.encoding import Encoding
from atrpp_jax.tasks.ancestry.sampler import MAX_NODES, Asking, Conditions, DocumentSampler
from atrpp_jax.tasks.base import Details, Split, Task, Tokens
from atrpp_jax.tasks.examples import Example, Lookups, PairBatch, Subset
from atrpp_jax.tasks.ladder import Ladder

SPLITS = ("train", "validation", "test", "heldout_bindings", "heldout_structures", "length")
MAX_VOCABULARY = 2**21

_SHORTCUT_EXAMPLES = 1024
_SHORTCUT_SHOWN_FROM = 0.01  # Above the floor.


class AncestryTask(DocumentSampler):
    """Documents of records that each name a parent, and queries for an ancestor's type."""

    rung_records: tuple[int, ...] = option(
        (), "Climb a ladder: the most records on each rung.", minimum=3, maximum=MAX_NODES
    )
    rung_hops: tuple[int, ...] = option(
        (), "Climb a ladder: the hops on each rung.", minimum=1, maximum=64
    )

    corruptions = corruptions.DESCRIPTIONS
    training_only = ("queries",)
    query_start = "EOS"

    is_acyclic = False

    @property
    def null_share(self) -> float:
        """How often the answer is NULL."""
        return 0.0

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
        self.missing_splits: dict[str, str] = {}
        if not documents.has_type_grid(self.num_types, self.active_types):
            self.missing_splits["heldout_bindings"] = (
                f"holding out pairs of {self.active_types} active types needs "
                f"task.num_types of at least {self.active_types**2}"
            )

    def details(self) -> Details:
        """Training asks several queries of a document, and evaluation one."""
        return Details(
            missing_splits=self.missing_splits,
            hint_name="key hints",
            independent_errors=True,
            shares_documents=True,
            query_corruptions=("referent_query",),
            certified_by=("direction",),
            if_not_valid=(
                "the sampler ran out of retries: ask for fewer task.hops or task.active_types, "
                "or for more nodes"
            ),
        )

    @cached_property
    def encoding(self) -> Encoding:
        """It has the keys and hops of the highest rung, so all rungs share one vocabulary."""
        sizes = [self.own_size, *self._rung_sizes]
        most_records = max(size.records for size in sizes)
        trained_keys = rungs.keys_for(most_records, self.own_size.records, self.num_keys)
        encoding = Encoding(
            self.num_types,
            num_keys=2 * trained_keys if self.heldout_keys else trained_keys,
            max_hops=max(size.hops for size in sizes),
            fused_records=self.record_form == "fused",
            fused_queries=self.query_form == "token",
            distractors=self.distractors,
            **self.extensions(),
        )
        if len(encoding) > MAX_VOCABULARY:
            remedy = f"{len(encoding):,} tokens are past the limit of {MAX_VOCABULARY:,}"
            raise bad_value("task.record_form", "fused", f"{remedy}; use fewer keys or types")
        return encoding

    def extensions(self) -> dict[str, Any]:
        """Further fields of the `Encoding`."""
        return {}

    @abc.abstractmethod
    def size_fields(self, records: int) -> dict[str, Any]:
        """The fields, other than the keys, that give training documents that many records."""

    # Examples.

    @property
    def vocabulary(self) -> Tokens:  # type: ignore[override]
        """Such as `ID:7`, `PAR:3`, `T:5` or `HOP:1`."""
        return Tokens(self.encoding, self.encoding.num_answers, self.encoding.parts)

    def evaluated_on_every_split(self) -> dict[str, Split]:
        """The value of `splits`. Their documents have one question each."""
        names = (*SPLITS, "heldout_keys") if self.heldout_keys else SPLITS
        return {name: self.asking(name, self.hops, self.null_share) for name in names}

    def sample(self, key: PRNGKeyArray, split: Split) -> Example:
        """A document and its questions."""
        return self.encoding.encode(*self.instance(key, split))

    def sequence_length(self, split: str) -> int:
        """The largest document, and the queries: several in training, and otherwise one."""
        queries = self.queries if split == "train" else 1
        return self.encoding.length(self.capacity(split), queries)

    # Training.

    def training_example(self, key: PRNGKeyArray) -> Example:
        """A document with `queries` questions."""
        return self._training_example(key, 0.0)

    def sample_with_hints(self, key: PRNGKeyArray, hint_rate: Float[Array, ""]) -> Example:
        """Some keys hint at their types. The hints fade by the questions with the most hops."""
        example = self._training_example(key, hint_rate)
        hops = example.hidden.query.hops.reshape(self.queries, -1)
        is_hardest = (hops == self.scored_hops[-1]).all(-1)
        answers_each = len(example.scored) // self.queries
        return example._replace(scored=example.scored & jnp.repeat(is_hardest, answers_each))

    def eased(self, conditions: Conditions, key: PRNGKeyArray) -> tuple[Conditions, float]:
        """The conditions of one training document under the aids, and its share of NULL answers."""
        return conditions, self.null_share

    def _training_example(self, key: PRNGKeyArray, hint_rate: Any) -> Example:
        """While hints last, each part of a compound question is taught its own answer too."""
        conditions = self.conditions("train")
        asked: Any = self.route_chances(self.hops)
        if len(self.rungs_so_far) > 1:
            key, rung_key = jax.random.split(key)
            conditions, asked = rung_tasks.draw_rung(self.rungs_so_far, rung_key)
        conditions, null_share = self.eased(conditions, key)
        share = self.zero_hop_share
        chances = (1 - share) * asked + share * self.route_chances((0,))
        split = Split(
            Asking(conditions, chances, null_share), (self.capacity("train"), self.queries)
        )
        instance, valid = self.instance(key, split, hint_rate)
        return self.encoding.encode(instance, valid, teach_parts=hint_rate > 0)

    def ladder(self) -> Ladder | None:
        """A task for each rung, if the task has any."""
        return rung_tasks.ladder_of(self, self._rung_sizes) if self._rung_sizes else None

    def rungs_up_to_itself(self) -> dict[str, Any]:
        """Each hop count on a small document, and then the most hops on ever larger ones."""
        if self.encoding.is_extended:
            return {}
        is_possible = partial(rung_tasks.is_possible, self)
        sizes = rungs.sizes_up_to(self.own_size, self.scored_hops, self.active_types, is_possible)
        records, hops = zip(*sizes, strict=True)
        return {"rung_records": records, "rung_hops": hops}

    # Accuracy.

    def exact_floor(self, split: str) -> float:
        """A guess at one of the document's types for each part, or at NULL if that is likelier."""
        if self.encoding.question == "equal":
            return 0.5
        of_one_part = max((1 - self.null_share) / self.active_types, self.null_share)
        return of_one_part**self.encoding.question_parts

    def shortcut(self) -> dict[str, Any] | None:
        """In a graph, to learn the tree alone. In the plain form, to avoid the referent's type."""
        encoding = self.encoding
        if encoding.is_extended and encoding.edges == 1:
            return None
        examples = sampled.first_examples(self, "test", _SHORTCUT_EXAMPLES)
        if encoding.edges > 1:
            accuracy = shortcuts.along_the_tree(encoding, examples)
            return {"name": "by edge 1 at every hop", "accuracy": round(accuracy, 4)}
        accuracy = shortcuts.any_other_type(examples.hidden, self.active_types)
        if accuracy < self.exact_floor("test") + _SHORTCUT_SHOWN_FROM:
            return None
        return {"name": shortcuts.OTHER_TYPE, "accuracy": round(accuracy, 4)}

    def subsets(self, examples: Example, split: str) -> Iterator[Subset]:
        """By hop count, size, kind of answer, route, direction and distance."""
        floor, grid = self.exact_floor(split), split == "heldout_bindings"
        return ancestry_subsets(self.encoding, examples, floor, self.active_types, grid)

    # Interventions.

    def pair_batch(self, keys: PRNGKeyArray, split: str, corruption: str, hops: int) -> PairBatch:
        """Questions of that many hops whose answer is not NULL, each with its corruption."""
        clean = sampled.draw(self, keys, self.asking(split, (hops,)))
        shape = corruptions.Shape(
            self.encoding,
            self.is_acyclic,
            parents_first=self.parents_first and not self.encoding.is_extended,
            is_nested=self.parents_first and self.encoding.tool_calls,
        )
        corrupted, stage = jax.device_get(
            corruptions.corrupt(shape, corruption, keys, clean.hidden)
        )
        labels = roles.label_tokens(self.encoding, clean, corrupted, hops)
        return PairBatch(clean, corrupted, *labels, stage)

    def role_names(self, hops: int) -> tuple[str, ...]:
        """Each field of the records on the clean path, on the corrupted one, and on neither."""
        return roles.role_names(self.encoding, hops)

    def lookups(self, features: Instance) -> Lookups | None:
        """A record's value is its type. `program` follows one chain of parents, and no more."""
        if self.encoding.edges > 1 or self.encoding.question != "type":
            return None
        document, queries = features
        is_record = np.arange(len(document.key)) < document.size
        fields = document.key, document.parent, self.encoding.token("T", document.type)
        key, parent, value = (jnp.where(is_record, field, -1) for field in fields)
        return Lookups(key, parent, value, queries.referent[0], not self.encoding.tool_calls)

    def needed_records(
        self, tokens: Int[np.ndarray, " time"], position: int, features: Instance
    ) -> Needed | None:
        """Those from the referent up to the answer, or up to the root if the answer is NULL."""
        encoding, (document, queries) = self.encoding, features
        if encoding.is_extended:
            return None
        path = [int(queries.referent[0])]
        while len(path) <= queries.hops[0] and document.parent[path[-1]] >= 0:
            path.append(int(document.parent[path[-1]]))
        record = np.arange(len(tokens)) // len(encoding.record_fields)
        types = encoding.token("T", document.type[: document.size]).tolist()

        def ask(start: int, hops: int) -> Int[np.ndarray, " time"]:
            query = encoding.query(hops, document.key[start])
            return np.r_[tokens[: position + 1 - len(query)], query, tokens[position + 1 :]]

        records = np.where(record < document.size, record, -1)
        is_null = len(path) <= queries.hops[0]
        return Needed(records, path, dict(enumerate(types)), ask=None if is_null else ask)


def is_extended(task: Task) -> bool:
    """Whether it is ATR++ with compound questions, several edges or tool calls."""
    return isinstance(task, AncestryTask) and task.encoding.is_extended
