"""Where to patch: the sites of a block, and classes of positions that come from tokens alone."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from atrpp_jax.errors import bad_value, choose_from
from atrpp_jax.interventions.pairs import Masks, Pairs
from atrpp_jax.models.backbone import Backbone
from atrpp_jax.models.mixer import Mixer

# `heads` stands for `head_0`, `head_1` and so on.
SITES = ("block_input", "mixer_output", "mlp_output", "heads", "state")
CLASSES = ("edited", "anchor", "document", "query")


class Swap(NamedTuple):
    """One module's output, replaced at the masked positions by its output in a reference run."""

    path: str
    from_clean: bool = True


class Port(NamedTuple):
    """How a site is reached within a block."""

    swaps: tuple[Swap, ...]
    head: int | None = None
    is_state: bool = False

    def exists_in(self, mixer: type[Mixer]) -> bool:
        return self.head is None or mixer.has_heads

    def covered(self, masks: Masks) -> Masks:
        """The positions at which the swaps act."""
        return np.logical_or.accumulate(masks[..., ::-1], -1)[..., ::-1] if self.is_state else masks


def expand_sites(model: Backbone, sites: tuple[str, ...]) -> list[str]:
    heads = [f"head_{head}" for head in range(model.config.heads)]
    return list(
        dict.fromkeys(name for site in sites for name in (heads if site == "heads" else [site]))
    )


def has_site(model: Backbone, site: str) -> bool:
    if site.startswith("head"):
        return any(mixer.has_heads for mixer in model.mixers)
    return site != "mlp_output" or model.config.mlp_ratio > 0


def find_port(model: Backbone, site: str, masks: Masks | None = None) -> Port:
    valid = [name for name in expand_sites(model, SITES) if has_site(model, name)]
    if site not in valid:
        raise bad_value("site", site, f"this model has no such site; {choose_from(site, valid)}")
    if head := re.fullmatch(r"head_(\d+)", site):
        return Port((Swap("mixer/heads"),), head=int(head[1]))
    if site != "state":
        return Port((Swap(site),))
    if masks is not None and masks.sum(-1).max() > 1:
        raise bad_value("site", site, "a state is patched at one step; give masks of one position")
    # The carry after token t is a function of the mixer's inputs up to t. So feeding it the clean
    # inputs that far, while keeping its corrupted outputs that far, replaces exactly the carry.
    return Port((Swap("mixer_input"), Swap("mixer_output", from_clean=False)), is_state=True)


def head_mask(port: Port, heads: int) -> Any:
    return None if port.head is None else np.arange(heads) == port.head


def site_classes(
    pairs: Pairs, records: Int[np.ndarray, "pairs time"]
) -> Bool[np.ndarray, "pairs classes time"]:
    """A mask for each of `CLASSES`. Together they cover each position up to the answer once."""
    edited, in_document = pairs.clean != pairs.corrupted, records >= 0
    rows, positions = np.nonzero(edited & in_document)
    record_edited = np.zeros((len(records), records.max() + 1), bool)
    record_edited[rows, records[rows, positions]] = True
    anchor = np.take_along_axis(record_edited, np.maximum(records, 0), 1) & in_document
    classes = [edited, anchor & ~edited, in_document & ~anchor, ~in_document & ~edited]
    return np.stack(classes, 1) & (np.arange(edited.shape[1]) <= pairs.position[:, None, None])
