import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "tasks": set(),
    "models": set(),
    "datasets": {"tasks"},
    "training": {"tasks", "models"},
    "interventions": {"tasks", "models"},
}


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_point_one_way(package):
    allowed = {package, "errors", "schema", "storage", "devices", "workdir", *MAY_IMPORT[package]}
    for path in (ROOT / "atrpp_jax" / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                for name in node.names:
                    top, second, *_ = f"{node.module}.{name.name}".split(".")
                    assert top not in ("experiments", "launch"), path
                    assert top != "atrpp_jax" or second in allowed, (path, second)
