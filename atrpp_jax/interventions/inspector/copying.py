"""Patches and ablations: they replace places of a run by another run's values, or by constants."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from atrpp_jax import devices
from atrpp_jax.errors import bad_value, choose_from
from atrpp_jax.interventions.pairs import Pairs, Patched
from atrpp_jax.interventions.patcher import Patcher, Taps, Tokens
from atrpp_jax.interventions.patches import Batch, Held, Masked, Patch, Source, patch_pairs, taps_of
from atrpp_jax.progress import progress_bar

ABLATIONS = ("zero", "mean", "resample")
_RUNS = ("corrupted", "clean")
_UNCHANGED = 1e-4  # In nats.


def other_run(into: str) -> str:
    """The name of the run that is copied from."""
    if not isinstance(into, str) or into not in _RUNS:
        raise bad_value("into", into, choose_from(into, _RUNS))
    return "clean" if into == "corrupted" else "corrupted"


def copy_patches(patcher: Patcher, pairs: Pairs, patches: Sequence[Patch], into: str) -> Patched:
    """Copies from one run of each pair into the other.

    A patched module may also return arrays without a token axis, which no position covers. One
    more run copies just those, and a warning says so if that moves the answer.
    """
    copied_from = other_run(into)
    paths = {tap.path for tap in taps_of(patches)}
    left_out = [
        tap
        for tap in (patcher.taps(pairs.clean.shape[1]) if paths else ())
        if tap.path in paths and tap.token_axis is None and tap.is_used
    ]
    everywhere = np.ones(pairs.clean.shape, bool)
    probes = [Patch([Masked(tap, everywhere) for tap in left_out])] if left_out else []

    def source(batch: Batch) -> Held:
        return getattr(batch, copied_from).held

    result = _with_progress(patcher, pairs, [*patches, *probes], getattr(pairs, into), source)
    moved = result.patched[:, -1] - getattr(result, into)
    if probes and (abs(moved) > _UNCHANGED).any():
        names = ", ".join(f"{tap.path}'s output{tap.place}" for tap in left_out)
        warnings.warn(
            f"the answer also depends on {names}, which has no entry for each "
            "token and is left unpatched; these patches cover only a part of that module",
            stacklevel=3,
        )
    return result._replace(patched=result.patched[:, : len(patches)])


def ablate(
    patcher: Patcher, pairs: Pairs, patches: Sequence[Patch], kind: str, seed: int
) -> Patched:
    """Replaces places of the clean run, in one of the ways in `ABLATIONS`."""
    circle = np.random.RandomState(seed).permutation(len(pairs.clean))
    next_in_circle = pairs.clean[np.roll(circle, -1)[np.argsort(circle)]]

    @cache
    def means(taps: Taps, cut: int, size: int) -> Held:
        return _means(patcher, taps, cut, pairs, size)

    def source(batch: Batch) -> Held:
        if kind == "resample":
            return batch.run(next_in_circle).held
        if kind == "mean":
            return means(batch.taps, batch.cut, len(batch.pair_of_row))
        return _filled(batch.clean.held, jax.tree.map(lambda _: 0, batch.clean.held))

    return _with_progress(patcher, pairs, patches, pairs.clean, source)


def _with_progress(
    patcher: Patcher, pairs: Pairs, patches: Sequence[Patch], tokens: Tokens, source: Source
) -> Patched:
    with progress_bar("Patching", len(tokens) * len(patches), "run") as advance:
        return patch_pairs(patcher, pairs, patches, tokens, source, advance)


def _means(patcher: Patcher, taps: Taps, cut: int, pairs: Pairs, size: int) -> Held:
    """The mean over all clean runs of every entry, so each position has a mean of its own."""
    count, sums = len(pairs.clean), None
    for numbers in np.split(np.arange(count), range(size, count, size)):
        held = Batch(patcher, taps, cut, pairs, numbers, size).clean.held
        some = jax.tree.map(partial(_sum_of_rows, len(numbers)), held)
        sums = some if sums is None else jax.tree.map(np.add, sums, some)
    return _filled(held, jax.tree.map(lambda total: total / count, sums))


def _sum_of_rows(count: int, rows: Any) -> np.ndarray:
    return np.asarray(rows)[:count].sum(0, np.promote_types(rows.dtype, np.float64))


def _filled(like: Held, row: Held) -> Held:
    """The same values in every row."""
    filled = jax.tree.map(lambda rows, one: np.full(rows.shape, one).astype(rows.dtype), like, row)
    return devices.split_rows(filled)
