"""What a profile's page says beside its scores: what is unequal, what to run, and why it fails."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from atrpp_jax.analysis import diagnosis_text
from atrpp_jax.analysis.labels import listed, split_label
from atrpp_jax.analysis.naming import grouped
from atrpp_jax.analysis.stored_trial import StoredTrial
from atrpp_jax.interventions.diagnosis.reading import Failure
from atrpp_jax.leaderboard.axes import ABILITIES, SIZES
from atrpp_jax.leaderboard.entry import Entry
from atrpp_jax.leaderboard.measures import WHOLE
from atrpp_jax.leaderboard.protocol import BUDGET_RATIO, LONGER, Run
from atrpp_jax.models.checks import options_in_force
from atrpp_jax.models.matching import STATE_TOLERANCE
from atrpp_jax.models.mixer import shared_field
from atrpp_jax.running.resolve.trials import Trial
from atrpp_jax.tasks.abilities.length import STRETCHES
from atrpp_jax.tasks.abilities.tracking import GROUPS, STRETCH

Scored = Mapping[str, Sequence[StoredTrial]]  # By axis, the trials behind its score.

_TRACKS = {
    "state": "Its state acts as a finite machine that maps onto the group.",
    "drifts": "Its state acts as the right finite machine at first, and then drifts from it.",
    "shortcut": "No finite machine was found in what it keeps, so it may take a shortcut.",
}


class Remark(NamedTuple):
    """A warning, and any command that would mend it."""

    text: str
    command: str = ""


def on_heads(trials: Mapping[str, Trial], size: str) -> list[str]:
    """A warning if it has other heads than the protocol's, from one trial of each axis."""
    differing = []
    for axis, trial in trials.items():
        options = options_in_force(trial.model).items()
        own = [value for path, value in options if shared_field(path.split(".")[-1]) == "heads"]
        heads, usual = next(filter(None, own), trial.model.heads), SIZES[size][axis].heads
        differing += [f"{heads} against {usual} on {axis}"] * (heads != usual)
    text = (
        "Its heads differ from the other layers', and so do its width and parameters at equal "
        "state: it has {}. To follow them, let its heads default to atrpp_jax.SHARED."
    )
    return [text.format(listed(differing))] if differing else []


def on_fairness(yours: Entry, others: Sequence[Entry]) -> Iterator[Remark]:
    """Each way in which it was not compared on equal terms."""
    sizes = SIZES[yours.size]
    states = {axis: part["state"] for axis, part in yours.axes.items()}
    if None in states.values():
        yield Remark(
            "Its state is unknown, so it has the Transformer's width, and is not in the figure of "
            "capacity against state. To state it, give the mixer a carry or a method state_floats."
        )
    elif short := _axes_with_less_state(yours):
        yield Remark(
            f"On {listed(short)} it has less state than the other recurrent layers, even at the "
            f"greatest width allowed: {states[short[0]]:,} numbers against "
            f"{sizes[short[0]].state:,} on {short[0]}. For a fair comparison, let the mixer keep "
            "more numbers for each channel."
        )
    if narrow := _axes_with_little_width(yours):
        yield Remark(
            f"On {listed(narrow)}, matching its state makes it at most half as wide as the "
            "Transformer, which may hold it back. An option that shrinks its state would widen it."
        )
    ours, *theirs = (one.axes.get("capacity", {}).get("parameters") for one in (yours, *others))
    if ours and any(theirs) and ours > 2 * (usual := statistics.median(filter(None, theirs))):
        yield Remark(
            f"Equal state is not equal size: on capacity it has {ours:,} parameters, where the "
            f"other layers have about {usual:,.0f}. Report both."
        )
    if longer := [axis for axis, part in yours.axes.items() if part["longer"] > 1]:
        yield Remark(f"On {listed(longer)} it trained longer than the other layers did.")
    if diverged := [axis for axis in yours.axes if yours.scores[axis, WHOLE].diverged]:
        yield Remark(
            f"On {listed(diverged)} training diverged, and those seeds score as guesses. Look for "
            "an overflow in the mixer."
        )


def on_unequal_entries(entries: Sequence[Entry]) -> Iterator[Remark]:
    """Those that matching the state has left with less of it, or with few channels."""
    for entry in entries:
        if short := _axes_with_less_state(entry):
            state, usual = entry.axes[short[0]]["state"], SIZES[entry.size][short[0]].state
            yield Remark(
                f"{entry.title} has less state than the other recurrent layers, even at the "
                f"greatest width allowed: {state:,} numbers against {usual:,} on {short[0]}."
            )
        if narrow := _axes_with_little_width(entry):
            width, usual = entry.axes[narrow[0]]["width"], SIZES[entry.size][narrow[0]].width
            yield Remark(
                f"{entry.title} keeps much state for each channel, so at equal state it is narrow, "
                f"which may hold it back: {width} channels against the Transformer's {usual} on "
                f"{narrow[0]}."
            )


def _axes_with_less_state(entry: Entry) -> list[str]:
    """Attention's cache may be smaller than the matched state too, but attention is not widened."""
    sizes = SIZES[entry.size]
    return [
        axis
        for axis, part in entry.axes.items()
        if part["width"] > sizes[axis].width
        and (part["state"] or math.inf) < (1 - STATE_TOLERANCE) * sizes[axis].state
    ]


def _axes_with_little_width(entry: Entry) -> list[str]:
    sizes = SIZES[entry.size]
    return [axis for axis, part in entry.axes.items() if 2 * part["width"] <= sizes[axis].width]


def on_what_to_run(yours: Entry, command: str) -> Iterator[Remark]:
    """In the order in which to run them. `command` is the one that made the profile."""
    own = {axis: yours.scores[axis, WHOLE] for axis in yours.axes}
    moving = [axis for axis, score in own.items() if not (score.settled or score.diverged)]
    if yours.seeds.search is None:
        yield Remark(
            "This is a first look, with one seed and one learning rate, so do not cite it. Once "
            "the mixer is as you want it, this does what the other layers have had, in about ten "
            "times as long:",
            f"{command} --full",
        )
    if not moving:
        return
    moves = [move for axis in moving for move in _moves(yours, axis)]
    text = (
        "Some scores were still moving, and so are lower bounds. Between a quarter of the steps "
        f"and all of them, {listed(moves)}."
    )
    longer = BUDGET_RATIO * min(yours.axes[axis]["longer"] for axis in moving)
    # The other two axes have a fixed budget by design.
    axes = [axis for axis in moving if axis in ABILITIES] or moving
    if longer in LONGER:
        go_on = f"{command} --axes={','.join(axes)} --longer={longer}"
        yield Remark(f"{text} To follow {listed(axes)} for more steps than the others had:", go_on)
    else:
        yield Remark(text)


def diagnoses(scored: Scored) -> list[str]:
    """A line on each cause that was found, and then one that lists the failures without any."""
    lines, unexplained, untracked = [], [], []
    for axis, trials in scored.items():
        for group, seeds in grouped(trials, lambda stored: Run.of(stored.trial).group).items():
            name = f"{axis} {group}".strip()
            failed = [stored for stored in seeds if stored.diagnosis.failures]
            for those in grouped(failed, lambda x: diagnosis_text.gist(_worst(x))).values():
                if _worst(those[0]).named:
                    lines.append(f"{name}{_share(those, seeds)}: {_cause(those[0])}")
                elif group:
                    untracked += [group] * (not those[0].solved)
                else:
                    unexplained.append(name)
    if untracked:
        lines.append(
            f"tracking: it does not solve {listed(dict.fromkeys(untracked))} even at the training "
            "length, and no repair shows why. The note on tracks, above, says what each needs."
        )
    if unexplained:
        where = listed(dict.fromkeys(unexplained))
        lines.append(f"On {where} it has errors that no repair mends, so their cause is unknown.")
    return lines


def tracking(scored: Scored) -> list[str]:
    """On each group that seeds solve in training. A score stops at chance, and these do not."""
    lines = []
    groups = grouped(scored.get("tracking", ()), lambda stored: Run.of(stored.trial).group)
    for group, seeds in groups.items():
        solved = [stored for stored in seeds if stored.solved]
        for tracks, those in grouped(solved, lambda stored: stored.tracks).items():
            longer = statistics.fmean(stored.score("length") for stored in those)
            lines.append(
                f"tracking {group}{_share(those, seeds)}: it solves this at the training length. "
                f"At {STRETCH} times that its accuracy is {longer:.2f}, where guessing scores "
                f"{those[0].floors['length']:.2f}. {_TRACKS.get(tracks, '')}".rstrip()
            )
    return lines


def _worst(stored: StoredTrial) -> Failure:
    return min(stored.diagnosis.failures, key=lambda failure: failure.accuracy)


def _cause(stored: StoredTrial) -> str:
    """Without what to try, since the profile fixes the depth, the width and the state."""
    failure = _worst(stored)
    text = diagnosis_text.cause(failure)
    if failure.is_near_the_floor and stored.trial.model.layers > 1:
        # With two lookups to learn, the repair says only that it has not begun.
        text = "it does little better than guessing. Models often wait there before they learn."
    elif failure.is_near_the_floor:
        text += " It does little better than guessing there."
    if failure.is_rung:
        return f"at {failure.on}, {text}"
    if failure.on == "test":
        return text
    return f"it solves the task, but not the split {split_label(stored, failure.on)}. There, {text}"


def _share(those: Sequence[StoredTrial], seeds: Sequence[StoredTrial]) -> str:
    return f", in {len(those)} of {len(seeds)} seeds" if len(seeds) > 1 else ""


def _moves(yours: Entry, axis: str) -> list[str]:
    """Where an axis's score is a mean of parts, it is those that move."""
    parts = {"tracking": GROUPS, "length": STRETCHES}.get(axis, [WHOLE])
    scores = {f"{axis} {part}".strip(): yours.scores[axis, part] for part in parts}
    return [
        f"{name} went from {score.earlier:.2f} to {score.mean:.2f}"
        for name, score in scores.items()
        if not score.settled
    ]
