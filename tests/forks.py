"""Processes that skip the seconds which Python takes to import JAX and the other libraries.

Each is forked from a server that has imported those, and has started none of them. Our own code is
imported anew in each, so it runs as in a new interpreter.
"""

import atexit
import contextlib
import gc
import logging
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

LIBRARIES = [
    *("jax", "flax.linen", "optax", "orbax.checkpoint", "ml_collections", "tensorboardX"),
    *("pandas", "scipy.stats", "xarray", "matplotlib.figure", "jinja2", "networkx", "pydantic"),
    *("matplotlib.backends.backend_agg", "matplotlib.backends.backend_pdf"),
    "pytest",  # multiprocessing imports the parent's main script again.
]
# Tracing makes many objects. At the default threshold, scanning them takes a tenth of the time.
GC_THRESHOLD = 100_000

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(LIBRARIES)


class Fork:
    """`python -m module arguments`, with what our tests use of `subprocess.Popen`."""

    def __init__(self, module, arguments, env, cwd=None):
        self.args = [module, *arguments]
        self._folder = tempfile.TemporaryDirectory()
        self._streams = [Path(self._folder.name, name) for name in ("stdout", "stderr")]
        for path in self._streams:
            path.touch()
        place = os.path.abspath(cwd or ".")
        self._process = _SERVER.Process(target=_run, args=(self.args, env, place, self._streams))
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def communicate(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return tuple(path.read_text() for path in self._streams)

    def send_signal(self, number):
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _run(argv, env, cwd, streams):
    import jax
    import matplotlib

    # Embedding fonts takes most of a PDF's time. Tests that draw in their own process do embed.
    matplotlib.rcParams["pdf.use14corefonts"] = True
    logging.getLogger("matplotlib.font_manager").setLevel(logging.ERROR)
    gc.freeze()
    gc.set_threshold(GC_THRESHOLD)
    for descriptor, path in enumerate(streams, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    sys.path[:0] = [cwd, *env["PYTHONPATH"].split(os.pathsep)]
    sys.argv = argv
    jax.config.update("jax_num_cpu_devices", int(env.get("JAX_NUM_CPU_DEVICES", -1)))
    try:
        runpy.run_module(argv[0], run_name="__main__", alter_sys=True)
    finally:
        atexit._run_exitfuncs()  # Before Python 3.12, multiprocessing leaves without them.
