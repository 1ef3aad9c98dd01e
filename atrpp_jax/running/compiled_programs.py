"""Keeps a process from growing with every program that it compiles.

A program for a CPU holds memory, and hundreds of the 65,530 mappings that Linux allows a process.
XLA aborts a process that runs out of those. Compiling also takes hundreds of megabytes for a while,
which glibc would keep for each compiling thread.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import platform

import jax

_COMPILED = "/jax/core/compile/backend_compile_duration"
_LARGE_PROGRAM_SECONDS = 0.2

_MOST_KEPT = 100  # A model takes about 25, and a task 15.

_compiled_since_release: list[float] = []


def release_if_many() -> None:
    """Drops them all. One that is needed again is traced anew, and read from the cache on disk."""
    if len(_compiled_since_release) > _MOST_KEPT:
        release()


def release() -> None:
    """The same, however few there are."""
    _compiled_since_release.clear()
    jax.clear_caches()
    gc.collect()
    _return_freed_memory()


@functools.cache
def tidy_after_each_compilation() -> None:
    """From now on, programs are counted, and what compiling has freed goes back to the system."""

    def on_event(event: str, duration_secs: float, **_: object) -> None:
        if event == _COMPILED:
            _compiled_since_release.append(duration_secs)
            if duration_secs >= _LARGE_PROGRAM_SECONDS:
                _return_freed_memory()

    jax.monitoring.register_event_duration_secs_listener(on_event)


def _return_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
