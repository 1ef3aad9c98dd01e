"""From a user's file and flags to the model that is profiled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from atrpp_jax import default_config, dotted
from atrpp_jax.circuits.registry import CIRCUITS
from atrpp_jax.errors import InputError, bad_value
from atrpp_jax.leaderboard import protocol
from atrpp_jax.models.config import ModelConfig
from atrpp_jax.models.order import order_warnings
from atrpp_jax.models.registry import MIXERS, is_shipped
from atrpp_jax.progress import say
from atrpp_jax.running import preflight
from atrpp_jax.running.resolve import cautions
from atrpp_jax.running.resolve.named_model import NAME
from atrpp_jax.running.resolve.overrides import with_overrides, with_values
from atrpp_jax.running.resolve.trials import Trial
from experiments.config_files import find_config, load_config
from experiments.flag_values import with_flags

_KEPT = ("label", "same_code")  # Of a config, beside its model.
_NOT_CHOSEN = [f"model.{field}" for field in ("source", *protocol.SIZE_FIELDS)]
_HEADS = "model.heads"  # A file's suit its own width, so only a flag replaces the protocol's.


def chosen_model(file: str | None, name: str | None, flags: Mapping[str, str]) -> dict[str, Any]:
    """The entrant, as an entry of a sweep. It is the model that `run` trains, but for its size.

    Of a file's config only the label and the model count.
    """
    if not file and not name and NAME not in flags:
        raise InputError("name a mixer, with --config=YOUR_FILE.py or --model=NAME")
    for path, text in flags.items():
        if not (path.startswith("model.") or path in _KEPT) or path in _NOT_CHOSEN:
            remedy = f"{protocol.NAME} fixes this; leave it out, or use `run --config=capacity`"
            raise bad_value(path, text, remedy)
    if name and flags.get(NAME, name) != name:
        raise bad_value("model", name, f"--config.{NAME} names {flags[NAME]}; give one of the two")

    bare: dict[str, Any] = {"model": {}}
    config = with_overrides(load_config(find_config(file), default=bare) if file else bare, {})
    if not (name := name or flags.get(NAME)):
        name = _name_in(str(file), config)
        if config.get("label"):  # It is meant for the file's mixer, even if that is not named.
            flags = {"label": config["label"], **flags}
    if name in CIRCUITS and name not in MIXERS:
        remedy = f"a circuit is not trained; use `run --config=capacity:{name}`"
        raise bad_value("model", name, remedy)
    variants = _variants(with_flags(config, {**flags, NAME: name}))
    replaced = _NOT_CHOSEN if _HEADS in flags else [*_NOT_CHOSEN, _HEADS]
    _say_what_the_protocol_sets(variants, replaced)
    return _only_entrant(str(file), variants, replaced)


def check_own_mixer(trial: Trial) -> list[str]:
    """Tries a user's mixer, says any notes on it, and returns the warnings."""
    if not trial.model.source:
        return []
    preflight.check_model(trial)
    for note in preflight.notes_on_own_mixers(trial.assembly.model):
        say(note)
    found = [caution for _, caution in cautions.of_own_mixers([(trial.task, trial.model)])]
    return found + order_warnings(trial.assembly.model)


def _variants(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    """For each entry of the sweep, all its settings by dotted name."""
    own = {name: value for name, value in config.items() if name != "sweep"}
    return [dotted.flattened(with_values(own, entry)) for entry in config["sweep"] or [{}]]


def _name_in(file: str, config: Mapping[str, Any]) -> str:
    """The config's model, or the file's only mixer if the config names no model of its own."""
    own = [name for name in MIXERS if not is_shipped(name)]
    named = list(dict.fromkeys(str(v.get(NAME, ModelConfig.name)) for v in _variants(config)))
    with_own = [name for name in named if set(ModelConfig(name=name).pattern) & set(own)]
    if named == [ModelConfig.name]:
        candidates, problem = own, f"it registers {', '.join(own)}"
    elif with_own or not own:
        candidates = with_own or named
        problem = f"it names {', '.join(candidates)}"
    else:
        candidates = [*own, *named]
        problem = f"it registers {', '.join(own)} but names {', '.join(named)}"
    if not candidates:
        raise bad_value(
            "config", file, "it registers no mixer; call register_mixer, or add --model"
        )
    if len(candidates) > 1:
        raise bad_value("config", file, f"{problem}; choose with --model=NAME")
    return candidates[0]


def _only_entrant(
    file: str, variants: Sequence[Mapping[str, Any]], replaced: Sequence[str]
) -> dict[str, Any]:
    """A field at its default is left out, but for `name` and `heads`."""
    defaults = dotted.flattened(dotted.as_dict(ModelConfig()), "model.")
    del defaults[NAME], defaults[_HEADS]
    forms = [
        {
            path: value
            for path, value in variant.items()
            if path.startswith("model.") and path not in replaced
            if (path, value) not in defaults.items()
        }
        for variant in variants
    ]
    for path in dict.fromkeys(path for form in forms for path in form):
        if any(form.get(path) != forms[0].get(path) for form in forms):
            remedy = (
                f"its sweep varies {path}, and an entry is one model; add --config.{path}=VALUE"
            )
            raise bad_value("config", file, remedy)
    label, *others = (variant.get("label") for variant in variants)
    has_one_label = label and all(other == label for other in others)
    kept = {"label": has_one_label and label, "same_code": variants[0].get("same_code")}
    return {**forms[0], **{name: value for name, value in kept.items() if value}}


def _say_what_the_protocol_sets(
    variants: Sequence[Mapping[str, Any]], replaced: Sequence[str]
) -> None:
    """Names what the file sets in vain."""
    defaults = dotted.flattened(default_config().to_dict()).items()
    unused = [
        path if path.startswith("model.") else path.partition(".")[0]
        for variant in variants
        for path, value in variant.items()
        if path in replaced or not path.startswith(("model.", "match", *_KEPT))
        if (path, value) not in defaults
    ]
    if unused:
        listed = ", ".join(dict.fromkeys(unused))
        say(f"note: the profile has its own {listed}, so those of your file are not used")
