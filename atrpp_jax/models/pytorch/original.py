"""Runs a user's module in PyTorch itself, as its author would, to compare our translation with."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from atrpp_jax.models.pytorch.building import Recipe, seeded


@dataclasses.dataclass(frozen=True)
class Original:
    """The module with given weights, which are in the order of its parameters."""

    recipe: Recipe
    weights: Sequence[Any]
    takes_carry: bool

    def outputs(self, x: np.ndarray, training: bool, seed: int = 0) -> np.ndarray:
        """Of a new module, in that mode. The seed decides all but its parameters."""
        return self._call(self._new(seed).train(training), torch.tensor(x)).numpy(force=True)

    def gradients(self, x: np.ndarray, direction: np.ndarray) -> list[np.ndarray]:
        """Of the sum of `direction * outputs` in training, by x and by each weight.

        They are in JAX's convention, which for a complex weight is the conjugate of PyTorch's.
        """
        module, inputs = self._new().train(), torch.tensor(x, requires_grad=True)
        total = (self._call(module, inputs) * torch.tensor(direction)).sum()
        wanted = [inputs, *module.parameters()]
        found = torch.autograd.grad(total, wanted, materialize_grads=True)
        return [gradient.numpy(force=True).conj() for gradient in found]

    def has_random_buffer(self, x: np.ndarray) -> bool:
        """Whether anything random but its parameters affects its outputs."""
        return not all(
            _close(self.outputs(x, training), self.outputs(x, training, seed=1))
            for training in (True, False)
        )

    def leaks_in_training(self, x: np.ndarray) -> bool:
        """Whether a training mode of its own reads later tokens, or other rows."""
        trained = self.outputs(x, training=True)
        if _close(trained, self.outputs(x, training=False)):
            return False  # The contract of every mixer covers it.
        for cut in {1, x.shape[1] // 2, x.shape[1] - 1}:
            changed = 1 - x
            changed[0, :cut] = x[0, :cut]
            found = self.outputs(changed, training=True)
            if abs(found - trained)[0, :cut].max() > 1e-3 * abs(trained).max():
                return True
        return False

    def remembered(self, x: np.ndarray) -> str | None:
        """What it keeps of one call that matters to later ones, such as a running mean.

        A table that is filled once and then only read is fine.
        """
        module = self._new().train()
        self._call(module, torch.tensor(x))
        after_one = _state(module)
        self._call(module, torch.tensor(x))
        for name, value in _state(module).items():
            if name in after_one and not np.array_equal(value, after_one[name], equal_nan=True):
                return name

        other = 1 + 2 * np.roll(x, 1, axis=-1)
        for training in (True, False):
            used = self._call(module.train(training), torch.tensor(other)).numpy(force=True)
            if not _close(used, self.outputs(other, training)):
                return "something"
        return None

    def _new(self, seed: int = 0) -> torch.nn.Module:
        module = self.recipe.build(seed)
        with torch.no_grad():
            for parameter, values in zip(module.parameters(), self.weights, strict=True):
                parameter.copy_(torch.tensor(np.array(values)))
        return module

    def _call(self, module: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
        with seeded(0):
            return first(module(x, None) if self.takes_carry else module(x))


def first(outputs: Any) -> Any:
    """Many modules return more than their output, such as a last state."""
    return outputs[0] if isinstance(outputs, tuple | list) else outputs


def _state(module: torch.nn.Module) -> dict[str, np.ndarray]:
    """A copy of every tensor and number that the module and its parts hold."""
    held: dict[str, Any] = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    for path, part in module.named_modules():
        held |= {f"{path}.{name}".lstrip("."): value for name, value in vars(part).items()}
    return {
        name: torch.as_tensor(value).to(torch.complex128).numpy(force=True).copy()
        for name, value in held.items()
        if isinstance(value, torch.Tensor | int | float)
    }


def _close(first: np.ndarray, second: np.ndarray) -> bool:
    return np.allclose(first, second, rtol=0, atol=1e-5 * abs(second).max(), equal_nan=True)
