"""`binding`: where does a key join its record?

Two records swap their keys. Their other tokens, the anchors, are as they were. So if copying an
activation at the anchors brings the clean answer back, the key had been moved there.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from atrpp_jax.interventions.attribution import attribution
from atrpp_jax.interventions.certificate.scores import ALL_BLOCKS, Score, Subsets, restorations
from atrpp_jax.interventions.pairs import Pairs
from atrpp_jax.interventions.patcher import Patcher, Rehearsal, Taps
from atrpp_jax.interventions.patches import Masked, Patch, batches, patch_pairs
from atrpp_jax.interventions.taps import Tap
from atrpp_jax.models.backbone import Backbone
from atrpp_jax.models.registry import is_own


class _Test(NamedTuple):
    hypothesis: str
    block: int
    taps: list[Tap]


def measure_binding(
    model: Backbone,
    patcher: Patcher,
    pairs: Pairs,
    subsets: Subsets,
    anchors: Bool[np.ndarray, "pairs time"],
    controls: Bool[np.ndarray, "pairs time"] | None,
    on_progress: Callable[[float], object],
) -> list[Score]:
    """The anchors' restoration at block inputs and inside mixers, by block and in all at once.

    The control makes all those patches together at `controls`, which are records that bear on
    neither answer. With None there is no control.
    """
    tests = _tests(model, patcher.taps(pairs.clean.shape[1]))
    positions = [anchors] * len(tests)
    if controls is not None:
        all_taps = list(dict.fromkeys(tap for test in tests for tap in test.taps))
        tests.append(_Test("control", ALL_BLOCKS, all_taps))
        positions.append(controls)
    patches = [
        Patch([Masked(tap, mask) for tap in test.taps])
        for test, mask in zip(tests, positions, strict=True)
    ]
    runs = len(anchors) * len(patches)
    result = patch_pairs(patcher, pairs, patches, on_progress=lambda done: on_progress(done / runs))

    restored = attribution(result)
    restored[~anchors.any(-1)] = np.nan
    restored[~np.stack(positions, 1).any(-1)] = np.nan
    return [
        score
        for (hypothesis, block, _), values in zip(tests, restored.T, strict=True)
        for score in restorations(values, subsets, hypothesis=hypothesis, block=block, chance=0.0)
    ]


def binding_taps(model: Backbone, patcher: Patcher, time: int) -> Taps:
    """All that `measure_binding` patches. Another patch of these reuses its compiled program."""
    tests = _tests(model, patcher.taps(time))
    return tuple(dict.fromkeys(tap for test in tests for tap in test.taps))


def rehearse_binding(model: Backbone, patcher: Rehearsal, pairs: Pairs) -> None:
    """Starts to compile the program that `measure_binding` runs."""
    time = pairs.clean.shape[1]
    taps, tests = binding_taps(model, patcher, time), _tests(model, patcher.taps(time))
    next(batches(patcher, taps, pairs, len(tests))).run(pairs.clean)


def unseen_blocks(model: Backbone) -> list[int]:
    """Those in which a key could move unseen, which is any with a user's mixer.

    Its sites and the outputs of its layers are patched, but they may all come before its mixing,
    or stand on something that it does not store. Tests hold the shipped mixers' sites to that.
    """
    return [layer for layer, block in enumerate(model.detached_blocks) if is_own(block.mixer)]


def _tests(model: Backbone, taps: list[Tap]) -> list[_Test]:
    # An attention weight belongs to two tokens, so it is not something that an anchor holds.
    held_by_tokens = [
        tap for tap in taps if tap.token_axis is not None and not tap.growing_axes and tap.is_used
    ]
    tests = []
    for hypothesis, modules in (("residual", ("block_input",)), ("in_mixer", ("local", "mixer"))):
        in_all_blocks = []
        for layer in range(model.config.layers):
            starts = [[f"blocks_{layer}", module] for module in modules]
            in_block = [tap for tap in held_by_tokens if tap.path.split("/")[:2] in starts]
            tests.append(_Test(hypothesis, layer, in_block))
            in_all_blocks += in_block
        tests.append(_Test(hypothesis, ALL_BLOCKS, in_all_blocks))
    return tests
