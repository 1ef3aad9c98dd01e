"""Stored trials as tidy tables. A trial that failed keeps its rows, with no figures in them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from atrpp_jax.analysis.loading import StoredTrial

_IDENTITY = ["trial", "model", "seed"]
_SCORES = ["accuracy", "log_loss", "floor", "calibrated_log_loss", "count", "errors"]
_RESULTS = [
    *_IDENTITY, "split", "accuracy", "log_loss", "floor", "mechanism", "calibrated_log_loss",
    "non_null_accuracy", "count", "errors", "anchor_score", "anchor_low", "anchor_high",
    "variant", "status", "steps", "parameters", "curriculum", "warning",
]  # fmt: skip


def results_table(trials: Sequence[StoredTrial]) -> pd.DataFrame:
    """One row for each trial and split."""
    rows = []
    for each in trials:
        task, training = each.record["task"], each.record.get("training", {})
        shared = {
            **_identity(each),
            **dict(zip(("anchor_score", "anchor_low", "anchor_high"), each.anchor, strict=True)),
            "mechanism": each.record.get("mechanism", ""),
            "status": each.record["status"],
            "steps": training.get("steps"),
            "parameters": each.record["model"]["parameters"],
            "curriculum": curriculum(each),
            "warning": " ".join(task["warnings"]),
        }
        scores = {row["split"]: row for row in each.evaluation.get("splits", ())}
        non_null = {
            row["split"]: row["accuracy"]
            for row in each.evaluation.get("breakdown", ())
            if row["value"] == "non-NULL"
        }
        rows += [
            {
                **shared,
                "split": split,
                "floor": task["floors"].get(split),
                **scores.get(split, {}),
                "non_null_accuracy": non_null.get(split),
            }
            for split in {**task["floors"], **scores}
        ]
    return _frame(rows, _RESULTS)


def breakdown_table(trials: Sequence[StoredTrial]) -> pd.DataFrame:
    """Accuracy by hop count, NULL, direction and distance."""
    rows = [
        {**_identity(each), **row}
        for each in trials
        for row in each.evaluation.get("breakdown", ())
    ]
    return _frame(rows, [*_IDENTITY, "split", "group", "value", *_SCORES, "variant"])


def signature_table(trials: Sequence[StoredTrial]) -> pd.DataFrame:
    """One row for each trial with a signature, and one column for each component."""
    rows = [{**_identity(each), **each.components} for each in trials if each.components]
    return pd.DataFrame(rows, columns=None if rows else [*_IDENTITY, "variant"])


def curriculum(each: StoredTrial) -> str:
    config = each.trial.train.curriculum
    aids = [f"{config.zero_hop_share:.0%} 0-hop queries"] * bool(config.zero_hop_share)
    if config.hint_rate:
        left = each.record.get("training", {}).get("hint_rate")
        aids.append(
            f"key hints from {config.hint_rate:.2f}" + ("" if left is None else f" to {left:.2f}")
        )
    return " and ".join(aids) or "none"


def summary_text(trials: Sequence[StoredTrial]) -> str:
    """The short table that ends a run."""
    rows = [("model", "seed", "accuracy", "floor", "anchor score", "mechanism")]
    for each in trials:
        status = each.record["status"]
        figures = (each.accuracy("test"), each.record["task"]["floors"]["test"], each.anchor[0])
        outcome = each.record["mechanism"] if status == "complete" else f"({status})"
        rows.append((each.variant, str(each.trial.seed), *map(figure, figures), outcome))  # type: ignore[arg-type]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def figure(value: float | None, digits: int = 3) -> str:
    return "-" if value is None or math.isnan(value) else f"{value:z.{digits}f}"


def to_csv(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def as_text(cell: Any) -> Any:
        is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if is_formula else cell

    texts = table.select_dtypes(exclude="number")
    return table.assign(**{name: texts[name].map(as_text) for name in texts.columns}).to_csv(
        index=False, lineterminator="\n"
    )


def _identity(each: StoredTrial) -> dict[str, Any]:
    return {
        "trial": each.folder.name,
        "model": each.trial.model.name,
        "seed": each.trial.seed,
        "variant": each.variant,
    }


def _frame(rows: list[dict[str, Any]], columns: list[str]) -> pd.DataFrame:
    whole = {"count", "errors", "steps", "parameters"}
    measured = {*_SCORES, "non_null_accuracy"}
    kinds = {
        name: "Int64" if name in whole else "float64"
        for name in columns
        if name in whole | measured
    }
    return pd.DataFrame(rows, columns=columns).astype(kinds)
