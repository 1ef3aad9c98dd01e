"""Stored trials as tidy tables. A trial that failed keeps its rows, with no figures in them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from atrpp_jax import dotted
from atrpp_jax.analysis.stored_trial import StoredTrial
from atrpp_jax.interventions.attribution import binomial_interval
from atrpp_jax.interventions.certificate import scores as certificate_scores
from atrpp_jax.interventions.diagnosis.reading import Failure
from atrpp_jax.tasks.base import MAIN_SPLITS
from atrpp_jax.tasks.examples import NON_NULL
from atrpp_jax.tasks.ladder import level_text

_IDENTITY = ["trial", "model", "seed"]
_SCORES = ["accuracy", "log_loss", "floor", "calibrated_log_loss", "count", "errors"]
_RESULTS = [
    *_IDENTITY, "split", "accuracy", "log_loss", "floor", "mechanism", "calibrated_log_loss",
    "non_null_accuracy", "count", "errors", "error_low", "error_high", "anchor_score", "anchor_low",
    "anchor_high", "variant", "status", "steps", "parameters", "flops_per_token", "state_size",
    "curriculum", "warning", "task", "solved", "pairs_kept", "reason", "floor_kind",
    "continues", "binding", "store", "program", "certificate_note", "frontier", "frontier_unit",
    "shortcut", "seen_share", "unseen_accuracy", "tuned", "optimizer", "match_target", "trained_on",
    "hop_in", "tracks", "failure", "failure_share", "failure_low", "failure_high", "failure_on",
]  # fmt: skip


def results_table(trials: Sequence[StoredTrial]) -> pd.DataFrame:
    """One row for each trial and split. Its intervals are over examples, and over pairs."""
    rows, varied = [], dotted.varied([stored.fields for stored in trials])
    for stored in trials:
        shared = {
            **identity(stored),
            **dict(zip(("anchor_score", "anchor_low", "anchor_high"), stored.anchor, strict=True)),
            **stored.record["model"],
            **{name: stored.fields.get(name) for name in varied},
            "tuned": stored.trial.model.is_tuned,
            "optimizer": optimizer(stored),
            "match_target": stored.trial.match_target,
            "trained_on": stored.trained_on,
            "mechanism": stored.mechanism,
            **stored.all_answers,
            "certificate_note": stored.certificate_note,
            "frontier": stored.frontier,
            "frontier_unit": stored.ladder_unit,
            "status": stored.status,
            "steps": stored.record.get("training", {}).get("steps"),
            "curriculum": curriculum(stored),
            "warning": " ".join([*stored.record["task"]["warnings"], *stored.cautions]),
            "pairs_kept": stored.pairs.kept if stored.signature else None,
            "reason": stored.reason,
            "continues": stored.continues,
            "floor_kind": stored.record["task"].get("floor_kind"),
        }
        scores = {row["split"]: row for row in stored.evaluation.get("splits", ())}
        parts = stored.evaluation.get("breakdown", ())
        non_null = {row["split"]: row["accuracy"] for row in parts if row["value"] == NON_NULL}
        rows += [
            {
                **shared,
                "split": split,
                "floor": floor,
                "state_size": stored.state_on(split).size,
                **scores.get(split, {}),
                "non_null_accuracy": non_null.get(split),
                "unseen_accuracy": _unseen_accuracy(scores.get(split, {})),
                "shortcut": stored.shortcut.get("accuracy") if split in MAIN_SPLITS else None,
                **_failure(stored.failure_of(split)),
                "solved": None if stored.skipped(split) else stored.solves(split),
            }
            for split, floor in stored.floors.items()
        ]
    return _frame(rows, [*_RESULTS, *varied], trials)


def _failure(failure: Failure | None) -> dict[str, Any]:
    shown = (failure and failure.shown) or {}
    figures = {f"failure_{name}": shown.get(name) for name in ("share", "low", "high")}
    names = (failure.value, failure.on) if failure else ("", "")
    return {**figures, **dict(zip(("failure", "failure_on"), names, strict=True))}


def _unseen_accuracy(row: dict[str, Any]) -> float | None:
    return row.get("unseen", row)["accuracy"] if "seen_share" in row else None


def breakdown_table(trials: Sequence[StoredTrial]) -> pd.DataFrame:
    """One row for each trial, split and subset of the answers."""
    rows = [
        {**identity(stored), **row}
        for stored in trials
        for row in stored.evaluation.get("breakdown", ())
    ]
    columns = [*_IDENTITY, "split", "group", "value", *_SCORES, "error_low", "error_high"]
    return _frame(rows, [*columns, "variant", "task"], trials)


def rung_table(trials: Sequence[StoredTrial]) -> pd.DataFrame:
    """One row for each rung of each trial that has a ladder."""
    rows = [
        {**identity(stored), "unit": stored.ladder_unit, "frontier": stored.frontier, **row}
        for stored in trials
        for row in stored.rungs
    ]
    scores = ["accuracy", "log_loss", "floor", "count", "errors", "error_low", "error_high"]
    costs = ["climbed", "steps", "tokens", "flops", "state_size"]
    columns = [*_IDENTITY, "level", "unit", *scores, *costs, "frontier", "variant", "task"]
    return _frame(rows, columns, trials)


def signature_table(trials: Sequence[StoredTrial]) -> pd.DataFrame:
    """One row for each trial with a signature. Compare only rows of one `protocol`."""
    rows = [
        {**identity(stored), "protocol": stored.protocol, **stored.components}
        for stored in trials
        if stored.components
    ]
    return pd.DataFrame(rows, columns=None if rows else [*_IDENTITY, "variant", "task", "protocol"])


def certificate_table(trials: Sequence[StoredTrial]) -> pd.DataFrame:
    """One row for each score of each trial's certificate, solved or not."""
    rows = [
        {**identity(stored), **score, "solved": stored.solved}
        for stored in trials
        for score in stored.certificate.scores
    ]
    columns = [*_IDENTITY, *certificate_scores.COLUMNS, "solved", "variant", "task"]
    return pd.DataFrame(rows, columns=columns).astype({"block": "Int64"})


def diagnosis_table(trials: Sequence[StoredTrial]) -> pd.DataFrame:
    """One row for each repair that was tried on each failed rung or split."""
    rows = [
        {**identity(stored), **repair, "on": x.on, "failure": x.value, "errors": x.errors}
        for stored in trials
        for x in stored.diagnosis.failures
        for repair in x.repairs
    ]
    figures = ["repair", "setting", "share", "low", "high", "control", "errors"]
    return pd.DataFrame(rows, columns=[*_IDENTITY, "on", "failure", *figures, "variant", "task"])


def answered(trials: Sequence[StoredTrial]) -> list[str]:
    """The questions of the certificate that any of them answers."""
    answers = [stored.all_answers for stored in trials]
    return [name for name in next(iter(answers), ()) if any(one[name] for one in answers)]


def optimizer(stored: StoredTrial) -> str:
    """What trained it, or nothing for a circuit or a model from outside."""
    return stored.trial.train.optimizer if stored.trial.train.steps else ""


def outcome(stored: StoredTrial) -> str:
    """`solved`, `unsolved`, or in brackets the status of a trial that is not complete."""
    if stored.status != "complete":
        return f"({stored.status})"
    return "solved" if stored.solved else "unsolved"


def curriculum(stored: StoredTrial, with_end: bool = True) -> str:
    """In words, all the help that the trial had in training."""
    train, layers = stored.trial.train, stored.trial.model.layers
    hints_left = stored.record.get("training", {}).get("hint_rate") if with_end else None
    aids = train.curriculum.in_words(stored.trial.task, stored.traits, layers, hints_left)
    if train.origin and not stored.continues:
        aids.append(f"the weights of trial {train.origin}")
    return ", ".join(aids) or "none"


def evaluation_notes(trials: Sequence[StoredTrial]) -> list[str]:
    """One line on the trials that `atrpp evaluate` scored, if there are any."""
    if tasks := dict.fromkeys(stored.task_name for stored in trials if stored.trained_on):
        return [f"Stored weights were scored on {' and '.join(tasks)}, with no more training."]
    return []


def seen_share(stored: StoredTrial) -> float:
    """The share of its test examples that it trained on, or 0 if that is not known."""
    share = stored.score("test", "seen_share")
    return 0.0 if math.isnan(share) else share


def frontier_text(stored: StoredTrial) -> str:
    """With its unit. At the top rung the ladder has not found where the model breaks."""
    if stored.frontier is None:
        return "-"
    is_top = stored.frontier == stored.rungs[-1]["level"]
    return level_text(stored.frontier, stored.ladder_unit) + (" (the top)" if is_top else "")


def figure(value: float | None, digits: int = 3) -> str:
    """A number for a table, or a dash if there is none."""
    return "-" if value is None or math.isnan(value) else f"{value:z.{digits}f}"


def to_csv(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def as_text(cell: Any) -> Any:
        is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if is_formula else cell

    texts = table.select_dtypes(exclude="number")
    table = table.assign(**{name: texts[name].map(as_text) for name in texts.columns})
    text = table.to_csv(index=False, lineterminator="\n")
    # Python quotes a cell with a carriage return only if that is part of its line end.
    return table.to_csv(index=False, lineterminator="\r\n") if "\r" in text else text


def identity(stored: StoredTrial) -> dict[str, Any]:
    """The columns that say which trial a row belongs to."""
    return {
        "trial": stored.name,
        "model": stored.trial.model.name,
        "seed": stored.trial.seed,
        "variant": stored.variant,
        "task": stored.task_name,
    }


def _frame(
    rows: list[dict[str, Any]], columns: list[str], trials: Sequence[StoredTrial]
) -> pd.DataFrame:
    whole = {"count", "errors", "steps", "pairs_kept", "frontier"}
    whole |= {"parameters", "state_size", "match_target"}
    measured = {*_SCORES, "non_null_accuracy", "shortcut", "seen_share", "unseen_accuracy"}
    measured |= {"failure_share", "failure_low", "failure_high"}
    kinds = {
        name: "Int64" if name in whole else "float64"
        for name in columns
        if name in whole | measured
    }
    table = pd.DataFrame(rows, columns=columns)
    table["error_low"], table["error_high"] = binomial_interval(table["errors"], table["count"])
    dependent = [stored.name for stored in trials if not stored.traits.independent_errors]
    table.loc[table["trial"].isin(dependent), ["error_low", "error_high"]] = math.nan
    if "solved" in table and table["solved"].isna().any():
        kinds["solved"] = "boolean"  # It may be empty, and still select rows.
    return table.astype(kinds)
