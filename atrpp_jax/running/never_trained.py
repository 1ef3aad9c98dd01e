"""Finds the parts of a model that another setting needs, and that its training never reached.

A model can run with these, and its score is then low for a reason that is not its mixer's design.
"""

from __future__ import annotations

from collections.abc import Iterator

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


def _tasks_trained_on(run: TrialRun) -> list[BuiltTask]:
    """The task itself, or else the rungs of its ladder that training reached."""
    spent = run.record.get("training", {}).get("rungs", ())
    rungs = zip(run.task.rung_tasks, spent, strict=False)  # An unfinished trial has spent none.
    return [rung for rung, work in rungs if work["steps"]] or [*run.task.rung_tasks] or [run.task]
