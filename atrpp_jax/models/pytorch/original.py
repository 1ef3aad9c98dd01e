"""Runs a user's module in PyTorch itself, as its author would, to compare our translation with."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch.utils import _pytree as pytree

from atrpp_jax.models.pytorch.building import Recipe, fixed, losses_of, seeded, trained

State = dict[str, np.ndarray]

_EMPTY = torch.nn.Module()


@dataclasses.dataclass(frozen=True)
class Original:
    """The module with given weights, which are in the order of its parameters."""

    recipe: Recipe
    weights: Sequence[Any]
    takes_carry: bool

    def outputs(self, x: np.ndarray, training: bool, seed: int = 0) -> np.ndarray:
        """Of a new module, in that mode. The seed decides all but its parameters."""
        with self._new(seed) as module:
            return self._outputs(module.train(training), x)

    def gradients(self, x: np.ndarray, direction: np.ndarray) -> list[np.ndarray]:
        """Of the sum of `direction * outputs` and its losses in training, by x and by each weight.

        They are in JAX's convention, which for a complex weight is the conjugate of PyTorch's.
        """
        inputs = torch.tensor(x, requires_grad=True)
        with self._new() as module:
            total = (self._call(module.train(), inputs.clone()) * torch.tensor(direction)).sum()
            total = sum((loss.mean() for loss in losses_of(module).values()), total)
            wanted = [inputs, *trained(module).values()]
            found = torch.autograd.grad(total, wanted, materialize_grads=True)
        return [gradient.numpy(force=True).conj() for gradient in found]

    def has_random_buffer(self, x: np.ndarray) -> bool:
        """Whether anything random but its parameters affects its outputs."""
        return not all(
            _close(self.outputs(x, training), self.outputs(x, training, seed=1))
            for training in (True, False)
        )

    def random_tensor(self) -> str:
        """The name of the first that two seeds give other values, but for parameters, or ''."""
        with self._new(0) as module, self._new(1) as other:
            return _changed(_state(module), _state(other)) or ""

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

    def remembered(self, x: np.ndarray, shorter: int) -> str | None:
        """What it keeps of one call that matters to later ones, such as a running mean.

        A table that is filled when first needed is fine, if a new module gives the same outputs
        as one that has seen other inputs, of this length and of a shorter one.
        """
        other = 1 + 2 * np.roll(x, 1, axis=-1)
        calls = [(True, x), (True, other), (False, other), (False, x[:, :shorter]), (False, x)]
        expected = [self._after_one_call(inputs, training) for training, inputs in calls]
        with self._new() as module:
            weights = _numbers(trained(module))
            for (training, inputs), (outputs, state) in zip(calls, expected, strict=True):
                try:
                    used = self._outputs(module.train(training), inputs)
                except RuntimeError:  # It keeps to its first length. Here each has its own module.
                    continue
                after_one = _state(module)
                if not _close(used, outputs):
                    return _changed(state, after_one) or "something"
                if training and (name := _changed(weights, after_one)):
                    return name
                self._outputs(module, inputs)
                if name := _changed(after_one, _state(module)):
                    return name
        return None

    def _after_one_call(self, x: np.ndarray, training: bool) -> tuple[np.ndarray, State]:
        with self._new() as module:
            return self._outputs(module.train(training), x), _state(module)

    @contextlib.contextmanager
    def _new(self, seed: int = 0) -> Iterator[torch.nn.Module]:
        with self.recipe.borrowed(seed) as module:
            with torch.no_grad():
                for parameter, values in zip(trained(module).values(), self.weights, strict=True):
                    parameter.copy_(torch.tensor(np.array(values)))
            yield module

    def _outputs(self, module: torch.nn.Module, x: np.ndarray) -> np.ndarray:
        return self._call(module, torch.tensor(x)).numpy(force=True).copy()

    def _call(self, module: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
        with seeded(0):
            return first(module(x, None) if self.takes_carry else module(x))


def error_on_one_row(recipe: Recipe, training: bool, arguments: Any) -> Exception | None:
    """What PyTorch raises on calling a new module. `arguments` is a tree of shapes with types."""
    random = np.random.RandomState(0)

    def example(like: Any) -> torch.Tensor:
        """Tokens differ, or a matrix made of them might be singular. Counts and places are 0."""
        shape = (1, *like.shape[1:]) if like.shape else ()
        values = random.random_sample(shape) if like.dtype.kind in "fc" else np.zeros(shape)
        return torch.tensor(values.astype(like.dtype))

    with recipe.borrowed() as module, seeded(0):
        try:
            module.train(training).requires_grad_(False)(*jax.tree.map(example, arguments))
        except Exception as error:  # Whatever a module raises for a length that it cannot take.
            return error
    return None


def first(outputs: Any) -> Any:
    """Many modules return more than their output, such as a last state."""
    return outputs[0] if isinstance(outputs, tuple | list) else outputs


def _state(module: torch.nn.Module) -> State:
    """A copy of every tensor and number that the module and its parts hold."""
    held: dict[str, Any] = trained(module) | fixed(module)
    for path, part in module.named_modules():
        own = vars(part).keys() - vars(_EMPTY).keys()
        held |= {f"{path}.{name}".lstrip("."): vars(part)[name] for name in sorted(own)}
    return _numbers(held)


def _numbers(held: dict[str, Any]) -> State:
    """The items of a list or a dictionary get names such as `counts[0]`."""
    return {
        name + pytree.keystr(path): torch.as_tensor(leaf).to(torch.cdouble).numpy(force=True).copy()
        for name, value in held.items()
        for path, leaf in pytree.tree_leaves_with_path(value)
        if isinstance(leaf, torch.Tensor | int | float)
    }


def _changed(before: State, after: State) -> str | None:
    """The first name that both have, with other values."""
    names = (name for name in before if name in after)
    return next((n for n in names if not np.array_equal(before[n], after[n], equal_nan=True)), None)


def _close(first: np.ndarray, second: np.ndarray) -> bool:
    return np.allclose(first, second, rtol=0, atol=1e-5 * abs(second).max(), equal_nan=True)
