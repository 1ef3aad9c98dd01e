"""Runs the patches that a signature needs.

Single-site grids are large, so each page of pairs is reduced to a few figures for each layer as it
is measured. Memory therefore hardly grows with the number of pairs.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from atrpp_jax.interventions.attribution import attribution, defined, summarise
from atrpp_jax.interventions.pairs import Masks, Pairs, Patched
from atrpp_jax.interventions.protocol import SignatureConfig
from atrpp_jax.interventions.signature import screening
from atrpp_jax.interventions.signature.positions import CLASSES, position_classes
from atrpp_jax.tasks.built import BuiltTask
from atrpp_jax.tasks.examples import PairBatch, concatenate, select
from atrpp_jax.tasks.pairs import pair_pages

# The control is the records on neither path. The task names them, for scoring only.
POOLS = (*CLASSES, "control")

_TOP_SHARE = 0.05
_GRIDS_KEPT = 16
_MASK_CELLS = 2**24  # Masks for single sites are [pairs, time, time].


class LayerPatcher(NamedTuple):
    """All that measurement knows of a model."""

    # From pairs, a site's name and masks, to log-probabilities by pair, layer and mask.
    patch: Callable[[Pairs, str, Masks], Patched]
    starts_unmixed: bool = True  # Whether the first block's input holds each token alone.


class Condition(NamedTuple):
    """Which pairs are patched, and where."""

    split: str
    corruption: str
    hops: int
    site: str = "block_input"


class _PerPair(NamedTuple):
    pooled: Patched  # NaN where a pool is empty or left out.
    stage: Int[np.ndarray, " pairs"]
    peak: Float[np.ndarray, "pairs layers classes"]  # The best single site.
    mass: Float[np.ndarray, "pairs layers classes"]  # The sum of the positive ones.
    top_mass: Float[np.ndarray, " pairs"]


@dataclasses.dataclass(frozen=True)
class Measurement:
    """The patches cover each of `POOLS` whole and, on `test`, each position alone."""

    condition: Condition
    possible_share: float  # The share of examples that have such a corruption.
    per_pair: _PerPair
    role_names: tuple[str, ...]
    by_role: Float[np.ndarray, "layers roles"] | None  # The mean over tokens, each patched alone.
    examples: dict[str, np.ndarray]  # The first few pairs, whole.

    @property
    def stage(self) -> Int[np.ndarray, " pairs"]:
        """How many lookups come before the one that meets each pair's edit."""
        return self.per_pair.stage

    @property
    def top_mass(self) -> Float[np.ndarray, " pairs"]:
        """The share of each pair's restoration that its few best positions hold."""
        return self.per_pair.top_mass

    def by_pool(self, metric: str = "log_likelihood") -> Float[np.ndarray, "pairs layers pools"]:
        """The restoration from patching each pool whole."""
        return attribution(self.per_pair.pooled, metric)

    def sites(self, statistic: str, *classes: str) -> Float[np.ndarray, "pairs layers"]:
        """The `peak` or the `mass` of the single positions in some classes."""
        values = getattr(self.per_pair, statistic)[..., [CLASSES.index(name) for name in classes]]
        total = np.where(np.isnan(values).all(-1), np.nan, np.nansum(values, -1))
        return total if statistic == "mass" else defined(np.nanmax, values, -1)

    def summary(self) -> dict[str, Any]:
        """What the signature's JSON file keeps."""
        clean, corrupted, _ = self.per_pair.pooled
        summary = {
            **self.condition._asdict(),
            "pairs": len(clean),
            "possible_share": self.possible_share,
            "dropped_share": np.isnan(attribution(Patched(clean, corrupted, clean))).mean(),
            "pools": POOLS,
            "log_likelihood": summarise(self.by_pool()),
            "probability": summarise(self.by_pool("probability")),
        }
        if self.by_role is not None:
            summary |= {"roles": self.role_names, "by_role": self.by_role}
        return summary

    def arrays(self) -> dict[str, np.ndarray]:
        """What the signature's npz file keeps."""
        prefix = "/".join(map(str, self.condition))
        arrays = {**self.per_pair.pooled._asdict(), **self.examples}
        return {f"{prefix}/{name}": np.asarray(array) for name, array in arrays.items()}


def conditions(task: BuiltTask, sites: Sequence[str]) -> list[Condition]:
    """Each site under each corruption on `test`, and the block inputs on the shifted splits."""
    all_sites = dict.fromkeys(("block_input", *sites))
    wanted = [("test", name, site) for site in all_sites for name in task.corruptions]
    for split in task.shifted_splits:
        if split in task.splits:
            wanted += [(split, name, "block_input") for name in task.document_corruptions]
    return [
        Condition(split, name, hops, site)
        for split, name, site in wanted
        for hops in task.scored_hops
    ]


def swaps_per_pair(task: BuiltTask, condition: Condition) -> int:
    """How many masks `measure` gives the patcher for each pair, without screening."""
    single_positions = task.sequence_length("test") if condition.split == "test" else 0
    return len(POOLS) + single_positions


def as_pairs(batch: PairBatch) -> Pairs:
    """The part of a task's pairs that a patcher needs."""
    clean = batch.clean
    return Pairs(clean.tokens, batch.corrupted.tokens, clean.positions[:, 0], clean.targets[:, 0])


def control_positions(
    role_names: Sequence[str], roles: Int[np.ndarray, "pairs time"]
) -> Bool[np.ndarray, "pairs time"]:
    """The tokens of the records that bear on neither answer."""
    is_control = [name.startswith("other/") for name in role_names]
    return np.array([*is_control, False])[roles]  # Padding has the role -1.


def measure(
    task: BuiltTask,
    patcher: LayerPatcher,
    config: SignatureConfig,
    condition: Condition,
    pools_only: bool = False,
) -> Measurement | None:
    """None if no example of the split has the corruption."""
    names = task.role_names(condition.hops)
    # The edited token's raw embedding restores everything in any model.
    raw_input = condition.site == "block_input" and patcher.starts_unmixed
    patch_all: Callable[[_Patch, _Pools], _Grids]
    if pools_only or condition.split != "test":
        patch_all = _patch_pools
    elif condition.site == "state":
        patch_all = _patch_steps
    else:
        patch_all = _patch_screened if config.screening else _patch_everywhere
    per_pair, possible_share = [], 0.0
    examples: dict[str, np.ndarray] = {}
    role_sums: Any = 0
    role_counts: Any = 0
    for batch, share_so_far in _batches(task, config, condition):
        possible_share, pairs = share_so_far, as_pairs(batch)
        control = control_positions(names, batch.roles)[:, None]
        pools = np.concatenate([position_classes(pairs, batch.records), control], 1)
        pooled, singles = patch_all(partial(patcher.patch, pairs, condition.site), pools)
        if raw_input:
            pooled.patched[:, 0, POOLS.index("edited")] = np.nan
        grid = attribution(pooled._replace(patched=singles))
        per_pair.append(_PerPair(pooled, batch.stage, *_reduce(grid, pools, raw_input)))
        if singles.size:
            has_role = (batch.roles[..., None] == np.arange(len(names))).astype(np.float64)
            role_sums += (np.nan_to_num(grid) @ has_role).sum(0)
            role_counts += (~np.isnan(grid) @ has_role).sum(0)
            examples = examples or _examples(batch, singles)
    if not per_pair:
        return None
    by_role = role_sums / np.where(role_counts, role_counts, np.nan) if examples else None
    return Measurement(condition, possible_share, concatenate(per_pair), names, by_role, examples)


def _batches(
    task: BuiltTask, config: SignatureConfig, condition: Condition
) -> Iterator[tuple[PairBatch, float]]:
    """Pages of pairs, cut so that their masks stay small."""
    split, corruption, hops, _ = condition
    for page, share in pair_pages(task, split, corruption, hops, config.seed, config.pairs):
        size = max(1, _MASK_CELLS // page.roles.shape[1] ** 2)
        for start in range(0, len(page.stage), size):
            yield select(page, slice(start, start + size)), share


# The next four give the log-probabilities with each pool patched whole, and each position alone.
_Patch = Callable[[Masks], Patched]
_Pools = Bool[np.ndarray, "pairs pools time"]
_Grids = tuple[Patched, Float[np.ndarray, "pairs layers time"]]


def _patch_pools(patch: _Patch, pools: _Pools, others: Masks | None = None) -> _Grids:
    """In place of single positions, it gives the `others`, if there are any."""
    result = patch(pools if others is None else np.concatenate([pools, others], 1))
    pooled = np.where(np.expand_dims(pools.any(-1), 1), result.patched[..., : len(POOLS)], np.nan)
    return result._replace(patched=pooled), result.patched[..., len(POOLS) :]


def _patch_everywhere(patch: _Patch, pools: _Pools) -> _Grids:
    count, _, time = pools.shape
    return _patch_pools(patch, pools, np.tile(np.eye(time, dtype=bool), (count, 1, 1)))


def _patch_steps(patch: _Patch, pools: _Pools) -> _Grids:
    """A state is patched at one step at a time, so it has no pools."""
    return _patch_everywhere(patch, np.zeros_like(pools))


def _patch_screened(patch: _Patch, pools: _Pools) -> _Grids:
    """Of the records on neither path, only the best stretches get a patch for each position."""
    elsewhere = pools[:, POOLS.index("document")] & pools[:, POOLS.index("control")]
    stretches = screening.stretches(elsewhere)
    pooled, by_stretch = _patch_pools(patch, pools, stretches)
    best = screening.in_best_stretches(stretches, pooled._replace(patched=by_stretch))
    up_to_answer = pools[:, : len(CLASSES)].any(1)
    return pooled, screening.patch_each(patch, best | (up_to_answer & ~elsewhere))


def _reduce(
    grid: Float[np.ndarray, "pairs layers time"], pools: np.ndarray, raw_input: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each class's peak and mass in each layer, and the share of all mass in the top sites."""
    if not grid.size:
        nothing = np.full((*grid.shape[:2], len(CLASSES)), np.nan)
        return nothing, nothing, nothing[:, 0, 0]
    values = np.where(pools[:, None, : len(CLASSES)], grid[:, :, None], np.nan)
    if raw_input:
        values[:, 0, CLASSES.index("edited")] = np.nan
    peak = defined(np.nanmax, values, -1)
    mass = np.where(np.isnan(peak), np.nan, np.nansum(np.maximum(values, 0), -1))
    top_mass = []
    for sites in values:
        masses = np.sort(np.maximum(sites[~np.isnan(sites)], 0))[::-1]
        top = masses[: int(np.ceil(_TOP_SHARE * len(masses)))].sum()
        top_mass.append(top / masses.sum() if top > 0 else np.nan)
    return peak, mass, np.array(top_mass)


def _examples(batch: PairBatch, singles: np.ndarray) -> dict[str, np.ndarray]:
    arrays: dict[str, Any] = {
        "clean_tokens": batch.clean.tokens,
        "corrupted_tokens": batch.corrupted.tokens,
        "answer": batch.clean.targets[:, 0],
        "roles": batch.roles.astype(np.int16),
        "patched_positions": singles,
    }
    return {name: array[:_GRIDS_KEPT].copy() for name, array in arrays.items()}
