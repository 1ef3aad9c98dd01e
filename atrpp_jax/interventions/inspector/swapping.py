"""Patches and ablations: they replace places of a run by another run's values, or by constants."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from atrpp_jax.interventions.inspector.places import Patch, Places
from atrpp_jax.interventions.pairs import Pairs
from atrpp_jax.interventions.tapped import (
    Chosen,
    Plan,
    Rows,
    Tapped,
    Values,
    answer_score,
    patched_score,
)
from atrpp_jax.progress import progress_bar

Tokens = Int[np.ndarray, "pairs time"]
Constants = Callable[[Plan], Values]


def scores_of_patches(
    places: Places,
    pairs: Pairs,
    patches: Sequence[Patch],
    tokens: Tokens,
    source: Tokens | Constants,
    memory_gb: float,
) -> Float[np.ndarray, "pairs patches"]:
    """The answer's log-probability in a run on `tokens`, under each patch.

    `source` is the tokens of the runs that are copied from, or gives the constants for a plan.
    """
    taps = tuple(dict.fromkeys(part.tap for patch in patches for part in patch.masked))
    cuts = np.stack([patch.cut for patch in patches], 1)
    scores = np.empty(cuts.shape, np.float32)
    with progress_bar("Patching", scores.size, "run") as advance:
        for cut in np.unique(cuts).tolist():  # Each is a program of its own.
            carried = [places.carried(patch.states, cut) if cut else set() for patch in patches]
            plan = Plan(taps, cut, tuple(sorted(set().union(*carried))))
            function: Any = patched_score
            shared, source_tokens = places.variables, source
            if callable(source):
                function, shared, source_tokens = _ablated_score, (shared, source(plan)), tokens
            runs = np.argwhere(cuts == cut)
            rows = Rows(tokens, source_tokens, pairs.position, pairs.answer, None)
            rows_at = partial(_rows_at, rows, runs, patches, carried, plan)
            size = places.model.rows_per_call(plan, places.time, memory_gb)
            calls = places.model.map_rows(function, plan, shared, rows_at, len(runs), size)
            for done, values in calls:
                scores[tuple(runs[done].T)] = values
                advance(len(values))
    return scores


def plain_scores(
    places: Places, pairs: Pairs, memory_gb: float
) -> tuple[Float[np.ndarray, " pairs"], Float[np.ndarray, " pairs"]]:
    """The answer's log-probability in the clean run and in the corrupted one."""
    count, plan = len(pairs.clean), Plan(())
    tokens = np.concatenate([pairs.clean, pairs.corrupted])

    def rows_at(numbers: np.ndarray) -> Rows:
        pair = numbers % count
        return Rows(tokens[numbers], None, pairs.position[pair], pairs.answer[pair], None)

    size = places.model.rows_per_call(plan, places.time, memory_gb)
    calls = places.model.map_rows(_plain_score, plan, places.variables, rows_at, 2 * count, size)
    scores = np.concatenate([values for _, values in calls])
    return scores[:count], scores[count:]


def zeros(places: Places, plan: Plan) -> Values:
    """Zero at every place of the plan."""
    record = partial(recorded_values, places.model, plan)
    shapes = jax.eval_shape(record, places.variables, np.zeros(places.time, np.int32))
    return jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), shapes)


def means(places: Places, tokens: Tokens, memory_gb: float, plan: Plan) -> Values:
    """The mean over these rows of every entry, so each position has a mean of its own."""
    totals = jax.tree.map(lambda zero: zero + np.float64(0), zeros(places, plan))
    size = places.model.rows_per_call(plan, places.time, memory_gb)
    calls = places.model.map_rows(
        recorded_values, plan, places.variables, tokens.__getitem__, len(tokens), size
    )
    for _, values in calls:
        totals = jax.tree.map(lambda total, rows: total + rows.sum(0), totals, values)
    return jax.tree.map(lambda total: total / len(tokens), totals)


def recorded_values(model: Tapped, plan: Plan, variables: Any, tokens: Array) -> Values:
    """What one row has at each place of the plan."""
    return model.run(variables, tokens, plan)[1]


def _rows_at(
    pairs: Rows,
    runs: Int[np.ndarray, "runs 2"],
    patches: Sequence[Patch],
    carried: Sequence[set[int]],
    plan: Plan,
    numbers: Int[np.ndarray, " rows"],
) -> Rows:
    time, chosen_runs = pairs.tokens.shape[1], runs[numbers]
    chosen = Chosen(
        taps=[
            np.stack([patches[patch].mask(tap, pair, time) for pair, patch in chosen_runs])
            for tap in plan.taps
        ],
        carried=[
            np.array([leaf in carried[patch] for _, patch in chosen_runs]) for leaf in plan.carried
        ],
    )
    return jax.tree.map(lambda field: field[chosen_runs[:, 0]], pairs)._replace(chosen=chosen)


def _plain_score(model: Tapped, plan: Plan, variables: Any, row: Rows) -> Array:
    return answer_score(model.run(variables, row.tokens, plan)[0], row)


def _ablated_score(model: Tapped, plan: Plan, shared: tuple[Any, Values], row: Rows) -> Array:
    variables, constants = shared
    return answer_score(model.run(variables, row.tokens, plan, constants, row.chosen)[0], row)
