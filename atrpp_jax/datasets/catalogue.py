"""Names data sets by all that shapes them, and finds them again. It does not import TFDS."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from etils import epath

from atrpp_jax import storage
from atrpp_jax.errors import bad_value
from atrpp_jax.tasks.config import TaskConfig
from atrpp_jax.tasks.registry import stored_task, task_class

# Raise this with any change to a sampler's output or to the features.
VERSION = "1.0.0"
RECIPE_FILE = "recipe.json"  # Written last, so a folder that has it is whole.
TRAIN_EXAMPLES = 100_000
REBUILD = "restore it, or remove the data set's folder and build it again"


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that decides the rows of a data set."""

    task: TaskConfig
    seed: int
    counts: tuple[tuple[str, int], ...]  # Examples in each split.
    stored_as: str = ""  # The name that it was found under.

    @property
    def values(self) -> dict[str, Any]:
        """As its file stores it."""
        return {
            "task": self.task.as_dict(),
            "seed": self.seed,
            "counts": dict(self.counts),
        }

    @property
    def family(self) -> str:
        """The name of its TFDS builder."""
        return task_class(self.task.name).data_set_family or self.task.name

    @property
    def name(self) -> str:
        """The name of its TFDS config."""
        return self.stored_as or f"{self.task.name}_{storage.fingerprint(self.values)}"

    @property
    def training_name(self) -> str:
        """Covers the training rows alone, so that more evaluation rows make no new trial."""
        return f"{VERSION}/seed{self.seed}/{dict(self.counts)['train']}"

    @property
    def path(self) -> str:
        """Within a `data_dir`, as TFDS lays it out."""
        return f"{self.family}/{self.name}/{VERSION}"


def find_data_set(data_dir: str, task: TaskConfig, seed: int, least: Mapping[str, int]) -> Recipe:
    """A data set with at least that many rows in each split."""
    family = storage.absolute(data_dir) / Recipe(task, seed, ()).family
    fitting = []
    for folder in storage.list_folder(family):
        if storage.exists(folder / VERSION / RECIPE_FILE):
            stored = read_recipe(folder / VERSION)
            same = stored["task"]["name"] == task.name and stored["seed"] == seed
            enough = all(stored["counts"].get(split, 0) >= count for split, count in least.items())
            if same and enough and stored_task(stored["task"]) == task:
                fitting.append(Recipe(task, seed, tuple(stored["counts"].items()), folder.name))
    if len({recipe.training_name for recipe in fitting}) > 1:
        remedy = "its data sets for this task differ in their training rows; keep one there"
        raise bad_value("train.data_dir", data_dir, remedy)
    if not fitting:
        remedy = (
            "no data set there has this task, eval.seed and eval.examples; "
            "run `atrpp data build` with this config"
        )
        raise bad_value("train.data_dir", data_dir, remedy)
    return fitting[0]


def read_recipe(folder: epath.Path) -> dict[str, Any]:
    """The task, the seed and the counts, and from format 2 on the checksums of its files."""
    recipe = storage.read_record(folder / RECIPE_FILE)
    if missing := {"task", "seed", "counts"} - recipe.keys():
        raise storage.DamageError(folder / RECIPE_FILE, f"it lacks {min(missing)}", REBUILD)
    return recipe
