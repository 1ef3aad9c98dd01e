"""Refuses a model whose settings do not fit together, and puts the others in one standard form."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from atrpp_jax import dotted
from atrpp_jax.errors import InputError, bad_value, choose_from
from atrpp_jax.models import auxiliary_losses, behaviour, modes, parameters
from atrpp_jax.models.config import CANON_PLACES, CircuitConfig, ModelConfig
from atrpp_jax.models.mixer import (
    NamedMixer,
    check_heads,
    mixer_options,
    shared_field,
    shared_value,
)
from atrpp_jax.models.mixers.attention import Attention
from atrpp_jax.models.mixers.forgetting_attention import ForgettingAttention
from atrpp_jax.models.registry import MIXERS, is_own, named_mixers
from atrpp_jax.settings import SHARED, Values, checked_options

MAX_BLOCK_WEIGHTS = 2**28  # Of layers * width**2: about three billion parameters.

_ATTENTION_FIELDS = (
    "rope_base",
    "recency_bias",
    "alibi_slope",
    "log_length_scaling",
    "hard_attention",
    "dropout.attention",
)


def checked_model(config: ModelConfig) -> ModelConfig:
    """The settings with `source` filled in, and without those that cannot affect this model."""
    pattern = named_mixers(config)
    if config.looped_blocks == 1:  # In a hybrid, the shortest loop is its pattern.
        config = dataclasses.replace(config, looped_blocks=len(pattern))
    _check_backbone(config)
    config = dataclasses.replace(
        config,
        looped_blocks=0 if config.looped_blocks == config.layers else config.looped_blocks,
        canon="".join(sorted(set(config.canon.upper()))),
        mixers=_options_that_count(config),
        circuit=CircuitConfig(),
        source="",
    )
    for mixer in pattern:
        _check_mixer(mixer, config)
    own = [mixer for mixer in pattern if is_own(mixer)]
    if own:
        return dataclasses.replace(config, source="+".join(_source(mixer, config) for mixer in own))
    kinds = Attention | ForgettingAttention
    if config.local.is_window or any(issubclass(mixer.kind, kinds) for mixer in pattern):
        return config
    defaults = dotted.result_fields(ModelConfig())
    return dotted.replaced(config, {name: defaults[name] for name in _ATTENTION_FIELDS})


def present_source(stored: ModelConfig) -> str:
    """The `source` of a stored trial's model, under the mixers that are registered now.

    A user's mixer may have a shipped one's name, and neither must stand in for the other.
    """
    source = checked_model(stored).source
    # A source has a part for each mixer of the user's.
    then, now = (len(text.split("+")) if text else 0 for text in (stored.source, source))
    if then > now:
        remedy = "this trial's mixer is your own, and not the shipped one; register it first"
        raise bad_value("model.name", stored.name, remedy)
    if then < now:
        remedy = "this trial's mixer is the shipped one; register yours under another name"
        raise bad_value("model.name", stored.name, remedy)
    return source


def fallback_options(config: ModelConfig, name: str) -> dict[str, Any]:
    """The value that each option of a registered mixer has if `model.mixers` does not set it."""
    return {
        option: shared_value(config, option) if declared.default is SHARED else declared.default
        for option, declared in mixer_options(MIXERS[name]).items()
    }


def options_in_force(config: ModelConfig, mixers: Sequence[str] | None = None) -> dict[str, Any]:
    """Every option of these mixers, or of the pattern's, by dotted name, at its default too."""
    options = {
        name: {**fallback_options(config, name), **config.mixers.get(name, {})}
        for name in (config.pattern if mixers is None else mixers)
        if name in MIXERS
    }
    return dotted.flattened(options, "model.mixers.")


def _check_backbone(config: ModelConfig) -> None:
    if config.layers * config.width**2 > MAX_BLOCK_WEIGHTS:
        remedy = (
            f"layers * width**2 is past the limit of {MAX_BLOCK_WEIGHTS:,}; use a smaller model"
        )
        raise bad_value("model.width", config.width, remedy)
    if len(config.pattern) > config.layers:
        remedy = f"model.name={config.name!r} needs at least {len(config.pattern)}"
        raise bad_value("model.layers", config.layers, remedy)
    if config.looped_blocks > config.layers:
        remedy = f"model.layers={config.layers} is the whole depth, with its loops; raise that"
        raise bad_value("model.looped_blocks", config.looped_blocks, remedy)
    if config.looped_blocks % len(config.pattern) and config.looped_blocks != config.layers:
        remedy = f"a loop must hold whole patterns; use a multiple of {len(config.pattern)}"
        raise bad_value("model.looped_blocks", config.looped_blocks, remedy)
    if set(config.canon.upper()) - set(CANON_PLACES):
        raise bad_value("model.canon", config.canon, "give some of the letters ABCD, such as AC")
    if config.local.is_window:
        check_heads(config.heads, config.width, "model.heads")
    if config.shifted_positions and config.positions not in ("learned", "sinusoidal"):
        remedy = "only absolute positions can shift; set model.positions=sinusoidal or learned"
        raise bad_value("model.shifted_positions", config.shifted_positions, remedy)


def _options_that_count(config: ModelConfig) -> Values:
    """Checks them all, and keeps those that change a mixer of the pattern.

    So an option at its default makes no new trial, and a mixer can gain one and keep its trials.
    """
    kept = {}
    for name, given in sorted(config.mixers.items()):
        path = f"model.mixers.{name}"
        if given == Values():
            continue
        if name not in MIXERS:
            raise bad_value(path, given, f"no such mixer; {choose_from(name, MIXERS)}")
        for option in given if isinstance(given, Values) else ():
            if hasattr(MIXERS[name], option) and option not in mixer_options(MIXERS[name]):
                remedy = f"unknown field; give it a plain type in the class, as in `{option}: int`"
                raise bad_value(f"{path}.{option}", given[option], remedy)
        checked = checked_options(mixer_options(MIXERS[name]), given, path)
        changed = {
            option: checked[option]
            for option, fallback in fallback_options(config, name).items()
            if checked.get(option, fallback) != fallback
        }
        if changed and name in config.pattern:
            kept[name] = changed
    return Values(kept)


def _check_mixer(mixer: NamedMixer, config: ModelConfig) -> None:
    options = mixer_options(mixer.kind)
    built = mixer.build(config, parent=None)
    for field in dataclasses.fields(built):
        if field.init and getattr(built, field.name) is SHARED:
            remedy = f"its {field.name} has no value; give it a default in the class"
            if field.name in options:
                remedy += f", or set model.mixers.{mixer.name}.{field.name}"
            raise bad_value("model.name", mixer.name, remedy)
    mixer.kind.check(config)
    try:
        built.check_options()
    except InputError as error:
        # The mixer names its option, and the user needs the field that gave it that value.
        option = str(error).partition("=")[0]
        if option not in options:
            raise
        is_set = option in config.mixers.get(mixer.name, {})
        is_shared = options[option].default is SHARED and not is_set
        where = (
            f"model.{shared_field(option)}" if is_shared else f"model.mixers.{mixer.name}.{option}"
        )
        raise InputError(where + str(error).removeprefix(option)) from error


def _source(mixer: NamedMixer, config: ModelConfig) -> str:
    """Checks what only a user's mixer can get wrong, and names the version of its code."""
    built = mixer.build(config, parent=None)
    modes.check_needs(mixer.name, built)
    auxiliary_losses.check_reach_training(mixer.name, built)
    parameters.check_rules(mixer.name, built)
    return behaviour.version_of(mixer, config)
