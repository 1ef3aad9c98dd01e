"""Gives each trial's model the size that `match` asks for."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from atrpp_jax.circuits.registry import is_circuit
from atrpp_jax.errors import bad_value
from atrpp_jax.models import costs
from atrpp_jax.models.checks import checked_model
from atrpp_jax.models.config import ModelConfig
from atrpp_jax.models.matching import STATE_MEASURES, cost_of, matched, with_width_for_its_heads
from atrpp_jax.running.resolve.assembly import assemble
from atrpp_jax.running.resolve.ignored import Variant
from atrpp_jax.running.resolve.overrides import Overridden
from atrpp_jax.running.resolve.trials import Trial
from atrpp_jax.settings import parse
from atrpp_jax.tasks.config import TaskConfig


def sized(trial: Trial, base: Mapping[str, Any]) -> Trial:
    """With its model checked and matched. `base` is the config without its sweep."""
    if trial.match == "none":
        model = _with_placed_canon(trial.task, checked_model(trial.model))
        return dataclasses.replace(trial, model=model, match_target=None)
    model = checked_model(with_width_for_its_heads(trial.model))
    model = _with_placed_canon(trial.task, model)
    task, built, _ = assemble(trial.task, model)
    length = task.sequence_length("train")
    target = trial.match_target or _cost_of_own_model(trial, base, length)
    model = dataclasses.replace(matched(built, target, trial.match, length), source=model.source)
    if trial.match in STATE_MEASURES:  # It can be missed by more, so the results say what it was.
        return dataclasses.replace(trial, model=model, match_target=round(target))
    return dataclasses.replace(trial, model=model)


def check_matched_sizes(values: Overridden, variants: Sequence[Variant]) -> None:
    """Matching must not undo the size that an entry or a flag asks for without a word."""
    for variant in variants:
        for field in ("width", "mlp_ratio"):
            path, model = f"model.{field}", variant.settled.model
            asked, given = getattr(variant.asked.model, field), getattr(model, field)
            if variant.settled.is_circuit or asked == given:
                continue
            problem = f"match={variant.asked.match!r} gives {model.name} {given:g}"
            if path in variant.entry:
                raise bad_value(path, asked, f"{problem}; add 'match': 'none' to that entry")
            if path in values.overrides and variant.asked.match_target:
                raise bad_value(path, asked, f"{problem}; set match_target, or match=none")
            if path in values.overrides:
                meaning = f"{path}={asked} sizes the model that the others are matched to"
                warnings.warn(f"{meaning}, and {problem}; to keep it, set match=none", stacklevel=3)


def _cost_of_own_model(trial: Trial, base: Mapping[str, Any], length: int) -> float:
    own = parse(ModelConfig, base.get("model", {}), "model")
    if not is_circuit(own):
        own = checked_model(own)
    return cost_of(assemble(trial.task, own).model, trial.match, length)


def _with_placed_canon(task: TaskConfig, model: ModelConfig) -> ModelConfig:
    """Without the letters of `canon` that add no layer to this model. Any mixer can have A."""

    def parameters(canon: str) -> int:
        return costs.parameter_count(assemble(task, dataclasses.replace(model, canon=canon)).model)

    placed = [place for place in model.canon if place == "A" or parameters(place) > parameters("")]
    return dataclasses.replace(model, canon="".join(placed))
