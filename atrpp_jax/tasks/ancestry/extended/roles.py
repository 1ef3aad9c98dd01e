"""The part that each token plays in a question of an extended form, and in its corruption."""

from __future__ import annotations

import numpy as np
from jaxtyping import Int

from atrpp_jax.tasks.ancestry.extended import routes
from atrpp_jax.tasks.ancestry.extended.encoding import Encoding
from atrpp_jax.tasks.ancestry.roles import Labels, record_names
from atrpp_jax.tasks.examples import Example


def role_names(encoding: Encoding, hops: int) -> tuple[str, ...]:
    """The name of every role, in the order that `label_tokens` numbers them."""
    records, fields = _record_names(encoding, hops), encoding.record_fields
    in_document = [f"{record}/{field}" for record in records for field in fields]
    return (*in_document, *(f"query/{field}" for field in ("EOS", *encoding.query_fields)))


def label_tokens(
    encoding: Encoding, clean: Example, corrupted: Example, hops: int
) -> tuple[Labels, Labels]:
    """Each token's record (-1 after the document), and its role (-1 for padding).

    A call and its return count as two records, since they may stand far apart.
    """
    document, fields = clean.hidden.document, np.arange(len(encoding.record_fields))
    rows = np.arange(len(clean.tokens))[:, None, None]
    nodes = np.arange(document.key.shape[1])[:, None]
    is_real = nodes < document.size[:, None, None]
    is_return = encoding.tool_calls & (fields >= len(fields) - 2)
    record_role = _record_roles(encoding, clean, corrupted, hops)[:, :, None]

    records, roles = np.full((2, *clean.tokens.shape), -1)
    places = encoding.places(document)
    records[rows, places] = np.where(is_real, 2 * nodes + is_return, -1)
    roles[rows, places] = np.where(is_real, record_role * len(fields) + fields, -1)

    tail = np.arange(1 + len(encoding.query_fields))  # EOS, and the question.
    first_tail_role = len(_record_names(encoding, hops)) * len(fields)
    roles[rows[:, 0], (clean.length - len(tail))[:, None] + tail] = first_tail_role + tail
    return records, roles


def paths(
    encoding: Encoding, examples: Example, hops: int
) -> Int[np.ndarray, "batch asked hops+1"]:
    """For each part of each question in turn, the records from its referent to its answer."""
    document, questions = examples.hidden
    referent, route = (array.reshape(len(array), -1, 1) for array in questions)
    so_far = np.array(
        [[encoding.routes.index(edges[:n]) for n in range(hops + 1)] for edges in encoding.routes]
    )
    reached = routes.destinations(document.links, encoding.routes)
    return reached[np.arange(len(reached))[:, None, None], so_far[route[..., 0]], referent]


def _record_roles(
    encoding: Encoding, clean: Example, corrupted: Example, hops: int
) -> Int[np.ndarray, "batch nodes"]:
    names, rows = _record_names(encoding, hops), np.arange(len(clean.tokens))
    clean_paths, rival_paths = (paths(encoding, examples, hops) for examples in (clean, corrupted))
    path, rival_path = clean_paths[:, 0], rival_paths[:, 0]
    roles = np.full(clean.hidden.document.key.shape, names.index("other"))
    if encoding.question_parts == 2:
        for second_path in (clean_paths[:, 1], rival_paths[:, 1]):
            roles[rows[:, None], second_path] = names.index("second path")
    roles[rows[:, None], rival_path] = names.index("rival path")
    roles[rows, rival_path[rows, (rival_path != path).argmax(-1)]] = names.index("rival")
    roles[rows[:, None], path] = np.arange(hops + 1)
    return roles


def _record_names(encoding: Encoding, hops: int) -> list[str]:
    *on_a_path, other = record_names(hops)
    return [*on_a_path, *["second path"] * (encoding.question_parts - 1), other]
