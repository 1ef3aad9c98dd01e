"""The part that each token plays in an ancestor query and its corruption.

A rival is where the corrupted path leaves the clean one. An `other` record is on neither path.
"""

from __future__ import annotations

import numpy as np
from jaxtyping import Int

from atrpp_jax.tasks.ancestry.encoding import Encoding
from atrpp_jax.tasks.examples import Example

Labels = Int[np.ndarray, "batch time"]


def role_names(encoding: Encoding, hops: int) -> tuple[str, ...]:
    """The name of every role, such as `answer/T`, in the order that `label_tokens` numbers them."""
    records, fields = _record_names(encoding, hops), _field_names(encoding)
    in_document = [f"{record}/{field}" for record in records for field in fields]
    return (*in_document, *(f"query/{field}" for field in ("EOS", *encoding.query_fields)))


def label_tokens(
    encoding: Encoding, clean: Example, corrupted: Example, hops: int
) -> tuple[Labels, Labels]:
    """Each token's record (-1 after the document), and its role (-1 for padding).

    A call and its return count as two records, since they may stand far apart.
    """
    document, fields = clean.hidden.tree, _field_names(encoding)
    rows = np.arange(len(clean.tokens))[:, None, None]
    nodes = np.arange(document.key.shape[1])[:, None]
    is_real = nodes < document.size[:, None, None]
    field = np.array([fields.index(name) for name in encoding.record_fields])
    record = 2 * nodes + (field >= fields.index("RET")) if encoding.tool_calls else nodes
    role = _record_roles(encoding, clean, corrupted, hops)[:, :, None] * len(fields) + field

    records, roles = np.full((2, *clean.tokens.shape), -1)
    places = encoding.places(document)
    records[rows, places] = np.where(is_real, record, -1)
    roles[rows, places] = np.where(is_real, role, -1)

    tail = np.arange(1 + len(encoding.query_fields))  # EOS, and the question.
    first_tail_role = len(_record_names(encoding, hops)) * len(fields)
    roles[rows[:, 0], (clean.length - len(tail))[:, None] + tail] = first_tail_role + tail
    return records, roles


def paths(
    encoding: Encoding, examples: Example, hops: int
) -> Int[np.ndarray, "batch queries hops+1"]:
    """For each query, the records from its referent to its answer."""
    document, queries = examples.hidden
    reached = encoding.routes.destinations(document.links)
    routes_so_far = encoding.routes.after_hops[queries.route_number, : hops + 1]
    rows = np.arange(len(reached))[:, None, None]
    return reached[rows, routes_so_far, queries.referent[..., None]]


def _record_roles(
    encoding: Encoding, clean: Example, corrupted: Example, hops: int
) -> Int[np.ndarray, "batch nodes"]:
    """The part that each record plays, as an index into `_record_names`."""
    names, rows = _record_names(encoding, hops), np.arange(len(clean.tokens))
    clean_paths, rival_paths = (paths(encoding, examples, hops) for examples in (clean, corrupted))
    path, rival_path = clean_paths[:, 0], rival_paths[:, 0]
    roles = np.full(clean.hidden.tree.key.shape, names.index("other"))
    if encoding.question_parts == 2:
        for second_path in (clean_paths[:, 1], rival_paths[:, 1]):
            roles[rows[:, None], second_path] = names.index("second path")
    roles[rows[:, None], rival_path] = names.index("rival path")
    roles[rows, rival_path[rows, (rival_path != path).argmax(-1)]] = names.index("rival")
    roles[rows[:, None], path] = np.arange(hops + 1)
    return roles


def _record_names(encoding: Encoding, hops: int) -> list[str]:
    """The parts that a record can play. Those on the clean path come first, in its order."""
    between = [f"hop {hop}" for hop in range(1, hops)]
    second = ["second path"] * (encoding.question_parts - 1)
    return ["referent", *between, "answer", "rival", "rival path", *second, "other"]


def _field_names(encoding: Encoding) -> list[str]:
    return list(dict.fromkeys(encoding.record_fields))
