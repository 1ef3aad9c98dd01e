"""Circuits by name."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from atrpp_jax.circuits.abilities import latest_write
from atrpp_jax.circuits.blueprint import Circuit, Language
from atrpp_jax.circuits.boundary_detector import boundary_detector
from atrpp_jax.circuits.broken import short_sighted, soft_attention, wrong_argmax
from atrpp_jax.circuits.convolved_lookup import convolved_lookup, split_memory
from atrpp_jax.circuits.document_hop import document_hop
from atrpp_jax.circuits.finite_machine import fading_machine, finite_machine
from atrpp_jax.circuits.krohn_rhodes import krohn_rhodes
from atrpp_jax.circuits.log_depth import log_depth
from atrpp_jax.circuits.pointer_jumping import pointer_doubling, pointer_jumping
from atrpp_jax.circuits.position_lookup import position_lookup
from atrpp_jax.circuits.state_machines import flipflop_solver, mod_counter
from atrpp_jax.circuits.streaming_table import sealed_table, streaming_table
from atrpp_jax.errors import bad_value
from atrpp_jax.models.config import CircuitConfig, ModelConfig
from atrpp_jax.models.registry import MIXERS
from atrpp_jax.tasks.ancestry.task import AncestryTask
from atrpp_jax.tasks.config import TaskConfig
from atrpp_jax.tasks.registry import SHIPPED_TASKS, make_task

CIRCUITS: dict[str, Callable[[Language, CircuitConfig], Circuit]] = {
    "pointer_jumping": pointer_jumping,
    "pointer_doubling": pointer_doubling,
    "position_lookup": position_lookup,
    "streaming_table": streaming_table,
    "flipflop_solver": flipflop_solver,
    "mod_counter": mod_counter,
    "convolved_lookup": convolved_lookup,
    "split_memory": split_memory,
    "sealed_table": sealed_table,
    "log_depth": log_depth,
    "krohn_rhodes": krohn_rhodes,
    "boundary_detector": boundary_detector,
    "latest_write": latest_write,
    "finite_machine": finite_machine,
    "fading_machine": fading_machine,
    "document_hop": document_hop,
    "short_sighted": short_sighted,
    "soft_attention": soft_attention,
    "wrong_argmax": wrong_argmax,
}

# Signatures are compared with these.
REFERENCES = ("pointer_jumping", "streaming_table")
_MOST_REFERENCE_KEYS = 64  # A circuit's width grows with the keys.


def is_circuit(config: ModelConfig) -> bool:
    """False for a user's mixer that has a circuit's name, registered or in a stored trial."""
    return config.name in CIRCUITS and config.name not in MIXERS and not config.source


def references_for(task: TaskConfig) -> tuple[str, ...]:
    """The names of the reference circuits that solve this task at a small cost."""
    if task.source or not issubclass(SHIPPED_TASKS[task.name], AncestryTask):
        return ()
    ancestry: Any = make_task(task).definition
    if ancestry.encoding.num_keys > _MOST_REFERENCE_KEYS:
        return ()
    names = REFERENCES[:1] if ancestry.encoding.is_extended else REFERENCES
    return tuple(name for name in names if name not in MIXERS)  # A user's mixer may have one.


def settled_circuit(config: ModelConfig) -> ModelConfig:
    """Without the fields that the circuit sets itself, or does not read."""
    changes = config.circuit
    if config.name not in ("streaming_table", "sealed_table"):
        changes = dataclasses.replace(changes, table_size=None)
    if config.name in ("krohn_rhodes", "boundary_detector") and changes.missing_layers:
        remedy = f"{config.name} has no layer to leave out; use 0"
        raise bad_value("model.circuit.missing_layers", changes.missing_layers, remedy)
    return ModelConfig(name=config.name, circuit=changes)
