"""One variant in plain sentences: what it solves, how, and where it fails."""

from __future__ import annotations

import re
from collections.abc import Hashable

from atrpp_jax.analysis import certificate_text, diagnosis_text, stored_task
from atrpp_jax.analysis.labels import capitalised, listed, seeds_label, split_label
from atrpp_jax.analysis.naming import grouped
from atrpp_jax.analysis.stored_trial import Seeds, StoredTrial
from atrpp_jax.interventions.diagnosis.reading import Failure
from atrpp_jax.training.solved import SOLVED_ACCURACY
from atrpp_jax.training.trainer import DIVERGED


def also_solves(seeds: Seeds) -> str:
    """The shifted splits that all the solved seeds solve too, or nothing."""
    if not (solved := [stored for stored in seeds if stored.solved]):
        return ""
    splits = [
        split_label(solved[0], split)
        for split in stored_task.shifted_splits(solved[0])
        if all(stored.solves(split) for stored in solved)
    ]
    who = "It also solves" if len(seeds) == 1 else "Each seed that solves the task also solves"
    return f"{who} the split{'s' * (len(splits) > 1)} {listed(splits)}." if splits else ""


def how(seeds: Seeds) -> list[str]:
    """What the solved seeds have in common, then where they differ, then any doubts."""
    solved = [stored for stored in seeds if stored.solved]
    clauses = {stored: certificate_text.clauses(stored.certificate) for stored in solved}
    certified = [stored for stored in solved if clauses[stored]]
    shared = certificate_text.in_common([clauses[stored] for stored in certified])
    rest = grouped(certified, lambda stored: tuple(x for x in clauses[stored] if x not in shared))
    commonest_first = sorted(rest.items(), key=lambda item: -len(item[1]))
    lines = [
        _in_seeds(members, seeds, f"it {certificate_text.joined(parts)}.")
        for parts, members in [(tuple(shared), certified), *commonest_first]
        if parts
    ]
    lines += tracking(seeds)
    return lines + doubts(seeds)


def doubts(seeds: Seeds) -> list[str]:
    """What a reader of their certificates should know, and why a solved seed has no verdict."""
    noted = grouped(seeds, lambda stored: stored.doubts)
    lines = [_in_seeds(those, seeds, f"{text}.") for text, those in noted.items() if text]
    withheld = [stored for stored in seeds if stored.solved and stored.reason]
    for those in grouped(withheld, lambda stored: _without_figures(stored.reason)).values():
        lines.append(_with_figures(those, seeds, f"it has no verdict: {those[0].reason}."))
    return lines


def surprises(seeds: Seeds) -> list[str]:
    """Why seeds with a high accuracy on `test` have not solved it."""
    return _reasons(
        [stored for stored in seeds if stored.score("test") >= SOLVED_ACCURACY], seeds, "test"
    )


def failures(seeds: Seeds) -> list[str]:
    """Each way in which seeds fail: with an error, with a diagnosis, or with neither."""
    lines = [
        _with_figures(those, seeds, f"it stopped with an error: {those[0].record['error']}.")
        for kind, those in grouped(seeds, kind_of_error).items()
        if kind
    ]
    lines += diagnoses(seeds)
    for split in stored_task.split_names(seeds):
        lines += _reasons(seeds, seeds, split)
    return lines


def kind_of_error(stored: StoredTrial) -> str:
    """Empty if it had none. Runs that diverged are of one kind, at whichever step they did."""
    error = stored.record["error"] or ""
    return DIVERGED if error.startswith(DIVERGED) else error


def tracking(seeds: Seeds) -> list[str]:
    """Each way in which seeds follow the state of their task's machine."""
    return [
        _with_figures(those, seeds, diagnosis_text.tracks_sentence(those[0]))
        for tracks, those in grouped(seeds, lambda stored: stored.tracks).items()
        if tracks
    ]


def diagnoses(seeds: Seeds) -> list[str]:
    """Each diagnosis once, with the figures of the first seed that has it."""
    found: dict[Hashable, tuple[str, list[StoredTrial]]] = {}
    for stored in sorted(seeds, key=lambda stored: stored.solved):  # The gravest come first.
        for failure in stored.diagnosis.failures:
            if _is_told(stored, failure):
                text = diagnosis_text.sentence_of(stored, failure)
                found.setdefault(diagnosis_text.gist(failure), (text, []))[1].append(stored)
    return [_with_figures(those, seeds, text) for text, those in found.values()]


def _reasons(some: Seeds, seeds: Seeds, split: str) -> list[str]:
    """Seeds share a line if their reasons differ only in figures."""
    unsolved = [stored for stored in some if _needs_a_reason(stored, split)]
    lines = []
    for those in grouped(unsolved, lambda x: _without_figures(x.why_unsolved(split))).values():
        name, reason = split_label(those[0], split), those[0].why_unsolved(split)
        lines.append(_with_figures(those, seeds, f"it does not solve {name}: {reason}."))
    return lines


def _needs_a_reason(stored: StoredTrial, split: str) -> bool:
    """It fails `test`, or only a shifted split, and no diagnosis accounts for that."""
    matters = split == "test" or (stored.solved and split in stored_task.shifted_splits(stored))
    if not matters or stored.status != "complete" or stored.skipped(split) or stored.solves(split):
        return False
    failure = next((x for x in stored.diagnosis.failures if x.on == split), None)
    is_diagnosed = failure and _is_told(stored, failure)
    return not is_diagnosed or stored.score(split) >= SOLVED_ACCURACY


def _is_told(stored: StoredTrial, failure: Failure) -> bool:
    """Whether a failure gets a sentence. With no repair, it adds nothing to what a trial tracks."""
    return bool(failure.repairs) or not stored.tracks


def _without_figures(text: str) -> str:
    return re.sub(r"[\d.]+", "", text)


def _with_figures(those: Seeds, seeds: Seeds, text: str) -> str:
    whose = f" These figures are of seed {those[0].trial.seed}." if len(those) > 1 else ""
    return _in_seeds(those, seeds, text) + whose


def _in_seeds(those: Seeds, seeds: Seeds, text: str) -> str:
    """The text after the seeds that it is true of, unless there is only one in all."""
    if len(seeds) == 1:
        return capitalised(text)
    numbers = seeds_label([stored.trial.seed for stored in those])
    everyone = "both seeds" if len(seeds) == 2 else f"all {len(seeds)} seeds"
    return f"In {everyone if len(those) == len(seeds) else numbers}, {text}"
