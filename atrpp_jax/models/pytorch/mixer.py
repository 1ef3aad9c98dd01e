"""A `torch.nn.Module` behind the mixer's contract."""

from __future__ import annotations

import inspect
import threading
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
from atrpp_jax.models.layers import Site
from atrpp_jax.models.mixer import Carry, mixer_options
from atrpp_jax.models.pytorch import graphs
from atrpp_jax.models.translated import TranslatedMixer

TOLERANCE = 1e-3  # Of an array's largest entry.

_GLOBAL_GENERATOR = threading.Lock()


class TorchMixer(TranslatedMixer):
    """Its parameters are the module's, under `torch`, and start as the module's own code says.

    The weight of a `Linear` is transposed and named `kernel`, so that it trains as ours do.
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
        graph = _graph(self._module(), structure, shapes)
        outputs = graphs.replay(graph, weights, arguments, on_site)
        return (_first(outputs)[:, earlier:], x) if self.replays_inputs else outputs

    @nn.nowrap
    def mistranslation(self, variables: Any, x: np.ndarray) -> str | None:
        """A graph has no trace of `no_grad`, or of a backward pass that is written by hand."""
        module, direction = self._module(), np.random.RandomState(0).randn(*x.shape)

        def loss(variables: Any, x: Any) -> tuple[Array, Array]:
            y = self.apply(variables, x, None)[0]
            return (y * direction).sum(), y

        (by_weights, by_x), y = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(variables, x)
        ours = [y, by_x, *_as_in_torch(module, by_weights["params"]["torch"])]

        names = [name for name, _ in module.named_parameters()]
        arrays = x, *_as_in_torch(module, variables["params"]["torch"])
        torch_x, *weights = (torch.tensor(np.array(a), requires_grad=True) for a in arrays)
        arguments = (torch_x,) if self.replays_inputs else (torch_x, None)
        by_name = dict(zip(names, weights, strict=True))
        torch_y = _first(torch.func.functional_call(module, by_name, arguments))
        reseeded = _first(torch.func.functional_call(self._module(seed=1), by_name, arguments))
        if not torch.allclose(reseeded, torch_y):
            return (
                "has a random buffer, which all seeds and layers would share; make it a parameter"
            )
        total = (torch_y * torch.tensor(direction)).sum()
        gradients = torch.autograd.grad(total, [torch_x, *weights], materialize_grads=True)
        theirs = [tensor.numpy(force=True) for tensor in (torch_y, *gradients)]

        # A gradient that is 0 but for rounding is held to the size of the others.
        least_size = 0.01 * max(abs(array).max() for array in theirs[1:])
        kinds = ["outputs", "gradients of its input", *(f"gradients of {name}" for name in names)]
        for kind, mine, wanted in zip(kinds, ours, theirs, strict=True):
            size = abs(wanted).max() if kind == "outputs" else max(abs(wanted).max(), least_size)
            if not abs(mine - wanted).max() <= TOLERANCE * size:
                remedy = "use detach in place of no_grad or a hand-written backward pass"
                return f"gives other {kind} in JAX than in PyTorch; {remedy}"
        return None

    @nn.nowrap
    def _module(self, seed: int = 0) -> torch.nn.Module:
        options = tuple((name, getattr(self, name)) for name in mixer_options(type(self)))
        kind: Any = type(self)  # A new one is made whenever code may have been edited.
        return _built(kind, self.config.width, options, seed)

    @nn.nowrap
    def _initial_weights(self, key: Array) -> Any:
        def drawn(seed: Any) -> Any:
            return _as_in_flax(self._module(int(seed)))

        return jax.pure_callback(drawn, drawn(0), jax.random.bits(key), vmap_method="sequential")


@lru_cache(maxsize=64)
def _built(kind: Any, width: int, options: Any, seed: int) -> torch.nn.Module:
    with _GLOBAL_GENERATOR, torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        module = kind.make(width, **dict(options))
    if not isinstance(module, torch.nn.Module):
        raise bad_value("make", kind.__name__, "it must give a torch.nn.Module")
    for name, parameter in module.named_parameters():
        if not parameter.requires_grad or parameter.dtype != torch.float32:
            remedy = f"its parameter {name} is frozen or not float32; make it a buffer, or float32"
            raise bad_value("module", type(module).__name__, remedy)
    return module


@lru_cache(maxsize=512)
def _graph(module: torch.nn.Module, structure: Any, shapes: tuple[Any, ...]) -> graphs.Graph:
    return graphs.record(module, jax.tree.unflatten(structure, shapes))


def _first(outputs: Any) -> Any:
    """Many modules return more than their output, such as a last state."""
    return outputs[0] if isinstance(outputs, tuple | list) else outputs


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
