"""An example as a flat dictionary of arrays, and back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from atrpp_jax.tasks.base import Aids, Example, Task

_RENAMED = {"document": "tree", "queries": "query"}
_LEFT_OUT = "valid"  # Every stored example is.


def to_features(example: Example) -> dict[str, Any]:
    """What models never see gets names such as `tree_parent` and `query_hops`."""
    named = {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(example)}
    return {name: leaf for name, leaf in named.items() if name != _LEFT_OUT and _is_stored(leaf)}


def from_features(like: Example, features: Mapping[str, np.ndarray]) -> Example:
    """A batch. `like` gives the structure of one example."""
    count, nodes = len(features["tokens"]), features.get("tree_parent", features["tokens"]).shape[1]

    def leaf(path: Any, wanted: Any) -> np.ndarray:
        if _name(path) in features:
            return features[_name(path)].astype(wanted.dtype)
        return (
            np.ones(count, bool)
            if _name(path) == _LEFT_OUT
            else np.zeros((count, nodes, 0), wanted.dtype)
        )

    return jax.tree.map_with_path(leaf, like)


def example_shapes(task: Task) -> Example:
    return jax.eval_shape(lambda: task.training_example(jax.random.key(0), Aids()))


def _is_stored(leaf: Any) -> bool:
    return 0 not in leaf.shape  # A tree without distractors has none.


def _name(path: Any) -> str:
    return "_".join(_RENAMED.get(key.name, key.name) for key in path if key.name != "hidden")
