"""Patches the inputs of a language model's blocks, through hooks on them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from scipy.special import log_softmax

from atrpp_jax.interventions.attribution import SMALLEST_GAP
from atrpp_jax.interventions.pairs import Masks, Pairs, Patched
from atrpp_jax.interventions.signature.measurement import LayerPatcher
from atrpp_jax.pretrained.blocks import Blocks, Change, Input, Place, cannot_patch
from atrpp_jax.pretrained.prompts import Prompts, Question
from atrpp_jax.pretrained.scoring import Run, runs_for, scores_from

_TOKENS_PER_CALL = 4096
_TOLERANCE = 0.01  # Of the restoration from patching every token.


def patcher(model: Any, prompts: Prompts, on_progress: Callable[[float], object]) -> LayerPatcher:
    """A mask covers all the model's tokens that spell the task's tokens under it.

    The first tokens of an answer count as part of the query. A pair is dropped if its two versions
    are not spelled with equally many tokens.
    """
    blocks = Blocks(model)

    def patch(pairs: Pairs, site: str, masks: Masks) -> Patched:
        plain = np.full((2, len(masks)), np.nan)
        patched = np.full((len(masks), blocks.count, masks.shape[1]), np.nan)
        for row, (*versions, position, answer) in enumerate(zip(*pairs, strict=True)):
            clean, corrupted = (prompts.question(tokens, position) for tokens in versions)
            if _line_up(clean, corrupted):
                owners = np.append(clean.owners, position)
                spelled = masks[row][:, owners] & (owners >= 0)
                *plain[:, row], patched[row] = _patch_pair(
                    blocks, clean, corrupted, answer, spelled
                )
            on_progress(1)
        return Patched(plain[0], plain[1], patched)

    return LayerPatcher(patch)


def _line_up(clean: Question, corrupted: Question) -> bool:
    endings = [[ids[each.shared :] for ids in each.answered] for each in (clean, corrupted)]
    return np.array_equal(clean.owners, corrupted.owners) and endings[0] == endings[1]


def _patch_pair(
    blocks: Blocks,
    clean: Question,
    corrupted: Question,
    answer: int,
    masks: Bool[np.ndarray, "patches shared+1"],
) -> tuple[float, float, Float[np.ndarray, "layers patches"]]:
    """The last column of a mask stands for all that follows the shared tokens."""
    # Before the first edit the two runs are equal, so a patch there needs no run.
    differs = np.array(clean.answered[0][: clean.shared]) != corrupted.answered[0][: clean.shared]
    after_edit = np.append(differs, False).cumsum() > 0
    with_all = np.vstack([masks, np.ones_like(after_edit)])
    distinct, index = np.unique(with_all & after_edit, axis=0, return_inverse=True)

    parts = [
        _patch_run(blocks, *runs, distinct)
        for runs in zip(runs_for([clean]), runs_for([corrupted]), strict=True)
    ]
    of_clean, of_corrupted, patched = (
        log_softmax(sum(of_runs), -1) for of_runs in zip(*parts, strict=True)
    )
    patched = patched[:, index.ravel()]
    _check_restored(blocks, of_clean, of_clean[answer] - of_corrupted[answer], patched[:, -1])
    return of_clean[answer], of_corrupted[answer], patched[:, :-1, answer]


def _patch_run(
    blocks: Blocks, clean: Run, corrupted: Run, masks: Bool[np.ndarray, "patches shared+1"]
) -> tuple[np.ndarray, np.ndarray, Float[np.ndarray, "layers patches answers"]]:
    """What one run adds to each answer's score: clean, corrupted, and under each patch."""
    sources: dict[Place, torch.Tensor] = {}

    def record(place: Place, x: torch.Tensor) -> torch.Tensor:
        if place in blocks.inputs:
            sources[place] = x.clone()
        return x

    with blocks.changing(record):
        clean_scores = scores_from(blocks.model, clean)[0, 0]
    corrupted_scores = scores_from(blocks.model, corrupted)[0, 0]

    by_token = masks[:, np.minimum(np.arange(len(clean.ids)), masks.shape[1] - 1)]
    scores = np.tile(corrupted_scores, (blocks.count, len(masks), 1))
    to_run = np.flatnonzero(by_token.any(1))
    size = max(1, _TOKENS_PER_CALL // len(clean.ids))
    for layer in range(blocks.count):
        for start in range(0, len(to_run), size):
            chosen = to_run[start : start + size]
            where = torch.tensor(by_token[chosen], device=blocks.model.device)
            with blocks.changing(_replacing(blocks.replaced_at(layer), sources, where)):
                scores[layer, chosen] = scores_from(blocks.model, corrupted, len(chosen))[:, 0]
    return clean_scores, corrupted_scores, scores


def _replacing(
    inputs: dict[Place, Input],
    sources: dict[Place, torch.Tensor],
    where: Bool[torch.Tensor, "rows time"],
) -> Change:
    def replace(place: Place, x: torch.Tensor) -> torch.Tensor:
        if place not in inputs:
            return x
        axes = inputs[place].row_axis, inputs[place].token_axis
        mask = where.reshape(*where.shape, *[1] * (x.ndim - 2)).movedim((0, 1), axes)
        return torch.where(mask, sources[place], x)

    return replace


def _check_restored(
    blocks: Blocks,
    clean: Float[np.ndarray, " answers"],
    gap: float,
    all_patched: Float[np.ndarray, "layers answers"],
) -> None:
    """Patching every token must give the clean run, or the tokens have a path that we miss.

    All answers are compared, since a confident model's right answer would hide a weak path.
    """
    allowed = _TOLERANCE * max(abs(gap), SMALLEST_GAP["log_likelihood"])
    for layer, miss in enumerate(abs(all_patched - clean).max(-1)):
        if miss > allowed:
            problem = (
                f"patching every token at block {layer} misses the clean run by {miss:.2g} nats"
            )
            raise cannot_patch(blocks.model, problem)
