"""Where to patch: the sites of a block, and classes of positions that come from tokens alone."""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Int

from atrpp_jax.errors import bad_value, choose_from
from atrpp_jax.interventions.pairs import Pairs
from atrpp_jax.models.config import ModelConfig

SITES = ("block_input", "mixer_output", "mlp_output")
CLASSES = ("edited", "anchor", "document", "query")


def check_site(config: ModelConfig, site: str, field: str = "site") -> None:
    if site not in SITES:
        raise bad_value(field, site, f"unknown; {choose_from(site, SITES)}")
    if site == "mlp_output" and not config.mlp_ratio:
        raise bad_value(field, site, "this model has no MLP; leave it out, or set model.mlp_ratio")


def site_classes(
    pairs: Pairs, query_start: Int[np.ndarray, " pairs"], record_width: int
) -> Bool[np.ndarray, "pairs classes time"]:
    """A mask for each of `CLASSES`. Together they cover each position up to the answer once."""
    position = np.arange(pairs.clean.shape[1])
    edited = pairs.clean != pairs.corrupted
    in_document = position < query_start[:, None]
    record = position // record_width
    record_edited = np.logical_or.reduceat(edited & in_document, position[::record_width], axis=1)
    anchor = record_edited[:, record] & in_document & ~edited
    query = ~in_document & (position <= pairs.position[:, None]) & ~edited
    return np.stack([edited, anchor, in_document & ~edited & ~anchor, query], 1)
