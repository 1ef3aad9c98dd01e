"""Measures what moves in a model when an ATR++ example changes and its answer does not.

Each example gets three twins, and each twin is as likely in training as the example is:

    types   every type but the answer's is replaced by another from its row of the grid
    order   the records are shuffled
    keys    the records' keys are dealt anew, in the query too

A model that follows the pointer and nothing else gives a twin the same margin, which is the right
answer's logit less the best other's. So no measure here needs a shifted split.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float, Int

if TYPE_CHECKING:
    from atrpp_jax.interventions.pairs import Pairs
    from atrpp_jax.running.trained import TrainedModel

Names = list[str]  # A row of tokens: records of an ID, a PAR and a T, then EOS and the query.

_RECORD = 3


class Grid(NamedTuple):
    """Type t lies in row `t % rows`, and a training document has one type from each row."""

    types: int
    rows: int


class Run(NamedTuple):
    """What a model does with some rows."""

    stream: Float[np.ndarray, "rows blocks time width"]  # Before each block.
    query: Float[np.ndarray, "rows width"]  # The query's last token, before the last block.
    margin: Float[np.ndarray, " rows"]


def with_other_types(row: Names, answer: str, grid: Grid, rng: np.random.Generator) -> Names:
    """Records that shared a type still do."""
    renamed = {}
    for name in sorted({name for name in row if name.startswith("T:")} - {answer}):
        own = int(name.removeprefix("T:"))
        others = [other for other in range(own % grid.rows, grid.types, grid.rows) if other != own]
        renamed[name] = f"T:{rng.choice(others)}"
    return [renamed.get(name, name) for name in row]


def in_another_order(row: Names, rng: np.random.Generator) -> Names:
    """Each record stays whole."""
    end = row.index("EOS")
    records = np.reshape(row[:end], (-1, _RECORD))
    return [*rng.permutation(records).ravel().tolist(), *row[end:]]


def with_other_keys(row: Names, rng: np.random.Generator) -> Names:
    """The same tree, and the same record is asked about."""
    keys = [name.removeprefix("ID:") for name in row[: row.index("EOS") : _RECORD]]
    pairs = list(zip(keys, rng.permutation(keys), strict=True))
    renamed = {f"{role}:{old}": f"{role}:{new}" for role in ("ID", "PAR") for old, new in pairs}
    return [renamed.get(name, name) for name in row]


def measure(model: TrainedModel, grid: Grid, count: int = 256) -> dict[str, float]:
    """Seven measures, each 0 for a model that is blind to what it names. For each kind of twin:

        KIND_move_query    mean |h - h'|^2, over that between the queries of two unrelated examples
        KIND_move_margin   sqrt(mean (m - m')^2) / mean m

    Here h is the query's residual stream before the last block, m is the margin, and a prime marks
    the twin's. `place_share` is the share of the variance at the records' last tokens that their
    place in the document explains, averaged over the blocks after the first.
    """
    examples, rng = model.pairs("head_type", count), np.random.default_rng(0)
    rows = [[model.vocabulary[token] for token in row] for row in examples.clean]
    answers = [model.vocabulary[token] for token in examples.answer]
    edits: dict[str, Callable[[Names, str], Names]] = {
        "types": lambda row, answer: with_other_types(row, answer, grid, rng),
        "order": lambda row, _: in_another_order(row, rng),
        "keys": lambda row, _: with_other_keys(row, rng),
    }
    own, found = _run(model, examples, examples.clean), {}
    between_examples = 2 * own.query.var(0).sum()
    for kind, edit in edits.items():
        twins = np.array([model.encode(twin) for twin in map(edit, rows, answers)])
        twin = _run(model, examples, twins)
        moved = ((own.query - twin.query) ** 2).sum(-1).mean()
        found[f"{kind}_move_query"] = moved / between_examples
        found[f"{kind}_move_margin"] = _rms(own.margin - twin.margin) / own.margin.mean()

    shortest = min(row.index("EOS") for row in rows)
    at_records = own.stream[:, 1:, _RECORD - 1 : shortest : _RECORD]
    by_place, in_all = at_records.mean(0).var(1).sum(-1), at_records.var((0, 2)).sum(-1)
    found["place_share"] = (by_place / in_all).mean()
    return {name: float(value) for name, value in found.items()}


def _run(model: TrainedModel, examples: Pairs, tokens: Int[np.ndarray, "rows time"]) -> Run:
    held = model.activations(tokens, ["block_input", "logits"])
    rows, stream = np.arange(len(tokens)), held["block_input"].to_numpy()
    logits = held["logits"].to_numpy()[rows, examples.position]
    is_right = np.arange(logits.shape[-1]) == examples.answer[:, None]
    margin = logits[is_right] - np.where(is_right, -np.inf, logits).max(-1)
    return Run(stream, stream[rows, -1, examples.position], margin)


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))
