"""Sorts carries into a few clusters for each state of a machine.

One mean for each state would not do. A model may have several carries for one state, such as a
vector and its negative, whose mean stands for nothing.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

Carries = Float[np.ndarray, "rows channels"]
States = Int[np.ndarray, " rows"]

_CLUSTERS_PER_STATE = (1, 2, 4, 8, 16)
_MOST_DIMENSIONS = 256
_AS_GOOD_WITHIN = 0.02


class Clusters(NamedTuple):
    """Each has a centre, and the row of the real carry that is nearest to that."""

    projection: Float[np.ndarray, "channels dimensions"]
    centres: Float[np.ndarray, "clusters dimensions"]
    row: Int[np.ndarray, " clusters"]

    def nearest(self, carries: Carries) -> Int[np.ndarray, " rows"]:
        """The cluster of each carry, found with no knowledge of its state."""
        points = carries @ self.projection
        return (np.square(self.centres).sum(-1) - 2 * points @ self.centres.T).argmin(-1)


def best_clusters(
    carries: Carries, states: States, later: Carries, later_states: States
) -> Clusters:
    """The fewest clusters of `carries` that give `later` ones their states as well as any do.

    Most channels may hold other things than the state, so three measures of distance are tried.
    """
    plain = _projection(np.ones(carries.shape[1]))
    scaled = _projection(_telling_scales(carries, states))
    tried = [
        (np.mean(states[found.row[found.nearest(later)]] == later_states), found)
        for projection in (plain, scaled, scaled @ _discriminant(carries @ scaled, states))
        for found in _ever_finer(carries, states, projection)
    ]
    best = max(accuracy for accuracy, _ in tried)
    as_good = [found for accuracy, found in tried if accuracy >= best - _AS_GOOD_WITHIN]
    return min(as_good, key=lambda found: len(found.row))


def _telling_scales(carries: Carries, states: States) -> Float[np.ndarray, " channels"]:
    """Each channel's spread between states, over its variance within them, as in Fisher's ratio."""
    groups = [carries[states == state] for state in np.unique(states)]
    between = np.std([group.mean(0) for group in groups], 0)
    within = np.mean([group.var(0) for group in groups], 0) + 0.01 * carries.var(0)
    return between / (within + 1e-6 * within.mean() + 1e-30)


def _discriminant(points: Carries, states: States) -> Float[np.ndarray, "dimensions states"]:
    """The ridge regression from a point to its state, as one column for each state."""
    centred, wanted = points - points.mean(0), states[:, None] == np.unique(states)
    spread = centred.T @ centred
    ridge = (1e-3 * np.diag(spread).mean() + 1e-30) * np.eye(len(spread))
    return np.linalg.solve(spread + ridge, centred.T @ wanted)


def _projection(scales: Float[np.ndarray, " channels"]) -> np.ndarray:
    """A random projection keeps distances roughly, and makes a large carry quick to cluster."""
    if len(scales) <= _MOST_DIMENSIONS:
        return np.diag(scales)
    return scales[:, None] * np.random.RandomState(0).randn(len(scales), _MOST_DIMENSIONS)


def _ever_finer(carries: Carries, states: States, projection: np.ndarray) -> Iterator[Clusters]:
    from scipy.cluster import hierarchy  # Slow to import.

    points = carries @ projection
    rows_by_state = [np.flatnonzero(states == state) for state in np.unique(states)]
    # The first row counts twice, so that a state with one row has a tree too.
    trees = [hierarchy.linkage(points[np.r_[rows, rows[0]]], "ward") for rows in rows_by_state]
    for count in _CLUSTERS_PER_STATE:
        centres, nearest_rows = [], []
        for rows, tree in zip(rows_by_state, trees, strict=True):
            labels = hierarchy.fcluster(tree, count, "maxclust")[:-1]
            for members in (rows[labels == label] for label in np.unique(labels)):
                centres.append(points[members].mean(0))
                distances = np.square(points[members] - centres[-1]).sum(-1)
                nearest_rows.append(members[distances.argmin()])
        yield Clusters(projection, np.array(centres), np.array(nearest_rows))
