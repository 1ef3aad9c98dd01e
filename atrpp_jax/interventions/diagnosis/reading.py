"""From a diagnosis's stored shares to `failure` and `tracks`.

The thresholds are applied whenever results are read, so one rule covers every table.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from atrpp_jax.interventions import protocol
from atrpp_jax.interventions.certificate.reading import Answer

Repair = Mapping[str, Any]

UNEXPLAINED = "unexplained"
ONLY_STALE = "stale records alone"  # A setting of `interference`.
# Of repairs that tie, the first here is named. A later one often undoes an earlier one's fault too:
# blanking the other records also leaves attention nothing to be drawn to.
KINDS = ("still_learning", "dilution", "hop", "misdirected", "forgets", "interference")
_OF_ATTENTION = ("dilution", "misdirected")


class Failure:
    """The repairs that were tried on one failed rung or split."""

    def __init__(self, stored: Mapping[str, Any]) -> None:
        self.on: str = stored["on"]
        self.is_rung: bool = stored["is_rung"]
        self.was_trained: bool | None = stored["was_trained"]  # None: no curve could say.
        self.errors: int = stored["errors"]
        self.accuracy: float = stored["accuracy"]
        self.floor: float = stored["floor"]
        self.repairs: list[Repair] = sorted(stored["repairs"], key=_precedence)

    @cached_property
    def named(self) -> Repair | None:
        """The repair that mends the most, if that is half of the errors and is no accident."""
        working = [x for x in self.repairs if _works(x) and self._is_telling(x)]
        least = max(map(self._reach, working), default=0) - protocol.REPAIRS_TIE_WITHIN
        return next((repair for repair in working if self._reach(repair) >= least), None)

    def _reach(self, repair: Repair) -> float:
        """The two faults of attention divide what pointing mends, so they compete as one."""
        if repair["repair"] not in _OF_ATTENTION:
            return repair["share"]
        return sum(max(x["share"], 0) for x in self.repairs if x["repair"] in _OF_ATTENTION)

    @property
    def value(self) -> str:
        """The column `failure`."""
        return self.named["repair"] if self.named else UNEXPLAINED

    @property
    def shown(self) -> Repair | None:
        """The one whose share is reported. If none is named, it is the one that came nearest."""
        return self.named or next(iter(self.by_share), None)

    @property
    def by_share(self) -> list[Repair]:
        """Those that say something of the model, the largest first."""
        return sorted(filter(self._is_telling, self.repairs), key=lambda repair: -repair["share"])

    @property
    def is_near_the_floor(self) -> bool:
        """Whether it does little better than a guess."""
        return self.accuracy - self.floor < protocol.NEAR_THE_FLOOR * (1 - self.floor)

    def _is_telling(self, repair: Repair) -> bool:
        """A forecast is not, if the curve may be flat. Nor is pointing, if there is no lookup.

        Pointing has no decoy, so it also mends a model that copies any value and ignores the query.
        """
        if repair["repair"] == "still_learning":
            return repair["low"] > 0
        if repair["repair"] != "misdirected" or not self.is_near_the_floor:
            return True
        return any(_works(x) for x in self.repairs if x["repair"] in ("forgets", "interference"))


class Diagnosis:
    """One model's failures, the first one first, and its scores on `tracks`."""

    def __init__(self, stored: Mapping[str, Any]) -> None:
        self.failures = [Failure(failure) for failure in stored.get("failures", ())]
        self.tracking: Mapping[str, Any] = stored.get("tracks", {})

    def of_split(self, split: str) -> Failure | None:
        """The split's own, or else that of the first failed rung or of `test`."""
        own = (failure for failure in self.failures if failure.on == split)
        first = (failure for failure in self.failures if failure.is_rung or failure.on == "test")
        return next(own, None) or next(first, None)

    def tracks(self, solves: Callable[[str], bool]) -> Answer:
        """`state`, `drifts` or `shortcut`. `solves` says whether the model solves a split."""
        found = self.tracking
        if "score" not in found:
            return Answer(note=found.get("note", ""))
        is_close = found["low"] < protocol.TRACKS_FROM <= found["high"]
        doubt = "tracks is too close to call" if is_close else ""
        if found["score"] < protocol.SHORTCUT_BELOW:
            return Answer("shortcut", doubt)
        if found["score"] < protocol.TRACKS_FROM:
            return Answer(
                note=f"tracks is unclear: a machine fits {found['score']:.0%} of the rows"
            )
        if not found["longer"]:
            return Answer("state", doubt or "the task has no longer split that could show a drift")
        return Answer("state" if solves(found["longer"]) else "drifts", doubt)


def kind_of(repair: Repair) -> str:
    """Its name without a hop's number."""
    return repair["repair"].split()[0]


def hop_of(repair: Repair) -> int:
    """That number, or 0."""
    return int(repair["repair"].partition(" ")[2] or 0)


def _works(repair: Repair) -> bool:
    lead = repair["share"] - (repair["control"] or 0)
    is_large = repair["share"] >= protocol.REPAIR_FROM and repair["low"] > 0
    return is_large and lead >= protocol.REPAIR_OVER_CONTROL


def _precedence(repair: Repair) -> tuple[int, int]:
    """A later hop comes first, since handing over an earlier one does that one's work too."""
    return KINDS.index(kind_of(repair)), -hop_of(repair)
