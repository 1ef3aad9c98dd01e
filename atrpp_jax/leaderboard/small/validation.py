"""Checks that a leaderboard entry follows the protocol, and that its figures fit together."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from atrpp_jax import dotted, storage
from atrpp_jax.analysis import inference
from atrpp_jax.errors import InputError, bad_value
from atrpp_jax.interventions import verdict
from atrpp_jax.leaderboard.entry_figures import (
    REMAKE,
    check_absent,
    check_count,
    check_number,
    check_scores,
)
from atrpp_jax.leaderboard.frontier.validation import check_entry
from atrpp_jax.leaderboard.protocols import FRONTIER, LEADERBOARD
from atrpp_jax.leaderboard.small import scoring
from atrpp_jax.leaderboard.small.page import page_row
from atrpp_jax.leaderboard.small.scoring import Entry, Seed
from atrpp_jax.running.resolve.trials import Trial, parse_trials
from atrpp_jax.storage import migrate
from atrpp_jax.tasks.registry import make_task, traits_of
from atrpp_jax.training.solved import Score

_PROTOCOL = f"the leaderboard's protocol is {LEADERBOARD['name']}"
_TOLERANCE = 1e-4


def validate(entry: Any, source: str) -> Entry:
    """The entry, of either protocol, in today's format and under a name that says if it is tuned.

    Raises an InputError that names `source`, unless it is valid.
    """
    try:
        entry = migrate.entry(entry)
        if entry["protocol"]["name"] == FRONTIER["name"]:
            check_entry(entry)
            config = entry["easy"]["config"]
        else:
            _validate(entry)
            config = entry["config"]
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    except KeyError as error:
        raise InputError(f"{source} lacks the field {error}; make it again with `entry`") from None
    except (TypeError, AttributeError, IndexError, ValueError, OverflowError) as error:
        raise InputError(
            f"{source} is not a whole entry ({error!r}); make it again with `entry`"
        ) from None
    return {**entry, "name": parse_trials(config)[0].model.shown_as(entry["name"])}


def _validate(entry: Entry) -> None:
    _check_heading(entry)
    _check_stated_protocol(entry)
    trials = parse_trials(entry["config"])
    _check_config(trials[0])
    _check_seeds(entry, trials)
    _check_training(entry, trials[0])
    _check_figures(entry, trials[0])
    page_row(entry)  # The page reads more than the checks above do.


def _check_heading(entry: Entry) -> None:
    if entry["format_version"] != scoring.FORMAT_VERSION:
        remedy = f"this release reads {scoring.FORMAT_VERSION}; upgrade"
        raise bad_value("format_version", entry["format_version"], remedy)
    for field in ("name", "curriculum"):
        if not isinstance(entry.get(field), str) or not entry[field].strip():
            raise bad_value(field, entry.get(field), "give it as text")
    check_count("size.parameters", entry["size"]["parameters"], lowest=1)


def _check_stated_protocol(entry: Entry) -> None:
    as_read = json.loads(json.dumps({**LEADERBOARD, "fingerprint": scoring.FINGERPRINT}))
    for field, wanted in as_read.items():
        stated = entry["protocol"][field]
        if stated != wanted:
            raise bad_value(f"protocol.{field}", stated, f"{_PROTOCOL}, with {wanted!r}")


def _check_config(trial: Trial) -> None:
    """The trial must have met the protocol's examples and pairs."""
    sections = {section: LEADERBOARD[section] for section in ("task", "eval", "signature")}
    (standard,) = parse_trials(sections)
    found, wanted = _fixed_fields(trial), _fixed_fields(standard)
    for field in {**wanted, **found}:
        if found.get(field) != wanted.get(field):
            remedy = f"run with {wanted[field]!r}" if field in wanted else "leave this unset"
            raise bad_value(field, found.get(field), f"{_PROTOCOL}; {remedy}")


def _fixed_fields(trial: Trial) -> dict[str, Any]:
    """The settings that the protocol fixes. An entry may train as it likes, and add sites."""
    training_only = traits_of(make_task(trial.task)).training_only
    fields = dotted.flattened(trial.task.evaluated_fields(training_only), "task.")
    fields |= dotted.result_fields(trial.eval, "eval.")
    fields |= dotted.result_fields(trial.signature, "signature.")
    del fields["signature.sites"]
    return fields


def _check_seeds(entry: Entry, trials: Sequence[Trial]) -> None:
    numbers = [seed["seed"] for seed in entry["seeds"]]
    if numbers != [trial.seed for trial in trials]:
        raise bad_value("seeds", numbers, "give every seed of the config, once")
    if len(numbers) < inference.FEWEST_SEEDS and not trials[0].is_circuit:
        raise bad_value("seeds", numbers, f"too few; run {inference.FEWEST_SEEDS} or more")


def _check_training(entry: Entry, trial: Trial) -> None:
    """The entry must declare all the help that its model had."""
    if trial.train.origin:
        remedy = "that trial's recipe is not in the entry; train from scratch"
        raise bad_value("train.origin", trial.train.origin, remedy)
    traits = traits_of(make_task(trial.task))
    has_aids = bool(trial.train.curriculum.in_words(trial.task, traits, trial.model.layers))
    declares_aids = entry["curriculum"] != "none"
    if has_aids != declares_aids:
        remedy = "it disagrees with the config; declare it as it was"
        raise bad_value("curriculum", entry["curriculum"], remedy)


def _check_figures(entry: Entry, trial: Trial) -> None:
    task = make_task(trial.task)
    floors = {split: task.floor(split) for split in LEADERBOARD["splits"]}
    for number, seed in enumerate(entry["seeds"]):
        field = f"seeds[{number}]"
        _check_floors(field, seed, floors)
        if seed["steps"] is not None:
            check_count(f"{field}.steps", seed["steps"], highest=trial.train.steps)
        if seed["mechanism"] == "failed":
            _check_has_no_figures(field, seed)
        else:
            _check_ranges(field, seed)
        if seed["mechanism"] != "failed" and not _fits_together(seed):
            remedy = "its figures do not fit together; make the entry again"
            raise bad_value("seed", seed["seed"], remedy)
    summaries = json.loads(storage.to_json(scoring.summaries(entry["seeds"])))
    for name, expected in summaries.items():
        if not _agrees(entry[name], expected):
            raise InputError(f"{name} does not follow from the seeds; make the entry again")


def _check_floors(field: str, seed: Seed, floors: Mapping[str, float]) -> None:
    """They decide what is solved, and what a failed seed scores."""
    if seed["splits"].keys() != floors.keys():
        remedy = f"{_PROTOCOL}, with {', '.join(floors)}; {REMAKE}"
        raise bad_value(f"{field}.splits", list(seed["splits"]), remedy)
    for split, floor in floors.items():
        if not _agrees(stated := seed["splits"][split]["floor"], floor):
            remedy = f"{_PROTOCOL}, with {floor:.3f}; {REMAKE}"
            raise bad_value(f"{field}.splits.{split}.floor", stated, remedy)


def _check_has_no_figures(field: str, seed: Seed) -> None:
    reason = "a seed that failed has none"
    for split, scores in seed["splits"].items():
        for measure in scoring.MEASURES:
            check_absent(f"{field}.splits.{split}.{measure}", scores[measure], reason)
    for name in ("signature", "heatmaps"):
        check_absent(f"{field}.{name}", seed[name], reason)
    check_absent(f"{field}.evidence.scores", seed.get("evidence", {}).get("scores"), reason)


def _check_ranges(field: str, seed: Seed) -> None:
    for split, scores in seed["splits"].items():
        check_number(f"{field}.splits.{split}.accuracy", scores["accuracy"], highest=1)
        if (loss := scores["calibrated_log_loss"]) is not None:  # None if it overflowed.
            check_number(f"{field}.splits.{split}.calibrated_log_loss", loss)
    check_scores(f"{field}.signature", seed["signature"].values())
    for heatmap in seed["heatmaps"].values():
        for layer in heatmap["restoration"]:
            check_scores(f"{field}.heatmaps", layer)
    if "evidence" not in seed:
        return
    for score in seed["evidence"]["scores"]:
        if score["accuracy"] is not None:  # None if there was no such answer.
            check_number(f"{field}.evidence.scores.accuracy", score["accuracy"], highest=1)
        check_number(f"{field}.evidence.scores.floor", score["floor"], highest=1)
        check_count(f"{field}.evidence.scores.answers", score["answers"])
    kept, drawn = seed["evidence"]["pairs"]
    check_count(f"{field}.evidence.pairs", drawn, highest=LEADERBOARD["signature"]["pairs"])
    check_count(f"{field}.evidence.pairs", kept, highest=drawn)


def _fits_together(seed: Seed) -> bool:
    return seed["mechanism"] == _verdict(seed) and _has_heatmap(seed)


def _verdict(seed: Seed) -> str:
    """What a seed's figures give. An entry may lack `evidence`, if it is from format 1 results."""
    test, drawn = seed["splits"]["test"], LEADERBOARD["signature"]["pairs"]
    evidence = seed.get("evidence", {"scores": [], "pairs": (drawn, drawn)})
    scores = [
        Score("accuracy", test["accuracy"], test["floor"], LEADERBOARD["eval"]["examples"]),
        *(Score(**score) for score in evidence["scores"]),
    ]
    pairs = verdict.PairCount(*evidence["pairs"])
    return verdict.verdict(scores, seed["signature"]["anchor_score"], pairs).mechanism


def _has_heatmap(seed: Seed) -> bool:
    heatmap = seed["heatmaps"][scoring.MAIN_CORRUPTION]
    if any(role.count("/") != 1 for role in heatmap["roles"]):
        return False
    return np.array(heatmap["restoration"], float).shape[1:] == (len(heatmap["roles"]),)


def _agrees(found: Any, expected: Any, slack: float = 0) -> bool:
    """Whether two numbers, or two nested dictionaries of numbers, are equal but for rounding."""
    if isinstance(expected, dict):
        if found.keys() != expected.keys():
            return False
        # Another NumPy may resample otherwise, which moves the ends of an interval a little.
        by_end = {end: expected.get("standard_error") or 0 for end in ("low", "high")}
        return all(_agrees(found[name], expected[name], by_end.get(name, 0)) for name in expected)
    if found is None or expected is None:
        return found is expected
    return abs(found - expected) < _TOLERANCE + slack
