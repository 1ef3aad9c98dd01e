"""Writes one report for any number of workdirs. It needs no checkpoint and no accelerator."""

from __future__ import annotations

import argparse
import os

from etils import epath

from atrpp_jax import storage
from atrpp_jax.errors import bad_value
from atrpp_jax.progress import say
from atrpp_jax.storage import workdir
from atrpp_jax.storage.archives import workdirs_at
from experiments.command_line import Parser, run_command


def main(flags: argparse.Namespace) -> int:
    """Writes the report, or with `--copy` a copy of the results, and prints their short table."""
    # pandas and matplotlib are slow to import.
    from atrpp_jax.analysis.copying import copy_trials
    from atrpp_jax.analysis.loading import load_trials
    from atrpp_jax.analysis.report import write_report
    from atrpp_jax.analysis.results import load
    from atrpp_jax.analysis.summary import summary_text

    named = [storage.absolute(path) for path in flags.workdirs]
    sources = [folder for path in named for folder in workdirs_at(path)]
    output = storage.absolute(flags.output) if flags.output else sources[0]
    if not flags.output and (len(sources) > 1 or sources != named or flags.copy):
        raise bad_value("output", None, "name a folder for it, as in --output=report")
    is_a_source = any(_is_same_folder(output, source) for source in sources)
    if not flags.copy and not is_a_source and workdir.trial_folders(output):
        remedy = "it is another workdir, whose own tables would be lost; name a new folder"
        raise bad_value("output", str(output), remedy)
    if flags.copy and is_a_source:
        raise bad_value("output", str(output), "a copy needs another folder; name one")
    if flags.copy and flags.figures:
        raise bad_value("figures", flags.figures, "--copy draws nothing; use one of them")
    results = load(*sources)
    if not len(results):
        raise bad_value("workdirs", flags.workdirs, "no trial there can be read; restore them")
    if flags.copy:
        copy_trials(results, output)
        references = [source / workdir.REFERENCES_FOLDER for source in sources]
        circuits = load_trials(filter(workdir.trial_folders, references)).trials
        copy_trials(circuits, output / workdir.REFERENCES_FOLDER)
        say(f"Copied the results to {output}")
    else:
        write_report(results, output, flags.figures)
        say(f"Wrote {output / workdir.REPORT_FILE}")
    print(summary_text(list(results), None if flags.copy else output))
    return 0


def _is_same_folder(first: epath.Path, second: epath.Path) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)  # One may be a link to the other.


def parser() -> Parser:
    """The command's arguments: the workdirs, and what to write where."""
    parser = Parser(prog="python -m experiments.report", description=__doc__)
    parser.add_argument("workdirs", nargs="+", metavar="DIR")
    parser.add_argument("--output", help="where it goes (default: the workdir, if there is one)")
    parser.add_argument(
        "--figures", choices=("png", "pdf", "svg"), help="also save each figure, under figures/"
    )
    parser.add_argument(
        "--copy",
        action="store_true",
        help="copy the results without checkpoints, and write no page",
    )
    return parser


if __name__ == "__main__":
    run_command(parser(), main)
