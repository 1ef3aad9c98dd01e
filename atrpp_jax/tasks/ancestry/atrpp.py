"""ATR++: k-hop ancestor queries on the trees of a head-annotated grammar."""

from __future__ import annotations

from typing import Any

from jaxtyping import Float

from atrpp_jax.errors import InputError, bad_value
from atrpp_jax.settings import option
from atrpp_jax.tasks.ancestry.derivation import derive
from atrpp_jax.tasks.ancestry.documents import Graph
from atrpp_jax.tasks.ancestry.grammar import grammar_tables, load_grammar
from atrpp_jax.tasks.ancestry.sampler import MAX_NODES, Conditions
from atrpp_jax.tasks.ancestry.task import AncestryTask
from atrpp_jax.tasks.pointers import follow, gather, inverse, namespace, ranks

SPLITS = ("train", "validation", "test", "heldout_bindings", "heldout_structures", "length")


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

    is_tree = True

    def setup(self) -> None:
        """Checks the fields, and works out what follows from them."""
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
        self.splits = tuple(split for split in SPLITS if split not in self.missing_splits)
        if self.order != "shuffled":
            self.warnings = (
                f"task.order={self.order!r} leaks the answer through offsets, so a model can "
                "beat the floor without following a pointer. The audit says by how much.",
            )

    @property
    def null_share(self) -> float:
        """How often the answer is NULL."""
        return self.null_rate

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

    def propose(self, draws: Float[Any, "*batch nodes 6"], conditions: Conditions) -> Graph:
        """Grows a tree of a random size, and lays out its nodes in `order`."""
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
        return self.graph(tree.size, parent, gather(tree.held_out, node), conditions)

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
