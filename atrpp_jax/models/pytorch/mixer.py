"""A `torch.nn.Module` behind the mixer's contract."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import traverse_util
from jaxtyping import Array, Float

from atrpp_jax.errors import bad_value
from atrpp_jax.models.layers import TRAINING, Site, training_streams
from atrpp_jax.models.mixer import Carry, mixer_options
from atrpp_jax.models.pytorch import graphs, seeds
from atrpp_jax.models.pytorch.building import Recipe
from atrpp_jax.models.pytorch.original import Original, first
from atrpp_jax.models.translated import TranslatedMixer

TOLERANCE = 1e-3  # Of an array's largest entry.


class TorchMixer(TranslatedMixer):
    """Its parameters are the module's, under `torch`, and start as the module's own code says.

    The weight of a `Linear` is transposed and named `kernel`, so that it trains as ours do.
    Training runs the module as after `train()`, and all else runs it as after `eval()`.
    """

    make: ClassVar[Callable[..., torch.nn.Module]]

    @property
    def replays_inputs(self) -> bool:
        """Whether the module's `forward` lacks an argument named `carry`."""
        return "carry" not in inspect.signature(self._module().forward).parameters

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch time width"], carry: Carry
    ) -> tuple[Float[Array, "batch time width"], Carry]:
        weights = _as_in_torch(self._module(), self.param("torch", self._initial_weights))
        time = x.shape[1]
        if self.replays_inputs and carry is not None:
            x = jnp.concatenate([carry, x], 1)
        earlier = x.shape[1] - time

        def on_site(name: str, array: Array) -> Array:
            if array.shape[:2] != x.shape[:2]:
                remedy = "give it an array whose first axes are the batch and the tokens"
                raise bad_value("site", graphs.SITE_PREFIX + name, remedy)
            return array.at[:, earlier:].set(Site(name=name)(array[:, earlier:]))

        arguments = (x,) if self.replays_inputs else (x, carry)
        leaves, structure = jax.tree.flatten(arguments)
        shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
        graph = _graph(self._recipe(), self.has_rng(TRAINING), structure, shapes)
        outputs = graphs.replay(graph, weights, arguments, on_site)
        return (first(outputs)[:, earlier:], x) if self.replays_inputs else outputs

    @nn.nowrap
    def mistranslation(self, variables: Any, x: np.ndarray) -> str | None:
        """A graph has no trace of `no_grad`, a backward pass written by hand, or earlier calls."""
        if problem := seeds.problem_with_seeds(self._recipe()):
            return problem
        weights = _as_in_torch(self._module(), variables["params"]["torch"])
        original = Original(self._recipe(), weights, takes_carry=not self.replays_inputs)
        if name := original.remembered(x):
            return (
                f"keeps {name} from one call for the next, and only parameters are trained and "
                "stored; use no running statistics or counters"
            )
        if original.has_random_buffer(x):
            return (
                "has a random buffer, which all seeds and layers would share; make it a parameter"
            )
        if original.leaks_in_training(x):
            return "reads later tokens or other rows after train(); mask them in both modes"

        direction = np.random.RandomState(0).randn(*x.shape)
        evaluated, trained, gradients = jax.jit(self._results)(variables, x, direction)
        for mode, y, training in (("eval", evaluated, False), ("train", trained, True)):
            if _differs(y, original.outputs(x, training)):
                remedy = "read each weight from its module on every call, and keep no copy"
                return f"gives other outputs in JAX than in PyTorch after {mode}(); {remedy}"

        wanted = original.gradients(x, direction)
        # A gradient that is 0 but for rounding is held to the size of the others.
        least_size = 0.01 * max(abs(array).max() for array in wanted)
        names = ["its input", *(name for name, _ in self._module().named_parameters())]
        for name, ours, theirs in zip(names, gradients, wanted, strict=True):
            if _differs(ours, theirs, least_size):
                remedy = "use detach in place of no_grad or a hand-written backward pass"
                return f"gives other gradients of {name} in JAX than in PyTorch; {remedy}"
        return None

    @nn.nowrap
    def _results(self, variables: Any, x: Array, direction: Array) -> tuple[Any, Any, list[Array]]:
        """Its outputs in evaluation and in training, and the gradients of the latter."""

        def loss(variables: Any, x: Array) -> tuple[Array, Array]:
            y = self.apply(variables, x, None, rngs=training_streams(jax.random.key(0)))[0]
            return (y * direction).sum(), y

        (by_weights, by_x), trained = jax.grad(loss, (0, 1), has_aux=True)(variables, x)
        gradients = [by_x, *_as_in_torch(self._module(), by_weights["params"]["torch"])]
        return self.apply(variables, x, None)[0], trained, gradients

    @nn.nowrap
    def _recipe(self) -> Recipe:
        options = tuple((name, getattr(self, name)) for name in mixer_options(type(self)))
        return Recipe(type(self), self.config.width, options)

    @nn.nowrap
    def _module(self) -> torch.nn.Module:
        return _specimen(self._recipe())

    @nn.nowrap
    def _initial_weights(self, key: Array) -> Any:
        recipe = self._recipe()
        return jax.pure_callback(
            lambda seed: _as_in_flax(recipe.build(int(seed))),
            _as_in_flax(self._module()),
            jax.random.bits(key),
            vmap_method="sequential",
        )


@lru_cache(maxsize=64)
def _specimen(recipe: Recipe) -> torch.nn.Module:
    """One to read names and shapes from. It is never called, since a call may change it."""
    return recipe.build()


@lru_cache(maxsize=512)
def _graph(recipe: Recipe, training: bool, structure: Any, shapes: tuple[Any, ...]) -> graphs.Graph:
    return graphs.record(recipe.build(), training, jax.tree.unflatten(structure, shapes))


def _differs(ours: Array, theirs: np.ndarray, least_size: float = 0) -> bool:
    return not abs(ours - theirs).max() <= TOLERANCE * max(abs(theirs).max(), least_size)


def _flax_path(module: torch.nn.Module, name: str) -> tuple[str, ...]:
    *owner, own = name.split(".")
    is_linear = isinstance(module.get_submodule(".".join(owner)), torch.nn.Linear)
    return (*owner, "kernel" if is_linear and own == "weight" else own)


def _as_in_flax(module: torch.nn.Module) -> dict[str, Any]:
    flat = {}
    for name, parameter in module.named_parameters():
        path, array = _flax_path(module, name), parameter.numpy(force=True)
        flat[path] = array.T if path[-1] == "kernel" else array
    return traverse_util.unflatten_dict(flat)


def _as_in_torch(module: torch.nn.Module, params: Any) -> list[Array]:
    """In the order of the module's parameters."""
    flat, weights = traverse_util.flatten_dict(params), []
    for name, _ in module.named_parameters():
        path = _flax_path(module, name)
        weights.append(flat[path].T if path[-1] == "kernel" else flat[path])
    return weights
