"""Messages and progress bars, on stderr."""

from __future__ import annotations

import contextlib
import io
import sys
from collections.abc import Callable, Iterator

from tqdm import tqdm

_BAR = "{l_bar}{bar}| {n:.0f}/{total:.0f} {unit}s [{elapsed}<{remaining}{postfix}]"
_COUNT = "{desc}: {n:.0f} {unit}s [{elapsed}{postfix}]"


def say(message: str) -> None:
    """Prints a message on stderr as one line, clear of any progress bar."""
    tqdm.write(" ".join(message.splitlines()), file=sys.stderr)


def say_lines(text: str) -> None:
    """Prints several lines on stderr, such as a traceback, clear of any progress bar."""
    tqdm.write(text.rstrip("\n"), file=sys.stderr)


class _Lines(io.TextIOBase):
    """A log file cannot redraw a bar, so each update becomes a line."""

    def write(self, text: str) -> int:
        """Prints the text as a line unless it is blank, and returns its length."""
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)
        return len(text)


@contextlib.contextmanager
def progress_bar(
    title: str, total: float | None, unit: str, on_update: Callable[[], None] = lambda: None
) -> Iterator[Callable[..., None]]:
    """Shows a bar while the block runs, if the work takes a while.

    Gives a function `advance(amount, note="")`, which moves the bar and then calls `on_update`.
    With `skipped=True` the amount took no time, and so does not shorten the estimate of the rest.
    Where the total is not known beforehand, it shows only the count so far.
    """
    live = sys.stderr.isatty() or "ipykernel" in sys.modules
    with tqdm(
        file=sys.stderr if live else _Lines(),
        position=None if live else 0,
        ncols=None if live else 120,
        desc=title,
        total=total,
        unit=unit,
        leave=False,
        delay=1 if live else 10,
        mininterval=0.2 if live else 15,
        maxinterval=60,
        miniters=0,
        dynamic_ncols=live,
        bar_format=_BAR if total else _COUNT,
    ) as bar:

        def advance(amount: float, note: str = "", skipped: bool = False) -> None:
            amount = min(amount, total - bar.n) if total else amount
            if skipped:
                bar.initial += amount
                bar.last_print_n += amount
            bar.set_postfix_str(note, refresh=False)
            bar.update(amount)
            on_update()

        yield advance
