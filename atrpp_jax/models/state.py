"""Whether a mixer's carry shows what it remembers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from atrpp_jax.models import programs
from atrpp_jax.models.mixer import Mixer
from atrpp_jax.models.registry import SHIPPED


def hides_its_state(mixers: Sequence[Mixer]) -> bool:
    """Whether the carry of a model with these mixers is no measure of what it stores."""
    return any(map(carries_its_inputs, mixers))


@lru_cache(maxsize=1024)
def carries_its_inputs(mixer: Mixer) -> bool:
    """Whether it has no carry of its own, or one that holds all its inputs, to read them again.

    Such a carry gains a row of the width with each token, and no weight has touched what it gains.
    Attention and a recurrence can both be written so, and the carry cannot tell which this is.
    """
    if type(mixer) in SHIPPED.values():
        return False
    if mixer.replays_inputs:
        return True
    shorter, longer = (_numbers_in_carry(mixer, time) for time in (7, 8))
    gained = longer - shorter
    return gained.keys() == {"free of weights"} and gained.total() >= mixer.config.width


def _numbers_in_carry(mixer: Mixer, time: int) -> Counter[str]:
    """How many depend on some parameter, and how many on none."""
    x = jax.ShapeDtypeStruct((1, time, mixer.config.width), jnp.float32)
    variables = jax.eval_shape(lambda x: mixer.init(jax.random.key(0), x, None), x)
    params = nn.meta.unbox(variables.get("params", {}))

    def carry(params: Any, x: Any) -> Any:
        return mixer.apply({"params": params}, x, None)[1]

    program = jax.make_jaxpr(carry)(params, x).jaxpr
    weights = set(map(id, program.invars[:-1]))
    counts: Counter[str] = Counter()
    arrays: list[Any] = list(program.outvars)
    for array in arrays:
        steps = programs.needed_equations(program.replace(outvars=[array]))
        is_free = weights.isdisjoint(id(read) for step in steps for read in step.invars)
        if jnp.issubdtype(array.aval.dtype, jnp.inexact):
            counts["free of weights" if is_free else "weighted"] += array.aval.size
    return counts
