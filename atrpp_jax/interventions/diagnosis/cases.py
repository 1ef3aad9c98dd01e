"""The answers that repairs are tried on: some that the model gets wrong, and some right."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from atrpp_jax.tasks.algorithm import Needed
from atrpp_jax.tasks.built import BuiltTask
from atrpp_jax.tasks.config import EvalConfig
from atrpp_jax.tasks.examples import DRAW_SIZE, concatenate, select
from atrpp_jax.training.evaluation import Predict

FEWEST_ERRORS = 16
_CASES_OF_EACH_KIND = 256
_MOST_TOKENS_SEARCHED = 2**19


class Case(NamedTuple):
    """One answer of one example."""

    tokens: Int[np.ndarray, " time"]
    position: int
    needed: Needed | None  # With only the records that end before the query.
    decoy: int | None  # A record that would give another answer.


class Cases(NamedTuple):
    """Wrong answers come first. Each stands for `weight` of the split's answers."""

    each: list[Case]
    right: Int[np.ndarray, " cases"]
    given: Int[np.ndarray, " cases"]  # What the model answers.
    decoy: Int[np.ndarray, " cases"]  # What reading the decoy would give, or -2.
    weight: np.ndarray

    @property
    def is_wrong(self) -> Bool[np.ndarray, " cases"]:
        """Before any repair."""
        return self.given != self.right


def draw_cases(task: BuiltTask, split: str, predict: Predict, config: EvalConfig) -> Cases:
    """From the split's first examples, which are read until they hold enough errors."""
    most = max(DRAW_SIZE, _MOST_TOKENS_SEARCHED // task.sequence_length(split))
    batches, answers, errors = [], [], 0
    for batch in task.batches(split, config.seed, min(most, task.evaluation_count(split, config))):
        logits = predict(batch.tokens, batch.positions)
        batches.append(batch)
        answers.append(np.where(np.isfinite(logits).all(-1), logits.argmax(-1), -1))
        errors += int((batch.scored & (answers[-1] != batch.targets)).sum())
        if errors >= _CASES_OF_EACH_KIND:
            break
    examples, given = concatenate(batches), np.concatenate(answers)

    random, chosen, weights = np.random.RandomState(config.seed), [], []
    for is_of_kind in (given != examples.targets, given == examples.targets):
        found = np.argwhere(examples.scored & is_of_kind)
        some = random.permutation(found)[:_CASES_OF_EACH_KIND]
        chosen.append(some)
        weights += [len(found) / max(len(some), 1)] * len(some)
    row, number = np.concatenate(chosen).T
    right, positions = examples.targets[row, number], examples.positions[row, number].tolist()

    each, decoy_answers = [], []
    for index, position, answer in zip(row, positions, right, strict=True):
        example = select(examples, index)
        needed = task.needed_records(example, position)
        needed = needed and _before_the_query(needed, position)
        decoys = {} if needed is None else needed.decoys
        rivals = [record for record, value in decoys.items() if value != answer]
        rivals = [record for record in rivals if needed and record not in needed.path]
        decoy = int(random.choice(rivals)) if rivals else None
        each.append(Case(np.asarray(example.tokens), position, needed, decoy))
        decoy_answers.append(-2 if decoy is None else decoys[decoy])
    return Cases(each, right, given[row, number], np.array(decoy_answers), np.array(weights))


def _before_the_query(needed: Needed, position: int) -> Needed | None:
    """None if the path does not end before it."""
    records = np.where(np.isin(needed.records, needed.records[position:]), -1, needed.records)
    kept = set(records.tolist())
    decoys = {int(record): value for record, value in needed.decoys.items() if record in kept}
    return needed._replace(records=records, decoys=decoys) if kept >= set(needed.path) else None
