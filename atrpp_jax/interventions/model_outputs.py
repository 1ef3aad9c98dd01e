"""Gets logits from any Linen model, and checks that tokens and answers are in its range."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax.experimental import checkify
from jaxtyping import Array, Float, Int

from atrpp_jax.devices import COMPILE_MODEL
from atrpp_jax.errors import InputError, bad_value
from atrpp_jax.interventions.pairs import check_range
from atrpp_jax.models.backbone import Backbone


def logits_of(
    model: nn.Module, variables: Any, tokens: Int[Array, "batch time"]
) -> Float[Array, "batch time answers"]:
    """The model's output, or the part of it that is the logits."""
    output = model.apply(variables, tokens)
    if isinstance(output, Mapping) and "logits" in output:
        output = output["logits"]
    output = getattr(output, "logits", output)
    if isinstance(output, tuple | list):
        # Another array of that form could as well be the logits, and this the hidden states.
        arrays = [leaf for leaf in jax.tree.leaves(output) if isinstance(leaf, jax.Array)]
        alike = [array for array in arrays if array.shape[:-1] == tokens.shape]
        output = output[0] if len(alike) == 1 else None
    if not isinstance(output, jax.Array) or output.shape[:-1] != tokens.shape:
        remedy = "return logits [batch, time, answers]: alone, or under the name logits"
        raise bad_value("model", type(model).__name__, remedy)
    return output


def check_inputs(
    model: nn.Module, variables: Any, tokens: Int[np.ndarray, "rows time"], answers: np.ndarray
) -> None:
    """Refuses tokens and answers out of the model's range, which JAX would clamp or wrap."""
    if isinstance(model, Backbone):
        check_range("answer", answers, model.vocabulary.answers)
        check_range("tokens", tokens, len(model.vocabulary.parts))
        return
    vocabulary_sizes = []

    def run(variables: Any, row: Array) -> Array:
        def note_vocabulary(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
            if isinstance(context.module, nn.Embed) and any(given is row for given in args):
                vocabulary_sizes.append(context.module.num_embeddings)
            return call(*args, **kwargs)

        with nn.intercept_methods(note_vocabulary):
            return logits_of(model, variables, row)

    try:
        logits = jax.eval_shape(run, variables, np.zeros((1, tokens.shape[1]), np.int32))
    except InputError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())}"[:200]
        remedy = f"apply(variables, tokens) fails ({cause}); wrap it in a module that needs no more"
        raise bad_value("model", type(model).__name__, remedy) from error
    check_range("answer", answers, logits.shape[-1])
    check_range("tokens", tokens, min(vocabulary_sizes, default=2**31))
    if not vocabulary_sizes and _indexes_past_an_end(model, variables, tokens):
        remedy = "the model looks it up past the end of a table; use tokens of its vocabulary"
        raise bad_value("pairs.tokens", int(tokens.max()), remedy)


def check_unpatched_scores(model: nn.Module, clean: np.ndarray, corrupted: np.ndarray) -> None:
    """Refuses a model that gives NaN by itself, which would pass for dropped pairs."""
    if np.isnan(clean).any() or np.isnan(corrupted).any():
        remedy = "it gives NaN before any patch; check its weights, and the length of the pairs"
        raise bad_value("model", type(model).__name__, remedy)


def _indexes_past_an_end(model: nn.Module, variables: Any, tokens: np.ndarray) -> bool:
    """Whether the largest token makes the model index out of bounds, though token 0 does not."""
    checked = checkify.checkify(partial(logits_of, model), checkify.index_checks)
    run = jax.jit(checked, compiler_options=COMPILE_MODEL)
    try:
        largest_error, _ = run(variables, np.full_like(tokens[:1], tokens.max()))
        zero_error, _ = run(variables, np.zeros_like(tokens[:1]))
    except Exception:  # Checkify does not support every operation.
        return False
    return largest_error.get() is not None and zero_error.get() is None
