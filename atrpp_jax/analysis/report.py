"""Writes one self-contained HTML page, and the tables beside it as CSV."""

from __future__ import annotations

import base64
import collections
import io
from collections.abc import Sequence
from typing import Any

import jinja2
import pandas as pd
from etils import epath
from matplotlib.figure import Figure

from atrpp_jax import storage, workdir
from atrpp_jax.analysis import plots, tables
from atrpp_jax.analysis.heatmaps import attribution_heatmaps
from atrpp_jax.analysis.loading import StoredTrial, by_variant
from atrpp_jax.interventions import protocol

_MOST_VARIANTS_PLOTTED = 12
_MOST_HEATMAP_PANELS = 12


def write_report(trials: Sequence[StoredTrial], folder: epath.Path) -> None:
    results, breakdown = tables.results_table(trials), tables.breakdown_table(trials)
    files = {
        workdir.RESULTS_FILE: results,
        "breakdown.csv": breakdown,
        "signatures.csv": tables.signature_table(trials),
    }
    for name, table in files.items():
        storage.write_text(folder / name, tables.to_csv(table))

    groups = by_variant(trials)
    plotted = [each for group in list(groups.values())[:_MOST_VARIANTS_PLOTTED] for each in group]
    signed = [each for each in plotted if each.components]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("atrpp_jax.analysis", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["figure"] = tables.figure
    page = environment.get_template("report.html").render(
        title=folder.name,
        trials=trials,
        answers=[_answer(variant, group) for variant, group in groups.items()],
        notes=_notes(trials),
        left_out=len(trials) - len(plotted),
        protocol=protocol,
        curriculum=tables.curriculum,
        curves=_image(plots.learning_curves(plotted)) if plotted else None,
        accuracy=_image(plots.accuracy_by_split(plotted)) if plotted else None,
        signatures=_image(plots.signatures_across_seeds(signed)) if signed else None,
        heatmaps=_heatmaps(signed),
        results=_rows(results),
        breakdown=_rows(breakdown[breakdown["split"] == "test"]),
    )
    storage.write_text(folder / workdir.REPORT_FILE, page)


def _answer(variant: str, group: Sequence[StoredTrial]) -> dict[str, Any]:
    solved = [each for each in group if each.accuracy("test") >= protocol.SOLVED_ACCURACY]
    mechanisms = collections.Counter(filter(None, (each.record["mechanism"] for each in solved)))
    return {
        "variant": variant,
        "solved": len(solved),
        "seeds": len(group),
        "mechanisms": mechanisms.most_common(),
    }


def _notes(trials: Sequence[StoredTrial]) -> list[str]:
    notes = []
    for each in trials:
        task = each.record["task"]
        notes += task["warnings"]
        notes += [
            f"There is no {split} split: {reason}."
            for split, reason in task["missing_splits"].items()
        ]
        if each.record["error"]:
            notes.append(f"{each.variant}, seed {each.trial.seed}, failed: {each.record['error']}.")
    return list(dict.fromkeys(notes))


def _heatmaps(trials: Sequence[StoredTrial]) -> list[dict[str, Any]]:
    """For each site and corruption, at the fewest and the most hops."""
    groups = by_variant(trials)
    shown = [
        each for group in groups.values() for each in group[: _MOST_HEATMAP_PANELS // len(groups)]
    ]
    found: dict[tuple[str, int, str], list[dict[str, Any]]] = {}
    for each in shown:
        for measured in each.signature["measurements"]:
            if "by_role" in measured:
                found.setdefault(
                    (measured["corruption"], measured["hops"], measured["site"]), []
                ).append(measured)
    hop_counts = [hops for _, hops, _ in found]
    return [
        {
            **dict(zip(("corruption", "hops", "site"), key, strict=True)),
            "image": _image(attribution_heatmaps(shown, *key)),
            "pairs": min(measured["pairs"] for measured in found[key]),
            "possible": min(measured["possible_share"] for measured in found[key]),
            "dropped": max(measured["dropped_share"] for measured in found[key]),
        }
        for key in sorted(found, key=lambda key: key[0] != "referent_document")
        if key[1] in (min(hop_counts), max(hop_counts))
    ]


def _rows(table: pd.DataFrame) -> list[dict[Any, Any]]:
    return table.to_dict("records")


def _image(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
