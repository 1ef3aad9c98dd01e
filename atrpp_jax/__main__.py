"""The `atrpp` command."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import runpy
import sys
from pathlib import Path

from atrpp_jax import __version__
from atrpp_jax.errors import bad_value, choose_from

COMMANDS = {
    "run": ("experiments.run", "train, evaluate, compute signatures and write the report"),
    "evaluate": ("experiments.evaluate", "score trained models at other lengths, loads or hops"),
    "frontier": ("experiments.frontier", "profile your mixer, beside the published layers"),
    "report": ("experiments.report", "write one report for any number of workdirs"),
    "data": (
        "experiments.data",
        "sample, audit or build a task's data, or score predictions",
    ),
    "pretrained": ("experiments.pretrained", "score a language model on a task written as text"),
    "submit": ("launch.submit", "launch a run locally, on Slurm, or on TPUs"),
    "doctor": ("experiments.doctor", "check this machine's devices, storage and numbers"),
    "leaderboard": ("experiments.leaderboard", "make an entry, or draw the leaderboard"),
    "benchmark": ("experiments.benchmark", "time this framework beside its peers"),
}


def main() -> None:
    """Runs the command that the first argument names."""
    command, *arguments = sys.argv[1:] or ["--help"]
    if command in ("--help", "-h"):
        listed = [f"  {name:13}{summary}" for name, (_, summary) in COMMANDS.items()]
        print("usage: atrpp COMMAND [--help]\n", *listed, sep="\n")
    elif command == "--version":
        print(f"atrpp-jax {__version__}")
    elif command not in COMMANDS:
        print(
            f"error: {bad_value('command', command, choose_from(command, COMMANDS))}",
            file=sys.stderr,
        )
        sys.exit(2)
    else:
        module = COMMANDS[command][0]
        for package in {"experiments", module.partition(".")[0]}:
            _import_ours(package)
        sys.argv = [f"atrpp {command}", *arguments]
        runpy.run_module(module, run_name="__main__")


def _import_ours(package: str) -> None:
    """From beside this package, since a user's own `experiments/` or `launch.py` would hide it."""
    spec = importlib.machinery.PathFinder.find_spec(package, [str(Path(__file__).parents[1])])
    assert spec and spec.loader, f"{package} is installed with atrpp_jax"
    sys.modules[package] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[package])


if __name__ == "__main__":
    main()
