"""An example as a flat dictionary of arrays, and back."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from atrpp_jax.tasks.built import BuiltTask
from atrpp_jax.tasks.examples import Example, select

_LEFT_OUT = "valid"  # Every stored example is.


def to_features(example: Example) -> dict[str, Any]:
    """What models never see is named by its path, such as `tree_parent`. Empty arrays are not."""
    named = {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(example)}
    return {name: leaf for name, leaf in named.items() if name != _LEFT_OUT and 0 not in leaf.shape}


def from_features(task: BuiltTask, split: str, features: Mapping[str, np.ndarray]) -> Example:
    """A batch of the split's examples."""
    count = len(features["tokens"])

    def leaf(path: Any, wanted: Any) -> np.ndarray:
        name = _name(path)
        if name == _LEFT_OUT:
            return np.ones(count, bool)
        if 0 in wanted.shape:
            return np.zeros((count, *wanted.shape), wanted.dtype)
        return features[name].astype(wanted.dtype)

    return jax.tree.map_with_path(leaf, example_shapes(task, split))


@lru_cache(maxsize=64)
def example_shapes(task: BuiltTask, split: str = "train") -> Example:
    """One stored example of the split, with a shape and a type in place of each array."""
    if split == "train" and not task.is_generated:
        return jax.eval_shape(lambda: task.plain_example(jax.random.key(0)))
    example = select(task.examples(split, 0, 1), 0)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), example)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="_").removeprefix("hidden_")
