"""Launches a sweep in local processes, on Slurm, or on TPUs, and looks after it."""

from __future__ import annotations

import argparse
import collections
import os
import signal
import sys
from functools import partial
from typing import Any

import jax

from atrpp_jax import storage
from atrpp_jax.errors import bad_value
from atrpp_jax.running.origins import with_origins
from atrpp_jax.running.placement import place
from atrpp_jax.running.preflight import check_trials
from atrpp_jax.running.resolve.cautions import cautions, warn_of
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.storage import workdir as layout
from experiments.command_line import Parser, chosen_config, chosen_workdir, run_command
from launch import gke, imports, local, slurm, snapshot, tpu
from launch.job import Backend, Job, find_record, read_record

BACKENDS: dict[str, Backend] = {"local": local, "slurm": slurm, "gke": gke, "tpu": tpu}


def main(flags: argparse.Namespace) -> int:
    """Starts a launch, or looks after one."""
    jax.config.update("jax_platforms", "cpu")  # The accelerators are for the runs that it starts.
    return _start(flags) if flags.action == "start" else _look_after(flags)


def _start(given: argparse.Namespace) -> int:
    flags, backend = _with_defaults(given), BACKENDS[given.backend]
    with imports.watching() as seen:
        file, config = chosen_config(flags)
        trials = with_origins(resolve(config))
    check_trials(trials)  # A fault in the user's code shows here, and not after the queue.
    workdir = chosen_workdir(flags, file)
    identity = storage.fingerprint(
        [[trial.identity for trial in trials], repr(sorted(vars(flags).items()))]
    )
    take_snapshot = partial(snapshot.take, file, config, seen)
    job = Job(file, flags.override_flags, workdir, trials, identity, take_snapshot)
    if flags.dry_run:
        print(backend.commands(job, flags))
        return 0
    storage.check_credentials(workdir)
    place(trials, workdir)  # Another experiment's workdir is refused here, not on the cluster.
    # A pod outlives a launcher that was killed, and the very same command may take it over.
    if (
        (record := find_record(workdir))
        and record.get("job") != identity
        and BACKENDS[record["backend"]].is_live(record)
    ):
        raise bad_value("workdir", str(workdir), "a launch is running in it; wait, or cancel that")
    warn_of(cautions(trials))  # The workers say it too, but only in their logs.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the back end cleans up.
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        signal.signal(signal.SIGHUP, _on_closed_terminal)
    return backend.start(job, flags)


def _with_defaults(given: argparse.Namespace) -> argparse.Namespace:
    """The flags, with all those of the back end. One that it would ignore is refused."""
    obeyed = BACKENDS[given.backend].FLAGS
    for name, value in vars(given).items():
        owners = [f"--backend={other}" for other in BACKENDS if name in BACKENDS[other].FLAGS]
        if owners and name not in obeyed:
            problem = f"it is for {' or '.join(owners)}, and this is --backend={given.backend}"
            raise bad_value(name, value, f"{problem}; leave it out, or change the back end")
    defaults = {name: options.get("default") for name, options in obeyed.items()}
    return argparse.Namespace(**defaults | vars(given))


def _on_closed_terminal(*_: object) -> None:
    """As Ctrl-C. Printing to the terminal would now raise, and cut the clean-up short."""
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # The shell passes on a second one.
    raise KeyboardInterrupt


def _look_after(flags: argparse.Namespace) -> int:
    workdir = (
        storage.absolute(flags.workdir)
        if flags.workdir
        else chosen_workdir(flags, chosen_config(flags)[0])
    )
    record = read_record(workdir)
    backend = BACKENDS[record["backend"]]
    if flags.action == "logs":
        print(backend.logs(record, workdir))
    elif flags.action == "cancel" and not flags.dry_run:
        backend.cancel(record, workdir)
        print("Cancelled. Starting again goes on from the last checkpoints.")
    else:
        counts = collections.Counter(
            layout.read_trial(folder)["status"] for folder in layout.trial_folders(workdir)
        )
        print(backend.status(record))
        print(
            "trials:",
            ", ".join(f"{count} {status}" for status, count in counts.items()) or "none started",
        )
    return 0


def parser() -> Parser:
    """The command's flags."""
    parser = Parser(prog="python -m launch.submit", description=__doc__)
    parser.add_argument(
        "action", nargs="?", default="start", choices=("start", "status", "logs", "cancel")
    )
    parser.add_config()
    parser.add_argument("--backend", default="local", choices=list(BACKENDS), help="default: local")
    parser.add_argument("--workdir", help="where results go (default: runs/<config name>)")
    parser.add_argument("--dry_run", action="store_true", help="print the commands, and run none")
    for name in dict.fromkeys(name for backend in BACKENDS.values() for name in backend.FLAGS):
        declared = {
            key: backend.FLAGS[name] for key, backend in BACKENDS.items() if name in backend.FLAGS
        }
        described = "; ".join(f"[{key}] {_help(options)}" for key, options in declared.items())
        # With no default here, the flags that were given can be told from the rest.
        options = {**next(iter(declared.values())), "default": argparse.SUPPRESS, "help": described}
        parser.add_argument(f"--{name}", **options)
    return parser


def _help(options: dict[str, Any]) -> str:
    has_default = "default" in options and "action" not in options
    return options["help"] + (f" (default: {options['default']})" if has_default else "")


if __name__ == "__main__":
    run_command(parser(), main)
