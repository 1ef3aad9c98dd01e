"""Stops XLA from computing a small array again for each element of a large one."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Shaped


def computed_once(x: Shaped[Array, "*shape"]) -> Shaped[Array, "*shape"]:
    """`x` itself, by way of an operation that is never fused with those that read it.

    On a CPU, XLA folds a sine or the end of a running sum into each loop that uses the result. It
    drops `optimization_barrier` before that, and turns a scatter to one place into a plain copy.
    """
    return jnp.zeros((2, *x.shape), x.dtype).at[np.arange(2)].set(x, unique_indices=True)[0]
