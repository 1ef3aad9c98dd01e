"""What a model holds at chosen sites, as labelled arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Int

from atrpp_jax.errors import bad_value
from atrpp_jax.interventions.inspector.places import Places
from atrpp_jax.interventions.pairs import padded_chunks
from atrpp_jax.interventions.patches import rows_for
from atrpp_jax.interventions.taps import Tap
from atrpp_jax.models.backbone import Backbone
from atrpp_jax.progress import progress_bar

if TYPE_CHECKING:
    import xarray as xr

LOGITS = "logits"


def read_activations(
    places: Places, tokens: Int[np.ndarray, "rows time"], sites: Sequence[str]
) -> dict[str, xr.DataArray]:
    """For each site, by `row`, `layer`, `position`, `head` and `channel`, where it has those."""
    import xarray as xr  # Slow to import.

    if "state" in sites and isinstance(places.patcher.module, Backbone):
        remedy = "a carry has no axis over tokens; get it from module.apply(..., method='stream')"
        raise bad_value("site", "state", remedy)
    named = {site: places.named(site) for site in sites if site != LOGITS}
    taps = {
        site: {layer: found[0] for layer, found in by_layer.items()}
        for site, (by_layer, _) in named.items()
    }
    wanted = tuple(dict.fromkeys(tap for site in taps.values() for tap in site.values()))
    arrays = {
        site: _blank(tokens.shape, list(by_layer.values())) for site, by_layer in taps.items()
    }

    logits = []
    size = rows_for(len(tokens), places.patcher.rows_per_call(wanted, places.time))
    with progress_bar("Reading", len(tokens), "row") as advance:
        for rows in padded_chunks(len(tokens), size):
            some_logits, values = places.patcher.run(wanted, tokens[rows], None)
            count = rows[-1] + 1 - rows[0]  # The rest is padding.
            if LOGITS in sites:
                logits.append(np.asarray(some_logits)[:count])
            for site, by_layer in taps.items():
                for index, tap in enumerate(by_layer.values()):
                    value = np.asarray(values[wanted.index(tap)])
                    arrays[site][rows, index, :, : tap.heads, : tap.channels] = value
            advance(count)

    labelled = {}
    for site, array in arrays.items():
        labels: dict[str, Any] = {"layer": list(taps[site]), "head": np.arange(array.shape[3])}
        found = xr.DataArray(array, labels, ["row", "layer", "position", "head", "channel"])
        if (head := named[site][1]) is not None:
            found = found.sel(head=head)
        elif not any(tap.has_heads for tap in taps[site].values()):
            found = found.squeeze("head", drop=True)
        labelled[site] = found.squeeze("layer", drop=True) if None in taps[site] else found
    if logits:
        labelled[LOGITS] = xr.DataArray(np.concatenate(logits), dims=["row", "position", "answer"])
    positions = np.arange(places.time)
    return {site: labelled[site].assign_coords(position=positions).rename(site) for site in sites}


def _blank(shape: tuple[int, ...], taps: Sequence[Tap]) -> np.ndarray:
    """Room for the largest of these taps in each layer. A smaller one leaves NaN."""
    heads, channels = max(tap.heads for tap in taps), max(tap.channels for tap in taps)
    kind = np.complex64 if any(tap.dtype.kind == "c" for tap in taps) else np.float32
    return np.full((shape[0], len(taps), shape[1], heads, channels), np.nan, kind)
