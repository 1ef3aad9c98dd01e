"""Names what a user's site stands for, so that moving it never returns its old heatmap.

A site changes no output of its mixer, so the record of the mixer's behaviour cannot see it.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from atrpp_jax.interventions.sites import find_swaps
from atrpp_jax.interventions.taps import Tap, with_arrays
from atrpp_jax.models import programs
from atrpp_jax.models.backbone import Backbone
from atrpp_jax.models.block import Block
from atrpp_jax.models.registry import is_own

_LENGTH = 8


def own_site_hashes(model: Backbone, names: Sequence[str]) -> dict[str, list[str]]:
    """For each of these sites that lies in a user's mixer, a hash of its place in each of them."""
    hashes = {}
    for name in names:
        site = find_swaps(model, name)
        found = {
            _place(block, swap.site, site.head is not None): None
            for block, swaps in zip(model.detached_blocks, site.by_layer, strict=True)
            for swap in swaps
            if is_own(block.mixer) and swap.site.path.startswith("mixer/")
        }
        if found:
            hashes[name] = list(found)
    return hashes


@lru_cache(maxsize=256)
def _place(block: Block, site: Tap, by_head: bool) -> str:
    """A hash of the block's program, with an operation put in at the site, and its axes."""

    def marked(key: Any, x: Any) -> Any:
        params = nn.meta.unbox(block.init(key, x)["params"])
        run = partial(block.apply, {"params": params}, x)
        return with_arrays(run, [site], lambda _, value: jax.lax.optimization_barrier(value))

    x = jax.ShapeDtypeStruct((1, _LENGTH, block.config.width), jnp.float32)
    digest = programs.digest(marked, jax.eval_shape(jax.random.key, 0), x)
    batch = [axis for axis, size in enumerate(site.shape) if size == 1 and axis != site.head_axis]
    axes = (*batch[:1], site.token_axis, *([site.head_axis] if by_head else []))
    return f"{digest.whole} {axes}"
