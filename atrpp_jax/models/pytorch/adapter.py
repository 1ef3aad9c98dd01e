"""Makes a mixer's class from a PyTorch module's."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import Any

from atrpp_jax.errors import InputError, bad_value
from atrpp_jax.models.mixer import Mixer
from atrpp_jax.models.translated import class_for


def from_torch(make: Callable[..., Any]) -> type[Mixer]:
    """A mixer that does what a PyTorch module does, for `register_mixer`.

    It is translated to JAX, and a run checks its outputs and gradients against PyTorch's own.
    Training runs it as after `train()`, and all else as after `eval()`.

    Args:
      make: A subclass of `torch.nn.Module`, or a function that builds one. It is called with the
        width, and its other arguments become options if their defaults are numbers, text or True
        or False. `forward(x)` maps `[batch, time, width]` to the same shape, causally. A module
        with `forward(x, carry)` keeps the contract of `Mixer` instead.
    """
    if not importlib.util.find_spec("torch"):
        raise InputError("from_torch needs PyTorch; install atrpp-jax with the extra [torch]")
    import torch

    from atrpp_jax.models.pytorch.mixer import TorchMixer

    if isinstance(make, torch.nn.Module) or not callable(make):
        remedy = "give the module's class, or a function from the width to a module"
        raise bad_value("make", type(make).__name__, remedy)
    return class_for(make, TorchMixer)
