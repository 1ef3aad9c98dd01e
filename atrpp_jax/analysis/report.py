"""Writes one self-contained HTML page, and the tables beside it as CSV."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd
from etils import epath

from atrpp_jax import storage
from atrpp_jax.analysis import (
    choice,
    clustering,
    diagnosis_text,
    inference,
    pages,
    stats,
    stored_task,
    tables,
)
from atrpp_jax.analysis.base_task import has_easy_base
from atrpp_jax.analysis.gallery import Gallery, Shown
from atrpp_jax.analysis.naming import by_variant, grouped, in_turn
from atrpp_jax.analysis.over_seeds import rungs_summary, split_summary
from atrpp_jax.analysis.ranking import CHOOSING_SPLIT, ranked_variants
from atrpp_jax.analysis.results import Results
from atrpp_jax.analysis.stored_trial import StoredTrial
from atrpp_jax.circuits.registry import REFERENCES
from atrpp_jax.interventions import protocol
from atrpp_jax.interventions.attribution import FEWEST_PAIRS
from atrpp_jax.storage import workdir
from atrpp_jax.training import solved as solved_rule

_RUNGS_FILE = "rungs.csv"

_MOST_VARIANTS_PLOTTED = 12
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

    rankings = _rankings(results)
    plotted = [row["variant"] for row in in_turn(rankings.values())][:_MOST_VARIANTS_PLOTTED]
    protocols = results.select(variant=plotted).by_protocol()
    gallery = Gallery(folder / "figures", figure_format)
    page = pages.render(
        "report.html",
        title=folder.name,
        rankings=rankings,
        plotted=plotted,
        variant_count=len(by_variant(results)),
        chosen=choice.table_for_report(results),
        trials=list(results),
        measured_floors={
            stored.name for stored in results if stored_task.has_measured_floor(stored)
        },
        has_easy_bases=any(map(has_easy_base, results)),
        has_verdicts=any(stored.has_verdict for stored in results),
        has_tuned=any(stored.trial.model.is_tuned for stored in results),
        optimizers=set(map(tables.optimizer, results)),
        outcome=tables.outcome,
        references=REFERENCES,
        similarities=_reference_similarities(results),
        answered=tables.answered(list(results)),
        ladders=gallery.ladders(results.select(variant=plotted)),
        diagnoses=gallery.diagnoses(results.select(variant=plotted)),
        certificates=gallery.certificates(results.select(variant=plotted)),
        curricula=_curricula(results),
        notes=_notes(results),
        facts=_facts(results),
        figures=_accuracy_figures(gallery, results, plotted),
        mechanisms=[
            gallery.mechanism(comparable, named=len(protocols) > 1)
            for comparable in protocols[:_MOST_PROTOCOLS]
        ],
        protocol_count=len(protocols),
        predictions=_predictions(results),
        scores=scores.head(_MOST_ROWS).to_dict("records"),
        breakdown=breakdown[breakdown["split"] == "test"].head(_MOST_ROWS).to_dict("records"),
        most_rows=_MOST_ROWS,
        fewest_pairs=FEWEST_PAIRS,
        protocol=protocol,
        solved=solved_rule,
    )
    storage.write_text(folder / workdir.REPORT_FILE, page)


def _summary_table(results: Results) -> pd.DataFrame:
    """Accuracy over seeds, for each variant and each split that it has."""
    summaries = {split: stats.summary(results, split) for split in stored_task.split_names(results)}
    table = pd.concat(summaries, names=["split"])
    return table.dropna(subset="floor").swaplevel().reset_index()


def _accuracy_figures(gallery: Gallery, results: Results, plotted: Sequence[str]) -> Shown:
    """Sweeps of all trials, and accuracy of the plotted variants, for each kind of task apart."""
    figures = []
    kinds = grouped(results, lambda stored: stored.trial.task.name)
    for kind, trials in kinds.items():
        suffix = f": {kind}" if len(kinds) > 1 else ""
        figures += gallery.sweeps(Results(trials), suffix)
        if shown := [stored for stored in trials if stored.variant in plotted]:
            figures += gallery.accuracy(Results(shown), suffix)
    return figures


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
        "answers": {
            name: _counted(x.all_answers[name] for x in seeds) for name in tables.answered(seeds)
        },
        "diagnoses": diagnosis_text.by_seeds(seeds),
        "frontiers": [
            tables.frontier_text(stored) if stored.rungs else "none (failed)"
            for stored in seeds
            if stored.ladder_unit and stored.status != "running"
        ],
        **rungs_summary(seeds),
        "has_easy_base": has_easy_base(first),
        "size": first.record["model"],
    }


def _counted(values: Iterable[str]) -> list[tuple[str, int]]:
    """Each value that is not empty with its count, the commonest first."""
    return collections.Counter(filter(None, values)).most_common()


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


def _notes(results: Results) -> list[str]:
    """What a reader should know before the figures: warnings, failures and damage."""
    notes = tables.evaluation_notes(list(results))
    for stored in results:
        task = stored.record["task"]
        notes += task["warnings"]
        for split, reason in task["missing_splits"].items():
            notes.append(f"There is no {split} split: {reason}.")
    failures = [
        f"{stored.variant}, seed {stored.trial.seed}, failed: {stored.record['error']}."
        for stored in results
        if stored.record["error"]
    ]
    kinds = {
        "trials failed": failures,
        "faults in files": [f"{note[0].upper()}{note[1:]}." for note in results.notes_on_files()],
        "trials with a reason in results.csv": tables.surprises(list(results)),
        "notes on certificates in results.csv": tables.certificate_notes(list(results)),
        "warnings in results.csv": [caution for stored in results for caution in stored.cautions],
    }
    for kind, found in kinds.items():
        distinct = list(dict.fromkeys(found))
        notes += distinct[:_MOST_NOTES_OF_A_KIND]
        if len(distinct) > _MOST_NOTES_OF_A_KIND:
            notes.append(f"And {len(distinct) - _MOST_NOTES_OF_A_KIND} more {kind}.")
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
