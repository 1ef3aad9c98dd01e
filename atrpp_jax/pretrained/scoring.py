"""The probability that a language model gives each answer, however many tokens that takes.

    log p(answer | prompt) = sum over the answer's tokens of log p(token | all tokens before it)

The answers are then compared with each other alone, as they are in a model that we train.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float

from atrpp_jax.pretrained.prompts import Ids, Question


def answer_scores(
    model: Any, questions: Sequence[Question], copies: int = 1
) -> Float[np.ndarray, "copies questions answers"]:
    """Log-probabilities, up to a constant for each question. A hook may set the copies apart.

    A causal model's run on a sequence covers all its prefixes, so only the longest ones are run.
    """
    inputs = sorted({ids[:-1] for question in questions for ids in question.answered})
    runs = [a for a, b in itertools.pairwise([*inputs, ()]) if b[: len(a)] != a]
    # For each run: which question and answer it serves, at which position, and with which token.
    wanted: dict[Ids, list[tuple[int, int, int, int]]] = {run: [] for run in runs}
    for number, question in enumerate(questions):
        for answer, ids in enumerate(question.answered):
            run = runs[bisect.bisect_left(runs, ids[:-1])]
            wanted[run] += [
                (number, answer, place - 1, ids[place])
                for place in range(question.shared, len(ids))
            ]

    scores = np.zeros((copies, len(questions), len(questions[0].answered)))
    for run, entries in wanted.items():
        numbers, answers, places, tokens = np.array(entries).T
        distinct, index = np.unique(places, return_inverse=True)
        found = _log_probabilities(model, run, distinct, copies)[:, index, tokens]
        for of_copy, values in zip(scores, found, strict=True):
            np.add.at(of_copy, (numbers, answers), values)
    return scores


@torch.inference_mode()
def _log_probabilities(
    model: Any, ids: Ids, places: np.ndarray, copies: int
) -> Float[np.ndarray, "copies places vocabulary"]:
    rows = torch.tensor([ids] * copies, device=model.device)
    kept = torch.tensor(places, device=model.device)
    logits = model(rows, logits_to_keep=kept, use_cache=False).logits
    if logits.shape[1] != len(places):  # Not every architecture heeds `logits_to_keep`.
        logits = logits[:, kept]
    return logits.float().log_softmax(-1).cpu().numpy()
