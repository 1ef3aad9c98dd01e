"""Finds the peers' code, one file at a time, so that a missing library costs only its own."""

from __future__ import annotations

import importlib
import importlib.metadata
import sys
from pathlib import Path
from typing import Any

import jax

from atrpp_jax import devices

CLONE = Path(__file__).parents[2]  # It holds `benchmarks/`, which is never installed.
_LIBRARIES = (
    "jax", "flax", "torch", "transformer_lens", "mambapy", "transformers", "triton",
    "flash_linear_attention", "jax_linear_attention",
)  # fmt: skip


def device() -> str:
    """PyTorch's name for the device that JAX runs on."""
    if jax.default_backend() not in ("cpu", "gpu"):
        raise RuntimeError("it runs on a CPU or a GPU; set JAX_PLATFORMS=cpu to compare")
    return "cpu" if jax.default_backend() == "cpu" else "cuda"


def load(name: str) -> Any:
    """The module `benchmarks.NAME`. Call this inside `Setting.optional`."""
    if not (CLONE / f"benchmarks/{name}.py").is_file():
        raise RuntimeError("only a clone has the peers; install one with pip -e")
    if str(CLONE) not in sys.path:
        sys.path.insert(0, str(CLONE))
    if device() == "cpu":
        if name == "fla_layers":
            raise RuntimeError("its kernels need a GPU")
        importlib.import_module("benchmarks").hide_fla()
    try:
        module = importlib.import_module(f"benchmarks.{name}")
    except ModuleNotFoundError as error:
        raise RuntimeError(f"{error}; install it (most come with '.[peers]')") from error
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(devices.cpu_cores())
    return module


def versions() -> dict[str, str]:
    """Of those libraries that are installed."""
    return {
        name: found.version
        for name in _LIBRARIES
        if (found := next(iter(importlib.metadata.distributions(name=name)), None))
    }
