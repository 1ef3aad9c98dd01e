"""Losses that a mixer adds to the task's, such as one that balances a router.

A mixer sows one with `self.sow("losses", "balance", value)`. Any sown value counts that has the
word `loss` or `losses` in its name or in that of its collection. Training minimises

    cross-entropy + mean over rows of (sum over layers and sown values of mean(value))

Each row is run alone, so that the sum does not depend on how devices divide a batch.
"""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from jaxtyping import Array, Bool, Float

from atrpp_jax.errors import bad_value
from atrpp_jax.models import modes, programs
from atrpp_jax.models.mixer import Mixer


def names_a_loss(*names: str) -> bool:
    """Whether one of these has the word, as `aux_loss` and `AuxLoss` do and `lossless` does not."""
    return any(re.search(r"((?<![a-z])l|L)oss(es)?(?![a-z])", name) for name in names)


@lru_cache(maxsize=1024)
def sown_by(mixer: Mixer) -> tuple[tuple[str, str], ...]:
    """The collection and the name of each loss that it sows in training. It compiles nothing."""
    found: dict[tuple[str, str], None] = {}

    def sow(module: nn.Module, col: str, name: str, *_: Any, **__: Any) -> bool:
        if names_a_loss(col, name) and not module.is_initializing():
            found[col, name] = None
        return False

    with mock.patch.object(nn.Module, "sow", sow), programs.traced_afresh():
        modes.trace_training(mixer)
    return tuple(found)


def check_reach_training(name: str, mixer: Mixer) -> None:
    """Flax drops, without a word, what is sown in a transform that does not list its collection."""
    if not (losses := sown_by(mixer)):
        return
    _, sown = modes.trace_training(mixer, mutable=[collection for collection, _ in losses])
    kept = {(path[0], path[-1]) for path in traverse_util.flatten_dict(sown)}
    for collection, loss in losses:
        if (collection, loss) not in kept:
            problem = f"this mixer sows {loss} inside an nn.scan, nn.vmap or nn.RNN that drops it"
            remedy = f"give that variable_axes={{{collection!r}: 0}}, or sow it outside"
            raise bad_value("model.name", name, f"{problem}; {remedy}")


def losses_in(sown: Any) -> list[Array]:
    """Each array of the sown collections that is a loss."""
    by_path = traverse_util.flatten_dict(sown)
    return jax.tree.leaves([by_path[path] for path in by_path if names_a_loss(path[0], path[-1])])


def total(sown: Any, is_real: Bool[Array, "1 time"]) -> Float[Array, ""]:
    """For one row. A loss that is given for each token leaves the padding out."""

    def mean(loss: Array) -> Array:
        is_per_token = jnp.shape(loss) == is_real.shape
        return jnp.mean(loss, dtype=jnp.float32, where=is_real if is_per_token else None)

    return sum(map(mean, losses_in(sown)), jnp.zeros(()))
