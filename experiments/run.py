"""Trains, evaluates, computes signatures and writes the report. The same command again resumes."""

from __future__ import annotations

import argparse
import json
import re

from atrpp_jax import storage
from atrpp_jax.config import parse_trials, resolve, trial_values
from atrpp_jax.workdir import REPORT_FILE
from experiments.command_line import Parser, chosen_config, run_command, say
from experiments.config_files import shipped_configs
from experiments.runner import run_trials


def main(flags: argparse.Namespace) -> int:
    if flags.list:
        for name, summary in shipped_configs().items():
            print(f"{name:18}{summary}")
        return 0
    file, config = chosen_config(flags)
    trials = resolve(config)
    if flags.print_config:
        sweep = config.pop("sweep")
        base = parse_trials(config)
        whole = {**trial_values(base[0]), "seeds": [trial.seed for trial in base], "sweep": sweep}
        print(json.dumps(json.loads(storage.to_json(whole)), indent=2))
        return 0
    workdir = storage.absolute(flags.workdir or "runs/" + re.sub(r"[^\w.-]", "_", file.name))
    failures = run_trials(trials, workdir, say)

    from atrpp_jax.analysis.loading import load_trials  # pandas and matplotlib are slow to import.
    from atrpp_jax.analysis.report import write_report
    from atrpp_jax.analysis.tables import summary_text

    stored = load_trials([workdir])
    write_report(stored, workdir)
    say(f"Wrote {workdir / REPORT_FILE}")
    print(summary_text(stored))
    return 1 if failures else 0


def parser() -> Parser:
    parser = Parser(prog="python -m experiments.run", description=__doc__)
    parser.add_config()
    parser.add_argument("--workdir", help="where results go (default: runs/<config name>)")
    parser.add_argument("--list", action="store_true", help="name the shipped configs")
    parser.add_argument("--print_config", action="store_true", help="show the resolved config")
    return parser


if __name__ == "__main__":
    run_command(parser(), main)
