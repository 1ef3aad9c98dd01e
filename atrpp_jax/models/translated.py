"""What the framework knows of a mixer whose code is written for another library."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from types import MethodType
from typing import Any, ClassVar

import flax.linen as nn
import numpy as np

from atrpp_jax.errors import bad_value
from atrpp_jax.models.config import ModelConfig
from atrpp_jax.models.mixer import Mixer, shared_value
from atrpp_jax.settings import SHARED

_OPTION_TYPES = (bool, int, float, str)


class TranslatedMixer(Mixer):
    """A mixer that runs a module of PyTorch, NNX or Equinox.

    Attributes:
      make: Builds that module from the width and the options.
      is_jax: False if it draws its weights outside JAX, and can be traced by one thread at a time.
    """

    make: ClassVar[Callable[..., Any]]
    is_jax: ClassVar[bool] = False

    @nn.nowrap
    def mistranslation(self, variables: Any, x: np.ndarray) -> str | None:
        """How it would not start, train or evaluate as its author means, with a remedy."""
        raise NotImplementedError


def arguments_of(function: Any) -> dict[str, inspect.Parameter]:
    """What a function, a module's `__call__` or a class's constructor takes, by name."""
    if inspect.isclass(function):  # A metaclass's `__call__` would hide the constructor's own.
        function = MethodType(function.__init__, function)
    return dict(inspect.signature(function).parameters)


def class_for(make: Any, base: type[TranslatedMixer], given: Collection[str] = ()) -> type[Mixer]:
    """A subclass of `base` whose options are the arguments of `make`, but for those it is given."""
    name, options, types = getattr(make, "__name__", base.__name__), {}, {}
    for argument in list(arguments_of(make).values())[1:]:
        if argument.name in given or argument.kind in (
            argument.VAR_POSITIONAL,
            argument.VAR_KEYWORD,
        ):
            continue
        if argument.default is argument.empty:
            remedy = (
                f"its argument {argument.name} needs a default; or give a function of the width"
            )
            raise bad_value("make", name, remedy)
        is_free = not hasattr(base, argument.name) and argument.name != "config"
        default = argument.default
        value = shared_value(ModelConfig(), argument.name) if default is SHARED else default
        if value is SHARED:
            remedy = f"config.model has no field {argument.name} to share; give it a default"
            raise bad_value("make", name, remedy)
        if isinstance(value, _OPTION_TYPES) and is_free:
            options[argument.name], types[argument.name] = default, type(value)
    members = {
        "__module__": make.__module__,
        "__annotations__": types,
        **options,
        "make": staticmethod(make),
    }
    return type(name, (base,), members)
