"""Each repair of one row, and with `is_control` the same edit aimed at the decoy.

A model that ignores the query would gain from a row that makes the right record stand out. So the
first two repairs treat the decoy just as they treat that record, and only a lookup can part them.
"""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Int

from atrpp_jax.interventions.diagnosis.cases import Case

Tokens = Int[np.ndarray, " time"]


def moved(case: Case, decoy_is_last: bool, is_control: bool = False) -> Tokens:
    """The needed records become the last before the query, in the order in which they stood."""
    if case.needed is None:
        return case.tokens
    records, path = case.needed.records, [] if is_control else case.needed.path
    in_order = list(dict.fromkeys(records[records >= 0].tolist()))
    last = [record for record in in_order if record in path]
    if case.decoy is not None:
        last.insert(last.index(path[-1]) + decoy_is_last if path else 0, case.decoy)
    rank = np.zeros(records.max() + 1, int)
    rank[last] = 1 + np.arange(len(last))

    tokens, slots = case.tokens.copy(), np.flatnonzero(records >= 0)
    tokens[slots] = tokens[slots[np.argsort(rank[records[slots]], kind="stable")]]
    return tokens


def blanks(
    case: Case, lag: int, only_stale: bool = False, is_control: bool = False
) -> Bool[np.ndarray, " time"]:
    """The tokens of every other record, which keep their places and give the mixers nothing.

    A mixer with a convolution often stores a record one token late. With a `lag` of 1, that token
    goes with the record.
    """
    if case.needed is None:
        return np.zeros(len(case.tokens), bool)
    records = case.needed.records
    is_decoy = np.isin(records, [] if case.decoy is None else [case.decoy])
    is_other = (records >= 0) & ~is_decoy & ~np.isin(records, case.needed.path)
    if only_stale:
        is_other &= np.isin(records, case.needed.stale)
    is_blank = is_decoy if is_control else is_other
    is_kept = (records >= 0) & ~is_blank
    before_query = np.arange(len(records)) < case.position
    return _and_later(is_blank, lag) & ~_and_later(is_kept, lag) & before_query


def handed_on(case: Case, hops_left: int, is_control: bool = False) -> Tokens:
    """A query of more hops gets the key that it should reach with that many still to go."""
    if hops_of(case) <= hops_left or case.needed is None or case.needed.ask is None:
        return case.tokens
    start = case.decoy if is_control else case.needed.path[-1 - hops_left]
    return case.tokens if start is None else np.asarray(case.needed.ask(start, hops_left))


def hops_of(case: Case) -> int:
    """0 if the task cannot ask its question from another record."""
    return len(case.needed.path) - 1 if case.needed and case.needed.ask else 0


def token_to_read(case: Case, answer: int, is_control: bool = False) -> int:
    """The place of the token that holds the answer, or -1 if none does, as with NULL."""
    if case.needed is None or case.needed.decoys.get(case.needed.path[-1], answer) != answer:
        return -1
    record = case.decoy if is_control else case.needed.path[-1]
    return -1 if record is None else int(np.flatnonzero(case.needed.records == record)[-1])


def _and_later(tokens: Bool[np.ndarray, " time"], lag: int) -> Bool[np.ndarray, " time"]:
    return tokens | np.pad(tokens, (lag, 0))[: len(tokens)]
