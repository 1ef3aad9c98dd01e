"""Scores answers that an outside model gave to the rows of `atrpp data sample`."""

from __future__ import annotations

import collections
import dataclasses
import json
import reprlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from etils import epath

from atrpp_jax import storage
from atrpp_jax.errors import bad_value
from atrpp_jax.running.outside import OutsideTrial, check_workdir
from atrpp_jax.running.prediction_files import Answers, Line, read_lines
from atrpp_jax.running.resolve.trials import Trial
from atrpp_jax.tasks.built import BuiltTask
from atrpp_jax.tasks.examples import Example
from atrpp_jax.tasks.registry import make_task
from atrpp_jax.training.evaluation import score_split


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
        _check_count(lines, path)
        split = _split_of(task, lines, seed, path)
        _check_targets(task, split, lines, seed)
        if by_split.setdefault(split, lines) is not lines:
            raise bad_value("predictions", path, f"another file has {split}; give one for each")
    if "test" not in by_split:
        raise bad_value("predictions", list(paths), "none has rows of test; add such a file")

    evaluation: dict[str, Any] = {"temperature": None, "splits": [], "breakdown": []}
    cautions: list[str] = []
    for split in (split for split in task.splits if split in by_split):
        whole, parts, unknown = _scores(task, split, by_split[split], seed)
        evaluation["splits"].append(whole)
        evaluation["breakdown"] += parts
        cautions += _of_unknown_answers(task, whole, unknown)
        cautions += _of_few_rows(split, by_split[split], task.evaluation_count(split, trial.eval))
    for caution in cautions:
        warnings.warn(caution, stacklevel=1)

    counted = dataclasses.replace(trial.eval, seed=seed, examples=max(2, len(by_split["test"])))
    contents = json.dumps(
        {split: sorted(map(repr, rows)) for split, rows in sorted(by_split.items())}
    )
    origin = {"predictions": storage.checksum(contents.encode())[:12]}
    like = dataclasses.replace(trial, eval=counted)
    OutsideTrial(workdir, like, name, "", origin).store(evaluation, cautions=cautions)


def named_rows(task: BuiltTask, rows: Example) -> Iterator[tuple[tuple[str, ...], Answers]]:
    """Each row's tokens and its target at each token, as `atrpp data sample` prints them."""
    for tokens, length, positions, targets, supervised in zip(*rows[:5], strict=True):
        names = map(task.token_name, targets[supervised].tolist())
        answers = dict(zip(positions[supervised].tolist(), names, strict=True))
        yield (
            tuple(map(task.token_name, tokens[:length].tolist())),
            tuple(map(answers.get, range(length))),
        )


def _check_count(lines: Sequence[Line], path: str) -> None:
    """A file that was cut short still holds a split's first rows, so each row says how many."""
    for line in lines:
        if line.count not in (None, len(lines)):
            remedy = (
                f"it has {len(lines)} rows, and data sample printed {line.count}; answer each "
                "once, or sample again with another --count"
            )
            raise bad_value("predictions", path, remedy)


def _split_of(task: BuiltTask, lines: Sequence[Line], seed: int, path: str) -> str:
    """Leaving out the hard rows would raise a score, so a file must have all of the first ones."""
    given = collections.Counter(line.tokens for line in lines)
    for split in task.splits:
        left = given.copy()
        for rows in task.plain_batches(split, seed, len(lines)):
            left.subtract(tokens for tokens, _ in named_rows(task, rows))
            if min(left.values()) < 0:
                break
        else:
            return split
    remedy = (
        f"its rows are not the first {len(lines)} of any split; keep every row of data sample, and "
        "use the same --config and --seed"
    )
    raise bad_value("predictions", path, remedy)


def _check_targets(task: BuiltTask, split: str, lines: Sequence[Line], seed: int) -> None:
    """Two tasks can have the same tokens, and ask for other answers."""
    pages = task.plain_batches(split, seed, len(lines))
    ours = {row for rows in pages for row in named_rows(task, rows)}
    for line in lines:
        if line.targets is not None and (line.tokens, line.targets) not in ours:
            remedy = (
                'its "targets" are not this task\'s; leave them as they were, and use the --config '
                "that data sample had"
            )
            raise bad_value("predictions", line.place, remedy)


def _scores(
    task: BuiltTask, split: str, lines: Sequence[Line], seed: int
) -> tuple[Any, Any, list[str | None]]:
    """The split's row, its rows of the breakdown, and the predictions that are no answer."""
    waiting = collections.defaultdict(list)
    for line in sorted(lines, key=repr):
        waiting[line.tokens].append(line.predictions)
    number_of = {name.casefold(): n for n, name in enumerate(task.token_names(task.num_answers))}
    number_of |= {name: n for n, name in enumerate(task.token_names(task.num_answers))}
    unknown: list[str | None] = []

    def logits_of(rows: Example) -> np.ndarray:
        logits = np.zeros((*rows.targets.shape, task.num_answers))
        for row, (names, _) in enumerate(named_rows(task, rows)):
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
    for row in (whole, *parts):  # A bare answer has no probability.
        row.update(log_loss=None, calibrated_log_loss=None)
    return whole, parts, unknown


def _of_unknown_answers(
    task: BuiltTask, scores: Any, unknown: Sequence[str | None]
) -> Iterator[str]:
    if not unknown:
        return
    problem = f"{len(unknown)} of {scores['count']} on {scores['split']} are no answer of the task"
    if len(unknown) == scores["count"]:
        remedy = f"{problem}; put a name such as {task.token_name(0)!r} where each target is"
        raise bad_value("predictions", unknown[0], remedy)
    yield f"{problem}, such as {reprlib.repr(unknown[0])}; they count as errors."


def _of_few_rows(split: str, lines: Sequence[Line], usual: int) -> Iterator[str]:
    if len(lines) < usual and all(line.count is None for line in lines):
        yield (
            f"The file for {split} has {len(lines)} rows, where the config has {usual}, and may be "
            'cut short; keep the "sample_size" that data sample gives each row.'
        )
