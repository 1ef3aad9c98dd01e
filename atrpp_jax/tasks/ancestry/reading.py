"""Reads the records and the query back from the names of an example's tokens, to draw them."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from atrpp_jax.tasks.ancestry.task import AncestryTask
from atrpp_jax.tasks.base import Task
from atrpp_jax.tasks.examples import Diagram


def diagram_of(task: Task, tokens: Sequence[str]) -> Diagram | None:
    """For an example with one query. None unless the task has plain ancestor queries.

    A fused token is several fields joined by `+`.
    """
    if not isinstance(task, AncestryTask) or task.encoding.is_extended:
        return None
    end = tokens.index("EOS")
    fields = collections.defaultdict(list)
    for field in "+".join(tokens[:end]).split("+"):
        kind, _, value = field.partition(":")
        fields[kind].append(value)
    parent = dict(zip(fields["ID"], fields["PAR"], strict=True))
    types = dict(zip(fields["ID"], fields["T"], strict=True))

    query = dict(field.split(":") for field in "+".join(tokens[end + 1 :]).split("+"))
    hops, path = int(query["HOP"]), [query["ID"]]
    for _ in range(hops):
        path.append(parent[path[-1]])
    return Diagram(
        labels={key: f"ID:{key}\nT:{types[key]}" for key in parent},
        parent={key: above if above in parent else None for key, above in parent.items()},
        path=path,
        title=f"{hops} hop(s) up from ID:{path[0]} is ID:{path[-1]}, of T:{types[path[-1]]}",
    )
