"""Times this project's real code paths beside its peers, on the same cores or the same GPU."""

from __future__ import annotations

import argparse
import dataclasses
import math
import os
import platform
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from atrpp_jax import devices, storage
from atrpp_jax.errors import bad_value, choose_from
from atrpp_jax.progress import say
from experiments.benchmarks import cases, commands, peers, rounds, rule, timing, training, workloads
from experiments.benchmarks.timing import Case, Figures, Setting
from experiments.command_line import Parser, run_command, whole_number


class Round(NamedTuple):
    """Cases that a GPU runs at once, as `rounds.py` describes."""

    cases: tuple[Case, ...]
    deadline: float = math.inf  # In seconds from the command's start. `--only` lifts it.
    cores_each: int | None = None


CPU_CASES = (
    cases.patch_cold,
    cases.patch_warm,
    training.train_transformer,
    training.train_mamba,
    training.train_mamba2,
    training.train_gated_deltanet,
    commands.sweep,
    commands.quickstart,
    commands.edited_mixer,
    commands.tenfold,
    cases.scaling,
    cases.signature_memory,
    commands.start_up,
)
GPU_ROUNDS = (
    # These time compilation too, so each has cores of its own.
    Round((cases.patch_warm, commands.quickstart, commands.load_ladder), 190, cores_each=5),
    Round(
        (
            training.train_transformer,
            training.train_pack,
            training.long_transformer,
            training.long_gated_deltanet,
            training.long_gla,
            training.long_kda,
            rule.delta_rule,
        ),
        deadline=400,
    ),
)
_LAST_DEADLINE = 470  # For the cases that run again without their peers.
GPU_CASES = tuple(case for one in GPU_ROUNDS for case in one.cases)
CASES = {case.__name__: case for case in (*CPU_CASES, *GPU_CASES)}


def main(flags: argparse.Namespace) -> int:
    """Runs the chosen cases, and writes `--output` after each. Returns 1 if any did not finish."""
    started = time.monotonic()
    only = flags.only.split(",") if flags.only else []
    if unknown := [name for name in only if name not in CASES]:
        raise bad_value("only", unknown[0], choose_from(unknown[0], CASES))
    output = storage.absolute(flags.output)
    if output.is_dir():
        raise bad_value("output", flags.output, "this is a folder; name a file")
    if flags.baseline and not Path(flags.baseline, "experiments/run.py").is_file():
        raise bad_value("baseline", flags.baseline, "name a checkout of this project")
    _share_one_gpu()
    workloads.prepare_jax()
    say(f"timing on {devices.in_use()}")
    chosen = [CASES[name] for name in only]
    if timing.on_gpu():
        # Its work is in three precisions, so no one peak would do.
        setting = Setting(flags.repeats, None, flags.baseline)
        results = _in_rounds(chosen or GPU_CASES, setting, math.inf if only else started)
    else:
        setting = Setting(flags.repeats, timing.matmul_peak(), flags.baseline)
        results = _in_turn(chosen or CPU_CASES, setting)
    report: dict[str, Any] = {
        "hardware": _hardware(setting.peak),
        "versions": peers.versions(),
        "ratios": {},
        "cases": {},
    }
    for name, figures in results:
        report["cases"][name] = figures
        report["ratios"] |= figures.pop("ratios", {})
        report["seconds"] = time.monotonic() - started
        storage.write_json(output, report)
    _print_summary(report)
    errors = {name: case["error"] for name, case in report["cases"].items() if "error" in case}
    for name, error in errors.items():
        say(f"error: {name}: {error}")
    return 1 if errors else 0


def _print_summary(report: dict[str, Any]) -> None:
    print("Our time, for a step or a call:")
    for name, figures in report["cases"].items():
        if ours := figures.get("times", {}).get("ours"):
            first = f"; first call {ours['first_seconds']:.3g} s" if ours["first_seconds"] else ""
            print(f"  {name:30}{ours['step_seconds']:.3g} s{first}")
    print("The peer's time over ours:")
    for name, ratio in report["ratios"].items():
        print(f"  {name:30}" + ("nothing to compare with" if ratio is None else f"{ratio:.2f}"))


def _share_one_gpu() -> None:
    """For this process and those that it starts. Call it before JAX starts.

    The peers use one GPU, so we do too. JAX would take three quarters of its memory at once.
    """
    if gpus := devices.visible_gpus():
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus[0]
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def _in_turn(chosen: Sequence[Case], setting: Setting) -> Iterator[tuple[str, Figures]]:
    for number, case in enumerate(chosen, 1):
        say(f"[{number}/{len(chosen)}] {case.__name__}")
        yield case.__name__, timing.run_case(case, setting)


def _in_rounds(
    chosen: Sequence[Case], setting: Setting, clock_start: float
) -> Iterator[tuple[str, Figures]]:
    """A case that no round lists runs alone.

    A peer can take its whole process down, or never finish tuning its kernels. So at the end each
    failed case that has peers runs again without them, for our own time. It keeps its error.
    """
    errors = {}
    others = [Round((case,)) for case in chosen if case not in GPU_CASES]
    for members, deadline, cores_each in (*GPU_ROUNDS, *others):
        named = {case.__name__: case for case in members if case in chosen}
        for name, figures in rounds.run_round(named, setting, clock_start + deadline, cores_each):
            if "error" in figures and named[name].__module__ != commands.__name__:
                errors[name] = figures["error"]
            yield name, figures
    failed, alone = (
        {name: CASES[name] for name in errors},
        dataclasses.replace(setting, with_peers=False),
    )
    for name, figures in rounds.run_round(failed, alone, clock_start + _LAST_DEADLINE):
        yield name, figures | {"error": errors[name]}


def _hardware(peak: float | None) -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    named = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    return {
        "processor": named[0] if named else platform.processor(),
        "cores": devices.cpu_cores(),
        "devices": f"{jax.local_device_count()} x {jax.local_devices()[0].device_kind}",
        "matmul_gflops": peak and peak / 1e9,
    }


def parser() -> Parser:
    """The parser of this command's flags."""
    parser = Parser(prog="python -m experiments.benchmark", description=__doc__)
    parser.add_argument("--output", required=True, metavar="FILE.json")
    parser.add_argument("--only", help=f"some of {','.join(CASES)}")
    parser.add_argument("--repeats", type=whole_number(1, 100), default=3, help="default: 3")
    parser.add_argument("--baseline", metavar="DIR", help="an earlier checkout, for quickstart")
    return parser


if __name__ == "__main__":
    run_command(parser(), main)
