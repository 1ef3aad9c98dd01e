"""Typed settings: a dataclass field holds a setting's default, range and meaning, once."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import numbers
import sys
import types
import typing
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, Literal, NamedTuple, TypeVar

from atrpp_jax.errors import InputError, bad_value, choose_from

Settings = TypeVar("Settings")

LARGEST_SEED = 2**31 - 1


class Values(Mapping[str, Any]):
    """A group of settings whose names a user's class declares. It is frozen, and can be hashed."""

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self._values = {name: _frozen(value) for name, value in (values or {}).items()}

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return hash(frozenset(self._values.items()))

    def __repr__(self) -> str:
        return repr(self._values)


def setting(
    default: Any,
    meaning: str,
    *,
    minimum: float | None = None,
    maximum: float | None = None,
    choices: Collection[str] | None = None,
    affects_results: bool = True,
    traced: bool = False,
    counts_at_default: bool = True,
) -> Any:
    """Declares a field. In a tuple, the range and the choices apply to every item.

    Compiled code takes a `traced` field as an argument, so its values share one compilation.

    A field that is added after a release must not count at its default, or every stored trial
    would get another identity.
    """
    metadata = {
        "meaning": meaning,
        "minimum": minimum,
        "maximum": maximum,
        "choices": choices,
        "affects_results": affects_results,
        "traced": traced,
        "counts_at_default": counts_at_default,
    }
    return dataclasses.field(default=default, metadata=metadata)


def share(default: float, meaning: str, maximum: float = 1) -> Any:
    """Declares a traced field that lies between 0 and 1."""
    return setting(default, meaning, minimum=0, maximum=maximum, traced=True)


@cache
def field_types(kind: Any) -> dict[str, Any]:
    """The type of each field of a group of settings."""
    return typing.get_type_hints(kind)


def parse(kind: type[Settings], values: Any, path: str) -> Settings:
    """Builds settings from nested mappings. Absent fields take their defaults."""
    check_is_group(path, values)
    group: Any = kind
    fields = {field.name: field for field in dataclasses.fields(group)}
    parsed: dict[str, Any] = {}
    for name, value in values.items():
        where = f"{path}.{name}" if path else name
        if name not in fields:
            raise bad_value(where, value, f"unknown field; {choose_from(name, fields)}")
        hint = field_types(group)[name]
        if hint is Values:  # The classes that declare these check them.
            check_is_group(where, value)
            parsed[name] = Values(value)
        elif isinstance(hint, type) and dataclasses.is_dataclass(hint):
            parsed[name] = parse(hint, value, where)
        elif value is not fields[name].default:  # Large sweeps are mostly defaults.
            parsed[name] = checked_value(value, hint, fields[name].metadata, where)
    return kind(**parsed)


def check_is_group(path: str, values: Any) -> None:
    """Refuses a single value where a group of fields belongs."""
    if not isinstance(values, Mapping):
        raise bad_value(path, values, f"this is a group of fields; set {path}.<field>")


def check_distinct(path: str, values: tuple[Any, ...]) -> None:
    """Refuses an empty tuple, or one with repeats."""
    if not values or len(set(values)) < len(values):
        raise InputError(f"{path}={values!r}: list at least one value, each once")


def _frozen(value: Any) -> Any:
    if isinstance(value, Mapping):
        return Values(value)
    if isinstance(value, list | tuple | range):
        return tuple(_frozen(item) for item in value)
    return value


class _Shared:
    def __repr__(self) -> str:
        return "SHARED"


# As the default of a mixer's option: take the `model` field of the same name, such as `heads`.
SHARED: Any = _Shared()


def option(
    default: Any,
    meaning: str = "",
    *,
    minimum: float | None = None,
    maximum: float | None = None,
    choices: Collection[Any] | None = None,
) -> Any:
    """Declares a field of a mixer or a task together with the values that it may take.

    A plain default, as in `leak: float = 0.5`, makes an option too. This adds a range, so that a
    value outside it is refused in one line before anything compiles.

    Args:
      default: The value when the config gives none.
      meaning: What it does, in a few words.
      minimum: The least value. In a tuple, the range and the choices apply to every item.
      maximum: The greatest value.
      choices: The only values allowed.

    >>> import atrpp_jax
    >>> class Leaky(atrpp_jax.Mixer):
    ...     leak: float = option(0.5, "How much of the state is lost.", minimum=0, maximum=1)
    """
    return setting(default, meaning, minimum=minimum, maximum=maximum, choices=choices)


class Option(NamedTuple):
    """One field, as its class declares it."""

    default: Any
    hint: Any
    rules: Mapping[str, Any]


@cache
def declared_options(kind: Any, reserved: tuple[str, ...]) -> dict[str, Option]:
    """The fields of a dataclass that a config can set. Those that hold code or arrays cannot."""
    options = {}
    for field in dataclasses.fields(kind):
        if field.name in reserved or not field.init:
            continue
        if field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            remedy = f"its field {field.name} has no default; give it one in the class"
            raise bad_value("class", kind.__name__, remedy)
        hint = _hint(kind, field)
        if field.default is dataclasses.MISSING or not can_be_set(hint):
            continue
        # A field such as `dtype: str = jnp.float32` holds more than its type says.
        with contextlib.suppress(InputError):
            is_unset = field.default is None or field.default is SHARED
            default = field.default if is_unset else checked_value(field.default, hint, {}, "")
            options[field.name] = Option(default, hint, field.metadata)
    return options


def checked_options(options: Mapping[str, Option], values: Any, path: str) -> dict[str, Any]:
    """The given values, each as its declared type. `path` names the group in errors."""
    check_is_group(path, values)
    checked = {}
    for name, value in values.items():
        where = f"{path}.{name}"
        if name not in options:
            raise bad_value(where, value, f"unknown field; {_remedy_for_unknown(name, options)}")
        default, hint, rules = options[name]
        is_default = type(value) is type(default) and value == default
        checked[name] = default if is_default else checked_value(value, hint, rules, where)
    return checked


def _remedy_for_unknown(name: str, options: Mapping[str, Option]) -> str:
    if options:
        return choose_from(name, options)
    return f"declare it in the class, with a plain type and a default, as in `{name}: int = 1`"


def _hint(kind: type, field: dataclasses.Field[Any]) -> Any:
    """The field's annotation, or the type of its default where the annotation says too little."""
    annotated = types.SimpleNamespace(__annotations__={field.name: field.type})
    try:
        scope = getattr(sys.modules.get(kind.__module__), "__dict__", {})
        hint = typing.get_type_hints(annotated, scope)[field.name]
    except Exception:  # Python never runs an annotation in quotes, so it can hold anything.
        hint = Any
    if hint not in (Any, tuple):
        return hint
    if isinstance(field.default, tuple) and field.default:
        return types.GenericAlias(tuple, (type(field.default[0]), ...))
    return type(field.default)


_KINDS = {
    bool: "True or False",
    int: "a whole number",
    float: "a finite number",
    str: "text",
}


def checked_value(value: Any, hint: Any, rules: Mapping[str, Any], path: str) -> Any:
    """The value as its declared type. `rules` may hold a minimum, a maximum and choices."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return _checked_union(value, arguments, rules, path)
    if origin is Literal:
        if not any(type(value) is type(choice) and value == choice for choice in arguments):
            raise bad_value(path, value, f"unknown; {choose_from(value, map(str, arguments))}")
        return value
    if origin in (tuple, Sequence):
        return _checked_tuple(value, hint, rules, path)
    if not _is_of_kind(value, hint):
        raise bad_value(path, value, f"give {_KINDS[hint]}")
    value = hint(value)
    if hint is str and any("\ud800" <= character <= "\udfff" for character in value):
        raise bad_value(path, value, "it is not valid UTF-8; type it again")
    _check_range(value, rules, path)
    return value


def can_be_set(hint: Any) -> bool:
    """Whether a flag can give, and a record can store, a value of this type."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Literal:
        return all(type(choice) in _KINDS for choice in arguments)
    if origin in (types.UnionType, typing.Union, tuple, Sequence):
        parts = [part for part in arguments if part not in (..., types.NoneType)]
        return bool(parts) and all(map(can_be_set, parts))
    return isinstance(hint, type) and hint in _KINDS


def _checked_union(value: Any, hints: Sequence[Any], rules: Mapping[str, Any], path: str) -> Any:
    if value is None and types.NoneType in hints:
        return None
    others = [hint for hint in hints if hint is not types.NoneType]
    fitting = [hint for hint in others if _has_the_form_of(value, hint)]
    return checked_value(value, (fitting or others)[0], rules, path)


def _has_the_form_of(value: Any, hint: Any) -> bool:
    if typing.get_origin(hint) is Literal:
        return value in typing.get_args(hint)
    if typing.get_origin(hint) in (tuple, Sequence):
        return isinstance(value, tuple | list | range)
    return _is_of_kind(value, hint)


def _checked_tuple(value: Any, hint: Any, rules: Mapping[str, Any], path: str) -> tuple[Any, ...]:
    items = value if isinstance(value, tuple | list | range) else (value,)
    hints = typing.get_args(hint)
    if typing.get_origin(hint) is Sequence or hints[-1] is ...:
        hints = hints[:1] * len(items)
    elif len(items) != len(hints):
        raise bad_value(path, value, f"give {len(hints)} values")
    return tuple(
        checked_value(item, kind, rules, path) for item, kind in zip(items, hints, strict=True)
    )


def _is_of_kind(value: Any, kind: type) -> bool:
    if kind in (bool, str) or isinstance(value, bool):
        return type(value) is kind
    if isinstance(value, numbers.Integral):
        return abs(int(value)) < 2**63
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        return False
    return kind is float or float(value).is_integer()  # 1e4 steps is a whole number.


def _check_range(value: Any, rules: Mapping[str, Any], path: str) -> None:
    minimum, maximum, choices = rules.get("minimum"), rules.get("maximum"), rules.get("choices")
    if choices is not None and value not in choices:
        raise bad_value(path, value, f"unknown; {choose_from(value, map(str, choices))}")
    if minimum is not None and value < minimum:
        raise bad_value(path, value, f"use at least {minimum}")
    if maximum is not None and value > maximum:
        raise bad_value(path, value, f"past the limit; use at most {maximum}")
