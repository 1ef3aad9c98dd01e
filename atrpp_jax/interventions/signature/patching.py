"""A backbone and its weights as the one function that measurement needs."""

from __future__ import annotations

from collections.abc import Callable

from atrpp_jax.interventions import cone, general
from atrpp_jax.interventions.pairs import Masks, Pairs, Patched
from atrpp_jax.interventions.protocol import SignatureConfig
from atrpp_jax.interventions.signature.measurement import LayerPatcher
from atrpp_jax.models.backbone import Backbone, Params


def patcher(
    model: Backbone,
    params: Params,
    config: SignatureConfig,
    on_progress: Callable[[float], object] = lambda swaps: None,
) -> LayerPatcher:
    """By the path that `signature.path` names. Progress is in swaps: a mask of a pair is one."""

    def patch(pairs: Pairs, site: str, masks: Masks) -> Patched:
        def on_pairs(done: float) -> None:
            on_progress(done * masks.shape[1])

        path = general if config.path == "general" else cone
        return path.patch_layers(model, params, pairs, site, masks, config.memory_gb, on_pairs)

    return LayerPatcher(patch, starts_unmixed=not model.config.local.applies_to("embeddings"))
