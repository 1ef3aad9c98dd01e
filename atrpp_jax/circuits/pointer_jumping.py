"""Bind, then read: one-head Transformers that write each record's key and parent onto its type.

ALiBi supplies the only position signal. A token that matches nothing attends to itself.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from atrpp_jax.circuits.blueprint import Channels, Circuit, Language, Link
from atrpp_jax.circuits.records import SLOPE, Records, check_task, kept_layers
from atrpp_jax.circuits.route_following import route_following
from atrpp_jax.errors import bad_value
from atrpp_jax.models.config import CircuitConfig
from atrpp_jax.tasks.ancestry.task import AncestryTask
from atrpp_jax.tasks.registry import make_task


def pointer_jumping(language: Language, config: CircuitConfig) -> Circuit:
    """A Transformer with one layer for each hop, and one to read the type.

    Three-token records need one more before those, to bind.
    """
    task = make_task(language.settings).definition
    if isinstance(task, AncestryTask) and task.encoding.is_extended:
        return route_following(language, config, task.encoding)
    check_task(language, "pointer_jumping")
    hop_layers = kept_layers(max(language.hop_counts), config)
    plan = BoundRecords(language, lambda hops: [hops > step for step in range(hop_layers)])
    # The hop erases the key that it leaves. Adding the parent alone would make the next hop a tie.
    copies = [(plan.parent, plan.current, 1.0), (plan.key, plan.current, -1.0)]
    hop_blocks = [plan.attention(plan.lookup([plan.current], step), copies) for step in plan.steps]
    return plan.circuit(hop_blocks, [plan.current])


def pointer_doubling(language: Language, config: CircuitConfig) -> Circuit:
    """A Transformer whose depth is logarithmic in the hop count.

    Layer i gives every record its ancestor 2^(i + 1) hops up, and moves the query 2^i hops if bit
    i of its hop count is set.
    """
    check_task(language, "pointer_doubling")
    if getattr(language.settings, "order", None) != "parents_first":
        remedy = "a record must see its ancestors; use task.name=atrpp and task.order=parents_first"
        raise bad_value("model.name", "pointer_doubling", remedy)
    bits = kept_layers(max(language.hop_counts).bit_length(), config)
    plan = BoundRecords(language, lambda hops: [bool((hops >> bit) & 1) for bit in range(bits)])
    new_pointers = [plan.take(len(plan.key)) for _ in range(bits)]

    pointer = [plan.current, plan.parent]  # At first a query's is its key, a record's its parent.
    hop_blocks = []
    for step, new_pointer in zip(plan.steps, new_pointers, strict=True):
        scores = plan.lookup(pointer, step)
        # Every record doubles, as a query does whose bit is set.
        scores.append((plan.is_record, plan.is_record, 2 * plan.match))
        copies = [(channels, new_pointer, 1.0) for channels in pointer]
        hop_blocks.append(plan.attention(scores, copies))
        pointer = [new_pointer]
    return plan.circuit(hop_blocks, pointer)


class BoundRecords(Records):
    """Adds the channels `key`, in which a record's last token holds the record's own key."""

    def __init__(self, language: Language, step_flags: Callable[[int], list[bool]]) -> None:
        super().__init__(language, step_flags)
        self.key = self.take(len(self.current))
        self.match = SLOPE * (language.length + 1)  # Outweighs any distance.

    def lookup(self, pointer: list[Channels], step: Any = None) -> list[Link]:
        """Scores for the record whose key the pointer names, if the `step` flag is set."""
        scores: list[Link] = [(channels, self.key, self.match) for channels in pointer]
        # Binding leaves a key on ID tokens too, but only a record has exactly one.
        scores += [
            (self.one, self.key, -2 * self.match),
            (self.one, self.is_record, 2 * self.match),
        ]
        if step is not None:
            scores += [
                (step, self.is_record, 2 * self.match),
                (self.one, self.is_record, -2 * self.match),
            ]
        return scores

    def circuit(self, hop_blocks: list[dict[str, Any]], pointer: list[Channels]) -> Circuit:
        """The whole model: binding if needed, the hops, and a read of the type at the pointer."""
        # ROOT matches no record, so the query attends to itself and answers NULL.
        copies = [(self.type, self.answer_type, 1.0), (self.is_query, self.answer_null, 1.0)]
        blocks = [*hop_blocks, self.attention(self.lookup(pointer), copies)]
        hop_counts = self.language.hop_counts
        must_read_hop_token = len(hop_counts) > 1 and not self.fused_queries
        if must_read_hop_token or not self.fused_records:
            blocks.insert(0, self._binding())
            table = self.embed(self.key)
        else:
            table = self.embed(self.key, only_hops=hop_counts[0])
        return self.finish({"table": table}, blocks, positions="alibi", alibi_slope=SLOPE)

    def _binding(self) -> dict[str, Any]:
        """A type attends equally to its record's two markers, and a query's ID to its HOP."""
        near = SLOPE * (self.record_width + 1)
        scores: list[Link] = [
            (self.is_id, self.is_hop, near),
            (self.is_query, self.is_end, self.match),
        ]
        copies: list[Link] = [(self.announced, self.steps, 1.0), (self.is_hop, self.is_query, 1.0)]
        if self.fused_records:  # A record is whole already, and must not copy from itself.
            return self.attention(scores, copies)
        scores += [
            (self.is_record, self.is_id, near + SLOPE),
            (self.is_record, self.is_parent, near),
        ]
        copies += [(self.current, self.key, 2.0), (self.parent, self.parent, 2.0)]
        return self.attention(scores, copies)
