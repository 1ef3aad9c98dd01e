"""Scores stored weights on another setting of their task, and trains nothing."""

from __future__ import annotations

import argparse

from atrpp_jax.errors import bad_value
from experiments.command_line import Parser, run_command
from experiments.config_files import find_config, load_config


def main(flags: argparse.Namespace) -> int:
    """Returns 1 if a mixer has broken its contract on the new rows."""
    # These are slow to import, and `--help` needs none of them.
    from atrpp_jax.evaluation import evaluate, trials_at
    from atrpp_jax.models.registry import MIXERS, is_shipped
    from atrpp_jax.tasks.registry import SHIPPED_TASKS, TASKS
    from experiments.flag_values import with_flags

    if not flags.workdir:
        raise bad_value("workdir", None, "name a folder for the scores, as in --workdir=longer")
    if flags.config:
        load_config(find_config(flags.config), default={})  # It registers the user's code.
    trained = trials_at(flags.trained)
    for stored in trained:
        task = stored.trial.task
        lacking = [x for x in stored.record["own_mixers"] if x not in MIXERS or is_shipped(x)]
        if task.source and TASKS.get(task.name) is SHIPPED_TASKS.get(task.name):
            lacking.append(task.name)
        if lacking:
            remedy = f"{lacking[0]} is your own code; add --config=FILE, the file that registers it"
            raise bad_value("config", flags.config, remedy)

    # Only the type of each field is needed from this config, to read its flag.
    tasks = [{"task.name": name} for name in {stored.trial.task.name for stored in trained}]
    overrides = with_flags({"task": {}, "sweep": tasks}, flags.overrides).overrides
    results = evaluate(trained, flags.workdir, overrides, same_code=flags.same_code)
    print(results)
    return int(any(stored.record.get("voids_results") for stored in results))


def parser() -> Parser:
    """The command's arguments: what to score, on what, and where the scores go."""
    parser = Parser(prog="python -m experiments.evaluate", description=__doc__)
    parser.epilog = "Set the task's fields with flags such as --config.task.length=256."
    parser.add_argument("trained", nargs="+", metavar="DIR", help="workdirs, or trials' folders")
    parser.add_argument("--workdir", help="where the scores go. Several settings can share one")
    parser.add_argument("--config", help="the .py file that registers your own mixer or task")
    parser.add_argument(
        "--same_code", action="store_true", help="vouch that your edited code computes what it did"
    )
    return parser


if __name__ == "__main__":
    run_command(parser(), main)
