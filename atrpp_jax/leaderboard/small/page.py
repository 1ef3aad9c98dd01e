"""The page that ranks leaderboard entries."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

from atrpp_jax.analysis import pages, tables
from atrpp_jax.analysis.plots.heatmaps import Heatmap, titled_heatmaps
from atrpp_jax.leaderboard.protocols import LEADERBOARD
from atrpp_jax.leaderboard.small import scoring
from atrpp_jax.leaderboard.small.scoring import Entry
from atrpp_jax.running.resolve.trials import parse_trials

_OTHER_COMPONENTS = ("read_depth", f"shift_{scoring.SHIFTED_SPLITS[-1]}")
_MOST_HEATMAPS = 5


def render_page(entries: Sequence[Entry]) -> str:
    """One HTML page that ranks valid entries by shifted accuracy, and lists their mechanisms."""
    rows = _ranked([{**page_row(entry), "image": _image(entry)} for entry in entries])
    return pages.render(
        "leaderboard.html",
        title=f"Leaderboard {LEADERBOARD['name']}",
        protocol=LEADERBOARD,
        fingerprint=scoring.FINGERPRINT,
        shifted=scoring.SHIFTED_SPLITS,
        most_heatmaps=_MOST_HEATMAPS,
        by_generalisation=rows,
        with_verdict=[row for row in rows if row["anchor"]],
        unsolved=[row["name"] for row in rows if not row["anchor"]],
    )


def page_row(entry: Entry) -> dict[str, Any]:
    """The entry, with the further figures that the page shows of it."""
    anchor = entry["signature"].get("anchor_score")
    mechanisms = collections.Counter(seed["mechanism"] or "no verdict" for seed in entry["seeds"])
    others = [entry["signature"][name]["mean"] for name in _OTHER_COMPONENTS] if anchor else []
    trial = parse_trials(entry["config"])[0]
    return {
        **entry,
        "is_circuit": trial.is_circuit,
        "optimizer": "-" if trial.is_circuit else trial.train.optimizer,
        "has_own_mixer": bool(trial.model.source),  # It may have a shipped one's name.
        "shifted": scoring.shifted_accuracy(entry["seeds"]),
        "anchor": anchor if anchor and anchor["mean"] is not None else None,
        "mechanisms": mechanisms.most_common(),
        "others": others,
    }


def _image(entry: Entry) -> str | None:
    """The first seeds' heatmaps under the main corruption, or None if those seeds all failed."""
    heatmaps = []
    for seed in entry["seeds"][:_MOST_HEATMAPS]:
        if seed["mechanism"] != "failed":
            stored = seed["heatmaps"][scoring.MAIN_CORRUPTION]
            title = f"seed {seed['seed']}: {seed['mechanism']}"
            heatmaps.append(Heatmap(title, stored["roles"], stored["restoration"]))
    return pages.image(pages.as_file(titled_heatmaps(heatmaps))) if heatmaps else None


def _ranked(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Highest first. Rows share a rank if their means are equal to the digits that are shown."""
    rows = sorted(rows, key=lambda row: -row["shifted"]["mean"])
    shown = [tables.figure(row["shifted"]["mean"], 3) for row in rows]
    return [
        {**row, "rank": shown.index(score) + 1, "score": score}
        for row, score in zip(rows, shown, strict=True)
    ]
