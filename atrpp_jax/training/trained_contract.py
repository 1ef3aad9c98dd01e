"""Holds a user's mixer to its contract on the trained weights, and on the task's own examples.

The check before training cannot be enough. A gate that starts shut hides a look at the future, and
training will open it, since nothing lowers the loss faster. So this check reads the logits that are
about to be scored, at each length that they are scored on.
"""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from atrpp_jax.devices import COMPILE_MODEL
from atrpp_jax.errors import InputError
from atrpp_jax.models.backbone import Backbone, Params
from atrpp_jax.tasks.built import BuiltTask
from atrpp_jax.tasks.examples import DRAW_SIZE, Example, select
from atrpp_jax.training.evaluation import Predict
from atrpp_jax.training.prediction import predictor

# Shares of the largest logit. Pieces are summed in another order, so they round differently.
_TOLERANCE, _TOLERANCE_OF_PIECES = 1e-4, 1e-3
_MOST_LOGITS = 2**23
_ROWS_IN_PIECES = 8


class BreachError(InputError):
    """The trained model's figures would not mean what they say."""


def check_trained(task: BuiltTask, model: Backbone, params: Params) -> None:
    """Raises a BreachError. Tests hold the shipped mixers to the contract on any weights."""
    if not model.own_mixers:
        return
    predict = predictor(model, params)
    scored = [(task, split) for split in task.splits] + [(rung, "test") for rung in task.rung_tasks]
    leaks = (_leak(predict, _some_examples(*where)) for where in scored)
    problem = next(filter(None, leaks), "")
    if problem := problem or _fault_of_carry(model, params, _some_examples(task, "test")):
        names = " or ".join(model.own_mixers)
        raise BreachError(f"with its trained weights, {names} {problem}")


def _some_examples(task: BuiltTask, split: str) -> Example:
    examples = task.examples(split, 0, DRAW_SIZE)
    logits_per_row = examples.targets.shape[1] * task.num_answers
    return select(examples, slice(max(8, _MOST_LOGITS // logits_per_row)))


def _leak(predict: Predict, examples: Example) -> str:
    """Changes tokens that an output must not depend on: the other rows, and then its future."""
    tokens, (rows, time) = examples.tokens, examples.tokens.shape
    other, is_even = np.roll(tokens, 1, 0), np.arange(rows)[:, None] % 2 == 0

    # Each row is kept up to one position: an answer's in half of them, and any in the rest.
    random = np.random.RandomState(0)
    answer = (random.rand(*examples.scored.shape) * examples.scored).argmax(-1, keepdims=True)
    positions = np.asarray(examples.positions)
    at_answer = np.take_along_axis(positions, answer, -1)
    last_kept = np.where(is_even, at_answer, random.randint(examples.length)[:, None])
    if positions.shape != tokens.shape:  # Logits are read at some positions: those up to the cut.
        positions = np.maximum(last_kept - np.arange(positions.shape[1]), 0).astype(np.int32)

    logits = predict(tokens, positions)
    with_other_rows = predict(np.where(is_even, tokens, other), positions)
    if (_moved(logits, with_other_rows, _TOLERANCE) & is_even).any():
        return "mixes the rows of a batch; treat each alone"
    with_other_future = predict(np.where(np.arange(time) <= last_kept, tokens, other), positions)
    if (_moved(logits, with_other_future, _TOLERANCE) & (positions <= last_kept)).any():
        return "is not causal: later tokens change earlier outputs; mask the future with -inf"
    return ""


def _fault_of_carry(model: Backbone, params: Params, examples: Example) -> str:
    with jax.default_matmul_precision("highest"):
        whole, in_pieces = _whole_and_in_pieces(model, params, examples.tokens[:_ROWS_IN_PIECES])
    moved = _moved(np.asarray(whole), np.asarray(in_pieces), _TOLERANCE_OF_PIECES)
    # Rounding can flip a hard gate in one row, but hardly at one position of two rows.
    if moved.sum(0).max() < 2:
        return ""
    return (
        "breaks the carry contract: a row that is fed in pieces gives other outputs than the "
        "whole; keep all that it needs of the past in the carry"
    )


@partial(jax.jit, static_argnums=0, compiler_options=COMPILE_MODEL)
def _whole_and_in_pieces(
    model: Backbone, params: Params, tokens: Int[Array, "rows time"]
) -> tuple[Any, Any]:
    stream: Any = partial(model.apply, {"params": params}, method="stream")
    middle, pieces, carry = tokens.shape[1] // 2, [], None
    for start, end in itertools.pairwise(sorted({0, middle, middle + 1, tokens.shape[1]})):
        logits, carry = stream(tokens[:, start:end], carry)
        pieces.append(logits)
    return stream(tokens)[0], jnp.concatenate(pieces, 1)


def _moved(
    logits: Float[np.ndarray, "rows outputs answers"], others: np.ndarray, tolerance: float
) -> Bool[np.ndarray, "rows outputs"]:
    """A logit that is not finite is scored as an error, so it gains nothing and is let pass."""
    with np.errstate(invalid="ignore"):
        largest = np.max(abs(logits), initial=0, where=np.isfinite(logits))
        return (abs(others - logits) > tolerance * largest).any(-1)
