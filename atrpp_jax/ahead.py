"""Compiles programs before they are called, several at once, while other work goes on.

Only XLA runs in other threads. Tracing stays in the caller's, since a user's mixer or task need not
be safe in threads. JAX keeps the result, so the later call is an ordinary one, and a call that
comes too early waits for the compilation that is under way.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax

from atrpp_jax import devices

_MOST_COMPILERS = 8  # Each takes hundreds of megabytes while it works.
_SECONDS_BETWEEN_LOOKS = 0.2

_compilers = concurrent.futures.ThreadPoolExecutor(min(devices.cpu_cores(), _MOST_COMPILERS))
_at_once = concurrent.futures.ThreadPoolExecutor()  # For what must not wait behind the others.
_unfinished: set[concurrent.futures.Future[Any]] = set()


def compile_soon(function: Any, *arguments: Any) -> Any:
    """Starts to compile a jitted function, and gives the shapes of its results.

    An array among the arguments may be a `jax.ShapeDtypeStruct`, with the sharding that it will
    have. An error of the compiler's is raised by the later call.
    """
    lowered = function.lower(*arguments)
    _start(_compilers, lowered)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), lowered.out_info)


def compile_by_rows(function: Any, *arguments: Any) -> Any:
    """The same for a function whose results' rows are shared among the devices."""
    return devices.split_shapes(compile_soon(function, *arguments))


def compile_unless(should_stop: Callable[[], bool], function: Any, *arguments: Any) -> bool:
    """Waits for the compilation. False if it was asked to stop first, which XLA itself cannot."""
    compiling = _start(_at_once, function.lower(*arguments))
    while concurrent.futures.wait([compiling], _SECONDS_BETWEEN_LOOKS).not_done:
        if should_stop():
            return False
    return True


@contextlib.contextmanager
def cancelled_at_the_end() -> Iterator[None]:
    """After the block, compilations that have not begun are dropped."""
    try:
        yield
    finally:
        for compiling in list(_unfinished):
            compiling.cancel()


def is_compiling() -> bool:
    """Python's own exit would wait until it is not."""
    return bool(_unfinished)


def _start(threads: concurrent.futures.Executor, lowered: Any) -> concurrent.futures.Future[Any]:
    precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]

    def run() -> None:
        with jax.default_matmul_precision(precision):  # JAX's cache is kept apart by it.
            lowered.compile()

    compiling = threads.submit(run)
    _unfinished.add(compiling)
    compiling.add_done_callback(_unfinished.discard)
    return compiling
