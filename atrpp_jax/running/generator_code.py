"""Checks that a task's `generate` gives the same rows whenever it is asked, and hashes it.

Python code traces to no program. A version of it is known by its bytecode, which shows an edit to a
rare branch, and by its first rows, which show an edit to a table, a file or a library.
"""

from __future__ import annotations

import os
import subprocess
import sys
import warnings
from typing import Any

import cloudpickle

from atrpp_jax.running.python_code import Code, code_of
from atrpp_jax.tasks import generating, parameters
from atrpp_jax.tasks.base import Task
from atrpp_jax.tasks.built import BuiltTask
from atrpp_jax.tasks.generated_rows import as_row
from atrpp_jax.tasks.sampled import fault

_CALLS_COMPARED = 128
_IN_ANOTHER_PROCESS = """
import pickle, sys
from atrpp_jax.tasks.generating import checksum_of, survey_rows
kind, options = pickle.load(sys.stdin.buffer)
print("\\n", checksum_of(survey_rows(kind(**options), "train", 0)))
"""

_alike_in_other_processes: set[str] = set()  # The digests of code that has passed that check.


def rows_hash(task: Task, split: str) -> list[Any]:
    """Of the code that makes the split's rows, and of the first of them."""
    return [_generating_code(task).digest, *generating.survey(task, split).checksums]


def corruption_hash(task: Task) -> str:
    """Of the code that makes pairs."""
    kind = type(task)
    return code_of(kind, [kind.corrupt, kind.records]).digest


def check_is_reproducible(built: BuiltTask, again: BuiltTask) -> None:
    """Resuming, packing and several hosts all rest on this. `again` is the task, made anew."""
    forms = zip((built, *built.rung_tasks), (again, *again.rung_tasks), strict=True)
    for form, other in forms:
        for split in form.splits:
            for definition in (form.definition, other.definition):
                generating.check_repeats(
                    definition, split, generating.survey(form.definition, split)
                )
            _check_varies(form.definition, split)
    code = _generating_code(built.definition)
    if code.uses_sets and code.digest not in _alike_in_other_processes:
        _check_other_processes(built)
        _alike_in_other_processes.add(code.digest)


def _generating_code(task: Task) -> Code:
    kind = type(task)
    return code_of(kind, [kind.generate, kind.setup, parameters.own_init(kind)])


def _check_varies(task: Task, split: str) -> None:
    given = set()
    with generating.seeded_for(task, [0]) as rng:
        for _ in range(_CALLS_COMPARED):
            examples = generating.one_call(task, rng, split)
            given.add(repr([as_row(task, "generate", example).tokens for example in examples]))
            if len(given) > 1:
                return
    remedy = "draw them from `rng`. If it sets a seed, name that `seed` among its parameters"
    raise fault(task, f"its generate gives the same {split} tokens in every call; {remedy}")


def _check_other_processes(built: BuiltTask) -> None:
    """Python hashes strings anew in each process, and the order of a set follows the hashes."""
    task = built.definition
    try:
        job = _pickled(type(task), dict(built.config.options))
        found = {_first_checksum(job, hash_seed) for hash_seed in (1, 2)}
    except Exception as error:  # Whatever keeps the user's objects from being pickled, or loaded.
        warnings.warn(
            f"{type(task).__name__} uses sets, and could not be tried in another process "
            f"({type(error).__name__}); if it loops over a set of strings, sort that first",
            stacklevel=1,
        )
        return
    if found != {generating.survey(task, "train").checksums[0]}:
        problem = "its generate gives other rows in another process, so no run could be repeated"
        remedy = "write sorted(...) around each set of strings that it lists or loops over"
        raise fault(task, f"{problem}; {remedy}")


def _pickled(kind: Any, options: dict[str, Any]) -> bytes:
    """With the class's code, since no other process can import a config file by its name."""
    homes = {sys.modules.get(base.__module__) for base in kind.__mro__ if base not in Task.__mro__}
    modules = [module for module in homes if module and not module.__spec__]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps((kind, options))
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _first_checksum(job: bytes, hash_seed: int) -> str:
    settings = {"PYTHONHASHSEED": str(hash_seed), "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-B", "-c", _IN_ANOTHER_PROCESS],
        input=job,
        env={**os.environ, **settings, "JAX_PLATFORMS": "cpu"},
        capture_output=True,
        check=True,
    )
    return done.stdout.split()[-1].decode()
