"""ATR++: k-hop ancestor queries on the trees of a head-annotated grammar."""

from __future__ import annotations

import dataclasses
from typing import Any

from jaxtyping import Float

from atrpp_jax.errors import InputError, bad_value
from atrpp_jax.settings import option
from atrpp_jax.tasks.ancestry.derivation import derive
from atrpp_jax.tasks.ancestry.documents import Graph
from atrpp_jax.tasks.ancestry.grammar import grammar_tables, load_grammar
from atrpp_jax.tasks.ancestry.routes import with_more_edges
from atrpp_jax.tasks.ancestry.sampler import MAX_NODES, TREE_DRAWS, Conditions
from atrpp_jax.tasks.ancestry.task import AncestryTask
from atrpp_jax.tasks.base import Details
from atrpp_jax.tasks.pointers import follow, gather, inverse, namespace, ranks

MOST_ROUTES = 128
MOST_PAIRED_TYPES = 64

# The fields that give the paper's extensions, and those that any of them rules out.
_EXTENSIONS = ("question", "edges", "tool_calls")
_PLAIN_ONLY = (
    "record_form",
    "query_form",
    "distractors",
    "min_distance",
    "rung_records",
    "rung_hops",
)


class Atrpp(AncestryTask):
    """The records are the nodes of a tree that a grammar grows. Above its root lies NULL."""

    max_nodes: int = option(8, "Most nodes in a training tree.", minimum=3, maximum=MAX_NODES)
    min_nodes: int | None = option(
        None, "Fewest nodes. None: half of the most, or what the hops need.", minimum=1
    )
    length_nodes: int | None = option(
        None,
        "Most nodes in the length split. None: twice max_nodes, if the keys allow.",
        minimum=4,
        maximum=MAX_NODES,
    )
    order: str = option(
        "shuffled", "The order of the records.", choices=("shuffled", "yield", "parents_first")
    )
    grammar: str = option("branching", "branching, deep, random:SEED, or rules as text.")
    null_rate: float = option(0.1, "How often the answer is NULL.", minimum=0, maximum=0.9)
    question: str = option(
        "type",
        "An ancestor's type, the types of two at once, or whether those are equal.",
        choices=("type", "pair", "equal"),
    )
    edges: int = option(
        1,
        "Edges from each record. Above 1, a query names the edge of each hop.",
        minimum=1,
        maximum=4,
    )
    tool_calls: bool = option(False, "Write each record as a call and, later, its return.")

    is_acyclic = True

    def setup(self) -> None:
        """Checks the fields, and works out what follows from them."""
        self._check_extensions()
        super().setup()
        self._fewest_possible = max(self.hops) + self.answering_records_needed
        roomy = min(self.max_nodes, 2 * self._fewest_possible - 2)
        self._min_nodes = self.min_nodes or max(self.max_nodes // 2, roomy)
        self._length_nodes = self.length_nodes or min(2 * self.max_nodes, self.num_keys)
        self._check_sizes()
        rules = load_grammar(self.grammar)
        self._tables = {held_out: grammar_tables(rules, held_out) for held_out in (False, True)}
        if not self.can_supply("train"):
            raise self._too_many_hops()
        self._find_missing_splits()
        self.splits = self.evaluated_on_every_split()
        if self.tool_calls and self.parents_first:
            # A call cannot name another than the one that it stands in.
            self.corruptions = {k: text for k, text in self.corruptions.items() if k != "pointer"}

    def details(self) -> Details:
        """Any order but a shuffled one leaks."""
        warning = (
            f"task.order={self.order!r} leaks the answer through offsets, so a model can "
            "beat the floor without following a pointer. `atrpp data audit` says by how much. "
            "For a fair test, use 'shuffled'."
        )
        return dataclasses.replace(
            super().details(),
            warnings=() if self.order == "shuffled" else (warning,),
            idle_fields={} if self.question == "type" else {"null_rate": "in a compound question"},
        )

    def extensions(self) -> dict[str, Any]:
        """Compound questions, graphs and tool calls."""
        return {name: getattr(self, name) for name in _EXTENSIONS}

    @property
    def null_share(self) -> float:
        """How often the answer is NULL. No part of a compound question is."""
        return self.null_rate if self.question == "type" else 0.0

    @property
    def parents_first(self) -> bool:
        """Whether each record comes after its parent's."""
        return self.order == "parents_first"

    def capacity(self, split: str) -> int:
        """The length split has larger trees."""
        return self._length_nodes if split == "length" else self.max_nodes

    def size_fields(self, records: int) -> dict[str, Any]:
        """The task's `min_nodes` holds only for trees of its own size."""
        min_nodes = self.min_nodes if records == self.max_nodes else None
        return {"max_nodes": records, "min_nodes": min_nodes, "length_nodes": None}

    def conditions(self, split: str) -> Conditions:
        """Each shifted split changes one thing: the types, the grammar or the size."""
        structures = split == "heldout_structures"
        return Conditions(
            min_nodes=self.max_nodes + 1 if split == "length" else self._min_nodes,
            one_row=split == "heldout_bindings",
            held_out_path=structures,
            grammar=self._tables[structures],
        )

    def propose(self, draws: Float[Any, "*batch nodes draws"], conditions: Conditions) -> Graph:
        """Grows a tree of a random size, puts its nodes in `order`, and adds any other edges."""
        xp = namespace(draws)
        nodes = xp.arange(draws.shape[-2], dtype=xp.int32)
        most = len(nodes) if conditions.max_nodes is None else conditions.max_nodes
        sizes = most - conditions.min_nodes + 1
        budget = conditions.min_nodes + (draws[..., 0, 4] * sizes).astype(xp.int32)
        tree = derive(conditions.grammar, xp.minimum(budget, most), draws[..., :4])
        real = nodes < tree.size[..., None]
        if self.order == "shuffled":
            place = ranks(draws[..., 5] + 2 * ~real)
        else:
            place = xp.where(real & (self.order == "yield"), tree.yield_index, nodes)
        node = inverse(place)
        parent = follow(place, gather(tree.parent, node))
        links = parent[..., None]
        if self.edges > 1:
            links = with_more_edges(parent, tree.size, draws[..., TREE_DRAWS:])
        return self.graph(tree.size, links, gather(tree.held_out, node), conditions)

    def _check_extensions(self) -> None:
        given = [name for name in _EXTENSIONS if getattr(self, name) != getattr(Atrpp, name)]
        if not given:
            return
        setting = f"task.{given[0]}={getattr(self, given[0])!r}"
        for name in _PLAIN_ONLY:
            if (value := getattr(self, name)) != (default := getattr(Atrpp, name)):
                raise bad_value(f"task.{name}", value, f"{setting} rules it out; use {default!r}")
        if self.order != "shuffled" and (self.edges > 1 or self.order == "yield"):
            raise bad_value("task.order", self.order, f"{setting} rules it out; use 'shuffled'")
        if sum(self.edges**hops for hops in range(max(self.hops, default=0) + 1)) > MOST_ROUTES:
            remedy = f"with task.edges={self.edges} that is past {MOST_ROUTES} routes; lower either"
            raise bad_value("task.hops", self.hops, remedy)
        if self.question == "pair" and self.num_types > MOST_PAIRED_TYPES:
            remedy = f"each pair of types is an answer; use at most {MOST_PAIRED_TYPES}"
            raise bad_value("task.num_types", self.num_types, remedy)

    def _check_sizes(self) -> None:
        for field, nodes in (("max_nodes", self.max_nodes), ("length_nodes", self._length_nodes)):
            if self.num_keys < nodes:
                remedy = (
                    f"each of task.{field}={nodes} nodes needs its own key; use at least {nodes}"
                )
                raise bad_value("task.num_keys", self.num_keys, remedy)
        if self._min_nodes > self.max_nodes:
            remedy = f"use at most task.max_nodes={self.max_nodes}"
            raise bad_value("task.min_nodes", self._min_nodes, remedy)
        if self.length_nodes and self.length_nodes <= self.max_nodes:
            remedy = f"use more than task.max_nodes={self.max_nodes}"
            raise bad_value("task.length_nodes", self.length_nodes, remedy)
        if self.max_nodes < self._fewest_possible:
            remedy = (
                f"with {self.active_types} active types this needs trees of at least "
                f"{self._fewest_possible} nodes; raise task.max_nodes={self.max_nodes}, "
                "or use fewer hops"
            )
            raise bad_value("task.hops", self.hops, remedy)

    def _too_many_hops(self) -> InputError:
        if self.encoding.is_extended:
            remedy = (
                f"almost no graph of up to {self.max_nodes} nodes has "
                f"{self.answering_records_needed} records that can each be the answer on every "
                "route; raise task.max_nodes, or use fewer hops, task.edges or task.active_types"
            )
            return bad_value("task.hops", self.hops, remedy)
        apart = (
            f" and task.min_distance={self.min_distance} records away" if self.min_distance else ""
        )
        return bad_value(
            "task.hops",
            self.hops,
            f"task.grammar almost never grows a tree of {self._min_nodes} to {self.max_nodes} "
            f"nodes where {self.active_types} have a descendant {max(self.hops)} levels below"
            f"{apart}; use fewer hops, other sizes or task.grammar=deep",
        )

    def _find_missing_splits(self) -> None:
        if self.question == "pair":
            self.missing_splits["heldout_bindings"] = (
                "each pair of types is its own answer, and held-out ones would be untrained"
            )
        if not self._tables[True].held_out.any():
            self.missing_splits["heldout_structures"] = "mark a rule of task.grammar as held_out"
        elif not self.can_supply("heldout_structures"):
            self.missing_splits["heldout_structures"] = (
                "too few trees have held-out rules under every active type; raise task.max_nodes, "
                "or the probability of those rules"
            )
        if self._length_nodes <= self.max_nodes:
            self.missing_splits["length"] = (
                "longer documents need task.num_keys above task.max_nodes"
            )
        elif not self.can_supply("length"):
            self.missing_splits["length"] = (
                f"task.grammar almost never grows past {self.max_nodes} nodes; make its "
                "recursive rules more likely"
            )
