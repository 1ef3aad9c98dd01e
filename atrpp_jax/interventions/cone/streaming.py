"""Whether the fast path can patch a site of a user's mixer.

It feeds a sequence in pieces. The carry contract makes the mixer's outputs the same that way, but
not what is inside it: a sum that starts again in each piece is one example.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from atrpp_jax.devices import COMPILE_MODEL
from atrpp_jax.errors import InputError
from atrpp_jax.interventions.sites import SiteSwaps
from atrpp_jax.interventions.taps import Tap, with_taps
from atrpp_jax.models import costs, programs
from atrpp_jax.models.backbone import Backbone
from atrpp_jax.models.block import Block
from atrpp_jax.models.contract import TOLERANCE, perturbed
from atrpp_jax.models.registry import is_own

_ROWS = 2


def can_stream(model: Backbone, site: SiteSwaps, starts: tuple[int, ...], length: int) -> bool:
    """Whether blocks fed from these start positions give the site its values in the whole model.

    Tests hold the shipped mixers to that.
    """
    if not model.own_mixers:
        return True
    return _blocks_can_run_alone(model) and all(
        _is_alike_in_pieces(block, swap.site, starts, length)
        for block, swaps in zip(model.detached_blocks, site.by_layer, strict=True)
        for swap in swaps
        if is_own(block.mixer) and swap.site.path.startswith("mixer/")
    )


@lru_cache(maxsize=256)
def _blocks_can_run_alone(model: Backbone) -> bool:
    """False if a mixer reads its depth from its module's path, which a lone block lacks."""

    def whole(params: Any, tokens: Any) -> Any:
        return model.apply({"params": params}, tokens)

    def block_by_block(params: Any, tokens: Any) -> Any:
        embedded: Any = model.apply({"params": params}, tokens, method="embed")
        x = embedded.x
        for layer, block in enumerate(model.detached_blocks):
            x, _ = block.apply(
                {"params": model.block_params(params, layer)}, x, None, None, embedded.in_query
            )
        return model.apply({"params": params}, x, method="logits")

    inputs = costs.parameter_shapes(model), jax.ShapeDtypeStruct((1, 2), jnp.int32)
    return programs.digest(whole, *inputs) == programs.digest(block_by_block, *inputs)


@lru_cache(maxsize=256)
def _is_alike_in_pieces(block: Block, site: Tap, starts: tuple[int, ...], length: int) -> bool:
    if site.growing_axes:  # A row of attention weights has an entry for every other token.
        return False
    random = np.random.RandomState(0)
    x = random.randn(_ROWS, length, block.config.width).astype(np.float32)
    params = nn.meta.unbox(jax.jit(block.init)(jax.random.key(0), x[:, :2])["params"])
    params = perturbed(params, random)

    @partial(jax.jit, compiler_options=COMPILE_MODEL)
    def feed(piece: Any, carry: Any) -> tuple[Any, Any]:
        run: Any = partial(block.apply, {"params": params}, piece, carry)
        (_, carry), (view,) = with_taps(run, [site], lambda _, view: view)
        return view, carry

    def values(cuts: Sequence[int]) -> np.ndarray | None:
        """None if some piece has other entries than one for each of its rows and tokens."""
        pieces, carry = [], None
        for start, end in itertools.pairwise(sorted({0, *cuts, length})):
            try:
                with jax.default_matmul_precision("highest"):
                    piece, carry = feed(x[:, start:end], carry)
            except InputError:  # The site is not called once in this piece.
                return None
            if piece.shape != (_ROWS, end - start, site.heads, site.channels):
                return None
            pieces.append(np.asarray(piece, complex))
        return np.concatenate(pieces, 1)

    whole = values(())
    for cuts in ((1,), starts):  # A cut after one token moves every boundary between chunks.
        if whole is None or (in_pieces := values(cuts)) is None:
            return False
        if not abs(in_pieces - whole).max() <= TOLERANCE * abs(whole).max():
            return False
    return True
