"""One TFDS builder for each family of tasks. They store the samplers' output as it is."""

from __future__ import annotations

import dataclasses
import json
import types
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np
import tensorflow_datasets as tfds

from atrpp_jax.datasets.catalogue import TRAIN_EXAMPLES, VERSION, Recipe
from atrpp_jax.datasets.features import example_shapes, to_features
from atrpp_jax.datasets.stages import stage_batches
from atrpp_jax.tasks.automata.catalogue import PAPER
from atrpp_jax.tasks.examples import Example, select
from atrpp_jax.tasks.registry import make_task, stored_task

OTHER_EXAMPLES = 8192

_MOST_NAMES = 100_000


@dataclasses.dataclass(eq=False, kw_only=True)
class Config(tfds.core.BuilderConfig):
    """A TFDS config that holds the recipe of its rows."""

    recipe: Recipe


def _named(name: str, task: str, **fields: Any) -> Config:
    """Its parameters are fixed for this version, so its name can be a plain one."""
    config = stored_task({"name": task, **fields})
    counts = [
        (split, TRAIN_EXAMPLES if split == "train" else OTHER_EXAMPLES)
        for split in make_task(config).splits
    ]
    return Config(name=name, recipe=Recipe(config, 0, tuple(counts)))


class _Sampled(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    VERSION = tfds.core.Version(VERSION)
    RELEASE_NOTES: ClassVar[dict[str, str]] = {"1.0.0": "The first version."}

    def __init__(self, **options: Any) -> None:
        super().__init__(**{"file_format": "array_record", **options})
        self.on_progress: Callable[[int], object] = lambda count: None

    def _info(self) -> tfds.core.DatasetInfo:
        recipe = self.builder_config.recipe
        task = make_task(recipe.task)
        shapes = to_features(first_row(recipe, recipe.counts[0][0]))
        return tfds.core.DatasetInfo(
            builder=self,
            description=f"{self.__doc__} Settings: {json.dumps(recipe.values)}",
            features=tfds.features.FeaturesDict({name: _feature(x) for name, x in shapes.items()}),
            metadata=tfds.core.MetadataDict(token_names=task.token_names(_MOST_NAMES)),
            disable_shuffling=True,
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        counts = self.builder_config.recipe.counts
        return {split: self._generate_examples(split, count) for split, count in counts}

    def _generate_examples(self, split: str, count: int) -> Iterator[tuple[int, dict[str, Any]]]:
        recipe, index = self.builder_config.recipe, 0
        for batch in _batches(recipe, split, count):
            features = to_features(batch)
            for row in range(len(batch.tokens)):
                yield index, {name: values[row] for name, values in features.items()}
                index += 1
            self.on_progress(len(batch.tokens))


def first_row(recipe: Recipe, split: str) -> Example:
    """For its shapes and types. A task's splits all go by `train`, which is traced and not run."""
    if recipe.hint_rate is None:
        return example_shapes(make_task(recipe.task))
    return select(next(_batches(recipe, split, 1)), 0)


def _batches(recipe: Recipe, split: str, count: int) -> Iterator[Example]:
    if recipe.hint_rate is None:
        return make_task(recipe.task).plain_batches(split, recipe.seed, count)
    return stage_batches(recipe, split, count)


def _feature(like: Any) -> Any:
    """Splits differ in length, so no size is fixed."""
    if not like.shape:
        return tfds.features.Scalar(dtype=np.dtype(like.dtype).type)
    shape = (None,) * len(like.shape)
    return tfds.features.Tensor(shape=shape, dtype=np.dtype(like.dtype).type, encoding="bytes")


class Atrpp(_Sampled):
    """Ancestor queries on the trees of a grammar, and on pointer cycles."""

    BUILDER_CONFIGS: ClassVar[list[Config]] = [
        _named("trees", "atrpp", max_nodes=32, num_keys=64, hops=(1, 2, 3, 4)),
        _named("small_trees", "atrpp", num_keys=12),
        _named("pointer_chasing", "pointer_chasing", hops=(1, 2, 3, 4)),
    ]


class Flipflop(_Sampled):
    """Flip-flop language modelling."""

    BUILDER_CONFIGS: ClassVar[list[Config]] = [
        _named(mode, "flipflop", mode=mode) for mode in ("clean", "generative")
    ]


class Automata(_Sampled):
    """The states of finite automata."""

    BUILDER_CONFIGS: ClassVar[list[Config]] = [
        _named(name, "automata", automaton=name) for name in PAPER
    ]


class Recall(_Sampled):
    """Associative recall."""

    BUILDER_CONFIGS: ClassVar[list[Config]] = [_named("pairs", "recall")]


class Treecall(_Sampled):
    """Associative Treecall."""

    BUILDER_CONFIGS: ClassVar[list[Config]] = [
        _named(head, "treecall", head=head) for head in ("right", "left")
    ]


BUILDERS = {builder.name: builder for builder in (Atrpp, Flipflop, Automata, Recall, Treecall)}


def builder_for(family: str) -> Any:
    """The shipped builder of that name, or a new one for a user's task or for stages."""
    if family in BUILDERS:
        return BUILDERS[family]
    members = {"name": family, "__module__": __name__, "__doc__": f"The task {family}."}
    return types.new_class(
        family, (_Sampled,), {"skip_registration": True}, lambda body: body.update(members)
    )
