"""Classes of positions in a pair, which follow from its tokens and records alone."""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Int

from atrpp_jax.interventions.pairs import Pairs

CLASSES = ("edited", "anchor", "document", "query")


def position_classes(
    pairs: Pairs, records: Int[np.ndarray, "pairs time"]
) -> Bool[np.ndarray, "pairs classes time"]:
    """A mask for each of `CLASSES`. Together they cover each position up to the answer once."""
    edited, in_document = pairs.clean != pairs.corrupted, records >= 0
    rows, positions = np.nonzero(edited & in_document)
    record_edited = np.zeros((len(records), records.max(initial=0) + 1), bool)
    record_edited[rows, records[rows, positions]] = True
    anchor = np.take_along_axis(record_edited, np.maximum(records, 0), 1) & in_document
    classes = [edited, anchor & ~edited, in_document & ~anchor, ~in_document & ~edited]
    return np.stack(classes, 1) & (np.arange(edited.shape[1]) <= pairs.position[:, None, None])
