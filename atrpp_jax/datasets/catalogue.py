"""Names data sets by all that shapes them, and finds them again. It does not import TFDS."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from etils import epath

from atrpp_jax import storage
from atrpp_jax.errors import bad_value
from atrpp_jax.tasks.config import TaskConfig
from atrpp_jax.tasks.registry import aids_of, stored_task

# Raise this with any change to a sampler's output or to the features.
VERSION = "1.0.0"
RECIPE_FILE = "recipe.json"  # Written last, so a folder that has it is whole.
TRAIN_EXAMPLES = 100_000
REBUILD = "restore it, or remove the data set's folder and build it again"

_FAMILIES = {"pointer_chasing": "atrpp"}  # Tasks that share another's TFDS builder.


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
            "task": _without(self.task, aids_of(self.task)),
            "seed": self.seed,
            "counts": dict(self.counts),
        }

    @property
    def family(self) -> str:
        """The name of its TFDS builder."""
        return _FAMILIES.get(self.task.name, self.task.name)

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
    fitting = [
        recipe
        for recipe in stored_recipes(storage.absolute(data_dir), task, seed)
        if all(dict(recipe.counts).get(split, 0) >= count for split, count in least.items())
    ]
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


def stored_recipes(data_dir: epath.Path, task: TaskConfig, seed: int) -> Iterator[Recipe]:
    """The whole data sets of that task and seed. They are known by their files, not their names."""
    aids = aids_of(task)
    for folder in storage.list_folder(data_dir / Recipe(task, seed, ()).family):
        if not storage.exists(folder / VERSION / RECIPE_FILE):
            continue
        stored = read_recipe(folder / VERSION)
        is_alike = stored["task"]["name"] == task.name and stored["seed"] == seed
        if is_alike and _without(stored_task(stored["task"]), aids) == _without(task, aids):
            yield Recipe(task, seed, tuple(stored["counts"].items()), folder.name)


def _without(task: TaskConfig, aids: Collection[str]) -> dict[str, Any]:
    """The fields that shape stored rows."""
    return {name: value for name, value in task.as_dict().items() if name not in aids}


def read_recipe(folder: epath.Path) -> dict[str, Any]:
    """The task, the seed and the counts, and from format 2 on the checksums of its files."""
    recipe = storage.read_record(folder / RECIPE_FILE)
    if missing := {"task", "seed", "counts"} - recipe.keys():
        raise storage.DamageError(folder / RECIPE_FILE, f"it lacks {min(missing)}", REBUILD)
    return recipe
