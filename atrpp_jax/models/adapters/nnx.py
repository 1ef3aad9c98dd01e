"""A module of Flax NNX as a mixer."""

from __future__ import annotations

from operator import is_not
from typing import Any, ClassVar

import flax.linen as nn
import jax
from flax import nnx, traverse_util
from jaxtyping import Array

from atrpp_jax.errors import bad_value
from atrpp_jax.models.adapters.base import JaxModuleMixer, Weights
from atrpp_jax.models.auxiliary_losses import names_a_loss
from atrpp_jax.models.layers import TRAINING
from atrpp_jax.models.mixer import Carry
from atrpp_jax.models.translated import arguments_of
from atrpp_jax.models.whole_sequence import Tokens, mode_arguments


class NnxMixer(JaxModuleMixer):
    """Its parameters are the module's, under `nnx`."""

    library: ClassVar[str] = "nnx"

    @nn.nowrap
    def build(self, key: Array) -> nnx.Module:
        """A new module."""
        rngs = {"rngs": nnx.Rngs(key)} if "rngs" in arguments_of(self.make) else {}
        return self.make(self.config.width, **rngs, **self.options())

    @nn.nowrap
    def weights_of(self, module: nnx.Module) -> Weights:
        """The values of its `nnx.Param`s."""
        values = {path: param[...] for path, param in _variables(module, nnx.Param).items()}
        return traverse_util.unflatten_dict(values)

    @nn.nowrap
    def call(self, weights: Weights, key: Array, x: Tokens, **carry: Carry) -> Any:
        """Also sows the losses that the module has sown."""
        module, training = self.build(key), self.has_rng(TRAINING)
        params = _variables(module, nnx.Param)
        for path, value in traverse_util.flatten_dict(weights).items():
            nnx.update(params[path], params[path].replace(value))
        module.train() if training else module.eval()
        arguments = {**carry, **mode_arguments(module.__call__, training)}
        if "rngs" in arguments_of(module.__call__):
            arguments["rngs"] = nnx.Rngs(jax.random.fold_in(key, 1))

        lasting = nnx.Not(nnx.Any(nnx.RngState, nnx.Intermediate))
        before = {path: jax.tree.leaves(one) for path, one in _variables(module, lasting).items()}
        returned = module(x, **arguments)
        for path, variable in _variables(module, nnx.Not(nnx.Any(nnx.Param, nnx.RngState))).items():
            if names_a_loss(type(variable).__name__, path[-1]):
                for loss in jax.tree.leaves(variable):
                    self.sow("losses", ".".join(path), loss)
            elif path in before and any(map(is_not, jax.tree.leaves(variable), before[path])):
                remedy = (
                    f"this mixer keeps {'.'.join(path)} from one call for the next, and only "
                    "parameters are trained and stored; use no running statistics or counters"
                )
                raise bad_value("model.name", self.config.name, remedy)
        return returned


def _variables(module: nnx.Module, kind: Any) -> dict[tuple[str, ...], Any]:
    """The module's own variables of that kind, and not copies, by their paths."""
    matches = nnx.filterlib.to_predicate(kind)
    return {
        tuple(map(str, path)): node
        for path, node in nnx.iter_graph(module)
        if isinstance(node, nnx.Variable) and matches(path, node)
    }
