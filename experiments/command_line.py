"""What the entry points share: `--config` with its overrides, and errors as one line."""

from __future__ import annotations

import argparse
import gc
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
from absl import app
from absl import logging as absl_logging
from absl.flags import argparse_flags
from etils import epath

from atrpp_jax import ahead, devices, storage
from atrpp_jax.errors import STOPPED, InputError, InterruptionError, bad_value
from atrpp_jax.progress import say, say_lines
from atrpp_jax.running import hosts
from atrpp_jax.storage.buckets import OutageError
from atrpp_jax.tracebacks import traceback_text, users_frames
from experiments.config_files import ConfigFile, find_config, load_config

_GRACE_SECONDS = 15  # For the other hosts to store their work.
_OVERRIDE = "--config."


class Parser(argparse_flags.ArgumentParser):
    """Flags, with errors as one line."""

    def __init__(self, **options: Any) -> None:
        if sys.argv[0].startswith("atrpp ") and options.get("prog", "").startswith("python -m"):
            options["prog"] = sys.argv[0]
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        """Raises, where argparse would print its whole usage."""
        raise InputError(f"{message}; see --help")

    def add_config(self) -> None:
        """Adds `--config`."""
        self.add_argument(
            "--config", help="a shipped name, name:argument, or the path of a .py file"
        )
        self.epilog = "Set any field with a flag such as --config.train.steps=500."

    def add_machine(self) -> None:
        """Adds `--hosts` and `--platform`."""
        self.add_argument("--hosts", help="join one job: auto, or ADDRESS:PORT,COUNT,INDEX")
        self.add_argument(
            "--platform", choices=devices.PLATFORMS, help="stop unless JAX runs on this"
        )


def run_command(parser: Parser, main: Callable[[argparse.Namespace], int]) -> None:
    """Runs `main` on the parsed flags, and exits with its code."""

    def parse(argv: Sequence[str]) -> argparse.Namespace:
        texts, rest = _split_overrides(argv[1:])
        flags = [f"{_OVERRIDE}{path}={text}" for path, text in texts.items()]
        return parser.parse_args(rest, argparse.Namespace(overrides=texts, override_flags=flags))

    # Orbax logs dozens of lines for a checkpoint, and on a full disk tracebacks from its threads.
    absl_logging.set_verbosity(absl_logging.FATAL)
    _show_warnings_about_devices()
    gc.set_threshold(100_000)  # Tracing makes many objects, and the collector would scan them all.
    sys.unraisablehook = lambda _: None
    warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
    try:
        app.run(main, flags_parser=parse)  # type: ignore[arg-type]
    except InputError as error:
        _fail(f"error: {error}", 2)
    except BrokenPipeError:  # As in `sample | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        _fail("interrupted; run the same command again to go on", 130)
    except InterruptionError:
        _fail(
            "stopped on request, with all work stored; run the same command again to go on", STOPPED
        )
    except Exception as error:
        _fail_on(error)


class _AsWarnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        """Prints the record as one line."""
        cause = f" ({record.exc_info[1]})" if record.exc_info else ""
        say(f"warning: {record.getMessage()}{cause}")


def _show_warnings_about_devices() -> None:
    """JAX logs it when an accelerator fails to start, and when it falls back to the CPU."""
    logger = logging.getLogger("jax._src.xla_bridge")
    logger.setLevel(logging.WARNING)
    logger.handlers, logger.propagate = [_AsWarnings()], False


def _fail_on(error: Exception) -> NoReturn:
    """A fault in code needs its traceback. A failing disk or host does not."""
    is_users = users_frames(error) or isinstance(error, SyntaxError)
    if hosts.is_from_a_lost_host(error):
        _fail(f"error: a host failed ({str(error)[:300]}); run the same command again", STOPPED)
    if isinstance(error, OutageError) and jax.distributed.is_initialized():
        _fail(f"error: {error}; run the same command again", STOPPED)  # A launcher then does.
    if isinstance(error, OSError) and not is_users:
        _fail(f"error: {error}; mend that and run the same command again", 1)
    say_lines(traceback_text(error))
    _exit(1)


def whole_number(least: int, most: int) -> Callable[[str], int]:
    """The `type` of a flag that takes a whole number in this range."""

    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(
                f"{text!r}: give a whole number from {least} to {most}"
            )
        return int(text)

    return parse


def chosen_config(flags: argparse.Namespace) -> tuple[ConfigFile, dict[str, Any]]:
    """The file that `--config` names, and its config with the flags laid over it."""
    from experiments.flag_values import with_flags  # Its imports are slow, and --help needs none.

    if not flags.config:
        raise bad_value("config", flags.config, "name one, such as --config=quickstart")
    file = find_config(flags.config)
    return file, with_flags(load_config(file), flags.overrides)


def chosen_workdir(flags: argparse.Namespace, file: ConfigFile) -> epath.Path:
    """`--workdir`, or else a folder under `runs` with the config's name."""
    return storage.absolute(flags.workdir or "runs/" + re.sub(r"[^\w.-]", "_", file.name))


def _split_overrides(arguments: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Takes `--config.a.b=value` and `--config.a.b value` out of the arguments, in any order."""
    overrides, rest, remaining = {}, [], iter(arguments)
    for argument in remaining:
        if not argument.startswith(_OVERRIDE):
            rest.append(argument)
            continue
        path, equals, text = argument.removeprefix(_OVERRIDE).partition("=")
        if not equals and (text := next(remaining, "--")).startswith("--"):
            raise InputError(f"{argument} has no value; write {argument}=VALUE")
        overrides[path] = text
    return overrides, rest


def _fail(message: str, code: int) -> NoReturn:
    say(message)
    _exit(code)


def _exit(code: int) -> NoReturn:
    if jax.distributed.is_initialized():
        # An orderly exit would wait for hosts that may be waiting for this one.
        hosts.wait_for_all(_GRACE_SECONDS if code == STOPPED else 0)
        os._exit(code)
    if ahead.is_compiling():  # An orderly exit would wait for XLA.
        sys.stdout.flush()
        os._exit(code)
    sys.exit(code)
