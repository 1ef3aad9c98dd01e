"""Array operations on parent pointers, where -1 means none. They take NumPy or JAX arrays."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, Shaped


def namespace(array: Any) -> ModuleType:
    """The module that computes on this array: `numpy` for NumPy's arrays, else `jax.numpy`."""
    return np if isinstance(array, np.ndarray) else jnp


def gather(values: Shaped[Any, "*batch n"], indices: Int[Any, "*batch m"]) -> Any:
    """`values[indices]` along the last axis. An index of -1 reads item 0: mask it."""
    xp = namespace(values)
    indices = xp.maximum(indices, 0)
    if xp is np:
        return np.take_along_axis(values, indices, -1)
    return xp.take_along_axis(values, indices, -1, mode="clip")


def weighted_index(weights: Shaped[Any, "*batch n"], draw: Float[Any, "*batch"]) -> Any:
    """Turns a uniform draw into an index, in proportion to `weights`. All zeros give 0."""
    xp = namespace(weights)
    # Index i owns the interval from ends[i] - weights[i] to ends[i].
    ends = xp.cumsum(weights, -1, dtype=xp.float32)
    point = draw[..., None] * ends[..., -1:]
    # The test on `weights` keeps rounding in the sums from ever picking an impossible index.
    reached = (weights > 0) & (ends - weights <= point)
    return xp.where(reached, xp.arange(weights.shape[-1], dtype=xp.int32), 0).max(-1)


def ranks(scores: Float[Any, "*batch n"]) -> Int[Any, "*batch n"]:
    """Each item's place in ascending order, from 0. Of equal items, the earlier comes first.

    Comparing all pairs beats sorting at these sizes.
    """
    xp = namespace(scores)
    index = xp.arange(scores.shape[-1])
    own, other = scores[..., :, None], scores[..., None, :]
    other_comes_first = (other < own) | ((other == own) & (index < index[:, None]))
    return other_comes_first.sum(-1, dtype=xp.int32)


def inverse(permutation: Int[Any, "*batch n"]) -> Int[Any, "*batch n"]:
    """The permutation that undoes this one: `inverse(p)[p[i]] == i`."""
    xp = namespace(permutation)
    index = xp.arange(permutation.shape[-1], dtype=xp.int32)
    holds_value = permutation[..., None, :] == index[:, None]  # [*batch, value, place]
    return xp.where(holds_value, index, 0).sum(-1, dtype=xp.int32)


def follow(values: Int[Any, "*batch nodes"], nodes: Int[Any, "*batch m"]) -> Any:
    """`values[nodes]`, and -1 where there is no node."""
    return namespace(values).where(nodes < 0, -1, gather(values, nodes))


def ancestors(parent: Int[Any, "*batch nodes"], hops: int) -> Int[Any, "*batch hops+1 nodes"]:
    """Every node's ancestor at 0 to `hops` hops, and -1 where the path has passed the root."""
    xp = namespace(parent)
    themselves = xp.broadcast_to(xp.arange(parent.shape[-1], dtype=xp.int32), parent.shape)
    lineage = [themselves]
    for _ in range(hops):
        lineage.append(follow(parent, lineage[-1]))
    return xp.stack(lineage, -2)


def reaches(parent: Int[Any, " nodes"]) -> Bool[Any, "nodes nodes"]:
    """A matrix whose entry `[i, j]` says whether j is i or one of its ancestors."""
    reach = jnp.eye(len(parent), dtype=bool)
    for _ in range(len(parent).bit_length()):  # Each round doubles the length of a jump.
        reach |= (parent >= 0)[:, None] & reach[parent]
        parent = follow(parent, parent)
    return reach
