"""Finds the Python code that some methods of a user's task can run, and hashes it.

It follows each name in their bytecode to the user's functions, classes and numbers, through any of
the user's modules. Comments, docstrings, layout and the names of local variables leave no mark.
"""

from __future__ import annotations

import dis
import functools
import inspect
import numbers
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from atrpp_jax.storage import fingerprint
from atrpp_jax.tracebacks import is_users_file

_PADDING = ("NOP", "EXTENDED_ARG")  # How many there are depends on the layout.
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_UNORDERED = ("set", "frozenset", "hash", "BUILD_SET")


class Code(NamedTuple):
    """What the code is known by."""

    digest: str
    uses_sets: bool  # Python orders a set of strings anew in each process.


def code_of(kind: Any, methods: Iterable[Any]) -> Code:
    """Of those methods of the class `kind`, and of all that they name."""
    waiting, seen, parts, uses_sets = list(methods), {}, [], False
    while waiting:
        value = _unwrapped(waiting.pop(0))
        uses_sets |= isinstance(value, set | frozenset)
        if _is_a_number(value):
            parts.append(repr(value))
        elif id(value) not in seen:
            seen[id(value)] = value  # It must stay alive, or another could get its id.
            if inspect.isfunction(value) and is_users_file(value.__code__.co_filename):
                steps = list(_steps(value.__code__))
                parts.append(repr(steps))
                uses_sets |= any(word in _UNORDERED for step in steps for word in step)
                waiting += _named_by(value, steps, kind)
            else:
                waiting += _held_by(value, kind)
    return Code(fingerprint(parts), uses_sets)


def _steps(code: types.CodeType) -> Iterator[tuple[str, Any]]:
    """Each operation with its argument, and those of the functions that are defined inside."""
    instructions = list(dis.get_instructions(code))
    place, count = {}, 0
    for instruction in instructions:
        place[instruction.offset] = count
        count += instruction.opname not in _PADDING
    for instruction in instructions:
        operation, argument = instruction.opname, instruction.argval
        if operation in _PADDING:
            continue
        if isinstance(argument, types.CodeType):
            yield from _steps(argument)
        elif instruction.opcode in dis.hasjrel:
            yield operation, place.get(argument)
        elif isinstance(argument, frozenset):
            yield "frozenset", sorted(map(repr, argument))
        elif instruction.opcode in dis.hasconst:
            # Python 3.11 does not resolve the constant of every operation.
            yield operation, repr(code.co_consts[instruction.arg or 0])
        else:
            yield operation, argument if instruction.opcode in dis.hasname else instruction.arg


def _named_by(function: Any, steps: list[tuple[str, Any]], kind: Any) -> list[Any]:
    """What the function may read. A name that it assigns to holds state, and is no constant."""
    written = {name for operation, name in steps if operation in ("STORE_GLOBAL", "STORE_ATTR")}
    fields = kind.__dataclass_fields__  # Their values are settings.

    def looked_up(scope: Mapping[str, Any], *operations: str) -> list[Any]:
        names = dict.fromkeys(name for operation, name in steps if operation in operations)
        return [scope[name] for name in names if name in scope and name not in written]

    parameters = inspect.signature(function).parameters.values()
    found = [parameter.default for parameter in parameters if parameter.name not in fields]
    found += [cell.cell_contents for cell in function.__closure__ or () if _is_filled(cell)]
    found += looked_up(function.__globals__, "LOAD_GLOBAL") + looked_up(sys.modules, "IMPORT_NAME")
    for base in kind.__mro__:
        members = {name: value for name, value in vars(base).items() if name not in fields}
        found += looked_up(members, *_ATTRIBUTES)
    modules = set()
    for value in found:  # It grows, since a module may name another.
        is_module = inspect.ismodule(value) and value not in modules
        if is_module and is_users_file(getattr(value, "__file__", None) or "<string>"):
            modules.add(value)
            found += looked_up(vars(value), *_ATTRIBUTES)
    return found


def _held_by(value: Any, kind: Any) -> list[Any]:
    """The functions and sets in a table, or the methods of a class or of an object's class."""
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [item for item in items if callable(item) or isinstance(item, set | frozenset)]
    owner = value if inspect.isclass(value) else type(value)
    bases = [base for base in owner.__mro__ if base not in kind.__mro__]
    members = (_unwrapped(member) for base in bases for member in vars(base).values())
    return [member for member in members if inspect.isfunction(member)]


def _unwrapped(value: Any) -> Any:
    if isinstance(value, property):
        return value.fget
    if isinstance(value, functools.partial | functools.cached_property):
        return _unwrapped(value.func)
    if isinstance(value, staticmethod | classmethod | types.MethodType):
        return _unwrapped(value.__func__)
    if not inspect.isfunction(value) and not inspect.isclass(value) and callable(value):
        return getattr(value, "__wrapped__", value)  # Such as a function under `functools.cache`.
    return value


def _is_a_number(value: Any) -> bool:
    """Or a tuple of them. A list or an array may be a buffer that changes, and a text a path."""
    if isinstance(value, tuple):
        return bool(value) and all(map(_is_a_number, value))
    return isinstance(value, numbers.Number)


def _is_filled(cell: types.CellType) -> bool:
    return cell != types.CellType()
