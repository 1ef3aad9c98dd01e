"""Patches a language model's residual stream, through hooks on its blocks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from scipy.special import log_softmax

from atrpp_jax.errors import bad_value
from atrpp_jax.interventions.measurement import Patcher
from atrpp_jax.interventions.pairs import Masks, Pairs, Patched
from atrpp_jax.pretrained.prompts import Prompts, Question
from atrpp_jax.pretrained.scoring import answer_scores

_TOKENS_PER_CALL = 4096


def blocks_of(model: Any) -> torch.nn.ModuleList:
    """The model's list of layers."""
    layers = model.config.get_text_config().num_hidden_layers
    for module in model.get_decoder().modules():
        if isinstance(module, torch.nn.ModuleList) and len(module) == layers:
            return module
    remedy = f"it has no list of its {layers} blocks to patch; set --config.signature.pairs=0"
    raise bad_value("model", model.name_or_path, remedy)


def patcher(model: Any, prompts: Prompts, on_progress: Callable[[float], object]) -> Patcher:
    """A mask covers all the model's tokens that spell the task's tokens under it.

    A pair is dropped if its two versions are not spelled with equally many tokens.
    """
    blocks = blocks_of(model)

    def patch(pairs: Pairs, site: str, masks: Masks) -> Patched:
        plain = np.full((2, len(masks)), np.nan)
        patched = np.full((len(masks), len(blocks), masks.shape[1]), np.nan)
        for row, (*versions, position, answer) in enumerate(zip(*pairs, strict=True)):
            clean, corrupted = (prompts.question(tokens, position) for tokens in versions)
            if np.array_equal(clean.owners, corrupted.owners):
                spelled = masks[row][:, clean.owners] & (clean.owners >= 0)
                *plain[:, row], patched[row] = _patch_pair(model, clean, corrupted, answer, spelled)
            on_progress(1)
        return Patched(plain[0], plain[1], patched)

    return Patcher(patch)


def _patch_pair(
    model: Any,
    clean: Question,
    corrupted: Question,
    answer: int,
    masks: Bool[np.ndarray, "patches shared"],
) -> tuple[float, float, Float[np.ndarray, "layers patches"]]:
    blocks, shared = blocks_of(model), clean.shared

    def score(question: Question, copies: int = 1) -> Float[np.ndarray, " copies"]:
        return log_softmax(answer_scores(model, [question], copies)[:, 0], -1)[:, answer]

    sources: dict[Any, torch.Tensor] = {}

    def record(block: Any, x: torch.Tensor) -> torch.Tensor:
        sources[block] = x[:, :shared].clone()
        return x

    with _changing_inputs(blocks, record):
        (clean_score,) = score(clean)
    (corrupted_score,) = score(corrupted)

    # Before the first edit the two runs are equal, so a patch there needs no run.
    differs = np.array(clean.answered[0][:shared]) != corrupted.answered[0][:shared]
    distinct, index = np.unique(masks & (differs.cumsum() > 0), axis=0, return_inverse=True)
    scores = np.full((len(blocks), len(distinct)), corrupted_score)
    to_run = np.flatnonzero(distinct.any(1))
    size = max(1, _TOKENS_PER_CALL // shared)
    for layer, block in enumerate(blocks):
        for start in range(0, len(to_run), size):
            chosen = to_run[start : start + size]
            where = torch.tensor(distinct[chosen, :, None], device=model.device)

            def replace(block: Any, x: torch.Tensor, where: torch.Tensor = where) -> torch.Tensor:
                prompt = torch.where(where, sources[block], x[:, :shared])
                return torch.cat([prompt, x[:, shared:]], 1)

            with _changing_inputs([block], replace):
                scores[layer, chosen] = score(corrupted, len(chosen))
    return clean_score, corrupted_score, scores[:, index.ravel()]


@contextlib.contextmanager
def _changing_inputs(blocks: Any, change: Callable[[Any, Any], Any]) -> Iterator[None]:
    """Meanwhile, each of the blocks gets `change(block, x)` in place of its residual stream x."""

    def hook(block: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if arguments:
            return (change(block, arguments[0]), *arguments[1:]), named
        return arguments, {**named, "hidden_states": change(block, named["hidden_states"])}

    with contextlib.ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(hook, with_kwargs=True))
        yield
