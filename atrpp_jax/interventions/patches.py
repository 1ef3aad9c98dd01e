"""Patches as data, and the answer's log-probability under each of them for each pair."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from atrpp_jax import devices
from atrpp_jax.interventions.pairs import Pairs, Patched
from atrpp_jax.interventions.patcher import (
    Patcher,
    Replacement,
    TapMasks,
    Taps,
    Tokens,
    Values,
    empty_masks,
    with_arrays_of,
)
from atrpp_jax.interventions.taps import Tap
from atrpp_jax.models.mixer import Carry


class Masked(NamedTuple):
    """Some entries of one tap."""

    tap: Tap
    positions: Bool[np.ndarray, "pairs time"]
    heads: Bool[np.ndarray, " heads"] | bool = True


class Patch(NamedTuple):
    """All that is replaced in one run of each pair."""

    masked: Sequence[Masked]
    # To replace arrays of a backbone's carry, a row is fed in two pieces. The cut is the length of
    # the first, or 0 for a row that is fed whole.
    cut: Int[np.ndarray, " pairs"] | int = 0
    carried: Mapping[int, Collection[int]] = {}  # By cut, the arrays' indices among the leaves.


class Held(NamedTuple):
    """What a run held, or what a patch copies."""

    values: Values  # Of the whole row, or of its second piece.
    before_cut: Values | None = None
    carry: Carry = None  # At the cut.


class Outcome(NamedTuple):
    """Of one run of a batch."""

    log_probabilities: Any
    held: Held


class Batch:
    """The rows of one call. If there is room, each of its pairs stands there several times."""

    def __init__(
        self,
        patcher: Patcher,
        taps: Taps,
        cut: int,
        pairs: Pairs,
        numbers: Int[np.ndarray, " some_pairs"],
        size: int,
        repeats: int = 1,
    ) -> None:
        self.patcher, self.taps, self.cut, self.pairs = patcher, taps, cut, pairs
        self.numbers, self.repeats = numbers, repeats
        self.pair_of_row = np.resize(numbers, size)

    @cached_property
    def clean(self) -> Outcome:
        """The run on the clean tokens."""
        return self.run(self.pairs.clean)

    @cached_property
    def corrupted(self) -> Outcome:
        """The run on the corrupted tokens."""
        return self.run(self.pairs.corrupted)

    def run(
        self, tokens: Tokens, patches: Sequence[Patch] = (), source: Held | None = None
    ) -> Outcome:
        """Runs its own rows of `tokens`, which has one for every pair. Repeat i gets patch i."""
        patcher, taps, cut = self.patcher, self.taps, self.cut
        tokens, position = tokens[self.pair_of_row], self.pairs.position[self.pair_of_row]
        masks = self._masks(patches)
        replacement = Replacement(source.values if source else None, masks)
        if not cut:
            output, values = patcher.run(taps, tokens, position, replacement)
            return Outcome(output, Held(values))

        early = Replacement(source.before_cut if source else None, masks[:, :, :cut])
        carry, before_cut = patcher.read(taps, tokens[:, :cut], early)
        if source:
            carry = with_arrays_of(source.carry, carry, patches[0].carried[cut])
        output, values = patcher.run(taps, tokens[:, cut:], position - cut, replacement, carry)
        return Outcome(output, Held(values, before_cut, carry))

    def scores(self, outcome: Outcome) -> Float[np.ndarray, "some_pairs repeats"]:
        """The log-probability of each pair's answer."""
        rows = np.arange(self.repeats * len(self.numbers))
        answers = self.pairs.answer[self.pair_of_row[rows]]
        return np.asarray(outcome.log_probabilities)[rows, answers].reshape(self.repeats, -1).T

    @property
    def plain_scores(self) -> Float[np.ndarray, "2 some_pairs"]:
        """Those of the clean run and of the corrupted one."""
        return np.stack([self.scores(outcome)[:, 0] for outcome in (self.clean, self.corrupted)])

    def patched_scores(
        self,
        tokens: Tokens,
        patches: Sequence[Patch],
        source: Held,
        on_progress: Callable[[float], object],
    ) -> Float[np.ndarray, "some_pairs patches"]:
        """The scores under each patch. `on_progress` is told how many more runs are done."""
        scores = []
        for start in range(0, len(patches), self.repeats):
            some = patches[start : start + self.repeats]
            scores.append(self.scores(self.run(tokens, some, source))[:, : len(some)])
            on_progress(scores[-1].size)
        return np.concatenate(scores, 1)

    @cached_property
    def _index_of(self) -> dict[Tap, int]:
        return {tap: index for index, tap in enumerate(self.taps)}

    def _masks(self, patches: Sequence[Patch]) -> TapMasks:
        count = len(self.numbers)
        masks = empty_masks(self.taps, len(self.pair_of_row), self.pairs.clean.shape[1])
        for repeat, patch in enumerate(patches):
            rows = slice(repeat * count, (repeat + 1) * count)
            for tap, positions, heads in patch.masked:
                chosen = positions[self.numbers, :, None] & heads
                masks[rows, self._index_of[tap], :, : tap.heads] |= chosen
        return masks


Source = Callable[[Batch], Held]


def from_clean(batch: Batch) -> Held:
    """The usual source of a patch."""
    return batch.clean.held


def patch_pairs(
    patcher: Patcher,
    pairs: Pairs,
    patches: Sequence[Patch],
    tokens: Tokens | None = None,
    source: Source = from_clean,
    on_progress: Callable[[float], object] = lambda runs: None,
) -> Patched:
    """Runs each pair once for each patch.

    Args:
      patcher: The model.
      pairs: Checked already.
      patches: What is replaced in each run.
      tokens: Those of the run that is patched. By default, the corrupted ones.
      source: Gives the values that are copied in.
      on_progress: Told how many more runs are done, of pairs times patches.

    Returns:
      Log-probabilities. `patched` is `[pairs, patches]`.
    """
    count = len(pairs.clean)
    tokens = pairs.corrupted if tokens is None else tokens
    cuts = np.stack([np.broadcast_to(patch.cut, count) for patch in patches], 1)
    clean, corrupted = np.empty((2, count), np.float32)
    patched = np.empty(cuts.shape, np.float32)
    for cut in np.unique(cuts).tolist():  # Each is a program of its own.
        is_at_cut = cuts == cut
        pair_numbers, patch_numbers = (np.flatnonzero(is_at_cut.any(axis)) for axis in (1, 0))
        some = [patches[number] for number in patch_numbers.tolist()]
        for batch in batches(patcher, taps_of(some), pairs, len(some), cut, pair_numbers):
            scores = batch.patched_scores(tokens, some, source(batch), on_progress)
            cells = np.ix_(batch.numbers, patch_numbers)
            patched[cells] = np.where(is_at_cut[cells], scores, patched[cells])
            clean[batch.numbers], corrupted[batch.numbers] = batch.plain_scores
    return Patched(clean, corrupted, patched)


def taps_of(patches: Sequence[Patch]) -> Taps:
    """Each tap that one of them replaces, once."""
    return tuple(dict.fromkeys(part.tap for patch in patches for part in patch.masked))


def batches(
    patcher: Patcher,
    taps: Taps,
    pairs: Pairs,
    patch_count: int,
    cut: int = 0,
    numbers: Int[np.ndarray, " some_pairs"] | None = None,
    runs: int = 3,
) -> Iterator[Batch]:
    """The pairs with these numbers, or all, laid out so that their patches take the fewest calls.

    `runs` is how many outcomes of a batch the caller holds at once.
    """
    numbers = np.arange(len(pairs.clean)) if numbers is None else numbers
    at_once = 1 if cut else patch_count  # All rows of a call have the same arrays of carry swapped.
    most = patcher.rows_per_call(taps, pairs.clean.shape[1], runs, with_carry=cut > 0)
    size = rows_for(len(numbers) * at_once, most)

    def calls(pairs_in_batch: int) -> int:
        patched_runs = math.ceil(patch_count / min(at_once, size // pairs_in_batch))
        return math.ceil(len(numbers) / pairs_in_batch) * (2 + patched_runs)

    count = min(range(1, min(size, len(numbers)) + 1), key=calls)
    for start in range(0, len(numbers), count):
        some = numbers[start : start + count]
        yield Batch(patcher, taps, cut, pairs, some, size, min(at_once, size // len(some)))


def rows_for(count: int, most: int) -> int:
    """The rows of each call. Few are rounded up to a power of two, so that programs are reused."""
    return devices.shareable(min(most, 2 ** (count - 1).bit_length()))
