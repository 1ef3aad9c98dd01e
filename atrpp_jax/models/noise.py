"""Tells weights that were drawn at random from those that a formula gives."""

from __future__ import annotations

import numpy as np

_FEWEST_FOR_NOISE = 16  # Fewer irregular numbers may have been typed in.


def looks_like_noise(values: np.ndarray) -> bool:
    """Whether its entries hardly ever repeat, and none says anything of its neighbours."""
    magnitudes = abs(values[values != 0])
    if len(np.unique(magnitudes)) < max(_FEWEST_FOR_NOISE, min(0.9 * values.size, 10_000)):
        return False
    return not (_neighbours_correlate(values.real) or _neighbours_correlate(abs(values)))


def _neighbours_correlate(values: np.ndarray) -> bool:
    """By rank, one and two steps apart along each axis."""
    ranks = values.ravel().argsort().argsort().reshape(values.shape)
    for axis in range(values.ndim):
        rows = np.moveaxis(ranks, axis, 0)
        for step in (1, 2):
            earlier, later = rows[:-step].ravel(), rows[step:].ravel()
            if len(earlier) >= _FEWEST_FOR_NOISE // 2:
                beyond_chance = np.clip(4 / len(earlier) ** 0.5, 0.2, 0.85)
                if abs(np.corrcoef(earlier, later)[0, 1]) > beyond_chance:
                    return True
    return False
