"""Screening: a signature and a certificate from far fewer patches, for long documents.

Pairs are added only until an interval decides. Positions are ranked by patching whole stretches of
the document, and only those of the best stretches are then patched alone. Every figure still comes
from an exact swap.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from jaxtyping import Bool, Float

from atrpp_jax.interventions.pairs import Masks, Patched

Result = TypeVar("Result")

FIRST_PAIRS = 16
_STRETCHES_CONFIRMED = 2


def until_decided(
    measure: Callable[[int], Result], decides: Callable[[Result], bool], first: int, most: int
) -> tuple[int, Result]:
    """Measures on twice as many pairs each time. Gives the last count, and its result.

    >>> until_decided(lambda pairs: pairs**-0.5, lambda width: width < 0.15, 16, 128)
    (64, 0.125)
    """
    pairs = min(first, most)
    while not decides(result := measure(pairs)) and pairs < most:
        pairs = min(2 * pairs, most)
    return pairs, result


def stretches(positions: Bool[np.ndarray, "pairs time"]) -> Masks:
    """Cuts those positions into the stretches that need the fewest patches in all.

    With s tokens in each and c of them confirmed, that is time / s + c s, which is least at the
    root of time / c.
    """
    time = positions.shape[1]
    stretch_of = np.arange(time) // math.ceil(math.sqrt(time / _STRETCHES_CONFIRMED))
    return positions[:, None] & (stretch_of == np.arange(stretch_of[-1] + 1)[:, None])


def in_best_stretches(masks: Masks, result: Patched) -> Bool[np.ndarray, "pairs time"]:
    """The positions of the stretches whose patch moved the answer most, in any layer."""
    change = np.nan_to_num(abs(result.patched - result.corrupted[:, None, None])).max(1)
    best = np.argsort(-change, kind="stable")[:, :_STRETCHES_CONFIRMED]
    return np.logical_or.reduce(np.take_along_axis(masks, best[..., None], 1), 1)


def patch_each(
    patch: Callable[[Masks], Patched], chosen: Bool[np.ndarray, "pairs time"]
) -> Float[np.ndarray, "pairs layers time"]:
    """The log-probability with each chosen position patched alone, and NaN at the others."""
    pair, position = np.nonzero(chosen)
    turn = (np.cumsum(chosen, 1) - 1)[pair, position]
    masks = np.zeros((len(chosen), turn.max() + 1, chosen.shape[1]), bool)
    masks[pair, turn, position] = True
    patched = patch(masks).patched
    singles = np.full((*patched.shape[:2], chosen.shape[1]), np.nan, patched.dtype)
    singles[pair, :, position] = patched[pair, :, turn]
    return singles
