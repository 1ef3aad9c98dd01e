"""The general path: patch any module of any Linen model by running the whole model again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from atrpp_jax.errors import bad_value
from atrpp_jax.interventions.interception import record, swap
from atrpp_jax.interventions.pairs import Masks, Pairs, Patched, check_range, checked, padded_chunks


def patch_module(
    model: nn.Module,
    variables: Any,
    pairs: Pairs,
    path: str,
    masks: Masks | None = None,
    tokens_per_call: int = 4096,
) -> Patched:
    """Copies one module's clean output into the corrupted run, once for each mask.

    The model need not be causal.

    Args:
      model: Maps tokens `[batch, time]` to logits `[batch, time, answers]`.
      variables: What `model.apply` takes.
      pairs: The clean and corrupted tokens.
      path: The module's names from the root, joined by slashes: `blocks_1/mixer_output`.
      masks: The positions that each patch covers. By default, each position alone.
      tokens_per_call: Bounds the memory: about this many tokens are in flight at once.

    Returns:
      Log-probabilities, with `patched` of shape `[pairs, patches]`.
    """
    pairs, masks = checked(pairs, masks)
    count, patches, time = masks.shape
    logits: Any = jax.eval_shape(model.apply, variables, pairs.clean[:1])
    if getattr(logits, "shape", ())[:-1] != (1, time):
        raise bad_value(
            "model", type(model).__name__, "return logits of shape [batch, time, answers]"
        )
    check_range("answer", pairs.answer, logits.shape[-1])

    def forward(variables: Any, tokens: Array) -> Callable[[], Any]:
        return lambda: model.apply(variables, tokens[None])

    def log_probability(logits: Array, pair: Pairs) -> Array:
        return jax.nn.log_softmax(logits[0, pair.position].astype(jnp.float32))[pair.answer]

    @jax.jit
    def baselines(variables: Any, pair: Pairs) -> tuple[Array, Array, Array]:
        clean, source = record(forward(variables, pair.clean), path)
        corrupted = forward(variables, pair.corrupted)()
        return log_probability(clean, pair), log_probability(corrupted, pair), source

    @jax.jit
    def patched(variables: Any, pair: Pairs, source: Array, masks: Array) -> Array:
        def one(mask: Array) -> Array:
            return log_probability(
                swap(forward(variables, pair.corrupted), path, mask[None], source), pair
            )

        return jax.vmap(one)(masks)

    calls = -(-patches * time // tokens_per_call)
    chunks = padded_chunks(patches, -(-patches // calls))
    result = Patched(*(np.empty(shape, np.float32) for shape in (count, count, (count, patches))))
    with jax.default_matmul_precision("highest"):
        for index in range(count):
            pair = Pairs(*(field[index] for field in pairs))
            result.clean[index], result.corrupted[index], source = baselines(variables, pair)
            for rows in chunks:
                result.patched[index, rows] = patched(variables, pair, source, masks[index, rows])
    return result
