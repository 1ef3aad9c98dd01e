"""Writes a data set, and reads it in place of a sampler."""

from __future__ import annotations

import contextlib
import copy
import io
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, lru_cache
from typing import Any

import jax
import numpy as np
import tensorflow_datasets as tfds
from etils import epath

from atrpp_jax import storage
from atrpp_jax.datasets.builders import Config, builder_for, first_row
from atrpp_jax.datasets.catalogue import REBUILD, RECIPE_FILE, Recipe, read_recipe, stored_recipes
from atrpp_jax.datasets.features import from_features
from atrpp_jax.datasets.stages import split_name
from atrpp_jax.errors import bad_value
from atrpp_jax.progress import progress_bar
from atrpp_jax.storage import migrate
from atrpp_jax.tasks.built import BuiltTask
from atrpp_jax.tasks.examples import DRAW_SIZE, Example
from atrpp_jax.tasks.stages import PLAIN, Stage

# Larger splits make TFDS sort on disk, which needs TensorFlow.
MAX_SPLIT_BYTES = 900 * 2**20

_ROWS_AT_ONCE = 1024


def build(
    recipe: Recipe,
    task: BuiltTask,
    data_dir: epath.Path,
    on_progress: Callable[[int], object] = lambda count: None,
) -> epath.Path:
    """Does nothing if the data set is there. It appears whole, or not at all."""
    if folder := built_folder(recipe, data_dir):
        return folder
    folder = data_dir / recipe.path
    check_size(recipe, task)
    with tempfile.TemporaryDirectory() as scratch:
        builder = builder_for(recipe.family)(
            data_dir=scratch, config=Config(name=recipe.name, recipe=recipe)
        )
        builder.on_progress = on_progress
        tfds.disable_progress_bar()  # Its bars have no total.
        with contextlib.redirect_stdout(io.StringIO()):  # It would announce the scratch folder.
            options = tfds.download.DownloadConfig(try_download_gcs=False)
            builder.download_and_prepare(download_config=options)
        for split, count in recipe.counts:
            if len(builder.as_data_source(split)) != count:
                raise OSError(f"TFDS wrote the wrong number of {split} examples")
        checksums = {
            path.name: storage.checksum(storage.read_bytes(path))
            for path in storage.list_folder(builder.data_path)
        }
        storage.write_record(builder.data_path / RECIPE_FILE, {**recipe.values, "files": checksums})
        storage.publish_folder(builder.data_path, folder, last=("dataset_info.json", RECIPE_FILE))
    return folder


def built_folder(recipe: Recipe, data_dir: epath.Path) -> epath.Path | None:
    """Where the data set is, if it has been built."""
    for stored in stored_recipes(data_dir, recipe):
        if dict(stored.counts) == dict(recipe.counts):
            return data_dir / stored.path
    return None


def check_size(recipe: Recipe, task: BuiltTask) -> None:
    """Refuses a split that TFDS could not write."""
    with progress_bar("prepare", len(recipe.counts), "split") as advance:  # Each rung compiles.
        for split, count in recipe.counts:
            arrays = jax.tree.leaves(first_row(recipe, split))
            size: float = sum(array.size * array.dtype.itemsize + 40 for array in arrays)
            if recipe.hint_rate is None:
                size *= max(1, task.sequence_length(split) / task.sequence_length("train"))
            most = int(MAX_SPLIT_BYTES / size)
            if count > most:
                remedy = f"the {split} split would pass the limit of 900 MB; use at most {most}"
                raise bad_value("count", count, remedy)
            advance(1)


class StoredData:
    """A built data set, checked against its checksums. `convert` is applied to each batch read."""

    def __init__(
        self,
        folder: epath.Path,
        task: BuiltTask,
        convert: Callable[[Example], Example] = lambda x: x,
    ) -> None:
        self._folder, self._task, self._convert = folder, task, convert
        recipe = read_recipe(folder)
        self.counts: dict[str, int] = recipe["counts"]
        for name, expected in recipe.get("files", {}).items():
            if not storage.exists(folder / name):
                raise storage.DamageError(folder / name, "it is missing", REBUILD)
            if storage.checksum(storage.read_bytes(folder / name)) != expected:
                raise storage.DamageError(folder / name, "it does not match its checksum", REBUILD)
        self._training = self
        self._has_stages = "hint_rate" in recipe
        self._is_known_whole = "files" in recipe

    def take(self, split: str, indices: Sequence[int]) -> Example:
        """Those rows of a split, as the task would give them."""
        try:
            rows = _source(self._folder, split).__getitems__([int(index) for index in indices])
        except Exception as error:  # TFDS and ArrayRecord raise many kinds for a damaged file.
            name = type(error).__name__
            if self._is_known_whole or storage.is_remote(self._folder):
                raise OSError(f"{self._folder} could not be read ({name})") from error
            raise storage.DamageError(self._folder, name, REBUILD) from error
        features = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
        if self._has_stages:
            valid: Any = np.ones(len(rows), bool)
            return self._convert(Example(**features, valid=valid, hidden=None))  # type: ignore[arg-type]
        migrate.rows(features)
        return self._convert(from_features(self._task, split, features))

    def batches(self, split: str, seed: int, count: int) -> Iterator[Example]:
        """The first `count` examples of a split. The data set was found by this seed."""
        count = min(count, self.counts[split])
        for start in range(0, count, DRAW_SIZE):
            yield self.take(split, range(start, min(start + DRAW_SIZE, count)))

    def with_stages(self, stages: StoredData) -> StoredData:
        """These splits for evaluation, and the rows of `stages` for training."""
        both = copy.copy(self)
        both._training = stages
        return both

    def training_batch(self, size: int, seed: int, step: int, stage: Stage = PLAIN) -> Example:
        """Each epoch is shuffled anew. The step fixes the place, so resuming needs no state."""
        split = self._training._split_of(stage)
        indices = _indices(self._training.counts[split], seed, size * step, size * (step + 1))
        return self._training.take(split, indices)

    def rows_read(
        self, size: int, seed: int, steps: Iterable[range], stage: Stage
    ) -> Iterator[Example]:
        """Each row that `training_batch` gives in those steps, once."""
        split = self._training._split_of(stage)
        is_read = np.zeros(count := self._training.counts[split], bool)
        for some in steps:
            start = size * some.start
            end = min(size * some.stop, start + 2 * count)  # Two epochs' length holds a whole one.
            is_read[_indices(count, seed, start, end)] = True
        indices = np.flatnonzero(is_read).tolist()
        for start in range(0, len(indices), _ROWS_AT_ONCE):
            yield self._training.take(split, indices[start : start + _ROWS_AT_ONCE])

    def _split_of(self, stage: Stage) -> str:
        split = split_name(stage) if self._has_stages else "train"
        if split not in self.counts:  # As when a run that has climbed is continued with hints.
            remedy = "it has hints on the first rung alone; set train.curriculum.hint_rate to 0"
            raise bad_value("train.data_dir", str(self._folder.parents[2]), remedy)
        return split


def _indices(count: int, seed: int, start: int, end: int) -> list[int]:
    """The rows at those places of an endless run of epochs."""
    places = (divmod(at, count) for at in range(start, end))
    return [_order(count, seed, epoch)[place] for epoch, place in places]


@cache
def _source(folder: epath.Path, split: str) -> Any:
    return tfds.builder_from_directory(folder).as_data_source(split)


@lru_cache(maxsize=128)
def _order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch]).permutation(count).astype(np.int32)
