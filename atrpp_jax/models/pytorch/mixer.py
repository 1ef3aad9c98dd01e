"""A `torch.nn.Module` behind the mixer's contract."""

from __future__ import annotations

import inspect
from functools import lru_cache, partial
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import torch
from flax import traverse_util
from jaxtyping import Array, Float

from atrpp_jax.devices import COMPILE_MODEL
from atrpp_jax.errors import bad_value
from atrpp_jax.models import auxiliary_losses, whole_sequence
from atrpp_jax.models.layers import TRAINING, Site, training_streams
from atrpp_jax.models.mixer import Carry, mixer_options, stated_size
from atrpp_jax.models.pytorch import building, graphs, lines, seeds
from atrpp_jax.models.pytorch.building import Recipe
from atrpp_jax.models.pytorch.original import Original, error_on_one_row
from atrpp_jax.models.translated import TranslatedMixer

TOLERANCE = 1e-3  # Of an array's largest entry.

_LOSSES = "losses"


class TorchMixer(TranslatedMixer):
    """Its parameters are the module's, under `torch`, and start as the module's own code says.

    The weight of a `Linear` is transposed and named `kernel`, so that it trains as ours do.
    Training runs the module as after `train()`, and all else runs it as after `eval()`.
    """

    @property
    def replays_inputs(self) -> bool:  # type: ignore[override]
        """Whether the module's `forward` lacks an argument named `carry`."""
        return "carry" not in inspect.signature(self._module().forward).parameters

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch time width"], carry: Carry
    ) -> tuple[Float[Array, "batch time width"], Carry]:
        weights = _as_in_torch(self._module(), self.param("torch", self._initial_weights))
        if not self.replays_inputs:
            return self._run(weights, slice(0, None), x, carry)
        earlier = 0 if carry is None else carry.shape[1]
        new = slice(earlier, earlier + x.shape[1])
        return whole_sequence.replay(
            lambda _, inputs: self._run(weights, new, inputs),
            self,
            x,
            carry,
            length_for=self._length_for,
            to_add_a_loss="keep it as self.aux_loss",
        )

    @nn.nowrap
    def state_floats(self, length: int) -> int | None:
        """What the module says of its state."""
        return stated_size(self._module(), length)

    @nn.nowrap
    def mistranslation(self, variables: Any, x: np.ndarray) -> str | None:
        """A graph has no trace of `no_grad`, a backward pass written by hand, or earlier calls."""
        if problem := seeds.problem_with_seeds(self._recipe()):
            return problem
        module, time = self._module(), x.shape[1]
        x = x[:, np.arange(self._length_for(time)) % time]
        weights = _as_in_torch(module, variables["params"]["torch"])
        original = Original(self._recipe(), weights, takes_carry=not self.replays_inputs)
        forward = lines.of_forward(module)
        if name := original.remembered(x, shorter=self._length_for((time + 1) // 2)):
            line = lines.changing(module, name.partition("[")[0])
            fact = lines.noted(f"keeps {name} from one call for the next", line)
            return (
                f"{fact}, and only parameters are trained and stored; use no running statistics or "
                "counters"
            )
        if original.has_random_buffer(x):
            name = original.random_tensor()
            fact = lines.noted(f"has a random buffer {name}".strip(), lines.creating(module, name))
            return f"{fact}, which all seeds and layers would share; make it a trained parameter"
        if original.leaks_in_training(x):
            fact = lines.noted("reads later tokens or other rows after train()", forward)
            return f"{fact}; mask them in both modes"

        direction = np.random.RandomState(0).randn(*x.shape)
        results = jax.jit(self._results, compiler_options=COMPILE_MODEL)
        evaluated, trained, gradients = results(variables, x, direction)
        for mode, y, training in (("eval", evaluated, False), ("train", trained, True)):
            if _differs(y, original.outputs(x, training)):
                fact = f"gives other outputs in JAX than in PyTorch after {mode}()"
                remedy = "read each weight from its module on every call, and keep no copy"
                return f"{lines.noted(fact, forward)}; {remedy}"

        wanted = original.gradients(x, direction)
        # A gradient that is 0 but for rounding is held to the size of the others.
        least_size = 0.01 * max(abs(array).max() for array in wanted)
        names = ["its input", *building.trained(module)]
        for name, ours, theirs in zip(names, gradients, wanted, strict=True):
            if _differs(ours, theirs, least_size):
                graph = self._graph(True, (x,) if self.replays_inputs else (x, None))
                fact = f"gives other gradients of {name} in JAX than in PyTorch"
                remedy = "use detach in place of no_grad or a hand-written backward pass"
                return f"{lines.noted(fact, graph.hides_gradient or forward)}; {remedy}"
        return None

    @nn.nowrap
    def _run(self, weights: list[Array], new: slice, x: Array, *carry: Carry) -> Any:
        """What the module returns. Its sites show the new tokens of x alone."""

        def on_site(name: str, array: Array, line: str) -> Array:
            if array.shape[:2] != x.shape[:2]:
                remedy = "give it an array whose first axes are the batch and the tokens"
                raise bad_value("site", graphs.SITE_PREFIX + name, lines.noted(remedy, line))
            return array.at[:, new].set(Site(name=name)(array[:, new]))

        graph = self._graph(self.has_rng(TRAINING), (x, *carry))
        outputs, losses = graphs.replay(graph, weights, (x, *carry), on_site)
        for name, loss in losses.items():
            self.sow(_LOSSES, name, loss)
        return outputs

    @nn.nowrap
    def _results(self, variables: Any, x: Array, direction: Array) -> tuple[Any, Any, list[Array]]:
        """Its outputs in evaluation and in training, and the gradients of the latter."""

        def loss(variables: Any, x: Array) -> tuple[Array, Array]:
            streams = training_streams(jax.random.key(0))
            (y, _), sown = self.apply(variables, x, None, rngs=streams, mutable=_LOSSES)
            own_losses = sum(loss.mean() for loss in auxiliary_losses.losses_in(sown))
            return (y * direction).sum() + own_losses, y

        (by_weights, by_x), trained = jax.grad(loss, (0, 1), has_aux=True)(variables, x)
        gradients = [by_x, *_as_in_torch(self._module(), by_weights["params"]["torch"])]
        return self.apply(variables, x, None)[0], trained, gradients

    @nn.nowrap
    def _graph(self, training: bool, arguments: Any) -> graphs.Graph:
        leaves, structure = jax.tree.flatten(arguments)
        shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
        return _graph(self._recipe(), training, structure, shapes)

    @nn.nowrap
    def _length_for(self, time: int) -> int:
        """The length to which that many tokens are padded. A module with a carry must take any."""
        takes = partial(_takes, self._recipe())
        return whole_sequence.length_that_it_takes(takes, time) if self.replays_inputs else time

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
    building.check_builds_anew(recipe)
    return recipe.build()


@lru_cache(maxsize=512)
def _graph(recipe: Recipe, training: bool, structure: Any, shapes: tuple[Any, ...]) -> graphs.Graph:
    return graphs.record(recipe, training, jax.tree.unflatten(structure, shapes))


@lru_cache(maxsize=1024)
def _takes(recipe: Recipe, length: int) -> bool:
    x = jax.ShapeDtypeStruct((1, length, recipe.width), np.float32)
    return error_on_one_row(recipe, False, (x,)) is None


def _differs(ours: Array, theirs: np.ndarray, least_size: float = 0) -> bool:
    return not abs(ours - theirs).max() <= TOLERANCE * max(abs(theirs).max(), least_size)


def _flax_path(module: torch.nn.Module, name: str) -> tuple[str, ...]:
    *owner, own = name.split(".")
    is_linear = isinstance(module.get_submodule(".".join(owner)), torch.nn.Linear)
    return (*owner, "kernel" if is_linear and own == "weight" else own)


def _as_in_flax(module: torch.nn.Module) -> dict[str, Any]:
    flat = {}
    for name, parameter in building.trained(module).items():
        path, array = _flax_path(module, name), parameter.numpy(force=True)
        flat[path] = array.T if path[-1] == "kernel" else array
    return traverse_util.unflatten_dict(flat)


def _as_in_torch(module: torch.nn.Module, params: Any) -> list[Array]:
    """In the order of the module's parameters."""
    flat, weights = traverse_util.flatten_dict(params), []
    for name in building.trained(module):
        path = _flax_path(module, name)
        weights.append(flat[path].T if path[-1] == "kernel" else flat[path])
    return weights
