"""Clean and corrupted sequences in pairs, with a role for each token."""

from __future__ import annotations

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from atrpp_jax.tasks import base
from atrpp_jax.tasks.ancestry import AncestryTask
from atrpp_jax.tasks.base import Example
from atrpp_jax.tasks.corruptions import CORRUPTIONS
from atrpp_jax.tasks.documents import Instance
from atrpp_jax.tasks.pointers import ancestors

# The search for pairs ends after this many examples for each pair wanted.
_MAX_EXAMPLES_PER_PAIR = 50


@dataclasses.dataclass(frozen=True)
class LabelledPairs:
    """Pairs under one corruption, at one hop count.

    Roles come from the tree. They label plots and score controls, and never select a site.
    """

    clean: Example
    corrupted: Example
    stage: Int[np.ndarray, " pairs"]
    roles: Int[np.ndarray, "pairs time"]  # An index into `role_names`, or -1 for padding.
    role_names: tuple[str, ...]
    possible_share: float  # The share of examples that have such a corruption.

    def on_records(self, role: str) -> Bool[np.ndarray, "pairs time"]:
        """Every token of the records that have a role, such as `answer`."""
        wanted = [name.startswith(f"{role}/") for name in self.role_names]
        return np.isin(self.roles, np.flatnonzero(wanted))


def draw_pairs(
    task: AncestryTask, split: str, corruption: str, hops: int, seed: int, count: int
) -> LabelledPairs | None:
    """Up to `count` pairs with non-NULL answers. None if no example has such a corruption."""
    task.check_split(split)
    kept, found, seen = [], 0, 0
    for keys, _ in base.key_batches(seed, f"pairs/{split}/{hops}", _MAX_EXAMPLES_PER_PAIR * count):
        clean = task.query_batch(keys, split, (hops,))
        corrupted, stage = jax.device_get(_corrupt(task, corruption, keys, clean.hidden))
        kept.append(base.select((base.fetch(clean, len(keys)), corrupted, stage), corrupted.valid))
        found, seen = found + int(corrupted.valid.sum()), seen + len(keys)
        if found >= count:
            break
    if not found:
        return None
    clean, corrupted, stage = base.select(base.concatenate(kept), slice(count))
    roles, names = _roles(task, clean, corrupted, hops)
    return LabelledPairs(clean, corrupted, stage, roles, names, found / seen)


@partial(jax.jit, static_argnums=(0, 1))
def _corrupt(
    task: AncestryTask, corruption: str, keys: PRNGKeyArray, instances: Instance
) -> tuple[Example, Int[jax.Array, " batch"]]:
    def one(key: PRNGKeyArray, instance: Instance) -> tuple[Example, jax.Array]:
        draws: Float[jax.Array, " 2"] = jax.random.uniform(jax.random.split(key, 3)[2], (2,))
        corrupted = CORRUPTIONS[corruption](task, instance, draws)
        return task.encoding.encode(
            corrupted.instance, jnp.asarray(corrupted.possible)
        ), corrupted.stage

    return jax.vmap(one)(keys, instances)


def _roles(
    task: AncestryTask, clean: Example, corrupted: Example, hops: int
) -> tuple[Int[np.ndarray, "pairs time"], tuple[str, ...]]:
    """A rival is where the corrupted path leaves the clean one; `other` is on neither path."""
    records = ["referent", *(f"hop {hop}" for hop in range(1, hops)), "answer"]
    records += ["rival", "rival path", "other"]
    rows = np.arange(len(clean.tokens))
    path, rival_path = (
        ancestors(document.parent, hops)[rows, :, queries.referent[:, 0]]
        for document, queries in (clean.hidden, corrupted.hidden)
    )
    record_role = np.full(clean.hidden.document.parent.shape, records.index("other"))
    record_role[rows[:, None], rival_path] = records.index("rival path")
    record_role[rows, rival_path[rows, (rival_path != path).argmax(-1)]] = records.index("rival")
    record_role[rows[:, None], path] = np.arange(hops + 1)

    record_fields, query_fields = task.encoding.record_fields, task.encoding.query_fields
    fields = list(dict.fromkeys(record_fields))
    field = np.array([fields.index(name) for name in record_fields])
    in_document = (record_role[:, :, None] * len(fields) + field).reshape(len(rows), -1)
    names = [f"{record}/{name}" for record in records for name in fields]
    after_document = (
        np.arange(clean.tokens.shape[1]) - (clean.length - len(query_fields) - 1)[:, None]
    )
    roles = np.where(
        after_document < 0,
        np.pad(in_document, ((0, 0), (0, len(query_fields) + 1))),
        np.where(after_document <= len(query_fields), len(names) + after_document, -1),
    )
    return roles, (*names, *(f"query/{name}" for name in ("EOS", *query_fields)))
