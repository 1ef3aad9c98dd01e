"""Turns what a task's `corrupt` returns into pairs."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from atrpp_jax.devices import host_jit
from atrpp_jax.tasks import sampled
from atrpp_jax.tasks.base import Task, defines
from atrpp_jax.tasks.examples import Example, PairBatch

# For a task without `role_names`. None is `other/`, since
# only a task's author could say which tokens have no bearing on the answer.
ROLES = (
    "before the edit/token",
    "edited/token",
    "edited/anchor",
    "after the edit/token",
    "query/earlier token",
    "query/last token",
)

_OWN_STREAM = 0x5EED_C0DE  # So that an edit's draws are not those that made the example.


def corrupted_example(
    task: Task, key: PRNGKeyArray, clean: Example, corruption: str
) -> tuple[Example, Int[Array, " time"]]:
    """One example after the edit, and the record of each of its tokens."""
    edit_key = jax.random.fold_in(key, _OWN_STREAM)
    returned = task.corrupt(edit_key, clean.tokens, clean.targets, corruption)
    corrupted = sampled.as_example(task, "corrupt", returned)
    records = jnp.asarray(task.records(clean.tokens))
    arrays = [("corrupt", corrupted.tokens), ("records", records)]
    if defines(task, "role_names"):
        if "roles" not in sampled.features_of(corrupted):
            remedy = "return {'roles': ...} third from corrupt, with an index for each token"
            raise sampled.fault(task, f"it has role_names; {remedy}")
        arrays.append(("corrupt, as roles,", sampled.features_of(corrupted)["roles"]))
    for hook, array in arrays:
        if array.shape != clean.tokens.shape or not jnp.issubdtype(array.dtype, jnp.integer):
            problem = f"its {hook} gives {array.dtype} of shape {array.shape}"
            raise sampled.fault(task, f"{problem}; give {len(clean.tokens)} integers")
    return corrupted, records


def pair_batch(task: Task, keys: PRNGKeyArray, split: str, corruption: str, hops: int) -> PairBatch:
    """One attempt at a pair for each key."""
    clean = sampled.draw(task, keys, split)
    clean, corrupted, records = jax.device_get(_corrupted_batch(task, keys, clean, corruption))
    sampled.check_valid(task, bool(corrupted.valid.all()), "corrupt")
    return paired(task, clean, corrupted, records, hops)


def paired(task: Task, clean: Any, corrupted: Any, records: Any, hops: int) -> PairBatch:
    """Each clean example beside its corruption, at the last answer that the edit changes.

    All are NumPy arrays, with a target for each token.
    """
    edited = clean.tokens != corrupted.tokens
    sees_an_edit = np.cumsum(edited, -1) > 0
    changed = clean.scored & corrupted.scored & (clean.targets != corrupted.targets) & sees_an_edit
    if len(task.scored_hops) > 1:
        changed &= sampled.features_of(clean)["hops"][:, None] == hops

    position = np.arange(clean.tokens.shape[1])
    answer_at = np.where(changed, position, 0).max(-1, keepdims=True)
    records = np.where(position < answer_at, records, -1)
    if defines(task, "role_names"):
        roles = _own_roles(task, corrupted, hops, changed.any(-1))
    else:
        roles = _roles(edited, records, answer_at)
    roles = np.where(position <= answer_at, roles, -1)
    corrupted = _with_one_answer(corrupted, answer_at)._replace(valid=changed.any(-1))
    no_lookups = np.zeros(len(roles), int)
    return PairBatch(_with_one_answer(clean, answer_at), corrupted, records, roles, no_lookups)


@partial(host_jit, static_argnums=(0, 3))
def _corrupted_batch(task: Task, keys: PRNGKeyArray, clean: Example, corruption: str) -> Any:
    def pair(key: PRNGKeyArray, example: Example) -> Any:
        example = _by_token(example)
        corrupted, records = corrupted_example(task, key, example, corruption)
        return example, _by_token(corrupted), records

    return jax.vmap(pair)(keys, clean)


def _by_token(example: Example) -> Example:
    """The example with a target for each token, and only those that are scored."""
    targets = sampled.scored_targets(example)
    positions = jnp.arange(len(targets), dtype=jnp.int32)
    is_scored = targets >= 0
    return example._replace(
        positions=positions, targets=targets, supervised=is_scored, scored=is_scored
    )


def _with_one_answer(batch: Example, at: Int[np.ndarray, "batch 1"]) -> Example:
    names = ("positions", "targets", "supervised", "scored")
    chosen: Any = {name: np.take_along_axis(getattr(batch, name), at, 1) for name in names}
    return batch._replace(**chosen)


def _own_roles(
    task: Task, corrupted: Example, hops: int, is_kept: Bool[np.ndarray, " batch"]
) -> Int[np.ndarray, "batch time"]:
    roles, count = sampled.features_of(corrupted)["roles"], len(task.role_names(hops))
    if ((roles < -1) | (roles >= count))[is_kept].any():
        remedy = f"give -1 for padding, and otherwise 0 to {count - 1}"
        raise sampled.fault(task, f"its corrupt gave a role that role_names lacks; {remedy}")
    return roles


def _roles(
    edited: Bool[np.ndarray, "batch time"],
    records: Int[np.ndarray, "batch time"],
    answer_at: Int[np.ndarray, "batch 1"],
) -> Int[np.ndarray, "batch time"]:
    """Indices into `ROLES`."""
    position = np.arange(edited.shape[1])
    in_edited_record = np.stack(
        [np.isin(row, row[edits]) for row, edits in zip(records, edited, strict=True)]
    )
    has_role = {  # The first that holds.
        "edited/token": edited,
        "query/last token": position == answer_at,
        "query/earlier token": records < 0,
        "edited/anchor": in_edited_record,
        "after the edit/token": np.cumsum(edited, -1) > 0,
    }
    numbers = [ROLES.index(name) for name in has_role]
    return np.select(list(has_role.values()), numbers, ROLES.index("before the edit/token"))
