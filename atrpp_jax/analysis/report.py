"""Writes one self-contained HTML page, and the tables beside it as CSV."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd
from etils import epath

from atrpp_jax import storage
from atrpp_jax.analysis import (
    choice,
    clustering,
    findings,
    inference,
    pages,
    stats,
    stored_task,
    tables,
)
from atrpp_jax.analysis.base_task import has_easy_base
from atrpp_jax.analysis.contests import best_of_each_model
from atrpp_jax.analysis.gallery import Gallery, Shown
from atrpp_jax.analysis.labels import capitalised, task_label
from atrpp_jax.analysis.naming import by_variant, grouped
from atrpp_jax.analysis.next_steps import next_step
from atrpp_jax.analysis.over_seeds import rungs_summary, split_summary
from atrpp_jax.analysis.ranking import CHOOSING_SPLIT, is_scored, ranked_variants
from atrpp_jax.analysis.results import Results
from atrpp_jax.analysis.stored_trial import Seeds, StoredTrial
from atrpp_jax.circuits.registry import REFERENCES
from atrpp_jax.progress import waiting
from atrpp_jax.storage import workdir
from atrpp_jax.training import solved as solved_rule

Models = Sequence[Sequence[Seeds]]  # The ranked variants of each.

_RUNGS_FILE = "rungs.csv"

_MOST_VARIANTS_PLOTTED = 12
_MOST_MODELS = 24
_MOST_CURRICULA = 12
_MOST_PROTOCOLS = 4
_MOST_ROWS = 6000
_MOST_NOTES_OF_A_KIND = 8

# Facts that have just these names get the table of algebra. Any others are listed as they are.
_ALGEBRA_FACTS = {
    "automaton", "states", "inputs", "size", "group", "commutative", "solvable", "groups",
}  # fmt: skip


def write_report(results: Results, folder: epath.Path, figure_format: str | None = None) -> None:
    """Writes `report.html` and six CSV files into the folder, or seven if there is a ladder.

    With a `figure_format` such as "pdf", each figure is also a file of its own under `figures/`.
    """
    scores, breakdown = results.table, results.breakdown
    files = {
        workdir.RESULTS_FILE: scores,
        "breakdown.csv": breakdown,
        "summary.csv": _summary_table(results),
        "signatures.csv": tables.signature_table(list(results)),
        "certificates.csv": results.certificates,
        "diagnoses.csv": results.diagnoses,
    }
    if any(stored.rungs for stored in results):
        files[_RUNGS_FILE] = results.rungs
    else:
        storage.remove_file(folder / _RUNGS_FILE)  # It would be of an earlier report's trials.
    for name, table in files.items():
        storage.write_text(folder / name, tables.to_csv(table))

    with waiting("Drawing the report"):
        gallery = Gallery(folder / "figures", figure_format)
        page = _page(results, folder, gallery, scores, breakdown)
    storage.write_text(folder / workdir.REPORT_FILE, page)


def _page(
    results: Results,
    folder: epath.Path,
    gallery: Gallery,
    scores: pd.DataFrame,
    breakdown: pd.DataFrame,
) -> str:
    models = best_of_each_model(results)
    plotted = list(by_variant(results))
    if len(plotted) > _MOST_VARIANTS_PLOTTED:
        plotted = [best[0].variant for best, *_ in models[:_MOST_VARIANTS_PLOTTED]]
    shown = results.select(variant=plotted)
    protocols = shown.by_protocol()
    return pages.render(
        "report.html",
        title=folder.name,
        answers=_answers(models[:_MOST_MODELS], list(results), folder),
        models_left_out=max(len(models) - _MOST_MODELS, 0),
        rankings=_rankings(results),
        plotted=plotted,
        variant_count=len(by_variant(results)),
        chosen=choice.table_for_report(results),
        trials=list(results),
        measured_floors={
            stored.name for stored in results if stored_task.has_measured_floor(stored)
        },
        has_easy_bases=any(map(has_easy_base, results)),
        has_anchors=any(stored.has_verdict for stored in results),
        has_tuned=any(stored.trial.model.is_tuned for stored in results),
        optimizers=set(map(tables.optimizer, results)),
        outcome=tables.outcome,
        references=REFERENCES,
        similarities=_reference_similarities(results),
        answered=tables.answered(list(results)),
        ladders=gallery.ladders(shown),
        diagnoses=gallery.diagnoses(shown),
        certificates=gallery.certificates(shown),
        curricula=_curricula(results),
        notes=_notes(results, models),
        missing_splits=_missing_splits(results),
        facts=_facts(results),
        sweeps=_for_each_kind_of_task(gallery.sweeps, results),
        splits=_for_each_kind_of_task(gallery.splits, shown),
        breakdowns=_for_each_kind_of_task(gallery.breakdowns, shown),
        mechanisms=[
            gallery.mechanism(comparable, named=len(protocols) > 1)
            for comparable in protocols[:_MOST_PROTOCOLS]
        ],
        protocol_count=len(protocols),
        predictions=_predictions(results),
        scores=scores.head(_MOST_ROWS).to_dict("records"),
        breakdown=breakdown[breakdown["split"] == "test"].head(_MOST_ROWS).to_dict("records"),
        most_rows=_MOST_ROWS,
        solved=solved_rule,
    )


def _summary_table(results: Results) -> pd.DataFrame:
    """Accuracy over seeds, for each variant and each split that it has."""
    summaries = {split: stats.summary(results, split) for split in stored_task.split_names(results)}
    table = pd.concat(summaries, names=["split"])
    return table.dropna(subset="floor").swaplevel().reset_index()


def _for_each_kind_of_task(draw: Callable[[Results, str], Shown], results: Results) -> Shown:
    kinds = grouped(results, lambda stored: stored.trial.task.name)
    return [
        figure
        for kind, trials in kinds.items()
        for figure in draw(Results(trials), f": {kind}" if len(kinds) > 1 else "")
    ]


def _answers(
    models: Models, everyone: Seeds, folder: epath.Path
) -> dict[str, list[dict[str, Any]]]:
    """By task, the sentences on each model's best variant."""
    answers = collections.defaultdict(list)
    for seeds, *others in models:
        answers[seeds[0].task_name].append(
            {
                **_variant_row(seeds),
                "task_label": task_label(seeds[0]),
                "tried": 1 + len(others),
                "is_scored": any(map(is_scored, seeds)),
                "also_solves": findings.also_solves(seeds),
                "how": findings.how(seeds),
                "failures": findings.failures(seeds),
                "next": next_step(seeds, everyone, folder),
            }
        )
    return dict(sorted(answers.items()))


def _rankings(results: Results) -> dict[str, list[dict[str, Any]]]:
    """For each task a row for each variant, the best on validation first."""
    tasks = grouped(results, lambda stored: stored.task_name)
    return {
        task: [_variant_row(seeds) for seeds in ranked_variants(tasks[task])]
        for task in sorted(tasks)
    }


def _variant_row(seeds: Sequence[StoredTrial]) -> dict[str, Any]:
    first = seeds[0]
    return {
        "variant": first.variant,
        **split_summary(seeds, "test"),
        "validation": split_summary(seeds, CHOOSING_SPLIT)["mean"],
        "has_measured_floor": stored_task.has_measured_floor(first),
        "shortcut": first.shortcut,
        "seen_share": max(map(tables.seen_share, seeds)),
        "is_circuit": first.trial.is_circuit,
        "frontiers": [
            tables.frontier_text(stored) if stored.rungs else "none (failed)"
            for stored in seeds
            if stored.ladder_unit and stored.status != "running"
        ],
        **rungs_summary(seeds),
        "has_easy_base": has_easy_base(first),
        "size": first.record["model"],
    }


def _reference_similarities(results: Results) -> dict[str, dict[str, str]]:
    """By trial and circuit: the similarity, and how many components it rests on."""
    cells: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for comparable in results.by_protocol():
        signed = comparable.comparable()
        for name, circuit in comparable.references().items():
            vectors = clustering.vectors([*signed, circuit])
            values = clustering.similarities(signed, [circuit]).ravel()
            counts = inference.shared_components(vectors[:-1], vectors[-1:]).ravel()
            for stored, value, count in zip(signed, values, counts, strict=True):
                shared = f"{count} of {vectors.shape[1]}"
                cells[stored.name][name] = f"{tables.figure(value, 2)} ({shared})"
    return dict(cells)


def _curricula(results: Results) -> dict[str, Any]:
    """The curricula in words, and each trial's number in that list, which keeps its row short."""
    words = {stored.name: tables.curriculum(stored, with_end=False) for stored in results}
    listed = [text for text in dict.fromkeys(words.values()) if text != "none"]
    numbers = {text: str(number) for number, text in enumerate(listed, 1)}
    cells = {name: numbers.get(text, "none") for name, text in words.items()}
    for stored in results:
        if hint_rate := stored.record.get("training", {}).get("hint_rate"):
            cells[stored.name] += f", with hints still at {hint_rate:.2f}"
    return {"listed": listed[:_MOST_CURRICULA], "count": len(listed), "cells": cells}


def _facts(results: Results) -> dict[str, list[Any]]:
    """What the tasks say of themselves, once each: rows of algebra, and any `other` facts."""
    algebra, other = {}, {}
    for stored in results:
        facts = stored.record["task"]["facts"]
        if facts.keys() == _ALGEBRA_FACTS:
            algebra[storage.to_json(facts)] = facts
        else:
            for name, value in facts.items():
                other[stored.task_name, name] = stored.task_name, name, value
    return {"algebra": list(algebra.values()), "other": list(other.values())}


def _notes(results: Results, models: Models) -> list[str]:
    """What a reader should know before the figures: warnings, errors and damage."""
    notes = tables.evaluation_notes(list(results))
    notes += [warning for stored in results for warning in stored.record["task"]["warnings"]]
    # These variants get no sentences of their own.
    others = [seeds for _, *rest in models for seeds in rest]
    others += [best for best, *_ in models[_MOST_MODELS:]]
    kinds = {
        "faults in files": [f"{capitalised(note)}." for note in results.notes_on_files()],
        "warnings in results.csv": [caution for stored in results for caution in stored.cautions],
        "kinds of error, in the trials' trial.json": _errors(others),
        "reasons in results.csv": _of_variants(findings.surprises, others),
        "notes on certificates and verdicts in results.csv": _of_variants(findings.doubts, others),
    }
    for kind, found in kinds.items():
        distinct = list(dict.fromkeys(found))
        notes += distinct[:_MOST_NOTES_OF_A_KIND]
        if len(distinct) > _MOST_NOTES_OF_A_KIND:
            notes.append(f"And {len(distinct) - _MOST_NOTES_OF_A_KIND} more {kind}.")
    return list(dict.fromkeys(notes))


def _of_variants(lines: Callable[[Seeds], list[str]], variants: Sequence[Seeds]) -> list[str]:
    return [f"{seeds[0].variant}: {line}" for seeds in variants for line in lines(seeds)]


def _errors(others: Sequence[Seeds]) -> list[str]:
    failed = [stored for seeds in others for stored in seeds if stored.record["error"]]
    notes = []
    for first, *alike in grouped(failed, findings.kind_of_error).values():
        note = f"{first.variant}, seed {first.trial.seed}, failed: {first.record['error']}."
        notes.append(note + f" {len(alike)} more failed in the same way." * bool(alike))
    return notes


def _missing_splits(results: Results) -> list[str]:
    missing = (stored.record["task"]["missing_splits"].items() for stored in results)
    notes = (f"There is no {split} split: {why}." for items in missing for split, why in items)
    return list(dict.fromkeys(notes))


def _predictions(results: Results) -> list[dict[str, Any]]:
    """`stats.predict_ood` for each protocol and shifted split that has enough architectures."""
    rows = []
    for comparable in results.by_protocol()[:_MOST_PROTOCOLS]:
        first = next(iter(comparable))
        for split in stored_task.shifted_splits(first):
            prediction = stats.predict_ood(comparable, split)
            if "gain" in prediction:
                rows.append({"task": first.task_name, "split": split, **prediction})
    return rows
