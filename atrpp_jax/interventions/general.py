"""One site of a backbone in every layer, by running the whole model again for each patch."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from atrpp_jax.interventions.model_outputs import check_inputs
from atrpp_jax.interventions.pairs import Masks, Pairs, Patched, checked
from atrpp_jax.interventions.patcher import Patcher, tapped
from atrpp_jax.interventions.patches import Batch, Held, Masked, Patch, patch_pairs
from atrpp_jax.interventions.protocol import SignatureConfig
from atrpp_jax.interventions.sites import find_swaps
from atrpp_jax.interventions.taps import taps_at
from atrpp_jax.models.backbone import Backbone, Params


def patch_layers(
    model: Backbone,
    params: Params,
    pairs: Pairs,
    site: str = "block_input",
    masks: Masks | None = None,
    memory_gb: float = SignatureConfig.memory_gb,
    on_progress: Callable[[float], object] = lambda pairs: None,
) -> Patched:
    """Copies a site's clean activation into the corrupted run, for each layer and each mask.

    It takes and gives what `cone.patch_layers` does.
    """
    pairs, masks = checked(pairs, masks)
    found = find_swaps(model, site, masks)
    check_inputs(model, {"params": params}, np.concatenate(pairs[:2]), pairs.answer)
    patcher = Patcher(tapped(model), {"params": params}, memory_gb)
    count, per_layer, time = masks.shape

    layers = [layer for layer, swaps in enumerate(found.by_layer) if swaps]
    is_from_clean, patches = {}, []
    covered = found.covered(masks).swapaxes(0, 1)
    for layer in layers:
        chosen = []
        for in_block, from_clean in found.by_layer[layer]:
            (tap,) = taps_at(patcher.taps(time), f"blocks_{layer}/{in_block.path}", "site")
            is_from_clean[tap] = from_clean
            chosen.append((tap, found.head is None or np.arange(tap.heads) == found.head))
        patches += [Patch([Masked(tap, mask, heads) for tap, heads in chosen]) for mask in covered]

    def source(batch: Batch) -> Held:
        runs = [batch.clean if is_from_clean[tap] else batch.corrupted for tap in batch.taps]
        return Held([run.held.values[index] for index, run in enumerate(runs)])

    result = patch_pairs(
        patcher, pairs, patches, None, source, lambda runs: on_progress(runs / len(patches))
    )
    patched = np.full((count, model.config.layers, per_layer), np.nan, np.float32)
    patched[:, layers] = result.patched.reshape(count, len(layers), per_layer)
    return result._replace(patched=patched)
