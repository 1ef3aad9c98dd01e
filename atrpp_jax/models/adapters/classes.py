"""Makes a mixer's class from a module's. Each library is imported only when it is used."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from atrpp_jax.errors import bad_value
from atrpp_jax.models.mixer import Mixer
from atrpp_jax.models.translated import class_for


def from_nnx(make: Callable[..., Any]) -> type[Mixer]:
    """A mixer that runs a module of Flax NNX, for `register_mixer`.

    Each `nnx.Param` is trained. Training runs it as after `train()`, and all else as after
    `eval()`.

    Args:
      make: A subclass of `nnx.Module`, or a function that builds one. It is called with the width
        and `rngs`, and its other arguments become options if their defaults are numbers, text or
        True or False. `__call__(x)` maps `[batch, time, width]` to the same shape, causally. A
        module with `__call__(x, carry)` keeps the contract of `Mixer` instead.
    """
    from flax import nnx

    from atrpp_jax.models.adapters.nnx import NnxMixer

    if isinstance(make, nnx.Module) or not callable(make):
        remedy = "give the module's class, or a function of (width, rngs) that builds one"
        raise bad_value("make", type(make).__name__, remedy)
    return class_for(make, NnxMixer, given=("rngs",))


def from_equinox(make: Callable[..., Any]) -> type[Mixer]:
    """A mixer that runs a module of Equinox on each row, for `register_mixer`.

    All its floating-point arrays are trained. Outside training it runs in `inference_mode`.

    Args:
      make: A subclass of `eqx.Module`, or a function that builds one. It is called with the width
        and `key`, and its other arguments become options if their defaults are numbers, text or
        True or False. `__call__(x)` maps one row, `[time, width]`, to the same shape, causally.
        A module with `__call__(x, carry)` keeps the contract of `Mixer` for one row instead.
    """
    import equinox as eqx

    from atrpp_jax.models.adapters.equinox import EquinoxMixer

    if isinstance(make, eqx.Module) or not callable(make):
        remedy = "give the module's class, or a function of (width, key) that builds one"
        raise bad_value("make", type(make).__name__, remedy)
    return class_for(make, EquinoxMixer, given=("key",))
