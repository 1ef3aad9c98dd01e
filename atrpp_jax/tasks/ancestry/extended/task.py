"""ATR++ with `task.question`, `task.edges` or `task.tool_calls` set, alone or together.

The trees, types, keys and splits are those of `Atrpp`. What that does for each hop count, this does
for each route, so the floor stays exact.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from atrpp_jax.errors import InputError, bad_value
from atrpp_jax.tasks.ancestry import documents
from atrpp_jax.tasks.ancestry.atrpp import Atrpp
from atrpp_jax.tasks.ancestry.documents import Graph
from atrpp_jax.tasks.ancestry.extended import corruptions, instances, roles, routes
from atrpp_jax.tasks.ancestry.extended.encoding import Encoding
from atrpp_jax.tasks.ancestry.extended.instances import Document, Instance
from atrpp_jax.tasks.ancestry.sampler import TREE_DRAWS, Conditions, Hints
from atrpp_jax.tasks.ancestry.task import SHORTCUT_EXAMPLES
from atrpp_jax.tasks.config import TaskConfig
from atrpp_jax.tasks.curriculum import Aids
from atrpp_jax.tasks.examples import IS_NULL, NON_NULL, Diagram, Example, Lookups, PairBatch, Subset
from atrpp_jax.tasks.pointers import namespace

_PLAIN_VALUES = {"question": "type", "edges": 1, "tool_calls": False}
MOST_ROUTES = 128
MOST_PAIRED_TYPES = 64

# These must stay at their defaults.
_PLAIN_ONLY = {
    "record_form": "tokens",
    "query_form": "tuple",
    "distractors": 0,
    "min_distance": 0,
    "rung_records": (),
    "rung_hops": (),
}


def is_extended(config: TaskConfig) -> bool:
    """Whether it is ATR++ in one of these forms."""
    return any(config.options.get(field, plain) != plain for field, plain in _PLAIN_VALUES.items())


class ExtendedAtrpp(Atrpp):
    """A `Graph` of this task has a row for each route, where a plain one has each hop count."""

    def setup(self) -> None:
        """Checks the fields, and works out what follows from them."""
        self._check_combination()
        self.draws_per_node = TREE_DRAWS + self.edges
        super().setup()
        if self.question == "pair":
            self.missing_splits["heldout_bindings"] = (
                "each pair of types is its own answer, and held-out ones would be untrained"
            )
            self.splits = tuple(split for split in self.splits if split not in self.missing_splits)
        self._is_nested = self.tool_calls and self.order == "parents_first"
        if self._is_nested:  # A call cannot name another than the one that it stands in.
            self.corruptions = {k: text for k, text in self.corruptions.items() if k != "pointer"}

    @property
    def null_share(self) -> float:
        """No part of a compound question is NULL."""
        return self.null_rate if self.question == "type" else 0.0

    @property
    def answering_records_needed(self) -> int:
        """Two distinct ancestors can be of one type only if each type has two."""
        return self.active_types * self.encoding.question_parts

    @cached_property
    def num_answers(self) -> int:
        """The types and NULL, and then any answers to compound questions."""
        return self.encoding.num_answers

    @cached_property
    def shortcut(self) -> dict[str, Any] | None:
        """In a graph, what a model scores if it has learned the tree alone, on test examples."""
        if self.edges == 1:
            return None
        examples = self.examples("test", 0, SHORTCUT_EXAMPLES)
        document, questions = examples.hidden
        all_routes = self.encoding.routes
        along_tree = np.array([all_routes.index((0,) * len(route)) for route in all_routes])
        misread = Instance(document, questions._replace(route=along_tree[questions.route]))
        _, guesses = jax.jit(jax.vmap(self.encoding.answers))(misread)
        accuracy = (np.asarray(guesses) == examples.targets)[examples.scored].mean()
        return {"name": "by edge 1 at every hop", "accuracy": round(float(accuracy), 4)}

    def rungs_up_to_itself(self) -> dict[str, Any]:
        """These forms have no ladder."""
        return {}

    def idle_fields(self) -> dict[str, str]:
        """Each field that another one turns off, with the cause."""
        return {} if self.question == "type" else {"null_rate": "in a compound question"}

    def exact_floor(self, split: str) -> float:
        """A guess at one type, at two, or between two answers that are equally likely."""
        if self.question == "equal":
            return 0.5
        return super().exact_floor(split) ** self.encoding.question_parts

    def make_encoding(self, num_keys: int, max_hops: int) -> Encoding:
        """Its tokens."""
        return Encoding(
            self.num_types, num_keys, max_hops, self.edges, self.question, self.tool_calls
        )

    def hop_chances(self, hops: tuple[int, ...]) -> Float[np.ndarray, " routes"]:
        """Equal chances for these hop counts, each shared equally among its routes."""
        lengths = self.encoding.hops_of_route
        return np.isin(lengths, hops) / len(hops) / self.edges**lengths

    def propose(self, draws: Float[Any, "*batch nodes draws"], conditions: Conditions) -> Graph:
        """Grows a tree, adds the further edges, and works out which queries the split allows."""
        tree, all_routes = super().propose(draws, conditions), self.encoding.routes
        links = routes.with_more_edges(tree.parent, tree.size, draws[..., TREE_DRAWS:])
        reached = routes.destinations(links, all_routes)

        allowed = routes.leaves_marked_record(tree.held_out_rule, reached, all_routes)
        allowed = allowed | namespace(draws).logical_not(conditions.held_out_path)
        if self.edges > 1:  # The route must matter.
            allowed = allowed & (reached != reached[..., self.rival_routes, :])
        zero_hops = (self.encoding.hops_of_route == 0)[:, None]
        is_real = np.arange(reached.shape[-1]) < tree.size[..., None, None]
        askable = (reached >= 0) & is_real & (allowed | zero_hops)
        return tree._replace(lineage=reached, askable=askable)

    def hardest(self, examples: Example) -> Bool[Array, "*batch answers"]:
        """The questions whose every part has the most hops."""
        hops = jnp.asarray(self.encoding.hops_of_route)[examples.hidden.queries.route]
        is_hardest = (hops == self.scored_hops[-1]).all(-1)
        answers_each = examples.scored.shape[-1] // is_hardest.shape[-1]
        return examples.scored & jnp.repeat(is_hardest, answers_each, -1)

    def training_example(self, key: PRNGKeyArray, hint_rate: Any, aids: Aids) -> Example:
        """While hints last, each part of a compound question is taught its own answer too."""
        example = super().training_example(key, hint_rate, aids)
        return self.encoding.encode(example.hidden, example.valid, jnp.asarray(hint_rate) > 0)

    def subsets(self, examples: Example, split: str) -> Iterator[Subset]:
        """By hop count (a compound question's higher one), size, route and kind of answer."""
        document, questions = examples.hidden
        scored, floor = np.asarray(examples.scored), self.floor(split)
        if scored.shape[1] > 1:
            return
        hops = self.encoding.hops_of_route[questions.route].max(-1)
        for count in np.unique(hops[scored]):
            yield Subset("hops", str(count), scored & (hops == count), floor)
        for size in np.unique(document.size):
            yield Subset("nodes", str(size), scored & (document.size == size)[:, None], floor)
        if self.question != "type":
            return
        is_null = examples.targets == self.encoding.token("NULL")
        yield Subset("answer", NON_NULL, scored & ~is_null, 1 / self.active_types)
        yield Subset("answer", IS_NULL, scored & is_null, 1.0)
        for route in np.unique(questions.route[scored]) if self.edges > 1 else ():
            name = self.token_name(self.encoding.token("route", route))
            yield Subset("route", name, questions.route[..., 0] == route, floor)

    def pair_batch(self, keys: PRNGKeyArray, split: str, corruption: str, hops: int) -> PairBatch:
        """Questions of that many hops whose answer is not NULL, each with its corruption."""
        clean = self.query_batch(keys, split, (hops,))
        corrupted, stage = jax.device_get(
            corruptions.corrupt(self.encoding, self._is_nested, corruption, keys, clean.hidden)
        )
        clean = self.fetch(clean, len(keys))
        labels = roles.label_tokens(self.encoding, clean, corrupted, hops)
        return PairBatch(clean, corrupted, *labels, stage)

    def role_names(self, hops: int) -> tuple[str, ...]:
        """Each field of the records on each path, and on none."""
        return roles.role_names(self.encoding, hops)

    def lookups(self, examples: Example) -> Lookups | None:
        """`program` follows one chain of parents, so only the plain question on a tree has it."""
        if self.edges > 1 or self.question != "type":
            return None
        document, questions = examples.hidden
        is_record = np.arange(document.key.shape[1]) < document.size[:, None]
        fields = document.key, document.links[..., 0], document.type
        key, parent, value = (np.where(is_record, field, -1) for field in fields)
        return Lookups(key, parent, value, questions.referent[:, 0, 0], not self.tool_calls)

    def diagram(self, tokens: Sequence[str]) -> Diagram | None:
        """These forms are not drawn."""
        return None

    @cached_property
    def rival_routes(self) -> np.ndarray:
        """For each route's number, that of its `rival_route`."""
        all_routes = self.encoding.routes
        return np.array([all_routes.index(routes.rival_route(route)) for route in all_routes])

    def _hops_under(self, conditions: Conditions) -> Any:
        """The numbers of the routes on which every active type must be a possible answer."""
        return np.flatnonzero(np.isin(self.encoding.hops_of_route, self.scored_hops))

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
        graph_key, *other_keys = jax.random.split(key, 7)
        graph, valid = self._accepted_graph(graph_key, conditions, capacity)
        active = self.active_types
        shapes = [
            (capacity,),
            (self.num_types + active,),
            (2, self.num_keys),
            (capacity, 2),
            (queries, self.encoding.question_parts, 2),
            (2, queries),
        ]
        for_slots, for_types, for_keys, for_turns, for_parts, for_odds = map(
            jax.random.uniform, other_keys, shapes
        )

        slots = documents.deal_slots(for_slots, graph, self._hops_under(conditions), active)
        types = documents.draw_active_types(for_types, active, conditions.one_row)[slots]
        keys = documents.draw_keys(for_keys, types, graph.size, active, aids.hint_rate)
        links = graph.lineage[1 : 1 + self.edges].T  # The routes of one hop.
        document = Document(graph.size, links, keys, types, self._turns(graph, for_turns))

        chances = documents.referent_chances(graph, slots, active, null_rate)
        chances = documents.favour_referent_first(chances, graph, aids.referent_first)
        questions = instances.draw_parts(for_parts, chances, hop_chances)
        if self.question != "type":
            is_same = for_odds[0] < (1 / 2 if self.question == "equal" else 1 / active)
            questions = instances.with_second_parts(
                questions, is_same, for_odds[1], chances, graph.lineage, types
            )
        return self.encoding.encode(Instance(document, questions), valid)

    def _turns(self, graph: Graph, draws: Float[Array, "nodes 2"]) -> Array:
        if not self.tool_calls:
            return jnp.zeros((len(draws), 0), jnp.int32)
        if self.order == "parents_first":
            return instances.nested_turns(graph.parent, graph.size)
        return instances.shuffled_turns(draws, graph.size)

    def _check_combination(self) -> None:
        field = next(name for name, plain in _PLAIN_VALUES.items() if getattr(self, name) != plain)
        setting = f"task.{field}={getattr(self, field)!r}"
        for name, default in _PLAIN_ONLY.items():
            if (value := getattr(self, name)) != default:
                raise bad_value(f"task.{name}", value, f"{setting} rules it out; use {default!r}")
        if self.order != "shuffled" and (self.edges > 1 or self.order == "yield"):
            raise bad_value("task.order", self.order, f"{setting} rules it out; use 'shuffled'")
        if sum(self.edges**hops for hops in range(max(self.hops) + 1)) > MOST_ROUTES:
            remedy = f"with task.edges={self.edges} that is past {MOST_ROUTES} routes; lower either"
            raise bad_value("task.hops", self.hops, remedy)
        if self.question == "pair" and self.num_types > MOST_PAIRED_TYPES:
            remedy = f"each pair of types is an answer; use at most {MOST_PAIRED_TYPES}"
            raise bad_value("task.num_types", self.num_types, remedy)

    def _too_many_hops(self) -> InputError:
        return bad_value(
            "task.hops",
            self.hops,
            f"almost no graph of up to {self.max_nodes} nodes has {self.answering_records_needed} "
            "records that can each be the answer on every route; raise task.max_nodes, or use "
            "fewer hops, task.edges or task.active_types",
        )
