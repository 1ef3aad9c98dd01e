"""The rows of each stage of a recipe, as a data set stores them."""

from __future__ import annotations

from collections.abc import Iterator

from atrpp_jax.datasets.catalogue import Recipe
from atrpp_jax.tasks import sampled
from atrpp_jax.tasks.config import TaskConfig
from atrpp_jax.tasks.examples import Example, key_batches
from atrpp_jax.tasks.registry import aids_of, make_task
from atrpp_jax.tasks.stages import HINT_LEVELS, Stage

_ROWS_TO_ONE_IN_PASSING = 4


def split_name(stage: Stage) -> str:
    """Rungs count from 1 here, and a task without a ladder has one.

    >>> split_name(Stage(0, 5)), split_name(Stage(2, 0))
    ('rung1_hints5', 'rung3')
    """
    return f"rung{stage.rung + 1}" + (f"_hints{stage.hint_level}" if stage.hint_level else "")


def recipe_of_stages(task: TaskConfig, hint_rate: float, seed: int, count: int) -> Recipe:
    """Training stays longest in its first stage and its last. The others get a quarter the rows."""
    first, *others = _stages(task, hint_rate)
    counts = dict.fromkeys([first, *others], max(1, count // _ROWS_TO_ONE_IN_PASSING))
    counts |= dict.fromkeys([first, *others[-1:]], count)
    return Recipe(task, seed, tuple(counts.items()), hint_rate=hint_rate)


def stage_batches(recipe: Recipe, split: str, count: int) -> Iterator[Example]:
    """What training would draw in that stage, from a stream of its own."""
    assert recipe.hint_rate is not None
    rung, level = _stages(recipe.task, recipe.hint_rate)[split]
    task = make_task(recipe.task)
    on_rung = task.rung_tasks[rung] if task.ladder else task
    hint_rate, aids = recipe.hint_rate * level / HINT_LEVELS, aids_of(recipe.task)
    hook = "sample_with_hints" if task.has_aids else "sample"
    for keys, used in key_batches(recipe.seed, f"stages/{split}", count):
        examples = on_rung.training_examples(keys, hint_rate, aids)
        yield sampled.fetch(on_rung.definition, examples, used, hook)


def _stages(task: TaskConfig, hint_rate: float) -> dict[str, Stage]:
    """By their splits' names, in order. No rung is passed until the hints have gone."""
    fading = [Stage(0, level) for level in range(HINT_LEVELS, 0, -1)] if hint_rate else []
    rungs = [Stage(rung, 0) for rung in range(len(make_task(task).rung_tasks) or 1)]
    return {split_name(stage): stage for stage in (*fading, *rungs)}
