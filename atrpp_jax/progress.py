"""Messages and progress bars, on stderr."""

from __future__ import annotations

import contextlib
import io
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
from tqdm import tqdm

from atrpp_jax.pace import Pace, duration_text

_BAR = "{l_bar}{bar}| {n:.0f}/{total:.0f} {unit} [{elapsed}{postfix}]"
_COUNT = "{desc}: {n:.0f} {unit} [{elapsed}{postfix}]"
_CLOCK = "{desc} [{elapsed}{postfix}]"

_TICK_SECONDS = 1.0
_COMPILER_EVENTS = "/jax/core/compile/"  # Tracing, lowering and XLA. JAX tells when each starts.

_open_bars: list[_Bar] = []
_compilations: list[str] = []  # Those under way, in any thread.


def say(message: str) -> None:
    """Prints a message on stderr as one line, clear of any progress bar."""
    tqdm.write(" ".join(message.splitlines()), file=sys.stderr)


def say_lines(text: str) -> None:
    """Prints several lines on stderr, such as a traceback, clear of any progress bar."""
    tqdm.write(text.rstrip("\n"), file=sys.stderr)


@contextlib.contextmanager
def progress_bar(
    title: str,
    total: float | None,
    unit: str,
    on_update: Callable[[], None] = lambda: None,
    time_left: str = "about {} left",
) -> Iterator[Callable[..., None]]:
    """Shows a bar while the block runs, if the work takes a while.

    Gives a function `advance(amount, note="")`, which moves the bar and then calls `on_update`.
    With `skipped=True` the amount took no time, and so says nothing of the pace. Where the total
    is not known beforehand, it shows only the count so far. `time_left` words the estimate, and is
    empty for work whose pace will change.
    """
    with _Bar(title, total, unit, time_left) as bar:

        def advance(amount: float, note: str = "", skipped: bool = False) -> None:
            bar.advance(amount, note, skipped)
            on_update()

        yield advance


def waiting(title: str) -> contextlib.AbstractContextManager[Any]:
    """Shows a clock while the block runs, for work that cannot be counted."""
    return _Bar(title, total=None, unit="", time_left="")


class _Bar:
    """A thread keeps its clock going, since nothing advances it while JAX compiles."""

    def __init__(self, title: str, total: float | None, unit: str, time_left: str) -> None:
        live = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._shown = tqdm(
            file=sys.stderr if live else _Lines(),
            position=None if live else 0,
            ncols=None if live else 120,
            desc=title,
            total=total,
            unit=unit + ("es" if unit.endswith("s") else "s"),
            leave=False,
            delay=1 if live else 10,
            mininterval=0.2 if live else 15,
            maxinterval=60,
            miniters=0,
            dynamic_ncols=live,
            bar_format=_BAR if total else _COUNT if unit else _CLOCK,
        )
        self._time_left, self._note = time_left, ""
        self._pace, self._has_moved, self._waits_for_jax = Pace(), False, False
        self._lock, self._closed = threading.Lock(), threading.Event()

    def __enter__(self) -> _Bar:
        _open_bars.append(self)
        threading.Thread(target=self._keep_ticking, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._closed.set()
            _open_bars.remove(self)
            self._shown.close()

    def advance(self, amount: float, note: str, skipped: bool) -> None:
        with self._lock:
            total, done = self._shown.total, self._shown.n
            amount = min(amount, total - done) if total else amount
            self._pace.record(self._shown.format_dict["elapsed"], 0 if skipped else amount)
            self._note, self._has_moved, self._waits_for_jax = note, True, False
            self._show(amount)

    def tick(self) -> None:
        """Programs also compile beside the work. That is only said while the work stands still."""
        with self._lock:
            if self._closed.is_set() or _open_bars[-1] is not self:
                return
            self._waits_for_jax = not self._has_moved and bool(_compilations)
            self._has_moved = False
            self._show(0)

    def _keep_ticking(self) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            self.tick()

    def _show(self, amount: float) -> None:
        status = "compiling" if self._waits_for_jax else self._estimate(self._shown.n + amount)
        self._shown.set_postfix_str(", ".join(filter(None, [status, self._note])), refresh=False)
        self._shown.update(amount)

    def _estimate(self, done: float) -> str:
        seconds = self._shown.total and self._pace.seconds_for(self._shown.total - done)
        return self._time_left.format(duration_text(seconds)) if seconds else ""


class _Lines(io.TextIOBase):
    """A log file cannot redraw a bar, so each update becomes a line."""

    def write(self, text: str) -> int:
        """Prints the text as a line unless it is blank, and returns its length."""
        if text.strip():
            with contextlib.suppress(OSError):  # An error here would leave tqdm's lock held.
                print(text.strip(), file=sys.stderr, flush=True)
        return len(text)


def _on_start(event: str, *_: object, **__: object) -> None:
    if event.startswith(_COMPILER_EVENTS):
        _compilations.append(event)


def _on_end(event: str, *_: object, **__: object) -> None:
    if event in _compilations:  # It may have started before this module was imported.
        _compilations.remove(event)


jax.monitoring.register_scalar_listener(_on_start)
jax.monitoring.register_event_duration_secs_listener(_on_end)
