"""Gives a carry to a mixer that is written over the whole sequence, as `__call__(self, x)`.

That carry is all the earlier inputs, and each new piece runs the mixer on them again. The outputs
are exact, but the carry says nothing of how the mixer remembers.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from atrpp_jax.errors import bad_value
from atrpp_jax.models.layers import TRAINING

Tokens = Float[Array, "batch time width"]
Run = Callable[[Any, Tokens], Any]  # From a mixer and a whole sequence, to its outputs.

# Arguments by which a module is told its mode, with the value that each has in training.
_MODES = {
    "deterministic": False,
    "inference": False,
    "train": True,
    "training": True,
    "is_training": True,
}
_NO_CARRIES = (*_MODES, "mask", "attention_mask", "attn_mask", "key", "rng", "rngs")
_CHUNKS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_RARER_CHUNKS = (3, 5, 6, 10, 12, 20, 24, 25, 40, 48, 50, 96, 100, 192, 200)


@cache
def with_carry(kind: Any) -> Any:
    """The class of a mixer itself if it takes a carry, and otherwise a subclass that does."""
    if _takes_carry(kind.__call__):
        return kind

    def run(mixer: Any, x: Tokens) -> Any:
        return kind.__call__(mixer, x, **mode_arguments(kind.__call__, mixer.has_rng(TRAINING)))

    def call(mixer: Any, x: Tokens, carry: Tokens | None) -> tuple[Tokens, Tokens]:
        return replay(run, mixer, x, carry)

    call.__name__ = "__call__"  # Flax's interceptors go by the name.
    members = {"__module__": kind.__module__, "__call__": call, "replays_inputs": True}
    return type(kind.__name__, (kind,), members)


def replay(
    run: Run,
    mixer: Any,
    x: Tokens,
    earlier: Tokens | None,
    length_for: Callable[[int], int] | None = None,
    to_add_a_loss: str = "write self.sow('losses', NAME, number)",
) -> tuple[Tokens, Tokens]:
    """The outputs for x, which follows the earlier inputs, and all the inputs so far.

    `length_for` gives the length to which that many tokens must be padded. Without it, that is
    found by tracing.
    """
    inputs = x if earlier is None else jnp.concatenate([earlier, x], 1)
    time = inputs.shape[1]
    length_for = length_for or partial(_traced_length, run, mixer.clone(parent=None, name=None))
    padding = length_for(time) - time
    # It is causal, so tokens after the end change nothing. Zeros could, by giving NaN.
    padded = jnp.pad(inputs, ((0, 0), (0, padding), (0, 0)), "edge") if padding else inputs
    y = _output(mixer, run(mixer, padded), padded.shape, to_add_a_loss)
    return y[:, time - x.shape[1] : time], inputs


def length_that_it_takes(takes: Callable[[int], bool], time: int) -> int:
    """Many mixers insist on whole chunks. If no padding helps, the mixer will say what is wrong."""
    usual, rarer = ({time + -time % chunk for chunk in sizes} for sizes in (_CHUNKS, _RARER_CHUNKS))
    return next(filter(takes, sorted(usual) + sorted(rarer - usual)), time)


def mode_arguments(call: Callable[..., Any], training: bool) -> dict[str, bool]:
    """Those of `deterministic`, `train` and their like that the function takes, set for a mode."""
    names = inspect.signature(call).parameters
    return {name: value == training for name, value in _MODES.items() if name in names}


def _takes_carry(call: Callable[..., Any]) -> bool:
    """Whether a method has an argument after `self` and `x` that can be one."""
    arguments = list(inspect.signature(call).parameters.values())
    in_order = [one.name for one in arguments if one.kind <= one.POSITIONAL_OR_KEYWORD]
    if len(in_order) < 2:  # As in `*args`.
        return True
    return len(in_order) > 2 and in_order[2] not in _NO_CARRIES


def _output(mixer: Any, returned: Any, shape: tuple[int, ...], to_add_a_loss: str) -> Tokens:
    """The first of what it returns. The rest may be attention weights, or a last state."""
    y, *rest = returned if isinstance(returned, tuple | list) else (returned,)
    if getattr(y, "shape", None) != shape:
        remedy = "this mixer takes no carry, so it must return y, with the shape of x"
        raise bad_value("model.name", mixer.config.name, remedy)
    if any(isinstance(one, jax.Array) and not one.shape and one.dtype.kind == "f" for one in rest):
        remedy = (
            "this mixer returns a number beside y, which training would ignore; to add it to the "
            f"loss, {to_add_a_loss}, and return y alone"
        )
        raise bad_value("model.name", mixer.config.name, remedy)
    return y


@lru_cache(maxsize=1024)
def _traced_length(run: Run, mixer: Any, time: int) -> int:
    def takes(length: int) -> bool:
        def trace(x: Tokens) -> Any:
            return mixer.init(jax.random.key(0), x, method=run)

        try:
            jax.eval_shape(trace, jax.ShapeDtypeStruct((1, length, mixer.config.width), "float32"))
        except Exception:  # Whatever a mixer raises for a length that it cannot take.
            return False
        return True

    with ThreadPoolExecutor(1) as apart:  # So that a patcher does not take these tries for calls.
        return apart.submit(length_that_it_takes, takes, time).result()
