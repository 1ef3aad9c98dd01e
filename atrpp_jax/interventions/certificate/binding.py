"""`binding`: where does a key join its record?

Two records swap their keys. Their other tokens, the anchors, are as they were. So if copying an
activation at the anchors brings the clean answer back, the key had been moved there.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from atrpp_jax.interventions.attribution import attribution
from atrpp_jax.interventions.certificate.scores import ALL_BLOCKS, Score, restoration_score
from atrpp_jax.interventions.pairs import Pairs, Patched
from atrpp_jax.interventions.tapped import Chosen, Plan, Tapped, answer_score, tapped
from atrpp_jax.interventions.taps import Tap
from atrpp_jax.models.backbone import Backbone, Params
from atrpp_jax.models.registry import is_own
from atrpp_jax.tasks.examples import select


class _Patch(NamedTuple):
    hypothesis: str
    block: int
    taps: list[Tap]


class _Runs(NamedTuple):
    """All the runs of a pair. They copy from one clean run."""

    tokens: Int[Any, "*pairs runs time"]
    masks: list[Bool[Any, "*pairs runs time 1"]]  # By tap.
    pair: Pairs


def measure_binding(
    model: Backbone,
    params: Params,
    pairs: Pairs,
    anchors: Bool[np.ndarray, "pairs time"],
    controls: Bool[np.ndarray, "pairs time"] | None,
    memory_gb: float,
    on_progress: Callable[[float], object],
) -> list[Score]:
    """The anchors' restoration at block inputs and inside mixers, by block and in all at once.

    The control makes all those patches together at `controls`, which are records that bear on
    neither answer. With None there is no control.
    """
    variables, time = {"params": params}, pairs.clean.shape[1]
    patches = _patches(model, tapped(model).taps(variables, time))
    plan = Plan(tuple(dict.fromkeys(tap for patch in patches for tap in patch.taps)))
    places = [anchors] * len(patches)
    if controls is not None:
        patches.append(_Patch("control", ALL_BLOCKS, list(plan.taps)))
        places.append(controls)
    # Two more runs of each pair patch nothing: the clean one, and the corrupted one.
    is_patched = np.array([[tap in patch.taps for tap in plan.taps] for patch in patches])
    is_patched = np.pad(is_patched, [(0, 2), (0, 0)])
    positions = np.pad(np.stack(places, 1), [(0, 0), (0, 2), (0, 0)])
    clean_run, runs = len(patches), len(patches) + 2

    def runs_of(pair: np.ndarray) -> _Runs:
        masks = [(positions[pair] & column[:, None])[..., None] for column in is_patched.T]
        is_clean = (np.arange(runs) == clean_run)[:, None]
        tokens = np.where(is_clean, pairs.clean[pair, None], pairs.corrupted[pair, None])
        return _Runs(tokens, masks, select(pairs, pair))

    by_run = np.empty((len(anchors), runs), np.float32)
    size = tapped(model).rows_per_call(plan, time, memory_gb)
    calls = tapped(model).map_rows(_scores, plan, variables, runs_of, len(by_run), size)
    for rows, scores in calls:
        by_run[rows] = scores
        on_progress(len(scores) / len(by_run))

    restored = attribution(Patched(by_run[:, clean_run], by_run[:, -1], by_run[:, :clean_run]))
    restored[~anchors.any(-1)] = np.nan
    restored[~positions[:, :clean_run].any(-1)] = np.nan
    return [
        {"hypothesis": hypothesis, "block": block, "chance": 0.0, **restoration_score(values)}
        for (hypothesis, block, _), values in zip(patches, restored.T, strict=True)
    ]


def unseen_blocks(model: Backbone) -> list[int]:
    """Those in which a key could move unseen, which is any with a user's mixer.

    Its sites and the outputs of its layers are patched, but they may all come before its mixing,
    or stand on something that it does not store. Tests hold the shipped mixers' sites to that.
    """
    return [layer for layer, block in enumerate(model.detached_blocks) if is_own(block.mixer)]


def _scores(model: Tapped, plan: Plan, variables: Any, runs: _Runs) -> Float[Array, " runs"]:
    """The log-probability of one pair's answer, in each of its runs."""
    _, source = model.run(variables, runs.pair.clean, plan)

    def score(run: tuple[Array, list[Array]]) -> Array:
        tokens, masks = run
        logits, _ = model.run(variables, tokens, plan, source, Chosen(masks, []))
        return answer_score(logits, runs.pair)

    return jax.lax.map(score, (runs.tokens, runs.masks))


def _patches(model: Backbone, taps: list[Tap]) -> list[_Patch]:
    patches = []
    for hypothesis, modules in (("residual", ("block_input",)), ("in_mixer", ("local", "mixer"))):
        in_all_blocks = []
        for layer in range(model.config.layers):
            starts = [[f"blocks_{layer}", module] for module in modules]
            in_block = [tap for tap in taps if tap.address.path.split("/")[:2] in starts]
            patches.append(_Patch(hypothesis, layer, in_block))
            in_all_blocks += in_block
        patches.append(_Patch(hypothesis, ALL_BLOCKS, in_all_blocks))
    return patches
