"""The task on each rung of a ladder of ancestor queries, and how training mixes those tasks."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from atrpp_jax.errors import InputError, bad_value
from atrpp_jax.tasks.ancestry import rungs
from atrpp_jax.tasks.ancestry.sampler import Conditions
from atrpp_jax.tasks.ladder import Ladder, mixture
from atrpp_jax.tasks.pointers import weighted_index

AncestryTask = Any  # Its module imports this one.


def ladder_of(task: AncestryTask, sizes: Sequence[rungs.Size]) -> Ladder:
    """A form of the task for each size. Each knows those below it, to train on them too."""
    unit, levels = rungs.unit_and_levels(sizes, bool(task.rung_hops))
    forms: list[AncestryTask] = []
    for size in sizes:
        forms.append(_at_size(task, size))
        forms[-1].rungs_so_far = tuple(forms)
    return Ladder(unit, dict(zip(levels, forms, strict=True)), mixes_itself=True)


def is_possible(task: AncestryTask, size: rungs.Size) -> bool:
    """Whether the task has documents of that size."""
    try:
        _at_size(task, size)
    except InputError:
        return False
    return True


def draw_rung(
    forms: Sequence[AncestryTask], key: PRNGKeyArray
) -> tuple[Conditions, Float[Array, " hops+1"]]:
    """Draws the size of a training document, and gives the chances of its hop counts."""
    newest = forms[-1]
    last_of_size = {form.own_size.records: form for form in forms}
    choices = []
    for records, hops in rungs.hops_by_records([form.own_size for form in forms]).items():
        form = last_of_size[records]
        conditions = form.conditions("train")._replace(
            grammar=None,  # All rungs have the same.
            max_nodes=records,
            num_keys=form.num_keys,
            hops=np.resize(hops, len(forms)),  # With repeats, so that all have one shape.
        )
        hop_chances = np.zeros(newest.own_size.hops + 1)
        hop_chances[hops] = mixture(len(hops))
        choices.append((conditions, hop_chances))
    chosen = weighted_index(jnp.asarray(mixture(len(choices))), jax.random.uniform(key))
    conditions, hop_chances = jax.tree.map(lambda *leaves: jnp.asarray(leaves)[chosen], *choices)
    return conditions._replace(grammar=newest.conditions("train").grammar), hop_chances


def _at_size(task: AncestryTask, size: rungs.Size) -> AncestryTask:
    fields = {
        **task.size_fields(size.records),
        "num_keys": rungs.keys_for(size.records, task.own_size.records, task.num_keys),
        "hops": (size.hops,),
        "queries": max(task.queries, size.records),
    }
    try:
        form = dataclasses.replace(task, rung_records=(), rung_hops=(), **fields)
    except InputError as error:
        field = "rung_hops" if task.rung_hops else "rung_records"
        problem = f"no rung can have {size.records} records and {size.hops} hops, since {error}"
        raise bad_value(f"task.{field}", getattr(task, field), problem) from None
    form.encoding = task.encoding
    return form
