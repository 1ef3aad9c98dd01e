"""Patches any module of any Linen model, by running the whole model again for each patch.

The clean run and the patched ones are rows of one `vmap`, and a patch is a copy from row 0. No
activation ever leaves the module that made it, so it may sit inside `nn.remat`, `nn.jit` or
`nn.vmap`. Nothing is kept between calls, so an edit to the model always shows.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core
from jaxtyping import Array, Bool, Float

from atrpp_jax.errors import bad_value
from atrpp_jax.interventions.interception import rewrite
from atrpp_jax.interventions.model_outputs import check_inputs, check_unpatched_scores, logits_of
from atrpp_jax.interventions.pairs import Masks, Pairs, Patched, checked, padded_chunks
from atrpp_jax.models.programs import inner_programs

_TOKENS_PER_CALL = 8192
_MARK = "patched_module"

# The rows of one `vmap` are the clean run, the corrupted run, a probe, and then the patches.
_CLEAN_ROW, _CORRUPTED_ROW, _PROBE_ROW, _FIRST_PATCH_ROW = range(4)

# Every call names its `vmap` axis anew. A jitted part of the model must then be traced again,
# where it would otherwise reuse a program that was traced without the patch.
_AXIS_NUMBERS = itertools.count()

Shapes = dict[str, tuple[int, ...]]  # Of each array in a module's output, by its place there.


def patch_module(
    model: nn.Module,
    variables: Any,
    pairs: Pairs,
    path: str | Sequence[str],
    masks: Masks | None = None,
) -> Patched:
    """Copies one module's clean output into the corrupted run, once for each mask.

    The model need not be causal. If the module returns several arrays, the patch covers each one
    that has an entry for every token.

    Args:
      model: Maps tokens `[batch, time]` to logits `[batch, time, answers]`.
      variables: What `model.apply` takes.
      pairs: The clean and corrupted tokens.
      path: The module's names from the root, joined by slashes: `blocks_1/mixer_output`. A list
        of paths patches all those modules at once.
      masks: The positions that each patch covers. By default, each position alone.

    Returns:
      Log-probabilities, with `patched` of shape `[pairs, patches]`.
    """
    pairs, masks = checked(pairs, masks)
    count, patches, time = masks.shape
    paths = list(path) if isinstance(path, list | tuple) else [path]
    if not paths or not all(isinstance(name, str) for name in paths):
        raise bad_value("path", path, "join the module's names by slashes, as in 'block/attention'")
    variables = nn.meta.unbox(variables)
    check_inputs(model, variables, np.concatenate([pairs.clean, pairs.corrupted]), pairs.answer)
    targets = [_Target(model, str(name).strip("/")) for name in paths]
    axes = {target.path: _token_axes(target, variables, time) for target in targets}

    @jax.jit
    def score(variables: Any, pair: Pairs, chunk: Array) -> Array:
        return _scores(model, axes, variables, pair, chunk)

    calls = math.ceil(patches * time / _TOKENS_PER_CALL)
    patches_per_call = math.ceil(patches / calls)
    clean, corrupted, probed = np.empty((3, count), np.float32)
    patched = np.empty((count, patches), np.float32)
    with jax.default_matmul_precision("highest"):
        for index in range(count):
            pair = Pairs(*(field[index] for field in pairs))
            for rows in padded_chunks(patches, patches_per_call):
                scores = np.asarray(score(variables, pair, masks[index, rows]))
                clean[index] = scores[_CLEAN_ROW]
                corrupted[index] = scores[_CORRUPTED_ROW]
                probed[index] = scores[_PROBE_ROW]
                patched[index, rows] = scores[_FIRST_PATCH_ROW:]

    check_unpatched_scores(model, clean, corrupted)
    if not np.allclose(probed, corrupted, atol=1e-4):
        names = ", ".join(
            f"{module}'s {name}"
            for module, arrays in axes.items()
            for name, axis in arrays.items()
            if axis is None
        )
        warnings.warn(
            f"the answer also depends on {names}, which has no entry for each "
            "token and is left unpatched; these patches cover only a part of that module",
            stacklevel=2,
        )
    return Patched(clean, corrupted, patched)


@dataclasses.dataclass(frozen=True, eq=False)
class _Target:
    """A model, and the module in it that is to be patched."""

    model: nn.Module
    path: str

    def trace(self, variables: Any, time: int) -> tuple[Shapes, float]:
        """The shapes that the module gives for one row of this length, and how often it runs."""
        shapes: Shapes = {}

        def mark(_: str, output: Any) -> Any:
            shapes.update({name: array.shape for name, array in _arrays(output).items()})
            checkpoint_name(jnp.zeros(()), _MARK)
            return output

        def run(variables: Any, rows: Array) -> Array:
            def one_row(tokens: Array) -> Array:
                apply = partial(logits_of, self.model, variables, tokens[None])
                return rewrite(apply, [self.path], mark)

            return jax.vmap(one_row, axis_name=_new_axis())(rows)

        program = jax.make_jaxpr(run)(variables, np.zeros((1, time), np.int32))
        return shapes, _marks(program.jaxpr)


def _scores(
    model: nn.Module,
    axes: Mapping[str, Mapping[str, int | None]],
    variables: Any,
    pair: Pairs,
    masks: Bool[Array, "patches time"],
) -> Float[Array, " 3+patches"]:
    """The answer's log-probability in the clean run, the corrupted run, a probe, and each patch.

    The probe takes from the clean run all the module's arrays that a patch must leave alone.
    """
    rows = jnp.arange(_FIRST_PATCH_ROW + len(masks))
    axis_name = _new_axis()

    def one_row(tokens: Array, mask: Array, is_probe: Array) -> Array:
        def patch_array(path: str, place: Any, array: Any) -> Any:
            if (name := _name(place)) not in axes[path]:
                return array
            clean = jax.lax.all_gather(array, axis_name)[_CLEAN_ROW]
            token_axis = axes[path][name]
            if token_axis is None:
                return jnp.where(is_probe, clean, array)
            other_axes = [axis for axis in range(array.ndim) if axis != token_axis]
            return jnp.where(jnp.expand_dims(mask, other_axes), clean, array)

        logits = rewrite(
            lambda: logits_of(model, variables, tokens[None]),
            axes,
            lambda path, output: jax.tree.map_with_path(partial(patch_array, path), output),
        )
        return jax.nn.log_softmax(logits[0, pair.position].astype(jnp.float32))[pair.answer]

    tokens = jnp.where(rows[:, None] == _CLEAN_ROW, pair.clean, pair.corrupted)
    row_masks = jnp.pad(masks, [(_FIRST_PATCH_ROW, 0), (0, 0)])
    return jax.vmap(one_row, axis_name=axis_name)(tokens, row_masks, rows == _PROBE_ROW)


def _token_axes(target: _Target, variables: Any, time: int) -> dict[str, int | None]:
    """For each array that the module returns, the axis that runs over tokens, if it has one."""
    shapes, runs = target.trace(variables, time)
    if runs != 1:
        remedy = "this module runs more than once, or in a scan; choose one around it, or after it"
        raise bad_value("path", target.path, remedy)
    # Sizes can agree by chance, so see which of them follow the length.
    other_shapes = _shapes_at_another_length(target, variables, time)
    axes: dict[str, int | None] = {}
    for name, shape in shapes.items():
        found = [axis for axis, size in enumerate(shape) if size == time]
        other_shape = other_shapes.get(name, ())
        if len(other_shape) == len(shape):
            found = [axis for axis in found if other_shape[axis] != time]
        elif shape[:2] == (1, time) and (len(shape) > 2 or len(shapes) == 1):  # The usual layout.
            found = [1]
        elif found:
            remedy = (
                f"its {name} is {shape}, and the model takes only {time} tokens, so that may or "
                "may not run over them; choose a module that gives [batch, time, width]"
            )
            raise bad_value("path", target.path, remedy)
        # With two such axes, the first is the token's own only in [batch, time, ...].
        axes[name] = found[0] if len(found) == 1 or found[:1] == [1] else None
    if all(axis is None for axis in axes.values()):
        gives = ", ".join(map(str, shapes.values())) or "no array that JAX can find"
        remedy = f"it gives {gives}; choose a module with one axis for the {time} tokens"
        raise bad_value("path", target.path, remedy)
    return axes


def _shapes_at_another_length(target: _Target, variables: Any, time: int) -> Shapes:
    """The module's shapes at another length. Empty if the model takes only this, or pads to it."""
    for length in (2 * time, time - 1):
        try:
            shapes, _ = target.trace(variables, length)
        except Exception:  # Whatever a model raises for a length that it cannot take.
            continue
        if length > time or any(length in shape for shape in shapes.values()):
            return shapes
    return {}


def _marks(program: core.Jaxpr) -> float:
    """How often the marked module runs: infinitely often, if it is in a loop."""
    total = 0.0
    for equation in program.eqns:
        inner = sum(map(_marks, inner_programs(equation)))
        is_loop = equation.primitive.name in ("scan", "while")
        total += np.inf if inner and is_loop else inner
        if equation.primitive.name == "name" and equation.params["name"] == _MARK:
            total += 1
    return total


def _arrays(output: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(output)
    return {_name(place): leaf for place, leaf in leaves if isinstance(leaf, jax.Array)}


def _name(place: Any) -> str:
    return "output" + jax.tree_util.keystr(place)


def _new_axis() -> str:
    return f"patches_{next(_AXIS_NUMBERS)}"
