"""A hash of a user's mixer, so that results of its old code never pass for those of its new."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import hashlib
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

import flax.linen as nn

_PLAIN = (bool, int, float, str, type(None))


def source_hash(mixer: Any) -> str:
    """Covers its methods, and the functions, classes and constants of its file that they name.

    Comments and layout do not count.
    """
    return hashlib.sha256("\n".join(_texts(mixer, mixer.__module__, [])).encode()).hexdigest()[:12]


def _texts(value: Any, module: str, seen: list[Any]) -> Iterator[str]:
    if isinstance(value, _PLAIN):
        yield repr(value)
    elif any(value is other for other in seen):
        return
    elif isinstance(value, tuple | list | dict):
        seen.append(value)
        for item in value.items() if isinstance(value, dict) else value:
            yield from _texts(item, module, seen)
    elif getattr(value, "__module__", None) != module:
        yield str(getattr(value, "__name__", ""))
    elif inspect.isclass(value):
        seen.append(value)
        inherited = dir(nn.Module)
        for part in (*value.__bases__, *_members(value, inherited)):
            yield from _texts(part, module, seen)
    elif callable(value) and inspect.isfunction(function := inspect.unwrap(value)):
        seen.append(value)
        yield from _function_texts(function, module, seen)


def _members(kind: type, inherited: list[str]) -> list[Any]:
    """What the user wrote in the class, and not what Linen and dataclasses added."""
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return [field.default for field in fields if field.name not in ("parent", "name")] + [
        getattr(member, "fget", getattr(member, "__func__", member))
        for name, member in sorted(vars(kind).items())
        if name in ("__call__", "setup") or not (name.startswith("__") or name in inherited)
    ]


def _function_texts(function: Any, module: str, seen: list[Any]) -> Iterator[str]:
    tree: ast.AST | None = None
    with contextlib.suppress(OSError, SyntaxError):
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    if tree is None:  # Typed at a prompt, which keeps no source.
        yield function.__code__.co_code.hex()
        yield from _texts(function.__code__.co_consts, module, seen)
        return
    yield ast.unparse(tree)
    scope = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
    for name in sorted({node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}):
        if name in scope:
            yield from _texts(scope[name], module, seen)
