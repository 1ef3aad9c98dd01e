"""Array operations on parent pointers, where -1 means none. They take NumPy or JAX arrays."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, Shaped


def namespace(array: Any) -> ModuleType:
    return np if isinstance(array, np.ndarray) else jnp


def gather(values: Shaped[Any, "*batch n"], indices: Int[Any, "*batch m"]) -> Any:
    """`values[indices]` along the last axis. An index of -1 reads item 0: mask it."""
    xp = namespace(values)
    if xp is np:
        return np.take_along_axis(values, np.maximum(indices, 0), -1)
    return xp.take_along_axis(values, indices, -1, mode="clip", wrap_negative_indices=False)


def weighted_index(weights: Shaped[Any, "*batch n"], draw: Float[Any, "*batch"]) -> Any:
    """Turns a uniform draw into an index, in proportion to `weights`. All zeros give 0."""
    xp = namespace(weights)
    totals = xp.cumsum(weights, -1, dtype=xp.float32)
    # The test on `weights` keeps rounding in the sums from ever picking an impossible index.
    reached = (weights > 0) & (totals - weights <= draw[..., None] * totals[..., -1:])
    return xp.where(reached, xp.arange(weights.shape[-1], dtype=xp.int32), 0).max(-1)


def ranks(scores: Float[Any, "*batch n"]) -> Int[Any, "*batch n"]:
    """Each item's place in ascending order. Comparing all pairs beats sorting at these sizes."""
    xp = namespace(scores)
    index = xp.arange(scores.shape[-1])
    own, other = scores[..., :, None], scores[..., None, :]
    return ((other < own) | ((other == own) & (index < index[:, None]))).sum(-1, dtype=xp.int32)


def inverse(permutation: Int[Any, "*batch n"]) -> Int[Any, "*batch n"]:
    xp = namespace(permutation)
    index = xp.arange(permutation.shape[-1], dtype=xp.int32)
    return xp.where(permutation[..., None, :] == index[:, None], index, 0).sum(-1, dtype=xp.int32)


def follow(values: Int[Any, "*batch nodes"], nodes: Int[Any, "*batch m"]) -> Any:
    """`values[nodes]`, and -1 where there is no node."""
    return namespace(values).where(nodes < 0, -1, gather(values, nodes))


def ancestors(parent: Int[Any, "*batch nodes"], hops: int) -> Int[Any, "*batch hops+1 nodes"]:
    """Every node's ancestor at 0 to `hops` hops."""
    xp = namespace(parent)
    levels = [xp.broadcast_to(xp.arange(parent.shape[-1], dtype=xp.int32), parent.shape)]
    for _ in range(hops):
        levels.append(follow(parent, levels[-1]))
    return xp.stack(levels, -2)


def anywhere_on_path(
    marked: Bool[Any, "*batch nodes"], lineage: Int[Any, "*batch hops+1 nodes"]
) -> Bool[Any, "*batch hops+1 nodes"]:
    """Whether a path of each length takes the edge from a marked node to its parent."""
    xp = namespace(marked)
    steps = (lineage >= 0) & gather(xp.broadcast_to(marked[..., None, :], lineage.shape), lineage)
    return xp.cumsum(steps, -2) - steps > 0


def reaches(parent: Int[Any, " nodes"]) -> Bool[Any, "nodes nodes"]:
    """`[i, j]` says whether j is i or one of its ancestors."""
    reach = jnp.eye(len(parent), dtype=bool)
    for _ in range(len(parent).bit_length()):
        reach |= (parent >= 0)[:, None] & reach[parent]
        parent = follow(parent, parent)
    return reach
