"""Patches a module of any Linen model, by its path. Nothing is kept between calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import numpy as np

from atrpp_jax.errors import bad_value
from atrpp_jax.interventions.inspector.copying import copy_patches
from atrpp_jax.interventions.inspector.places import taps_that_matter
from atrpp_jax.interventions.model_outputs import check_inputs, check_unpatched_scores
from atrpp_jax.interventions.pairs import Masks, Pairs, Patched, checked
from atrpp_jax.interventions.patcher import Patcher, Tapped
from atrpp_jax.interventions.patches import Masked, Patch
from atrpp_jax.interventions.taps import taps_at
from atrpp_jax.models.programs import traced_afresh


def patch_module(
    model: nn.Module,
    variables: Any,
    pairs: Pairs,
    path: str | Sequence[str],
    masks: Masks | None = None,
) -> Patched:
    """Copies one module's clean output into the corrupted run, once for each mask.

    The model need not be causal. If the module returns several arrays, the patch covers each one
    that has an entry for every token.

    Args:
      model: Maps tokens `[batch, time]` to logits `[batch, time, answers]`.
      variables: What `model.apply` takes.
      pairs: The clean and corrupted tokens.
      path: The module's names from the root, joined by slashes: `blocks_1/mixer_output`. A list
        of paths patches all those modules at once.
      masks: The positions that each patch covers. By default, each position alone.

    Returns:
      Log-probabilities, with `patched` of shape `[pairs, patches]`.
    """
    pairs, masks = checked(pairs, masks)
    paths = list(path) if isinstance(path, list | tuple) else [path]
    if not paths or not all(isinstance(name, str) for name in paths):
        raise bad_value("path", path, "join the module's names by slashes, as in 'block/attention'")
    variables = nn.meta.unbox(variables)
    check_inputs(model, variables, np.concatenate([pairs.clean, pairs.corrupted]), pairs.answer)

    patcher = Patcher(Tapped(model), variables)
    found = patcher.taps(masks.shape[-1])
    taps = [
        tap
        for name in paths
        for tap in taps_that_matter(taps_at(found, str(name).strip("/"), "path"))
    ]
    patches = [Patch([Masked(tap, mask) for tap in taps]) for mask in masks.swapaxes(0, 1)]
    with traced_afresh():  # So that an edit shows even in a part under `nn.jit`.
        result = copy_patches(patcher, pairs, patches, "corrupted")
    check_unpatched_scores(model, result.clean, result.corrupted)
    return result
