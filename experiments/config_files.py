"""Finds and runs a config file: a shipped name, `name:argument`, or a path."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import inspect
import re
import sys
import traceback
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from atrpp_jax.errors import bad_value, choose_from
from atrpp_jax.storage import fingerprint
from atrpp_jax.tracebacks import users_frames

_SHIPPED = Path(__file__).parent / "configs"


@dataclasses.dataclass(frozen=True)
class ConfigFile:
    """A config file, and any argument for its `get_config`."""

    path: Path
    argument: str | None

    @property
    def name(self) -> str:
        """The name of its default workdir."""
        return self.path.stem + (f"-{self.argument}" if self.argument else "")

    @property
    def is_shipped(self) -> bool:
        """Whether it comes with the package."""
        return self.path.parent == _SHIPPED

    def source(self, path: str | None = None) -> str:
        """What `--config` takes, for this file or for a copy of it at `path`."""
        name = path or (self.path.stem if self.is_shipped else str(self.path))
        return f"{name}:{self.argument}" if self.argument else name


def shipped_configs() -> dict[str, str]:
    """Each name, with the first line of its docstring."""
    return {
        path.stem: (ast.get_docstring(ast.parse(path.read_bytes())) or "\n").splitlines()[0]
        for path in sorted(_SHIPPED.glob("[!_]*.py"))
    }


def find_config(source: str) -> ConfigFile:
    """The file that the text of `--config` names."""
    shipped = shipped_configs()
    name, _, argument = source.partition(":")
    if name in shipped:
        return ConfigFile(_SHIPPED / f"{name}.py", argument or None)
    with_argument = re.fullmatch(r"(.*?\.py):(.*)", source, re.IGNORECASE | re.DOTALL)
    name, argument = with_argument.groups() if with_argument else (source, "")
    path = Path(name).expanduser()
    if path.suffix.lower() != ".py" or not path.is_file():
        raise bad_value(
            "config",
            source,
            f"no such config; give the path of a .py file, or {choose_from(source, shipped)}",
        )
    return ConfigFile(path.resolve(), argument or None)


def load_config(
    file: ConfigFile, default: Mapping[str, Any] | None = None
) -> Mapping[str, Any] | ConfigDict:
    """Runs the file, and calls its `get_config`. Given a `default`, it need not have one."""
    try:
        with contextlib.nullcontext() if file.is_shipped else _importing_from(file):
            config = _call_get_config(file, default)
    except (AttributeError, KeyError) as error:
        # A misspelt group, as in `config.trian.steps = 5`, is a bad setting and no fault in code.
        frames = users_frames(error)
        raised_in = traceback.extract_tb(error.__traceback__)[-1].filename
        if not frames or "ml_collections" not in raised_in:
            raise
        problem = " ".join(str(error).replace("\\n", " ").strip('"').split())
        remedy = f"line {frames[-1].lineno} names an unknown field ({problem}); mend it"
        raise bad_value("config", frames[-1].filename, remedy) from error
    if not isinstance(config, ConfigDict | Mapping):
        raise bad_value(
            "config", str(file.path), f"get_config gave {type(config).__name__}; return the config"
        )
    return config


def metrics_callback(file: ConfigFile) -> Any:
    """The function `on_metrics` of a file that has been loaded, or None if it defines none."""
    return getattr(sys.modules[_module_name(file)], "on_metrics", None)


def _module_name(file: ConfigFile) -> str:
    return f"_config_{fingerprint(str(file.path))}"


@contextlib.contextmanager
def _importing_from(file: ConfigFile) -> Iterator[None]:
    """Lets a config import the modules beside it, as a script can.

    Afterwards its folder comes last, so that it hides no library that is imported later. Python
    takes bytecode for fresh if the size and the second agree, so none is written.
    """
    folder, wrote_none = str(file.path.parent), sys.dont_write_bytecode
    sys.path.insert(0, folder)
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        sys.dont_write_bytecode = wrote_none
        sys.path.remove(folder)
        sys.path.append(folder)


def _call_get_config(file: ConfigFile, default: Mapping[str, Any] | None) -> Any:
    # The module is registered because dataclasses, and so Linen modules, look theirs up by name.
    name = _module_name(file)
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(file.path)
    # Compiling afresh avoids stale bytecode, and leaves no __pycache__ beside the user's file.
    exec(
        compile(file.path.read_bytes(), str(file.path), "exec", dont_inherit=True), module.__dict__
    )
    if not callable(getattr(module, "get_config", None)):
        if default is not None:
            return default
        raise bad_value("config", str(file.path), "define get_config() in it")
    if file.argument is None:
        return module.get_config()
    if not inspect.signature(module.get_config).parameters:
        remedy = "this config takes no argument; leave out the part after the colon"
        raise bad_value("config", f"{file.path.stem}:{file.argument}", remedy)
    return module.get_config(file.argument)
