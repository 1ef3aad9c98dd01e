"""Writes the profile's page, and beside it `profile.csv`, a LaTeX table and the figures as PDFs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from etils import epath

from atrpp_jax import storage
from atrpp_jax.analysis import pages
from atrpp_jax.analysis.plots.heatmaps import Heatmap, titled_heatmaps
from atrpp_jax.analysis.plots.style import Figure
from atrpp_jax.analysis.tables import to_csv
from atrpp_jax.leaderboard import comparison, plots, sentences, tables
from atrpp_jax.leaderboard.entry import Entry
from atrpp_jax.leaderboard.protocol import NAME, Protocol
from atrpp_jax.leaderboard.remarks import Remark, on_unequal_entries

_NEAREST = 4
_DRAWN_CORRUPTION = "referent_document"


def write_leaderboard(path: epath.Path, entries: Sequence[Entry]) -> None:
    """The page of these entries."""
    entries = _by_capacity(entries)
    caveats = list(on_unequal_entries(entries))
    _write(path, entries, entries, entries, title=f"Leaderboard {NAME}", caveats=caveats)


def write_profile(
    path: epath.Path,
    yours: Entry,
    others: Sequence[Entry],
    caveats: Sequence[Remark],
    certificate: Figure | None = None,
    diagnoses: Sequence[str] = (),
) -> None:
    """The page of a user's model, beside the nearest of the others."""
    _write(
        path,
        everyone=[yours, *_by_capacity(others)],
        beside=[yours, *comparison.nearest(yours, others, _NEAREST)],
        subjects=[yours],
        title=f"The profile of {yours.name}",
        findings=sentences.findings(yours, others),
        caveats=caveats,
        diagnoses=diagnoses,
        certificate=certificate and pages.picture(certificate),
    )


def _write(
    path: epath.Path,
    everyone: Sequence[Entry],
    beside: Sequence[Entry],
    subjects: Sequence[Entry],
    **values: Any,
) -> None:
    """`beside` are drawn row by row. `subjects` are in `profile.csv`, and are shown in detail."""
    pictures = {name: pages.picture(plot) for name, plot in _figures(everyone, beside).items()}
    for name, picture in pictures.items():
        storage.write_bytes(path.parent / f"{name}.pdf", picture.pdf)
    storage.write_text(path.parent / "profile.csv", to_csv(tables.profile_frame(subjects)))
    storage.write_text(path.parent / "profile.tex", tables.scores(everyone).latex())

    on_atrpp = [entry for entry in everyone if "atrpp" in entry.axes]
    of_atrpp = (tables.certificates, tables.accuracies, tables.log_losses) if on_atrpp else ()
    text = pages.render(
        "profile.html",
        **{"findings": [], "diagnoses": [], "certificate": None, **values},
        protocol=NAME,
        is_small=everyone[0].size == "small",
        overwrite_floor=Protocol("overwrite", everyone[0].size).floor,
        pictures=pictures,
        scores=tables.scores(everyone),
        pairs=tables.pairs([entry for entry in everyone if entry.seeds.search is not None]),
        sizes=tables.sizes(everyone),
        atrpp_tables=[table(on_atrpp) for table in of_atrpp],
        signatures=[
            (entry.title, tables.signature(entry), _heatmaps(entry))
            for entry in subjects
            if "atrpp" in entry.axes
        ],
    )
    storage.write_text(path, text)


def _figures(everyone: Sequence[Entry], beside: Sequence[Entry]) -> dict[str, Figure]:
    """By the name of its file. One that would be empty is left out."""
    figures = {"profile": plots.profiles(beside)}
    if any(entry.axes.get("capacity", {}).get("state") for entry in everyone):
        figures["profile_state"] = plots.capacity_against_state(everyone)
    if any({"capacity", "tracking"} <= entry.axes.keys() for entry in everyone):
        figures["profile_tracking"] = plots.capacity_against_tracking(everyone)
    if searched := [entry for entry in beside if entry.seeds.search is not None]:
        figures["profile_rates"] = plots.rates(searched)
    return figures


def _by_capacity(entries: Sequence[Entry]) -> list[Entry]:
    def place(entry: Entry) -> float:
        return -score.mean if (score := entry.score("capacity")) else 0

    return sorted(entries, key=place)


def _heatmaps(entry: Entry) -> pages.Picture | None:
    """Those of the seeds that solve ATR++. The entry's file has every seed and corruption."""
    heatmaps = [
        Heatmap(f"seed {seed['seed']}", drawn["roles"], drawn["restoration"])
        for seed in entry.axes["atrpp"]["seeds"]
        if seed["solved"] and (drawn := seed["heatmaps"].get(_DRAWN_CORRUPTION))
    ]
    return pages.picture(titled_heatmaps(heatmaps)) if heatmaps else None
