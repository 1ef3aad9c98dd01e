"""Sets up JAX's devices and its compilation."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Sequence

import jax

from atrpp_jax import devices
from atrpp_jax.running import compiled_programs
from atrpp_jax.running.resolve.trials import Trial


def prepare_jax(trials: Sequence[Trial]) -> None:
    """Call it before JAX starts. Whatever the user has chosen stays."""
    devices.use_cpu_cores({trial.train.batch_size for trial in trials}, len(trials))
    compiled_programs.tidy_after_each_compilation()
    # A kill or a full disk can leave a torn entry. Its program is simply compiled again.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        with contextlib.suppress(OSError):
            os.makedirs(folder := os.path.join(home, "atrpp-jax"), exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", folder)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
