"""Accuracy and log-loss, raw and calibrated, on each split and beside the floor."""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from atrpp_jax.models.backbone import Backbone, Params
from atrpp_jax.tasks.base import Example, Task
from atrpp_jax.training.config import EvalConfig

_TOKENS_PER_CALL = 4096
_LOG_TEMPERATURE_RANGE = (-4.0, 4.0)

Logits = Float[np.ndarray, "batch outputs answers"]


@lru_cache(maxsize=16)
def fixed_examples(task: Task, split: str, seed: int, count: int) -> Example:
    return task.examples(split, seed, count)


def predict(model: Backbone, params: Params, examples: Example) -> Logits:
    count, time = examples.tokens.shape
    size, params = max(1, _TOKENS_PER_CALL // time), jax.device_put(params)
    batches = []
    for start in range(0, count, size):
        rows = np.minimum(np.arange(start, start + size), count - 1)
        batches.append(_logits(model, params, examples.tokens[rows], examples.positions[rows]))
    return np.concatenate(batches)[:count].astype(np.float64)


def log_losses(
    logits: Logits, targets: Int[Any, "batch outputs"]
) -> Float[np.ndarray, "batch outputs"]:
    """In nats."""
    return (
        np.logaddexp.reduce(logits, -1) - np.take_along_axis(logits, targets[..., None], -1)[..., 0]
    )


def fit_temperature(logits: Logits, examples: Example) -> float:
    """The temperature with the least log-loss.

    As in Platt scaling, the targets allow for one error more than was seen. Otherwise a model with
    no error would be given a temperature of 0, and an infinite loss on its first mistake elsewhere.
    """
    from scipy import optimize

    scored = np.asarray(examples.scored)
    logits, targets = logits[scored], np.asarray(examples.targets)[scored]
    doubt = 1 / (len(targets) + 2)

    def loss(log_temperature: float) -> float:
        scaled = logits / np.exp(log_temperature)
        uniform = np.logaddexp.reduce(scaled, -1) - scaled.mean(-1)
        return float(((1 - doubt) * log_losses(scaled, targets) + doubt * uniform).mean())

    best = optimize.minimize_scalar(loss, bounds=_LOG_TEMPERATURE_RANGE, method="bounded")
    return float(np.exp(best.x))


def evaluate(task: Task, model: Backbone, params: Params, config: EvalConfig) -> dict[str, Any]:
    """One row for each split, and a breakdown. The temperature is fitted on `validation` alone."""
    examples = {
        split: fixed_examples(task, split, config.seed, config.examples) for split in task.splits
    }
    logits = {split: predict(model, params, examples[split]) for split in task.splits}
    temperature = fit_temperature(logits["validation"], examples["validation"])
    splits, breakdown = [], []
    for split in task.splits:
        score = partial(_score, logits[split], examples[split], temperature)
        splits.append({"split": split, **score(examples[split].scored), "floor": task.floor})
        breakdown += [
            {"split": split, "group": group, "value": value, **score(members), "floor": floor}
            for group, value, members, floor in task.subsets(examples[split], split)
            if members.any()
        ]
    return {"temperature": temperature, "splits": splits, "breakdown": breakdown}


def validate(
    task: Task, model: Backbone, params: Params, seed: int, count: int
) -> dict[str, float]:
    """The figures of a learning curve."""
    examples = fixed_examples(task, "validation", seed, count)
    score = _score(predict(model, params, examples), examples, 1.0, examples.scored)
    return {"validation_accuracy": score["accuracy"], "validation_log_loss": score["log_loss"]}


def _score(
    logits: Logits, examples: Example, temperature: float, members: Bool[Any, "batch outputs"]
) -> dict[str, Any]:
    logits, targets = logits[members], np.asarray(examples.targets)[members]
    if not len(targets):
        return {"count": 0, "errors": 0} | dict.fromkeys(
            ("accuracy", "log_loss", "calibrated_log_loss"), np.nan
        )
    errors = int((logits.argmax(-1) != targets).sum())
    return {
        "count": len(targets),
        "errors": errors,
        "accuracy": 1 - errors / len(targets),
        "log_loss": float(log_losses(logits, targets).mean()),
        "calibrated_log_loss": float(log_losses(logits / temperature, targets).mean()),
    }


@partial(jax.jit, static_argnums=0)
def _logits(model: Backbone, params: Params, tokens: Array, positions: Array) -> Any:
    with jax.default_matmul_precision("highest"):
        return model.apply({"params": params}, tokens, positions)
