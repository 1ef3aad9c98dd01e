"""Typed settings: a dataclass field holds a setting's default, range and meaning, once."""

from __future__ import annotations

import dataclasses
import math
import numbers
import types
import typing
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any, TypeVar

from atrpp_jax.errors import InputError, bad_value, choose_from

Settings = TypeVar("Settings")

LARGEST_SEED = 2**31 - 1

_KINDS = {
    bool: "True or False",
    int: "a whole number",
    float: "a finite number",
    str: "text",
}


def setting(
    default: Any,
    meaning: str,
    *,
    minimum: float | None = None,
    maximum: float | None = None,
    choices: Collection[str] | None = None,
    affects_results: bool = True,
) -> Any:
    """Declares a field. In a tuple, the range and the choices apply to every item."""
    metadata = {
        "meaning": meaning,
        "minimum": minimum,
        "maximum": maximum,
        "choices": choices,
        "affects_results": affects_results,
    }
    return dataclasses.field(default=default, metadata=metadata)


@cache
def field_types(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def parse(kind: type[Settings], values: Any, path: str) -> Settings:
    """Builds settings from nested mappings. Absent fields take their defaults."""
    if not isinstance(values, Mapping):
        raise bad_value(path, values, f"this is a group of fields; set {path}.<field>")
    fields = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    parsed = {}
    for name, value in values.items():
        where = f"{path}.{name}" if path else name
        if name not in fields:
            raise bad_value(where, value, f"unknown field; {choose_from(name, fields)}")
        hint = field_types(kind)[name]
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            parsed[name] = parse(hint, value, where)
        else:
            parsed[name] = _checked(value, hint, fields[name].metadata, where)
    return kind(**parsed)


def result_fields(settings: Any, prefix: str = "") -> dict[str, Any]:
    """The fields that can change a result, by dotted name."""
    flat = {}
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if dataclasses.is_dataclass(value):
            flat.update(result_fields(value, f"{prefix}{field.name}."))
        elif field.metadata.get("affects_results", True):
            flat[prefix + field.name] = value
    return flat


def _checked(value: Any, hint: Any, rules: Mapping[str, Any], path: str) -> Any:
    if isinstance(hint, types.UnionType):
        return None if value is None else _checked(value, typing.get_args(hint)[0], rules, path)
    if typing.get_origin(hint) is tuple:
        items = value if isinstance(value, tuple | list | range) else (value,)
        return tuple(_checked(item, typing.get_args(hint)[0], rules, path) for item in items)
    if not _is_of_kind(value, hint):
        raise bad_value(path, value, f"give {_KINDS[hint]}")
    value = hint(value)
    _check_range(value, rules, path)
    return value


def _is_of_kind(value: Any, kind: type) -> bool:
    if kind in (bool, str) or isinstance(value, bool):
        return type(value) is kind
    if isinstance(value, numbers.Integral):
        return abs(int(value)) < 2**63
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        return False
    return kind is float or float(value).is_integer()  # 1e4 steps is a whole number.


def _check_range(value: Any, rules: Mapping[str, Any], path: str) -> None:
    minimum, maximum, choices = (rules.get(rule) for rule in ("minimum", "maximum", "choices"))
    if choices is not None and value not in choices:
        raise bad_value(path, value, f"unknown; {choose_from(value, choices)}")
    if minimum is not None and value < minimum:
        raise bad_value(path, value, f"use at least {minimum}")
    if maximum is not None and value > maximum:
        raise bad_value(path, value, f"past the limit; use at most {maximum}")


def check_distinct(path: str, values: tuple[Any, ...]) -> None:
    """Refuses an empty tuple, or one with repeats."""
    if not values or len(set(values)) < len(values):
        raise InputError(f"{path}={values!r}: list at least one value, each once")
