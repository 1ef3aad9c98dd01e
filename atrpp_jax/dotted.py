"""Settings by their dotted names, such as `train.steps`: to list, compare and replace them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from atrpp_jax.settings import Values


def as_dict(settings: Any) -> Any:
    """The settings as nested dictionaries, which `parse` reads back."""
    if isinstance(settings, Values):
        return {name: as_dict(value) for name, value in settings.items()}
    if dataclasses.is_dataclass(settings):
        names = [field.name for field in dataclasses.fields(settings)]
        return {name: as_dict(getattr(settings, name)) for name in names}
    return settings


def walk(settings: Any, prefix: str = "") -> Iterator[tuple[str, Any, dataclasses.Field[Any]]]:
    """Each setting's dotted name, value and declaration."""
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if dataclasses.is_dataclass(value):
            yield from walk(value, f"{prefix}{field.name}.")
        elif isinstance(value, Values):
            for name, item in flattened(value, f"{prefix}{field.name}.").items():
                yield name, item, field
        else:
            yield prefix + field.name, value, field


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one, with dotted names."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            flat |= flattened(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def result_fields(settings: Any, prefix: str = "") -> dict[str, Any]:
    """The fields that can change a result, by dotted name."""
    return {
        name: value
        for name, value, field in walk(settings, prefix)
        if field.metadata["affects_results"]
    }


def varied(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """The fields that take more than one value, among the settings that have them."""
    first_seen: dict[str, Any] = {}
    differing = set()
    for fields in settings:
        for name, value in fields.items():
            if first_seen.setdefault(name, value) != value:
                differing.add(name)
    return [name for name in first_seen if name in differing]


def filled_in(
    settings: Sequence[Mapping[str, Any]], fallbacks: Sequence[Mapping[str, Any]]
) -> list[dict[str, Any]]:
    """Each of the settings, with its own fallback for any field that only the others have.

    A trial leaves out a mixer's option that is at its default, and `varied` must still see it.
    """
    names = dict.fromkeys(name for fields in settings for name in fields)
    return [
        {**fields, **{name: own[name] for name in names if name in own and name not in fields}}
        for fields, own in zip(settings, fallbacks, strict=True)
    ]


def replaced(settings: Any, values: Mapping[str, Any]) -> Any:
    """A copy with new values, by dotted name. It checks nothing."""
    for path, value in values.items():
        name, _, rest = path.partition(".")
        if isinstance(settings, Values):
            inner = replaced(settings.get(name, Values()), {rest: value}) if rest else value
            settings = Values({**settings, name: inner})
        else:
            inner = replaced(getattr(settings, name), {rest: value}) if rest else value
            settings = dataclasses.replace(settings, **{name: inner})
    return settings
