"""Makes an entry from a workdir of `atrpp frontier`. It needs no weights, and no user's code."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from etils import epath

from atrpp_jax import dotted, storage
from atrpp_jax.analysis import tables
from atrpp_jax.analysis.loading import load_trial
from atrpp_jax.analysis.stored_trial import StoredTrial
from atrpp_jax.errors import InputError, bad_value
from atrpp_jax.leaderboard import protocol as rules
from atrpp_jax.leaderboard.axes import AXES, SIZES
from atrpp_jax.leaderboard.entry import Entry, run_of
from atrpp_jax.leaderboard.measures import WHOLE, accuracy_of, scores_of
from atrpp_jax.leaderboard.protocol import Protocol, Run, Seeds
from atrpp_jax.leaderboard.scoring import AxisScores
from atrpp_jax.models.config import ModelConfig
from atrpp_jax.running.resolve.trials import Trial
from atrpp_jax.storage.workdir import trial_folders
from atrpp_jax.training.trainer import DIVERGED

_DIGITS = 4


def stored_axes(workdir: epath.Path) -> dict[str, list[StoredTrial]]:
    """The trials in each folder that is named after an axis."""
    folders = {axis: trial_folders(workdir / axis) for axis in AXES}
    return {axis: list(map(load_trial, folders[axis])) for axis in AXES if folders[axis]}


def size_of(by_axis: Mapping[str, Sequence[StoredTrial]]) -> str:
    """The size that the trials are nearest to. Whether they keep to it is checked later."""
    axis, (stored, *_) = next(iter(by_axis.items()))
    batch_size = stored.trial.train.batch_size
    return min(SIZES, key=lambda size: abs(SIZES[size][axis].batch_size - batch_size))


def architecture_of(trial: Trial) -> dict[str, Any]:
    """The fields of its model that are the same on every axis, and are not at their defaults."""
    defaults = dotted.flattened(dotted.result_fields(ModelConfig()))
    # In a shipped mixer, chunks change nothing but the rounding.
    left_out = {*rules.SIZE_FIELDS, "heads", *(() if trial.model.source else ["chunk_size"])}
    return {
        name: value
        for name, value in dotted.flattened(dotted.result_fields(trial.model)).items()
        if name == "name" or (name not in left_out and value != defaults.get(name))
    }


def check_one_model(trials: Iterable[Trial]) -> None:
    """A profile is of one mixer, in one version of its code."""
    first, *others = map(architecture_of, trials)
    for other in others:
        for field in {**first, **other}:
            if (ours := first.get(field)) != (theirs := other.get(field)):
                remedy = f"other trials have {theirs!r}; give each model a workdir of its own"
                raise bad_value(f"model.{field}", ours, remedy)


def has_score(stored: StoredTrial) -> bool:
    """Divergence is a result. Any other failure, such as a lack of memory, says nothing of it."""
    return stored.status == "complete" or (stored.record["error"] or "").startswith(DIVERGED)


def matched_trials(protocol: Protocol, trials: Iterable[StoredTrial]) -> dict[Run, StoredTrial]:
    """Those with a score at the matched state. It refuses any that departs from the protocol."""
    seeds = (protocol.seeds.search, *protocol.seeds.scored)
    ended = {}
    for stored in trials:
        if has_score(stored) and stored.trial.seed in seeds:
            protocol.check_followed_by(stored.trial)
            if stored.trial.match_target == protocol.state:
                ended[Run.of(stored.trial)] = stored
    if len(heads := {stored.trial.model.heads for stored in ended.values()}) > 1:
        raise bad_value("model.heads", sorted(heads), "give each model a workdir of its own")
    return ended


def axis_scores(protocol: Protocol, ended: Mapping[Run, StoredTrial]) -> AxisScores:
    """Rounded as an entry keeps them, so that its reader chooses the same rates."""
    scores = {run: _rounded(scores_of(protocol.axis, stored)) for run, stored in ended.items()}
    return AxisScores(protocol, scores, [run for run in ended if ended[run].status == "failed"])


def make_entry(
    by_axis: Mapping[str, Sequence[StoredTrial]], size: str, seeds: Seeds, longest: int = 1
) -> Entry:
    """Of the axes that are finished, each at the most times its budget up to `longest`."""
    check_one_model(stored.trial for trials in by_axis.values() for stored in trials)
    axes = {}
    for axis, trials in by_axis.items():
        ended = matched_trials(Protocol(axis, size, seeds), trials)
        for longer in (times for times in rules.LONGER if times <= longest):
            scores = axis_scores(Protocol(axis, size, seeds, longer), ended)
            if not scores.missing():
                axes[axis] = _axis(scores, ended, trials)
    trial = next(iter(by_axis.values()))[0].trial
    if not axes:
        raise InputError(f"{trial.name} has finished no axis; run `atrpp frontier --full` on it")
    stated = {"name": rules.NAME, "size": size, "search_seed": seeds.search, "seeds": seeds.scored}
    contents = {
        "name": trial.name,
        "protocol": stated,
        "model": architecture_of(trial),
        "axes": axes,
    }
    return Entry(json.loads(storage.to_json(contents)))


def scored_trials(
    entry: Entry, by_axis: Mapping[str, Sequence[StoredTrial]]
) -> dict[str, list[StoredTrial]]:
    """By axis, those behind the entry's scores."""
    found = {}
    for axis, runs in entry.runs.items():
        ended = matched_trials(runs.protocol, by_axis[axis])
        found[axis] = [ended[run] for run in runs.scored()]
    return found


def _axis(
    scores: AxisScores, ended: Mapping[Run, StoredTrial], trials: Sequence[StoredTrial]
) -> dict[str, Any]:
    scored = [ended[run] for run in scores.scored()]
    first = scored[0]
    part: dict[str, Any] = {
        "longer": scores.protocol.longer,
        **_size(first),
        "layers": first.trial.model.layers,
        "heads": first.trial.model.heads,
        "aids": tables.curriculum(first, with_end=False),
        "versions": first.record["versions"],
        "runs": [
            {
                **run._asdict(),
                "status": ended[run].status,
                "test_accuracy": round(accuracy_of(ended[run], "test"), _DIGITS),
                "scores": scores.ended[run],
            }
            for run in scores.needed()
        ],
    }
    for row in part["runs"]:
        if failures := _failures(ended[run_of(row)]):
            row["failures"] = failures
    if scores.protocol.axis == "capacity":
        part["other_states"] = [
            {**_size(stored), "score": round(scores_of("capacity", stored)[WHOLE], _DIGITS)}
            for stored in trials
            if Run.of(stored.trial) == Run.of(first.trial) and stored is not first
            if stored.status == "complete"
        ]
    if scores.protocol.axis == "atrpp":
        part["seeds"] = list(map(_as_the_paper_asks, scored))
    return part


def _failures(stored: StoredTrial) -> dict[str, Any]:
    """By split, `failure` and `failure_share`."""
    found = {split: stored.failure_of(split) for split in stored.floors}
    return {
        split: [failure.value, _rounded(failure.shown and failure.shown["share"])]
        for split, failure in found.items()
        if failure and split not in ("train", "validation")
    }


def _size(stored: StoredTrial) -> dict[str, Any]:
    parameters = stored.record["model"]["parameters"]
    return {"width": stored.trial.model.width, "state": stored.state_size, "parameters": parameters}


def _as_the_paper_asks(stored: StoredTrial) -> dict[str, Any]:
    """What the ATR++ paper's rules want of a seed beside its accuracies, and its certificate."""
    measured = (row for row in stored.signature.get("measurements", ()) if "by_role" in row)
    return {
        "seed": stored.trial.seed,
        "solved": stored.solved,
        "is_evidence": stored.is_evidence,
        "certificate": stored.answers,
        "calibrated_log_loss": _rounded(
            {split: stored.score(split, "calibrated_log_loss") for split in stored.floors}
        ),
        "signature": _rounded(stored.components),
        "heatmaps": {
            row["corruption"]: {"roles": row["roles"], "restoration": _rounded(row["by_role"])}
            for row in measured
            if row["split"] == "test"
        },
    }


def _rounded(figures: Any) -> Any:
    """A number, or every number in a list or a dictionary."""
    if isinstance(figures, dict):
        return {name: _rounded(value) for name, value in figures.items()}
    if isinstance(figures, list):
        return list(map(_rounded, figures))
    return None if figures is None else round(figures, _DIGITS)
