"""Gives one page for a mixer: what it is good at and what it gives up, beside published layers."""

from __future__ import annotations

import argparse
import dataclasses
import shlex
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from etils import epath

from atrpp_jax import devices, storage
from atrpp_jax.errors import bad_value, choose_from
from atrpp_jax.progress import say
from atrpp_jax.storage.workdir import PROFILE_FILE
from experiments.command_line import Parser, run_command

if TYPE_CHECKING:
    from atrpp_jax.analysis.plots.style import Figure
    from atrpp_jax.analysis.stored_trial import StoredTrial
    from atrpp_jax.leaderboard.entry import Entry
    from atrpp_jax.leaderboard.protocol import Seeds
    from atrpp_jax.running.resolve.trials import Trial

ENTRY_FILE = "entry.json"

# Most imports below stand in the functions. They are slow, and `--help` needs none of them.


def main(flags: argparse.Namespace) -> int:
    """Returns 1 if a scored trial diverged. The same command again resumes."""
    from atrpp_jax.leaderboard import protocol, remarks
    from atrpp_jax.leaderboard.axes import SIZES
    from atrpp_jax.leaderboard.training import AxisTraining
    from experiments import entrants

    axes, seeds = _chosen_axes(flags.axes), protocol.ENTRY if flags.full else protocol.FIRST_LOOK
    if flags.longer not in protocol.LONGER:
        raise bad_value("longer", flags.longer, f"use one of {protocol.LONGER}")
    model = entrants.chosen_model(flags.config, flags.model, flags.overrides)
    batch_sizes = [SIZES[flags.size][axis].batch_size for axis in axes]
    devices.use_cpu_cores(batch_sizes, trials=2 * len(seeds.scored))
    devices.require(flags.platform)

    # Whatever can be refused is refused before any training.
    protocols = {axis: protocol.Protocol(axis, flags.size, seeds, flags.longer) for axis in axes}
    trainings = {axis: AxisTraining(protocols[axis], model, flags.overrides) for axis in axes}
    trials = {axis: training.first_trials() for axis, training in trainings.items()}
    first = trials[axes[0]][0]
    workdir = storage.absolute(flags.workdir or _default_workdir(model, first, flags.size))
    _check_workdir(workdir, trials, flags.size)
    warned = entrants.check_own_mixer(first)
    of_heads = remarks.on_heads({axis: found[0] for axis, found in trials.items()}, flags.size)
    for warning in (*warned, *of_heads):
        say(f"warning: {warning}")

    for number, (axis, training) in enumerate(trainings.items(), 1):
        shorter, longer = training.protocol.budgets[-2:]
        say(
            f"Axis {number} of {len(axes)}: {axis}. It trains for {shorter:,} steps and for "
            f"{longer:,}, to see whether the score has settled."
        )
        training.train(workdir / axis)
    yours = _write_results(workdir, first.name, flags.size, seeds, _command(flags), warned)
    return int(any(row["status"] == "failed" for axis in axes for row in yours.scored_rows(axis)))


def _chosen_axes(text: str | None) -> list[str]:
    from atrpp_jax.leaderboard.axes import AXES

    names = AXES if text is None else text.lower().replace(",", " ").split() or [text]
    for name in names:
        if name not in AXES:
            raise bad_value("axes", name, f"unknown; {choose_from(name, AXES)}")
    return [axis for axis in AXES if axis in names]


def _default_workdir(model: Mapping[str, Any], trial: Trial, size: str) -> str:
    """Each edit of the mixer or its settings gets a folder of its own."""
    from atrpp_jax.leaderboard.protocol import NAME

    settings = {name: value for name, value in model.items() if name.startswith("model.")}
    digest = storage.fingerprint([NAME, size, settings, trial.model.source, trial.model.chunk_size])
    return f"runs/frontier-{trial.model.name}-{digest[:6]}"


def _check_workdir(workdir: epath.Path, trials: Mapping[str, Sequence[Trial]], size: str) -> None:
    """It must hold nothing but this model's profile, whose page is about to be replaced."""
    from atrpp_jax.leaderboard import making
    from atrpp_jax.running.placement import check_is_workdir, place

    check_is_workdir(workdir)
    stored = making.stored_axes(workdir)
    if not stored and storage.exists(workdir / PROFILE_FILE):
        remedy = f"it holds another experiment's {PROFILE_FILE}; choose another --workdir"
        raise bad_value("workdir", str(workdir), remedy)
    if stored and (stored_size := making.size_of(stored)) != size:
        remedy = f"{workdir} holds a profile of the size {stored_size}; choose another --workdir"
        raise bad_value("size", size, remedy)
    placed = [trial for axis in trials for trial in place(trials[axis], workdir / axis)]
    making.check_one_model([*placed, *(one.trial for axis in stored for one in stored[axis])])


def _command(flags: argparse.Namespace) -> str:
    """The one that was given, without `--axes` and `--longer`."""
    values = {"config": flags.config, "model": flags.model, "workdir": flags.workdir}
    values |= {f"config.{path}": text for path, text in flags.overrides.items()}
    values["size"] = flags.size if flags.size != "small" else None
    given = [f"--{name}={value}" for name, value in values.items() if value is not None]
    return shlex.join(["atrpp", "frontier", *given, *["--full"] * flags.full])


def _write_results(
    workdir: epath.Path, name: str, size: str, seeds: Seeds, command: str, warned: Sequence[str]
) -> Entry:
    """Of every axis that the workdir has finished with these seeds, in this run or before it."""
    from atrpp_jax.leaderboard import making, page, protocol, remarks, sentences
    from atrpp_jax.leaderboard.entry import shipped_entries

    stored, shipped = making.stored_axes(workdir), shipped_entries(size)
    if seeds == protocol.ENTRY:
        entry = making.make_entry(stored, size, seeds).renamed(name)
        storage.write_json(workdir / ENTRY_FILE, entry.contents)
        say(f"Wrote {workdir / ENTRY_FILE}")
    longest = making.make_entry(stored, size, seeds, longest=max(protocol.LONGER))
    yours = dataclasses.replace(longest.renamed(name), is_yours=True)
    scored = making.scored_trials(yours, stored)
    certificate = _certificate(scored.get("atrpp", []))
    diagnoses = [*remarks.diagnoses(scored), *remarks.tracking(scored)]
    of_heads = remarks.on_heads({axis: found[0].trial for axis, found in scored.items()}, size)
    caveats = [*map(remarks.Remark, [*warned, *of_heads]), *remarks.on_fairness(yours, shipped)]
    caveats += remarks.on_what_to_run(yours, command)
    page.write_profile(workdir / PROFILE_FILE, yours, shipped, caveats, certificate, diagnoses)
    print(*sentences.findings(yours, shipped), sep="\n")
    for text, remedy in caveats:
        print(f"\n{text}\n    {remedy}".rstrip())
    say(f"Wrote {workdir / PROFILE_FILE}")
    return yours


def _certificate(scored: Sequence[StoredTrial]) -> Figure | None:
    from atrpp_jax.analysis import naming, plots
    from atrpp_jax.analysis.results import Results

    if not any(one.solved and one.certificate for one in scored):
        return None
    return plots.certificate(Results(naming.named_and_sorted(list(scored))))


def parser() -> Parser:
    """The command's flags."""
    parser = Parser(prog="python -m experiments.frontier", description=__doc__)
    parser.add_argument("--config", help="the path of a .py file that registers your mixer")
    parser.add_argument("--model", help="a mixer or a pattern (default: the one in your file)")
    parser.add_argument(
        "--workdir", help="where results go (default: runs/frontier-<model>-<hash>)"
    )
    parser.add_argument(
        "--full", action="store_true", help="search for a rate, and score five seeds: an entry"
    )
    parser.add_argument(
        "--axes", help="some of capacity,overwrite,tracking,length,hops,atrpp (default: all)"
    )
    parser.add_argument(
        "--longer", type=int, default=1, metavar="TIMES", help="train 4, 16 or 64 times as long"
    )
    parser.add_argument(
        "--size", choices=("small", "large"), default="small", help="large is for accelerators"
    )
    parser.add_argument(
        "--platform", choices=devices.PLATFORMS, help="stop unless JAX runs on this"
    )
    parser.epilog = "Set a field of the model with a flag such as --config.model.heads=4."
    return parser


if __name__ == "__main__":
    run_command(parser(), main)
