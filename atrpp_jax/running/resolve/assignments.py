"""A config that remembers which fields were assigned after its sweep.

An entry of a sweep wins over the config's own fields. But someone who takes a config with a sweep,
and then assigns a field that the entries set, means that value to count.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from atrpp_jax.dotted import flattened


class Fields(ConfigDict):
    """A group of a config's fields."""

    def __setitem__(self, key: Any, value: Any) -> None:
        self.replaced.setdefault(key, self._fields.get(key))
        super().__setitem__(key, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._take_history(state)

    def copy_and_resolve_references(self, visit_map: Any = None) -> ConfigDict:
        """As for any ConfigDict."""
        copy = super().copy_and_resolve_references(visit_map)
        copy._take_history(self.__dict__)
        return copy

    @property
    def replaced(self) -> dict[str, Any]:
        """Each field that was assigned after the sweep, with the value that it had before."""
        return self.__dict__.setdefault("_replaced", {})

    def _take_history(self, original: Mapping[str, Any]) -> None:
        """A copy is filled in field by field, and none of that is the user's doing."""
        self.__dict__["_replaced"] = dict(original.get("_replaced", {}))
        self.__dict__["_assigned_sweep"] = original.get("_assigned_sweep", [])


class Config(Fields):
    """The whole config."""

    def __setitem__(self, key: Any, value: Any) -> None:
        is_new_sweep = key == "sweep" and key in self
        super().__setitem__(key, value)
        if is_new_sweep:
            still_late = self.assigned_after_sweep()
            for prefix, group in _groups(self):
                for name in [name for name in group.replaced if prefix + name not in still_late]:
                    del group.replaced[name]
            self.__dict__["_assigned_sweep"] = list(value) if _has_entries(value) else []

    def update(self, *others: Any, **fields: Any) -> None:
        """As for any ConfigDict. A sweep counts as coming after the fields that it comes with."""
        given = {**dict(*others), **fields}
        super().update({name: value for name, value in given.items() if name != "sweep"})
        if "sweep" in given:
            self.sweep = []
            self.sweep = given["sweep"]

    def assigned_after_sweep(self) -> dict[str, Any]:
        """The fields that were assigned while the sweep set them, each with its earlier value.

        A sweep that has been replaced since then does not count, unless the new one builds on it.
        """
        assigned = {
            prefix + name: before
            for prefix, group in _groups(self)
            for name, before in group.replaced.items()
            if prefix + name != "sweep"
        }
        earlier = self.__dict__.get("_assigned_sweep", [])
        swept = {path for entry in earlier for path in flattened(entry)} if assigned else set()
        late = {path: before for path, before in assigned.items() if path in swept}
        return late if late and _builds_on(self.get("sweep"), earlier) else {}


def as_fields(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values, with each nested dictionary as `Fields`."""
    return {
        name: Fields(as_fields(value), type_safe=False) if isinstance(value, dict) else value
        for name, value in values.items()
    }


def _groups(group: Fields, prefix: str = "") -> list[tuple[str, Fields]]:
    found = [(prefix, group)]
    for name, value in group.items():
        if isinstance(value, Fields):
            found += _groups(value, f"{prefix}{name}.")
    return found


def _builds_on(sweep: Any, earlier: Any) -> bool:
    """Whether each entry has all of an earlier one, as in `product(config.sweep, rates)`."""
    if not _has_entries(sweep):
        return False
    earlier_entries = set(map(_settings, earlier))
    return all(any(part <= entry for part in earlier_entries) for entry in map(_settings, sweep))


def _has_entries(sweep: Any) -> bool:
    is_list = isinstance(sweep, list | tuple) and len(sweep) > 0
    return is_list and all(isinstance(entry, Mapping) for entry in sweep)


def _settings(entry: Mapping[str, Any]) -> frozenset[tuple[str, str]]:
    return frozenset((path, repr(value)) for path, value in flattened(entry).items())
