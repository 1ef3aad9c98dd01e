"""Trains, evaluates, computes signatures and writes the report. The same command again resumes."""

from __future__ import annotations

import argparse
import json
import re
from typing import Any

import jax
from etils import epath

from atrpp_jax import devices, storage
from atrpp_jax.errors import bad_value
from atrpp_jax.running import hosts
from experiments.command_line import Parser, chosen_config, chosen_workdir, run_command
from experiments.config_files import metrics_callback, shipped_configs

# Most imports below stand in the functions. They are slow, and `--help` needs none of them.


def main(flags: argparse.Namespace) -> int:
    """Returns 1 if any trial failed."""
    if flags.list:
        for name, summary in shipped_configs().items():
            print(f"{name:20}{summary}")
        return 0
    from atrpp_jax.running.preparation import prepare_jax
    from atrpp_jax.running.resolve.resolution import resolve

    shard = _shard(flags)
    if flags.hosts and not (flags.dry_run or flags.print_config):
        hosts.join(flags.hosts)  # First, because a config file may start JAX.
    file, config = chosen_config(flags)
    trials = resolve(config, prepare_jax)
    if flags.print_config:
        _print_config(config, trials)
        return 0
    workdir = chosen_workdir(flags, file)
    devices.require(flags.platform)
    on_metrics = metrics_callback(file)
    if flags.dry_run:
        _print_plan(trials, workdir, shards=shard[1])
        return 0

    from atrpp_jax.experiment import report_on
    from atrpp_jax.running.runner import run_trials

    failures = run_trials(trials, workdir, shard, on_metrics)
    leads = jax.process_index() == 0
    hosts.wait_for_all()
    if leads:
        from atrpp_jax.analysis.summary import summary_text

        print(summary_text(list(report_on(workdir)), workdir))
    return 1 if failures else 0


def _print_config(config: dict[str, Any], trials: list[Any]) -> None:
    from atrpp_jax.running.resolve.trials import parse_trials, trial_values

    sweep = config.pop("sweep")
    base = parse_trials(config) if sweep else trials  # With a sweep, --dry_run lists its trials.
    whole = {**trial_values(base[0]), "seeds": [trial.seed for trial in base], "sweep": sweep}
    print(json.dumps(json.loads(storage.to_json(whole)), indent=2))


def _print_plan(trials: list[Any], workdir: epath.Path, shards: int) -> None:
    from atrpp_jax.running import plan
    from atrpp_jax.running.preflight import say_notes
    from atrpp_jax.running.runner import checked_plan

    machine = plan.Machine.here(shards)
    folders, groups = checked_plan(trials, workdir, machine)
    say_notes(list(folders))
    print("\n".join(plan.list_trials(list(folders), list(folders.values()))))
    print(plan.describe(groups, machine))


def _shard(flags: argparse.Namespace) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", flags.shard)
    if not match or int(match[1]) >= int(match[2]):
        raise bad_value("shard", flags.shard, "write INDEX/COUNT, with INDEX from 0 to COUNT - 1")
    if flags.hosts and int(match[2]) > 1:
        raise bad_value("shard", flags.shard, "--hosts divides the sweep already; use one of them")
    return int(match[1]), int(match[2])


def parser() -> Parser:
    """The command's flags."""
    parser = Parser(prog="python -m experiments.run", description=__doc__)
    parser.add_config()
    parser.add_argument("--workdir", help="where results go (default: runs/<config name>)")
    parser.add_argument("--list", action="store_true", help="name the shipped configs")
    parser.add_argument("--print_config", action="store_true", help="show the resolved config")
    parser.add_argument("--dry_run", action="store_true", help="show the trials, plan and costs")
    parser.add_argument("--shard", default="0/1", help="INDEX/COUNT: do one share of the sweep")
    parser.add_machine()
    return parser


if __name__ == "__main__":
    run_command(parser(), main)
