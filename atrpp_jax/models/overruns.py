"""Finds a mixer whose outputs rest on a read past the end of an array, such as a position table.

NumPy and PyTorch raise an error there. JAX gives the last entry, or NaN. So the mixer's program is
run twice, with each such read giving 0 and then 1. A read that a mask discards changes nothing, and
one with `mode="clip"` or a `fill_value` is what its author asked for.
"""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from atrpp_jax.devices import COMPILE_MODEL
from atrpp_jax.models.mixer import Mixer
from atrpp_jax.models.programs import inner_programs, needed_equations
from atrpp_jax.models.translated import TranslatedMixer

_TOLERANCE = 1e-5  # Of the largest output.
_WEIGHT_NOISE = 0.02  # A weight that starts at zero would hide what it multiplies.


@lru_cache(maxsize=256)
def reads_past_an_end(mixer: Mixer, length: int) -> bool:
    """On a row of this many tokens. It compiles nothing for a mixer that indexes nothing."""
    if isinstance(mixer, TranslatedMixer) and not mixer.is_jax:
        return False  # PyTorch itself raises the error, as the module is recorded.

    def first_weights(x: Any) -> Any:
        return nn.meta.unbox(mixer.init(jax.random.key(0), x[:, :2], None).get("params", {}))

    def outputs(params: Any, x: Any) -> Any:
        return mixer.apply({"params": params}, x, None)[0]

    random = np.random.RandomState(0)
    x = random.randn(1, length, mixer.config.width).astype(np.float32)
    program = jax.make_jaxpr(outputs)(jax.eval_shape(first_weights, x), x)
    if not _has_unchecked_read(program.jaxpr):
        return False

    weights = [
        (np.asarray(leaf) + _WEIGHT_NOISE * random.randn(*leaf.shape)).astype(leaf.dtype)
        for leaf in jax.tree.leaves(jax.jit(first_weights)(x))
    ]

    def run(filler: int) -> np.ndarray:
        filled = core.jaxpr_as_fun(_filled(program, filler))
        return np.asarray(jax.jit(filled, compiler_options=COMPILE_MODEL)(*weights, x)[0], float)

    first, second = run(0), run(1)
    largest = np.max(abs(first), initial=0, where=np.isfinite(first))
    return not np.allclose(first, second, rtol=0, atol=_TOLERANCE * largest, equal_nan=True)


def _has_unchecked_read(program: core.Jaxpr) -> bool:
    return any(
        _is_unchecked_read(equation) or any(map(_has_unchecked_read, inner_programs(equation)))
        for equation in needed_equations(program)
    )


def _is_unchecked_read(equation: Any) -> bool:
    """Whether it indexes an array, and was not told what to give past the end."""
    if equation.primitive not in (lax.gather_p, lax.dynamic_slice_p):
        return False
    if jax.dtypes.issubdtype(equation.outvars[0].aval.dtype, jax.dtypes.prng_key):
        return False
    if equation.primitive is lax.dynamic_slice_p:
        return not all(
            isinstance(start, core.Literal) and not start.val for start in equation.invars[1:]
        )
    mode, filler = equation.params["mode"], equation.params["fill_value"]
    if mode == lax.GatherScatterMode.CLIP:
        # `vmap` makes such a gather of `table[i]`. Unlike a `take`, it drops no axis.
        return not equation.params["dimension_numbers"].collapsed_slice_dims
    gives_nan = mode == lax.GatherScatterMode.FILL_OR_DROP and np.isnan(filler)
    return bool(gives_nan or mode == lax.GatherScatterMode.PROMISE_IN_BOUNDS)


def _filled(value: Any, filler: int) -> Any:
    """A program, or any setting of an equation, with such reads giving the filler past the end."""
    if isinstance(value, core.Jaxpr):  # First, since in JAX 0.12 the two classes are one.
        return value.replace(eqns=[_filled_equation(equation, filler) for equation in value.eqns])
    if isinstance(value, core.ClosedJaxpr):
        return value.replace(jaxpr=_filled(value.jaxpr, filler))
    return tuple(_filled(item, filler) for item in value) if type(value) is tuple else value


def _filled_equation(equation: Any, filler: int) -> Any:
    settings = {name: _filled(value, filler) for name, value in equation.params.items()}
    if not _is_unchecked_read(equation):
        return equation.replace(params=settings)
    if equation.primitive is lax.gather_p:
        filling = {"mode": lax.GatherScatterMode.FILL_OR_DROP, "fill_value": filler}
        return equation.replace(params=settings | filling)
    read = jax.jit(partial(_filled_slice, settings["slice_sizes"], filler))
    (call,) = jax.make_jaxpr(read)(*(variable.aval for variable in equation.invars)).eqns
    return equation.replace(primitive=call.primitive, params=call.params)


def _filled_slice(sizes: tuple[int, ...], filler: int, array: Any, *starts: Any) -> Any:
    """JAX would move the whole slice back, until it fits."""
    overruns = (jnp.array(starts) > np.subtract(array.shape, sizes)).any()
    return jnp.where(overruns, array.dtype.type(filler), lax.dynamic_slice(array, starts, sizes))
