"""Shows, audits, builds and exports a task's data, and scores outside predictions on it."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator

from atrpp_jax import storage
from atrpp_jax.datasets.catalogue import TRAIN_EXAMPLES, Recipe
from atrpp_jax.datasets.stages import recipe_of_stages
from atrpp_jax.errors import bad_value
from atrpp_jax.interventions.signature.measurement import as_pairs
from atrpp_jax.interventions.signature.positions import CLASSES, position_classes
from atrpp_jax.progress import progress_bar, say
from atrpp_jax.running.predictions import named_rows, score_files
from atrpp_jax.running.resolve.overrides import with_overrides
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.running.resolve.stored_rows import has_stages, hint_rate_of, task_of_splits
from atrpp_jax.running.resolve.trials import Trial
from atrpp_jax.settings import LARGEST_SEED
from atrpp_jax.tasks.ancestry import audit as shortcuts
from atrpp_jax.tasks.ancestry.task import AncestryTask
from atrpp_jax.tasks.automata import holonomy
from atrpp_jax.tasks.automata.task import Automata
from atrpp_jax.tasks.built import BuiltTask
from atrpp_jax.tasks.pairs import pair_pages
from atrpp_jax.tasks.registry import make_task
from experiments.command_line import Parser, chosen_config, run_command, whole_number


def sample(flags: argparse.Namespace) -> int:
    """Prints examples as JSON Lines."""
    trial = _first_trial(flags)
    task = make_task(trial.task)
    task.check_split(flags.split)
    for batch in task.plain_batches(flags.split, _seed(flags, trial.eval.seed), flags.count):
        for tokens, targets in named_rows(task, batch):
            print(json.dumps({"tokens": tokens, "targets": targets, "sample_size": flags.count}))
    return 0


def pairs(flags: argparse.Namespace) -> int:
    """Prints clean and corrupted examples as JSON Lines, with the class of each token."""
    trial = _first_trial(flags)
    task, seed = make_task(trial.task), _seed(flags, trial.signature.seed)
    if not task.corruptions:
        raise bad_value("task.name", task.config.name, "it has no corruptions; choose another task")
    corruption = flags.corruption or next(iter(task.corruptions))
    hops = task.scored_hops[-1] if flags.hops is None else flags.hops
    printed = 0
    for page, _ in pair_pages(task, flags.split, corruption, hops, seed, flags.count):
        batch = as_pairs(page)
        classes = position_classes(batch, page.records).argmax(1)
        for clean, corrupted, position, answer, row_classes in zip(*batch, classes, strict=True):
            end = position + 1
            row = {
                "clean": [task.token_name(token) for token in clean[:end].tolist()],
                "corrupted": [task.token_name(token) for token in corrupted[:end].tolist()],
                "position": int(position),
                "answer": task.token_name(int(answer)),
                "classes": [CLASSES[index] for index in row_classes[:end]],
            }
            print(json.dumps(row))
            printed += 1
    if printed < flags.count:
        say(f"warning: few examples have this corruption; only {printed} pairs were found")
    return 0


def score(flags: argparse.Namespace) -> int:
    """Stores an outside model's predictions as a trial, and writes the report."""
    from atrpp_jax.experiment import report_on  # This is slow to import.

    trial, workdir = _first_trial(flags), storage.absolute(flags.workdir)
    score_files(trial, flags.predictions, flags.name, _seed(flags, trial.eval.seed), workdir)
    print(report_on(workdir))
    return 0


def describe(flags: argparse.Namespace) -> int:
    """Prints each task's facts and floors."""
    for task in _tasks(flags):
        floors = {split: task.floor(split) for split in task.splits}
        facts = {"task": task.config.name, **task.facts}
        if isinstance(task.definition, Automata):
            facts["cascade"] = holonomy.describe(task.definition.machine.table)
        print(storage.to_json({**facts, "floors": floors, "floor_kind": task.floor_kind}))
    return 0


def build(flags: argparse.Namespace) -> int:
    """Writes the TFDS data sets that the config's trials read, and prints their folders."""
    trials = resolve(with_overrides(chosen_config(flags)[1], {"train.data_dir": ""}))
    from atrpp_jax.datasets import files  # TFDS is slow to import.

    recipes = {recipe.path: recipe for trial in trials for recipe in _recipes(trial, flags)}
    data_dir = storage.absolute(flags.data_dir)
    for recipe in recipes.values():  # Before anything is written.
        if not files.built_folder(recipe, data_dir):
            files.check_size(recipe, make_task(recipe.task))
    for recipe in recipes.values():
        task = make_task(recipe.task)
        with progress_bar("build", sum(dict(recipe.counts).values()), "example") as advance:
            folder = files.build(recipe, task, data_dir, advance)
        print(folder)
    return 0


def _recipes(trial: Trial, flags: argparse.Namespace) -> Iterator[Recipe]:
    """The task's splits, and then any stages of its training."""
    task, seed = make_task(trial.task), _seed(flags, trial.eval.seed)
    counts = {split: task.evaluation_count(split, trial.eval) for split in task.splits}
    yield Recipe(task_of_splits(trial.task), seed, tuple({**counts, "train": flags.count}.items()))
    if has_stages(trial):
        yield recipe_of_stages(trial.task, hint_rate_of(trial), seed, flags.count)


def audit(flags: argparse.Namespace) -> int:
    """Returns 1 if a shortcut beats the floor."""
    leaks = []
    for task in _tasks(flags):
        if not isinstance(task.definition, AncestryTask):
            raise bad_value(
                "task.name", task.config.name, "only atrpp and pointer_chasing have an audit"
            )
        for split in [flags.split] if flags.split else task.splits:
            task.check_split(split)
            for hops in task.scored_hops:
                result = shortcuts.audit(task.definition, split, hops, flags.seed, flags.count)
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


def _trials(flags: argparse.Namespace) -> list[Trial]:
    """The data set that the config would read need not exist yet, and splits have no rungs."""
    overrides = {"train.data_dir": "", "train.climb": False}
    return resolve(with_overrides(chosen_config(flags)[1], overrides))


def _first_trial(flags: argparse.Namespace) -> Trial:
    first, *others = _trials(flags)
    if any(make_task(trial.task) is not make_task(first.task) for trial in others):
        say("note: the sweep varies the task; this is its first")
    return first


def _seed(flags: argparse.Namespace, in_config: int) -> int:
    return in_config if flags.seed is None else flags.seed


def _tasks(flags: argparse.Namespace) -> list[BuiltTask]:
    return list(dict.fromkeys(make_task(trial.task) for trial in _trials(flags)))


def _describe(result: shortcuts.Audit) -> str:
    lines = [f"{result.split}, {result.hops} hop(s), non-NULL queries: floor {result.floor:.1%}"]
    lines += [
        f"  {rule.name:42}{rule.accuracy:6.1%} +/- {rule.margin:.1%}"
        + ("  LEAK" if rule in result.leaks else "")
        for rule in result.shortcuts
    ]
    bits = ", ".join(f"{name} {value:.3f}" for name, value in result.information.items())
    return "\n".join([*lines, f"  bits about the answer in a position: {bits}", ""])


def parser() -> Parser:
    """The command's flags."""
    parser = Parser(prog="python -m experiments.data", description=__doc__)
    commands = parser.add_subparsers(
        required=True, metavar="{sample,pairs,score,describe,audit,build}"
    )
    sampling = commands.add_parser("sample", help="print examples as JSON Lines")
    pairing = commands.add_parser("pairs", help="print clean and corrupted pairs as JSON Lines")
    for command in (sampling, pairing):
        command.add_argument("--split", default="test", help="default: test")
        command.add_argument(
            "--count", type=whole_number(0, 10**9), default=10, help="lines (default: 10)"
        )
    pairing.add_argument("--corruption", help="default: the one that Sig rests on")
    pairing.add_argument("--hops", type=whole_number(0, 64), help="default: the most")
    scoring = commands.add_parser("score", help="score an outside model's answers to `sample`")
    scoring.add_argument("predictions", nargs="+", metavar="FILE", help="one for each split")
    scoring.add_argument("--name", default="outside", help="the model's name in tables")
    scoring.add_argument("--workdir", default="runs/scored", help="default: runs/scored")
    auditing = commands.add_parser("audit", help="exit with 1 if a shortcut beats the floor")
    auditing.add_argument("--split", help="default: every split")
    auditing.add_argument(
        "--count",
        type=whole_number(256, 10**6),
        default=8192,
        help="documents for each split and hop count (default: 8192)",
    )
    describing = commands.add_parser(
        "describe", help="print the floors, and an automaton's algebra and cascade"
    )
    building = commands.add_parser(
        "build", help="write every split, and the rows with hints or rungs, with TFDS"
    )
    building.add_argument("--data_dir", required=True, help="where data sets go")
    building.add_argument(
        "--count",
        type=whole_number(1, 10**9),
        default=TRAIN_EXAMPLES,
        help=f"training examples (default: {TRAIN_EXAMPLES}); other splits get eval.examples",
    )
    seed = whole_number(0, LARGEST_SEED)
    for command in (sampling, scoring, building):
        command.add_argument("--seed", type=seed, help="default: eval.seed")
    pairing.add_argument("--seed", type=seed, help="default: signature.seed")
    auditing.add_argument("--seed", type=seed, default=0, help="default: 0")
    for command, main in (
        (sampling, sample),
        (pairing, pairs),
        (scoring, score),
        (describing, describe),
        (auditing, audit),
        (building, build),
    ):
        command.add_config()
        command.set_defaults(main=main)
    return parser


if __name__ == "__main__":
    run_command(parser(), lambda flags: flags.main(flags))
