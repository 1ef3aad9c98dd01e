"""Builds a user's PyTorch module from a seed."""

from __future__ import annotations

import contextlib
import copy
import pickle
import random
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from atrpp_jax.errors import bad_value
from atrpp_jax.models.auxiliary_losses import names_a_loss
from atrpp_jax.models.pytorch import lines

_GLOBAL_GENERATORS = threading.RLock()


class Recipe(NamedTuple):
    """All that is needed to build one module."""

    kind: Any  # The mixer's class. A new one is made whenever code may have been edited.
    width: int
    options: tuple[tuple[str, Any], ...]

    def build(self, seed: int = 0) -> torch.nn.Module:
        """A new module, with the starting weights of that seed."""
        with seeded(seed):
            module = self.kind.make(self.width, **dict(self.options))
        if not isinstance(module, torch.nn.Module):
            raise bad_value("make", self.kind.__name__, "it must give a torch.nn.Module")
        for name, parameter in module.named_parameters():
            if problem := _why_untrainable(parameter):
                fact = lines.noted(f"its parameter {name}", lines.creating(module, name))
                raise bad_value("module", type(module).__name__, f"{fact} {problem}")
        return module

    @contextlib.contextmanager
    def borrowed(self, seed: int = 0) -> Iterator[torch.nn.Module]:
        """A new module to call. Any part of it that the user holds too is put back as it was."""
        module = self.build(seed)
        with contextlib.ExitStack() as undoing:
            for part in module.modules():
                _keep(vars(part), undoing, depth=2)
            yield module


def trained(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Its parameters by name, but for frozen ones."""
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}


def fixed(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Its buffers and its frozen parameters, by name."""
    frozen = {name: one for name, one in module.named_parameters() if not one.requires_grad}
    return dict(module.named_buffers()) | frozen


def check_builds_anew(recipe: Recipe) -> None:
    """Refuses a function that hands out weights which exist already, before any is touched."""
    first, second = recipe.build(), recipe.build()
    for name, weight in trained(first).items():
        if any(weight is other for other in second.parameters()):
            remedy = f"it gives the same parameter {name} on every call; build it within the call"
            raise bad_value("make", recipe.kind.__name__, remedy)


def losses_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """What the last call left for training to add to the loss, by name.

    A module often keeps the very loss that one of its parts keeps. That counts once.
    """
    losses: dict[str, torch.Tensor] = {}
    for path, part in module.named_modules():
        if hasattr(part, "get_auxiliary_loss"):  # As in zoology.
            found = {"auxiliary_loss": part.get_auxiliary_loss()}  # type: ignore[operator]
        else:
            found = {name: value for name, value in vars(part).items() if names_a_loss(name)}
        for name, value in found.items():
            is_new = all(value is not other for other in losses.values())
            if is_new and isinstance(value, torch.Tensor) and value.is_floating_point():
                losses[f"{path}.{name}".lstrip(".")] = value
    return losses


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Meanwhile, the global generators of PyTorch, NumPy and Python follow the seed."""
    with _GLOBAL_GENERATORS, torch.random.fork_rng(devices=[]):
        of_numpy, of_python = np.random.get_state(), random.getstate()
        torch.manual_seed(seed)
        np.random.seed([seed, 1])  # All three are Mersenne twisters, and must not draw alike.
        random.seed(f"python {seed}")
        try:
            yield
        finally:
            np.random.set_state(of_numpy)
            random.setstate(of_python)


def state_of_other_generators() -> bytes:
    """It changes with every draw from the global generator of NumPy or of Python."""
    return pickle.dumps((np.random.get_state(), random.getstate()))


def _keep(value: Any, undoing: contextlib.ExitStack, depth: int) -> None:
    """Has the stack restore a tensor's values, or a container's items down to this depth."""
    if isinstance(value, torch.Tensor) and not value.requires_grad:
        undoing.callback(_refill, value, value.clone())
    elif isinstance(value, dict | list | set) and depth:
        undoing.callback(_refill, value, copy.copy(value))
        for item in value.values() if isinstance(value, dict) else value:
            _keep(item, undoing, depth - 1)


def _refill(value: Any, saved: Any) -> None:
    if not isinstance(value, torch.Tensor):
        value.clear()
        (value.extend if isinstance(value, list) else value.update)(saved)
    elif not torch.equal(value, saved):
        value.data = saved


def _why_untrainable(parameter: torch.nn.Parameter) -> str:
    if torch.nn.parameter.is_lazy(parameter):
        return "has no shape yet; use a layer that is not lazy"
    if parameter.requires_grad and parameter.dtype not in (torch.float32, torch.complex64):
        return f"is {parameter.dtype}; make it float32 or complex64"
    return ""
