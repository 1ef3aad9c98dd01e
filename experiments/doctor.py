"""Checks that this machine gives the right numbers, or with --config your own mixer and task."""

from __future__ import annotations

import argparse
import os
import platform
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import jax

from atrpp_jax import devices, storage
from atrpp_jax.errors import InputError
from atrpp_jax.progress import progress_bar, say_lines
from atrpp_jax.running import hosts
from atrpp_jax.tracebacks import traceback_text, users_frames
from experiments.command_line import Parser, run_command

if TYPE_CHECKING:
    from experiments.machine_checks import Check

_MOST_THREADS = 8  # Most of the time goes into compiling, which lets other threads run.


def main(flags: argparse.Namespace) -> int:
    """Returns 1 if any check fails."""
    _compile_quickly_on_cpus()
    if flags.hosts:
        hosts.join(flags.hosts)
    # These imports are slow, and --help needs none.
    from atrpp_jax.running.description import versions

    began = time.monotonic()
    if flags.config or flags.overrides:
        findings, checks, threads = {}, _of_the_config(flags), 1  # PyTorch traces in one thread.
    else:
        from experiments import machine_checks

        _turn_off_optimizations()
        checks = machine_checks.of_the_machine(storage.absolute(flags.workdir), flags.platform)
        findings = {name: _finding(check) for name, check in checks.items()}  # Hosts stay in step.
        checks, threads = machine_checks.of_the_models(), min(devices.cpu_cores(), _MOST_THREADS)
    with (
        progress_bar("Checking", len(checks), "check") as advance,
        ThreadPoolExecutor(threads) as pool,
    ):
        for name, finding in zip(checks, pool.map(_finding, checks.values()), strict=True):
            findings[name] = finding
            advance(1)

    software = {name: version for name, version in versions().items() if name != "devices"}
    print(", ".join(f"{name} {version}" for name, version in software.items()))
    print(f"{platform.system()} {platform.machine()}, {devices.cpu_cores()} CPU core(s)\n")
    print(_table(findings))
    failed = [name for name, (passed, _) in findings.items() if not passed]
    summary = f"FAILED: {', '.join(failed)}" if failed else f"All {len(findings)} checks passed"
    print(f"\n{summary}, in {time.monotonic() - began:.0f} s.", flush=True)
    if jax.distributed.is_initialized():
        failed += ["another host"] if hosts.on_any_host(bool(failed)) else []
        hosts.wait_for_all()
    return 1 if failed else 0


def _of_the_config(flags: argparse.Namespace) -> dict[str, Check]:
    from atrpp_jax.running.origins import with_origins
    from atrpp_jax.running.preflight import say_notes
    from atrpp_jax.running.resolve.resolution import resolve
    from experiments import config_checks

    trials = with_origins(resolve(config_checks.config_to_check(flags)))
    devices.require(flags.platform)
    _turn_off_optimizations()
    say_notes(trials)
    return config_checks.of_the_config(trials)


def _turn_off_optimizations() -> None:
    if jax.default_backend() == "cpu":
        jax.config.update("jax_disable_most_optimizations", True)


def _compile_quickly_on_cpus() -> None:
    """Each program here runs once, on a few tokens. An accelerator's is compiled as in a run."""
    if jax.__version__.startswith("0.10."):  # XLA aborts on a flag that it lacks.
        flag = "--xla_cpu_use_fusion_emitters=false"
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flag}"


def _finding(check: Check) -> tuple[bool, str]:
    """An error fails its own check, and the others go on."""
    try:
        return check()
    except InputError as error:
        return False, str(error)
    except Exception as error:
        if users_frames(error):
            say_lines(traceback_text(error))
        return False, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _table(findings: dict[str, tuple[bool, str]]) -> str:
    """In Markdown, with its first columns aligned."""
    width = max(map(len, findings))
    rows = [("Check", "Result", "Found"), ("-" * width, "-" * 6, "-" * 5)]
    for name, (passed, found) in findings.items():
        rows.append((name, "ok" if passed else "FAILED", found.replace("|", "/")))
    return "\n".join(f"| {name:{width}} | {result:6} | {found} |" for name, result, found in rows)


def parser() -> Parser:
    """The command's flags."""
    parser = Parser(prog="python -m experiments.doctor", description=__doc__)
    parser.add_config()
    parser.add_argument("--workdir", default=".", help="the storage to check (default: here)")
    parser.add_machine()
    return parser


if __name__ == "__main__":
    run_command(parser(), main)
