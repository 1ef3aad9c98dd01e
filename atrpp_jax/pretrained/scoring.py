"""The probability that a language model gives each answer, however many tokens that takes.

    log p(answer | prompt) = sum over the answer's tokens of log p(token | all tokens before it)

The answers are then compared with each other alone, as they are in a model that we train.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int

from atrpp_jax.errors import bad_value
from atrpp_jax.pretrained.prompts import Ids, Question


class Run(NamedTuple):
    """One sequence for the model to read, and the terms of the sums that it gives."""

    ids: Ids
    # For each term: its question and answer, and which token is predicted at which place.
    terms: Int[np.ndarray, "terms 4"]
    shape: tuple[int, int]  # The counts of all questions and answers.


def answer_scores(
    model: Any, questions: Sequence[Question]
) -> Float[np.ndarray, "questions answers"]:
    """Log-probabilities, up to a constant for each question."""
    return np.sum([scores_from(model, run)[0] for run in runs_for(questions)], axis=0)


def runs_for(questions: Sequence[Question]) -> list[Run]:
    """A causal model's run on a sequence covers all its prefixes, so only the longest are run."""
    inputs = sorted({ids[:-1] for question in questions for ids in question.answered})
    longest = [a for a, b in itertools.pairwise([*inputs, ()]) if b[: len(a)] != a]
    terms: dict[Ids, list[tuple[int, int, int, int]]] = {ids: [] for ids in longest}
    for number, question in enumerate(questions):
        for answer, ids in enumerate(question.answered):
            terms[longest[bisect.bisect_left(longest, ids[:-1])]] += [
                (number, answer, ids[place], place - 1)
                for place in range(question.shared, len(ids))
            ]
    shape = len(questions), len(questions[0].answered)
    return [Run(ids, np.array(of_run), shape) for ids, of_run in terms.items()]


def scores_from(
    model: Any, run: Run, copies: int = 1
) -> Float[np.ndarray, "copies questions answers"]:
    """What the run adds to each score. A hook may set the copies apart."""
    numbers, answers, tokens, places = run.terms.T
    distinct, index = np.unique(places, return_inverse=True)
    logits = logits_at(model, torch.tensor([run.ids] * copies), distinct.tolist())
    found = logits.float().log_softmax(-1).cpu().numpy()[:, index, tokens]
    if not np.isfinite(found).all():
        remedy = "its outputs are NaN or infinite; check its weights and config.json"
        raise bad_value("model", model.name_or_path, remedy)
    scores = np.zeros((copies, *run.shape))
    for of_copy, values in zip(scores, found, strict=True):
        np.add.at(of_copy, (numbers, answers), values)
    return scores


@torch.inference_mode()
def logits_at(
    model: Any, rows: Int[torch.Tensor, "rows time"], places: Sequence[int]
) -> Float[torch.Tensor, "rows places vocabulary"]:
    """The model's outputs at those places, which are in order."""
    kept = torch.tensor(places, device=model.device)
    try:
        logits = model(rows.to(model.device), logits_to_keep=kept, use_cache=False).logits
    except (IndexError, RuntimeError, ValueError) as error:
        cause = first_line(error)
        remedy = (
            f"it fails on {rows.shape[1]} tokens ({cause}); try a shorter task or another model"
        )
        raise bad_value("model", model.name_or_path, remedy) from error
    # Not every architecture heeds `logits_to_keep`.
    return logits if logits.shape[1] == len(places) else logits[:, kept]


def first_line(error: Exception) -> str:
    """Of a library's message, to quote in one of ours."""
    return str(error).strip().partition("\n")[0][:200]
