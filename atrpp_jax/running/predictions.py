"""Scores answers that an outside model gave to the rows of `atrpp data sample`."""

from __future__ import annotations

import collections
import dataclasses
import json
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from atrpp_jax import storage
from atrpp_jax.config.trials import Trial
from atrpp_jax.errors import bad_value
from atrpp_jax.running.outside import OutsideTrial, check_workdir
from atrpp_jax.tasks.base import Task
from atrpp_jax.tasks.examples import Example
from atrpp_jax.tasks.registry import make_task
from atrpp_jax.training.evaluation import score_split


class Line(NamedTuple):
    """One row of a file. Both have an entry for each token."""

    tokens: tuple[str, ...]
    predictions: tuple[str | None, ...]


def score_files(
    trial: Trial, paths: Sequence[str], name: str, seed: int, workdir: epath.Path
) -> None:
    """Stores one trial. Each file answers the first rows of one split, in any order."""
    task = make_task(trial.task)
    if task.feeds_back:
        remedy = "its rows show the true states, where our models read their own; turn it off"
        raise bad_value("task.scratchpad", True, remedy)
    check_workdir(workdir, [trial])
    by_split: dict[str, list[Line]] = {}
    for path in paths:
        lines = read_lines(path)
        split = _split_of(task, lines, seed, path)
        if by_split.setdefault(split, lines) is not lines:
            raise bad_value("predictions", path, f"another file has {split}; give one for each")
    if "test" not in by_split:
        raise bad_value("predictions", list(paths), "none has rows of test; add such a file")

    evaluation: dict[str, Any] = {"temperature": None, "splits": [], "breakdown": []}
    for split in (split for split in task.splits if split in by_split):
        whole, parts = _scores(task, split, by_split[split], seed)
        evaluation["splits"].append(whole)
        evaluation["breakdown"] += parts
    counted = dataclasses.replace(trial.eval, seed=seed, examples=max(2, len(by_split["test"])))
    contents = json.dumps(
        {split: sorted(map(repr, rows)) for split, rows in sorted(by_split.items())}
    )
    origin = {"predictions": storage.checksum(contents.encode())[:12]}
    like = dataclasses.replace(trial, eval=counted)
    OutsideTrial(workdir, like, name, "", origin).store(evaluation)


def read_lines(path: str) -> list[Line]:
    """JSON Lines, each with `tokens` and `predictions`."""
    lines = []
    for number, text in enumerate(storage.read_users_text("predictions", path).splitlines(), 1):
        if text.strip():
            lines.append(_parsed(text, f"{path}, line {number}"))
    if not lines:
        raise bad_value("predictions", path, "it is empty; add predictions to rows of data sample")
    return lines


def _parsed(text: str, place: str) -> Line:
    try:
        row = json.loads(text)
        tokens, predictions = row["tokens"], row["predictions"]
    except (ValueError, KeyError, TypeError):
        remedy = 'give one JSON object a line, with "tokens" and "predictions"'
        raise bad_value("predictions", place, remedy) from None
    are_lists = isinstance(tokens, list) and isinstance(predictions, list)
    if not are_lists or len(tokens) != len(predictions):
        remedy = 'give a list with an answer or null for each token, as "targets" is'
        raise bad_value("predictions", place, remedy)
    answers = (None if answer is None else str(answer).strip() for answer in predictions)
    return Line(tuple(map(str, tokens)), tuple(answers))


def _names(task: Task, rows: Example) -> list[tuple[str, ...]]:
    return [
        tuple(map(task.token_name, tokens[:length].tolist()))
        for tokens, length in zip(rows.tokens, rows.length, strict=True)
    ]


def _split_of(task: Task, lines: Sequence[Line], seed: int, path: str) -> str:
    """Leaving out the hard rows would raise a score, so a file must have all of the first ones."""
    given = collections.Counter(line.tokens for line in lines)
    for split in task.splits:
        left = given.copy()
        for rows in task.plain_batches(split, seed, len(lines)):
            left.subtract(_names(task, rows))
            if min(left.values()) < 0:
                break
        else:
            return split
    remedy = (
        f"its rows are not the first {len(lines)} of any split; keep every row of data sample, and "
        "use the same --config and --seed"
    )
    raise bad_value("predictions", path, remedy)


def _scores(task: Task, split: str, lines: Sequence[Line], seed: int) -> tuple[Any, Any]:
    waiting = collections.defaultdict(list)
    for line in sorted(lines, key=repr):
        waiting[line.tokens].append(line.predictions)
    number_of = {name.casefold(): n for n, name in enumerate(task.token_names(task.num_answers))}
    number_of |= {name: n for n, name in enumerate(task.token_names(task.num_answers))}
    unknown: list[str | None] = []

    def logits_of(rows: Example) -> np.ndarray:
        logits = np.zeros((*rows.targets.shape, task.num_answers))
        for row, names in enumerate(_names(task, rows)):
            answers = waiting[names].pop()
            for output in np.flatnonzero(rows.scored[row]):
                answer = answers[rows.positions[row, output]]
                text = answer or ""
                number = number_of.get(text, number_of.get(text.casefold()))
                if number is None:
                    unknown.append(answer)
                    logits[row, output] = np.nan  # This counts as an error.
                else:
                    logits[row, output, number] = 1
        return logits

    pages = task.plain_batches(split, seed, len(lines))
    whole, parts = score_split(task, split, task.floor(split), pages, logits_of)
    if unknown:
        problem = f"{len(unknown)} of {whole['count']} on {split} are no answer of the task"
        if len(unknown) == whole["count"]:
            remedy = f"{problem}; put a name such as {task.token_name(0)!r} where each target is"
            raise bad_value("predictions", unknown[0], remedy)
        warnings.warn(f"{problem}, such as {unknown[0]!r}; they count as errors", stacklevel=1)
    for row in (whole, *parts):  # A bare answer has no probability.
        row.update(log_loss=None, calibrated_log_loss=None)
    return whole, parts
