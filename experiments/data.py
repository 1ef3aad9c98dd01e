"""Shows a task's examples, and audits it for shortcuts."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Iterator

import jax

from atrpp_jax.config import resolve
from atrpp_jax.errors import bad_value
from atrpp_jax.schema import LARGEST_SEED
from atrpp_jax.tasks import audit as shortcuts
from atrpp_jax.tasks import base
from atrpp_jax.tasks.ancestry import AncestryTask
from atrpp_jax.tasks.registry import make_task
from experiments.command_line import Parser, chosen_config, run_command, say


def sample(flags: argparse.Namespace) -> int:
    task, *others = _tasks(flags)
    task.check_split(flags.split)
    if others:
        say("note: the sweep varies the task; this is its first")
    for batch in _batches(task, flags.split, flags.seed, flags.count):
        for tokens, length, positions, targets in zip(*batch[:4], strict=True):
            answers = dict(
                zip(positions.tolist(), map(task.token_name, targets.tolist()), strict=True)
            )
            names = [task.token_name(token) for token in tokens[:length].tolist()]
            print(
                json.dumps({"tokens": names, "targets": [answers.get(at) for at in range(length)]})
            )
    return 0


def audit(flags: argparse.Namespace) -> int:
    leaks = []
    for task in _tasks(flags):
        if not isinstance(task, AncestryTask):
            raise bad_value(
                "task.name", task.config.name, "only atrpp and pointer_chasing have an audit"
            )
        for split in [flags.split] if flags.split else task.splits:
            for hops in task.scored_hops:
                result = shortcuts.audit(task, split, hops, flags.seed, flags.count)
                print(_describe(result), flush=True)
                leaks += [
                    (rule.accuracy - result.floor, rule.name, split, hops) for rule in result.leaks
                ]
    limit = f"more than {100 * shortcuts.TOLERANCE:.0f} points above the floor"
    if not leaks:
        print(f"PASS: no shortcut is {limit}.")
        return 0
    excess, name, split, hops = max(leaks)
    print(
        f"FAIL: {len(leaks)} are {limit}. The worst, by {100 * excess:.1f} points, is "
        f"{name} ({split}, {hops} hops)."
    )
    return 1


def _tasks(flags: argparse.Namespace) -> list[base.Task]:
    trials = resolve(chosen_config(flags)[1])
    return [make_task(config) for config in dict.fromkeys(trial.task for trial in trials)]


def _batches(task: base.Task, split: str, seed: int, count: int) -> Iterator[base.Example]:
    if split != "train":
        yield from task.batches(split, seed, count)
        return
    draw = jax.jit(jax.vmap(lambda key: task.training_example(key, base.Aids())))
    for keys, used in base.key_batches(seed, split, count):
        yield base.fetch(draw(keys), used)


def _describe(result: shortcuts.Audit) -> str:
    lines = [f"{result.split}, {result.hops} hop(s), non-NULL queries: floor {result.floor:.1%}"]
    lines += [
        f"  {rule.name:32}{rule.accuracy:6.1%} +/- {rule.margin:.1%}"
        + "  LEAK" * (rule in result.leaks)
        for rule in result.shortcuts
    ]
    bits = ", ".join(f"{name} {value:.3f}" for name, value in result.information.items())
    return "\n".join([*lines, f"  bits about the answer in a position: {bits}", ""])


def _whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(
                f"{text!r}: give a whole number from {least} to {most}"
            )
        return int(text)

    return parse


def parser() -> Parser:
    parser = Parser(prog="python -m experiments.data", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="{sample,audit}")
    sampling = commands.add_parser("sample", help="print examples as JSON Lines")
    sampling.add_argument("--split", default="test", help="default: test")
    sampling.add_argument(
        "--count", type=_whole_number(0, 10**9), default=10, help="examples (default: 10)"
    )
    auditing = commands.add_parser("audit", help="exit with 1 if a shortcut beats the floor")
    auditing.add_argument("--split", help="default: every split")
    auditing.add_argument(
        "--count",
        type=_whole_number(256, 10**6),
        default=8192,
        help="documents for each split and hop count (default: 8192)",
    )
    for command, main in ((sampling, sample), (auditing, audit)):
        command.add_config()
        command.add_argument(
            "--seed", type=_whole_number(0, LARGEST_SEED), default=0, help="default: 0"
        )
        command.set_defaults(main=main)
    return parser


if __name__ == "__main__":
    run_command(parser(), lambda flags: flags.main(flags))
