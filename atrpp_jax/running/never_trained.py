"""Finds the parts of a model that another setting needs, and that its training never reached.

A model can run with these, and its score is then low for a reason that is not its mixer's design.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import checkify

from atrpp_jax.models import costs
from atrpp_jax.models.backbone import Backbone
from atrpp_jax.running.trial import TrialRun
from atrpp_jax.tasks.built import BuiltTask


def never_trained(run: TrialRun, task: BuiltTask) -> Iterator[str]:
    """A warning for each such part that the task's `test` split needs."""
    if run.trial.is_circuit:
        return
    name, model, trained = run.trial.name, run.model, _tasks_trained_on(run)
    length = task.sequence_length("test")
    longest = max(form.sequence_length("train") for form in trained)

    positions = longest + model.config.shifted_positions
    if model.config.positions == "learned" and length > positions:
        yield f"{name} has learned positions, and was not trained on those past {positions:,}."

    hops = set(task.scored_hops).difference(*(form.scored_hops for form in trained))
    if hops and not task.config.source:
        yield (
            f"{name} was not trained on queries of {min(hops)} hop(s), so it may not know the "
            "token that asks for them."
        )

    is_longer = model.own_mixers and length > longest
    if is_longer and _overruns_an_array(model, length) and not _overruns_an_array(model, longest):
        yield (
            f"{name} indexes past the end of an array on rows of {length:,} tokens, and JAX then "
            "gives it the last entry or NaN; lengthen any table of positions in your mixer."
        )


def _tasks_trained_on(run: TrialRun) -> list[BuiltTask]:
    """The task itself, or else the rungs of its ladder that training reached."""
    spent = run.record.get("training", {}).get("rungs", ())
    rungs = zip(run.task.rung_tasks, spent, strict=False)  # An unfinished trial has spent none.
    return [rung for rung, work in rungs if work["steps"]] or [*run.task.rung_tasks] or [run.task]


@lru_cache(maxsize=256)
def _overruns_an_array(model: Backbone, length: int) -> bool:
    """NumPy and PyTorch raise an error there, and JAX does not."""

    def first_error() -> Any:
        shapes = costs.parameter_shapes(model)
        params = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
        checked = checkify.checkify(model.apply, checkify.index_checks)
        return checked({"params": params}, jnp.zeros((1, length), jnp.int32))[0]

    try:
        return jax.jit(first_error)().get() is not None
    except (NotImplementedError, TypeError, ValueError):  # It cannot look inside every loop.
        return False
