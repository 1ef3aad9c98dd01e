"""An entry: one model's profile as JSON, with the score of every run behind it."""

from __future__ import annotations

import dataclasses
import json
import math
import statistics
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from atrpp_jax.errors import bad_value
from atrpp_jax.leaderboard.axes import AXES
from atrpp_jax.leaderboard.measures import WHOLE
from atrpp_jax.leaderboard.protocol import Protocol, Run, Seeds
from atrpp_jax.leaderboard.scoring import AxisScores, Score

SHIPPED_FOLDER = Path(__file__).parent / "entries"


@dataclasses.dataclass(frozen=True)
class Entry:
    """Means, intervals and `settled` are not in its file. They follow from the runs that are."""

    contents: dict[str, Any]
    is_yours: bool = False

    @property
    def name(self) -> str:
        """Its label, or else its model's name."""
        return self.contents["name"]

    @property
    def title(self) -> str:
        """What pages call it. A user's mixer may have a shipped one's name."""
        own_code = " (own code)" if self.contents["model"].get("source") else ""
        return self.name + (" (yours)" if self.is_yours else own_code)

    @property
    def size(self) -> str:
        """`small` or `large`. Only entries of one size can be compared."""
        return self.contents["protocol"]["size"]

    @property
    def seeds(self) -> Seeds:
        """Those of an entry, or of a first look."""
        stated = self.contents["protocol"]
        return Seeds(stated["search_seed"], tuple(stated["seeds"]))

    @property
    def axes(self) -> dict[str, dict[str, Any]]:
        """For each axis that has run: the model's size, its aids in training, and its runs."""
        return {axis: self.contents["axes"][axis] for axis in AXES if axis in self.contents["axes"]}

    @cached_property
    def runs(self) -> dict[str, AxisScores]:
        """By axis."""
        return {
            axis: AxisScores(
                Protocol(axis, self.size, self.seeds, part["longer"]),
                {run_of(row): row["scores"] for row in part["runs"]},
                [run_of(row) for row in part["runs"] if row["status"] == "failed"],
            )
            for axis, part in self.axes.items()
        }

    @cached_property
    def scores(self) -> dict[tuple[str, str], Score]:
        """By axis and part, as `profile.csv` has them."""
        return {
            (axis, part): score
            for axis, runs in self.runs.items()
            for part, score in runs.scores().items()
        }

    def score(self, axis: str, part: str = WHOLE) -> Score | None:
        """None if the axis has not run."""
        return self.scores.get((axis, part))

    def renamed(self, name: str) -> Entry:
        """The same figures under another name."""
        return dataclasses.replace(self, contents={**self.contents, "name": name})

    def failure(self, axis: str, part: str = WHOLE) -> tuple[str, float]:
        """The commonest diagnosis among the seeds that fail there, and their mean share."""
        rows, split = self.scored_rows(axis), part or "test"
        if axis == "tracking":
            rows, split = [row for row in rows if part in (WHOLE, row["group"])], "length"
        found = [row["failures"][split] for row in rows if split in row.get("failures", ())]
        value = statistics.mode([value for value, _ in found] or [""])
        shares = [share for other, share in found if other == value and share is not None]
        return value, statistics.fmean(shares or [math.nan])

    def scored_rows(self, axis: str) -> list[dict[str, Any]]:
        """The runs behind the axis's score, as its file has them."""
        scored = self.runs[axis].scored()
        return [row for row in self.axes[axis]["runs"] if run_of(row) in scored]


def run_of(row: dict[str, Any]) -> Run:
    """Which run an item of an axis's `runs` is."""
    return Run(*(row[field] for field in Run._fields))


def joined(parts: Sequence[Entry]) -> Entry:
    """One entry from several of one name and size, whose axes ran apart."""
    first, *others = parts
    axes = dict(first.axes)
    for other in others:
        if other.contents["model"] != first.contents["model"]:
            raise bad_value("label", first.name, "two models have it; give each its own")
        if twice := [axis for axis in other.axes if axis in axes]:
            remedy = f"more than one of these has it for {first.name}; leave one of them out"
            raise bad_value("axis", twice[0], remedy)
        axes |= other.axes
    return Entry({**first.contents, "axes": axes})


def shipped_entries(size: str = "small") -> list[Entry]:
    """Those of that size that come with the package."""
    entries = [
        Entry(json.loads(path.read_bytes())) for path in sorted(SHIPPED_FOLDER.glob("*.json"))
    ]
    return [entry for entry in entries if entry.size == size]
