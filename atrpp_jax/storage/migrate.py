"""Turns what formats 1 and 2 stored into format 3. No other code knows an earlier format.

It all happens in memory, on reading, so that archives and read-only buckets open. The names and
numbers here are facts about those formats, and must not follow later changes to the package.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath

from atrpp_jax.storage import files, migrate_models, migrate_tasks, records

Row = dict[str, Any]

# No user's mixer could have one of the first names. It could have one of the later ones.
_FIRST_MIXERS = (
    "transformer", "window", "query_attention", "convolution", "mamba", "mamba2", "based",
    "deltanet", "lstm", "table",
)  # fmt: skip
_LATER_MIXERS = (
    "gated_deltanet", "gla", "kda", "deltaproduct", "rwkv7", "mamba3", "forgetting_attention",
)  # fmt: skip

_SMALLEST_GAP = 0.5  # In nats, between the clean and the corrupted run of a pair that is kept.
_ANCHOR_POOL = 1
_FEWEST_PAIRS = 8
_RESAMPLES = 1000


def trial(record: Row) -> Row:
    """The record of a trial."""
    # The mark stays when the record is written again, since its older files do too.
    record["has_unchecked_files"] = not {"options", "outside"} & record.keys()
    record.setdefault("options", {})
    if "code" in record or "outside" in record:
        record["own_mixers"] = list(record.get("code", ()))
    else:
        record["own_mixers"] = own_mixers(record["config"]["model"])
    record["task"].setdefault("has_anchors", bool(record.get("mechanism")))
    record["task"].setdefault("floor_kind", None)
    if "training" in record:
        record["training"].setdefault("metrics_checksum", None)
    _precision(record)
    for run in (record, *record.get("earlier_training", ())):
        migrate_models.update(run["config"], record)
        migrate_tasks.update(run["config"], record)
    return record


def _precision(record: Row) -> None:
    """The default was float32, which differs from `auto` only in training on an accelerator."""
    train = record["config"]["train"]
    on_a_cpu = record["versions"]["devices"].endswith(" x cpu")
    never_trained = record["status"] == "complete" and "training" not in record
    if train["precision"] == "float32" and (on_a_cpu or never_trained):
        train["precision"] = "auto"


def own_mixers(model: Row) -> list[str]:
    """`model.source` has a part for each of a user's mixers, but does not say which they are."""
    names = [name for name in model["name"].split("+") if name not in _FIRST_MIXERS]
    parts = len(model["source"].split("+")) if model.get("source") else 0
    surely_own = [name for name in names if name not in _LATER_MIXERS]
    if not parts:
        return []
    return surely_own if parts == len(surely_own) else names


def analysis(kind: str, stored: Row, path: epath.Path, record: Row) -> Row:
    """An evaluation, a signature or a certificate. `outdated` says why it should be made again."""
    if kind == "evaluation":
        _evaluation(stored, path)
    elif kind == "signature" and "arrays_checksum" not in stored:
        _signature_of_format_1(stored, path.parent / stored["arrays"])
    elif kind == "certificate" and not stored["unseen_blocks"]:
        # Format 2 took any site in a user's mixer to show all that the mixer stores.
        mixers = enumerate(stored["mixers"])
        stored["unseen_blocks"] = [block for block, name in mixers if name in record["own_mixers"]]
    return stored


def _evaluation(evaluation: Row, path: epath.Path) -> None:
    if "file_contents" not in evaluation and evaluation["settings"].get("file"):
        evaluation["file_contents"] = path.stem.partition("-")[2]  # Only its name covered them.
        evaluation["outdated"] = "The file split's floor was assumed, and not measured; run again."
    for split in evaluation["splits"]:
        by_position = [
            row
            for row in evaluation["breakdown"]
            if (row["split"], row["group"]) == (split["split"], "position")
        ]
        split.setdefault("weak_positions", [_span(row) for row in by_position[-1:] if row["count"]])


def _span(row: Row) -> Row:
    """A row of an automaton's breakdown by position, whose value is such as `9 to 16`."""
    first, _, last = row["value"].partition(" to ")
    counts = {"count": row["count"], "errors": row["errors"], "among": 1}
    return {"first": int(first), "last": int(last or first), **counts}


def _signature_of_format_1(signature: Row, path: epath.Path) -> None:
    """It kept a pair whose corruption made the answer far likelier, which must be dropped."""
    try:
        arrays = records.read_arrays(path, None)
        signature["arrays_checksum"] = records.checksum(files.read_bytes(path))
        gaps = [_gaps(arrays, row) for row in signature["measurements"]]
        if any((gap <= -_SMALLEST_GAP).any() for gap in gaps):
            _correct_anchor_score(signature, arrays)
            signature["outdated"] = (
                "some signatures are of format 1, and kept pairs with a negative denominator; "
                "their verdicts are corrected, and the same command again corrects their heatmaps "
                "and other components"
            )
    except (records.DamageError, KeyError):
        signature["arrays_checksum"] = "unknown"  # So they count as damaged wherever they are read.
        signature["outdated"] = (
            "some signatures of format 1 have damaged arrays, so their anchor scores could not be "
            "checked for pairs with a negative denominator; run the same command again"
        )


def _correct_anchor_score(signature: Row, arrays: Mapping[str, np.ndarray]) -> None:
    """The best layer's mean restoration at the anchors, with a bootstrap over the pairs."""
    main = "test", signature["measurements"][0]["corruption"], "block_input"
    rows = [
        row
        for row in signature["measurements"]
        if (row["split"], row["corruption"], row["site"]) == main
    ]
    if not any((_gaps(arrays, row) <= -_SMALLEST_GAP).any() for row in rows):
        return
    parts = []
    for row in rows:
        gaps = _gaps(arrays, row)
        row["dropped_share"] = float(np.mean(gaps < _SMALLEST_GAP))
        patched = _array(arrays, row, "patched")[..., _ANCHOR_POOL]
        gained = patched.T - _array(arrays, row, "corrupted")
        parts.append(gained / np.where(gaps < _SMALLEST_GAP, np.nan, gaps))
    restored = np.concatenate(parts, axis=1).T  # [pairs, layers]

    count, is_kept = len(restored), ~np.isnan(restored)
    draws = np.random.RandomState(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # A mean of no pairs.
        means = draws @ np.nan_to_num(restored) / (draws @ is_kept)
        means[:, is_kept.sum(0) < _FEWEST_PAIRS] = np.nan
        ends = np.nanpercentile(np.nanmax(means, axis=1), [2.5, 97.5])
        figures = [np.nanmax(np.nanmean(restored, axis=0)), *ends]
    score, *interval = [None if np.isnan(figure) else float(figure) for figure in figures]
    signature["components"]["anchor_score"], signature["anchor_interval"] = score, interval


def _gaps(arrays: Mapping[str, np.ndarray], row: Row) -> np.ndarray:
    return _array(arrays, row, "clean") - _array(arrays, row, "corrupted")


def _array(arrays: Mapping[str, np.ndarray], row: Row, name: str) -> np.ndarray:
    return arrays["{split}/{corruption}/{hops}/{site}/".format(**row) + name].astype(np.float64)
