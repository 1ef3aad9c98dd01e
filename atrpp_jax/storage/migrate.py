"""Turns what formats 1 and 2 stored into format 3. No other code knows an earlier format.

It all happens in memory, on reading, so that archives and read-only buckets open. The names and
numbers here are facts about those formats, and must not follow later changes to the package.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from atrpp_jax.storage import files, records

Row = dict[str, Any]

# No user's mixer could have one of the first names. It could have one of the later ones.
_FIRST_MIXERS = (
    "transformer", "window", "query_attention", "convolution", "mamba", "mamba2", "based",
    "deltanet", "lstm", "table",
)  # fmt: skip
_LATER_MIXERS = (
    "gated_deltanet", "gla", "kda", "deltaproduct", "rwkv7", "mamba3", "forgetting_attention",
)  # fmt: skip
_MIXERS_WITH_AIDS = (
    "mamba", "mamba2", "based", "deltanet", "gated_deltanet", "gla", "kda", "deltaproduct",
)  # fmt: skip

# These were fields of `train.curriculum`. Each has its words for tables, and whether it acts only
# while hints last.
_ZERO_HOPS = ("zero_hop_share", "{:.0%} 0-hop queries", False)
_REFERENT_FIRST = ("referent_first", "referent-first queries", True)
_CUT = ("cut_share", "{:.0%} cut cycles", False)
_AIDS = {
    "atrpp": (_ZERO_HOPS, _REFERENT_FIRST),
    "pointer_chasing": (_ZERO_HOPS, _REFERENT_FIRST, _CUT),
}
# Format 1 had these tasks alone, and stored no traits. Each has one field that shapes only `train`.
_TRAINING_ONLY = {
    "atrpp": "queries",
    "pointer_chasing": "queries",
    "flipflop": "mixture",
    "automata": "reveal",
    "recall": "queries",
    "treecall": "queries",
}
_MOST_HOPS = 64

_SMALLEST_GAP = 0.5  # In nats, between the clean and the corrupted run of a pair that is kept.
_ANCHOR_POOL = 1
_FEWEST_PAIRS = 8
_RESAMPLES = 1000


# Records and their configs.


def trial(record: Row) -> Row:
    """The record of a trial."""
    # The mark stays when the record is written again, since its older files do too.
    record["has_unchecked_files"] = not {"options", "outside"} & record.keys()
    if "code" in record or "outside" in record:
        own_mixers = list(record.get("code", ()))
    else:
        own_mixers = _own_mixers(record["config"]["model"])
    record["own_mixers"] = own_mixers
    # Those of a shipped mixer follow from the config, and some have other names today.
    record["options"] = {
        path: value
        for path, value in record.get("options", {}).items()
        if path.startswith(tuple(f"model.mixers.{name}." for name in own_mixers))
    }
    task = record["task"]
    task.setdefault("has_anchors", bool(record.get("mechanism")))
    task.setdefault("floor_kind", None)
    task["traits"] = _traits(record["config"]["task"], task.get("traits"))
    if "training" in record:
        record["training"].setdefault("metrics_checksum", None)
    train, on_a_cpu = record["config"]["train"], record["versions"]["devices"].endswith(" x cpu")
    if train["precision"] == "float32" and (on_a_cpu or not train["steps"]):
        train["precision"] = "auto"  # Today's default, which is the same there.
    for run in (record, *record.get("earlier_training", ())):
        config(run["config"], record["versions"], own_mixers)
    return record


def config(stored: Row, versions: Row, own_mixers: Sequence[str]) -> None:
    """Changes a config in place, so that it says in today's terms what was run.

    A field that has been added since needs nothing here, if its default does what was done then.
    """
    task, model, train = stored["task"], stored["model"], stored["train"]

    # Circuits and models from outside have no steps, and only the default in `optimizer`.
    if train["optimizer"] == "muon" and train["steps"]:
        # It was Optax's `scale_by_muon`, which lost the scale for a matrix's shape after 0.2.6.
        was_scaled = versions.get("optax") == "0.2.6"
        train["optimizer"] = "muon_debiased" if was_scaled else "muon_unscaled"

    if model.get("canon"):
        model["canon"] = _placed_canon(model, own_mixers)
    is_outside = model.get("source") and not own_mixers  # Its name is no mixer's.
    for name in _pattern(model):
        if name in _MIXERS_WITH_AIDS and name not in own_mixers and not is_outside:
            earlier = model.setdefault("mixers", {}).pop(name, {})
            if options := _mixer_options(name, earlier, model.get("canon", "")):
                model["mixers"][name] = options

    for aid in (_ZERO_HOPS, _REFERENT_FIRST, _CUT):
        value = train.get("curriculum", {}).pop(aid[0], None)
        if value is not None and aid in _aids(task):
            task[aid[0]] = 0.0 if train.get("data") else value  # No aid acted on stored rows.


def _pattern(model: Row) -> list[str]:
    return list(dict.fromkeys(name.strip() for name in model["name"].split("+")))


def _own_mixers(model: Row) -> list[str]:
    """`model.source` has a part for each of a user's mixers, but does not say which they are."""
    if not model.get("source"):
        return []
    may_be_own = [name for name in _pattern(model) if name not in _FIRST_MIXERS]
    surely_own = [name for name in may_be_own if name not in _LATER_MIXERS]
    return surely_own if len({*model["source"].split("+")}) <= len(surely_own) else may_be_own


def _placed_canon(model: Row, own_mixers: Sequence[str]) -> str:
    """Version 0.1.0 stored every letter, also one that added no layer to the model."""
    places = "ACD" if model["mlp_ratio"] else "A"
    if own_mixers or {*_pattern(model)} & {"transformer", "window", "query_attention"}:
        places += "B"
    return "".join(place for place in model["canon"] if place in places)


def _mixer_options(name: str, stored: Row, canon: str) -> Row:
    """Those under which it starts and computes as it did. It had our aids unless `published`."""
    options = dict(stored)
    if not options.pop("published", False):
        return {**options, "tuned": True}
    # `published` fell short of the published layer in these ways.
    if name == "mamba":
        options["spaced_steps"] = True
    if name == "gated_deltanet":
        options["least_rate"] = 1.0
    if name == "deltaproduct" and options.pop("forgets", True):
        options |= {"forgets": True, "least_rate": 1.0}
    if name == "gla" and "B" in canon:
        options["canon_b"] = False
    return options


def _aids(task: Row) -> Sequence[tuple[str, str, bool]]:
    return () if "source" in task else _AIDS.get(task["name"], ())


def _traits(task: Row, stored: Row | None) -> Row:
    name, aids = task["name"], _aids(task)
    traits = stored or {
        "training_only": [_TRAINING_ONLY[name]],
        "named_by": ["automaton"] if name == "automata" else [],
        "independent_errors": name != "automata",
        "hint_name": "key hints" if name in _AIDS else "hints",
    }
    training_only = [*traits["training_only"], *(aid[0] for aid in aids)]
    return {**traits, "training_only": training_only, "aids": [list(aid) for aid in aids]}


# Analyses.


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


# Data sets.


def rows(features: dict[str, np.ndarray]) -> None:
    """Changes a batch of a data set's rows in place.

    The extended forms of ATR++ stored all edges as `tree_links`, and had an axis for the parts of a
    question. They named a route by its number alone: with e edges, e^h routes have h hops.
    """
    if "tree_links" not in features:
        return
    links = features.pop("tree_links")
    features["tree_parent"], features["tree_more_parents"] = links[..., 0], links[..., 1:]
    for name in ("query_referent", "query_route"):
        features[name] = features[name].reshape(len(links), -1)
    routes_so_far = np.cumsum(float(links.shape[-1]) ** np.arange(_MOST_HOPS + 1))
    features["query_hops"] = np.searchsorted(routes_so_far, features["query_route"], side="right")
