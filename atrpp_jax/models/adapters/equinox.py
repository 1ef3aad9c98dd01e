"""A module of Equinox as a mixer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar

import equinox as eqx
import flax.linen as nn
import jax
from flax import traverse_util
from jaxtyping import Array

from atrpp_jax.models.adapters.base import JaxModuleMixer, Weights
from atrpp_jax.models.layers import TRAINING
from atrpp_jax.models.mixer import Carry
from atrpp_jax.models.parameters import path_text
from atrpp_jax.models.translated import arguments_of
from atrpp_jax.models.whole_sequence import Tokens, mode_arguments


class EquinoxMixer(JaxModuleMixer):
    """Its parameters are the module's, under `equinox`.

    The weight of a `Linear` is transposed and named `kernel`, so that it trains as ours do.
    """

    library: ClassVar[str] = "equinox"

    @nn.nowrap
    def build(self, key: Array) -> Any:
        """A new module."""
        keyed = {"key": key} if "key" in arguments_of(self.make) else {}
        return self.make(self.config.width, **keyed, **self.options())

    @nn.nowrap
    def weights_of(self, module: Any) -> Weights:
        """Its floating-point arrays."""
        leaves = jax.tree.leaves(module)
        weights = {
            name: leaves[index].T if is_linear else leaves[index]
            for index, name, is_linear in _trained(module)
        }
        return traverse_util.unflatten_dict(weights)

    @nn.nowrap
    def call(self, weights: Weights, key: Array, x: Tokens, **carry: Carry) -> Any:
        """Each row has a key of its own, if the module takes one."""
        training, by_name = self.has_rng(TRAINING), traverse_util.flatten_dict(weights)
        fresh = self.build(key)
        leaves, structure = jax.tree.flatten(fresh)
        for index, name, is_linear in _trained(fresh):
            leaves[index] = by_name[name].T if is_linear else by_name[name]
        module = eqx.nn.inference_mode(jax.tree.unflatten(structure, leaves), not training)
        modes = mode_arguments(module.__call__, training)

        def on_one_row(_: nn.Module, row: Array, key: Array, carry: dict[str, Carry]) -> Any:
            keyed = {"key": key} if "key" in arguments_of(module.__call__) else {}
            return module(row, **carry, **keyed, **modes)

        keys = jax.random.split(jax.random.fold_in(key, 1), len(x))
        # Unlike `jax.vmap`, this lets the module call a `Site`.
        return nn.vmap(on_one_row, variable_axes={}, split_rngs={})(self, x, keys, carry)


def _trained(module: Any) -> Iterator[tuple[int, tuple[str, ...], bool]]:
    """Each floating-point leaf's index, its name here, and whether it is a `Linear`'s weight."""
    nodes = jax.tree.leaves_with_path(module, lambda node: isinstance(node, eqx.nn.Linear))
    linears = {path for path, node in nodes if isinstance(node, eqx.nn.Linear)}
    for index, (path, leaf) in enumerate(jax.tree.leaves_with_path(module)):
        if eqx.is_inexact_array(leaf):
            *owner, own = path_text(path).split("/")
            is_linear = own == "weight" and path[:-1] in linears
            yield index, (*owner, "kernel" if is_linear else own), is_linear
