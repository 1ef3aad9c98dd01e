"""Finds the line of a user's code that a refusal is about, as `file:number`, or else as ''."""

from __future__ import annotations

import contextlib
import inspect
import re
import traceback
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from types import FrameType, FunctionType
from typing import Any

import torch

from atrpp_jax import tracebacks

_HERE, _PYTORCH = Path(__file__).parent, Path(torch.__file__).parent
_IN_A_LIBRARY, _USERS_OWN = 1, 2


def noted(fact: str, line: str) -> str:
    """The fact, with its line if that is known."""
    return f"{fact} ({line})" if line else fact


def running() -> str:
    """The line of the module that is being recorded."""
    frames = []
    for frame, number in traceback.walk_stack(inspect.currentframe()):
        frames.append((frame, number))
        if frame.f_code.co_name == "forward" and Path(frame.f_code.co_filename).parent == _HERE:
            break  # Further out are the framework, and whoever started it.
    return _innermost(frames)


def raising(error: BaseException) -> str:
    """The line of the module that led to the error."""
    return _innermost(reversed(list(traceback.walk_tb(error.__traceback__))))


def of_forward(module: torch.nn.Module) -> str:
    """Where its `forward` starts."""
    return next((line for name, line, _ in _source(module) if name == "forward"), "")


def creating(module: torch.nn.Module, path: str) -> str:
    """Where a constructor first names the attribute at this dotted path."""
    for part, attribute in _owners(module, path):
        for name, line, text in _source(part):
            if name == "__init__" and re.search(rf"(self\.|[\"']){attribute}\b", text):
                return line
    return ""


def changing(module: torch.nn.Module, path: str) -> str:
    """Where another method assigns to that attribute, or writes into it."""
    for part, attribute in _owners(module, path):
        writes = rf"self\.{attribute}\b(\.\w+|\[.*\])*( *[-+*/]?=[^=]|\.\w+_\()"
        for name, line, text in _source(part):
            if name != "__init__" and re.search(writes, text):
                return line
    return creating(module, path) or of_forward(module)


def _innermost(frames: Iterable[tuple[FrameType, int]]) -> str:
    """A user's own file comes before a library's, since the fault is seldom in `einops`."""
    places = [(frame.f_code.co_filename, number) for frame, number in frames]
    file, number = max(places, key=lambda place: _nearness(place[0]))
    return f"{file}:{number}" if _nearness(file) else ""


@cache
def _nearness(file: str) -> int:
    """How near a file is to the user. PyTorch's own and ours get 0."""
    if tracebacks.is_users_file(file):
        return _USERS_OWN
    path = Path(file)
    is_installed = "site-packages" in path.parts and "atrpp_jax" not in path.parts
    return _IN_A_LIBRARY if is_installed and not path.is_relative_to(_PYTORCH) else 0


def _owners(module: Any, path: str) -> list[tuple[Any, str]]:
    """Each module on the path with the attribute that follows it, from the innermost outwards."""
    owners = []
    for attribute in path.split("."):
        if isinstance(module, torch.nn.Module):
            owners.append((module, re.escape(attribute)))
            module = getattr(module, attribute, None)
    return owners[::-1]


def _source(module: torch.nn.Module) -> Iterator[tuple[str, str, str]]:
    """For each line of its methods: the method's name, the line's place, and its text."""
    for kind in type(module).__mro__:
        for name, member in vars(kind).items():
            method = inspect.unwrap(member) if isinstance(member, FunctionType) else None
            if isinstance(method, FunctionType) and _nearness(file := method.__code__.co_filename):
                with contextlib.suppress(OSError):  # Code that was typed at a prompt has no source.
                    texts, start = inspect.getsourcelines(method)
                    for number, text in enumerate(texts, start):
                        yield name, f"{file}:{number}", text
