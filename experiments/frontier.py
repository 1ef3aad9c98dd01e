"""Gives one page for a mixer: its certificate and both frontiers, among the shipped entries."""

from __future__ import annotations

import argparse
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from etils import epath

from atrpp_jax import devices, storage
from atrpp_jax.progress import say
from experiments.command_line import Parser, run_command

if TYPE_CHECKING:
    from atrpp_jax.running.resolve.trials import Trial

PAGE_FILE = "frontier.html"
ENTRY_FILE = "entry.json"

# Most imports below stand in the functions. They are slow, and `--help` needs none of them.


def main(flags: argparse.Namespace) -> int:
    """Returns 1 if any trial failed. The same command again resumes."""
    from atrpp_jax.leaderboard.frontier.parts import EASY
    from atrpp_jax.running.placement import place
    from atrpp_jax.running.preparation import prepare_jax
    from atrpp_jax.running.resolve.resolution import resolve
    from experiments import entrants

    model = entrants.chosen_model(flags.config, flags.model, flags.overrides)
    configs = entrants.configs(model, flags.full, flags.overrides)
    trials = {part: resolve(config, prepare_jax) for part, config in configs.items()}
    workdir = storage.absolute(flags.workdir or _default_workdir(trials[EASY][0]))
    # Whatever can be refused is refused before any training.
    placed = {part: place(trials[part], workdir / part) for part in trials}
    devices.require(flags.platform)

    failures, folders = 0, {}
    for number, part in enumerate(trials, 1):
        say(f"Part {number} of {len(trials)}: {part}")
        folders[part], failed = _run_part(placed[part], workdir / part)
        failures += failed
    _write_page(folders, workdir, flags.full)
    return 1 if failures else 0


def _run_part(
    folders: Mapping[Trial, epath.Path], workdir: epath.Path
) -> tuple[list[epath.Path], int]:
    """Runs the lowest seed at every rate, then the others at the best.

    Returns the folders of those trials, and how many failed.
    """
    from atrpp_jax.analysis.loading import load_trial
    from atrpp_jax.leaderboard.frontier.rate_search import best_rate
    from atrpp_jax.running.runner import run_trials

    lowest = min(trial.seed for trial in folders)
    searched = [trial for trial in folders if trial.seed == lowest]
    failures = run_trials(searched, workdir)
    rate = best_rate([load_trial(folders[trial]) for trial in searched])
    others = [t for t in folders if t.seed != lowest and t.train.learning_rate == rate]
    if others:
        say(f"The other seeds train at the rate {rate}")
        failures += run_trials(others, workdir)
    return [folders[trial] for trial in (*searched, *others)], failures


def _default_workdir(trial: Trial) -> str:
    """Each edit of the mixer or its settings gets a folder of its own."""
    return f"runs/frontier-{trial.model.name}-{trial.identity[0][:6]}"


def _write_page(
    folders: Mapping[str, Sequence[epath.Path]], workdir: epath.Path, is_full: bool
) -> None:
    """Of these trials alone: a first look may share its workdir with a full run."""
    from atrpp_jax.analysis import naming
    from atrpp_jax.analysis.loading import load_trial
    from atrpp_jax.analysis.results import Results
    from atrpp_jax.leaderboard import small
    from atrpp_jax.leaderboard.frontier import page
    from atrpp_jax.leaderboard.frontier.entry import make_entry, shipped_entries
    from atrpp_jax.leaderboard.frontier.standings import standings

    results = {
        part: Results(naming.named_and_sorted([load_trial(folder) for folder in folders[part]]))
        for part in folders
    }
    entry = make_entry([stored for part in results for stored in results[part]])
    shipped = shipped_entries()
    storage.write_text(workdir / PAGE_FILE, page.render_page(shipped, entry, results))
    print("\n".join(page.summary(standings(shipped, entry))))
    say(f"Wrote {workdir / PAGE_FILE}")
    if is_full:
        small.validate(entry, entry["name"])
        storage.write_json(workdir / ENTRY_FILE, entry)
        say(f"Wrote {workdir / ENTRY_FILE}")


def parser() -> Parser:
    """The command's flags."""
    parser = Parser(prog="python -m experiments.frontier", description=__doc__)
    parser.add_argument("--config", help="the path of a .py file that registers your mixer")
    parser.add_argument("--model", help="a mixer or a pattern (default: the one in your file)")
    parser.add_argument(
        "--workdir", help="where results go (default: runs/frontier-<model>-<hash>)"
    )
    parser.add_argument(
        "--full", action="store_true", help="choose a rate, and run three seeds: an entry"
    )
    parser.add_argument(
        "--platform", choices=devices.PLATFORMS, help="stop unless JAX runs on this"
    )
    parser.epilog = "Set a field of the model with a flag such as --config.model.heads=4."
    return parser


if __name__ == "__main__":
    run_command(parser(), main)
