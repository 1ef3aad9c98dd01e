"""Times this project's real code paths beside its peers, in float32 on the same cores."""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import platform
import re
import sys
from pathlib import Path
from typing import Any

import jax

from atrpp_jax import devices, storage
from atrpp_jax.errors import bad_value, choose_from
from atrpp_jax.progress import say
from experiments.benchmarks import cases, commands, timing, workloads
from experiments.command_line import Parser, run_command, whole_number

_PEERS = ("torch", "transformer_lens", "mambapy", "transformers")

CASES = {
    case.__name__: case
    for case in (
        cases.patch_cold,
        cases.patch_warm,
        cases.train_transformer,
        cases.train_mamba,
        cases.train_mamba2,
        cases.train_gated_deltanet,
        commands.sweep,
        commands.quickstart,
        commands.edited_mixer,
        commands.tenfold,
        cases.scaling,
        cases.signature_memory,
        commands.start_up,
    )
}


def main(flags: argparse.Namespace) -> int:
    """Runs the chosen cases, writes their figures to `--output`, and prints the ratios."""
    names = flags.only.split(",") if flags.only else list(CASES)
    if unknown := [name for name in names if name not in CASES]:
        raise bad_value("only", unknown[0], choose_from(unknown[0], CASES))
    output = storage.absolute(flags.output)
    if output.is_dir():
        raise bad_value("output", flags.output, "this is a folder; name a file")
    if flags.baseline and not Path(flags.baseline, "experiments/run.py").is_file():
        raise bad_value("baseline", flags.baseline, "name a checkout of this project")
    jax.config.update("jax_enable_compilation_cache", False)
    devices.use_cpu_cores([workloads.BATCH])
    setting = timing.Setting(_peers(), flags.repeats, timing.matmul_peak(), flags.baseline)
    libraries = ["jax", "flax"]
    if setting.peers:
        libraries += _PEERS
    report: dict[str, Any] = {
        "hardware": _hardware(setting.peak),
        "versions": {name: importlib.metadata.version(name) for name in libraries},
        "ratios": {},
        "cases": {},
    }
    for number, name in enumerate(names, 1):
        say(f"[{number}/{len(names)}] {name}")
        figures = CASES[name](setting)
        report["cases"][name] = figures
        report["ratios"] |= figures.pop("ratios", {})
        storage.write_json(output, report)
    for name, ratio in report["ratios"].items():
        print(f"{name:28}" + ("nothing to compare with" if ratio is None else f"{ratio:.2f}"))
    return 0


def _peers() -> Any:
    """The module that runs the peers, or None if they cannot be compared here."""
    if jax.default_backend() != "cpu":
        say("note: the peers run on a CPU, so they are left out; set JAX_PLATFORMS=cpu to compare")
        return None
    if not all(map(importlib.util.find_spec, _PEERS)):
        say("note: the peers are not installed, so their ratios are null; install '.[peers]'")
        return None
    if not (workloads.CLONE / "benchmarks/peers.py").is_file():
        say("note: only a clone has the peers, so their ratios are null; install one with pip -e")
        return None
    sys.path.insert(0, str(workloads.CLONE))
    from benchmarks import peers

    peers.torch.set_num_threads(devices.cpu_cores())
    return peers


def _hardware(peak: float) -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    named = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    return {
        "processor": named[0] if named else platform.processor(),
        "cores": devices.cpu_cores(),
        "devices": f"{jax.local_device_count()} x {jax.local_devices()[0].device_kind}",
        "matmul_gflops": peak / 1e9,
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
