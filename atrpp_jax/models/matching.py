"""Sizes one model to cost what another does."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from functools import lru_cache

from atrpp_jax import dotted
from atrpp_jax.errors import bad_value
from atrpp_jax.models import costs
from atrpp_jax.models.backbone import Backbone
from atrpp_jax.models.checks import options_in_force
from atrpp_jax.models.config import ModelConfig
from atrpp_jax.models.mixer import mixer_options, size_of
from atrpp_jax.models.translated import TranslatedMixer
from atrpp_jax.settings import Values

TOLERANCE = 0.05


@lru_cache(maxsize=1024)
def matched(model: Backbone, reference: Backbone, measure: str, length: int) -> ModelConfig:
    """Changes the width, and then the MLP's size if whole heads are too coarse a step.

    Args:
      model: The model to resize.
      reference: The model to match.
      measure: `parameters`, or `flops` for training FLOPs per token.
      length: The tokens in a training sequence.
    """

    def cost(config: ModelConfig, like: Backbone = model) -> float:
        built = like.clone(config=config)
        if measure == "parameters":
            return costs.parameter_count(built)
        return costs.flops_per_token(built, length)

    target, config = cost(reference.config, reference), model.config
    step = _width_step(model)
    width = step * _nearest(
        lambda count: cost(dataclasses.replace(config, width=count * step)) / target,
        max(1, config.width // step),
    )
    config = dataclasses.replace(config, width=max(width, 2))
    if abs(cost(config) / target - 1) > TOLERANCE and config.mlp_ratio:
        hidden = _nearest(
            lambda count: cost(dataclasses.replace(config, mlp_ratio=count / width)) / target,
            max(1, round(config.mlp_ratio * width)),
        )
        config = dataclasses.replace(config, mlp_ratio=hidden / width)
    if abs(error := cost(config) / target - 1) > TOLERANCE:
        remedy = (
            f"the nearest {config.name} (width {width}) is off by {error:+.0%}; use fewer "
            "model.heads, a wider reference or an MLP"
        )
        raise bad_value("match", measure, remedy)
    return config


def with_width_for_its_heads(config: ModelConfig) -> ModelConfig:
    """A model to start matching from: its width is rounded up until its heads divide it."""
    defaults = options_in_force(dataclasses.replace(config, mixers=Values()))
    options = defaults | dotted.flattened(config.mixers, "model.mixers.")
    counts = [count for name, count in options.items() if name.endswith("heads")]
    step = math.lcm(*(count for count in counts if isinstance(count, int) and count > 0))
    return dataclasses.replace(config, width=config.width + -config.width % step)


def _width_step(model: Backbone) -> int:
    """Every number of heads in the model divides this."""
    heads = [size_of(mixer, "heads") for mixer in model.mixers if mixer.has_heads]
    for mixer in model.mixers:
        if isinstance(mixer, TranslatedMixer):  # It cannot declare heads, so its names must tell.
            named = [getattr(mixer, name) for name in mixer_options(type(mixer)) if "head" in name]
            heads += [count for count in named if isinstance(count, int) and count > 1]
    if model.config.local.kind == "window":
        heads.append(model.config.heads)
    return math.lcm(*heads) if heads else 2


def _nearest(ratio: Callable[[int], float], guess: int) -> int:
    """The count whose `ratio` is nearest to 1. Costs grow about as its square, or more slowly."""
    tried: dict[int, float] = {}
    while guess not in tried:
        tried[guess] = ratio(guess)
        jump = round(guess / math.sqrt(tried[guess])) - guess
        guess = max(1, guess + (jump or (1 if tried[guess] < 1 else -1)))
    return min(tried, key=lambda count: abs(tried[count] - 1))
