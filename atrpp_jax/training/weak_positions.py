"""Where in a row a model does worst, which a mean over all its answers would hide."""

from __future__ import annotations

from typing import Any

import numpy as np
from jaxtyping import Int

from atrpp_jax.tasks.examples import FEWEST_ANSWERS


def weak_positions(
    counts: Int[np.ndarray, " time"], errors: Int[np.ndarray, " time"]
) -> list[dict[str, Any]]:
    """The last positions that have answers, and the one with the highest rate of errors.

    The last are as few as have `FEWEST_ANSWERS` between them. The worst is chosen among those that
    have as many alone, and `among` says how many those are. Positions count from 1.
    """
    asked = np.flatnonzero(counts)
    if len(asked) < 2:
        return []
    from_the_end = np.cumsum(counts[asked[::-1]])
    last = asked[::-1][: np.searchsorted(from_the_end, FEWEST_ANSWERS) + 1][::-1]
    parts = [(last, 1)] if len(last) < len(asked) else []
    if len(often := np.flatnonzero(counts >= FEWEST_ANSWERS)):
        parts.append((often[[np.argmax(errors[often] / counts[often])]], len(often)))
    return [
        {
            "first": int(part[0]) + 1,
            "last": int(part[-1]) + 1,
            "count": int(counts[part].sum()),
            "errors": int(errors[part].sum()),
            "among": among,
        }
        for part, among in parts
    ]
