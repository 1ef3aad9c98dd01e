"""Makes leaderboard entries from workdirs, checks them, and writes the page that ranks them."""

from __future__ import annotations

import argparse
import re
from typing import Any

from atrpp_jax import storage
from atrpp_jax.errors import InputError, bad_value
from atrpp_jax.leaderboard.protocols import FRONTIER
from experiments.command_line import Parser, run_command

_LONGEST_FILE_NAME = 120


def entry(flags: argparse.Namespace) -> int:
    """Writes an entry for each variant of the workdirs, or none if any cannot be made."""
    # pandas and matplotlib are slow to import.
    from atrpp_jax.analysis import loading, naming
    from atrpp_jax.leaderboard import small
    from atrpp_jax.leaderboard.frontier import entry as frontier

    trials, skipped = loading.load_trials(flags.paths)
    if skipped:
        raise InputError(
            "an entry needs every seed, and a trial was skipped; see the warning above"
        )
    if any(stored.ladder_unit for stored in trials):
        entries = [frontier.make_entry(group) for group in frontier.by_architecture(trials)]
        for contents in entries:
            small.validate(contents, contents["name"])
    else:
        entries = [small.make_entry(seeds) for seeds in naming.by_variant(trials).values()]
    names = [contents["name"] for contents in entries]
    if len(set(map(_file_name, names))) < len(names):
        raise bad_value("label", names, "two would share a file; give shorter, distinct labels")
    for contents in entries:
        path = storage.absolute(flags.output) / _file_name(contents["name"])
        storage.write_json(path, contents)
        print(path)
    return 0


def validate(flags: argparse.Namespace) -> int:
    """Checks each entry against the protocol, and says that it is valid."""
    for valid in _valid_entries(flags.paths):
        seeds = valid["load"]["config"]["seeds"] if _is_of_frontiers(valid) else valid["seeds"]
        print(f"{valid['name']}: valid, with {len(seeds)} seed(s)")
    return 0


def page(flags: argparse.Namespace) -> int:
    """Checks the entries, and writes the page that ranks them. Given none, the shipped ones."""
    from atrpp_jax.leaderboard import small
    from atrpp_jax.leaderboard.frontier.entry import shipped_entries
    from atrpp_jax.leaderboard.frontier.page import render_page

    entries = _valid_entries(flags.paths)
    if all(map(_is_of_frontiers, entries)):
        shipped = [known for known in shipped_entries() if known not in entries]
        if not shipped and not entries:
            raise InputError("there is no entry to draw; name the file of one")
        text = render_page([*shipped, *entries])
    elif not any(map(_is_of_frontiers, entries)):
        text = small.render_page(entries)
    else:
        raise InputError("these entries are of two protocols; make a page for each")
    path = storage.absolute(flags.output)
    storage.write_text(path, text)
    print(path)
    return 0


def _is_of_frontiers(entry: dict[str, Any]) -> bool:
    return entry["protocol"]["name"] == FRONTIER["name"]


def _file_name(variant: str) -> str:
    safe = re.sub(r"[^\w.=+-]+", "_", variant.replace(")", "")).strip(".")
    return f"{safe[:_LONGEST_FILE_NAME]}.json"


def _valid_entries(paths: list[str]) -> list[dict[str, Any]]:
    from atrpp_jax.leaderboard import small

    entries = []
    for path in paths:
        text = storage.read_users_text("entry", path)
        try:
            stored = storage.parse_json(text)
        except ValueError as error:
            raise InputError(f"{path} is not JSON ({error}); make it again with `entry`") from error
        entries.append(small.validate(stored, path))
    return entries


def parser() -> Parser:
    """The command's arguments: a subcommand, its paths, and where its output goes."""
    parser = Parser(prog="python -m experiments.leaderboard", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="{entry,validate,page}")
    for main, takes, output, summary in (
        (entry, "WORKDIR", "DIR", "write an entry for each variant"),
        (validate, "ENTRY", None, "check entries against the protocol"),
        (page, "ENTRY", "FILE.html", "rank entries on one page"),
    ):
        command = commands.add_parser(main.__name__, help=summary)
        command.add_argument("paths", nargs="*" if main is page else "+", metavar=takes)
        if output:
            command.add_argument("--output", required=True, metavar=output)
        command.set_defaults(main=main)
    return parser


if __name__ == "__main__":
    run_command(parser(), lambda flags: flags.main(flags))
