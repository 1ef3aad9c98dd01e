"""Two algorithms in one Transformer, chosen by the order of the records.

A parent that comes after its child copies the child's key, inside the document, and a query about
that child finds the answer in one lookup. Any other query fetches the parent's key first.
"""

from __future__ import annotations

from atrpp_jax.circuits.blueprint import Circuit, Language
from atrpp_jax.circuits.pointer_jumping import BoundRecords
from atrpp_jax.circuits.records import check_task
from atrpp_jax.errors import bad_value
from atrpp_jax.models.config import CircuitConfig


def document_hop(language: Language, config: CircuitConfig) -> Circuit:
    """It takes one hop. Of several earlier children, a parent keeps the nearest."""
    check_task(language, "document_hop", unfused=True)
    if language.hop_counts != [1] or config.missing_layers:
        raise bad_value("model.name", "document_hop", "it needs task.hops=(1,), and all its layers")
    plan = BoundRecords(language, lambda hops: [hops > 0])
    child, match = plan.take(len(plan.key)), plan.match

    # A record with no earlier child attends to its own ID token, where the two copies cancel.
    adopting = plan.attention(
        scores=[
            (plan.key, plan.parent, 2 * match),
            (plan.one, plan.parent, -4 * match),
            (plan.one, plan.is_record, 3 * match),
        ],
        copies=[(plan.key, child, 1.0), (plan.current, child, -2.0)],
    )
    # A query that finds its key there is done, and turns off its hop. Any other attends to EOS.
    shortcut = plan.attention(
        scores=[
            (plan.current, child, 2 * match),
            (plan.one, plan.is_record, 2 * match),
            (plan.one, plan.is_end, 3 * match),
        ],
        copies=[
            (plan.type, plan.answer_type, 1.0),
            (child, plan.current, -1.0),
            (plan.is_record, plan.steps, -1.0),
            (plan.is_record, plan.is_query, -1.0),
        ],
    )
    hop = plan.attention(
        plan.lookup([plan.current], plan.steps[0]),
        copies=[(plan.parent, plan.current, 1.0), (plan.key, plan.current, -1.0)],
    )
    return plan.circuit([adopting, shortcut, hop], [plan.current])
