"""From a user's file and flags to the three configs of the leaderboard of frontiers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from atrpp_jax import sweep
from atrpp_jax.analysis.frontier import parts
from atrpp_jax.circuits.registry import CIRCUITS
from atrpp_jax.config import schema
from atrpp_jax.config.overrides import with_overrides
from atrpp_jax.errors import InputError, bad_value
from atrpp_jax.models.config import ModelConfig
from atrpp_jax.models.registry import MIXERS, is_shipped
from experiments.config_files import find_config, load_config
from experiments.configs import _ladders
from experiments.flag_values import with_flags

FULL_SEEDS = (0, 1, 2)

_NOT_CHOSEN = [f"model.{field}" for field in ("source", *parts.SIZE_FIELDS)]


def chosen_model(file: str | None, name: str | None, flags: Mapping[str, str]) -> dict[str, Any]:
    """The entrant, as an entry of a sweep. Flags win over the file, and that over the defaults.

    Of a file's config only the label and the model count, and not its size.
    """
    if not file and not name:
        raise InputError("name a mixer, with --config=YOUR_FILE.py or --model=NAME")
    for path, text in flags.items():
        if not (path.startswith("model.") or path == "label") or path in _NOT_CHOSEN:
            remedy = f"{parts.NAME} fixes this; leave it out, or use `run --config=load_ladder`"
            raise bad_value(path, text, remedy)
    from_file = _model_fields(file) if file else {}
    name = name or flags.get("model.name") or _name_in(str(file), from_file)
    if name in CIRCUITS:
        remedy = f"a circuit is not trained; use `run --config=load_ladder:{name}`"
        raise bad_value("model", name, remedy)
    from_flags = _entrants_fields(with_flags({}, flags))
    return {**_ladders.architecture(name), **from_file, **from_flags, "model.name": name}


def configs(model: Mapping[str, Any], is_full: bool) -> dict[str, ConfigDict]:
    """By part, the quickest first. A first look has one seed, and the default rate."""
    by_part = {}
    for part in (parts.EASY, *parts.LADDERS):
        config = by_part[part] = _ladders.protocol_part(part)
        config.seeds = FULL_SEEDS if is_full else FULL_SEEDS[:1]
        config.sweep = [dict(model)]
        if part in parts.LADDERS:
            config.match = "parameters"
            config.sweep = sweep.product(config.sweep, _ladders.RATES if is_full else [{}])
    return by_part


def _model_fields(file: str) -> dict[str, Any]:
    """Runs the file. A field at its default is left out, but for `heads`, whose default differs."""
    given = _entrants_fields(with_overrides(load_config(find_config(file), default={}), {}))
    defaults = _entrants_fields({"model": schema.as_dict(ModelConfig()), "label": ""})
    del defaults["model.heads"]
    return {path: value for path, value in given.items() if (path, value) not in defaults.items()}


def _entrants_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    fields = schema.flattened({name: config[name] for name in ("model", "label") if name in config})
    return {path: value for path, value in fields.items() if path not in _NOT_CHOSEN}


def _name_in(file: str, fields: Mapping[str, Any]) -> str:
    """The config's model if that has one of the file's mixers, or else the file's only mixer."""
    own = [name for name in MIXERS if not is_shipped(name)]
    configured = ModelConfig(name=str(fields.get("model.name", "")))
    if set(configured.pattern) & set(own) or (configured.name and not own):
        return configured.name
    if len(own) == 1:
        return own[0]
    if own:
        raise bad_value("config", file, f"it registers {', '.join(own)}; choose with --model=NAME")
    raise bad_value("config", file, "it registers no mixer; call register_mixer, or add --model")
