"""An estimate of the time that is left, for work that has shown a steady pace."""

from __future__ import annotations

import bisect

_FEWEST = 4  # Records in each of the two stretches of time whose paces are compared.
_FINEST_SHARE = 0.01  # Records are kept this share of the time apart, so there are few.
_STEADY_WITHIN = 1.5  # Those paces may differ by this factor.
_LONG_SECONDS = 60.0
_SHORT_SECONDS, _FURTHEST_FORECAST = 4.0, 10.0  # Under a minute, look at most 10 times as far.


class Pace:
    """Measures from the first piece of work on, so that the first compilation does not count."""

    def __init__(self) -> None:
        self._times: list[float] = []
        self._done: list[float] = []

    def record(self, time: float, amount: float) -> None:
        """That much more work was done by then."""
        if not (amount or self._times):
            return
        done = amount + (self._done[-1] if self._done else 0)
        times = self._times
        if len(times) > 2 and times[-1] - times[-2] < _FINEST_SHARE * (time - times[0]):
            del times[-1], self._done[-1]
        times.append(time)
        self._done.append(done)

    def seconds_for(self, amount: float) -> float | None:
        """None unless the pace was steady. The first third of the time counts as a warm-up."""
        times = self._times
        if not times:
            return None
        measured = times[-1] - times[0]
        start, middle = (bisect.bisect(times, times[-1] - k * measured / 3) for k in (2, 1))
        if measured < _SHORT_SECONDS or not start + _FEWEST <= middle <= len(times) - _FEWEST:
            return None
        slower, faster = sorted([self._between(start, middle), self._between(middle, -1)])
        if not 0 < faster <= _STEADY_WITHIN * slower:
            return None
        seconds = amount / self._between(start, -1)
        is_far = measured < _LONG_SECONDS and seconds > _FURTHEST_FORECAST * measured
        return None if is_far else seconds

    def _between(self, first: int, last: int) -> float:
        seconds = self._times[last] - self._times[first]
        return (self._done[last] - self._done[first]) / seconds if seconds else 0.0


def duration_text(seconds: float) -> str:
    """No more exact than an estimate can be.

    >>> [duration_text(seconds) for seconds in (2, 43, 200, 9000)]
    ['5 s', '45 s', '3 min', '2.5 h']
    """
    if seconds < 90:
        return f"{5 * max(round(seconds / 5), 1)} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
