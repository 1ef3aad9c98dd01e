import ast
import graphlib
import re
from pathlib import Path

import pytest

from atrpp_jax.circuits.registry import CIRCUITS
from atrpp_jax.models.registry import CIRCUIT_NAMES
from atrpp_jax.tasks.registry import SHIPPED_TASKS
from tests import builders

ROOT = Path(__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for package in ("atrpp_jax", "experiments", "launch")
    for path in (ROOT / package).rglob("*.py")
}
FOR_ALL = ("errors", "progress", "devices", "storage", "settings", "dotted")
MAY_IMPORT = {
    "storage": (),
    "tasks": (),
    "models": (),
    "circuits": ("tasks", "models"),
    "datasets": ("tasks",),
    "training": ("tasks", "models"),
    "interventions": ("tasks", "models", "training.solved"),
    "pretrained": ("tasks", "interventions"),
}


def imports(module):
    """Those of the project's modules that it names anywhere, even in a function or for types."""
    found = set()
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.ImportFrom):
            for name in node.names:
                inner = f"{node.module}.{name.name}"
                found.add(inner if inner in MODULES else node.module)
    return found & MODULES.keys() - {"atrpp_jax"}  # That one imports nothing until it is used.


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_point_one_way(package):
    allowed = tuple(f"atrpp_jax.{name}" for name in (package, *FOR_ALL, *MAY_IMPORT[package]))
    members = [module for module in MODULES if module.startswith(f"atrpp_jax.{package}")]
    wrong = [(a, b) for a in members for b in imports(a) if not b.startswith(allowed)]
    assert members and not wrong


def test_no_module_is_part_of_an_import_cycle():
    order = list(
        graphlib.TopologicalSorter({name: imports(name) for name in MODULES}).static_order()
    )
    assert order.index("atrpp_jax.tasks.base") < order.index("atrpp_jax.tasks.registry")


@pytest.mark.parametrize("module", ["training.evaluation", "interventions.signature.measurement"])
def test_evaluation_and_measurement_know_no_model(module):
    reached, waiting = set(), [f"atrpp_jax.{module}"]
    while waiting:
        reached.add(current := waiting.pop())
        waiting += imports(current) - reached
    assert "atrpp_jax.tasks.base" in reached
    assert not [name for name in reached if name.startswith("atrpp_jax.models")]


def test_only_the_tasks_and_what_is_built_for_them_name_a_task_a_split_or_a_corruption():
    tasks = [builders.task(name) for name in SHIPPED_TASKS]
    names = {
        *SHIPPED_TASKS,
        *(name for task in tasks for name in (*task.corruptions, *task.splits)),
    }
    names -= {
        "train",
        "validation",
        "test",
        "length",
        "value",
        "input",
        "shifted",
    }  # Also plain words.
    assert {"flipflop", "sparse", "referent_query"} <= names
    may = re.compile(r"atrpp_jax\.(tasks|circuits|datasets|leaderboard|storage\.migrate)")
    naming = [
        (module, node.value)
        for module, tree in MODULES.items()
        if module.startswith("atrpp_jax") and not may.match(module)
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and node.value in names
    ]
    assert not naming


def test_no_mixer_can_take_a_circuits_name():
    assert tuple(CIRCUITS) == CIRCUIT_NAMES


def test_pytorch_is_imported_only_for_outside_models_and_the_benchmark():
    def libraries(tree):
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [getattr(node, "module", None) or alias.name for alias in node.names]
                yield from (name.partition(".")[0] for name in names)

    users = {
        name for name, tree in MODULES.items() if {"torch", "transformers"} & {*libraries(tree)}
    }
    may = re.compile(
        r"atrpp_jax\.(pretrained|models\.pytorch)|experiments\.(pretrained|benchmarks)"
    )
    assert users and not [name for name in users if not may.match(name)]
