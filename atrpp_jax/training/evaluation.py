"""Accuracy and log-loss, raw and calibrated, on each split and beside the floor."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from atrpp_jax.tasks.built import BuiltLadder, BuiltTask
from atrpp_jax.tasks.config import EvalConfig
from atrpp_jax.tasks.examples import Example, Subset, best_constant_guess, concatenate, select
from atrpp_jax.training.weak_positions import weak_positions

_FILE_ROWS_PER_PAGE = 1024
_LOGITS_PER_PAGE = 2**22
_TOKENS_KEPT = 2**19
_LOG_TEMPERATURE_RANGE = (-4.0, 4.0)

Logits = Float[np.ndarray, "batch outputs answers"]
# All that evaluation knows of a model: from tokens, and the positions of the answers, to logits.
Predict = Callable[[Int[Any, "batch time"], Int[Any, "batch outputs"]], Logits]
# Gives the first examples of a split in batches, from a seed and a count.
Batches = Callable[[str, int, int], Iterable[Example]]
# Says of each example of a batch whether training has met it.
Seen = Callable[[Example], Bool[np.ndarray, " batch"]]


def log_losses(
    logits: Logits, targets: Int[Any, "batch outputs"]
) -> Float[np.ndarray, "batch outputs"]:
    """In nats."""
    return _log_sum(logits) - np.take_along_axis(logits, targets[..., None], -1)[..., 0]


def fit_temperature(logits: Logits, examples: Example) -> float:
    """The temperature with the least log-loss.

    As in Platt scaling, the targets allow for one error more than was seen. Otherwise a model with
    no error would be given a temperature of 0, and an infinite loss on its first mistake elsewhere.
    """
    from scipy import optimize

    scored = np.asarray(examples.scored)
    logits, targets = logits[scored], np.asarray(examples.targets)[scored]
    if not len(targets):
        return 1.0
    doubt, right = 1 / (len(targets) + 2), logits[np.arange(len(targets)), targets]
    wanted = ((1 - doubt) * right + doubt * logits.mean(-1)).mean()

    def loss(log_temperature: float) -> float:
        scale = np.exp(-log_temperature)
        return float(_log_sum(scale * logits).mean() - scale * wanted)

    best = optimize.minimize_scalar(loss, bounds=_LOG_TEMPERATURE_RANGE, method="bounded")
    return float(np.exp(best.x))


def evaluate(
    task: BuiltTask,
    predict: Predict,
    config: EvalConfig,
    batches: Batches | None = None,
    on_progress: Callable[[int], object] = lambda examples: None,
    seen: Seen | None = None,
) -> dict[str, Any]:
    """One row for each split, and a breakdown. The temperature is fitted on `validation` alone."""
    floors = {split: task.floor(split) for split in task.splits}
    if config.file:
        floors["file"] = best_constant_guess(task.read_file(config.file))

    calibration = next(_pages(task, "validation", config, batches))
    temperature = fit_temperature(predict(calibration.tokens, calibration.positions), calibration)
    splits, breakdown, logits_of = [], [], _with_progress(predict, on_progress)
    for split, floor in floors.items():
        pages = _pages(task, split, config, batches)
        whole, parts = score_split(task, split, floor, pages, logits_of, temperature, seen)
        splits.append(whole)
        breakdown += parts
    return {"temperature": temperature, "splits": splits, "breakdown": breakdown}


def evaluated_examples(
    task: BuiltTask, config: EvalConfig, batches: Batches | None = None
) -> Iterator[Example]:
    """All that `evaluate` and `evaluate_rungs` score."""
    for split in (*task.splits, *(["file"] if config.file else [])):
        yield from _pages(task, split, config, batches)
    for rung in task.rung_tasks:
        yield from _pages(rung, "test", config, None)


def score_split(
    task: BuiltTask,
    split: str,
    split_floor: float,
    pages: Iterable[Example],
    logits_of: Callable[[Example], Logits],
    temperature: float = 1.0,
    seen: Seen | None = None,
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The split's row, and its rows of the breakdown.

    If training has met some examples, the row's `unseen` has the figures of the others, which are
    those that decide whether the split is solved.
    """
    every, unseen = _Tally(split, split_floor), _Tally(split, split_floor)
    for page in pages:
        scores, subsets = _scores(logits_of(page), page, temperature), [*task.subsets(page, split)]
        every.add(page, scores, subsets, rows=np.ones(len(page.tokens), bool))
        if seen:
            unseen.add(page, scores, subsets, rows=~seen(page))
    whole = every.whole()
    if seen:
        whole["seen_share"] = 1 - unseen.rows / every.rows
    if whole.get("seen_share"):
        # Training meets the likeliest examples first, so one answer may dominate the rest.
        floor = max(split_floor, unseen.best_constant_guess)
        whole["unseen"] = {**unseen.whole(), "floor": floor, "parts": _deciding(unseen.parts())}
    return whole, every.parts()


def evaluate_rungs(
    ladder: BuiltLadder,
    predict: Predict,
    config: EvalConfig,
    on_progress: Callable[[int], object] = lambda examples: None,
    seen: Seen | None = None,
) -> list[dict[str, Any]]:
    """One row for each rung, on that rung's own test examples."""
    rows, logits_of = [], _with_progress(predict, on_progress)
    for level, task in ladder.rungs:
        pages = _pages(task, "test", config, None)
        whole, parts = score_split(task, "test", task.floor("test"), pages, logits_of, seen=seen)
        answers = _deciding(parts)
        rows.append({"level": level, **whole, "calibrated_log_loss": None, "answers": answers})
    return rows


def validate(task: BuiltTask, predict: Predict, seed: int, count: int) -> dict[str, float]:
    """The figures of a learning curve."""
    totals: Any = 0
    for page in _paged(_kept_batches(task, "validation", seed, count), task.num_answers):
        scores = _scores(predict(page.tokens, page.positions), page, temperature=1.0)
        totals += _added(scores, page.scored, floor=0)
    figures = _figures(totals)
    return {"validation_accuracy": figures["accuracy"], "validation_log_loss": figures["log_loss"]}


class _Tally:
    """Sums over some examples of a split: in all, by subset, by position and by answer."""

    def __init__(self, split: str, floor: float) -> None:
        self.rows, self._split, self._floor = 0, split, floor
        self._sums: dict[tuple[str, str], Any] = collections.defaultdict(lambda: np.zeros(5))
        self._by_position: Any = 0  # Answers and errors.
        self._by_answer: collections.Counter[int] = collections.Counter()

    def add(
        self, page: Example, scores: np.ndarray, subsets: list[Subset], rows: Bool[Any, " batch"]
    ) -> None:
        """Counts those rows of the page."""
        self.rows += int(rows.sum())
        scored = np.asarray(page.scored) & rows[:, None]
        for group, value, members, floor in (Subset("", "", scored, self._floor), *subsets):
            self._sums[group, value] += _added(scores, members & rows[:, None], floor)
        positions, time = np.asarray(page.positions)[scored], page.tokens.shape[1]
        self._by_position += np.array(
            [np.bincount(positions, weights, time) for weights in (None, scores[0][scored])]
        )
        answers, counts = np.unique(np.asarray(page.targets)[scored], return_counts=True)
        self._by_answer.update(dict(zip(answers.tolist(), counts.tolist(), strict=True)))

    @property
    def best_constant_guess(self) -> float:
        """The share of the commonest answer."""
        return max(self._by_answer.values(), default=0) / max(self._by_answer.total(), 1)

    def whole(self) -> dict[str, Any]:
        """The figures of all its answers."""
        figures = {"split": self._split, **_figures(self._sums["", ""]), "floor": self._floor}
        return {**figures, "weak_positions": weak_positions(*self._by_position)}

    def parts(self) -> list[dict[str, Any]]:
        """Those of each subset that has any."""
        return [
            {"split": self._split, "group": group, "value": value, **_figures(totals)}
            for (group, value), totals in self._sums.items()
            if group and totals[0]
        ]


def _deciding(parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The rows of a breakdown that `solved` reads."""
    return [part for part in parts if part["group"] in ("answer", "hops")]


def _with_progress(
    predict: Predict, on_progress: Callable[[int], object]
) -> Callable[[Example], Logits]:
    def logits_of(page: Example) -> Logits:
        logits = predict(page.tokens, page.positions)
        on_progress(len(page.tokens))
        return logits

    return logits_of


def _pages(
    task: BuiltTask, split: str, config: EvalConfig, stored: Batches | None
) -> Iterator[Example]:
    """The split's examples, in pieces whose logits fit in memory."""
    if split == "file":
        rows = task.read_file(config.file)
        starts = range(0, len(rows.tokens), _FILE_ROWS_PER_PAGE)
        return (select(rows, slice(start, start + _FILE_ROWS_PER_PAGE)) for start in starts)
    count = task.evaluation_count(split, config)
    is_small = count * task.sequence_length(split) <= _TOKENS_KEPT
    batches = stored or (partial(_kept_batches, task) if is_small else task.batches)
    return _paged(batches(split, config.seed, count), task.num_answers)


@lru_cache(maxsize=16)  # Every trial of a sweep meets the same examples.
def _kept_batches(task: BuiltTask, split: str, seed: int, count: int) -> list[Example]:
    return list(task.batches(split, seed, count))


def _paged(batches: Iterable[Example], answers: int) -> Iterator[Example]:
    remaining = iter(batches)
    for first in remaining:
        more = max(0, _LOGITS_PER_PAGE // (first.targets.size * answers) - 1)
        yield concatenate([first, *itertools.islice(remaining, more)])


def _log_sum(logits: np.ndarray) -> np.ndarray:
    top = logits.max(-1)
    return top + np.log(np.exp(logits - top[..., None]).sum(-1))


def _scores(
    logits: Logits, examples: Example, temperature: float
) -> Float[np.ndarray, "3 batch outputs"]:
    targets = np.asarray(examples.targets)
    wrong = (logits.argmax(-1) != targets) | ~np.isfinite(logits).all(-1)
    with np.errstate(invalid="ignore"):
        return np.stack(
            [wrong, log_losses(logits, targets), log_losses(logits / temperature, targets)]
        )


def _added(scores: np.ndarray, members: Bool[Any, "batch outputs"], floor: float) -> np.ndarray:
    count = members.sum()
    return np.array([count, *scores[:, members].sum(-1), count * floor])


def _figures(totals: Float[np.ndarray, " 5"]) -> dict[str, Any]:
    count = totals[0]
    error_rate, log_loss, calibrated, floor = totals[1:] / (count or np.nan)
    return {
        "count": int(count),
        "errors": int(totals[1]),
        "accuracy": float(1 - error_rate),
        "log_loss": float(log_loss),
        "calibrated_log_loss": float(calibrated),
        "floor": round(float(floor), 12),
    }
