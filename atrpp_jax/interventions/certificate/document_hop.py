"""`hop_in`: does the query take every hop, or has the document taken one already?

One record of the query's path is edited. If copying the block inputs at a later record of that path
brings the clean answer back, then that record had looked the first one up before the query came.
`reading.py` also finds such a hop in the program.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int

from atrpp_jax.interventions.attribution import attribution
from atrpp_jax.interventions.certificate.scores import ALL_BLOCKS, Score, Subsets, restorations
from atrpp_jax.interventions.pairs import Pairs
from atrpp_jax.interventions.patcher import Patcher
from atrpp_jax.interventions.patches import Masked, Patch, patch_pairs
from atrpp_jax.interventions.taps import Tap
from atrpp_jax.tasks.algorithm import Needed

Tokens = Bool[np.ndarray, "pairs time"]

_REACH = 3  # Of the usual convolution, in earlier tokens.


def just_after(edited: Tokens, records: Int[np.ndarray, "pairs time"]) -> Tokens:
    """The records that an edit is in, or that a convolution could carry it into."""
    reached = edited.copy()
    for distance in range(1, _REACH + 1):
        reached[:, distance:] |= edited[:, :-distance]
    whole = [np.isin(row, row[near]) for row, near in zip(records, reached, strict=True)]
    return np.stack(whole) & (records >= 0)


def measure_document_hop(
    patcher: Patcher, taps: Sequence[Tap], pairs: Pairs, needed: Sequence[Needed], subsets: Subsets
) -> list[Score]:
    """On the pairs that have such a later record. Of the `taps`, only block inputs are patched."""
    records = np.stack([one.records for one in needed])
    on_path = np.stack([np.isin(one.records, one.path) for one in needed])
    edited = pairs.clean != pairs.corrupted
    later = on_path & (np.cumsum(edited & on_path, -1) > 0) & ~just_after(edited, records)
    if not (has_one := later.any(-1)).any():
        return []
    patch = Patch([Masked(tap, later & tap.path.endswith("/block_input")) for tap in taps])
    restored = attribution(patch_pairs(patcher, pairs, [patch]))[has_one, 0]
    among_them = {name: members[has_one] for name, members in subsets.items()}
    labels = {"hypothesis": "document", "block": ALL_BLOCKS, "chance": 0.0}
    return restorations(restored, among_them, **labels)
