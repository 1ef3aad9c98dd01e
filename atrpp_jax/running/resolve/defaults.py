"""The config that a user starts from."""

from __future__ import annotations

from typing import Any

from ml_collections import ConfigDict

from atrpp_jax import dotted
from atrpp_jax.models.mixer import mixer_options
from atrpp_jax.models.registry import MIXERS
from atrpp_jax.running.resolve.assignments import Config, Fields, as_fields
from atrpp_jax.running.resolve.trials import SeededSettings
from atrpp_jax.settings import SHARED
from atrpp_jax.tasks.registry import DEFAULT_TASK, task_defaults


def default_config(task: str = DEFAULT_TASK) -> ConfigDict:
    """Every field at its default, for a config file to change.

    Args:
      task: A shipped task's name, or one given to `register_task`. It decides which fields
        `config.task` has.

    >>> config = default_config("pointer_chasing")
    >>> config.model.layers = 6
    >>> config.model.mixers.mamba2.state_size = 32
    """
    config = Config({**as_fields(dotted.as_dict(SeededSettings())), "sweep": []}, type_safe=False)
    config.model.mixers = _Mixers(type_safe=False)
    config.task = TaskFields(task_defaults(task), type_safe=False)
    config.task.assigned.clear()
    config.task.__dict__["_defaults"] = task_defaults(task)
    return config


class TaskFields(Fields):
    """Remembers which fields were assigned, since only those go along to another task."""

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, value)
        self.assigned.add(key)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy is filled in field by field, and none of that is the user's doing."""
        super().__setstate__(state)
        self.__dict__["_assigned"] = set(state.get("_assigned", ()))
        self.__dict__["_defaults"] = state.get("_defaults", {})

    def set_by_user(self) -> dict[str, Any]:
        """The name, and what the user has set. The rest follows the task's class as it is now."""
        defaults = self.__dict__.get("_defaults", {})
        return {
            name: value
            for name, value in self.to_dict().items()
            if name in ("name", *self.assigned) or name not in defaults or value != defaults[name]
        }

    @property
    def assigned(self) -> set[str]:
        """The names of the fields that the user has set."""
        return self.__dict__.setdefault("_assigned", set())


class _Mixers(Fields):
    """A mixer's group appears when it is first named, so the mixer may be registered later."""

    def __getitem__(self, key: str) -> Any:
        name = key.partition(".")[0]
        if not name.startswith("_") and name not in self:
            options = _OptionsOfOneMixer(type_safe=False)
            options.__dict__["_mixer"] = name
            self[name] = options
        return super().__getitem__(key)


class _OptionsOfOneMixer(Fields):
    """Holds only what the user sets, so an edit to a default in the class always takes effect."""

    def __getitem__(self, key: str) -> Any:
        kind = MIXERS.get(self.__dict__.get("_mixer", ""))
        if kind and key not in self and key in mixer_options(kind):
            default = mixer_options(kind)[key].default
            if default is not SHARED:
                return default
        return super().__getitem__(key)
