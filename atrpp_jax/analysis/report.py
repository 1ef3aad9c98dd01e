"""Writes one self-contained HTML page, and the tables beside it as CSV."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from etils import epath

from atrpp_jax import schema, storage, workdir
from atrpp_jax.analysis import pages, plots, stats, tables
from atrpp_jax.analysis.loading import StoredTrial, by_variant
from atrpp_jax.analysis.plots.sweeps import series
from atrpp_jax.analysis.results import Results
from atrpp_jax.errors import InputError
from atrpp_jax.interventions import protocol

_MOST_VARIANTS_PLOTTED = 12
_MOST_HEATMAP_PANELS = 12
_MOST_PROTOCOLS = 4
_MOST_HEATMAPS = 16
_MOST_SWEPT_FIELDS = 4
_MOST_ROWS = 6000
_MOST_CLUSTERED = 40


def write_report(results: Results, folder: epath.Path) -> None:
    scores, breakdown = results.table, results.breakdown
    files = {
        workdir.RESULTS_FILE: scores,
        "breakdown.csv": breakdown,
        "signatures.csv": tables.signature_table(list(results)),
    }
    for name, table in files.items():
        storage.write_text(folder / name, tables.to_csv(table))

    answers = _answers(results)
    best = [each["variant"] for each in answers[:_MOST_VARIANTS_PLOTTED]]
    plotted = results.select(variant=best)
    comparable = plotted.by_protocol()
    page = pages.render(
        "report.html",
        title=folder.name,
        answers=answers,
        trials=list(results),
        similar=_reference_similarity(results),
        notes=_notes(results),
        facts=list(
            {
                storage.to_json(facts): facts
                for each in results
                if (facts := each.record["task"]["facts"])
            }.values()
        ),
        has_verdicts=any(each.mechanism for each in results),
        plotted=len(best),
        protocol=protocol,
        curriculum=tables.curriculum,
        figures=[*_sweep_figures(results), *_figures(plotted)],
        mechanisms=[
            _mechanism(each, named=len(comparable) > 1) for each in comparable[:_MOST_PROTOCOLS]
        ],
        protocols=len(comparable),
        predictions=_predictions(results),
        scores=scores.head(_MOST_ROWS).to_dict("records"),
        breakdown=breakdown[breakdown["split"] == "test"].head(_MOST_ROWS).to_dict("records"),
        most_rows=_MOST_ROWS,
    )
    storage.write_text(folder / workdir.REPORT_FILE, page)


def _answers(results: Results) -> list[dict[str, Any]]:
    """For each variant, the best first. That is judged on validation, which is for choosing."""
    test, validation = (
        stats.summary(results),
        stats.summary(results, "validation")["mean"].fillna(-1),
    )
    answers = []
    for variant, group in by_variant(results).items():
        solved = [each for each in group if each.solved]
        mechanisms = collections.Counter(each.mechanism for each in solved if each.mechanism)
        anchors = [each.anchor[0] for each in solved if each.mechanism]
        answers.append(
            {
                "variant": variant,
                **test.loc[variant],
                "is_circuit": group[0].trial.is_circuit,
                "mechanisms": mechanisms.most_common(),
                "anchors": (min(anchors), max(anchors)) if anchors else None,
                "size": group[0].record["model"],
            }
        )
    return sorted(answers, key=lambda each: -validation[each["variant"]])


def _reference_similarity(results: Results) -> dict[str, dict[str, float]]:
    found = [
        stats.reference_similarity(each) for each in results.by_protocol() if each.references()
    ]
    return {str(name): dict(row) for table in found for name, row in table.iterrows()}


def _notes(results: Results) -> list[str]:
    notes = []
    for each in results:
        task = each.record["task"]
        notes += task["warnings"]
        notes += [
            f"There is no {split} split: {why}." for split, why in task["missing_splits"].items()
        ]
    failed = [each for each in results if each.record["error"]]
    notes += [
        f"{each.variant}, seed {each.trial.seed}, failed: {each.record['error']}."
        for each in failed[:5]
    ]
    notes += [f"{len(failed) - 5} more trials failed."] * (len(failed) > 5)
    return list(dict.fromkeys(notes))


def _figure(
    title: str, text: str, plot: Callable[..., Any], *arguments: Any
) -> list[dict[str, str]]:
    """None if the results have nothing for this plot."""
    with contextlib.suppress(InputError):
        return [{"title": title, "text": text, "image": pages.image(plot(*arguments))}]
    return []


def _figures(results: Results) -> list[dict[str, str]]:
    return [
        *_figure(
            "Accuracy on each split", "One point for each seed.", plots.accuracy_by_split, results
        ),
        *_figure(
            "Errors on the tails",
            "One point for each seed. Bars are 95% intervals over reads.",
            plots.flipflop_errors,
            results,
        ),
        *_figure(
            "Accuracy under shift",
            "Lines join the means over seeds.",
            plots.accuracy_under_shift,
            results,
        ),
        *_figure("Length", "Lines join the means over seeds.", plots.length_extrapolation, results),
        *_figure(
            "Learning curves",
            "Validation examples have no training aids.",
            plots.learning_curves,
            results,
        ),
    ]


def _sweep_figures(results: Results) -> list[dict[str, str]]:
    """For the fields that vary among trials of one name. One that follows another is left out."""
    trials = [each for each in results if each.evaluation]
    named = series(trials, [field for each in trials[:1] for field in each.fields])
    fields: dict[tuple[int, ...], str] = {}
    for field in dict.fromkeys(
        field for group in named.values() for field in schema.varied([x.fields for x in group])
    ):
        values = [each.fields.get(field) for each in trials]
        first_seen = {value: index for index, value in reversed(list(enumerate(values)))}
        fields.setdefault(tuple(first_seen[value] for value in values), field)
    swept, text = (
        list(fields.values())[:_MOST_SWEPT_FIELDS],
        "One point for each seed. Lines join their means.",
    )
    figures = [
        x
        for field in swept
        for x in _figure(f"Accuracy against {field}", text, plots.accuracy_against, results, field)
    ]
    if len(swept) == 2:
        figures += _figure(
            f"Accuracy against {swept[0]} and {swept[1]}", "", plots.accuracy_grid, results, *swept
        )
    return figures


def _mechanism(results: Results, named: bool) -> dict[str, Any]:
    """For trials whose signatures can be compared."""
    groups = by_variant(results)
    shown = Results(
        [each for group in groups.values() for each in group[: _MOST_HEATMAP_PANELS // len(groups)]]
    )
    clustered = results.select(
        trial=[
            each.name
            for group in groups.values()
            for each in group[: _MOST_CLUSTERED // len(groups)]
        ]
    )
    best = Results([max(results, key=lambda each: each.score("validation"))])
    return {
        "name": ", ".join(groups) if named else "",
        "heatmaps": _heatmaps(list(shown)),
        "figures": [
            *_figure("One example", "Each token is patched alone.", plots.example, best),
            *_figure(
                "Sig across seeds",
                "Undefined components are left out. The figures are in signatures.csv.",
                plots.signatures,
                results,
            ),
            *_figure(
                "Similarity",
                "Trials are clustered by average linkage.",
                plots.similarity,
                clustered,
            ),
        ],
    }


def _heatmaps(trials: Sequence[StoredTrial]) -> list[dict[str, Any]]:
    """For each site and corruption, at the most hops and the fewest."""
    found: dict[tuple[str, int, str], list[dict[str, Any]]] = collections.defaultdict(list)
    for each in (x for trial in trials for x in trial.signature["measurements"] if "by_role" in x):
        found[each["corruption"], each["hops"], each["site"]].append(each)
    counts = [hops for _, hops, _ in found]
    wanted = [key for key in found if key[1] == max(counts)]
    wanted += [
        key for key in found if key[1] == min(counts) != max(counts) and key[0] == wanted[0][0]
    ]
    return [
        {
            **dict(zip(("corruption", "hops", "site"), key, strict=True)),
            "text": trials[0].record["task"]["corruptions"][key[0]],
            "image": pages.image(plots.attribution(Results(trials), *key)),
            "pairs": min(each["pairs"] for each in found[key]),
            "possible": min(each["possible_share"] for each in found[key]),
            "dropped": max(each["dropped_share"] for each in found[key]),
        }
        for key in wanted[:_MOST_HEATMAPS]
    ]


def _predictions(results: Results) -> list[dict[str, Any]]:
    rows = []
    for comparable in results.by_protocol()[:_MOST_PROTOCOLS]:
        first = next(iter(comparable))
        splits = [
            split for split in first.record["task"]["shifted_splits"] if split in first.floors
        ]
        rows += [{"split": split, **stats.predict_ood(comparable, split)} for split in splits]
    return [row for row in rows if "gain" in row]
