"""Times rivals in turn, so that a busy moment on the machine hits them alike."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import statistics
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import psutil

from atrpp_jax.progress import say

Figures = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Setting:
    """What every case is given."""

    repeats: int
    peak: float | None = None  # The machine's best FLOPs a second, if that was measured.
    baseline: str | None = None  # The folder of an earlier version of this project.
    with_peers: bool = True
    wait_for_turn: Callable[[], object] | None = None  # Returns once no other case is at work.
    notes: list[str] = dataclasses.field(default_factory=list)

    @contextlib.contextmanager
    def optional(self, peer: str) -> Iterator[None]:
        """If this peer's work fails, a note says why, and the case goes on without it."""
        try:
            yield
        except Exception as error:
            self.notes.append(f"{peer} is left out: {_one_line(error)}")
            say(f"note: {self.notes[-1]}")


Case = Callable[[Setting], Figures]


def run_case(case: Case, setting: Setting) -> Figures:
    """Its figures, or its `error`, with its notes on the peers that it left out."""
    setting = dataclasses.replace(setting, notes=[])
    try:
        figures = case(setting)
    except Exception as error:
        traceback.print_exc()
        figures = {"error": _one_line(error)}
    return figures | {"notes": setting.notes}


@dataclasses.dataclass(frozen=True)
class Work:
    """One rival in a race: a function to time, and the FLOPs of a call if they are known."""

    run: Callable[[], object]  # Must not return before its work is done.
    flops: float | None = None
    warm_up: bool = True
    steps: int = 1  # In one call. Rivals are compared by the time of a step.
    is_peer: bool = False  # A peer that fails is left out. If our own work fails, the case does.


def race(works: Mapping[str, Work], repeats: int, setting: Setting) -> dict[str, Figures]:
    """Times each work `repeats` times, taking turns, and returns its figures under its name.

    A first call is timed apart. What it takes beyond the median is compilation.
    """
    rivals = {name: work for name, work in works.items() if setting.with_peers or not work.is_peer}

    def seconds(name: str) -> float:
        with setting.optional(name) if works[name].is_peer else contextlib.nullcontext():
            return _timed(works[name].run)
        del rivals[name]
        return math.nan

    first = {name: seconds(name) for name in list(rivals) if works[name].warm_up}
    if first and setting.wait_for_turn:
        setting.wait_for_turn()
    times: dict[str, list[float]] = {name: [] for name in works}
    memory = dict.fromkeys(works, 0.0)
    for _ in range(repeats):
        for name in list(rivals):
            with peak_memory() as used:
                times[name].append(seconds(name))
            own_mb, children_mb = used
            memory[name] = max(memory[name], children_mb or own_mb)
    figures, peak = {}, setting.peak
    for name, work in rivals.items():
        median = statistics.median(times[name])
        figures[name] = {
            "median_seconds": median,
            "seconds": times[name],
            "step_seconds": median / work.steps,
            "first_seconds": first.get(name),
            "spread": (max(times[name]) - min(times[name])) / median,
            "compile_seconds": max(first[name] - median, 0) if name in first else None,
            "peak_memory_mb": memory[name],
            "share_of_peak": work.flops / median / peak if work.flops and peak else None,
        }
        say(f"  {name}: {median:.3g} s")
    return figures


def speed_up(figures: Mapping[str, Figures], ours: str, theirs: str) -> float | None:
    """Their time for a step divided by ours, or None if the peer was left out."""
    if theirs not in figures:
        return None
    return figures[theirs]["step_seconds"] / figures[ours]["step_seconds"]


def on_gpu() -> bool:
    """Whether JAX runs on one. The peers then do too."""
    return jax.default_backend() == "gpu"


def matmul_peak() -> float:
    """The best FLOPs a second of large float32 products.

    On a CPU, NumPy is tried as well as JAX: either can be the faster, by a wide margin.
    """
    on_cpu = jax.default_backend() == "cpu"
    size = 2048 if on_cpu else 8192
    squares: list[Any] = [jax.numpy.ones((size, size))]
    if on_cpu:
        squares.append(np.ones((size, size), np.float32))

    def seconds(square: Any) -> float:
        return _timed(lambda: jax.block_until_ready(square @ square))

    with jax.default_matmul_precision("highest"):
        best = min(map(seconds, squares * 16))
    return 2 * size**3 / best * (1 if on_cpu else jax.local_device_count())


@contextlib.contextmanager
def peak_memory() -> Iterator[list[float]]:
    """Gives a list that ends as the most resident MB of this process, and of its children."""
    used = [0.0, 0.0]
    done = threading.Event()
    this_process = psutil.Process()

    def resident_mb(processes: list[psutil.Process]) -> float:
        return sum(process.memory_info().rss for process in processes) / 2**20

    def watch() -> None:
        spawned = False
        while True:
            with contextlib.suppress(psutil.Error):
                # Until a child has started its own program, it shows this process's memory.
                own_command = this_process.cmdline()
                children = [one for one in this_process.children() if one.cmdline() != own_command]
                spawned = spawned or bool(children)
                if spawned:
                    used[1] = max(used[1], resident_mb(children))
                else:
                    used[0] = max(used[0], resident_mb([this_process]))
            if done.wait(0.2):
                return

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield used
    finally:
        done.set()
        thread.join()


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:600]}"


def _timed(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start
