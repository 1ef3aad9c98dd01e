"""Makes options of the parameters that a generator's `__init__` and `generate` have."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from functools import cache
from typing import Any

SEED = "seed"  # A parameter of `generate` with this name is no option: each call gets a new one.

_PLAIN_DEFAULTS = (bool, int, float, str, tuple, type(None))


@cache
def parameters_after(method: Callable[..., Any], count: int) -> dict[str, inspect.Parameter]:
    """Those that can be given by name, after the first `count`."""
    later = list(inspect.signature(method).parameters.values())[count:]
    return {p.name: p for p in later if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def of_generate(kind: Any) -> dict[str, inspect.Parameter]:
    """The parameters that follow `rng` and `split`."""
    is_bound = isinstance(inspect.getattr_static(kind, "generate"), staticmethod | classmethod)
    return parameters_after(kind.generate, 3 - is_bound)


def of_own_init(kind: Any) -> dict[str, inspect.Parameter]:
    """The parameters of the `__init__` that the task's author wrote, if there is one."""
    return parameters_after(init, 1) if (init := own_init(kind)) else {}


def own_init(kind: Any) -> Callable[..., None] | None:
    """A `Task` keeps it as `_own_init`, since its `__init__` is a dataclass's."""
    for base in kind.__mro__[:-1]:
        name = "_own_init" if hasattr(base, "_own_init") else "__init__"
        if init := vars(base).get(name):
            return init
    return None


def declare_as_fields(kind: Any, reserved: Collection[str]) -> None:
    """Annotates each parameter with a plain default, before the class becomes a dataclass."""
    generating = {name: p for name, p in of_generate(kind).items() if name != SEED}
    inherited = getattr(kind, "__dataclass_fields__", {})
    for name, parameter in (generating | of_own_init(kind)).items():
        is_taken = name in reserved or name in inherited or hasattr(kind, name)
        if not is_taken and isinstance(parameter.default, _PLAIN_DEFAULTS):
            has_type = parameter.annotation is not parameter.empty
            kind.__annotations__[name] = parameter.annotation if has_type else Any
            setattr(kind, name, parameter.default)


def field_values(task: Any, names: Collection[str]) -> dict[str, Any]:
    """The task's value for each of these parameters that is a field."""
    return {name: getattr(task, name) for name in names if name in task.__dataclass_fields__}
