"""Pointer chasing: every key has a record, and every record a parent. No answer is NULL."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax
from jaxtyping import Float, PRNGKeyArray

from atrpp_jax.errors import bad_value
from atrpp_jax.settings import option
from atrpp_jax.tasks.ancestry.documents import Graph
from atrpp_jax.tasks.ancestry.sampler import Conditions
from atrpp_jax.tasks.ancestry.task import AncestryTask
from atrpp_jax.tasks.base import Details
from atrpp_jax.tasks.curriculum import aid
from atrpp_jax.tasks.pointers import gather, inverse, namespace, ranks

_NULL_SHARE_IF_CUT = 0.2


class PointerChasing(AncestryTask):
    """The parents form one random cycle, or a random function, over all the keys."""

    pointers: str = option(
        "cycle", "One random cycle, or a random function.", choices=("cycle", "function")
    )
    cut_share: float = aid(
        0.0,
        "Training documents whose cycle is cut open, so that it has a root.",
        words="{:.0%} cut cycles",
    )

    def setup(self) -> None:
        """Checks the fields, and works out what follows from them."""
        super().setup()
        keys = f"task.num_keys={self.num_keys}"
        if max(self.hops) >= self.num_keys:
            raise bad_value("task.hops", self.hops, f"use fewer hops than {keys}, or raise that")
        if self.active_types > self.num_keys:
            raise bad_value("task.active_types", self.active_types, f"use at most {keys}")
        if not self.can_supply("train"):
            remedy = (
                f"fewer than {self.active_types} records can be the answer with "
                f"task.min_distance={self.min_distance}; lower either, or raise {keys}"
            )
            raise bad_value("task.hops", self.hops, remedy)
        # It never has these two. Listing them gives its Sig the components of ATR++'s.
        self.missing_splits |= {"heldout_structures": "", "length": ""}
        self.splits = self.evaluated_on_every_split()

    def details(self) -> Details:
        """A random function has short cycles, and none that can be cut."""
        if self.pointers == "cycle":
            return super().details()
        warning = (
            "task.pointers='function' has short cycles, so the referent's own type beats the "
            "floor. `atrpp data audit` says by how much. For a fair test, use 'cycle'."
        )
        idle = {"cut_share": "with task.pointers='function'"}
        return dataclasses.replace(super().details(), warnings=(warning,), idle_fields=idle)

    def capacity(self, split: str) -> int:
        """Every key has a record."""
        return self.num_keys

    def size_fields(self, records: int) -> dict[str, Any]:
        """The keys alone set the size."""
        return {}

    def conditions(self, split: str) -> Conditions:
        """Only the types set a split apart."""
        return Conditions(min_nodes=self.num_keys, one_row=split == "heldout_bindings")

    @cached_property
    def can_be_cut(self) -> bool:
        """Whether a cut cycle still has a possible answer of each active type."""
        return self.can_supply("train", is_cut=True)

    def eased(self, conditions: Conditions, key: PRNGKeyArray) -> tuple[Conditions, float]:
        """Cuts some cycles open. Telling NULL at k hops takes one lookup fewer than a type does.

        So it is a half step from k - 1 hops to k, which a whole cycle lacks.
        """
        own_key = jax.random.fold_in(key, 2)  # The rest of the example splits it into 0 and 1.
        is_cut = jax.random.uniform(own_key) < self.cut_share
        forms: Sequence[PointerChasing] = self.rungs_so_far or [self]
        for form in forms:
            if not form.can_be_cut:
                is_cut &= conditions.min_nodes != form.num_keys
        return conditions._replace(is_cut=is_cut), _NULL_SHARE_IF_CUT

    def propose(self, draws: Float[Any, "*batch nodes 6"], conditions: Conditions) -> Graph:
        """A random cycle through all the records, or a random parent for each."""
        xp = namespace(draws)
        count = self.num_keys if conditions.max_nodes is None else conditions.max_nodes
        is_padding = xp.arange(self.num_keys) >= count
        if self.pointers == "cycle":
            turn = ranks(draws[..., 0] + 2 * is_padding)
            parent = gather(inverse(turn), (turn + 1) % count)
            parent = xp.where(conditions.is_cut & (turn == count - 1), -1, parent)
        else:
            parent = xp.minimum((draws[..., 0] * count).astype(xp.int32), count - 1)
        parent = xp.where(is_padding, -1, parent)
        size = xp.full(parent.shape[:-1], count, xp.int32)
        return self.graph(size, parent[..., None], xp.zeros(parent.shape, bool), conditions)
