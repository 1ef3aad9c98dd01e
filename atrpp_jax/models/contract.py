"""Tries a mixer on random weights and inputs, and refuses one that the fast path would misread."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cache
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from atrpp_jax.devices import COMPILE_MODEL
from atrpp_jax.errors import bad_value
from atrpp_jax.models.backbone import Backbone
from atrpp_jax.models.mixer import Mixer
from atrpp_jax.models.noise import looks_like_noise
from atrpp_jax.models.overruns import reads_past_an_end
from atrpp_jax.models.parameters import path_text
from atrpp_jax.models.translated import TranslatedMixer

_BATCH = 3
TOLERANCE = 1e-3  # Of the largest output.
_LOUD, _TOLERANCE_WHEN_LOUD = 32, 0.1  # An FFT spreads the rounding of large inputs everywhere.


def check_contracts(model: Backbone, length: int) -> None:
    """Checks each of the user's own mixers at this length. Tests hold the shipped ones to it."""
    for name, mixer in model.own_mixers.items():
        _check(name, mixer, max(length, 8))


@cache
def _check(name: str, mixer: Mixer, length: int) -> None:
    with jax.default_matmul_precision("highest"):
        problem = find_breach(mixer, length)
    if problem:
        raise bad_value("model.name", name, f"this mixer {problem}")


def find_breach(mixer: Mixer, length: int) -> str | None:
    """What the mixer does wrong, with a remedy."""
    random = np.random.RandomState(0)
    x, other = random.randn(2, _BATCH, length, mixer.config.width).astype(np.float32)
    initial, of_other_seed = first_weights(mixer, x, seeds=(0, 1))
    variables = perturbed({"params": initial}, random)  # All that a trial keeps.
    run: Any = jax.jit(mixer.apply, compiler_options=COMPILE_MODEL)

    result = run(variables, x, None)
    if not isinstance(result, tuple) or len(result) != 2 or np.shape(result[0]) != x.shape:
        return "must return (y, carry), where y has the shape of x"
    whole, carry = np.asarray(result[0]), result[1]
    if reads_past_an_end(mixer, length):
        return (
            f"reads past the end of an array on rows of {length:,} tokens; lengthen its table of "
            "positions, or if the last entry is meant, clip the index with jnp.minimum"
        )
    if not np.isfinite(whole).all():
        return "gives NaN or infinity on random inputs; bound its state"
    if isinstance(mixer, TranslatedMixer) and (problem := mixer.mistranslation(variables, x)):
        return problem
    if path := _same_noise(initial, of_other_seed):
        return (
            f"would start its parameter {path} from the same random values in every seed and "
            "layer; draw it from the key that its initialiser is given"
        )

    def differs(y: Any, expected: np.ndarray) -> bool:
        return not (abs(np.asarray(y) - expected) <= TOLERANCE * abs(whole).max()).all()

    for cut in sorted({*range(1, min(length, 70)), *range(1, length, length // 8), length - 1}):
        changed = np.concatenate([x[:, :cut], other[:, cut:]], 1)
        if differs(np.asarray(run(variables, changed, None)[0])[:, :cut], whole[:, :cut]):
            return f"is not causal: tokens from {cut} on change earlier outputs; mask the future"
    # A finite mask, such as -20, hides the future only while the scores are small.
    cut = length // 2
    loud = np.asarray(
        run(variables, np.concatenate([x[:, :cut], _LOUD * other[:, cut:]], 1), None)[0]
    )
    if (
        np.nan_to_num(abs(loud - whole)[:, :cut], posinf=0)
        > _TOLERANCE_WHEN_LOUD * abs(whole).max()
    ).any():
        return f"is not causal: large tokens from {cut} on change earlier outputs; mask with -inf"
    if differs(run(variables, np.concatenate([x[:1], other[1:]]), None)[0][0], whole[0]):
        return "mixes the rows of a batch; treat each alone"
    if any(np.shape(leaf)[:1] != (_BATCH,) for leaf in jax.tree.leaves(carry)):
        return "breaks the carry contract; give every array in the carry a leading batch axis"

    carry = None
    for start, end in itertools.pairwise((0, 1, 2, length // 2 + 1, length)):
        y, carry = run(variables, x[:, start:end], carry)
        if differs(y, whole[:, start:end]):
            return (
                f"breaks the carry contract: tokens {start} to {end - 1}, fed as a piece, give "
                "other outputs than in the whole; keep all that it needs of the past in the carry"
            )
    if mixer.selects_outputs:
        positions = random.randint(length, size=(_BATCH, 2))
        if differs(run(variables, x, None, positions)[0], whole[np.c_[:_BATCH], positions]):
            return "gives other outputs with `positions` than without; unset selects_outputs"
    return None


def _same_noise(params: Any, of_other_seed: Any) -> str | None:
    """The path of a parameter that looks random, and ignores the seed."""
    others = jax.tree.leaves(of_other_seed)
    for (path, values), other in zip(jax.tree.leaves_with_path(params), others, strict=True):
        if np.array_equal(values, other) and looks_like_noise(values):
            return path_text(path)
    return None


def first_weights(mixer: Mixer, x: np.ndarray, seeds: Sequence[int]) -> list[Any]:
    """The parameters that it starts with under each seed, for inputs like `x`."""
    init = jax.jit(lambda key, x: nn.meta.unbox(mixer.init(key, x, None).get("params", {})))
    return [jax.device_get(init(jax.random.key(seed), x)) for seed in seeds]


def perturbed(params: Any, random: np.random.RandomState) -> Any:
    """With a little noise, since a weight that starts at zero would hide what it multiplies."""

    def with_noise(leaf: Any) -> np.ndarray:
        noise = random.randn(*leaf.shape)
        if np.iscomplexobj(leaf):
            noise = noise + 1j * random.randn(*leaf.shape)
        return (np.asarray(leaf) + 0.02 * noise).astype(leaf.dtype)

    return jax.tree.map(with_noise, params)
