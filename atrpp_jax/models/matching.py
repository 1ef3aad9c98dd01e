"""Sizes a model to a number of parameters, of FLOPs for each token, or of numbers in its state."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable
from functools import lru_cache

from atrpp_jax import dotted
from atrpp_jax.errors import bad_value
from atrpp_jax.models import costs
from atrpp_jax.models.backbone import Backbone
from atrpp_jax.models.checks import MAX_BLOCK_WEIGHTS, checked_model, options_in_force
from atrpp_jax.models.config import ModelConfig
from atrpp_jax.models.mixer import NamedMixer, mixer_options, size_of
from atrpp_jax.models.translated import TranslatedMixer
from atrpp_jax.settings import Values

TOLERANCE = 0.05
# The MLP has no state, so nothing fills the gap between two widths. Every miss is reported.
STATE_TOLERANCE = 0.2
STATE_MEASURES = ("state", "recurrent_state")
# An LSTM would need a width of hundreds to keep what a small matrix does.
MOST_WIDENING = 3

_RESIZE_BY_OPTIONS = "change model.heads, or an option of the mixer that sizes its state"
HOW_TO_STATE_A_SIZE = "give the mixer a carry, or a method `state_floats(self, length)`"


def cost_of(model: Backbone, measure: str, length: int) -> float:
    """Its `parameters`, its training `flops` per token, or its `state` after `length` tokens.

    Its `recurrent_state` is that of the layers whose state is known, and the same at any length.
    """
    if measure == "recurrent_state":
        layers = itertools.islice(itertools.cycle(model.pattern), model.config.layers)
        return sum(_recurrent_state(model, mixer, length) for mixer in layers)
    if measure == "parameters":
        return costs.parameter_count(model)
    if measure == "flops":
        return costs.flops_per_token(model, length)
    size = costs.state_size(model, length)
    if size is None:
        problem = f"the state of {model.config.name} is unknown"
        raise bad_value("match", measure, f"{problem}; {HOW_TO_STATE_A_SIZE}")
    if size == 0:
        remedy = f"{model.config.name} has no state; add 'match': 'none' to its entry"
        raise bad_value("match", measure, remedy)
    return size


def _recurrent_state(model: Backbone, mixer: NamedMixer, length: int) -> int:
    config = dataclasses.replace(model.config, name=mixer.name, layers=1, looped_blocks=0)
    alone = model.clone(config=config, pattern=(mixer,))
    size = costs.state_size(alone, length)
    return size if size and size == costs.state_size(alone, length - 1) else 0


@lru_cache(maxsize=1024)
def matched(model: Backbone, target: float, measure: str, length: int) -> ModelConfig:
    """Changes the width, and then the MLP's size if whole heads are too coarse a step.

    Args:
      model: The model to resize.
      target: What it is to cost.
      measure: As for `cost_of`.
      length: The tokens in a training sequence.
    """
    if measure == "recurrent_state" and not cost_of(model, measure, length):
        return model.config
    if measure in STATE_MEASURES:
        return _with_state(model, target, measure, length)

    def cost(config: ModelConfig) -> float:
        return cost_of(model.clone(config=config), measure, length)

    config, step = model.config, _width_step(model)
    width = step * _nearest(
        lambda count: cost(dataclasses.replace(config, width=count * step)) / target,
        max(1, config.width // step),
        most=_widest(config) // step,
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


def _with_state(model: Backbone, target: float, measure: str, length: int) -> ModelConfig:
    """Changes the width alone, which is the one setting that every mixer has."""
    name, step = model.config.name, _step_that_builds(model)

    def size(count: int) -> float:
        if not _can_be_built(wider := _with_width(model, count * step)):
            remedy = f"{name} cannot be built at width {count * step}; size it with 'match': 'none'"
            raise bad_value("match", measure, remedy)
        return cost_of(wider, measure, length)

    # A vector of state grows as the width, and a matrix as its square.
    start = model.config.width // step
    power = math.log2(size(2 * start) / size(start))
    if power <= 0 and measure == "recurrent_state":
        return model.config
    if power <= 0:
        problem = f"the state of {name} is {size(start):,} whatever the width"
        remedy = "size it by its options, in an entry with 'match': 'none'"
        raise bad_value("match", measure, f"{problem}; {remedy}")
    if measure == "recurrent_state" and size(MOST_WIDENING * start) < target:
        return _with_width(model, MOST_WIDENING * start * step).config
    guess = round(start * (target / size(start)) ** (1 / max(power, 1)))
    count = _nearest(lambda count: size(count) / target, guess, most=_widest(model.config) // step)

    if abs(error := size(count) / target - 1) > STATE_TOLERANCE:
        problem = (
            f"the nearest {name} (width {count * step}) has a state of {size(count):,}, which is "
            f"off {target:,.0f} by {error:+.0%}"
        )
        remedy = "use another match_target, fewer model.heads, or 'match': 'none' in its entry"
        if measure == "recurrent_state":
            remedy = _RESIZE_BY_OPTIONS
        raise bad_value("match", measure, f"{problem}; {remedy}")
    return _with_width(model, count * step).config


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


def _step_that_builds(model: Backbone) -> int:
    """The least step from its width to another that works.

    A user's mixer need not declare its heads, and its rotary angles may need heads of an even size.
    """
    width, least = model.config.width, max(_width_step(model), 2)
    steps = [step for step in range(least, width + 1, least) if width % step == 0]
    return next((step for step in steps if _can_be_built(_with_width(model, width + step))), width)


def _can_be_built(model: Backbone) -> bool:
    try:
        checked_model(model.config)
        costs.parameter_shapes(model)
    except Exception:  # Whatever a mixer raises at a size that it rejects.
        return False
    return True


def _with_width(model: Backbone, width: int) -> Backbone:
    return model.clone(config=dataclasses.replace(model.config, width=width))


def _widest(config: ModelConfig) -> int:
    return math.isqrt(MAX_BLOCK_WEIGHTS // config.layers)


def _nearest(ratio: Callable[[int], float], guess: int, most: int = 2**31) -> int:
    """The count whose `ratio` is nearest to 1. Costs grow about as its square, or more slowly."""
    tried: dict[int, float] = {}
    while (guess := min(max(1, guess), most)) not in tried:
        tried[guess] = ratio(guess)
        jump = round(guess / math.sqrt(tried[guess])) - guess
        guess += jump or (1 if tried[guess] < 1 else -1)
    return min(tried, key=lambda count: abs(tried[count] - 1))
