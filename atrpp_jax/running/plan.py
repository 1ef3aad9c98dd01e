"""Groups trials that can share a compilation, and lays each group out on the devices."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import jax
from etils import epath

from atrpp_jax import dotted
from atrpp_jax.errors import bad_value
from atrpp_jax.models import costs
from atrpp_jax.models.checks import options_in_force
from atrpp_jax.running.resolve.trials import Trial
from atrpp_jax.training.config import PlanConfig
from atrpp_jax.training.engine import Layout
from atrpp_jax.training.program import Program

_MOST_STATES_COUNTED = 32  # Each traces a whole model.
_GB = 2**30
_CPU_MEMORY = 2 * _GB  # For each device.
_SHARE_OF_ACCELERATOR = 0.6
# A CPU gains from packing only while the pack is small enough for overheads to matter. A larger
# one leaves its cache, and the slots of trials that have ended cost as much as the others.
_CPU_PACK_BYTES = 3 * 2**20
_MOST_PER_DEVICE = 64
_COPIES_OF_WEIGHTS = 8  # Weights, gradients, two moments, and the next step's of each.


class Machine(NamedTuple):
    """What the plan depends on. A worker is a host of one job, or one shard of a sweep."""

    workers: int
    devices: int  # For each worker.
    joined: bool  # Whether workers can share a batch.
    is_cpu: bool
    memory: float  # Bytes that training may use on a device.

    @classmethod
    def here(cls, shards: int = 1) -> Machine:
        """This process's machine, as one of that many shards."""
        limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
        memory = limit * _SHARE_OF_ACCELERATOR if limit else _CPU_MEMORY
        hosts, is_cpu = jax.process_count(), jax.default_backend() == "cpu"
        return cls(hosts * shards, jax.local_device_count(), hosts > 1, is_cpu, memory)

    @classmethod
    def of_accelerators(cls, hosts: int, devices: int, memory_gb: float) -> Machine:
        """A job that has yet to start, with that many devices on each host."""
        return cls(hosts, devices, hosts > 1, False, memory_gb * _GB * _SHARE_OF_ACCELERATOR)


@dataclasses.dataclass(frozen=True)
class Group:
    """Trials that share a compiled program and a worker."""

    program: Program
    trials: tuple[Trial, ...]
    layout: Layout
    worker: int
    memory: float  # Estimated bytes on each device.

    @property
    def flops(self) -> float:
        """Of training, if no trial stops early. On a ladder, as if all of it were on the top."""
        top = self.program.on_rung(-1)
        tokens = sum(
            min(trial.train.steps * top.tokens_per_step, trial.train.token_budget or math.inf)
            for trial in self.trials
        )
        length = top.task.sequence_length("train")
        return tokens and tokens * costs.flops_per_token(top.model, length)


def make_plan(trials: Sequence[Trial], machine: Machine) -> list[Group]:
    """It covers finished trials too, so a resumed sweep runs in the same shapes as before.

    Groups that span hosts come first, while all hosts are in step.
    """
    alike: dict[tuple[Program, PlanConfig, str], list[Trial]] = {}
    for trial in trials:
        program = Program.of(trial.assembly.task, trial.assembly.model, trial.train)
        alike.setdefault((program, trial.plan, trial.train.data), []).append(trial)
    spanning, local = [], []
    dealt, memory = 0, machine.memory
    few = len(trials) == 1 or 2 * len(trials) <= machine.workers * machine.devices
    for (program, config, _), members in alike.items():
        machine = machine._replace(memory=config.memory_gb * _GB if config.memory_gb else memory)
        too_large = _memory(program, 1) > machine.memory
        shared = config.layout == "shared" or (config.layout == "auto" and (few or too_large))
        shared &= any(trial.train.steps for trial in members)
        if shared and machine.joined:
            spanning.append(_group(program, members, config, machine, 0, "hosts"))
            continue
        for offset in range(min(machine.workers, len(members))):
            own, worker = members[offset :: machine.workers], (dealt + offset) % machine.workers
            idle = config.layout == "auto" and 2 * len(own) <= machine.devices
            fits = program.config.batch_size % machine.devices == 0
            scope = "devices" if shared or (idle and fits) else "none"
            local.append(_group(program, own, config, machine, worker, scope))
        dealt += len(members)
    return spanning + local


def _group(
    program: Program,
    trials: list[Trial],
    config: PlanConfig,
    machine: Machine,
    worker: int,
    scope: str,
) -> Group:
    by_scope = {"none": 1, "devices": machine.devices, "hosts": machine.devices * machine.workers}
    sharers = by_scope[scope]
    if (batch := program.config.batch_size) % sharers:
        remedy = f"{sharers} devices cannot share it; use a multiple of {sharers}"
        raise bad_value("train.batch_size", batch, remedy)
    per_trial = _memory(program, sharers)
    wanted = math.ceil(len(trials) / (machine.devices if scope == "none" else 1))
    room = min(machine.memory, _CPU_PACK_BYTES) if machine.is_cpu else machine.memory
    most = max(1, min(int(room // per_trial), _MOST_PER_DEVICE))
    # Equal rounds leave the fewest slots empty.
    count = min(config.trials_per_device or math.ceil(wanted / math.ceil(wanted / most)), wanted)
    return Group(program, tuple(trials), Layout(scope, count), worker, count * per_trial)


@lru_cache(maxsize=1024)
def _memory(program: Program, sharers: int) -> float:
    """A rough bound on one trial's bytes on one device."""
    model, length = program.model, program.on_rung(-1).task.sequence_length("train")
    tokens = length * program.config.batch_size / sharers
    activations = (
        tokens * model.config.layers * costs.activations_per_token(model, length, training=True)
    )
    return 4 * (_COPIES_OF_WEIGHTS * costs.parameter_count(model) + activations)


def describe(groups: Sequence[Group], machine: Machine) -> str:
    """The plan and its costs, as `--dry_run` prints them."""
    lines = []
    for number, group in enumerate(groups, 1):
        layout, first = group.layout, group.trials[0]
        where = {
            "none": f"{layout.per_device} on each device of worker {group.worker}",
            "devices": f"{layout.per_device} at a time, over the devices of worker {group.worker}",
            "hosts": f"{layout.per_device} at a time, over every host",
        }[layout.shared_by]
        state, length = None, first.assembly.task.sequence_length("train")
        if len(groups) <= _MOST_STATES_COUNTED:
            state = costs.state_size(group.program.model, length)
        lines.append(
            f"group {number}: {len(group.trials)} x {first.model.shown_as()}, "
            f"{costs.parameter_count(group.program.model):,} parameters, {where}, "
            f"{group.flops:.2g} FLOPs, {group.memory / 2**20:,.0f} MB a device"
            + ("" if state is None else f", a state of {state:,} numbers")
        )
    flops = sum(group.flops for group in groups)
    total = sum(len(group.trials) for group in groups)
    return "\n".join(
        [
            *lines,
            f"{total} trials in {len(groups)} groups, on {machine.workers} worker(s) of "
            f"{machine.devices} device(s): about {flops:.2g} FLOPs to train",
        ]
    )


def list_trials(trials: Sequence[Trial], folders: Sequence[epath.Path]) -> list[str]:
    """Each trial's folder, with the fields that vary in the sweep."""
    defaults = [options_in_force(trial.model) for trial in trials]
    settings = dotted.filled_in([trial.recipe for trial in trials], defaults)
    varied = [name for name in dotted.varied(settings) if not name.endswith(".source")]
    return [
        " ".join([folder.name, *(f"{name}={fields[name]}" for name in varied if name in fields)])
        for fields, folder in zip(settings, folders, strict=True)
    ]
