import jax
import pytest

from atrpp_jax import storage
from atrpp_jax.analysis import references
from atrpp_jax.running.analyses import Analyses
from atrpp_jax.running.resolve.resolution import resolve
from tests.commands import contents


@pytest.fixture
def evaluations(monkeypatch, tmp_path):
    """Each call of the evaluation, with an empty cache."""
    calls, evaluate = [], Analyses.evaluation
    monkeypatch.setattr(Analyses, "evaluation", lambda *args: calls.append(1) or evaluate(*args))
    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", str(tmp_path / "cache"))
    yield calls
    jax.config.update("jax_compilation_cache_dir", before)


@pytest.mark.slow
def test_a_reference_is_measured_once_for_all_workdirs_unless_its_copy_is_bad(
    evaluations, monkeypatch, tmp_path
):
    task = {"name": "pointer_chasing", "num_keys": 4, "num_types": 4}
    (circuit,) = resolve(
        {"task": task, "model": {"name": "pointer_jumping"}, "signature": {"pairs": 0}}
    )

    def measured(name):
        references._measure(circuit, storage.absolute(tmp_path / name))
        return {path.name: data for path, data in contents(tmp_path / name).items()}

    first = measured("first")
    assert measured("second") == first and len(evaluations) == 1
    (kept,) = (tmp_path / "cache/references").rglob("evaluation-*")
    kept.write_bytes(kept.read_bytes().replace(b"1.0", b"0.5", 1))
    with pytest.warns(UserWarning, match="computing it again"):
        assert measured("third") == first and len(evaluations) == 2
    monkeypatch.setattr(references, "_CODE_CHECKSUM", "edited")
    measured("first")  # Its figures are those of the earlier code, and must not be passed on.
    assert measured("fourth") == first and len(evaluations) == 3
