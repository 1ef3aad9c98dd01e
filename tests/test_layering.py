"""What belongs where. `lint-imports` checks the direction of imports."""

import ast
import re
from pathlib import Path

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
