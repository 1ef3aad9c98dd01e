"""Measures the hand-set circuits that a report compares trained models with.

Their figures depend only on the task, the protocol and the software. So a copy is kept beside the
compiled programs, and other workdirs start from that.
"""

from __future__ import annotations

import contextlib
import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

import jax
from etils import epath

import atrpp_jax
from atrpp_jax import storage
from atrpp_jax.circuits.registry import references_for
from atrpp_jax.errors import InputError
from atrpp_jax.progress import say, waiting
from atrpp_jax.running.analysis_files import PREFIXES
from atrpp_jax.running.description import versions
from atrpp_jax.running.resolve.resolution import resolve
from atrpp_jax.running.resolve.trials import Trial
from atrpp_jax.running.trial import TrialRun
from atrpp_jax.storage import workdir as layout
from atrpp_jax.tasks.examples import DRAW_SIZE

if TYPE_CHECKING:
    from atrpp_jax.analysis.results import Results

# The package's source can change while its version number stays, and also while a run goes on.
_SOURCES = sorted(Path(atrpp_jax.__file__).parent.rglob("*.py"))
_CODE_CHECKSUM = storage.checksum(b"".join(path.read_bytes() for path in _SOURCES))


def measure_references(results: Results, workdir: epath.Path) -> bool:
    """On each protocol on which a trained model has a verdict. Returns whether any was missing."""
    measured = False
    for comparable in results.by_protocol():
        solved = [
            stored
            for stored in comparable
            if stored.solved and stored.mechanism and not stored.trial.is_circuit
        ]
        for name in references_for(solved[0].trial.task) if solved else ():
            needs_certificate = any(stored.certificate for stored in solved)
            earlier = comparable.references().get(name)
            if earlier and (earlier.certificate or not needs_certificate):
                continue
            circuit = _circuit_like(solved[0].trial, name)
            trials_folder = workdir / layout.REFERENCES_FOLDER / layout.TRIALS_FOLDER
            say(f"Measuring the hand-set circuit {name}, to compare the trained models with")
            try:
                _measure(circuit, trials_folder / f"{name}-{solved[0].protocol}")
                measured = True
            except (InputError, MemoryError, jax.errors.JaxRuntimeError) as error:
                say(f"warning: the report goes without {name}: {str(error)[:200]}")
    return measured


def _circuit_like(trial: Trial, name: str) -> Trial:
    signature = {**dataclasses.asdict(trial.signature), "sites": ("block_input",)}
    task = trial.task.without_ladder().as_dict()
    values = {"task": task, "model": {"name": name}, "signature": signature}
    (circuit,) = resolve({**values, "eval": {"examples": DRAW_SIZE, "diagnose": False}})
    return circuit


def _measure(circuit: Trial, folder: epath.Path) -> None:
    """Only analyses are kept. `analyse` checks each, and makes any that is missing or damaged."""
    # A folder that is there already may hold what other code measured.
    kept = None if storage.list_folder(folder) else _kept_copy(circuit)
    if kept:
        _copy_analyses(kept, folder)
    with waiting(f"{circuit.name}, analyse"):
        TrialRun(circuit, folder).analyse(check_stop=lambda: None)
    if kept:
        _copy_analyses(folder, kept)


def _copy_analyses(source: epath.Path, target: epath.Path) -> None:
    with contextlib.suppress(OSError):  # Without the copy, the circuit is simply measured.
        for path in storage.list_folder(source):
            if path.name.startswith(PREFIXES):
                storage.write_bytes(target / path.name, storage.read_bytes(path))


def _kept_copy(circuit: Trial) -> epath.Path | None:
    """Its folder, unless nothing is cached. An analysis's own settings are in its file's name."""
    compiled = jax.config.jax_compilation_cache_dir  # type: ignore[attr-defined]
    if not compiled or not jax.config.jax_enable_compilation_cache:  # type: ignore[attr-defined]
        return None
    name = storage.fingerprint([circuit.identity, versions(), _CODE_CHECKSUM])
    return storage.absolute(compiled) / layout.REFERENCES_FOLDER / name
