"""Typed settings: a dataclass field holds a setting's default, range and meaning, once.

Values are checked by pydantic's core, which loads in a fraction of the time that its models take.
"""

from __future__ import annotations

import contextlib
import dataclasses
import numbers
import sys
import types
import typing
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, Literal, NamedTuple, TypeVar

from pydantic_core import (
    CoreSchema,
    PydanticCustomError,
    SchemaValidator,
    ValidationError,
    core_schema,
)

from atrpp_jax.errors import InputError, bad_value, choose_from

Settings = TypeVar("Settings")

LARGEST_SEED = 2**31 - 1

_UNIONS, _SEQUENCES = (types.UnionType, typing.Union), (tuple, Sequence)
_KINDS: dict[type, CoreSchema] = {
    bool: core_schema.bool_schema(strict=True),
    int: core_schema.int_schema(strict=True, gt=-(2**63), lt=2**63),
    float: core_schema.float_schema(strict=True, allow_inf_nan=False),
    str: core_schema.str_schema(strict=True, min_length=0),  # To count them, it must decode them.
}
# By pydantic's name for the fault.
_REMEDIES = {
    "bool_type": "give True or False",
    **dict.fromkeys(("int_type", "greater_than", "less_than"), "give a whole number"),
    **dict.fromkeys(("float_type", "finite_number"), "give a finite number"),
    "string_type": "give text",
    "string_unicode": "it is not valid UTF-8; type it again",
    "greater_than_equal": "use at least {minimum}",
    "less_than_equal": "past the limit; use at most {maximum}",
}


class UnknownFieldError(InputError):
    """A config sets a field that its group does not have."""

    def __init__(self, path: str, value: Any, remedy: str) -> None:
        super().__init__(*bad_value(path, value, f"unknown field; {remedy}").args)
        self.path, self.name, self.value, self._remedy = path, path.split(".")[-1], value, remedy

    def __reduce__(self) -> tuple[Any, ...]:
        """Lets pickle rebuild the error, so that it can come back from a pool of processes."""
        return type(self), (self.path, self.value, self._remedy)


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
    defines_tokens: bool = False,
) -> Any:
    """Declares a field. In a tuple, the range and the choices apply to every item.

    Compiled code takes a `traced` field as an argument, so its values share one compilation.
    """
    metadata = {
        "meaning": meaning,
        "minimum": minimum,
        "maximum": maximum,
        "choices": choices,
        "affects_results": affects_results,
        "traced": traced,
        "defines_tokens": defines_tokens,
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
            raise UnknownFieldError(where, value, choose_from(name, fields))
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
    defines_tokens: bool = False,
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
      defines_tokens: For a task, whether another value gives the same tokens another meaning.
        `atrpp evaluate` then refuses to change it.

    >>> import atrpp_jax
    >>> class Leaky(atrpp_jax.Mixer):
    ...     leak: float = option(0.5, "How much of the state is lost.", minimum=0, maximum=1)
    """
    rules: dict[str, Any] = {"minimum": minimum, "maximum": maximum, "choices": choices}
    return setting(default, meaning, **rules, defines_tokens=defines_tokens)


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


def can_be_set(hint: Any) -> bool:
    """Whether a flag can give, and a record can store, a value of this type."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Literal:
        return all(type(choice) in _KINDS for choice in arguments)
    if origin in (*_UNIONS, *_SEQUENCES):
        parts = [part for part in arguments if part not in (..., types.NoneType)]
        return bool(parts) and all(map(can_be_set, parts))
    return isinstance(hint, type) and hint in _KINDS


def checked_value(value: Any, hint: Any, rules: Mapping[str, Any], path: str) -> Any:
    """The value as its declared type. `rules` may hold a minimum, a maximum and choices."""
    choices = None if rules.get("choices") is None else tuple(rules["choices"])
    limits = _Limits(rules.get("minimum"), rules.get("maximum"), choices)
    try:
        return _validator(hint, typing.get_args(hint), limits).validate_python(value)
    except ValidationError as error:
        # Each type of a union has its own complaint. One that fits the value's type says most.
        fault = min(error.errors(), key=lambda fault: fault["type"].endswith("_type"))
        remedy = _REMEDIES.get(fault["type"], fault["msg"]).format(**limits._asdict())
        if fault["type"] == "literal_error":
            remedy = f"unknown; {choose_from(fault['input'], _choices(hint, limits))}"
        raise bad_value(path, fault["input"], remedy) from None


class _Limits(NamedTuple):
    minimum: float | None
    maximum: float | None
    choices: tuple[Any, ...] | None


@cache
def _validator(hint: Any, parts: Any, limits: _Limits) -> SchemaValidator:
    """`parts` is for the cache, to which `int | float` and `float | int` are one type."""
    return SchemaValidator(_schema(hint, limits))


def _schema(hint: Any, limits: _Limits) -> CoreSchema:
    """Strict, so that `"3"` and `True` are no numbers. The limits hold for each item of a tuple."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is Literal:
        return core_schema.literal_schema(list(parts))
    if origin in _UNIONS:
        # A tuple takes a lone value too, so it is tried last.
        kinds = [part for part in parts if part is not types.NoneType]
        kinds.sort(key=lambda kind: typing.get_origin(kind) in _SEQUENCES)
        either = core_schema.union_schema([_schema(x, limits) for x in kinds], mode="left_to_right")
        return core_schema.nullable_schema(either) if len(kinds) < len(parts) else either
    if origin in _SEQUENCES:
        count = None if origin is Sequence or parts[-1] is ... else len(parts)
        items = [_schema(part, limits) for part in parts[: count or 1]]
        listed = core_schema.tuple_schema(items, variadic_item_index=None if count else 0)
        return core_schema.no_info_before_validator_function(partial(_as_tuple, count), listed)
    steps = [_KINDS[hint]]
    if hint in (int, float):
        in_range = core_schema.float_schema(ge=limits.minimum, le=limits.maximum)
        steps.append(core_schema.no_info_wrap_validator_function(_unchanged_by, in_range))
    if limits.choices is not None:
        allowed = core_schema.literal_schema(list(limits.choices))
        steps.append(core_schema.no_info_wrap_validator_function(_unchanged_by, allowed))
    return core_schema.no_info_before_validator_function(
        partial(_as_number, hint), core_schema.chain_schema(steps)
    )


def _as_number(kind: type, value: Any) -> Any:
    """NumPy's numbers as Python's. 1e4 steps is a whole number."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return value
    is_whole = isinstance(value, numbers.Integral) or (kind is int and float(value).is_integer())
    return int(value) if is_whole else float(value)  # type: ignore[call-overload]


def _as_tuple(count: int | None, value: Any) -> tuple[Any, ...]:
    items = tuple(value) if isinstance(value, tuple | list | range) else (value,)
    if count and len(items) != count:
        raise PydanticCustomError("length", "give {count} values", {"count": count})
    return items


def _unchanged_by(value: Any, check: Any) -> Any:
    check(value)
    return value


def _choices(hint: Any, limits: _Limits) -> list[str]:
    """The declared ones, or those of each `Literal` in the type."""
    if typing.get_origin(hint) is Literal:
        return list(map(str, typing.get_args(hint)))
    inner = [choice for part in typing.get_args(hint) for choice in _choices(part, limits)]
    return list(dict.fromkeys(inner or map(str, limits.choices or ())))
