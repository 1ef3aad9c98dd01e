"""Asks, by intervention, whether models of a gridworld count their steps and then find a wall.

A boundary detector adds up the steps as if there were no walls, and compares the sum at the last
position with the sums at recent ones. An early step changes all those sums alike, and no recent
state. So the activations of a word with one early step flipped must spoil the answer if they are
copied to the last position alone, and not if they are copied to all the recent ones. A model that
keeps the state, or composes the moves, is hurt by neither.
"""

from __future__ import annotations

import argparse
import re
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Int

import atrpp_jax
from atrpp_jax import storage
from atrpp_jax.errors import bad_value
from atrpp_jax.progress import progress_bar, say
from experiments.command_line import Parser, run_command, whole_number

if TYPE_CHECKING:
    from atrpp_jax.running.trained import TrainedModel

Words = Int[np.ndarray, "words time"]  # A step is 0 to the left, or 1 to the right.

_TRIES_PER_WORD = 50


class Cases(NamedTuple):
    """Words whose last steps alone decide the final state, and two edits of the steps before."""

    words: Words
    other_sum: Words  # One early step is flipped.
    same_sum: Words  # That step, and an opposite one, are flipped.
    recent_from: Int[np.ndarray, " words"]  # The start of the shortest suffix that decides it.
    last_wall: Int[np.ndarray, " words"]  # Where the walker last stood at a wall.
    answer: Int[np.ndarray, " words"]


def draw_cases(cells: int, length: int, count: int, seed: int = 0) -> Cases:
    """Random walks, of which those are kept that have early steps in both directions."""
    random, rows = np.random.RandomState(seed), []
    for _ in range(_TRIES_PER_WORD * count):
        word = random.randint(2, size=length)
        recent_from = _deciding_suffix(word, cells)
        lefts, rights = (np.flatnonzero(word[:recent_from] == step) for step in (0, 1))
        if not (len(lefts) and len(rights)):
            continue
        flips = random.permutation([random.choice(lefts), random.choice(rights)])
        edits = [word ^ np.isin(np.arange(length), flips[:number]) for number in (1, 2)]
        states = _walk(word, cells)
        last_wall = np.flatnonzero(np.isin(states, (0, cells - 1)))[-1]
        rows.append((word, *edits, recent_from, last_wall, states[-1]))
        if len(rows) == count:
            return Cases(*map(np.array, zip(*rows, strict=True)))
    raise bad_value("task.length", length, f"few such walks cross {cells} cells; use longer ones")


def splice(model: TrainedModel, cases: Cases) -> dict[str, np.ndarray]:
    """By block: how often the right answer has over half the probability, after each splice."""
    at = np.arange(cases.words.shape[1])
    last = np.broadcast_to(at == at[-1], cases.words.shape)
    masks = [last, last | (at == cases.last_wall[:, None]), at >= cases.recent_from[:, None]]
    step_tokens = model.encode("0 1")

    def held(donors: Words) -> np.ndarray:
        position = np.full(len(donors), at[-1])
        pairs = atrpp_jax.Pairs(
            step_tokens[donors], step_tokens[cases.words], position, cases.answer
        )
        return (model.patch(pairs, masks=np.stack(masks, 1)).patched > np.log(0.5)).mean(0)

    alone, with_wall, with_recent = held(cases.other_sum).T
    same_sum = held(cases.same_sum)[:, 0]
    return {
        "alone": alone,
        "same_sum": same_sum,
        "with_wall": with_wall,
        "with_recent": with_recent,
        "detector_score": np.minimum(same_sum, with_recent) - alone,
    }


def main(flags: argparse.Namespace) -> int:
    """Writes gridworld.csv, and prints each trial's block with the highest score."""
    import pandas as pd  # Slow to import.

    from atrpp_jax.analysis import tables

    trials = [stored for stored in atrpp_jax.load(flags.workdir) if stored.evaluation]
    if not trials:
        raise bad_value("workdir", flags.workdir, "no trial there has ended; finish its run")
    sizes = [_cells_and_length(stored.trial.task) for stored in trials]
    cases = {size: draw_cases(*size, flags.count) for size in set(sizes)}
    parts = []
    with progress_bar("Splicing", len(trials), "trial") as advance:
        for stored, size in zip(trials, sizes, strict=True):
            scores = splice(atrpp_jax.load_model(stored.folder), cases[size])
            blocks = np.arange(len(scores["alone"]))
            shared = {**tables.identity(stored), "accuracy": stored.score("test")}
            parts.append(pd.DataFrame({**shared, "block": blocks, **scores}))
            advance(1)
    table = pd.concat(parts, ignore_index=True)
    path = storage.absolute(flags.workdir) / "gridworld.csv"
    storage.write_bytes(path, tables.to_csv(table).encode())
    say(f"Wrote {path}")
    best = table.loc[table.groupby("trial", sort=False)["detector_score"].idxmax()]
    shown = best.drop(columns=["trial", "model", "task"])
    print(shown.to_string(index=False, float_format="{:z.2f}".format))
    return 0


def _walk(word: np.ndarray, cells: int) -> list[int]:
    states = [0]
    for step in word:
        states.append(min(max(states[-1] + 2 * step - 1, 0), cells - 1))
    return states[1:]


def _deciding_suffix(word: np.ndarray, cells: int) -> int:
    """Where the shortest suffix starts that would span the grid without walls. 0 if none does."""
    back = np.cumsum([0, *(2 * word[::-1] - 1)])
    spans = np.maximum.accumulate(back) - np.minimum.accumulate(back) >= cells - 1
    return len(word) - int(spans.argmax()) if spans.any() else 0


def _cells_and_length(task: Any) -> tuple[int, int]:
    grid = task.name == "automata" and re.fullmatch(r"Grid(\d+)", task.automaton)
    if not grid or task.table or task.scratchpad or task.labels != "state":
        remedy = "give a workdir of a grid's states with no scratchpad, such as that of gridworld"
        raise bad_value("task.name", task.name, remedy)
    return int(grid[1]), task.length


def parser() -> Parser:
    """The command's arguments."""
    parser = Parser(prog="python -m experiments.gridworld", description=__doc__)
    parser.add_argument("workdir", metavar="DIR", help="the workdir of a run on Gridn")
    parser.add_argument(
        "--count", type=whole_number(1, 10**5), default=512, help="words (default: 512)"
    )
    return parser


if __name__ == "__main__":
    run_command(parser(), main)
