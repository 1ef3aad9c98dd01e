"""The general path: patch any module of any Linen model by running the whole model again."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from atrpp_jax import devices
from atrpp_jax.errors import bad_value
from atrpp_jax.interventions.interception import record, swap
from atrpp_jax.interventions.pairs import Masks, Pairs, Patched, check_range, checked, padded_chunks
from atrpp_jax.interventions.sites import Swap, find_port, head_mask
from atrpp_jax.models.backbone import Backbone, Params

_TOKENS_PER_CALL = 4096


def patch_module(
    model: nn.Module, variables: Any, pairs: Pairs, path: str, masks: Masks | None = None
) -> Patched:
    """Copies one module's clean output into the corrupted run, once for each mask.

    The model need not be causal.

    Args:
      model: Maps tokens `[batch, time]` to logits `[batch, time, answers]`.
      variables: What `model.apply` takes.
      pairs: The clean and corrupted tokens.
      path: The module's names from the root, joined by slashes: `blocks_1/mixer_output`.
      masks: The positions that each patch covers. By default, each position alone.

    Returns:
      Log-probabilities, with `patched` of shape `[pairs, patches]`.
    """
    return _patch(model, variables, *checked(pairs, masks), (Swap(path),), None)


def patch_layers(
    model: Backbone, params: Params, pairs: Pairs, site: str, masks: Masks | None = None
) -> Patched:
    """As `cone.patch_layers`."""
    pairs, masks = checked(pairs, masks)
    port, results = find_port(model, site, masks), {}
    for layer, mixer in enumerate(model.mixers):
        if port.exists_in(mixer):
            swaps = tuple(each._replace(path=f"blocks_{layer}/{each.path}") for each in port.swaps)
            heads = head_mask(port, model.config.heads)
            results[layer] = _patch(
                model, {"params": params}, pairs, port.covered(masks), swaps, heads
            )
    patched = np.full((len(masks), len(model.mixers), masks.shape[1]), np.nan, np.float32)
    for layer, result in results.items():
        patched[:, layer] = result.patched
    return result._replace(patched=patched)


@dataclasses.dataclass(frozen=True)
class _Static:
    """Lets `jit` key on any module, even one with a list for a field."""

    model: nn.Module = dataclasses.field(compare=False)
    identity: int


def _patch(
    model: nn.Module,
    variables: Any,
    pairs: Pairs,
    masks: Masks,
    swaps: tuple[Swap, ...],
    heads: Any,
) -> Patched:
    count, patches, time = masks.shape
    logits: Any = jax.eval_shape(lambda *inputs: model.apply(*inputs), variables, pairs.clean[:1])
    if getattr(logits, "shape", ())[:-1] != (1, time):
        remedy = "return logits of shape [batch, time, answers]"
        raise bad_value("model", type(model).__name__, remedy)
    check_range("answer", pairs.answer, logits.shape[-1])
    if isinstance(model, Backbone):
        check_range("tokens", np.stack(pairs[:2]), len(model.vocabulary.parts))

    calls = -(-patches * time // (_TOKENS_PER_CALL * jax.local_device_count()))
    chunks = padded_chunks(patches, devices.shareable(-(-patches // calls)))
    static, variables = _Static(model, id(model)), devices.replicate(variables)
    result = Patched(*(np.empty(shape, np.float32) for shape in (count, count, (count, patches))))
    with jax.default_matmul_precision("highest"):
        for index in range(count):
            pair = Pairs(*(field[index] for field in pairs))
            clean, corrupted, sources = _baselines(static, swaps, variables, pair)
            result.clean[index], result.corrupted[index] = clean, corrupted
            for rows in chunks:
                chunk = devices.split_rows(masks[index, rows])
                result.patched[index, rows] = _patched(
                    static, swaps, variables, pair, sources, chunk, heads
                )
    return result


def _forward(static: _Static, variables: Any, tokens: Array, pair: Pairs) -> Callable[[], Array]:
    def run() -> Array:
        logits: Any = static.model.apply(variables, tokens[None])
        return jax.nn.log_softmax(logits[0, pair.position].astype(jnp.float32))[pair.answer]

    return run


@partial(jax.jit, static_argnums=(0, 1))
def _baselines(
    static: _Static, swaps: tuple[Swap, ...], variables: Any, pair: Pairs
) -> tuple[Array, Array, dict[str, Array]]:
    scores = []
    sources: dict[str, Array] = {}
    for is_clean, tokens in ((True, pair.clean), (False, pair.corrupted)):
        paths = [each.path for each in swaps if each.from_clean == is_clean]
        score, seen = record(_forward(static, variables, tokens, pair), paths)
        scores.append(score)
        sources |= seen
    return scores[0], scores[1], sources


@partial(jax.jit, static_argnums=(0, 1))
def _patched(
    static: _Static,
    swaps: tuple[Swap, ...],
    variables: Any,
    pair: Pairs,
    sources: dict[str, Array],
    masks: Array,
    heads: Any,
) -> Array:
    def patch(shared: Any, masks: Array) -> Array:
        variables, pair, sources, heads = shared
        run = _forward(static, variables, pair.corrupted, pair)
        return jax.vmap(
            lambda mask: swap(run, {path: (mask[None], x) for path, x in sources.items()}, heads)
        )(masks)

    return devices.over_rows(patch, (variables, pair, sources, heads), masks)
