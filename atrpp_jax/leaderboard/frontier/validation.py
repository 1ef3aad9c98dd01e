"""Checks that an entry follows the protocol of frontiers, and that its figures fit together."""

from __future__ import annotations

from atrpp_jax.analysis import inference
from atrpp_jax.errors import InputError, bad_value, choose_from
from atrpp_jax.interventions.certificate.reading import ANSWERS
from atrpp_jax.leaderboard.entry_figures import (
    REMAKE,
    check_absent,
    check_count,
    check_number,
    check_scores,
)
from atrpp_jax.leaderboard.frontier import parts, rate_search, standings
from atrpp_jax.leaderboard.frontier.entry import FORMAT_VERSION
from atrpp_jax.leaderboard.frontier.page import table_row
from atrpp_jax.leaderboard.frontier.parts import Entry
from atrpp_jax.leaderboard.frontier.standings import Run
from atrpp_jax.running.resolve.trials import parse_trials
from atrpp_jax.training.solved import SOLVED_ACCURACY

_STATUSES = ("complete", "failed")
_CHOICES = {
    "binding": ("", "residual", "in_mixer", "none", "unseen"),
    "store": ("", "cache", "state", "both"),
}


def check_entry(entry: Entry) -> None:
    """Raises an InputError for a broken rule, and a KeyError or the like for a missing field."""
    _check_heading(entry)
    _check_configs(entry)
    _check_seeds(entry)
    for number, run in enumerate(entry[parts.EASY]["runs"]):
        _check_easy_run(f"{parts.EASY}.runs[{number}]", run)
    for ladder in parts.LADDERS:
        _check_state_sizes(entry, ladder)
        _check_runs(entry, ladder)
        _check_choice_of_rate(entry, ladder)
    table_row(standings.standings([entry])[0])  # The page reads more than the checks above do.


def _check_heading(entry: Entry) -> None:
    if entry["format_version"] != FORMAT_VERSION:
        remedy = f"this release reads {FORMAT_VERSION}; upgrade"
        raise bad_value("format_version", entry["format_version"], remedy)
    if not isinstance(entry.get("name"), str) or not entry["name"].strip():
        raise bad_value("name", entry.get("name"), "give it as text")
    if (stated := entry["protocol"]["fingerprint"]) != parts.FINGERPRINT:
        remedy = f"that of {parts.NAME} is {parts.FINGERPRINT}; make the entry again"
        raise bad_value("protocol.fingerprint", stated, remedy)


def _check_configs(entry: Entry) -> None:
    trials = {part: parse_trials(entry[part]["config"])[0] for part in parts.PARTS}
    architecture = parts.architecture_of(trials[parts.EASY])
    for part, trial in trials.items():
        check_count(f"{part}.parameters", entry[part]["parameters"], lowest=1)
        parts.check_follows(part, trial, entry[part]["parameters"])
        if parts.architecture_of(trial) != architecture:
            raise InputError(f"the {part} part has another model than the others; use one for all")


def _check_seeds(entry: Entry) -> None:
    """Both ladders have the same seeds, all at the chosen rate and the lowest at every rate."""
    for part in parts.PARTS:
        seeds = entry[part]["config"]["seeds"]
        if len(seeds) < inference.FEWEST_SEEDS:
            raise bad_value("seeds", seeds, f"too few; run {inference.FEWEST_SEEDS} or more")
    easy = entry[parts.EASY]
    if (found := [run["seed"] for run in easy["runs"]]) != easy["config"]["seeds"]:
        raise bad_value("seeds", found, f"give every seed of the {parts.EASY} part, once")

    seeds = entry[parts.LADDERS[0]]["config"]["seeds"]
    for ladder in parts.LADDERS:
        runs = [(run["learning_rate"], run["seed"]) for run in entry[ladder]["runs"]]
        searched = {(rate, min(seeds)) for rate in parts.RATES}
        chosen = {(standings.chosen_rate(entry, ladder), seed) for seed in seeds}
        if runs != sorted(searched | chosen):
            remedy = (
                f"on the {ladder} ladder, run the lowest at every rate of {parts.RATES}, and each "
                "once at the best"
            )
            raise bad_value("seeds", seeds, remedy)


def _check_outcome(field: str, run: Run, may_have_certificate: bool) -> None:
    """Its status, and the answers of its certificate."""
    if run["status"] not in _STATUSES:
        raise bad_value(f"{field}.status", run["status"], choose_from(run["status"], _STATUSES))
    for name in ANSWERS:
        answer = run.get(name, "")  # A ladder has no `binding`.
        if not may_have_certificate:
            check_absent(f"{field}.{name}", answer, "a failed or unsolved run has no certificate")
        elif not isinstance(answer, str) or answer not in _CHOICES.get(name, (answer,)):
            raise bad_value(f"{field}.{name}", answer, f"no certificate gives this; {REMAKE}")


def _check_easy_run(field: str, run: Run) -> None:
    is_complete = run["status"] == "complete"
    _check_outcome(field, run, may_have_certificate=is_complete and run["solved"])
    if is_complete:
        check_number(f"{field}.accuracy", run["accuracy"], highest=1)
        check_scores(f"{field}.signature", run["signature"].values())
    else:
        for name in ("accuracy", "signature"):
            check_absent(f"{field}.{name}", run[name], "a run that failed has none")
    if run.get("steps") is not None:
        check_count(f"{field}.steps", run["steps"], highest=parts.standard(parts.EASY).train.steps)
    # A high accuracy can be unsolved too, by a score on some of the answers that an entry lacks.
    may_be_solved = is_complete and run["accuracy"] >= SOLVED_ACCURACY
    if type(run["solved"]) is not bool or (run["solved"] and not may_be_solved):
        problem = f"it does not follow from the run's status and accuracy of {run['accuracy']}"
        raise bad_value(f"{field}.solved", run["solved"], f"{problem}; {REMAKE}")


def _check_state_sizes(entry: Entry, ladder: str) -> None:
    field, sizes = f"{ladder}.state_sizes", entry[ladder]["state_sizes"]
    if len(sizes) != len(parts.levels(ladder)):
        raise bad_value(field, sizes, f"there must be one for each rung; {REMAKE}")
    for size in sizes:
        if size is not None:  # None if a mixer hides its state.
            check_count(field, size)


def _check_runs(entry: Entry, ladder: str) -> None:
    rungs = len(parts.levels(ladder))
    for number, run in enumerate(entry[ladder]["runs"]):
        field, accuracies = f"{ladder}.runs[{number}]", run["accuracies"]
        _check_outcome(field, run, may_have_certificate=run["status"] == "complete")
        for accuracy in accuracies:
            check_number(f"{field}.accuracies", accuracy, highest=1)
        check_count(f"{field}.passed", run["passed"])
        check_number(f"{field}.flops", run["flops"])
        # A rung may fall short of `solved` in ways that an entry does not show.
        solved = [accuracy >= SOLVED_ACCURACY for accuracy in accuracies]
        fits = (
            len(accuracies) == (rungs if run["status"] == "complete" else 0)
            and run["passed"] <= [*solved, False].index(False)
            and 0 <= run["height"] <= len(accuracies)
        )
        if not fits:
            remedy = f"its figures on the {ladder} ladder do not fit together; make the entry again"
            raise bad_value("seed", run["seed"], remedy)


def _check_choice_of_rate(entry: Entry, ladder: str) -> None:
    runs, chosen = entry[ladder]["runs"], standings.chosen_rate(entry, ladder)
    lowest = min(run["seed"] for run in runs)
    heights = {run["learning_rate"]: run["height"] for run in runs if run["seed"] == lowest}
    if chosen != rate_search.highest(heights):
        remedy = f"validation prefers another on the {ladder} ladder; make the entry again"
        raise bad_value("train.learning_rate", chosen, remedy)
