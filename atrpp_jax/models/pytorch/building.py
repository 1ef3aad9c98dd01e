"""Builds a user's PyTorch module from a seed."""

from __future__ import annotations

import contextlib
import pickle
import random
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from atrpp_jax.errors import bad_value

_GLOBAL_GENERATORS = threading.RLock()


class Recipe(NamedTuple):
    """All that is needed to build one module. Nothing is shared between two that it builds."""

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
                raise bad_value("module", type(module).__name__, f"its parameter {name} {problem}")
        return module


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


def _why_untrainable(parameter: torch.nn.Parameter) -> str:
    if torch.nn.parameter.is_lazy(parameter):
        return "has no shape yet; use a layer that is not lazy"
    if not parameter.requires_grad:
        return "is frozen; make it a buffer"
    if parameter.dtype not in (torch.float32, torch.complex64):
        return f"is {parameter.dtype}; make it float32 or complex64"
    return ""
