"""The part that each token plays in an ancestor query and its corruption.

A rival is where the corrupted path leaves the clean one. An `other` record is on neither path.
"""

from __future__ import annotations

import numpy as np
from jaxtyping import Int

from atrpp_jax.tasks.ancestry.encoding import Encoding
from atrpp_jax.tasks.examples import Example
from atrpp_jax.tasks.pointers import ancestors

Labels = Int[np.ndarray, "batch time"]


def role_names(encoding: Encoding, hops: int) -> tuple[str, ...]:
    """The name of every role, such as `answer/T`, in the order that `label_tokens` numbers them."""
    fields = _field_names(encoding)
    in_document = [f"{record}/{field}" for record in record_names(hops) for field in fields]
    in_query = [f"query/{field}" for field in ("EOS", *encoding.query_fields)]
    return (*in_document, *in_query)


def label_tokens(
    encoding: Encoding, clean: Example, corrupted: Example, hops: int
) -> tuple[Labels, Labels]:
    """Each token's record (-1 after the document), and its role (-1 for padding)."""
    fields = _field_names(encoding)
    record_role = _record_roles(clean, corrupted, hops)
    field_role = np.array([fields.index(name) for name in encoding.record_fields])
    document_roles = record_role[:, :, None] * len(fields) + field_role
    document_roles = document_roles.reshape(len(clean.tokens), -1)

    position = np.arange(clean.tokens.shape[1])
    tail_length = 1 + len(encoding.query_fields)  # EOS, and the query.
    place_in_tail = position - (clean.length - tail_length)[:, None]
    first_tail_role = len(record_names(hops)) * len(fields)
    tail_roles = np.where(place_in_tail < tail_length, first_tail_role + place_in_tail, -1)

    in_document = place_in_tail < 0
    records = np.where(in_document, position // len(field_role), -1)
    roles = np.where(in_document, np.pad(document_roles, ((0, 0), (0, tail_length))), tail_roles)
    return records, roles


def _record_roles(clean: Example, corrupted: Example, hops: int) -> Int[np.ndarray, "batch nodes"]:
    """The part that each record plays, as an index into `record_names`."""
    names = record_names(hops)
    rows = np.arange(len(clean.tokens))
    path = _path(clean, hops)
    rival_path = _path(corrupted, hops)
    first_difference = (rival_path != path).argmax(-1)
    roles = np.full(clean.hidden.document.parent.shape, names.index("other"))
    roles[rows[:, None], rival_path] = names.index("rival path")
    roles[rows, rival_path[rows, first_difference]] = names.index("rival")
    roles[rows[:, None], path] = np.arange(hops + 1)
    return roles


def _path(examples: Example, hops: int) -> Int[np.ndarray, "batch hops+1"]:
    """The records from the query's referent up to its answer."""
    document, queries = examples.hidden
    rows = np.arange(len(examples.tokens))
    return ancestors(document.parent, hops)[rows, :, queries.referent[:, 0]]


def record_names(hops: int) -> list[str]:
    """The parts that a record can play. Those on the clean path come first, in its order."""
    between = [f"hop {hop}" for hop in range(1, hops)]
    return ["referent", *between, "answer", "rival", "rival path", "other"]


def _field_names(encoding: Encoding) -> list[str]:
    return list(dict.fromkeys(encoding.record_fields))
