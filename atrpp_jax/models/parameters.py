"""Which parameters Muon trains, and which decay.

By default a parameter named `kernel` decays, and Muon trains it if it is a matrix in a block.
Embeddings, norms, biases, convolutions and an SSM's rates get AdamW with no decay. A mixer
overrides that with its `use_muon` and `use_weight_decay`.
"""

from __future__ import annotations

import fnmatch
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from atrpp_jax.errors import bad_value, choose_from
from atrpp_jax.models.mixer import Mixer

RULES = ("use_muon", "use_weight_decay")

# A thinner kernel is a few gates or step sizes. Muon would make them all move equally fast.
_THINNEST_MUON_MATRIX = 9


def is_kernel(path: Any) -> bool:
    """Whether the parameter at this path is a matrix that a layer multiplies by."""
    return path_text(path[-1:]) == "kernel"


def narrowed(params: Any) -> Any:
    """With the real kernels in bfloat16. Norms, states and the residual stream stay wide."""

    def narrow(path: Any, x: Any) -> Any:
        return x.astype(jnp.bfloat16) if is_kernel(path) and jnp.isrealobj(x) else x

    return jax.tree.map_with_path(narrow, params)


def decay_mask(mixers: Sequence[Mixer], params: Any) -> Any:
    """True for each of a model's parameters that decays. `mixers` has each layer's."""

    def decays(path: Any, _: Any) -> bool:
        chosen = _choice_of_its_mixer(mixers, "use_weight_decay", path)
        return is_kernel(path) if chosen is None else chosen

    return jax.tree.map_with_path(decays, params)


def muon_mask(mixers: Sequence[Mixer], params: Any) -> Any:
    """True for each of a model's parameters that Muon trains. `mixers` has each layer's."""

    def uses_muon(path: Any, parameter: Any) -> bool:
        chosen = _choice_of_its_mixer(mixers, "use_muon", path)
        in_block = path[0].key.startswith("blocks")
        return in_block and is_kernel(path) and _is_matrix(parameter) if chosen is None else chosen

    return jax.tree.map_with_path(uses_muon, params)


def check_rules(name: str, mixer: Mixer) -> None:
    """Refuses an override that names no parameter, or that gives Muon what it cannot train."""
    for rule in RULES:
        choices = getattr(mixer, rule)
        if not isinstance(choices, Mapping) or any(
            type(use) is not bool for use in choices.values()
        ):
            raise bad_value(f"{name}.{rule}", choices, "give a dictionary such as {'A': True}")
        for pattern in choices:
            paths = _shapes(mixer)
            if not any(fnmatch.fnmatchcase(path, pattern) for path in paths):
                remedy = f"no parameter has this path; {choose_from(pattern, paths)}"
                raise bad_value(f"{name}.{rule}", pattern, remedy)
    for path, use in overrides(mixer).get("use_muon", {}).items():
        if use and _shapes(mixer)[path].ndim != 2:
            remedy = (
                f"its shape is {_shapes(mixer)[path].shape}, and Muon needs 2 axes; leave it out"
            )
            raise bad_value(f"{name}.use_muon", path, remedy)


def overrides(mixer: Mixer) -> dict[str, dict[str, bool]]:
    """For each rule that the mixer overrides, its choice by parameter."""
    found = {}
    for rule in RULES:
        if choices := getattr(mixer, rule):
            chosen = {path: _choice(choices, path) for path in _shapes(mixer)}
            found[rule] = {path: use for path, use in chosen.items() if use is not None}
    return found


def undeclared_matrices(mixer: Mixer) -> list[str]:
    """Matrices that get neither Muon nor decay for their name alone, which may not be meant."""
    declared = {path for chosen in overrides(mixer).values() for path in chosen}
    return [
        path
        for path, shape in _shapes(mixer).items()
        if _is_matrix(shape)
        and path.rpartition("/")[2] not in ("kernel", "embedding", "taps")
        and path not in declared
    ]


def complex_paths(mixer: Mixer) -> list[str]:
    """Those of its parameters that are complex."""
    return [path for path, shape in _shapes(mixer).items() if shape.dtype.kind == "c"]


def path_text(path: Any) -> str:
    """A path in a tree of parameters, with its names joined by slashes."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _is_matrix(parameter: Any) -> bool:
    return parameter.ndim == 2 and min(parameter.shape) >= _THINNEST_MUON_MATRIX


def _choice_of_its_mixer(mixers: Sequence[Mixer], rule: str, path: Any) -> bool | None:
    block, _, within_mixer = path_text(path).partition("/mixer/")
    layer = block.removeprefix("blocks_")
    if not layer.isdecimal():
        return None
    return _choice(getattr(mixers[int(layer)], rule), within_mixer)


def _choice(choices: Mapping[str, bool], path: str) -> bool | None:
    """That of the last pattern that matches."""
    matching = [use for pattern, use in choices.items() if fnmatch.fnmatchcase(path, pattern)]
    return matching[-1] if matching else None


@lru_cache(maxsize=1024)
def _shapes(mixer: Mixer) -> dict[str, Any]:
    variables = jax.eval_shape(
        lambda: mixer.init(jax.random.key(0), jnp.ones((1, 2, mixer.config.width)), None)
    )
    params = nn.meta.unbox(variables.get("params", {}))
    return {path_text(path): shape for path, shape in jax.tree.leaves_with_path(params)}
