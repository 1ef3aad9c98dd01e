"""Finds random starting weights of a PyTorch module that would not follow the trial's seed.

A parameter that is equal under all seeds may be so by design, like a bias of zeros or the rates of
an SSM. It is refused only if PyTorch drew it, or if its values look like noise.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from atrpp_jax.models.noise import looks_like_noise
from atrpp_jax.models.pytorch import lines
from atrpp_jax.models.pytorch.building import Recipe, trained

_OTHER_SEEDS = (1, 2, 3)


@lru_cache(maxsize=64)
def problem_with_seeds(recipe: Recipe) -> str | None:
    """One seed must always give the same weights, and another seed other random ones."""
    first, again = _weights(recipe.build(0)), _weights(recipe.build(0))
    others = [_weights(recipe.build(seed)) for seed in _OTHER_SEEDS]
    with _IgnoringSeeds():
        redrawn = _weights(recipe.build(0))

    def parameter(name: str) -> str:
        return lines.noted(f"its parameter {name}", lines.creating(recipe.build(0), name))

    for name, values in first.items():
        if not _equal(values, again.get(name)):
            return (
                f"starts {parameter(name)} differently under one seed; set all its entries, and "
                "draw them from the global generator of PyTorch or NumPy"
            )
        is_fixed = all(_equal(values, other.get(name)) for other in others)
        if is_fixed and (not _equal(values, redrawn.get(name)) or looks_like_noise(values)):
            return (
                f"would start {parameter(name)} from the same random values in every seed and "
                "layer; draw it in the constructor, with no seed or generator of your own"
            )
    return None


class _IgnoringSeeds(TorchDispatchMode):
    """Meanwhile, each of PyTorch's random operations draws from a seed that nobody else uses."""

    def __init__(self) -> None:
        super().__init__()
        self._seeds = np.random.default_rng(0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = dict(kwargs or {})
        if torch.Tag.nondeterministic_seeded in func.tags:
            torch.default_generator.manual_seed(int(self._seeds.integers(2**32)))
            if "generator" in named:
                named["generator"] = None
        return func(*args, **named)


def _weights(module: torch.nn.Module) -> dict[str, np.ndarray]:
    return {name: value.numpy(force=True).copy() for name, value in trained(module).items()}


def _equal(first: np.ndarray, second: np.ndarray | None) -> bool:
    """Up to rounding, in which two calls of a routine such as `eigh` may differ."""
    if second is None or first.shape != second.shape:
        return False
    size = np.abs(first[np.isfinite(first)]).max(initial=0)
    return np.allclose(first, second, rtol=0, atol=1e-6 * size, equal_nan=True)
