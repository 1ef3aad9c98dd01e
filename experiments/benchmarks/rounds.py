"""Runs several cases at once, for a GPU, which is idle while the CPU compiles for it.

Each case of a round has a process of its own. They all make their first calls side by side, and
wait. Then one case at a time makes its timed calls, while the others do nothing. When a process
ends, its memory on the GPU is free again, and a fault of CUDA's in it has harmed no other case.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import multiprocessing
import os
import time
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Connection, wait

import psutil

from atrpp_jax.progress import say
from experiments.benchmarks import training, workloads
from experiments.benchmarks.timing import Case, Figures, Setting, run_case

_READY = "ready"
# Kept back before a deadline for the timed calls: this much for each case, and twice more.
_SECONDS_OF_A_TURN = 8
_SECONDS_TO_EXIT = 3  # A process that is killed leaves its semaphores behind, and Python warns.


def run_round(
    cases: Mapping[str, Case],
    setting: Setting,
    deadline: float = math.inf,
    cores_each: int | None = None,
) -> Iterator[tuple[str, Figures]]:
    """Gives each case's name and figures as it ends. One that did not finish has an `error`.

    Args:
      cases: By name.
      setting: What each is given.
      deadline: By `time.monotonic`. Cases that are still at work then are stopped. Those that keep
        others waiting are stopped earlier, so that the others can still be timed.
      cores_each: So many CPU cores for each case alone, if there are enough. None: they share all.
    """
    if cases:
        say(f"starting {', '.join(cases)}")
    working: dict[Connection, _Worker] = {}
    waiting: list[_Worker] = []
    try:
        for (name, case), cores in zip(cases.items(), _cores(len(cases), cores_each), strict=True):
            worker = _Worker(name, case, setting, cores)
            working[worker.connection] = worker
        has_turn = False
        while working or waiting:
            if not working:
                worker, has_turn = waiting.pop(0), True
                working[worker.connection] = worker
                worker.give_turn()
            kept_back = _SECONDS_OF_A_TURN * (len(waiting) + 2) if waiting and not has_turn else 0
            left = max(deadline - kept_back - time.monotonic(), 0)
            answered = wait(list(working), None if math.isinf(left) else left)
            for connection in [one for one in working if one in answered or not answered]:
                worker = working.pop(connection)
                message = worker.message() if answered else worker.unfinished()
                if isinstance(message, dict):
                    worker.process.join(_SECONDS_TO_EXIT if answered else 0)
                    worker.stop()
                    say(f"{worker.name} has ended")
                    beside = [name for name in cases if name != worker.name]
                    yield worker.name, message | {"cores": len(worker.cores), "beside": beside}
                else:
                    waiting.append(worker)
    finally:
        for worker in [*working.values(), *waiting]:
            worker.stop()


def _cores(cases: int, each: int | None) -> list[list[int]]:
    cores = sorted(os.sched_getaffinity(0))
    if each is None or len(cores) < cases * each:
        return [cores] * cases
    return [cores[number * each : (number + 1) * each] for number in range(cases)]


class _Worker:
    """The process of one case."""

    def __init__(self, name: str, case: Case, setting: Setting, cores: list[int]) -> None:
        self.name, self.cores, self.started = name, cores, time.monotonic()
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
        self.connection, other_end = context.Pipe()
        self.process = context.Process(target=_work, args=(other_end, case, setting, cores))
        self.process.start()
        other_end.close()

    def give_turn(self) -> None:
        """Lets it make its timed calls. If it has died meanwhile, `message` will say so."""
        say(f"{self.name}:")
        with contextlib.suppress(ConnectionError):
            self.connection.send(None)

    def message(self) -> Figures | str:
        """Its figures, or that it is ready to be timed."""
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            return {"error": f"its process ended with code {self.process.exitcode}"}

    def unfinished(self) -> Figures:
        """Its figures, if it has run out of time."""
        seconds = time.monotonic() - self.started
        return {"error": f"unfinished after {seconds:.0f} s; --only={self.name} has no limit"}

    def stop(self) -> None:
        """Ends its process, and any command that it has started."""
        started = []
        if self.process.is_alive():
            with contextlib.suppress(psutil.NoSuchProcess):
                started = psutil.Process(self.process.pid).children(recursive=True)
            self.process.kill()
        for process in started:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.join()
        self.connection.close()


def _work(connection: Connection, case: Case, setting: Setting, cores: list[int]) -> None:
    def wait_for_turn() -> None:
        connection.send(_READY)
        connection.recv()

    os.sched_setaffinity(0, cores)
    # As in a real run, a pack has more of the CPU's cores to sample its batches.
    workloads.prepare_jax(training.PACK if case is training.train_pack else 1)
    connection.send(run_case(case, dataclasses.replace(setting, wait_for_turn=wait_for_turn)))
