"""Makes leaderboard entries from workdirs, checks them, and writes the page that compares them."""

from __future__ import annotations

import argparse
import re
from typing import TYPE_CHECKING

from atrpp_jax import storage
from atrpp_jax.errors import InputError, bad_value
from experiments.command_line import Parser, run_command

if TYPE_CHECKING:
    from atrpp_jax.leaderboard.entry import Entry

_LONGEST_FILE_NAME = 120

# The imports in the functions are slow, and `--help` needs none of them.


def entry(flags: argparse.Namespace) -> int:
    """Writes an entry for each model, or none if any cannot be made."""
    from atrpp_jax.analysis.naming import grouped
    from atrpp_jax.leaderboard.entry import joined

    parts = grouped(map(_entry_at, flags.paths), lambda part: (part.name, part.size))
    entries = list(map(joined, parts.values()))
    if len(set(map(_file_name, entries))) < len(entries):
        names = [made.name for made in entries]
        raise bad_value("label", names, "two would share a file; give shorter, distinct labels")
    for made in entries:
        file = storage.absolute(flags.output) / _file_name(made)
        storage.write_json(file, made.contents)
        print(file)
    return 0


def validate(flags: argparse.Namespace) -> int:
    """Checks each entry against the protocol, and says that it is valid."""
    for valid in _valid_entries(flags.paths):
        print(f"{valid.name}: valid, with the axes {', '.join(valid.axes)}")
    return 0


def page(flags: argparse.Namespace) -> int:
    """Checks the entries, and writes the page that compares them with the shipped ones."""
    from atrpp_jax.leaderboard.entry import shipped_entries
    from atrpp_jax.leaderboard.page import write_leaderboard

    named = _valid_entries(flags.paths)
    size, *other_sizes = {valid.size for valid in named} or {"small"}
    if other_sizes:
        raise InputError("these entries are of two sizes; make a page for each")
    entries = [*(known for known in shipped_entries(size) if known not in named), *named]
    if not entries:
        raise InputError("there is no entry to draw; name the file of one")
    if len({known.title for known in entries}) < len(entries):
        remedy = "two of these and the shipped entries share one; change it in your entry's file"
        raise bad_value("name", [valid.name for valid in named], remedy)
    if storage.is_folder(path := storage.absolute(flags.output)):
        raise bad_value("output", flags.output, "this is a folder; name a file that ends in .html")
    write_leaderboard(path, entries)
    print(path)
    return 0


def _entry_at(path: str) -> Entry:
    """That of a workdir, or of an entry's file."""
    from atrpp_jax.leaderboard import making, protocol

    if path.lower().endswith(".json"):
        return _valid_entries([path])[0]
    if not (stored := making.stored_axes(storage.absolute(path))):
        remedy = "it has no folder of an axis; name the --workdir of `atrpp frontier --full`"
        raise bad_value("workdir", path, remedy)
    return making.make_entry(stored, making.size_of(stored), protocol.ENTRY)


def _file_name(made: Entry) -> str:
    safe = re.sub(r"[^\w.=+-]+", "_", made.name.replace(")", "")).strip(".")
    return f"{safe[:_LONGEST_FILE_NAME]}{'' if made.size == 'small' else '-' + made.size}.json"


def _valid_entries(paths: list[str]) -> list[Entry]:
    from atrpp_jax.leaderboard.validation import validated

    entries = []
    for path in paths:
        text = storage.read_users_text("entry", path)
        try:
            stored = storage.parse_json(text)
        except ValueError as error:
            raise InputError(f"{path} is not JSON ({error}); make it again with `entry`") from error
        entries.append(validated(stored, path))
    return entries


def parser() -> Parser:
    """The command's arguments: a subcommand, its paths, and where its output goes."""
    parser = Parser(prog="python -m experiments.leaderboard", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="{entry,validate,page}")
    for main, takes, output, summary in (
        (entry, "WORKDIR", "DIR", "write the entry of each model, from workdirs and entries"),
        (validate, "ENTRY", None, "check entries against the protocol"),
        (page, "ENTRY", "FILE.html", "compare entries on one page"),
    ):
        command = commands.add_parser(main.__name__, help=summary)
        command.add_argument("paths", nargs="*" if main is page else "+", metavar=takes)
        if output:
            command.add_argument("--output", required=True, metavar=output)
        command.set_defaults(main=main)
    return parser


if __name__ == "__main__":
    run_command(parser(), lambda flags: flags.main(flags))
