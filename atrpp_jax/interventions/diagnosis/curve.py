"""`still_learning`: the share of the errors that as many steps again would mend, at the same pace.

This is a forecast, and not an intervention. The pace is the slope of a line through the validation
accuracies, over the run's last quarter or over the second half of the steps before the learning
rate falls, whichever is less. A falling rate alone lifts the first, and a jump that is over lifts
the second.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_FEWEST_POINTS = 3
_Z = 1.96


class Curve(NamedTuple):
    """Validation accuracy over training."""

    steps: Sequence[int]
    accuracies: Sequence[float]
    examples: int  # Behind each point.
    decay_start: float  # The step from which the learning rate falls.


def still_learning(curve: Curve) -> list[dict[str, Any]]:
    """Its row of a diagnosis, unless the curve has too few points or ends without an error."""
    steps, errors = np.array(curve.steps, float), 1 - np.array(curve.accuracies, float)
    if len(steps) < _FEWEST_POINTS or not errors[-1] > 0:
        return []
    last, steady = steps[-1], min(curve.decay_start, steps[-1])
    forecasts = []
    for start, end in ((0.75 * last, last), (steady / 2, steady)):
        so_far = np.flatnonzero(steps <= end)
        points = so_far[-max(_FEWEST_POINTS, (steps[so_far] >= start).sum()) :]
        if len(points) >= _FEWEST_POINTS:
            slope, doubt = _slope(steps[points], errors[points], curve.examples)
            forecasts.append((-slope + _Z * doubt * np.array([0, -1, 1])) * last / errors[-1])
    share, low, high = np.clip(np.min(forecasts, 0), -1, 1).tolist()
    figures = {"share": share, "low": low, "high": high, "control": None}
    return [{"repair": "still_learning", "setting": f"{last:,.0f} more steps", **figures}]


def _slope(x: np.ndarray, errors: np.ndarray, examples: int) -> tuple[float, float]:
    """By least squares, with its standard error. No point is surer than its examples allow."""
    centred = x - x.mean()
    slope = centred @ errors / (centred @ centred)
    scatter = np.square(errors - errors.mean() - slope * centred).sum() / (len(x) - 2)
    sampling = errors.mean() * (1 - errors.mean()) / examples
    return slope, np.sqrt(max(scatter, sampling) / (centred @ centred))
