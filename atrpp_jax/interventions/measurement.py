"""Runs the patches that a signature needs, and keeps every log-probability."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from atrpp_jax.interventions.attribution import attribution, defined, summarise
from atrpp_jax.interventions.cone import patch_layers
from atrpp_jax.interventions.pairs import Pairs, Patched
from atrpp_jax.interventions.protocol import DOCUMENT_CORRUPTIONS, SignatureConfig
from atrpp_jax.interventions.sites import CLASSES, site_classes
from atrpp_jax.models.backbone import Backbone, Params
from atrpp_jax.tasks.ancestry import AncestryTask
from atrpp_jax.tasks.corruptions import CORRUPTIONS
from atrpp_jax.tasks.pairs import LabelledPairs, draw_pairs

# The control is the records on neither path. The tree names them, for scoring only.
POOLS = (*CLASSES, "control")

_fixed_pairs = lru_cache(maxsize=256)(draw_pairs)


class Condition(NamedTuple):
    split: str
    corruption: str
    hops: int
    site: str = "block_input"


@dataclasses.dataclass(frozen=True)
class Measurement:
    """The patches cover each of `POOLS` whole; on `test`, each single position follows."""

    condition: Condition
    labelled: LabelledPairs
    pools: Bool[np.ndarray, "pairs pools time"]
    result: Patched

    def by_pool(self, metric: str = "log_likelihood") -> Float[np.ndarray, "pairs layers pools"]:
        """NaN where a pool is empty, and at the edit's raw embedding, where any model scores 1."""
        values = attribution(self.result, metric)[..., : len(POOLS)]
        values = np.where(self.pools.any(-1)[:, None], values, np.nan)
        if self.condition.site == "block_input":
            values[:, 0, POOLS.index("edited")] = np.nan
        return values

    @cached_property
    def by_position(self) -> Float[np.ndarray, "pairs layers time"]:
        return attribution(self.result)[..., len(POOLS) :]

    def within(self, *pools: str) -> Float[np.ndarray, "pairs layers time"]:
        """Single sites in some pools, and NaN elsewhere. It too leaves out the raw edit."""
        mask = self.pools[:, [POOLS.index(pool) for pool in pools]].any(1)
        values = np.where(mask[:, None], self.by_position, np.nan)
        values[:, 0][self.pools[:, POOLS.index("edited")]] = np.nan
        return values

    def summary(self) -> dict[str, Any]:
        summary = {
            **self.condition._asdict(),
            "pairs": len(self.pools),
            "possible_share": self.labelled.possible_share,
            "dropped_share": np.isnan(attribution(self.result)[:, 0, 0]).mean(),
            "pools": POOLS,
            "log_likelihood": summarise(self.by_pool()),
            "probability": summarise(self.by_pool("probability")),
        }
        if self.by_position.size:
            summary |= {"roles": self.labelled.role_names, "by_role": self._by_role()}
        return summary

    def arrays(self) -> dict[str, np.ndarray]:
        arrays = {
            "clean_tokens": self.labelled.clean.tokens,
            "corrupted_tokens": self.labelled.corrupted.tokens,
            "answer": self.labelled.clean.targets[:, 0],
            "roles": self.labelled.roles.astype(np.int16),
            "pools": self.pools,
            "clean": self.result.clean,
            "corrupted": self.result.corrupted,
            "patched_pools": self.result.patched[..., : len(POOLS)],
            "patched_positions": self.result.patched[..., len(POOLS) :],
        }
        prefix = "/".join(map(str, self.condition))
        return {f"{prefix}/{name}": np.asarray(array) for name, array in arrays.items()}

    def _by_role(self) -> Float[np.ndarray, "layers roles"]:
        """The mean over every token that has the role, each patched alone."""
        tokens = self.by_position.swapaxes(1, 2)
        roles = range(len(self.labelled.role_names))
        return np.stack(
            [defined(np.nanmean, tokens[self.labelled.roles == role], 0) for role in roles], -1
        )


def conditions(task: AncestryTask, config: SignatureConfig) -> list[Condition]:
    sites = dict.fromkeys(("block_input", *config.sites))
    shifted = [split for split in task.splits if split not in ("train", "validation", "test")]
    return [
        *(
            Condition("test", name, hops, site)
            for site in sites
            for name in CORRUPTIONS
            for hops in task.scored_hops
        ),
        *(
            Condition(split, name, hops)
            for split in shifted
            for name in DOCUMENT_CORRUPTIONS
            for hops in task.scored_hops
        ),
    ]


def measure(
    task: AncestryTask,
    model: Backbone,
    params: Params,
    config: SignatureConfig,
    condition: Condition,
    on_pairs: Callable[[int], object] = lambda count: None,
) -> Measurement | None:
    """None if no example of the split has the corruption."""
    labelled = _fixed_pairs(task, *condition[:3], config.seed, config.pairs)
    if labelled is None:
        return None
    clean = labelled.clean
    pairs = Pairs(
        clean.tokens, labelled.corrupted.tokens, clean.positions[:, 0], clean.targets[:, 0]
    )
    record_width = len(task.encoding.record_fields)
    classes = site_classes(pairs, clean.hidden.document.size * record_width, record_width)
    masks = pools = np.concatenate([classes, labelled.on_records("other")[:, None]], 1)
    if condition.split == "test":
        count, _, time = pools.shape
        masks = np.concatenate(
            [pools, np.broadcast_to(np.eye(time, dtype=bool), (count, time, time))], 1
        )
    result = patch_layers(model, params, pairs, condition.site, masks, on_pairs)
    return Measurement(condition, labelled, pools, result)
