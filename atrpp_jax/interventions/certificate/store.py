"""`store`: where does the document wait for the query?

At the document's end, all that the model knows of it is in the carry. Arrays that are indexed by
token are its cache, and the others its state. Let c and s be the restoration from copying either
kind from the clean run. Both together restore 1, so their Shapley values are

    cache's share = (c + 1 - s) / 2        state's share = (s + 1 - c) / 2

These sum to 1. Each is a half if either kind is enough alone, and also if neither is.
"""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int

from atrpp_jax.interventions import carries
from atrpp_jax.interventions.attribution import attribution
from atrpp_jax.interventions.certificate.reader import Reader
from atrpp_jax.interventions.certificate.scores import Score, Subsets, restorations
from atrpp_jax.interventions.pairs import Pairs, Patched
from atrpp_jax.interventions.patcher import with_arrays_of


def cache_arrays(reader: Reader, tokens: Int[np.ndarray, "rows time"]) -> list[bool]:
    """For each array of the carry, whether it is indexed by token."""
    growing = carries.grows_with_length(reader.model, reader.cut)
    if not reader.model.own_mixers:
        return list(growing)
    rows = tokens[reader.chunks(*tokens.shape)[0]]
    lengths = reader.cut, tokens.shape[1]
    early, late = (reader.read(rows, length) for length in lengths)
    filling = carries.fills_a_slot_per_token(early, late, lengths)
    return [grows or fills for grows, fills in zip(growing, filling, strict=True)]


def measure_store(
    reader: Reader, in_cache: list[bool], pairs: Pairs, edits: np.ndarray, subsets: Subsets
) -> list[Score]:
    """Both shares, for each name in `edits` apart, since two lookups may use two stores."""
    from_cache, from_state = _restorations(reader, in_cache, pairs).T
    cache_share = (from_cache + 1 - from_state) / 2
    return [
        score
        for edit in np.unique(edits).tolist()
        for hypothesis, share in (("cache", cache_share), ("state", 1 - cache_share))
        for score in restorations(
            share,
            {name: members & (edits == edit) for name, members in subsets.items()},
            hypothesis=hypothesis,
            edit=edit,
        )
    ]


def _restorations(
    reader: Reader, in_cache: list[bool], pairs: Pairs
) -> Float[np.ndarray, "pairs 2"]:
    """From copying the cache alone, and the state alone."""
    everything, cache = set(range(len(in_cache))), set(np.flatnonzero(in_cache).tolist())
    copies: list[set[int]] = [everything, set(), cache, everything - cache]
    scores = np.empty((len(pairs.clean), len(copies)), np.float32)
    for rows in reader.chunks(*pairs.clean.shape):
        clean, corrupted = reader.read(pairs.clean[rows]), reader.read(pairs.corrupted[rows])
        for run, copied in enumerate(copies):
            carry = with_arrays_of(clean, corrupted, copied)
            answers = reader.answer(carry, pairs.corrupted[rows], pairs.position[rows])
            scores[rows, run] = answers.log_probabilities[np.arange(len(rows)), pairs.answer[rows]]
    return attribution(Patched(scores[:, 0], scores[:, 1], scores[:, 2:]))
