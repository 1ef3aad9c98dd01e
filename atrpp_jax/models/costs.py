"""What a model costs: parameters, FLOPs and state. These trace the model and compile nothing.

All three count real numbers, so a complex one counts as two.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from functools import lru_cache
from numbers import Real
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.extend import core

from atrpp_jax.errors import bad_value
from atrpp_jax.models.backbone import Backbone
from atrpp_jax.models.block import BlockCarry
from atrpp_jax.models.mixer import Mixer, size_of
from atrpp_jax.models.programs import inner_programs, needed_equations
from atrpp_jax.models.state import carries_its_inputs

# As XLA counts: a sum or a product is one FLOP, and an exponential or a copy is none.
_ELEMENTWISE = frozenset(("add", "add_any", "sub", "mul", "div", "neg", "max", "min", "select_n"))
_REDUCTIONS = frozenset(("reduce_sum", "reduce_max", "cumsum"))


@lru_cache(maxsize=1024)
def parameter_shapes(model: Backbone) -> Any:
    """The model's parameters, with a shape and a type in place of each array."""
    variables = jax.eval_shape(lambda: model.init(jax.random.key(0), jnp.zeros((1, 1), jnp.int32)))
    return nn.meta.unbox(variables["params"])


def parameter_count(model: Backbone) -> int:
    """How many numbers training sets, embeddings included."""
    one_loop = _untied(model, model.config.looped_blocks or model.config.layers)
    return _from_shallow(lambda shallow: _size(parameter_shapes(shallow)), one_loop)


def state_size(model: Backbone, length: int) -> int | None:
    """The numbers that the blocks keep of one sequence of this length.

    A mixer whose carry is only its inputs must say how many it needs, or else this is None.
    """
    total = 0
    for mixer, carry in zip(model.mixers, _carries(model, length), strict=True):
        if carries_its_inputs(mixer):
            if (stated := _stated_size(mixer, length)) is None:
                return None
            total, carry = total + stated, carry._replace(mixer=None)
        total += _floats(carry)
    return total


def carry_size(model: Backbone, length: int) -> int:
    """The numbers that their carries take up in memory."""
    return _floats(_carries(model, length))


def _stated_size(mixer: Mixer, length: int) -> int | None:
    stated = mixer.state_floats(length)
    if stated is not None and not (isinstance(stated, Real) and stated >= 0 and stated % 1 == 0):
        remedy = f"its state_floats gives {stated!r}; return a whole number, for one layer and row"
        raise bad_value("model.name", mixer.config.name, remedy)
    return None if stated is None else int(stated)


def _carries(model: Backbone, length: int) -> list[BlockCarry]:
    """Each repeat of the pattern of mixers keeps the same, so only the first is traced."""
    layers = model.config.layers
    once = _traced_carries(_untied(model, min(layers, len(model.config.pattern))), length)
    return [once[layer % len(once)] for layer in range(layers)]


@lru_cache(maxsize=1024)
def _traced_carries(model: Backbone, length: int) -> list[BlockCarry]:
    _, (_, *carries) = jax.eval_shape(
        lambda params, tokens: model.apply({"params": params}, tokens, method="stream"),
        parameter_shapes(model),
        _tokens(length),
    )
    return carries


def _floats(tree: Any) -> int:
    return _size([x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.inexact)])


def flops_per_token(model: Backbone, length: int, training: bool = True) -> float:
    """Of the forward pass with outputs at every position, and in training the backward pass too."""
    whole = _untied(model, model.config.layers)
    return _from_shallow(lambda shallow: _traced_flops(shallow, length, training), whole) / length


def activations_per_token(model: Backbone, length: int, training: bool = False) -> float:
    """Roughly how many numbers one block holds for each token."""
    return max(_activations(mixer, length, training) for mixer in set(model.mixers))


def _activations(mixer: Mixer, length: int, training: bool) -> float:
    width, expand = mixer.config.width, size_of(mixer, "expand")
    chunk_size = size_of(mixer, "chunk_size")
    residuals = width * (12 + 3 * mixer.config.mlp_ratio)
    scores = length if mixer.scores_all_tokens else min(chunk_size, length)
    # The gradient of a scan over single tokens keeps every state.
    keeps_states = training and (chunk_size == 1 or mixer.scans_single_tokens)
    states = 2 * size_of(mixer, "state_size") * width * expand if keeps_states else 0
    in_each_step = 8 * width * expand + 3 * size_of(mixer, "heads") * scores + states
    return residuals + mixer.steps_per_token * in_each_step


def count_flops(program: core.Jaxpr) -> int:
    """XLA's own analysis counts a loop's body once, which misses most of a recurrent model."""
    total = 0
    for equation in needed_equations(program):
        name, settings = equation.primitive.name, equation.params
        inputs: list[Any] = [variable.aval for variable in equation.invars]
        first_output = [variable.aval for variable in equation.outvars[:1]]
        outputs = _size([value for value in first_output if hasattr(value, "shape")])
        # Each part of (a + bi)(c + di) takes two products and a sum.
        per_product = 3 if any(map(_is_complex, first_output)) else 1
        if name == "dot_general":
            contracted = settings["dimension_numbers"][0][0]
            terms = math.prod(inputs[0].shape[axis] for axis in contracted)
            total += (per_product + 1) * outputs * terms
        elif name == "conv_general_dilated":
            features = inputs[1].shape[settings["dimension_numbers"].rhs_spec[0]]
            total += (per_product + 1) * outputs * inputs[1].size // features
        elif name in _ELEMENTWISE:
            total += outputs * (per_product if name in ("mul", "div") else 1)
        elif name in _REDUCTIONS:
            total += _size(inputs[0])
        repeats = settings["length"] if name == "scan" else 1
        inner = [count_flops(program) for program in inner_programs(equation)]
        # Of the branches for different platforms one runs, and a model's cost is that of the least.
        total += repeats * (min(inner) if settings.get("branches_platforms") else sum(inner))
    return total


def _from_shallow(cost: Callable[[Backbone], int], model: Backbone) -> int:
    """Each repeat of the pattern of mixers costs the same, and tracing them all is slow."""
    period = len(model.config.pattern)
    repeats, rest = divmod(model.config.layers - 1, period)
    if repeats < 2:
        return cost(model)
    once, twice = (cost(_untied(model, layers)) for layers in (rest + 1, rest + 1 + period))
    return once + repeats * (twice - once)


def _untied(model: Backbone, layers: int) -> Backbone:
    """A model like it with that many layers, each with weights of its own."""
    return model.clone(config=dataclasses.replace(model.config, layers=layers, looped_blocks=0))


@lru_cache(maxsize=1024)
def _traced_flops(model: Backbone, length: int, training: bool) -> int:
    def total(params: Any, tokens: Any) -> Any:
        return jnp.square(model.apply({"params": params}, tokens)).sum()  # type: ignore[arg-type]

    program = jax.make_jaxpr(jax.grad(total) if training else total)
    return count_flops(program(parameter_shapes(model), _tokens(length)).jaxpr)


def _tokens(length: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((1, length), jnp.int32)


def _size(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * (1 + _is_complex(leaf)) for leaf in jax.tree.leaves(tree))


def _is_complex(array: Any) -> bool:
    return hasattr(array, "dtype") and jnp.issubdtype(array.dtype, jnp.complexfloating)
