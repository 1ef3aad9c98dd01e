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
    """All that decides the rows of a data set.

    One that has a `hint_rate`, even of 0, holds stages in place of the task's splits: training rows
    with the task's aids, for each rung and each level of hints.
    """

    task: TaskConfig
    seed: int
    counts: tuple[tuple[str, int], ...]  # Examples in each split.
    stored_as: str = ""  # The name that it was found under.
    hint_rate: float | None = None

    @property
    def values(self) -> dict[str, Any]:
        """As its file stores it."""
        values = {"task": self.fields_of(self.task), "seed": self.seed, "counts": dict(self.counts)}
        return values if self.hint_rate is None else {**values, "hint_rate": self.hint_rate}

    def fields_of(self, task: TaskConfig) -> dict[str, Any]:
        """Those that shape its rows. Aids shape stages alone."""
        left_out = aids_of(self.task) if self.hint_rate is None else ()
        return {name: value for name, value in task.as_dict().items() if name not in left_out}

    @property
    def family(self) -> str:
        """The name of its TFDS builder."""
        family = _FAMILIES.get(self.task.name, self.task.name)
        return family if self.hint_rate is None else f"{family}_stages"

    @property
    def name(self) -> str:
        """The name of its TFDS config."""
        return self.stored_as or f"{self.task.name}_{storage.fingerprint(self.values)}"

    @property
    def training_name(self) -> str:
        """Covers the training rows alone, so that more evaluation rows make no new trial."""
        if self.hint_rate is None:
            return f"{VERSION}/seed{self.seed}/{dict(self.counts)['train']}"
        stages = storage.fingerprint([self.hint_rate, aids_of(self.task), dict(self.counts)])
        return f"{VERSION}/seed{self.seed}/stages-{stages}"

    @property
    def path(self) -> str:
        """Within a `data_dir`, as TFDS lays it out."""
        return f"{self.family}/{self.name}/{VERSION}"


def find_data_set(data_dir: str, task: TaskConfig, seed: int, least: Mapping[str, int]) -> Recipe:
    """A data set with at least that many rows in each split."""
    fitting = [
        recipe
        for recipe in stored_recipes(storage.absolute(data_dir), Recipe(task, seed, ()))
        if all(dict(recipe.counts).get(split, 0) >= count for split, count in least.items())
    ]
    _check_one_choice(data_dir, fitting)
    if not fitting:
        remedy = (
            "no data set there has this task, eval.seed and eval.examples; "
            "run `atrpp data build` with this config"
        )
        raise bad_value("train.data_dir", data_dir, remedy)
    return fitting[0]


def find_stages(data_dir: str, like: Recipe) -> Recipe | None:
    """The data set with the stages of training on that task, with its aids and those hints."""
    fitting = list(stored_recipes(storage.absolute(data_dir), like))
    _check_one_choice(data_dir, fitting)
    return fitting[0] if fitting else None


def stages_with_any_aids(data_dir: str, like: Recipe) -> bool:
    """Whether `find_stages` would find one for some values of the task's aids."""
    return any(stored_recipes(storage.absolute(data_dir), like, ignoring=aids_of(like.task)))


def stored_recipes(
    data_dir: epath.Path, like: Recipe, ignoring: Collection[str] = ()
) -> Iterator[Recipe]:
    """The whole data sets that differ from it at most in their counts, and in those fields.

    They are known by their files, not their names.
    """

    def compared(task: TaskConfig) -> dict[str, Any]:
        return {name: value for name, value in like.fields_of(task).items() if name not in ignoring}

    for folder in storage.list_folder(data_dir / like.family):
        if not storage.exists(folder / VERSION / RECIPE_FILE):
            continue
        stored = read_recipe(folder / VERSION)
        kind = stored["task"]["name"], stored["seed"], stored.get("hint_rate")
        is_alike = kind == (like.task.name, like.seed, like.hint_rate)
        if is_alike and compared(stored_task(stored["task"])) == compared(like.task):
            counts = tuple(stored["counts"].items())
            yield dataclasses.replace(like, counts=counts, stored_as=folder.name)


def _check_one_choice(data_dir: str, fitting: Collection[Recipe]) -> None:
    if len({recipe.training_name for recipe in fitting}) > 1:
        paths = " and ".join(recipe.path.removesuffix(f"/{VERSION}") for recipe in fitting)
        remedy = f"its data sets for this task differ in their training rows; keep one of {paths}"
        raise bad_value("train.data_dir", data_dir, remedy)


def read_recipe(folder: epath.Path) -> dict[str, Any]:
    """The task, the seed and the counts, and from format 2 on the checksums of its files."""
    recipe = storage.read_record(folder / RECIPE_FILE)
    if missing := {"task", "seed", "counts"} - recipe.keys():
        raise storage.DamageError(folder / RECIPE_FILE, f"it lacks {min(missing)}", REBUILD)
    return recipe
